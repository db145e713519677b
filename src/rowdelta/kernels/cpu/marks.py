"""Numba kernels for marks. Any number of captures may run beside a drain.

No kernel returns an array. Python handles a signal just as a kernel returns, so the result could be
lost, and Numba turns an exception that is raised while it wraps an array into a SystemError.
"""

import numpy as np
from numba import carray
from torch import Tensor

from rowdelta.errors import ArgumentError
from rowdelta.kernels import geometry
from rowdelta.kernels.cpu.intrinsics import (
    atomic_add,
    fence,
    load_integer,
    nonzero_bytes,
    pointer_to,
    popcount,
    prefetch,
    store_release,
    trailing_zeros,
)
from rowdelta.kernels.cpu.jit import inlined, kernel, subroutine
from rowdelta.kernels.geometry import BLOCK, BLOCK_SHIFT, WORDS_PER_BLOCK

_CLEAR_BATCH = 32  # words; few enough that their marks are still in the cache
# Prefetch distances. Skewed ids mostly hit the cache, so it takes many to keep the memory busy.
_IDS_AHEAD = 256
_BLOCKS_AHEAD = 16
_BYTES_AHEAD = 8192


def capture(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    routes: np.ndarray,
    num_keys: int,
    out_of_range_marks_row_0: bool,
) -> None:
    """Mark a batch's ids. Making arrays takes as long as a small batch, so pass addresses."""
    has_bags = lengths is None or lengths.data_ptr() or not lengths.numel()
    if not (marks.data_ptr() and values.data_ptr() and has_bags):
        raise ArgumentError("the marks or the ids have no memory, as fake tensors have none")
    _capture(
        marks.data_ptr(),
        geometry.summary_start(marks.numel()),
        0 if counts is None else counts.data_ptr(),
        values.data_ptr(),
        values.element_size(),
        values.numel(),
        0 if lengths is None else lengths.data_ptr(),
        0 if lengths is None else lengths.element_size(),
        0 if lengths is None else lengths.numel() // num_keys,
        routes,
        num_keys,
        out_of_range_marks_row_0,
    )


@kernel
def _capture(
    marks: int,
    summary: int,
    counts: int,
    values: int,
    id_size: int,
    num_ids: int,
    lengths: int,
    length_size: int,
    stride: int,
    routes: np.ndarray,
    num_keys: int,
    out_of_range_marks_row_0: bool,
) -> None:
    """Mark every route. ``length_size`` is 0 without lengths, and ``counts`` is 0 if unwanted."""
    bounds = np.empty(num_keys + 1, np.int64)
    bounds[0] = total = 0
    for key in range(num_keys):
        for bag in range(key * stride, (key + 1) * stride):
            total += min(max(load_integer(lengths, bag, length_size), 0), num_ids)
        bounds[key + 1] = total = min(total, num_ids) if length_size else num_ids

    counters = carray(pointer_to(counts), 2 * len(routes), np.int64)
    for route in range(len(routes)):
        key, base, rows = routes[route, 0], routes[route, 1], routes[route, 2]
        if key < 0:
            continue
        ids, count = values + id_size * bounds[key], bounds[key + 1] - bounds[key]
        out_of_range = mark_ids(marks, summary, base, rows, ids, id_size, count)
        if counts:
            atomic_add(counters, 2 * route, count)
        if counts and out_of_range:
            atomic_add(counters, 2 * route + 1, out_of_range)
        if out_of_range_marks_row_0 and out_of_range:
            mark_ids(marks, summary, base, rows, bounds.ctypes.data, 8, 1)  # bounds[0] is 0


@subroutine
def mark_ids(
    address: int, summary: int, base: int, rows: int, ids: int, id_size: int, num_ids: int
) -> int:
    """Mark one route's ids, and return how many were out of range.

    ``address`` points to the marks, and ``ids`` to integers of ``id_size`` bytes.
    """
    marks = carray(pointer_to(address), summary, np.uint8)
    out_of_range = 0
    for i in range(min(_IDS_AHEAD, num_ids)):
        prefetch(marks, base + load_integer(ids, i, id_size))
    for i in range(num_ids):
        if i + _IDS_AHEAD < num_ids:
            prefetch(marks, base + load_integer(ids, i + _IDS_AHEAD, id_size))
        row = load_integer(ids, i, id_size)
        if np.uint64(row) < np.uint64(rows):
            marks[np.uint64(base + row)] = 1
            store_release(marks, summary + ((base + row) >> BLOCK_SHIFT))
        else:
            out_of_range += 1
    return out_of_range


def drain(marks: Tensor, bounds: np.ndarray, ids: Tensor, counts: Tensor) -> None:
    flags, start = marks.numpy(), bounds[-1]
    _drain(flags[:start], flags[start:-1], bounds, ids.numpy(), counts.numpy())


@kernel
def _drain(
    marks: np.ndarray, summary: np.ndarray, bounds: np.ndarray, ids: np.ndarray, counts: np.ndarray
) -> None:
    blocks = np.empty(len(summary), np.int64)
    blocks = blocks[: _list_blocks(summary, blocks)]
    for block in blocks:
        summary[block] = 0
    # A capture sets a row and then its block; a drain clears the block and then reads the rows.
    # So a row that this drain misses leaves its block set for the next one.
    fence()

    starts = np.empty(_CLEAR_BATCH + WORDS_PER_BLOCK, np.int64)
    words = np.empty(len(starts), np.uint64)
    moved, left, i = 0, 0, 0
    for table in range(len(bounds) - 1):
        base, end, moved_before = bounds[table], bounds[table + 1], moved
        while i < len(blocks) and blocks[i] * BLOCK < end:
            count = 0
            while count < _CLEAR_BATCH and i < len(blocks) and blocks[i] * BLOCK < end:
                ahead = blocks[min(i + _BLOCKS_AHEAD, len(blocks) - 1)] * BLOCK
                for w in range(WORDS_PER_BLOCK):
                    prefetch(marks, ahead + w * 64)
                    start = starts[np.uint64(count)] = blocks[i] * BLOCK + w * 64
                    word = words[np.uint64(count)] = nonzero_bytes(marks, start)
                    count += word != 0  # a branch here would be unpredictable
                i += 1
            for j in range(count):
                start, word = starts[np.uint64(j)], words[np.uint64(j)]
                # Byte by byte: a wider store would erase the marks that were set since the load.
                while word and moved < len(ids):
                    byte = start + trailing_zeros(word)
                    marks[np.uint64(byte)] = 0
                    ids[np.uint64(moved)] = byte - base
                    moved += 1
                    word &= word - np.uint64(1)
                if word:
                    left += popcount(word)
                    summary[np.uint64(start >> BLOCK_SHIFT)] = 1
        counts[table] = moved - moved_before
    counts[-1] = left
    fence()  # the caller reads the weights next


@inlined
def _list_blocks(summary: np.ndarray, blocks: np.ndarray) -> int:
    """Write the indices of the marked blocks to ``blocks``, and return their number."""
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
    return count


@kernel
def nonzero_rows(words: np.ndarray, width: int, rows: np.ndarray) -> int:
    """List the rows, of ``width`` words each, that have any bit set, and return their number.

    The loop is tuned for input that is mostly zero.
    """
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
    return count


@inlined
def _any_bit(words: np.ndarray) -> bool:
    bits = 0
    for i in range(len(words)):
        bits |= words[i]
    return bits != 0
