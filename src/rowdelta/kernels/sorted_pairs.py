"""Arrays of int64 (key, value) pairs on the host, sorted by key and then by value.

NumPy releases the GIL in every slow step here.
"""

from typing import NamedTuple

import numpy as np


class Pairs(NamedTuple):
    """The pairs ``(keys[i], values[i])``. The methods that search require them to be sorted."""

    keys: np.ndarray
    values: np.ndarray

    @property
    def size(self) -> int:
        return len(self.keys)

    def select(self, index: np.ndarray | slice) -> "Pairs":
        return Pairs(self.keys[index], self.values[index])

    def is_in_order(self) -> bool:
        keys, values = self
        is_tie_in_order = (keys[:-1] == keys[1:]) & (values[:-1] < values[1:])
        return bool(((keys[:-1] < keys[1:]) | is_tie_in_order).all())

    def order(self) -> np.ndarray:
        """Return the indices that sort the pairs. Few keys repeat, so this beats ``np.lexsort``."""
        order = self.keys.argsort()
        keys = self.keys[order]
        repeats = np.flatnonzero(keys[:-1] == keys[1:])
        is_tied = np.zeros(self.size, bool)
        is_tied[repeats] = is_tied[repeats + 1] = True
        tied = order[is_tied]
        order[is_tied] = tied[np.lexsort((self.values[tied], self.keys[tied]))]
        return order

    def distinct(self) -> "Pairs":
        """Return the pairs sorted, without duplicates."""
        keys, values = pairs = self.select(self.order())
        is_first = np.ones(self.size, bool)
        is_first[1:] = (keys[:-1] != keys[1:]) | (values[:-1] != values[1:])
        return pairs.select(is_first)

    def searchsorted(self, others: "Pairs") -> np.ndarray:
        """Count, for each of ``others``, the pairs here that sort before it."""
        low = self.keys.searchsorted(others.keys)
        if not self.size:
            return low
        tied = np.flatnonzero(self.keys.take(low, mode="clip") == others.keys)
        high = self.keys.searchsorted(others.keys[tied], side="right")
        while len(tied):  # bisect the values of each key
            middle = (low[tied] + high) // 2
            is_before = self.values.take(middle, mode="clip") < others.values[tied]
            low[tied[is_before]] = middle[is_before] + 1
            high = np.where(is_before, high, middle)
            is_open = low[tied] < high
            tied, high = tied[is_open], high[is_open]
        return low

    def has(self, others: "Pairs") -> np.ndarray:
        """Return a mask of the ``others`` that occur here. There must be at least one pair here."""
        nearest = self.select(self.searchsorted(others).clip(max=self.size - 1))
        return (nearest.keys == others.keys) & (nearest.values == others.values)

    def has_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the ``keys`` that occur here. There must be at least one pair here."""
        return self.keys.take(self.keys.searchsorted(keys), mode="clip") == keys

    def merged(self, others: "Pairs") -> "Pairs":
        """Merge these pairs with ``others``, which must be sorted too."""
        theirs = self.searchsorted(others) + np.arange(others.size)
        is_ours = np.ones(self.size + others.size, bool)
        is_ours[theirs] = False
        keys, values = np.empty((2, len(is_ours)), np.int64)
        keys[is_ours], values[is_ours] = self
        keys[theirs], values[theirs] = others
        return Pairs(keys, values)


NO_PAIRS = Pairs(np.empty(0, np.int64), np.empty(0, np.int64))


def distinct(values: np.ndarray) -> np.ndarray:
    """Return the values sorted, without duplicates. ``np.unique`` takes several times as long."""
    ascending = np.sort(values, axis=None)
    is_first = np.ones(len(ascending), bool)
    is_first[1:] = ascending[:-1] != ascending[1:]
    return ascending[is_first]
