"""``RawEmbeddingStreamer``: hands embedding rows to a sink, in order, on a background thread."""

import collections
import functools
import numbers
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from rowdelta._utils import exits
from rowdelta._utils.arguments import check_seconds, check_type
from rowdelta._utils.worker import Progress
from rowdelta.errors import ArgumentError, RowDeltaError
from rowdelta.publisher.commit.delivery import DeliveryQueue, retrying
from rowdelta.types import TableRows

_T = TypeVar("_T")


class Sink(Protocol):
    """Receives a streamer's rows. It is called from one thread, and may also define ``flush()``."""

    def write(self, table: str, rows: TableRows) -> None:
        """Take ownership of some rows, on the CPU. After an OSError the call is repeated."""


class RawEmbeddingStreamer:
    """Copies rows, splits them by table, and delivers them in the order they were given.

    Once the sink has failed for good, nothing later is delivered and every call raises that
    failure. It is closed at the end of a ``with`` block, or else when the process exits.

    Args:
        table_names: The name under which the sink gets each table's rows.
        table_offsets: The first index of each table, among the indices of all.
        table_sizes: The number of indices that each table owns.
        sink: Where the rows go.
        table_dims: Trims rows that were padded to the widest table.
        max_queue_bytes: A caller waits while this much is queued. One larger call still fits.
        retries: How often a write that raised OSError is repeated.
        backoff: The first wait before a retry, in seconds. It doubles each time.
        timeout: How many seconds a caller waits for one call of the sink.
    """

    def __init__(
        self,
        table_names: Sequence[str],
        table_offsets: Sequence[int],
        table_sizes: Sequence[int],
        sink: Sink,
        *,
        table_dims: Sequence[int] | None = None,
        max_queue_bytes: int = 256 << 20,
        retries: int = 5,
        backoff: float = 0.1,
        timeout: float = 300.0,
    ) -> None:
        check_seconds("timeout", timeout)
        self._ranges = _index_ranges(table_names, table_offsets, table_sizes, table_dims)
        if not callable(getattr(sink, "write", None)):
            raise ArgumentError(f"sink must have a write(table, rows) method: {sink!r}")
        self._names = set(table_names)
        self._sink = sink
        self._queue = DeliveryQueue(max_queue_bytes, retrying(retries, backoff), Progress(timeout))
        self._pid = os.getpid()
        self._cancel_exit_flush = exits.call_at_exit(self._flush_at_exit)

    @property
    def queued_bytes(self) -> int:
        """The size of the rows that are queued, and that the sink has yet to take."""
        return self._queue.nbytes

    def stream(
        self,
        indices: Tensor,
        weights: Tensor,
        identities: Tensor | None = None,
        count: Tensor | int | None = None,
    ) -> None:
        """Queue a copy of the first ``count`` rows; the caller may reuse its tensors at once.

        ``weights[i]`` is the row ``indices[i]``, and ``identities[i]`` its raw id. An index outside
        every table is an error: raised here for CPU tensors, and by a later call for CUDA ones,
        for which nothing here waits on the device.
        """
        check_type("indices", indices, Tensor, "a tensor")
        check_type("weights", weights, Tensor, "a tensor")
        check_type("identities", identities, Tensor | None, "a tensor")
        check_type("count", count, Tensor | numbers.Integral | None, "an integer or a tensor")
        if indices.dim() != 1 or indices.is_floating_point():
            raise ArgumentError("indices must be a vector of integers")
        if weights.dim() != 2 or len(weights) != len(indices):
            raise ArgumentError(f"weights must have one row for each of the {len(indices)} indices")
        if identities is not None and identities.numel() != len(indices):
            raise ArgumentError(
                f"identities must have one entry for each of the {len(indices)} indices"
            )
        batch = {"indices": indices, "weights": weights}
        if identities is not None:
            batch["identities"] = identities
        if isinstance(count, Tensor):
            batch["count"] = count
        elif count is not None:
            batch["count"] = torch.tensor(count, device="cpu")

        if not all(tensor.is_cpu for tensor in batch.values()):
            nbytes = sum(tensor.nbytes for tensor in batch.values())
            self.submit(_DeviceBatch(self._ranges, batch, self._sink).write, nbytes)
        else:
            for table, rows in _split(self._ranges, **batch):
                self.put(table, rows)

    def put(self, table: str, rows: TableRows) -> None:
        """Queue rows of one table, by its own ids, without a copy: the caller gives them up."""
        check_type("table", table, str, "a name")
        check_type("rows", rows, TableRows, "a TableRows")
        if table not in self._names:
            raise ArgumentError(f"table {table!r} is not one of {sorted(self._names)}")
        tensors = {name: part for name, part in vars(rows).items() if isinstance(part, Tensor)}
        copies = {name: _HostCopy(tensor) for name, tensor in tensors.items()}
        dropped: dict[str, Any] = dict.fromkeys(copies)  # so the device's memory can be freed early
        call = functools.partial(_write_copied, self._sink, table, replace(rows, **dropped), copies)
        self._queue.submit(call, rows.nbytes)

    def submit(self, action: Callable[[], _T], nbytes: int = 0) -> Future[_T]:
        """Run ``action`` on the sink's thread, after all that is queued, with the same retries."""
        return self._queue.submit(action, nbytes)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the sink has taken, and flushed, all that was queued.

        Raises:
            StreamError: The sink has failed for good, or the wait has timed out.
        """
        if timeout is not None:
            check_seconds("timeout", timeout, allow_zero=True)
        self._queue.flush(getattr(self._sink, "flush", None), timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, and stop the thread. If the wait is interrupted, the streamer stays open."""
        try:
            if not self._queue.is_closed:
                self.flush(timeout)
        except RowDeltaError:
            self._release()
            raise
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _release(self) -> None:
        self._queue.close()
        self._cancel_exit_flush()

    def _flush_at_exit(self) -> None:
        if os.getpid() == self._pid:  # a forked child has the rows, but not the thread
            self.close()


