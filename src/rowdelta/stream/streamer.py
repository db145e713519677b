"""``RawEmbeddingStreamer``: hands embedding rows to a sink, in order, on a background thread."""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

import tenacity
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError, StreamError
from rowdelta.types import TableRows

_T = TypeVar("_T")
_ITEM_OVERHEAD = 1024  # counted for each queued item, so that empty ones are bounded too


class Sink(Protocol):
    """Where rows go. It is called from one thread, and may also define ``flush()``."""

    def write(self, table: str, rows: TableRows) -> None:
        """Take ownership of some rows, on the CPU. After an OSError the call is repeated."""


def retrying(retries: int, backoff: float) -> tenacity.Retrying:
    """Repeats a call after an OSError, waiting ``backoff`` seconds and then twice as long."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OSError),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=tenacity.wait_exponential(multiplier=backoff, max=30),
        reraise=True,
    )


@dataclass
class _Item:
    action: Callable[[], Any]
    nbytes: int
    future: Future[Any] = field(default_factory=Future)


class RawEmbeddingStreamer:
    """Copies rows, splits them by table, and delivers them in the order they were given.

    Table ``i`` owns the indices ``table_offsets[i]`` to ``table_offsets[i] + table_sizes[i]``.
    ``table_dims`` trims rows that were padded to the widest table.

    The queue holds at most ``max_queue_bytes``, or one larger item; a caller waits for room. Once
    the sink has failed for good, nothing later is delivered and every call raises that failure.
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
    ) -> None:
        dims = [None] * len(table_names) if table_dims is None else table_dims
        if len({len(set(table_names)), len(table_offsets), len(table_sizes), len(dims)}) != 1:
            raise ArgumentError("each table needs a name of its own, an offset and a size")
        # (first index, end, name, dim), by first index
        self._tables = sorted(
            (int(start), int(start) + int(size), name, dim)
            for start, size, name, dim in zip(
                table_offsets, table_sizes, table_names, dims, strict=True
            )
        )
        for before, after in itertools.pairwise([(0, 0, "", None), *self._tables]):
            if not before[1] <= after[0] <= after[1]:
                raise ArgumentError(
                    f"the range of table {after[2]!r} is negative or overlaps another"
                )
        if not callable(getattr(sink, "write", None)):
            raise ArgumentError(f"sink must have a write(table, rows) method: {sink!r}")
        if max_queue_bytes < 1 or retries < 0 or backoff < 0:
            raise ArgumentError(
                "max_queue_bytes must be positive; retries and backoff not negative"
            )
        self._sink, self._names = sink, set(table_names)
        self._max_bytes, self._retry = max_queue_bytes, retrying(retries, backoff)
        self._queue: collections.deque[_Item] = collections.deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._deliver, name="rowdelta-streamer", daemon=True)
        self._thread.start()

    @property
    def queued_bytes(self) -> int:
        return self._bytes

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
        if indices.dim() != 1 or indices.is_floating_point():
            raise ArgumentError("indices must be a vector of integers")
        if weights.dim() != 2 or len(weights) != len(indices):
            raise ArgumentError(f"weights must have one row for each of the {len(indices)} indices")
        if identities is not None and identities.numel() != len(indices):
            raise ArgumentError(
                f"identities must have one entry for each of the {len(indices)} indices"
            )
        given = [indices, weights, identities, None if count is None else torch.as_tensor(count)]
        if not any(tensor is not None and tensor.is_cuda for tensor in given):
            for table, rows in self._split(*given):
                self.put(table, rows)
            return
        on_host = _start_copy(given, owned=False)
        parts = functools.cache(lambda: collections.deque(self._split(*on_host())))

        def write() -> None:
            while parts():  # a retry resumes at the table that failed
                self._sink.write(*parts()[0])
                parts().popleft()

        self.submit(write, sum(tensor.nbytes for tensor in given if tensor is not None))

    def put(self, table: str, rows: TableRows) -> None:
        """Queue rows of one table, by its own ids, without a copy: the caller gives them up."""
        if table not in self._names:
            raise ArgumentError(f"table {table!r} is not one of {sorted(self._names)}")
        on_host = _start_copy([rows.ids, rows.values, rows.raw_ids, rows.columns], owned=True)
        self.submit(lambda: self._sink.write(table, TableRows(*on_host())), rows.nbytes)

    def submit(self, action: Callable[[], _T], nbytes: int = 0) -> Future[_T]:
        """Run ``action`` on the sink's thread, after all that is queued, with the same retries."""
        return self._enqueue(_Item(action, nbytes + _ITEM_OVERHEAD), wait=True)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the sink has taken, and flushed, all that was queued. Raises its failure."""
        done = self._enqueue(_Item(getattr(self._sink, "flush", lambda: None), 0), wait=False)
        try:
            done.exception(timeout)
        except TimeoutError:
            raise StreamError(f"{self._bytes} bytes are still queued after {timeout} s") from None
        done.result()

    def close(self, timeout: float | None = None) -> None:
        """Flush, and stop the thread."""
        if self._closed:
            return
        try:
            self.flush(timeout)
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _split(
        self, indices: Any, weights: Any, identities: Tensor | None, count: Tensor | None
    ) -> list[tuple[str, TableRows]]:
        used = len(indices) if count is None else int(count)
        if not 0 <= used <= len(indices):
            raise ArgumentError(f"count is {used}, but there are {len(indices)} indices")
        indices = indices[:used].long()
        bounds = torch.tensor([bound for table in self._tables for bound in table[:2]])
        place = torch.bucketize(indices, bounds, right=True)  # odd inside a table
        if len(stray := indices[place % 2 == 0]):
            raise ArgumentError(f"index {int(stray[0])} lies in no table")
        place, order = place.sort(stable=True)
        places, sizes = place.unique_consecutive(return_counts=True)
        parts = []
        for odd, picked in zip(places.tolist(), order.split(sizes.tolist()), strict=True):
            start, _, name, dim = self._tables[odd // 2]
            raw_ids = None if identities is None else identities.reshape(-1)[picked].long()
            values = weights.detach()[:, :dim].index_select(0, picked)
            parts.append((name, TableRows(indices[picked] - start, values, raw_ids)))
        return parts

    def _enqueue(self, item: _Item, wait: bool) -> Future[Any]:
        def can_go_on() -> bool:
            fits = not self._queue or self._bytes + item.nbytes <= self._max_bytes
            return not wait or fits or self._closed

        with self._changed:
            self._changed.wait_for(can_go_on)
            if self._failure is not None:
                raise self._error()
            if self._closed:
                raise StreamError("the streamer is closed")
            self._queue.append(item)
            self._bytes += item.nbytes
            self._changed.notify_all()
        return item.future

    def _error(self) -> StreamError:
        error = StreamError(f"the sink failed: {type(self._failure).__name__}: {self._failure}")
        error.__cause__ = self._failure
        return error

    def _deliver(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
            self._deliver_first()

    def _deliver_first(self) -> None:
        item, result = self._queue[0], None
        if self._failure is None:
            try:
                result = self._retry(item.action)
            except BaseException as error:
                self._failure = error
        with self._changed:
            self._bytes -= self._queue.popleft().nbytes
            self._changed.notify_all()
        if self._failure is None:
            item.future.set_result(result)
        else:
            item.future.set_exception(self._error())


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _start_copy(tensors: Sequence[Tensor | None], owned: bool) -> Callable[[], list[Any]]:
    """Begin to copy tensors to the host. The result waits for the copies and returns them."""
    copies, events = [], []
    for tensor in tensors:
        # A clone on the caller's stream is quick, and frees the original for its next kernel.
        tensor = tensor if tensor is None or owned else tensor.detach().clone()
        if tensor is not None and tensor.is_cuda:
            side = _side_stream(tensor.device)
            side.wait_stream(torch.cuda.current_stream(tensor.device))
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            with torch.cuda.stream(side):
                pinned.copy_(tensor, non_blocking=True)
            tensor.record_stream(side)
            events.append(side.record_event())
            tensor = pinned
        copies.append(tensor)

    def wait() -> list[Any]:
        for event in events:
            event.synchronize()
        return copies

    return wait
