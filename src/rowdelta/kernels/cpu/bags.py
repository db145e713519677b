"""Numba kernels that check lengths and offsets, each in one pass."""

import functools
import inspect
from collections.abc import Callable

import numpy as np

from rowdelta.kernels.cpu.intrinsics import load_integer
from rowdelta.kernels.cpu.jit import callback, kernel, subroutine


@subroutine
def sum_lengths(address: int, size: int, first: int, end: int, num_ids: int) -> int:
    """Sum a range of ``size``-byte lengths. Return -1 if one is negative or above ``num_ids``."""
    total, out_of_range = 0, False  # lengths that are in range cannot overflow the sum
    for bag in range(first, end):
        length = load_integer(address, bag, size)
        out_of_range |= bool(np.uint64(length) > np.uint64(num_ids))
        total += length
    return -1 if out_of_range else total


@functools.cache
def sum_lengths_from_python() -> Callable[[int, int, int, int, int], int]:
    """Return ``sum_lengths`` as a C function, since making an array takes longer than a sum."""
    return callback(inspect.unwrap(sum_lengths), "int64(int64, int64, int64, int64, int64)").ctypes


@kernel
def sum_by_key(lengths: np.ndarray, num_ids: int, totals: np.ndarray) -> bool:
    """Fill ``totals`` with each key's number of ids, and tell whether the lengths are valid."""
    address, stride = lengths.ctypes.data, len(lengths) // len(totals)
    rest = num_ids
    for key in range(len(totals)):
        totals[key] = sum_lengths(
            address, lengths.itemsize, key * stride, (key + 1) * stride, num_ids
        )
        if totals[key] < 0:
            return False
        rest -= totals[key]
    return rest == 0


@kernel
def is_sorted(offsets: np.ndarray) -> bool:
    decreases = False
    for i in range(len(offsets) - 1):
        decreases |= offsets[i] > offsets[i + 1]
    return not decreases


@kernel
def are_offsets_of(offsets: np.ndarray, lengths: np.ndarray) -> bool:
    """Tell whether ``offsets``, which has one more entry, is the running sum of ``lengths``."""
    differs = offsets[0] != 0
    for i in range(len(lengths)):
        differs |= np.int64(offsets[i + 1]) - np.int64(offsets[i]) != lengths[i]
    return not differs
