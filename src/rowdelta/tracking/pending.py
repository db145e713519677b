"""What one consumer has yet to read of one table. Ids are local; the tracker does the locking."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops.rowset import RowSet

Sampler = Callable[[Tensor], Tensor | None]

_MAX_CHUNKS = 256


@dataclass(frozen=True)
class PendingRows:
    """Some pending rows of one table, with all that a ``Pending`` knows of them."""

    ids: np.ndarray  # sorted
    earlier: Tensor | None  # for each id, its value before its first change
    ages: np.ndarray  # for each id, the number of reads that have left it out
    reassigned: np.ndarray  # the ids whose raw id has changed

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    def split(self, ids: np.ndarray) -> tuple["PendingRows", "PendingRows"]:
        """Those that are among the unique ``ids``, and the rest."""
        among = np.isin(self.ids, ids, assume_unique=True)
        return self._select(among), self._select(~among)

    def _select(self, mask: np.ndarray) -> "PendingRows":
        ids = self.ids[mask]
        earlier = None if self.earlier is None else self.earlier[torch.from_numpy(mask)]
        reassigned = np.intersect1d(self.reassigned, ids, assume_unique=True)
        return PendingRows(ids, earlier, self.ages[mask], reassigned)


class Pending:
    """The rows of one table that one consumer has yet to read.

    Args:
        rows: The number of local rows.
        sample: Reads the present values of rows, if the mode keeps earlier ones.
        has_id_map: Whether rows can change their raw id.
    """

    def __init__(self, rows: int, sample: Sampler | None, has_id_map: bool) -> None:
        self.rows = RowSet(rows)
        self.reassigned = RowSet(rows if has_id_map else 0)
        self._sample = sample
        self._saved = RowSet(rows if sample else 0)  # the rows that have an earlier value
        self._chunks: list[tuple[np.ndarray, Tensor]] = []  # those values; no id comes twice
        self._returned: list[PendingRows] = []  # each outranks the chunks, and those before it

    @property
    def nbytes(self) -> int:
        sets = self.rows.nbytes + self.reassigned.nbytes + self._saved.nbytes
        chunks = sum(ids.nbytes + values.nbytes for ids, values in self._chunks)
        return sets + chunks + sum(returned.nbytes for returned in self._returned)

    def save_earlier(self, ids: np.ndarray) -> None:
        """Keep the present value of those ``ids`` that have not changed since the last read."""
        assert self._sample is not None
        new = self._saved.add(ids)
        if not len(new):
            return
        values = self._sample(torch.from_numpy(new))
        if values is None:
            return
        self._chunks.append((new, values))
        if len(self._chunks) > _MAX_CHUNKS:  # bound the overhead of many tiny chunks
            half = _MAX_CHUNKS // 2
            self._chunks[half:] = [_joined(self._chunks[half:])]

    def clear(self) -> np.ndarray:
        """Forget everything, and return the ids that were pending."""
        self._chunks, self._returned = [], []
        if self._sample is not None:
            self._saved.ids(clear=True)
        if self.reassigned.nbytes:
            self.reassigned.ids(clear=True)
        return self.rows.ids(clear=True)

    def take(self) -> PendingRows:
        """Remove all rows, and return them. If it raises, they stay pending."""
        if self._sample is not None:  # a row that is being written is saved, but not yet marked
            self.rows.add(self._saved.ids())
        ids = self.rows.ids()
        earlier, ages = self._earlier(ids), np.zeros(len(ids), np.int32)
        for returned in self._returned:
            where = ids.searchsorted(returned.ids)
            ages[where] = returned.ages
            if earlier is not None and returned.earlier is not None:
                earlier[torch.from_numpy(where)] = returned.earlier.to(earlier)
        rows = PendingRows(ids, earlier, ages, self.reassigned.ids())
        self.clear()
        return rows

    def _earlier(self, ids: np.ndarray) -> Tensor | None:
        """The saved value of each row, or its present value if it has none."""
        if self._sample is None:
            return None
        no_ids = ids[:0]
        saved = np.concatenate([no_ids, *(some for some, _ in self._chunks)])
        unsaved = no_ids
        if len(saved) < len(ids):
            unsaved = np.setdiff1d(ids, saved, assume_unique=True)
        present = self._sample(torch.from_numpy(unsaved))
        if present is None:
            return None
        unsorted, values = _joined([*self._chunks, (unsaved, present)])
        return values.index_select(0, torch.from_numpy(unsorted.argsort()).to(values.device))

    def put_back(self, rows: PendingRows) -> None:
        """Make rows pending again. Their earlier values replace any that were saved since."""
        if not len(rows.ids):
            return
        self.rows.add(rows.ids)
        self.reassigned.add(rows.reassigned)
        if rows.earlier is not None:
            self._saved.add(rows.ids)
        self._returned.append(rows)


def _joined(chunks: list[tuple[np.ndarray, Tensor]]) -> tuple[np.ndarray, Tensor]:
    ids, values = zip(*chunks, strict=True)
    return np.concatenate(ids), torch.cat([part.to(values[-1]) for part in values])
