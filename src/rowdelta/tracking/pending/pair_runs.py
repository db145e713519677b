"""A growing collection of pairs, to which adding costs about the same however many it holds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rowdelta.kernels.sorted_pairs import NO_PAIRS, Pairs

_RATIO = 4  # a run is joined to the one before it unless that is more times larger than this
_PARTS = 8  # no join handles more than one of this many parts of the capacity
_SMALL = 1 << 14  # but this many pairs are always joined, since that takes no time

Join = Callable[[Pairs, Pairs], Pairs]


@dataclass(frozen=True, eq=False)
class PairRuns:
    """Pairs in a few runs, the oldest first. It never changes.

    New pairs form a run, and runs of a similar size are joined. Large runs are left alone, so that
    no single addition pays for all that came before it.

    Either each run is in order, and ``merged`` adds to them, or ``appended`` does.
    """

    runs: tuple[Pairs, ...] = ()

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)

    @property
    def nbytes(self) -> int:
        return sum(run.keys.nbytes + run.values.nbytes for run in self.runs)

    def unknown(self, pairs: Pairs) -> Pairs:
        """Those of ``pairs`` that it does not hold."""
        for run in self.runs:
            pairs = pairs.select(~run.has(pairs))
        return pairs

    def with_unknown_keys(self, pairs: Pairs) -> Pairs:
        """Those of ``pairs`` whose key it does not hold."""
        for run in self.runs:
            pairs = pairs.select(~run.has_keys(pairs.keys))
        return pairs

    def merged(self, pairs: Pairs, capacity: int) -> "PairRuns":
        """With as many of ``pairs``, which are in order, as there is room for."""
        return self._with(pairs, capacity, Pairs.merged)

    def appended(self, pairs: Pairs, capacity: int) -> "PairRuns":
        """With as many of ``pairs`` as there is room for."""
        return self._with(pairs, capacity, _concatenated)

    def in_order(self) -> Pairs:
        """A copy of all that was merged."""
        return functools.reduce(Pairs.merged, self.runs or [NO_PAIRS], NO_PAIRS)

    def oldest_first(self) -> Pairs:
        """A copy of all that was appended."""
        return _concatenated(NO_PAIRS, *self.runs)

    def _with(self, pairs: Pairs, capacity: int, join: Join) -> "PairRuns":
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
