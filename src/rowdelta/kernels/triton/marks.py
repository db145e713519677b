"""Triton kernels for marks. They find their bounds on the device, so none syncs with the host.

Kernels have no Python type annotations, because Triton would read them as its own types.
"""

# mypy: disable-error-code="no-untyped-def"

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rowdelta.kernels import geometry, transfer
from rowdelta.kernels.triton.launch import launch, launch_cached, unspecialized

_BLOCK_SHIFT = tl.constexpr(geometry.BLOCK_SHIFT)
_IDS_TILE = tl.constexpr(1024)
_LENGTHS_TILE = tl.constexpr(4096)
_MARKS_TILE = tl.constexpr(4096)

_MAX_PROGRAMS = 4096  # for all routes together
# Each program of a capture sums all lengths. Up to this many, that is cheaper than another launch.
MAX_LENGTHS = 1 << 17


def capture(
    marks: Tensor,
    counts: Tensor | None,
    values: Tensor,
    lengths: Tensor | None,
    routes: np.ndarray,
    num_keys: int,
    out_of_range_marks_row_0: bool,
) -> None:
    """Mark a batch's ids in one launch, or in two if it has over ``MAX_LENGTHS`` lengths."""
    device, num_ids = marks.device, values.shape[0]
    stride = 0 if lengths is None else lengths.shape[0] // num_keys
    if lengths is not None and stride * num_keys > MAX_LENGTHS:
        by_key = lengths.new_empty(2 * num_keys, dtype=torch.int64)
        launch(sum_lengths_kernel, (num_keys,), device, lengths, by_key, stride, num_ids)
        lengths, stride = by_key, 2
    tiles_per_key = -(-num_ids // (num_keys * _IDS_TILE.value))  # triton.cdiv takes microseconds
    programs = min(tiles_per_key, _MAX_PROGRAMS // len(routes) + 1)
    launch_cached(
        capture_kernel,
        (len(routes), programs),
        device,
        marks,
        counts,
        values,
        lengths,
        transfer.constant(device, routes.tobytes()),
        geometry.summary_start(marks.shape[0]),
        num_ids,
        num_keys,
        stride,
        out_of_range_marks_row_0,
    )


@triton.jit
def sum_lengths(lengths, start, end, num_ids):
    """Return the sum of the lengths after clamping, and how many of them were out of range."""
    total = tl.zeros([_LENGTHS_TILE], tl.int64)
    out_of_range = tl.zeros([_LENGTHS_TILE], tl.int32)
    while start < end:
        index = start + tl.arange(0, _LENGTHS_TILE)
        given = tl.load(lengths + index, mask=index < end, other=0).to(tl.int64)
        clamped = tl.minimum(tl.maximum(given, 0), num_ids)
        total += clamped
        out_of_range += (clamped != given).to(tl.int32)
        start += _LENGTHS_TILE
    return tl.sum(total), tl.sum(out_of_range)


@triton.jit(do_not_specialize=["stride", "num_ids"])
def sum_lengths_kernel(lengths, by_key, stride, num_ids):
    """Reduce each key's lengths to two: their sum, and 0, or -1 if one was out of range."""
    key = tl.program_id(0).to(tl.int64)
    total, out_of_range = sum_lengths(lengths, key * stride, (key + 1) * stride, num_ids)
    tl.store(by_key + 2 * key, total)
    tl.store(by_key + 2 * key + 1, tl.where(out_of_range > 0, -1, 0))


@unspecialized
def capture_kernel(
    marks,
    counts,
    values,
    lengths,
    routes,
    summary,
    num_ids,
    num_keys,
    stride,
    OUT_OF_RANGE_MARKS_ROW_0: tl.constexpr,
):
    route = tl.program_id(0)
    capture_route(
        marks,
        counts,
        values,
        lengths,
        routes,
        route,
        summary,
        num_ids,
        num_keys,
        stride,
        OUT_OF_RANGE_MARKS_ROW_0,
    )


@triton.jit
def capture_route(
    marks,
    counts,
    values,
    lengths,
    routes,
    route,
    summary,
    num_ids,
    num_keys,
    stride,
    OUT_OF_RANGE_MARKS_ROW_0: tl.constexpr,
):
    """Mark one route's ids, which the programs along the grid's second axis share."""
    is_first = tl.program_id(1) == 0
    key = tl.load(routes + 3 * route)
    base = tl.load(routes + 3 * route + 1)
    rows = tl.load(routes + 3 * route + 2)

    zero = tl.zeros([], tl.int64)
    first, end = zero, tl.where(key < 0, zero, zero + num_ids)
    if lengths is not None:
        own_start, own_end = tl.maximum(key, 0) * stride, (key + 1) * stride
        before, bad_before = sum_lengths(lengths, zero, own_start, num_ids)
        own, bad_own = sum_lengths(lengths, own_start, own_end, num_ids)
        first, end = tl.minimum(before, num_ids), tl.minimum(before + own, num_ids)
        if counts is not None:  # noqa: SIM102  (this one is decided at compile time)
            if is_first:
                after, bad = sum_lengths(lengths, own_end, (zero + num_keys) * stride, num_ids)
                if (bad_before + bad_own + bad > 0) | (before + own + after != num_ids):
                    tl.atomic_add(counts + 2 * route + 1, 1, sem="relaxed")

    one = tl.full([_IDS_TILE], 1, tl.uint8)
    out_of_range = tl.zeros([_IDS_TILE], tl.int64)
    start = first + tl.program_id(1) * _IDS_TILE
    while start < end:
        index = start + tl.arange(0, _IDS_TILE)
        present = index < end
        ids = tl.load(values + index, mask=present, other=0).to(tl.int64)
        is_marked = present & (ids >= 0) & (ids < rows)
        out_of_range += (present & ~is_marked).to(tl.int64)
        if OUT_OF_RANGE_MARKS_ROW_0:
            ids = tl.where(is_marked, ids, 0)
            is_marked = present & (rows > 0)
        tl.store(marks + base + ids, one, mask=is_marked)
        tl.store(marks + summary + ((base + ids) >> _BLOCK_SHIFT), one, mask=is_marked)
        start += tl.num_programs(1) * _IDS_TILE

    if counts is not None:
        tl.atomic_add(counts + 2 * route, end - first, mask=is_first, sem="relaxed")
        total = tl.sum(out_of_range)
        tl.atomic_add(counts + 2 * route + 1, total, mask=total > 0, sem="relaxed")


def drain(marks: Tensor, bounds: np.ndarray, ids: Tensor, counts: Tensor) -> None:
    """Move marks into ``ids``, reading each mark once and clearing only those that are reported.

    So a capture on another stream loses nothing: a mark that it sets is either reported or kept.
    The per-block bytes are of no use here, as a GPU may reorder a capture's two stores.
    """
    device, end, capacity = marks.device, int(bounds[-1]), ids.shape[0]
    counts.zero_()
    if not end:
        return
    found = torch.full_like(ids, end)
    tiles = triton.cdiv(end, _MARKS_TILE.value)
    launch(find_marks_kernel, (tiles,), device, marks, end, found, capacity, counts[-1:])
    if not capacity:
        return
    tables = len(bounds) - 1
    programs = min(triton.cdiv(capacity, _IDS_TILE.value), triton.cdiv(_MAX_PROGRAMS, tables))
    starts = transfer.constant(device, bounds.tobytes())
    found = found.sort().values
    launch(
        take_marks_kernel, (tables, programs), device, marks, starts, found, capacity, ids, counts
    )


@triton.jit(do_not_specialize=["capacity"])
def find_marks_kernel(marks, end, found, capacity, total):
    """Count the marks, and list as many of their positions as fit, in any order."""
    index = tl.program_id(0).to(tl.int64) * _MARKS_TILE + tl.arange(0, _MARKS_TILE)
    is_marked = tl.load(marks + index, mask=index < end, other=0, volatile=True) != 0
    count = tl.sum(is_marked.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(total, count.to(tl.int64), sem="relaxed")
        if first < capacity:
            slots = first + tl.cumsum(is_marked.to(tl.int32), 0) - 1
            tl.store(found + slots, index, mask=is_marked & (slots < capacity))


@triton.jit
def _count_below(ascending, size, bound):
    low = tl.zeros([], tl.int64)
    high = low + size
    while low < high:
        middle = (low + high) // 2
        is_below = tl.load(ascending + middle) < bound
        low = tl.where(is_below, middle + 1, low)
        high = tl.where(is_below, high, middle)
    return low


@triton.jit(do_not_specialize=["capacity"])
def take_marks_kernel(marks, bounds, found, capacity, ids, counts):
    """Clear the marks at the sorted positions ``found``, and report them table by table."""
    table = tl.program_id(0)
    base = tl.load(bounds + table)
    first = _count_below(found, capacity, base)
    end = _count_below(found, capacity, tl.load(bounds + table + 1))
    if tl.program_id(1) == 0:
        tl.store(counts + table, end - first)
        tl.atomic_add(counts + tl.num_programs(0), first - end, sem="relaxed")

    zero = tl.zeros([_IDS_TILE], tl.uint8)
    start = first + tl.program_id(1) * _IDS_TILE
    while start < end:
        index = start + tl.arange(0, _IDS_TILE)
        present = index < end
        positions = tl.load(found + index, mask=present, other=0)
        tl.store(ids + index, positions - base, mask=present)
        tl.store(marks + positions, zero, mask=present)
        start += tl.num_programs(1) * _IDS_TILE
