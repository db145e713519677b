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
from rowdelta.kernels.triton import offsets as bag_offsets
from rowdelta.kernels.triton.launch import launch, launch_cached, unspecialized
from rowdelta.kernels.triton.offsets import as_int64, is_malformed, offset_after, offset_of

_BLOCK_SHIFT = tl.constexpr(geometry.BLOCK_SHIFT)
_IDS_TILE = tl.constexpr(1024)
_MARKS_TILE = tl.constexpr(4096)

_MAX_PROGRAMS = 4096  # for all routes together
_CAPTURE_WARPS = 8
_CAPTURE_TILE = 2048  # lengths or ids
# Up to this many lengths, each program of a capture adds them up itself, which spares a launch.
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
    device, num_ids, num_routes = marks.device, values.shape[0], len(routes)
    num_bags, offsets = 0, None
    if lengths is not None:
        num_bags = lengths.shape[0]
        if num_bags > MAX_LENGTHS:
            offsets = bag_offsets.compute(lengths, num_ids)
    tiles_per_key = num_ids // (num_keys * _CAPTURE_TILE) + 1
    parts = min(tiles_per_key, _MAX_PROGRAMS // num_routes + 1)
    arguments = (
        *(marks, counts, geometry.summary_start(marks.shape[0])),
        *(transfer.constant(device, routes.tobytes()), num_routes, parts),
        *(values, num_ids, lengths, offsets, num_bags, num_keys),
        *(out_of_range_marks_row_0, _CAPTURE_TILE),
    )
    launch_cached(capture_kernel, num_routes * parts + 1, device, arguments, _CAPTURE_WARPS)


@unspecialized
def capture_kernel(
    marks,
    counts,
    summary,
    routes,
    num_routes,
    parts,
    values,
    num_ids,
    lengths,
    offsets,
    num_bags,
    num_keys,
    OUT_OF_RANGE_MARKS_ROW_0: tl.constexpr,
    TILE: tl.constexpr,
):
    """Mark each route's ids in ``parts`` programs. One further program checks the lengths."""
    route, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    if route == num_routes:
        count_malformed(counts, num_routes, lengths, offsets, num_bags, num_ids, TILE)
        return
    key = tl.load(routes + 3 * route)
    base, rows = tl.load(routes + 3 * route + 1), tl.load(routes + 3 * route + 2)
    if key < 0:
        return

    if lengths is None:
        first, last = as_int64(0), as_int64(num_ids)
    else:
        stride = num_bags // num_keys
        first = offset_of(key * stride, lengths, offsets, num_bags, num_ids, TILE)
        last = offset_after(first, key * stride, stride, lengths, offsets, num_bags, num_ids, TILE)
    share = tl.cdiv(last - first, parts)
    start = tl.minimum(first + part * share, last)
    count = tl.minimum(share, last - start)
    out_of_range = _mark_ids(marks, summary, base, rows, values + start, count, TILE)
    if OUT_OF_RANGE_MARKS_ROW_0:
        mark(marks, summary, base, (out_of_range > 0) & (rows > 0))
    if counts is not None:
        count_ids(counts, route, count, out_of_range)


@triton.jit
def _mark_ids(marks, summary, base, rows, ids, count, TILE: tl.constexpr):
    """Mark the ``count`` ids at the pointer ``ids``, and return how many are out of range."""
    index = tl.arange(0, TILE)
    out_of_range = tl.zeros([TILE], tl.int32)
    while count > 0:
        present = index < tl.minimum(count, TILE).to(tl.int32)
        found = tl.load(ids + index, mask=present, other=0).to(tl.int64)
        in_range = is_in_range(found, rows)
        mark(marks, summary, base + found, present & in_range)
        out_of_range += (present & ~in_range).to(tl.int32)
        ids += TILE
        count -= TILE
    return tl.sum(out_of_range.to(tl.int64))


@triton.jit
def is_in_range(ids, rows):
    """Test int64 ids with one comparison, in which a negative id is a very large one."""
    return ids.to(tl.uint64) < rows.to(tl.uint64)


@triton.jit
def mark(marks, summary, positions, mask):
    tl.store(marks + positions, 1, mask=mask)
    tl.store(marks + summary + (positions >> _BLOCK_SHIFT), 1, mask=mask)


@triton.jit
def count_ids(counts, route, seen, out_of_range):
    tl.atomic_add(counts + 2 * route, seen, mask=seen > 0, sem="relaxed")
    tl.atomic_add(counts + 2 * route + 1, out_of_range, mask=out_of_range > 0, sem="relaxed")


@triton.jit
def count_malformed(counts, num_routes, lengths, offsets, num_bags, num_ids, TILE: tl.constexpr):
    """Count malformed lengths as one id out of range for each route."""
    if counts is not None and lengths is not None:  # noqa: SIM102  (decided at compile time)
        if is_malformed(lengths, offsets, num_bags, num_ids, TILE):
            route = 0
            while route < num_routes:
                tl.atomic_add(counts + 2 * route + 1, 1, sem="relaxed")
                route += 1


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
    start, index = tl.program_id(0).to(tl.int64) * _MARKS_TILE, tl.arange(0, _MARKS_TILE)
    present = index < tl.minimum(end - start, _MARKS_TILE).to(tl.int32)
    is_marked = tl.load(marks + start + index, mask=present, other=0, volatile=True) != 0
    count = tl.sum(is_marked.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(total, count.to(tl.int64), sem="relaxed")
        if first < capacity:
            room = tl.minimum(capacity - first, _MARKS_TILE).to(tl.int32)
            slots = tl.cumsum(is_marked.to(tl.int32), 0) - 1
            tl.store(found + first + slots, start + index, mask=is_marked & (slots < room))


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
