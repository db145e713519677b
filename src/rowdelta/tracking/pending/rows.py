"""What one consumer has yet to read of one table. Ids are local; the tracker does the locking."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels import host_memory, transfer
from rowdelta.kernels.rowset import RowSet
from rowdelta.ops import rows as row_ops
from rowdelta.tracking.pending import slabs
from rowdelta.tracking.pending.unread import UnreadWatch

Sampler = Callable[[np.ndarray], Tensor | None]

_Chunk = tuple[np.ndarray, Tensor]  # ids, and their earlier values

_MAX_CHUNKS = 256
_GROWTH = 4  # from one slab to the next
_NO_IDS = np.empty(0, np.int64)


@dataclass(frozen=True)
class PendingRows:
    """Some pending rows of one table, with all that a ``Pending`` knows of them."""

    ids: np.ndarray  # unique; those of a read are sorted
    earlier: Tensor | None  # for each id, its value before its first change
    ages: np.ndarray  # for each id, the number of reads that have left it out
    reassigned: np.ndarray  # the ids whose raw id has changed
    rewritten: np.ndarray  # for each id, whether a write has changed it by an unknown amount

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    def split(self, ids: np.ndarray) -> tuple["PendingRows", "PendingRows"]:
        """Those that are among the unique ``ids``, and the rest."""
        among = np.isin(self.ids, ids, assume_unique=True)
        return self._select(among), self._select(~among)

    def _select(self, mask: np.ndarray) -> "PendingRows":
        ids = self.ids[mask]
        earlier = None if self.earlier is None else _rows_at(self.earlier, np.flatnonzero(mask))
        reassigned = np.intersect1d(self.reassigned, ids, assume_unique=True)
        return PendingRows(ids, earlier, self.ages[mask], reassigned, self.rewritten[mask])


class Backup(NamedTuple):
    """All that a ``Pending`` held, as it held it: no earlier value is copied to make one."""

    ids: np.ndarray
    reassigned: np.ndarray
    chunks: Sequence[_Chunk]
    returned: Sequence[PendingRows]
    all_rewritten: bool

    def parts(self) -> Iterator[PendingRows]:
        """What to put back, in this order."""
        rewritten = np.full(len(self.ids), self.all_rewritten)
        yield PendingRows(self.ids, None, _no_ages(self.ids), self.reassigned, rewritten)
        for ids, values in self.chunks:
            yield PendingRows(ids, values, _no_ages(ids), _NO_IDS, np.zeros(len(ids), bool))
        yield from self.returned


class UnshippedRows:
    """Rows that only the consumer's next delta lists, and no read of ids.

    They are those that a read of ids has consumed, and those that a replica has written. It takes
    a bit for each row of the table, from the first that is added on.
    """

    def __init__(self, rows: int, has_id_map: bool) -> None:
        self._sizes = rows, rows if has_id_map else 0
        self._sets: tuple[RowSet, ...] = ()  # the rows, and those whose raw id has changed

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._sets)

    def add(self, ids: np.ndarray, reassigned: np.ndarray = _NO_IDS) -> None:
        if len(ids):
            self._sets = self._sets or tuple(map(RowSet, self._sizes))
            self._sets[0].add(ids)
            self._sets[1].add(reassigned)

    def ids(self) -> tuple[np.ndarray, ...]:
        """The arguments of an ``add`` that would bring them all."""
        return tuple(rows.ids() for rows in self._sets) or (_NO_IDS, _NO_IDS)

    def clear(self) -> None:
        for rows in self._sets:
            rows.clear()


class Pending:
    """The rows of one table that one consumer has yet to read.

    No method both removes rows and returns them, since an exception could drop the result. A reader
    keeps a ``peek`` or a ``backup`` first, and then calls ``clear``.

    Args:
        rows: The number of local rows.
        sample: Reads the present values of rows, if the mode keeps earlier ones.
        unread: The consumer's.
        has_id_map: Whether rows can change their raw id.

    Attributes:
        writes: How many have been announced since the last read, if the mode keeps earlier values.
    """

    def __init__(
        self, rows: int, sample: Sampler | None, unread: UnreadWatch, has_id_map: bool
    ) -> None:
        self.unread = unread
        self.writes = 0
        self._num_rows = rows
        self.rows = RowSet(rows)
        self.reassigned = RowSet(rows if has_id_map else 0)
        self.all_rewritten = False  # since the last read; ``_returned`` tells of older writes
        self._has_id_map = has_id_map
        self._sample = sample
        self._saved = RowSet(rows if sample else 0)  # the rows that have an earlier value
        self._chunks: list[_Chunk] = []  # those values; no id comes twice
        self._slab: slabs.Slab | None = None  # more of them: a chunk that is still being filled
        self._rows_in_chunks = 0
        self._returned: list[PendingRows] = []  # each outranks the chunks, and those before it
        self._on_device: tuple[np.ndarray, Tensor] | None = None
        self.unshipped = UnshippedRows(rows, has_id_map)

    @property
    def nbytes(self) -> int:
        sets = (
            self.rows.nbytes + self.reassigned.nbytes + self._saved.nbytes + self.unshipped.nbytes
        )
        chunks = sum(ids.nbytes + values.nbytes for ids, values in self._all_chunks())
        return sets + chunks + sum(returned.nbytes for returned in self._returned)

    @property
    def saved_rows(self) -> int:
        """How many earlier values the writes since the last read have saved."""
        return self._rows_in_chunks + (0 if self._slab is None else len(self._slab))

    def adopt(self, ids: np.ndarray, on_device: Tensor | None) -> None:
        """``RowSet.adopt``, for ids that a drain may also have left on the table's device."""
        self.rows.adopt(ids)
        self._on_device = None if on_device is None else (ids, on_device)

    def as_tensor(self, ids: np.ndarray) -> Tensor:
        """The ids of a ``peek`` or ``backup``: on the device if they are there, or on the host."""
        if self._on_device is not None and self._on_device[0] is ids:
            return self._on_device[1]
        return torch.from_numpy(ids)

    def request_saving(self, ids: np.ndarray, matrix: Tensor) -> slabs.Request:
        """What saves those of these rows that have not changed since the last read."""
        most = min(len(ids), self._num_rows)
        if self._slab is None or not self._slab.has_room(most, matrix):
            saved = self.saved_rows
            capacity = most + min(_GROWTH * max(most, saved), self._num_rows)
            slab = slabs.Slab(capacity, matrix, self._saved)
            self._chunks, self._rows_in_chunks, self._slab = self._all_chunks(), saved, slab
        return slabs.Request(matrix, ids, self._slab)

    def start_saving(self, ids: np.ndarray) -> np.ndarray:
        """Those of ``ids`` that have not changed since the last read, and now count as saved.

        ``finish_saving`` or ``abandon_saving`` must follow.
        """
        return self._saved.add_new(ids)

    def finish_saving(self, ids: np.ndarray, values: Tensor | None) -> None:
        """Keep the present ``values`` of those rows, if they have any yet."""
        if values is None:
            return
        self._chunks.append((ids, values))
        self._rows_in_chunks += len(ids)
        if len(self._chunks) > _MAX_CHUNKS:  # bound the overhead of many tiny chunks
            half = _MAX_CHUNKS // 2
            self._chunks[half:] = [_joined(self._chunks[half:])]

    def abandon_saving(self) -> None:
        """Forget the rows that count as saved although their values never arrived."""
        self._saved.clear()
        for ids, _ in self._all_chunks():
            self._saved.add(ids)
        for returned in self._returned:
            if returned.earlier is not None:
                self._saved.add(returned.ids)

    def clear(self) -> None:
        """Forget everything. If it is cut short, ``put_back`` still leads to a sound state."""
        self._chunks, self._slab, self._returned, self._on_device = [], None, [], None
        self.all_rewritten, self.writes, self._rows_in_chunks = False, 0, 0
        if self._sample is not None:
            self._saved.clear()
        if self._has_id_map:
            self.reassigned.clear()
        self.rows.clear()

    def take_in_unshipped(self) -> None:
        """Make those rows pending, as having changed by an unknown amount. It is safe to repeat."""
        ids, reassigned = self.unshipped.ids()
        self.put_back(PendingRows(ids, None, _no_ages(ids), reassigned, np.ones(len(ids), bool)))
        self.unshipped.clear()

    def backup(self) -> Backup:
        """The pending ids, and a way back from the ``clear`` that comes next."""
        chunks, returned = self._all_chunks(), tuple(self._returned)
        return Backup(self._ids(), self._reassigned_ids(), chunks, returned, self.all_rewritten)

    def peek(self) -> PendingRows:
        """A copy of all rows."""
        ids = self._ids()
        earlier, ages = self._earlier(ids), _no_ages(ids)
        rewritten = np.full(len(ids), self.all_rewritten)
        for returned in self._returned:
            where = ids.searchsorted(returned.ids)
            ages[where] = returned.ages
            rewritten[where] |= returned.rewritten
            if earlier is not None and returned.earlier is not None:
                positions = transfer.integers(where, earlier.device)
                earlier.index_copy_(0, positions, returned.earlier.to(earlier))
        return PendingRows(ids, earlier, ages, self._reassigned_ids(), rewritten)

    def _all_chunks(self) -> list[_Chunk]:
        return [*self._chunks, self._slab.contents()] if self._slab else [*self._chunks]

    def _ids(self) -> np.ndarray:
        if self._sample is not None:  # a row that is being written is saved, but not yet marked
            self.rows.add(self._saved.ids())
        return self.rows.ids()

    def _reassigned_ids(self) -> np.ndarray:
        return self.reassigned.ids() if self._has_id_map else _NO_IDS

    def _earlier(self, ids: np.ndarray) -> Tensor | None:
        """The saved value of each row, or its present value if it has none."""
        if self._sample is None:
            return None
        chunks = self._all_chunks()
        saved = np.concatenate([_NO_IDS, *(some for some, _ in chunks)])
        unsaved = _NO_IDS
        if len(saved) < len(ids):
            unsaved = np.setdiff1d(ids, saved, assume_unique=True)
        present = self._sample(unsaved)  # even of no rows, it tells the dtype and the device
        if present is None:
            return None
        return _sorted_by_id([*chunks, (unsaved, present)])

    def put_back(self, rows: PendingRows) -> None:
        """Make rows pending again. Their earlier values replace any that were saved since.

        It is safe to repeat.
        """
        if not len(rows.ids):
            return
        self.rows.add(rows.ids)
        self.reassigned.add(rows.reassigned)
        if rows.earlier is not None:
            self._saved.add(rows.ids)
        self._returned.append(rows)


def _sorted_by_id(chunks: list[_Chunk]) -> Tensor:
    """The values, with the dtype and on the device of the last chunk."""
    _, last = chunks[-1]
    if not last.is_cpu or last.dim() == 1:
        ids, values = _joined(chunks)
        return _rows_at(values, ids.argsort())
    order = np.concatenate([ids for ids, _ in chunks]).argsort()
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    result = host_memory.empty((len(order), last.shape[1]), last.dtype)  # each row is copied once
    by_chunk = torch.from_numpy(places).split([len(ids) for ids, _ in chunks])
    row_ops.patch_op([result] * len(chunks), by_chunk, [values.to(last) for _, values in chunks])
    return result


def _rows_at(values: Tensor, positions: np.ndarray) -> Tensor:
    return values.index_select(0, transfer.integers(positions, values.device))


def _no_ages(ids: np.ndarray) -> np.ndarray:
    return np.zeros(len(ids), np.int32)


def _joined(chunks: list[_Chunk]) -> _Chunk:
    ids, values = zip(*chunks, strict=True)
    return np.concatenate(ids), torch.cat([part.to(values[-1]) for part in values])
