"""The Numba loop that pools bags of one table.

It gives the bits that x86 gets from ``torch.embedding_bag``, or for a ``PackedTable`` from FBGEMM.

The loop keeps a bag's sum in SIMD registers, as two halves of a size in ``_HALVES``. The halves may
overlap: with 16 columns each, they hold columns 0 to 15 and 8 to 23 of a table of width 24. So any
number of widths takes at most six compilations for a dtype, each when a table first needs it, and
no load goes beyond its row. A table that is wider than two halves takes several passes.
"""

import functools
from typing import Any

import numpy as np
from numba import carray
from numba.core.ccallback import CFunc

from rowdelta.kernels.cpu import vectors
from rowdelta.kernels.cpu.intrinsics import (
    load_float16,
    load_float32,
    load_integer,
    pointer_to,
    prefetch_lines,
)
from rowdelta.kernels.cpu.jit import callback
from rowdelta.kernels.lookup_plan import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    LOOKUP_JOB,
    MEAN,
    OUT_OF_RANGE,
    UNPOOLED,
    VALUE_BITS,
    int64_struct,
)

# The state that one call's threads share. The addresses of its ``Operands`` and outputs follow it.
CALL = int64_struct(
    *("next_task", "status", "jobs", "num_jobs", "routes", "num_routes", "num_keys", "loops"),
    *("first_buffer", "first_of_batch", "first_output", "summary", "width", "id_size"),
    *("length_size", "captures", "parts", "num_ids", "num_bags"),
)
# The argument of a loop: addresses, and its ranges of bags and of ids.
CHUNK = int64_struct(
    *("call", "job", "table", "output", "values", "lengths", "scales"),
    *("first_bag", "end_bag", "first_id", "end_id"),
)

_SCALE_AND_BIAS = 4  # bytes before the codes of a quantized row

_HALVES = (1, 4, 8, 16, 32, 64)
# Skewed ids mostly hit the cache, so a prefetch beside each addition leaves few misses in flight.
# The loop prefetches the rows of a whole burst of ids at once, a little before it needs the first.
_BURST = 128
_IDS_AHEAD = 64


def loop_for(width: int, dtype: int, id_size: int, is_weighted: bool) -> CFunc:
    """Return the compiled loop for such a table. The loop takes the address of a ``CHUNK``."""
    fitting = [half for half in _HALVES if half <= width]
    half = next((half for half in fitting if width <= 2 * half), fitting[-1])
    if dtype == INT4:  # its widths are even, and a half must be whole bytes
        half = max(half, 2)
    return _loop(half, dtype, id_size, is_weighted)


@functools.cache
def _loop(half: int, dtype: int, id_size: int, is_weighted: bool) -> CFunc:
    is_packed, is_quantized = dtype not in (FLOAT32, FLOAT16, BFLOAT16), dtype in (INT8, INT4)
    lanes, bits, header = 2 * half, VALUE_BITS[dtype], _SCALE_AND_BIAS if is_quantized else 0
    half_size = half * bits // 8

    def pool(address: Any) -> None:
        chunk = carray(address, 1, CHUNK)[0]
        call = carray(pointer_to(chunk.call), 1, CALL)[0]
        job = carray(pointer_to(chunk.job), 1, LOOKUP_JOB)[0]
        # Local copies, since LLVM would load a field again after every store.
        table, rows, stride, width, mode = chunk.table, job.rows, job.stride, job.width, job.mode
        values, scales, end_id = chunk.values, chunk.scales, chunk.end_id
        lengths, length_size, output_stride = chunk.lengths, call.length_size, 4 * call.width
        # torch copies an unpooled row, as adding it to a negative zero does. FBGEMM pools it.
        zero = vectors.full(lanes, np.float32(-0.0 if mode == UNPOOLED and not is_packed else 0.0))

        for done in range(0, width, lanes):
            left_column, right_column = min(done, width - half), min(done + half, width - half)
            left, right = header + left_column * bits // 8, header + right_column * bits // 8
            start = prefetched = next_burst = chunk.first_id
            output = chunk.output
            for bag in range(chunk.first_bag, chunk.end_bag):
                length = 1 if mode == UNPOOLED else load_integer(lengths, bag, length_size)
                end = start + length
                if not start <= end <= end_id:  # the lengths have changed since their check
                    call.status = OUT_OF_RANGE
                    return
                total = zero
                for i in range(start, end):
                    if i == next_burst:
                        next_burst += _BURST
                        while prefetched < min(next_burst + _IDS_AHEAD, end_id):
                            row = table + load_integer(values, prefetched, id_size) * stride
                            if is_quantized:
                                prefetch_lines(row, header)
                            prefetch_lines(row + left, half_size)
                            prefetch_lines(row + right, half_size)
                            prefetch_lines(row + right + half_size - 1, 1)  # if it is not aligned
                            prefetched += 1
                    row_id = load_integer(values, i, id_size)
                    if np.uint64(row_id) >= np.uint64(rows):
                        call.status = OUT_OF_RANGE
                        return
                    row, weight = table + row_id * stride, np.float32(1)
                    if is_weighted:
                        weight = vectors.nearest(load_float32(scales + 4 * i), dtype)
                    if is_quantized:  # FBGEMM adds the bias first, and then the scaled codes
                        bias = load_float16(row + 2) * weight
                        total = vectors.add(total, vectors.full(lanes, bias))
                        weight *= load_float16(row)
                    found = vectors.load_halves(half, row + left, row + right, dtype)
                    if is_weighted or is_quantized:
                        total = vectors.multiply_add(found, vectors.full(lanes, weight), total)
                    else:
                        total = vectors.add(found, total)
                total = vectors.nearest_away(total, dtype)
                if mode == MEAN and length > 1:
                    count = vectors.nearest(np.float32(length), dtype)
                    if is_packed:
                        total = vectors.multiply(total, vectors.full(lanes, np.float32(1) / count))
                    else:
                        total = vectors.divide(total, vectors.full(lanes, count))
                    total = vectors.nearest(total, dtype)
                vectors.store_halves(output + 4 * left_column, output + 4 * right_column, total)
                start = end
                output += output_stride

    # Numba names cache files after the function, and processes that share a name can mix them up.
    pool.__qualname__ = f"pool_{half}_{dtype}_{id_size}_{is_weighted}"
    return callback(pool)
