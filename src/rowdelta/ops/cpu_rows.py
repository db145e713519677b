"""The Numba kernel of ``gather`` and ``patch``."""

import numpy as np

from rowdelta.ops.intrinsics import copy_bytes, load_int64, prefetch_address, zero_bytes
from rowdelta.ops.jit import kernel

_BYTES_AHEAD = 4096  # of rows that are on their way from memory
_LINE = 64


@kernel
def copy_rows(jobs: np.ndarray, into_weights: bool) -> None:
    """Each row of ``jobs`` is a ``rows.Job``."""
    for job in jobs:
        weight, weight_stride, rows, rows_stride, width, ids, num_ids, table_rows = job
        rows_ahead = _BYTES_AHEAD // max(width, _LINE) + 1
        for i in range(num_ids):
            if i + rows_ahead < num_ids:
                later = weight + load_int64(ids + 8 * (i + rows_ahead)) * weight_stride
                for offset in range(0, min(width, _BYTES_AHEAD), _LINE):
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
