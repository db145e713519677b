"""Triton kernels that go through the rows of many tables in one launch.

Each gets a matrix of jobs, which holds the addresses and sizes of one table in each row.
"""

# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import CopyJob
from rowdelta.kernels.triton.launch import launch

_WORD_TYPES = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_WORDS_TILE = tl.constexpr(1024)
_ROWS_TILE = tl.constexpr(64)
_MAX_COLUMNS_TILE = 64
_MAX_PROGRAMS = 2048  # for each table


def copy_rows(jobs: np.ndarray, into_weights: bool, device: torch.device) -> None:
    """Copy rows out of, or into, many tables. Each row of ``jobs`` is a ``CopyJob``."""
    all_jobs = CopyJob(*jobs.T)
    size = math.gcd(8, *jobs[:, :5].ravel().tolist())  # the widest word that is always aligned
    most_words = int(np.max(all_jobs.width * all_jobs.num_ids)) // size
    grid = (len(jobs), min(triton.cdiv(most_words, _WORDS_TILE.value), _MAX_PROGRAMS))
    on_device = transfer.integers(jobs, device)
    launch(copy_rows_kernel, grid, device, on_device, into_weights, _WORD_TYPES[size], size)


@triton.jit
def copy_rows_kernel(jobs, INTO_WEIGHTS: tl.constexpr, WORD: tl.constexpr, SIZE: tl.constexpr):
    job = jobs + 8 * tl.program_id(0)
    weight = tl.load(job).to(tl.pointer_type(WORD))
    weight_stride = tl.load(job + 1) // SIZE
    rows = tl.load(job + 2).to(tl.pointer_type(WORD))
    rows_stride = tl.load(job + 3) // SIZE
    width = tl.load(job + 4) // SIZE
    ids = tl.load(job + 5).to(tl.pointer_type(tl.int64))
    end = tl.load(job + 6) * width
    table_rows = tl.load(job + 7)

    start = tl.program_id(1).to(tl.int64) * _WORDS_TILE
    while start < end:
        index = start + tl.arange(0, _WORDS_TILE)
        present = index < end
        position, column = index // width, index % width
        row = tl.load(ids + position, mask=present, other=-1)
        in_range = (row >= 0) & (row < table_rows)
        in_table = weight + row * weight_stride + column
        in_rows = rows + position * rows_stride + column
        if INTO_WEIGHTS:
            tl.store(in_table, tl.load(in_rows, mask=in_range), mask=in_range)
        else:
            tl.store(in_rows, tl.load(in_table, mask=in_range, other=0), mask=present)
        start += tl.num_programs(1) * _WORDS_TILE


def nonzero_rows(matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return, for contiguous matrices on one device, each row's id, or -1 if it has no bit set."""
    device, heights = matrices[0].device, [len(matrix) for matrix in matrices]
    results = torch.empty(sum(heights), dtype=torch.int64, device=device).split(heights)
    addresses = [matrix.data_ptr() for matrix in matrices]
    widths = [matrix.shape[1] * matrix.element_size() for matrix in matrices]
    if not any(heights):
        return results
    size = math.gcd(8, *addresses, *widths)
    jobs = list(zip(addresses, widths, heights, (ids.data_ptr() for ids in results), strict=True))
    grid = (len(jobs), min(triton.cdiv(max(heights), _ROWS_TILE.value), _MAX_PROGRAMS))
    columns = min(triton.next_power_of_2(max(size, *widths) // size), _MAX_COLUMNS_TILE)
    on_device = transfer.integers(jobs, device)
    launch(nonzero_rows_kernel, grid, device, on_device, _WORD_TYPES[size], size, columns)
    return results


@triton.jit
def nonzero_rows_kernel(jobs, WORD: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    job = jobs + 4 * tl.program_id(0)
    matrix = tl.load(job).to(tl.pointer_type(WORD))
    width = tl.load(job + 1) // SIZE
    height = tl.load(job + 2)
    ids = tl.load(job + 3).to(tl.pointer_type(tl.int64))

    start = tl.program_id(1).to(tl.int64) * _ROWS_TILE
    while start < height:
        row = start + tl.arange(0, _ROWS_TILE)
        bits = tl.zeros([_ROWS_TILE, COLUMNS], WORD)
        first = tl.zeros([], tl.int64)
        while first < width:
            column = first + tl.arange(0, COLUMNS)
            inside = (row < height)[:, None] & (column < width)[None, :]
            bits |= tl.load(matrix + row[:, None] * width + column[None, :], mask=inside, other=0)
            first += COLUMNS
        is_nonzero = tl.max((bits != 0).to(tl.int32), axis=1) > 0
        tl.store(ids + row, tl.where(is_nonzero, row, -1), mask=row < height)
        start += tl.num_programs(1) * _ROWS_TILE
