"""Numba kernels for the row hashes of ``log.format.digests``."""

import numpy as np

from rowdelta.kernels.cpu.intrinsics import prefetch_row
from rowdelta.kernels.cpu.jit import inlined, kernel

_BYTES_AHEAD = 4096


def weighted_sums(words: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Compute ``words @ keys``, modulo 2**64."""
    sums = np.empty(len(words), np.int64)
    _weighted_sums(words, keys, sums)
    return sums


@kernel
def _weighted_sums(words: np.ndarray, keys: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(words)):
        total = 0
        for column in range(len(keys)):
            total += words[row, column] * keys[column]
        sums[row] = total


@kernel
def hash_rows(words: np.ndarray, keys: np.ndarray, ids: np.ndarray, hashes: np.ndarray) -> int:
    """Fill ``hashes`` with the hashes of float32 rows, whose bits are in ``words``.

    Returns:
        The bits of the largest magnitude, which spares the caller a pass. NaN is the largest.
    """
    largest, row_size = np.int32(0), 4 * len(keys)
    for row in range(len(words)):
        prefetch_row(words.ctypes.data + row * row_size + _BYTES_AHEAD, row_size)
        total = 0
        for column in range(len(keys)):
            total += words[row, column] * keys[column]
            largest = max(largest, np.int32(words[row, column] & 0x7FFFFFFF))
        hashes[row] = total * _key(2 * ids[row])
    return int(largest)


@inlined
def _key(number: int) -> np.int64:
    bits = np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)) | np.uint64(1))
