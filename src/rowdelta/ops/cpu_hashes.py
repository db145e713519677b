"""The Numba kernel for the inner loop of a row's hash."""

import numpy as np

from rowdelta.ops.jit import kernel


def weighted_sums(words: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """``words @ keys``, modulo 2**64."""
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
