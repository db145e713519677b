"""Numba kernels that check lengths and offsets, each in one pass."""

import numpy as np

from rowdelta.ops.jit import kernel


@kernel
def sum_by_key(lengths: np.ndarray, num_ids: int, totals: np.ndarray) -> bool:
    """Fill in each key's total. Returns whether the lengths share out exactly ``num_ids`` ids."""
    stride = len(lengths) // len(totals)
    stray = False  # a length outside 0 to num_ids. Without one, no sum can overflow.
    for key in range(len(totals)):
        bags = lengths[key * stride : (key + 1) * stride]
        total = 0
        for bag in range(len(bags)):
            length = np.int64(bags[bag])
            stray |= bool(np.uint64(length) > np.uint64(num_ids))
            total += int(length)
        totals[key] = total
    return not stray and totals.sum() == num_ids


@kernel
def is_sorted(offsets: np.ndarray) -> bool:
    decreases = False
    for i in range(len(offsets) - 1):
        decreases |= offsets[i] > offsets[i + 1]
    return not decreases


@kernel
def are_offsets_of(offsets: np.ndarray, lengths: np.ndarray) -> bool:
    """There must be one more offset than lengths."""
    differs = offsets[0] != 0
    for i in range(len(lengths)):
        differs |= np.int64(offsets[i + 1]) - np.int64(offsets[i]) != lengths[i]
    return not differs