class _IndexRange(NamedTuple):
    """The indices that one table owns, and the width to trim its rows to."""

    start: int
    end: int
    name: str
    dim: int | None


def _index_ranges(
    names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int], dims: Sequence[int] | None
) -> list[_IndexRange]:
    """Check the tables' index ranges, and return them in ascending order."""
    needs = "each table needs a name of its own, an offset and a size"
    try:
        widths = [None] * len(names) if dims is None else dims
        ranges = sorted(
            _IndexRange(int(start), int(start) + int(size), name, dim)
            for start, size, name, dim in zip(offsets, sizes, names, widths, strict=True)
        )
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{needs}: {error}") from error
    if len(set(names)) != len(names):
        raise ArgumentError(needs)
    previous_end = 0
    for table in ranges:
        if not previous_end <= table.start <= table.end:
            raise ArgumentError(
                f"the range of table {table.name!r} is negative or overlaps another"
            )
        previous_end = table.end
    return ranges


def _split(
    ranges: Sequence[_IndexRange],
    indices: Tensor,
    weights: Tensor,
    identities: Tensor | None = None,
    count: Tensor | None = None,
) -> list[tuple[str, TableRows]]:
    """Split a batch into copies of each table's rows."""
    used = len(indices) if count is None else int(count)
    if not 0 <= used <= len(indices):
        raise ArgumentError(f"count is {used}, but there are {len(indices)} indices")
    indices = indices[:used].long()
    bounds = indices.new_tensor([bound for table in ranges for bound in (table.start, table.end)])
    buckets = torch.bucketize(indices, bounds, right=True)  # odd inside a table, even in a gap
    out_of_range = indices[buckets % 2 == 0]
    if len(out_of_range):
        raise ArgumentError(f"index {int(out_of_range[0])} lies in no table")

    tables, order = (buckets // 2).sort(stable=True)
    present, sizes = tables.unique_consecutive(return_counts=True)
    parts = []
    for number, picked in zip(present.tolist(), order.split(sizes.tolist()), strict=True):
        table = ranges[number]
        raw_ids = None if identities is None else identities.reshape(-1)[picked].long()
        values = weights.detach()[:, : table.dim].index_select(0, picked)
        parts.append((table.name, TableRows(indices[picked] - table.start, values, raw_ids)))
    return parts


class _DeviceBatch:
    """A batch on its way from a GPU, which the sink's thread splits once it has arrived."""

    def __init__(self, ranges: Sequence[_IndexRange], batch: dict[str, Tensor], sink: Sink) -> None:
        self._ranges = ranges
        self._sink = sink
        # A clone on the caller's stream is quick, and frees the original for its next kernel.
        self._copies = {name: _HostCopy(tensor.detach().clone()) for name, tensor in batch.items()}
        self._unwritten: collections.deque[tuple[str, TableRows]] | None = None

    def write(self) -> None:
        """Give each table's rows to the sink. A retry resumes at the table that failed."""
        if self._unwritten is None:
            on_host = {name: copy.wait() for name, copy in self._copies.items()}
            self._unwritten = collections.deque(_split(self._ranges, **on_host))
        while self._unwritten:
            self._sink.write(*self._unwritten[0])
            self._unwritten.popleft()


class _HostCopy:
    """A copy of a tensor to pinned memory, running on a side stream. A CPU tensor is not copied.

    The caller gives the tensor up: nothing may write to it any more.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._done: torch.Event | None = None
        if tensor.is_cpu:
            return
        runtime = torch.get_device_module(tensor.device)  # torch.cuda
        side = _side_stream(tensor.device)
        side.wait_stream(runtime.current_stream(tensor.device))
        self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        with runtime.stream(side):
            self._tensor.copy_(tensor, non_blocking=True)
        tensor.record_stream(side)
        self._done = side.record_event()

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)


def _write_copied(sink: Sink, table: str, rows: TableRows, copies: dict[str, _HostCopy]) -> None:
    on_host: dict[str, Any] = {name: copy.wait() for name, copy in copies.items()}
    sink.write(table, replace(rows, **on_host))
