"""The Numba loop that pools bags of one table.

It gives the bits that x86 gets from ``torch.embedding_bag``, or for a ``PackedTable`` from FBGEMM.

The loop reads a row in SIMD vectors of one of the sizes in ``_LANES``, and is compiled for a size
when a table first needs it. So any number of widths takes at most six compilations for a dtype.
"""

import functools
from typing import Any

import numpy as np
from numba import carray
from numba.core.ccallback import CFunc

from rowdelta.kernels.cpu import vectors
from rowdelta.kernels.cpu.intrinsics import load_float32, load_integer, pointer_to, prefetch_row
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
    PACKED_FLOAT16,
    PACKED_FLOAT32,
    UNPOOLED,
    int64_struct,
)

# The state that one call's threads share. The addresses of its ``Operands`` and outputs follow it.
CALL = int64_struct(
    *("next_task", "status", "jobs", "num_jobs", "routes", "num_routes", "num_keys", "loops"),
    *("first_buffer", "first_of_batch", "first_output", "summary", "width", "id_size"),
    *("length_size", "captures", "parts", "num_ids", "num_bags"),
)
# The argument of a loop: addresses, its range of bags, its first id, and the end of its key's ids.
CHUNK = int64_struct(
    *("call", "job", "table", "output", "values", "lengths", "scales"),
    *("first_bag", "end_bag", "first_id", "end_id"),
)

_BITS = {
    FLOAT32: 32,
    FLOAT16: 16,
    BFLOAT16: 16,
    PACKED_FLOAT32: 32,
    PACKED_FLOAT16: 16,
    INT8: 8,
    INT4: 4,
}
_SCALE_AND_BIAS = 4  # bytes before the codes of a quantized row

_LANES = (64, 32, 16, 8, 4, 1)
_IDS_AHEAD = 16  # from 8 to 64 makes no difference that can be measured
_BAGS_AHEAD = 4


def loop_for(width: int, dtype: int, id_size: int, is_weighted: bool) -> CFunc:
    """Return the compiled loop for such a table. The loop takes the address of a ``CHUNK``."""
    lanes = next(lanes for lanes in _LANES if lanes <= width)
    return _loop(lanes, dtype, id_size, is_weighted)


@functools.cache
def _loop(lanes: int, dtype: int, id_size: int, is_weighted: bool) -> CFunc:
    bits, is_quantized = _BITS[dtype], dtype in (INT8, INT4)
    is_packed = dtype not in (FLOAT32, FLOAT16, BFLOAT16)
    header = _SCALE_AND_BIAS if is_quantized else 0
    size = header + lanes * bits // 8

    def pool(address: Any) -> None:
        chunk = carray(address, 1, CHUNK)[0]
        call = carray(pointer_to(chunk.call), 1, CALL)[0]
        job = carray(pointer_to(chunk.job), 1, LOOKUP_JOB)[0]
        # Local copies, since LLVM would load a field again after every store.
        rows, stride, width, mode = job.rows, job.stride, job.width, job.mode
        values, scales, output_stride = chunk.values, chunk.scales, 4 * call.width
        start, last_id, output = chunk.first_id, chunk.end_id - 1, chunk.output
        # torch copies an unpooled row, as adding it to a negative zero does. FBGEMM pools it.
        zero = vectors.full(lanes, np.float32(-0.0 if mode == UNPOOLED and not is_packed else 0.0))

        for i in range(start, min(start + _IDS_AHEAD, chunk.end_id)):
            prefetch_row(chunk.table + load_integer(values, i, id_size) * stride, size)
        for bag in range(chunk.first_bag, chunk.end_bag):
            length = 1 if mode == UNPOOLED else load_integer(chunk.lengths, bag, call.length_size)
            end = start + length
            if not start <= end <= chunk.end_id:  # the lengths have changed since their check
                call.status = OUT_OF_RANGE
                return
            done = 0
            while done < width:
                column = min(done, width - lanes)  # the last vector may repeat some columns
                table, first = chunk.table, column * bits // 8
                prefetch_row(output + _BAGS_AHEAD * output_stride + 4 * column, 4 * lanes)
                total = zero
                for i in range(start, end):
                    later = load_integer(values, min(i + _IDS_AHEAD, last_id), id_size)
                    prefetch_row(table + later * stride + first, size)
                    row = load_integer(values, i, id_size)
                    if np.uint64(row) >= np.uint64(rows):
                        call.status = OUT_OF_RANGE
                        return
                    scale = np.float32(1)
                    if is_weighted:
                        scale = vectors.nearest(load_float32(scales + 4 * i), dtype)
                    weight = vectors.full(lanes, scale)
                    at = table + row * stride
                    if is_quantized:
                        bias = vectors.multiply(vectors.full_of_float16(lanes, at + 2), weight)
                        total = vectors.add(total, bias)
                        weight = vectors.multiply(vectors.full_of_float16(lanes, at), weight)
                    found = vectors.load(lanes, at + header + first, dtype)
                    total = vectors.multiply_add(found, weight, total)
                total = vectors.nearest_away(total, dtype)
                if mode == MEAN and length > 1 and is_packed:
                    inverse = np.float32(1) / np.float32(length)
                    total = vectors.multiply(total, vectors.full(lanes, inverse))
                elif mode == MEAN and length > 1:
                    divisor = vectors.full(lanes, vectors.nearest(np.float32(length), dtype))
                    total = vectors.nearest(vectors.divide(total, divisor), dtype)
                vectors.store(output + 4 * column, total)
                done += lanes
            start = end
            output += output_stride

    # Numba names cache files after the function, and processes that share a name can mix them up.
    pool.__qualname__ = f"pool_{lanes}_{dtype}_{id_size}_{is_weighted}"
    return callback(pool)
