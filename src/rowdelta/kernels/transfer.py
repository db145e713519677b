"""Moves many tensors between the host and a device in one copy.

Each copy to the host makes the host wait for the device, which is a *sync*. So code that needs
values from a device is written as a ``Task``: a generator that yields tensors, and gets them back
on the host. ``together`` runs any number of tasks in step, for the syncs of the longest one::

    def total(tensor: Tensor) -> Task[int]:
        (on_host,) = yield [tensor.sum()]
        return int(on_host)

    totals = run(together([total(tensor) for tensor in tensors]))  # one sync

An exception can abandon a task at any ``yield``.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from rowdelta._utils import worker
from rowdelta.errors import RowDeltaError

_T = TypeVar("_T")

Task: TypeAlias = Generator[Sequence[Tensor], list[Tensor], _T]

HOST = torch.device("cpu")

_MAX_PINNED_BYTES = 512 << 20  # torch never gives pinned memory back

# These are never freed, because a queued kernel or a CUDA graph may hold the address of one.
_constants: dict[tuple[torch.device, bytes], Tensor] = {}


def run(task: Task[_T]) -> _T:
    """Run ``task`` and return its result, with one sync for each of its steps and devices."""
    reply: Any = None
    try:
        while True:
            reply = to_host(task.send(reply))
    except StopIteration as end:
        return end.value


def together(tasks: Iterable[Task[_T]]) -> Task[list[_T]]:
    """Combine tasks into one that advances them in lockstep, and returns all their results."""
    running = dict(enumerate(tasks))
    results: list[Any] = [None] * len(running)
    replies: dict[int, Any] = dict.fromkeys(running)
    while True:
        requests = {}
        for number, reply in replies.items():
            try:
                requests[number] = running[number].send(reply)
            except StopIteration as end:
                results[number] = end.value
        if not requests:
            return results
        arrived = iter((yield [tensor for request in requests.values() for tensor in request]))
        replies = {number: [next(arrived) for _ in asked] for number, asked in requests.items()}


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, with one sync for each device. Host tensors are not copied."""
    by_device: dict[torch.device, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            by_device.setdefault(tensor.device, []).append(position)
    results = list(tensors)
    for device, positions in by_device.items():
        packing = _Packing(tensors, positions)
        on_host = _host_buffer(packing.nbytes, device)
        if packing.nbytes:
            on_host.copy_(packing.packed())
        packing.unpack(on_host, results)
    return results


def to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors to ``device``, without a sync. Those that are already there are not copied."""
    if device.type == "cpu":
        return to_host(tensors)
    results = list(tensors)
    positions = []
    for position, tensor in enumerate(tensors):
        if tensor.is_cpu:
            positions.append(position)
        elif tensor.device != device:
            results[position] = tensor.to(device)
    if positions:
        packing = _Packing(tensors, positions)
        on_host = _host_buffer(packing.nbytes, device)
        if packing.nbytes:
            packing.pack_into(on_host)
        packing.unpack(on_host.to(device, non_blocking=True), results)
    return results


def to_devices(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Copy ``tensors[i]`` to ``devices[i]``, with one transfer for each device."""
    by_device: dict[torch.device, list[int]] = {}
    for position, device in enumerate(devices):
        by_device.setdefault(device, []).append(position)
    results = list(tensors)
    for device, positions in by_device.items():
        moved = to_device([tensors[position] for position in positions], device)
        for position, tensor in zip(positions, moved, strict=True):
            results[position] = tensor
    return results


def integers(values: Sequence[Any] | np.ndarray, device: torch.device) -> Tensor:
    """Make an int64 tensor on ``device``, without the sync that ``torch.tensor`` causes."""
    if torch.compiler.is_compiling():  # the values may be symbolic
        return torch.tensor(values, dtype=torch.int64, device=device)
    on_host = torch.from_numpy(np.array(values, dtype=np.int64))
    if device.type == "cuda":
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)


