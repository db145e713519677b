"""What one consumer has yet to read of one table. Ids are local; the tracker does the locking."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops.rowset import RowSet

Sampler = Callable[[Tensor], Tensor | None]

_MAX_CHUNKS = 256


@dataclass
class Taken:
    """Rows removed from a ``Pending``, with all that is needed to put them back."""

    ids: np.ndarray  # sorted
    earlier: Tensor | None  # for each id, its value before its first change
    ages: np.ndarray  # for each id, the number of reads that have left it out
    reassigned: np.ndarray  # the ids whose raw id has changed

    def select(self, mask: np.ndarray) -> "Taken":
        earlier = None if self.earlier is None else self.earlier[torch.from_numpy(mask)]
        ids, ages = self.ids[mask], self.ages[mask]
        return Taken(ids, earlier, ages, np.intersect1d(self.reassigned, ids, assume_unique=True))


class Pending:
    def __init__(self, rows: int, sample: Sampler | None, has_id_map: bool) -> None:
        self.rows = RowSet(rows)
        self.reassigned = RowSet(rows if has_id_map else 0)
        self._sample = sample
        self._saved = RowSet(rows if sample else 0)
        self._earlier: list[tuple[np.ndarray, Tensor]] = []  # of equal ids, the last one counts
        self._ages: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def nbytes(self) -> int:
        sets = self.rows.nbytes + self.reassigned.nbytes + self._saved.nbytes
        earlier = sum(ids.nbytes + values.nbytes for ids, values in self._earlier)
        return sets + earlier + sum(ids.nbytes + ages.nbytes for ids, ages in self._ages)

    def save_earlier(self, ids: np.ndarray) -> None:
        """Keep the present value of those ``ids`` that have not changed since the last read."""
        assert self._sample is not None
        new = self._saved.add(ids)
        if not len(new) or (values := self._sample(torch.from_numpy(new))) is None:
            return
        self.rows.add(new)
        self._earlier.append((new, values))
        if len(self._earlier) > _MAX_CHUNKS:  # bound the overhead of many tiny chunks
            ids_of, values_of = zip(*self._earlier[_MAX_CHUNKS // 2 :], strict=True)
            self._earlier[_MAX_CHUNKS // 2 :] = [(np.concatenate(ids_of), torch.cat(values_of))]

    def clear(self) -> np.ndarray:
        """Forget everything, and return the ids that were pending."""
        self._earlier, self._ages = [], []
        if self._sample is not None:
            self._saved.ids(clear=True)
        if self.reassigned.nbytes:
            self.reassigned.ids(clear=True)
        return self.rows.ids(clear=True)

    def take(self) -> Taken:
        ids = self.rows.ids()
        ages = np.zeros(len(ids), np.int32)
        for some, their_ages in self._ages:
            ages[ids.searchsorted(some)] = their_ages
        taken = Taken(ids, self._gather_earlier(ids), ages, self.reassigned.ids())
        self.clear()
        return taken

    def _gather_earlier(self, ids: np.ndarray) -> Tensor | None:
        if self._sample is None:
            return None
        earlier = self._sample(torch.from_numpy(ids))  # right for rows that were only looked up
        if earlier is not None:
            for some, values in self._earlier:
                where = torch.from_numpy(ids.searchsorted(some)).to(earlier.device)
                earlier.index_copy_(0, where, values.to(earlier))
        return earlier

    def put_back(self, taken: Taken) -> None:
        """Make rows pending again. Their earlier values replace any that were saved since."""
        if not len(taken.ids):
            return
        self.rows.add(taken.ids)
        self.reassigned.add(taken.reassigned)
        if taken.earlier is not None:
            self._saved.add(taken.ids)
            self._earlier.append((taken.ids, taken.earlier))
        if taken.ages.any():
            self._ages.append((taken.ids, taken.ages))
