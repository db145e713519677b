"""What CUDA refuses in a call of an op, and what the call costs there."""

import functools
import math
import re
from typing import NamedTuple

import torch

from tests.support.simulated import memory, stream

# Each hands the host a value, or needs one to know the size of its result.
_READS_BACK = {
    "_coalesce",
    "_local_scalar_dense",
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
    "unique_dim_consecutive",
}
_TAKES_A_SCALAR_AS_A_TENSOR = {"index_fill_", "masked_fill_"}
_INDEXING = {"index", "_index_put_impl_"}
_NO_LAUNCH = {"_local_scalar_dense", "empty", "empty_strided", "is_set_to"}
_INPUTS_PER_CAT = 128
_BAD_INDEX = re.compile(
    r"(?i)index.* out of (range|bounds)|idx|offsets\[|can not be negative|allocated size"
)


class DeviceAssert(BaseException):
    """A kernel met a bad index. On a GPU, no later call of the process would work."""


class Signature(NamedTuple):
    """What an op's schema says. ``need_a_tensor`` has the positions that take no number."""

    name: str
    arguments: list[str]
    written: list[str]
    need_a_tensor: list[int]


@functools.cache
def signature_of(op):
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    need_a_tensor = [
        position
        for position, argument in enumerate(arguments)
        if isinstance(argument.type, torch.TensorType) and not argument.kwarg_only
    ]
    return Signature(
        name,
        [argument.name for argument in arguments],
        [argument.name for argument in arguments if argument.is_write],
        [] if torch._C._should_allow_numbers_as_tensors(name) else need_a_tensor,
    )


def device_of(name, arguments, tensors, written):
    """The device that the call runs on. Raises if CUDA would."""
    if arguments.get("generator") is not None:
        raise RuntimeError(f"Expected a '{memory.NAME}' device type for generator but found 'cpu'")
    if arguments.get("device"):
        return memory.indexed(arguments["device"])
    if name in _INDEXING:
        if arguments["self"].is_cpu:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        host_indices = {id(i) for i in arguments["indices"] if i is not None and i.is_cpu}
        tensors = [tensor for tensor in tensors if id(tensor) not in host_indices]

    devices = {tensor.device for tensor in tensors if not tensor.is_cpu or tensor.dim()}
    devices.update(tensor.device for tensor in written)
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device, found {found}")
    return devices.pop()


def check_error(name, error):
    """Raise if CUDA would find the fault behind an error of the CPU's kernel only in its own."""
    if name == "_assert_async" or _BAD_INDEX.search(str(error)):
        raise DeviceAssert(f"{name}: {error}") from error


def count(name, arguments, results):
    if name in _INDEXING:
        _count_indexing(arguments)
    elif _reads_back(name, arguments):
        _read_back(arguments["self"].element_size() if name == "_local_scalar_dense" else 8)

    if name in _NO_LAUNCH or (results and all(result.numel() == 0 for result in results)):
        return
    stream.launch(_cat_launches(arguments["tensors"]) if name == "cat" else 1)


def _reads_back(name, arguments):
    if name == "repeat_interleave":
        return arguments.get("output_size") is None
    if name in _TAKES_A_SCALAR_AS_A_TENSOR:
        return memory.is_simulated(arguments["value"])
    if name == "isin" and not arguments.get("assume_unique"):
        elements, tested = arguments.get("elements"), arguments.get("test_elements")
        sorts = elements is not None and tested is not None
        return sorts and tested.numel() >= int(10 * elements.numel() ** 0.145)
    return name in _READS_BACK


def _read_back(nbytes):
    stream.copied_to_host(nbytes)
    stream.wait()


def _count_indexing(arguments):
    indices = [index for index in arguments["indices"] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    from_host = [index for index in indices if index.is_cpu]
    values = arguments.get("values")
    if values is not None and values.is_cpu:
        is_masked_fill = len(indices) == len(masks) == 1 and not from_host
        if is_masked_fill and not arguments.get("accumulate"):
            return
        from_host.append(values)
    for mask in masks:
        if not mask.is_cpu:
            _read_back(8)
    for tensor in from_host:
        if tensor.numel():
            stream.copied_to_device(tensor.nbytes)
            stream.wait()


def _cat_launches(tensors):
    if len({tensor.dtype for tensor in tensors}) > 1:
        return len(tensors)
    return math.ceil(len(tensors) / _INPUTS_PER_CAT)