def constant(device: torch.device, data: bytes) -> Tensor:
    """Return ``data`` as a cached int64 vector on ``device``, which any stream may read at once.

    The first call waits for the copy, but not for the work that is queued on the caller's stream.
    """
    known = _constants.get((device, data))
    if known is not None:
        return known
    values = np.frombuffer(data, dtype=np.int64)

    def upload() -> Tensor:
        stream = _upload_stream(device)
        with torch.get_device_module(device).stream(stream):
            on_device = integers(values, device)
        stream.record_event().synchronize()
        return on_device

    if _has_streams(device):
        # While torch.compile warms up, what the caller's thread allocates belongs to a CUDA graph.
        timeout_error = RowDeltaError(f"a copy to {device} does not finish")
        made = worker.run_with_timeout(worker.DEFAULT_TIMEOUT, upload, timeout_error)
    else:
        made = integers(values, device)
    return _constants.setdefault((device, data), made)  # another thread may have added it


def wait_for(devices: Iterable[torch.device]) -> None:
    """Wait until all streams of these devices are idle.

    That fails while any thread records a CUDA graph, so call it only while requests are locked out.
    """
    for device in filter(_has_streams, set(devices)):
        torch.get_device_module(device).synchronize(device)


def on_upload_streams(devices: Iterable[torch.device], action: Callable[[], object]) -> None:
    """Call ``action`` on rowdelta's own stream of each device, and wait for what it queues there.

    That work follows what the caller has queued so far, and no request has to wait behind it.
    """
    streams = []
    with contextlib.ExitStack() as stack:
        for device in filter(_has_streams, set(devices)):
            module, stream = torch.get_device_module(device), _upload_stream(device)
            stream.wait_stream(module.current_stream(device))
            streams.append(stream)
            stack.enter_context(module.stream(stream))
        action()
    for stream in streams:
        stream.synchronize()


@functools.cache
def _upload_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)


def _has_streams(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return False
    return hasattr(torch.get_device_module(device), "Stream")


def _host_buffer(nbytes: int, device: torch.device) -> Tensor:
    is_pinned = device.type == "cuda" and nbytes <= _MAX_PINNED_BYTES
    return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=is_pinned)


def _flat(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


class _Packing:
    """The layout of the tensors at ``positions`` in one buffer of bytes.

    They are grouped by dtype, the widest first, so that each is aligned without any padding.
    """

    def __init__(self, tensors: Sequence[Tensor], positions: Iterable[int]) -> None:
        self._tensors = tensors
        by_dtype: dict[torch.dtype, list[int]] = {}
        for position in positions:
            by_dtype.setdefault(tensors[position].dtype, []).append(position)
        self._groups = sorted(by_dtype.items(), key=lambda group: -group[0].itemsize)
        self._group_bytes = [sum(tensors[p].nbytes for p in group) for _, group in self._groups]
        self.nbytes = sum(self._group_bytes)

    def packed(self) -> Tensor:
        """Pack the tensors into a buffer on their own device."""
        _, group = self._groups[0]
        first = self._tensors[group[0]].detach()
        if first.nbytes == self.nbytes and first.is_contiguous():  # it is the whole buffer
            return first.as_strided([first.numel()], [1]).view(torch.uint8)
        buffer = first.new_empty(self.nbytes, dtype=torch.uint8)
        self.pack_into(buffer)
        return buffer

    def pack_into(self, buffer: Tensor) -> None:
        for group, part in self._parts(buffer):
            torch.cat([_flat(self._tensors[position]) for position in group], out=part)

    def unpack(self, buffer: Tensor, results: list[Tensor]) -> None:
        """Put views of ``buffer`` at the tensors' positions in ``results``."""
        for group, part in self._parts(buffer):
            sizes = [self._tensors[position].numel() for position in group]
            for position, flat in zip(group, part.split(sizes), strict=True):
                shape = self._tensors[position].shape
                results[position] = flat if len(shape) == 1 else flat.view(shape)

    def _parts(self, buffer: Tensor) -> Iterable[tuple[list[int], Tensor]]:
        for (dtype, group), part in zip(self._groups, buffer.split(self._group_bytes), strict=True):
            yield group, part.view(dtype) if part.numel() else part.new_empty(0, dtype=dtype)
