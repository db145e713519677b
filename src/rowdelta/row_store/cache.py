"""A replica's cache of the rows of one format, which always holds them as of its own position.

It is set-associative: a row can lie in any of the ``_WAYS`` slots of one set, and a new row takes
the slot that has had the fewest hits. So it has no pointers, and a fixed size. The kernels keep the
GIL, which makes each call atomic.
"""

from typing import Any, NamedTuple

import numpy as np

from rowdelta.kernels.cpu.intrinsics import copy_bytes, prefetch_address, prefetch_row
from rowdelta.kernels.cpu.jit import exclusive_kernel, inlined

_WAYS = 8
_SLOT_OVERHEAD = 9  # bytes: a key and a counter
_MAX_HITS = 15
_AGING_PERIOD = 8 * _WAYS  # a slot forgets one hit in this many insertions into its set, on average
_MIN_CAPACITY = 256
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Lookup(NamedTuple):
    """The distinct rows of a request.

    Attributes:
        rows: A matrix whose first ``num_rows`` rows are those. It has one of a few heights, since
            the lookup kernel makes a plan for each.
        missing: For each row that the cache lacks, its place in ``rows``, its table and its id.
    """

    rows: np.ndarray
    num_rows: int
    missing: np.ndarray


class RowCache:
    """Holds as many rows as fit into ``nbytes``, including its own index.

    Args:
        sizes: The number of rows of each of the program's remote tables, or -1 for one that has
            another format.
        stride: The bytes of a row.
    """

    def __init__(self, sizes: list[int], stride: int, nbytes: int) -> None:
        self._sizes = np.array(sizes, np.int64)
        own_sizes = self._sizes.clip(min=0)
        self._first_keys = 1 + own_sizes.cumsum() - own_sizes  # key 0 marks an empty slot
        needed_sets = int(own_sizes.sum()) // _WAYS + 1
        num_sets = max(1, min(needed_sets, nbytes // (_WAYS * (stride + _SLOT_OVERHEAD))))
        self._keys = np.zeros((num_sets, _WAYS), np.int64)
        self._hits = np.zeros((num_sets, _WAYS), np.uint8)
        self._rows = np.zeros((num_sets * _WAYS, stride), np.uint8)  # pages come as they are used
        nothing = np.zeros(0, np.int64)
        self.insert(nothing, self.look_up(nothing, nothing).rows[:0])  # compiles the kernels

    def keys_of(self, tables: np.ndarray | int, ids: np.ndarray) -> np.ndarray:
        """Return a number for each row, which no other row of this format has."""
        return self._first_keys[tables] + ids

    def look_up(self, tables: np.ndarray, ids: np.ndarray) -> Lookup:
        """Copy out the cached rows, and replace each id of this format with its row's place.

        Raises:
            IndexError: An id is out of range.
        """
        capacity = _MIN_CAPACITY
        while capacity < len(ids):
            capacity *= 4
        rows = np.empty((capacity, self._rows.shape[1]), np.uint8)
        missing = np.empty((len(ids), 3), np.int64)
        state = self._sizes, self._first_keys, self._keys, self._hits, self._rows
        count, num_missing = _look_up(*state, tables, ids, rows, missing)
        if count < 0:
            raise IndexError("index out of range in self")
        return Lookup(rows, count, missing[:num_missing])

    def insert(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Add rows, in place of others if need be. ``rows`` may lack the padding."""
        _insert(self._keys, self._hits, self._rows, keys, np.ascontiguousarray(rows), True)

    def overwrite(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Give new values to those of the rows that are cached."""
        _insert(self._keys, self._hits, self._rows, keys, np.ascontiguousarray(rows), False)


@inlined
def _mix(number: int) -> Any:
    return np.int64((np.uint64(number) * _GOLDEN) >> np.uint64(24))


@inlined
def _set_of(key: int, num_sets: int) -> int:
    """Scatter the keys, but give each set the same number, so that a large cache holds them all."""
    return (key + _mix((key - 1) // num_sets)) % num_sets


@inlined
def _way_of(keys: np.ndarray, set_index: int, key: int) -> int:
    found = -1
    for way in range(_WAYS):
        if keys[set_index, way] == key:
            found = way
    return found


@exclusive_kernel
def _look_up(
    sizes: np.ndarray,
    first_keys: np.ndarray,
    keys: np.ndarray,
    hits: np.ndarray,
    cached: np.ndarray,
    tables: np.ndarray,
    ids: np.ndarray,
    rows: np.ndarray,
    missing: np.ndarray,
) -> tuple[int, int]:
    """Return the number of distinct rows, or -1 for a bad id, and the number of missing ones.

    Each of the three passes prefetches for the next, since nearly every access misses the CPU's
    caches.
    """
    mask = 2 * len(rows) - 1
    seen = np.full(mask + 1, -1, np.int32)  # a hash table of places
    distinct = np.empty((len(ids), 3), np.int64)  # by place: a key, its table, its set or slot
    count = 0
    for index in range(len(ids)):
        table = tables[index]
        if table < 0 or sizes[table] < 0:
            continue
        if not 0 <= ids[index] < sizes[table]:
            return -1, 0
        key = first_keys[table] + ids[index]
        entry = _mix(key) & mask
        while seen[entry] >= 0 and distinct[seen[entry], 0] != key:
            entry = (entry + 1) & mask
        if seen[entry] < 0:
            seen[entry], set_index = count, _set_of(key, len(keys))
            distinct[count, 0], distinct[count, 1], distinct[count, 2] = key, table, set_index
            prefetch_row(keys.ctypes.data + set_index * _WAYS * 8, _WAYS * 8)
            prefetch_address(hits.ctypes.data + set_index * _WAYS)
            count += 1
        ids[index] = seen[entry]

    stride, num_missing = cached.shape[1], 0
    for place in range(count):
        key, table, set_index = distinct[place, 0], distinct[place, 1], distinct[place, 2]
        way = _way_of(keys, set_index, key)
        if way < 0:
            distinct[place, 2] = -1
            missing[num_missing, 0], missing[num_missing, 1] = place, table
            missing[num_missing, 2] = key - first_keys[table]
            num_missing += 1
        else:
            slot = set_index * _WAYS + way
            distinct[place, 2] = slot
            hits[set_index, way] = min(hits[set_index, way] + 1, _MAX_HITS)
            prefetch_row(cached.ctypes.data + slot * stride, stride)

    for place in range(count):
        slot = distinct[place, 2]
        if slot >= 0:
            copy_bytes(
                rows.ctypes.data + place * stride, cached.ctypes.data + slot * stride, stride
            )
    return count, num_missing


@exclusive_kernel
def _insert(
    keys: np.ndarray,
    hits: np.ndarray,
    cached: np.ndarray,
    new_keys: np.ndarray,
    rows: np.ndarray,
    evicts: bool,
) -> None:
    for index, key in enumerate(new_keys):
        set_index = _set_of(key, len(keys))
        way = _way_of(keys, set_index, key)
        if way < 0 and evicts:
            way = int(hits[set_index].argmin())  # an empty slot has none
            aged = _mix(key + keys[set_index, way]) % _AGING_PERIOD
            if aged < _WAYS and hits[set_index, aged] > 1:
                hits[set_index, aged] -= 1
            keys[set_index, way], hits[set_index, way] = key, 1
        if way >= 0:
            target = cached.ctypes.data + (set_index * _WAYS + way) * cached.shape[1]
            copy_bytes(target, rows.ctypes.data + index * rows.shape[1], rows.shape[1])
