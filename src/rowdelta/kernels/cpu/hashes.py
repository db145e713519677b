"""Numba kernels for the row hashes of ``log.format.digests``."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import cgutils
from numba.core.types import int64
from numba.core.types.containers import UniTuple

from rowdelta.kernels.cpu.intrinsics import (
    CACHE_LINE,
    fence,
    operation,
    pointer_to,
    prefetch,
    prefetch_row,
)
from rowdelta.kernels.cpu.jit import inlined, kernel

_BYTES_AHEAD = 4096
_MAGNITUDE = 0x7FFFFFFF  # the bits of a float32 without its sign
_INFINITY = 0x7F800000  # as a magnitude. That of a NaN is greater.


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
            largest = max(largest, np.int32(words[row, column] & _MAGNITUDE))
        hashes[row] = total * _key(2 * ids[row])
    return int(largest)


@kernel
def compare_rows(
    jobs: np.ndarray, ids: np.ndarray, keys: np.ndarray, hashes: np.ndarray, is_stale: np.ndarray
) -> None:
    """Flag the rows of float32 tables that do not have their ``hashes``.

    A job is a contiguous table's address, its width, the number of ``ids`` that it takes, the
    global id of its first row, and the index of that row in ``hashes``. Ids are local, and must be
    in range.
    """
    end = 0
    for number in range(len(jobs)):
        weight, dim, num_ids, row_offset, first_hash = jobs[number]
        start, end = end, end + num_ids
        rows_ahead = _rows_ahead(dim)
        for i in range(start, end):
            if i + rows_ahead < end:
                prefetch_row(weight + ids[i + rows_ahead] * 4 * dim, min(4 * dim, _BYTES_AHEAD))
                prefetch(hashes, first_hash + ids[i + rows_ahead])
            row = ids[i]
            words = carray(pointer_to(weight + row * 4 * dim), dim, np.int32)
            total = 0
            for column in range(dim):
                total += words[column] * keys[column]
            is_stale[i] = total * _key(2 * (row + row_offset)) != hashes[first_hash + row]


def new_words(count: int) -> np.ndarray:
    """Allocate the ``copied_words`` of ``copy_and_hash_rows``, at the start of a cache line."""
    padded = np.empty(count + CACHE_LINE // 4, np.int32)
    start = -padded.ctypes.data % CACHE_LINE // 4
    return padded[start : start + count]


@kernel
def copy_and_hash_rows(
    jobs: np.ndarray,
    ids: np.ndarray,
    positions: np.ndarray,
    keys: np.ndarray,
    hashes: np.ndarray,
    copies_all: bool,
    copied_ids: np.ndarray,
    copied_words: np.ndarray,
    results: np.ndarray,
    replaced: np.ndarray,
    num_replaced: np.ndarray,
) -> None:
    """Copy the rows that ``compare_rows`` would flag, or all rows, and update their ``hashes``.

    Each value is read once, so a copy has its hash even if another thread is writing the row.

    Args:
        positions: For each id, the number of rows between its job's address and its row.
        copied_ids: Gets the global ids of the copied rows.
        results: Gets a column for each job: the number of copied rows, the change in the sum of
            its hashes, and the global id of its first row with a NaN or an infinity, or else -1.
        replaced: Gets the index and the old value of each hash that changes.
    """
    end = num_copied = num_changed = 0
    target = int(np.int64(copied_words.ctypes.data))
    for number in range(len(jobs)):
        weight, dim, num_ids, row_offset, first_hash = jobs[number]
        start, end, before = end, end + num_ids, num_copied
        rows_ahead, change, nonfinite = _rows_ahead(dim), 0, -1
        has_whole_lines = target % CACHE_LINE == 0 and 4 * dim % CACHE_LINE == 0
        for i in range(start, end):
            if i + rows_ahead < end:
                later = weight + positions[i + rows_ahead] * 4 * dim
                prefetch_row(later, min(4 * dim, _BYTES_AHEAD))
                prefetch(hashes, first_hash + ids[i + rows_ahead])
            row = ids[i]
            source = weight + positions[i] * 4 * dim
            if has_whole_lines:
                total, largest = _stream_row(target, source, keys, dim)
            else:
                total, largest = _copy_row(target, source, keys, dim)
            if largest >= _INFINITY and nonfinite < 0:
                nonfinite = row + row_offset
            new, old = total * _key(2 * (row + row_offset)), hashes[first_hash + row]
            if new != old:
                replaced[num_changed, 0], replaced[num_changed, 1] = first_hash + row, old
                num_changed += 1
                hashes[first_hash + row] = new
                change += new - old
            if new != old or copies_all:  # if not, the next row takes its place
                copied_ids[num_copied] = row + row_offset
                num_copied += 1
                target += 4 * dim
        results[0, number] = num_copied - before
        results[1, number] = change
        results[2, number] = nonfinite
    num_replaced[0] = num_changed
    fence()  # another thread reads the copy, and streaming stores are not ordered otherwise


@inlined
def _copy_row(target: int, source: int, keys: np.ndarray, dim: int) -> tuple[int, int]:
    """Copy a row, and return ``words @ keys`` and the bits of its largest magnitude."""
    words = carray(pointer_to(source), dim, np.int32)
    copy = carray(pointer_to(target), dim, np.int32)
    total, largest = 0, np.int32(0)
    for column in range(dim):
        word = words[column]
        copy[column] = word
        total += word * keys[column]
        largest = max(largest, np.int32(word & _MAGNITUDE))
    return total, int(largest)


@operation(lambda target, source, keys, dim: UniTuple(int64, 2)(int64, int64, keys, int64))
def _stream_row(builder: Any, target: Any, source: Any, keys: Any, dim: Any) -> Any:
    """Do what ``_copy_row`` does, for a target of whole cache lines.

    Its streaming stores do not first read the target's lines, as ordinary stores would.
    """
    lanes, i32, i64 = CACHE_LINE // 4, ir.IntType(32), ir.IntType(64)
    narrow, wide = ir.VectorType(i32, lanes), ir.VectorType(i64, lanes)
    totals = cgutils.alloca_once_value(builder, wide(None))
    largest = cgutils.alloca_once_value(builder, narrow(None))

    def line_at(address: Any, column: Any) -> Any:
        offset = builder.mul(column, i64(4))
        return builder.inttoptr(builder.add(address, offset), narrow.as_pointer())

    def call(name: str, result: ir.Type, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    with cgutils.for_range_slice(builder, i64(0), dim, i64(lanes)) as (column, _):
        words = builder.load(line_at(source, column), align=4)
        store = builder.store(words, line_at(target, column), align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([i32(1)]))
        keys_at = builder.bitcast(builder.gep(keys, [column]), wide.as_pointer())
        products = builder.mul(builder.sext(words, wide), builder.load(keys_at, align=8))
        builder.store(builder.add(builder.load(totals), products), totals)
        magnitudes = builder.and_(words, narrow([_MAGNITUDE] * lanes))
        greater = call(f"llvm.smax.v{lanes}i32", narrow, builder.load(largest), magnitudes)
        builder.store(greater, largest)
    total = call(f"llvm.vector.reduce.add.v{lanes}i64", i64, builder.load(totals))
    bits = call(f"llvm.vector.reduce.smax.v{lanes}i32", i32, builder.load(largest))
    return cgutils.pack_array(builder, [total, builder.sext(bits, i64)])


@inlined
def _rows_ahead(dim: int) -> int:
    """Return how many rows ahead to prefetch."""
    return _BYTES_AHEAD // max(4 * dim, CACHE_LINE) + 1


@inlined
def _key(number: int) -> np.int64:
    bits = np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)) | np.uint64(1))
