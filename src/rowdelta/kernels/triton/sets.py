"""The Triton kernel of ``capture_raw``."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from rowdelta.kernels import geometry
from rowdelta.kernels.triton.launch import launch

TILE = tl.constexpr(128)  # one pair for each thread
_PROBES = tl.constexpr(geometry.PROBES)
_MIX = tl.constexpr(geometry.MIX)
_ROW_MIX = tl.constexpr(geometry.ROW_MIX)
_POSITIVE = tl.constexpr(geometry.POSITIVE)
# Special values of a slot's second word, which otherwise holds a row plus one.
_FREE = tl.constexpr(0)
_BUSY = tl.constexpr(-1)
_NEVER = tl.constexpr(-2)


def insert_pairs(pairs: Tensor, dropped: Tensor, raw: Tensor, rows: Tensor) -> None:
    count, slots = rows.shape[0], pairs.shape[0] - 1
    grid = (triton.cdiv(count, TILE.value),)
    launch(insert_pairs_kernel, grid, pairs.device, pairs, dropped, raw, rows, count, slots)


@triton.jit(do_not_specialize=["count", "slots"])
def insert_pairs_kernel(pairs, dropped, raw_ids, rows, count, slots):
    """Insert pairs. Each marks a free slot as busy, and writes its raw id and then its row.

    A pair that finds a slot busy looks again in the next round. That cannot deadlock, since whoever
    takes a slot fills it within the same round.
    """
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    raw = tl.load(raw_ids + index, mask=index < count, other=0).to(tl.int64)
    tag = tl.load(rows + index, mask=index < count, other=-1).to(tl.int64) + 1
    mixed = (raw + tag * _ROW_MIX) * _MIX
    home = ((mixed ^ (mixed >> 32)) & _POSITIVE) % slots

    busy = tl.full([TILE], _BUSY, tl.int64)
    probe = tl.zeros([TILE], tl.int64)
    waiting = tag > 0
    while tl.max(waiting.to(tl.int32)) > 0:
        slot = pairs + 2 * ((home + probe * probe) % slots)
        expected = tl.where(waiting, _FREE, _NEVER).to(tl.int64)  # compare-and-swap has no mask
        held = tl.atomic_cas(slot + 1, expected, busy, sem="acquire")
        has_won = waiting & (held == _FREE)
        tl.store(slot, raw, mask=has_won)
        tl.debug_barrier()
        tl.atomic_xchg(slot + 1, tag, mask=has_won, sem="release")

        has_row = waiting & (held == tag)
        is_there = has_row & (tl.load(slot, mask=has_row, other=0, volatile=True) == raw)
        waiting = waiting & ~has_won & ~is_there
        probe += (waiting & (held != _BUSY)).to(tl.int64)
        waiting = waiting & (probe < _PROBES)

    lost = tl.sum((probe == _PROBES).to(tl.int64))
    tl.atomic_add(dropped, lost, mask=lost > 0, sem="relaxed")
