"""The Numba kernels that copy rows: for ``gather`` and ``patch``, and to save earlier values."""

import numpy as np
from numba import carray

from rowdelta.kernels.cpu.intrinsics import (
    CACHE_LINE,
    copy_bytes,
    load_int64,
    pointer_to,
    prefetch_address,
    zero_bytes,
)
from rowdelta.kernels.cpu.jit import kernel, subroutine
from rowdelta.kernels.cpu.sets import add_rows

_BYTES_AHEAD = 4096  # how far ahead of the copy rows are prefetched


@kernel
def copy_rows(jobs: np.ndarray, into_weights: bool) -> None:
    """Copy rows out of, or into, many tables. Each row of ``jobs`` is a ``CopyJob``."""
    for job in jobs:
        weight, weight_stride, rows, rows_stride, width, ids, num_ids, table_rows = job
        _copy(
            weight, weight_stride, rows, rows_stride, width, ids, num_ids, table_rows, into_weights
        )


@kernel
def save_rows(jobs: np.ndarray, ids: np.ndarray) -> None:
    """Append to each job's buffer the table rows that its ``RowSet`` lacks, and add them to it.

    Each job takes the next ``num_ids`` of ``ids``, which must be in range.
    """
    start = 0
    for job in jobs:
        num_ids, weight, stride, width, table_rows, words, dirty, saved_ids, saved, count_at = job
        count = carray(pointer_to(count_at), 1, np.int64)
        new_ids, new_rows = saved_ids + 8 * count[0], saved + width * count[0]
        num_new = add_rows(
            carray(pointer_to(words), table_rows // 64 + 1, np.uint64),
            carray(pointer_to(dirty), table_rows // 4096 + 1, np.uint64),
            ids[start : start + num_ids],
            carray(pointer_to(new_ids), num_ids, np.int64),
        )
        _copy(weight, stride, new_rows, width, width, new_ids, num_new, table_rows, False)
        count[0] += num_new
        start += num_ids


@subroutine
def _copy(
    weight: int,
    weight_stride: int,
    rows: int,
    rows_stride: int,
    width: int,
    ids: int,
    num_ids: int,
    table_rows: int,
    into_weights: bool,
) -> None:
    rows_ahead = _BYTES_AHEAD // max(width, CACHE_LINE) + 1
    for i in range(num_ids):
        if i + rows_ahead < num_ids:
            later = weight + load_int64(ids + 8 * (i + rows_ahead)) * weight_stride
            for offset in range(0, min(width, _BYTES_AHEAD), CACHE_LINE):
                prefetch_address(later + offset)
        row = load_int64(ids + 8 * i)
        in_table, in_rows = weight + row * weight_stride, rows + i * rows_stride
        if not 0 <= row < table_rows:
            if not into_weights:
                zero_bytes(in_rows, width)
        elif into_weights:
            copy_bytes(in_table, in_rows, width)
        else:
            copy_bytes(in_rows, in_table, width)
