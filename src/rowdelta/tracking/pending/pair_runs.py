"""An immutable collection of pairs, where adding costs about the same however many it holds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rowdelta.kernels.sorted_pairs import NO_PAIRS, Pairs

_RATIO = 4  # a new run is joined to the one before it, unless that is over this many times larger
_PARTS = 8  # a join makes no run larger than the capacity divided by this
_SMALL = 1 << 14  # except up to this many pairs, which take no time to join


@dataclass(frozen=True, eq=False)
class PairRuns:
    """Pairs in a few arrays, called runs as in a merge sort, with the oldest first.

    New pairs form a run, and runs of a similar size are joined. Large runs are left alone, so that
    no single addition pays for all that came before it.

    Use either ``merged`` and ``in_order``, which keep each run sorted, or ``appended`` and
    ``oldest_first``.
    """

    runs: tuple[Pairs, ...] = ()

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)

    @property
    def nbytes(self) -> int:
        return sum(run.keys.nbytes + run.values.nbytes for run in self.runs)

    def unknown(self, pairs: Pairs) -> Pairs:
        """Return those of ``pairs`` that no run holds."""
        for run in self.runs:
            pairs = pairs.select(~run.has(pairs))
        return pairs

    def with_unknown_keys(self, pairs: Pairs) -> Pairs:
        """Return those of ``pairs`` whose key no run holds."""
        for run in self.runs:
            pairs = pairs.select(~run.has_keys(pairs.keys))
        return pairs

    def merged(self, pairs: Pairs, capacity: int) -> "PairRuns":
        """Return a collection that also has the sorted ``pairs``, up to ``capacity``."""
        return self._with(pairs, capacity, Pairs.merged)

    def appended(self, pairs: Pairs, capacity: int) -> "PairRuns":
        """Return a collection that also has ``pairs`` at its end, up to ``capacity``."""
        return self._with(pairs, capacity, _concatenated)

    def in_order(self) -> Pairs:
        """Copy all pairs, sorted."""
        return functools.reduce(Pairs.merged, self.runs or [NO_PAIRS], NO_PAIRS)

    def oldest_first(self) -> Pairs:
        """Copy all pairs, in the order in which they were appended."""
        return _concatenated(NO_PAIRS, *self.runs)

    def _with(self, pairs: Pairs, capacity: int, join: Callable[..., Pairs]) -> "PairRuns":
        room = capacity - self.size
        if pairs.size > room:
            pairs = pairs.select(np.arange(room))  # a slice would keep the rest alive
        if not pairs.size:
            return self
        largest = max(capacity // _PARTS, _SMALL)
        runs = list(self.runs)
        while runs and runs[-1].size <= _RATIO * pairs.size:
            if runs[-1].size + pairs.size > largest:
                break
            pairs = join(runs.pop(), pairs)
        return PairRuns((*runs, pairs))


def _concatenated(*parts: Pairs) -> Pairs:
    keys, values = zip(*parts, strict=True)
    return Pairs(np.concatenate(keys), np.concatenate(values))
