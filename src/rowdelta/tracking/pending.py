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

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    def select(self, mask: np.ndarray) -> "Taken":
        earlier = None if self.earlier is None else self.earlier[torch.from_numpy(mask)]
        ids, ages = self.ids[mask], self.ages[mask]
        return Taken(ids, earlier, ages, np.intersect1d(self.reassigned, ids, assume_unique=True))


class Pending:
    def __init__(self, rows: int, sample: Sampler | None, has_id_map: bool) -> None:
        self.rows = RowSet(rows)
        self.reassigned = RowSet(rows if has_id_map else 0)
        self._sample = sample
        self._saved = RowSet(rows if sample else 0)  # the rows that have an earlier value
        self._chunks: list[tuple[np.ndarray, Tensor]] = []  # those values; no id comes twice
        self._returned: list[Taken] = []  # each outranks the chunks, and those before it

    @property
    def nbytes(self) -> int:
        sets = self.rows.nbytes + self.reassigned.nbytes + self._saved.nbytes
        chunks = sum(ids.nbytes + values.nbytes for ids, values in self._chunks)
        return sets + chunks + sum(taken.nbytes for taken in self._returned)

    def save_earlier(self, ids: np.ndarray) -> None:
        """Keep the present value of those ``ids`` that have not changed since the last read."""
        assert self._sample is not None
        new = self._saved.add(ids)
        if len(new) and (values := self._sample(torch.from_numpy(new))) is not None:
            self._chunks.append((new, values))
            if len(self._chunks) > _MAX_CHUNKS:  # bound the overhead of many tiny chunks
                self._chunks[_MAX_CHUNKS // 2 :] = [_joined(self._chunks[_MAX_CHUNKS // 2 :])]

    def clear(self) -> np.ndarray:
        """Forget everything, and return the ids that were pending."""
        self._chunks, self._returned = [], []
        if self._sample is not None:
            self._saved.ids(clear=True)
        if self.reassigned.nbytes:
            self.reassigned.ids(clear=True)
        return self.rows.ids(clear=True)

    def take(self) -> Taken:
        if self._sample is not None:  # a row that is being written is saved, but not yet marked
            self.rows.add(self._saved.ids())
        ids = self.rows.ids()
        taken = Taken(ids, self._earlier(ids), np.zeros(len(ids), np.int32), self.reassigned.ids())
        for returned in self._returned:
            where = ids.searchsorted(returned.ids)
            taken.ages[where] = returned.ages
            if taken.earlier is not None and returned.earlier is not None:
                taken.earlier[torch.from_numpy(where)] = returned.earlier.to(taken.earlier)
        self.clear()
        return taken

    def _earlier(self, ids: np.ndarray) -> Tensor | None:
        """The saved value of each row, or its present value if it has none."""
        if self._sample is None:
            return None
        saved = np.concatenate([ids[:0], *(some for some, _ in self._chunks)])
        unsaved = np.setdiff1d(ids, saved, assume_unique=True) if len(saved) < len(ids) else ids[:0]
        if (present := self._sample(torch.from_numpy(unsaved))) is None:
            return None
        unsorted, values = _joined([*self._chunks, (unsaved, present)])
        return values.index_select(0, torch.from_numpy(unsorted.argsort()).to(values.device))

    def put_back(self, taken: Taken) -> None:
        """Make rows pending again. Their earlier values replace any that were saved since."""
        if len(taken.ids):
            self.rows.add(taken.ids)
            self.reassigned.add(taken.reassigned)
            if taken.earlier is not None:
                self._saved.add(taken.ids)
            self._returned.append(taken)


def _joined(chunks: list[tuple[np.ndarray, Tensor]]) -> tuple[np.ndarray, Tensor]:
    ids, values = zip(*chunks, strict=True)
    return np.concatenate(ids), torch.cat([part.to(values[-1]) for part in values])
