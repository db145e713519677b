"""Finds on the device where a bag's ids begin, so that the host never has to read the lengths.

In a small batch, each program adds up the lengths before its bag, which is quicker than another
launch. For a large one, ``compute`` runs first. Either way a negative length counts as 0, and no
offset lies beyond the ids. Kernels have no type annotations, as Triton would read them as its own.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowdelta.kernels.triton.launch import launch_cached, unspecialized

MAX_LENGTHS = 4096  # of a small batch

# ``compute`` cuts the lengths into this many chunks, so that no program waits for another. Its
# result holds each chunk's sum, then each chunk's ``_strict`` sum, and then each bag's offset
# within its chunk.
CHUNKS = tl.constexpr(128)
_TILE = tl.constexpr(512)


def allocate(lengths: Tensor) -> Tensor:
    """Return room for what ``offsets_kernel`` writes."""
    return lengths.new_empty(2 * CHUNKS.value + lengths.shape[0] + 1, dtype=torch.int64)


def compute(lengths: Tensor, num_ids: int) -> Tensor:
    """Return the ``offsets`` that ``offset_of`` and ``is_malformed`` take, in one launch."""
    offsets = allocate(lengths)
    arguments = (lengths, offsets, lengths.shape[0], num_ids)
    launch_cached(offsets_kernel, CHUNKS.value, lengths.device, arguments)
    return offsets


def compute_if_large(lengths: Tensor, num_ids: int) -> Tensor | None:
    return compute(lengths, num_ids) if lengths.shape[0] > MAX_LENGTHS else None


def clamp_and_check(lengths: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
    """Run ``ops.bags.clamp_and_check`` on a contiguous vector, in one launch or two."""
    num_bags, offsets = lengths.shape[0], compute_if_large(lengths, num_ids)
    clamped, flag = torch.empty_like(lengths), lengths.new_empty((), dtype=torch.bool)
    arguments = (lengths, offsets, num_bags, num_ids, clamped, flag)
    launch_cached(clamp_lengths_kernel, num_bags // _TILE.value + 1, lengths.device, arguments)
    return clamped, flag


@unspecialized
def clamp_lengths_kernel(lengths, offsets, num_bags, num_ids, clamped, flag):
    first = tl.program_id(0).to(tl.int64) * _TILE
    bags = first + tl.arange(0, _TILE)
    sizes = clamp(tl.load(lengths + bags, mask=bags < num_bags, other=0), num_ids)
    ends = offset_of(first, lengths, offsets, num_bags, num_ids, _TILE) + tl.cumsum(sizes, 0)
    starts = tl.minimum(ends - sizes, num_ids)
    ends = tl.where(bags == num_bags - 1, num_ids, tl.minimum(ends, num_ids))
    tl.store(clamped + bags, ends - starts, mask=bags < num_bags)
    if first == 0:
        tl.store(flag, is_malformed(lengths, offsets, num_bags, num_ids, _TILE))


@unspecialized
def offsets_kernel(lengths, offsets, num_bags, num_ids):
    chunk, size = tl.program_id(0), _chunk_size(num_bags)
    start = chunk.to(tl.int64) * size
    end = tl.minimum(start + size, as_int64(num_bags) + 1)  # the batch's end gets an offset too
    total, strict_total = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    while start < end:
        bags = start + tl.arange(0, _TILE)
        given = tl.load(lengths + bags, mask=bags < tl.minimum(end, num_bags), other=0)
        sizes = clamp(given, num_ids)
        tl.store(offsets + 2 * CHUNKS + bags, total + tl.cumsum(sizes, 0) - sizes, mask=bags < end)
        total += tl.sum(sizes)
        strict_total += tl.sum(_strict(given, num_ids))
        start += _TILE
    tl.store(offsets + chunk, total)
    tl.store(offsets + CHUNKS + chunk, strict_total)


@triton.jit
def offset_of(bag, lengths, offsets, num_bags, num_ids, TILE: tl.constexpr):
    """Return the position of the bag's first id. ``offsets`` is None, or comes from ``compute``."""
    if offsets is None:
        total = sum_lengths(lengths, 0, bag, num_ids, TILE, False)
    else:
        chunks = tl.arange(0, CHUNKS)
        is_before = (chunks + 1).to(tl.int64) * _chunk_size(num_bags) <= bag
        total = tl.sum(tl.load(offsets + chunks, mask=is_before, other=0))
        total += tl.load(offsets + 2 * CHUNKS + bag)
    return tl.minimum(total, num_ids)


@triton.jit
def offset_after(offset, bag, count, lengths, offsets, num_bags, num_ids, TILE: tl.constexpr):
    """Return the offset that lies ``count`` bags after ``bag``, whose own is ``offset``."""
    if offsets is None:
        between = sum_lengths(lengths, bag, bag + count, num_ids, TILE, False)
        later = tl.minimum(offset + between, num_ids)
    else:
        later = offset_of(bag + count, lengths, offsets, num_bags, num_ids, TILE)
    return later


@triton.jit
def is_malformed(lengths, offsets, num_bags, num_ids, TILE: tl.constexpr):
    """Tell whether a length is negative, or the lengths do not add up to the number of ids."""
    if offsets is None:
        total = sum_lengths(lengths, 0, num_bags, num_ids, TILE, True)
    else:
        total = tl.sum(tl.load(offsets + CHUNKS + tl.arange(0, CHUNKS)))
    return total != num_ids


@triton.jit
def sum_lengths(lengths, start, end, num_ids, TILE: tl.constexpr, STRICT: tl.constexpr):
    """Add up the lengths from ``start`` to ``end``, after ``clamp`` or ``_strict``."""
    index = tl.arange(0, TILE)
    tile, left = lengths + start, as_int64(end) - start
    totals = tl.zeros([TILE], tl.int64)
    while left > 0:
        given = tl.load(tile + index, mask=index < tl.minimum(left, TILE).to(tl.int32), other=0)
        totals += _strict(given, num_ids) if STRICT else clamp(given, num_ids)
        tile += TILE
        left -= TILE
    return tl.sum(totals)


@triton.jit
def clamp(lengths, num_ids):
    return tl.minimum(tl.maximum(lengths, 0), num_ids).to(tl.int64)


@triton.jit
def as_int64(number):
    """Convert a kernel's argument, which Inductor turns into a Python constant if it is 1."""
    return tl.zeros([], tl.int64) + number


@triton.jit
def _strict(lengths, num_ids):
    """Replace a length that is out of range with one that makes any sum too large."""
    is_valid = (lengths >= 0) & (lengths <= num_ids)
    return tl.where(is_valid, lengths.to(tl.int64), as_int64(num_ids) + 1)


@triton.jit
def _chunk_size(num_bags):
    return num_bags // CHUNKS + 1
