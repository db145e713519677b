"""Keeps the value that each pending row had before its first change, for ranking rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta.kernels import host_memory, transfer
from rowdelta.kernels.rowset import RowSet
from rowdelta.ops import rows as row_ops

Chunk = tuple[np.ndarray, Tensor]  # local ids, and a value for each

_MAX_CHUNKS = 256
_GROWTH = 4  # from one buffer to the next


class EarlierValues:
    """One consumer's earlier values of one table: a list of chunks, in which no id comes twice.

    On the CPU, ``save_on_cpu`` fills the last chunk in place. Elsewhere a caller reads the rows
    that ``reserve`` returns, and passes them to ``append``. The caller holds the tracker's lock.

    Attributes:
        saved: The rows that have an earlier value.
    """

    def __init__(self, rows: int) -> None:
        self.saved = RowSet(rows)
        self._table_rows = rows
        self._chunks: list[Chunk] = []
        self._buffer: _Buffer | None = None  # the last chunk, while it is being filled
        self._num_appended = 0

    @property
    def nbytes(self) -> int:
        return self.saved.nbytes + sum(ids.nbytes + values.nbytes for ids, values in self.chunks())

    @property
    def num_saved(self) -> int:
        """The number of values that writes have saved since ``clear``, without restored ones."""
        return self._num_appended + (0 if self._buffer is None else len(self._buffer))

    def chunks(self) -> list[Chunk]:
        """List the chunks without copying them. Later changes leave the result as it is."""
        return [*self._chunks, self._buffer.filled()] if self._buffer else [*self._chunks]

    def reserve(self, ids: np.ndarray) -> np.ndarray:
        """Count ``ids`` as saved, and return the new ones. ``append`` or ``cancel`` must follow."""
        return self.saved.add_new(ids)

    def append(self, ids: np.ndarray, values: Tensor) -> None:
        self._chunks.append((ids, values))
        self._num_appended += len(ids)
        if len(self._chunks) > _MAX_CHUNKS:  # bound the overhead of many tiny chunks
            half = _MAX_CHUNKS // 2
            self._chunks[half:] = [_joined(self._chunks[half:])]

    def cancel(self) -> None:
        """Forget the reserved rows whose values never arrived."""
        self.saved.clear()
        for ids, _ in self.chunks():
            self.saved.add(ids)

    def kernel_job(self, matrix: Tensor, num_ids: int) -> tuple[int, ...]:
        """Make room for rows of ``matrix``, and return the job that ``save_rows`` takes."""
        most = min(num_ids, self._table_rows)
        if self._buffer is None or not self._buffer.has_room(most, matrix):
            count = self.num_saved
            capacity = most + min(_GROWTH * max(most, count), self._table_rows)
            buffer = _Buffer(capacity, matrix, self.saved)
            self._chunks, self._num_appended, self._buffer = self.chunks(), count, buffer
        self.saved.expect_members()
        row_stride = matrix.stride(0) * self._buffer.item_size
        return (num_ids, matrix.data_ptr(), row_stride, *self._buffer.job_fields)

    def restore(self, older: Sequence[Chunk]) -> None:
        """Put back values that a read took, in place of any saved since. It is safe to repeat."""
        if not older:
            return
        restored = np.concatenate([ids for ids, _ in older])
        chunks = [*_without(self.chunks(), restored), *older]
        self.saved.add(restored)
        self._chunks, self._num_appended, self._buffer = chunks, self.num_saved, None

    def clear(self) -> None:
        self._chunks, self._num_appended, self._buffer = [], 0, None
        self.saved.clear()


class _Buffer:
    """Room for rows of ``matrix`` and their ids. The part that is not filled takes no memory."""

    def __init__(self, capacity: int, matrix: Tensor, saved: RowSet) -> None:
        self._ids = np.empty(capacity, np.int64)
        self._values = host_memory.empty((capacity, matrix.shape[1]), matrix.dtype)
        self._count = np.zeros(1, np.int64)
        self._dtype = matrix.dtype
        self.item_size = matrix.element_size()
        own = (self._ids.ctypes.data, self._values.data_ptr(), self._count.ctypes.data)
        self.job_fields = (matrix.shape[1] * self.item_size, len(matrix), *saved.addresses(), *own)

    def __len__(self) -> int:
        return self._count.item()

    def has_room(self, count: int, matrix: Tensor) -> bool:
        return len(self) + count <= len(self._ids) and matrix.dtype == self._dtype

    def filled(self) -> Chunk:
        return self._ids[: len(self)], self._values[: len(self)]


def save_on_cpu(wanted: Sequence[tuple[EarlierValues, Tensor, np.ndarray]]) -> None:
    """Save the unsaved rows among the ids of each matrix, in one kernel call for all tables.

    A new tensor for each table and step would take several times as long as the copying does. The
    kernel also adds the rows to ``saved``, so no exception can come between that and the copy.
    """
    if wanted:
        jobs = [earlier.kernel_job(matrix, len(ids)) for earlier, matrix, ids in wanted]
        all_ids = np.concatenate([ids for _, _, ids in wanted])
        kernels.cpu.rows.save_rows(np.array(jobs, np.int64), all_ids)


def sorted_by_id(chunks: list[Chunk]) -> Tensor:
    """Copy all values into one tensor, with the dtype and on the device of the last chunk."""
    _, last = chunks[-1]
    if not last.is_cpu or last.dim() == 1:
        ids, values = _joined(chunks)
        return rows_at(values, ids.argsort())
    order = np.concatenate([ids for ids, _ in chunks]).argsort()
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    result = host_memory.empty((len(order), last.shape[1]), last.dtype)  # each row is copied once
    by_chunk = torch.from_numpy(places).split([len(ids) for ids, _ in chunks])
    row_ops.patch_op([result] * len(chunks), by_chunk, [values.to(last) for _, values in chunks])
    return result


def rows_at(values: Tensor, positions: np.ndarray) -> Tensor:
    return values.index_select(0, transfer.integers(positions, values.device))


def _joined(chunks: list[Chunk]) -> Chunk:
    ids, values = zip(*chunks, strict=True)
    return np.concatenate(ids), torch.cat([part.to(values[-1]) for part in values])


def _without(chunks: list[Chunk], unwanted: np.ndarray) -> list[Chunk]:
    """Drop the rows ``unwanted`` from the chunks, and the chunks that this leaves empty."""
    if not chunks:
        return []
    is_kept = np.isin(np.concatenate([ids for ids, _ in chunks]), unwanted, invert=True)
    masks = np.split(is_kept, np.cumsum([len(ids) for ids, _ in chunks])[:-1])
    return [
        (ids[mask], rows_at(values, np.flatnonzero(mask)))
        for (ids, values), mask in zip(chunks, masks, strict=True)
        if mask.any()
    ]
