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

# ``compute`` cuts the lengths into this many chunks, so that no program waits for another. Its
# result holds each chunk's sum, then each chunk's ``_strict`` sum, and then each bag's offset
# within its chunk.
CHUNKS = tl.constexpr(128)
_CHUNK_TILE = tl.constexpr(1024)


def allocate(lengths: Tensor) -> Tensor:
    """Return room for what ``offsets_kernel`` writes."""
    return lengths.new_empty(2 * CHUNKS.value + lengths.shape[0] + 1, dtype=torch.int64)


def compute(lengths: Tensor, num_ids: int) -> Tensor:
    """Return the ``offsets`` that ``offset_of`` and ``is_malformed`` take, in one launch."""
    offsets = allocate(lengths)
    arguments = (lengths, offsets, lengths.shape[0], num_ids)
    launch_cached(offsets_kernel, CHUNKS.value, lengths.device, arguments)
    return offsets


@unspecialized
def offsets_kernel(lengths, offsets, num_bags, num_ids):
    chunk, size = tl.program_id(0), _chunk_size(num_bags)
    start = chunk.to(tl.int64) * size
    end = tl.minimum(start + size, num_bags.to(tl.int64) + 1)  # the batch's end gets an offset too
    total, strict_total = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    while start < end:
        bags = start + tl.arange(0, _CHUNK_TILE)
        given = tl.load(lengths + bags, mask=bags < tl.minimum(end, num_bags), other=0)
        sizes = clamp(given, num_ids)
        tl.store(offsets + 2 * CHUNKS + bags, total + tl.cumsum(sizes, 0) - sizes, mask=bags < end)
        total += tl.sum(sizes)
        strict_total += tl.sum(_strict(given, num_ids))
        start += _CHUNK_TILE
    tl.store(offsets + chunk, total)
    tl.store(offsets + CHUNKS + chunk, strict_total)


@triton.jit
def offset_of(bag, lengths, offsets, num_bags, num_ids, TILE: tl.constexpr):
    """Return the position of the bag's first id. ``offsets`` is None, or comes from ``compute``."""
    if offsets is None:
        total = sum_lengths(lengths, 0, bag, num_ids, TILE, False)
    else:
        chunks = tl.arange(0, CHUNKS)
        is_before = chunks < bag.to(num_bags.dtype) // _chunk_size(num_bags)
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
    tile, left = lengths + start, end.to(tl.int64) - start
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
def _strict(lengths, num_ids):
    """Replace a length that is out of range with one that makes any sum too large."""
    is_valid = (lengths >= 0) & (lengths <= num_ids)
    return tl.where(is_valid, lengths.to(tl.int64), num_ids.to(tl.int64) + 1)


@triton.jit
def _chunk_size(num_bags):
    return num_bags // CHUNKS + 1
