"""Numba kernels for marks. Any number of captures may run beside a drain."""

import numpy as np
from torch import Tensor

from rowdelta.ops import geometry
from rowdelta.ops.geometry import BLOCK, BLOCK_SHIFT
from rowdelta.ops.intrinsics import (
    atomic_add,
    fence,
    nonzero_bytes,
    prefetch,
    set_after,
    trailing_zeros,
)
from rowdelta.ops.jit import inlined, kernel

_WORDS_PER_BLOCK = BLOCK // 64
_CLEAR_BATCH = 32  # words; few enough that their marks are still in the cache
# Prefetch distances. Skewed ids mostly hit the cache, so it takes many to keep the memory busy.
_IDS_AHEAD = 256
_BLOCKS_AHEAD = 16
_BYTES_AHEAD = 8192


def capture(
    marks: Tensor,
    counts: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    routes: np.ndarray,
    num_keys: int,
) -> None:
    ids, flags = values.numpy(), marks.numpy()
    bags = np.array([len(ids)]) if lengths is None else lengths.numpy()
    _capture(flags, geometry.summary_start(len(flags)), counts.numpy(), ids, bags, routes, num_keys)


@kernel
def _capture(
    marks: np.ndarray,
    summary: int,
    counts: np.ndarray,
    values: np.ndarray,
    lengths: np.ndarray,
    routes: np.ndarray,
    num_keys: int,
) -> None:
    stride = len(lengths) // num_keys
    bounds = np.zeros(num_keys + 1, np.int64)
    total = 0
    for key in range(num_keys):
        bags = lengths[key * stride : (key + 1) * stride]
        for bag in range(len(bags)):
            total += bags[bag]
        bounds[key + 1] = min(max(total, bounds[key]), len(values))

    for route in range(len(routes)):
        key, base, rows = routes[route, 0], routes[route, 1], routes[route, 2]
        if key < 0:
            continue
        ids = values[bounds[key] : bounds[key + 1]]
        out_of_range = 0
        for i in range(min(_IDS_AHEAD, len(ids))):
            prefetch(marks, base + ids[i])
        for i in range(len(ids)):
            if i + _IDS_AHEAD < len(ids):
                prefetch(marks, base + ids[np.uint64(i + _IDS_AHEAD)])
            if np.uint64(np.int64(ids[i])) < np.uint64(rows):
                byte = base + ids[i]
                marks[np.uint64(byte)] = 1
                set_after(marks, summary + (byte >> BLOCK_SHIFT))
            else:
                out_of_range += 1
        atomic_add(counts, 2 * route, len(ids))
        if out_of_range:
            atomic_add(counts, 2 * route + 1, out_of_range)


@kernel
def drain(marks: np.ndarray, summary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clear one table's marks. Returns the 64-row words that had any: indices, and their bits."""
    blocks = _take_blocks(summary)
    # A capture sets a row and then its block; a drain clears the block and then reads the rows.
    # So a row that this drain misses leaves its block set for the next one.
    fence()

    indices = np.empty(len(blocks) * _WORDS_PER_BLOCK, np.int64)
    words = np.empty(len(indices), np.uint64)
    count = cleared = 0
    for i in range(len(blocks)):
        ahead = blocks[min(i + _BLOCKS_AHEAD, len(blocks) - 1)] * BLOCK
        for w in range(_WORDS_PER_BLOCK):
            prefetch(marks, ahead + w * 64)
            index = indices[np.uint64(count)] = blocks[i] * _WORDS_PER_BLOCK + w
            word = words[np.uint64(count)] = nonzero_bytes(marks, index * 64)
            count += word != 0  # a branch here would be unpredictable
        if count - cleared >= _CLEAR_BATCH or i == len(blocks) - 1:
            for j in range(cleared, count):
                word = words[np.uint64(j)]
                while word:  # byte by byte: a wider store would erase marks set since the load
                    marks[np.uint64(indices[np.uint64(j)] * 64 + trailing_zeros(word))] = 0
                    word &= word - np.uint64(1)
            cleared = count
    fence()  # the caller reads the weights next
    return indices[:count], words[:count]


@kernel
def _take_blocks(summary: np.ndarray) -> np.ndarray:
    blocks = np.empty(len(summary), np.int64)
    count = 0
    whole = len(summary) // 64 * 64
    for start in range(0, whole, 64):
        flags = nonzero_bytes(summary, start)
        while flags:
            blocks[count] = start + trailing_zeros(flags)
            count += 1
            flags &= flags - np.uint64(1)
    for block in range(whole, len(summary)):
        if summary[block]:
            blocks[count] = block
            count += 1
    for i in range(count):
        summary[blocks[i]] = 0
    return blocks[:count]


@kernel
def nonzero_rows(words: np.ndarray, width: int) -> np.ndarray:
    """The rows, of ``width`` words each, that have any bit set. Built for mostly zero input."""
    rows = np.empty(len(words) // width, np.int64)
    count = 0
    step = max(1, 512 // (width * words.itemsize))
    for first in range(0, len(rows), step):
        span = words[first * width : (first + step) * width]
        for byte in range(0, len(span) * words.itemsize, 64):
            prefetch(span, (byte + _BYTES_AHEAD) // words.itemsize)
        if _any_bit(span):
            for row in range(len(span) // width):
                if _any_bit(span[row * width : (row + 1) * width]):
                    rows[count] = first + row
                    count += 1
    return rows[:count].copy()


@inlined
def _any_bit(words: np.ndarray) -> bool:
    bits = 0
    for i in range(len(words)):
        bits |= words[i]
    return bits != 0
