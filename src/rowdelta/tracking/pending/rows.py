"""The rows of one table that one consumer has yet to read. All ids are local."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels.rowset import RowSet
from rowdelta.tracking.pending.earlier_values import Chunk, EarlierValues, rows_at, sorted_by_id
from rowdelta.tracking.pending.unread import UnreadWarner

_NO_IDS = np.empty(0, np.int64)


@dataclass(frozen=True)
class PendingRows:
    """A copy of some pending rows of one table, with all that a read needs to rank them."""

    ids: np.ndarray  # sorted and unique
    earlier: Tensor | None  # for each id, its value before its first change
    ages: np.ndarray  # for each id, the number of reads that have left it out
    reassigned: np.ndarray  # the ids whose raw id has changed
    rewritten: np.ndarray  # for each id, whether a write has changed it by an unknown amount

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    def split(self, ids: np.ndarray) -> tuple["PendingRows", "PendingRows"]:
        """Return the rows that are among the unique ``ids``, and the rest."""
        among = np.isin(self.ids, ids, assume_unique=True)
        return self._select(among), self._select(~among)

    def _select(self, mask: np.ndarray) -> "PendingRows":
        ids = self.ids[mask]
        earlier = None if self.earlier is None else rows_at(self.earlier, np.flatnonzero(mask))
        reassigned = np.intersect1d(self.reassigned, ids, assume_unique=True)
        return PendingRows(ids, earlier, self.ages[mask], reassigned, self.rewritten[mask])


class PendingState(NamedTuple):
    """All that a ``PendingSet`` held at one moment. Making one copies no earlier value."""

    ids: np.ndarray
    reassigned: np.ndarray
    chunks: list[Chunk]
    returned: Sequence[PendingRows]
    all_rewritten: bool

    def rows(self, earlier: Tensor | None = None) -> PendingRows:
        """Work out each row's age and whether it was rewritten."""
        ages = np.zeros(len(self.ids), np.int32)
        rewritten = np.full(len(self.ids), self.all_rewritten)
        for returned in self.returned:
            where = self.ids.searchsorted(returned.ids)
            ages[where] = returned.ages
            rewritten[where] |= returned.rewritten
        return PendingRows(self.ids, earlier, ages, self.reassigned, rewritten)


class PendingSet:
    """The rows of one table that one consumer has yet to read. The caller holds the tracker's lock.

    No method both removes rows and returns them, since an exception could drop the result. A reader
    first keeps the result of ``peek`` or ``state``, and then calls ``clear``.

    Args:
        rows: The number of local rows.
        read: Reads the present values of rows. None if the mode keeps no earlier values.
        warner: The consumer's, which all its tables share.
        has_id_map: Whether rows can change their raw id.

    Attributes:
        writes: The number of writes that have saved earlier values since the last read.
    """

    def __init__(
        self,
        rows: int,
        read: Callable[[np.ndarray], Tensor | None] | None,
        warner: UnreadWarner,
        has_id_map: bool,
    ) -> None:
        self.rows = RowSet(rows)
        self.reassigned = RowSet(rows if has_id_map else 0)
        self.earlier = EarlierValues(rows if read else 0)
        self.unshipped = UnshippedRows(rows, has_id_map)
        self.all_rewritten = False  # since the last read; older rewrites are in ``_returned``
        self.warner = warner
        self.writes = 0
        self._read = read
        self._has_id_map = has_id_map
        self._returned: list[PendingRows] = []  # ages and flags from ``put_back``; the last wins
        self._on_device: tuple[np.ndarray, Tensor] | None = None

    @property
    def nbytes(self) -> int:
        sets = self.rows.nbytes + self.reassigned.nbytes + self.unshipped.nbytes
        return sets + self.earlier.nbytes + sum(rows.nbytes for rows in self._returned)

    def adopt(self, ids: np.ndarray, on_device: Tensor | None) -> None:
        """Add ids as ``RowSet.adopt`` does, and keep their copy on the device for ``as_tensor``."""
        self.rows.adopt(ids)
        self._on_device = None if on_device is None else (ids, on_device)

    def as_tensor(self, ids: np.ndarray) -> Tensor:
        """Return the ids of ``peek`` or ``state``, on the device if a drain has left them there."""
        if self._on_device is not None and self._on_device[0] is ids:
            return self._on_device[1]
        return torch.from_numpy(ids)

    def state(self) -> PendingState:
        """List the pending ids, with all that ``restore`` needs to undo a ``clear``."""
        if self._read is not None:  # a row that is being written is saved, but not yet marked
            self.rows.add(self.earlier.saved.ids())
        reassigned = self.reassigned.ids() if self._has_id_map else _NO_IDS
        chunks, returned = self.earlier.chunks(), tuple(self._returned)
        return PendingState(self.rows.ids(), reassigned, chunks, returned, self.all_rewritten)

    def peek(self) -> PendingRows:
        """Copy all pending rows. A row that has no earlier value gets its present one."""
        state = self.state()
        if self._read is None:
            return state.rows()
        saved = np.concatenate([_NO_IDS, *(ids for ids, _ in state.chunks)])
        unsaved = _NO_IDS
        if len(saved) < len(state.ids):
            unsaved = np.setdiff1d(state.ids, saved, assume_unique=True)
        present = self._read(unsaved)  # even for no rows, it tells the dtype and the device
        if present is None:
            return state.rows()
        return state.rows(sorted_by_id([*state.chunks, (unsaved, present)]))

    def clear(self) -> None:
        """Forget everything. If this is cut short, ``restore`` still undoes it."""
        self._returned, self._on_device, self.all_rewritten, self.writes = [], None, False, 0
        if self._read is not None:
            self.earlier.clear()
        if self._has_id_map:
            self.reassigned.clear()
        self.rows.clear()

    def put_back(self, rows: PendingRows) -> None:
        """Make rows pending again, with their ages and earlier values. It is safe to repeat."""
        if not len(rows.ids):
            return
        self.rows.add(rows.ids)
        self.reassigned.add(rows.reassigned)
        if rows.earlier is not None:
            self.earlier.restore([(rows.ids, rows.earlier)])
        self._returned.append(replace(rows, earlier=None))

    def restore(self, taken: PendingState | list[PendingRows]) -> None:
        """Undo a read, given what it kept of ``state`` or ``peek``. It is safe to repeat."""
        if isinstance(taken, PendingState):
            self.put_back(taken.rows())
            self.earlier.restore(taken.chunks)
        else:
            for rows in taken:
                self.put_back(rows)

    def add_unshipped(self) -> None:
        """Make the unshipped rows pending, as rewritten ones. It is safe to repeat."""
        ids, reassigned = self.unshipped.ids()
        if not len(ids):
            return
        ages, rewritten = np.zeros(len(ids), np.int32), np.ones(len(ids), bool)
        self.put_back(PendingRows(ids, None, ages, reassigned, rewritten))
        self.unshipped.clear()


class UnshippedRows:
    """Rows that belong in the consumer's next delta, although a read of ids does not list them.

    A read of ids has consumed them already, or a replica has written them. The bit for each row of
    the table is allocated at the first ``add``.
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
        """Return all ids, and those among them whose raw id has changed."""
        return tuple(rows.ids() for rows in self._sets) if self._sets else (_NO_IDS, _NO_IDS)

    def clear(self) -> None:
        for rows in self._sets:
            rows.clear()
