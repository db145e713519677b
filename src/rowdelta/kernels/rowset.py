"""Sets of row ids on the host."""

import numpy as np

from rowdelta import kernels
from rowdelta.kernels import geometry

_NO_IDS = np.empty(0, np.int64)


class RowSet:
    """A bitset of row ids. Every operation costs O(rows involved), not O(rows of the table).

    Ids must be int64 and in range. The caller provides the locking.
    """

    def __init__(self, rows: int) -> None:
        padded = geometry.num_blocks(rows) * geometry.BLOCK  # a drain reads whole blocks
        self._words = np.zeros(padded // 64, np.uint64)
        self._dirty = np.zeros(-(-len(self._words) // 64), np.uint64)  # one bit per used word
        self._has_bits = False
        self._adopted = _NO_IDS  # members whose bits are not set yet

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._dirty.nbytes

    def add(self, ids: np.ndarray) -> None:
        if len(ids):
            self._has_bits = True
            kernels.cpu.sets.set_rows(self._words, self._dirty, ids)

    def add_new(self, ids: np.ndarray) -> np.ndarray:
        """Add ``ids``, and return those that were new, once each."""
        self.settle()
        self._has_bits = True
        new = np.empty(len(ids), np.int64)
        count = kernels.cpu.sets.add_rows(self._words, self._dirty, ids, new)
        return new[:count].copy()

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the ids that are members."""
        bits = self._words.view(np.int64)[ids >> 6] >> (ids & 63)
        is_adopted = self._adopted.searchsorted(ids) < self._adopted.searchsorted(ids, "right")
        return (bits & 1).astype(bool) | is_adopted

    def addresses(self) -> tuple[int, int]:
        """Return the addresses of the two bitmaps, for a kernel that calls ``add_rows`` on them."""
        return self._words.ctypes.data, self._dirty.ctypes.data

    def expect_members(self) -> None:
        """Note that a kernel is about to add members through ``addresses``. Call it each time."""
        self._has_bits = True

    def adopt(self, ids: np.ndarray) -> None:
        """Add sorted, unique ids without copying them. The caller gives up the array.

        This is the fast path for a set that is about to be listed and cleared. If these are its
        only members, ``ids`` returns the same array, and no bit is ever set.
        """
        if len(ids):
            self.settle()
            self._adopted = ids

    def ids(self) -> np.ndarray:
        """Return the members in ascending order."""
        if not self._has_bits:
            return self._adopted
        self.settle()
        count = kernels.cpu.sets.count_rows(self._words, self._dirty)
        out = np.empty(count + kernels.cpu.sets.UNROLL, np.int64)  # NumPy asks for huge pages
        kernels.cpu.sets.list_rows(self._words, self._dirty, out)
        return out[:count]

    def clear(self) -> None:
        self._adopted = _NO_IDS
        if self._has_bits:
            kernels.cpu.sets.clear_rows(self._words, self._dirty)
            self._has_bits = False

    def settle(self) -> None:
        """Set the bits of the adopted ids, and drop the reference to their array."""
        self.add(self._adopted)
        self._adopted = _NO_IDS
