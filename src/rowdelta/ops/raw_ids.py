"""``torch.ops.rowdelta.capture_raw``: remember (raw id, row) pairs in a hash set of fixed size.

``pairs`` is ``int64[slots + 1, 2]``. A slot holds a raw id and its row plus one, so that zero there
means free and raw ids keep the whole int64 range. A negative number there means that the slot is
being filled. The last slot is scratch. A pair that finds no room in ``PROBES`` slots is counted in
``dropped``.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._utils.locks import Mutex, complete
from rowdelta.errors import ArgumentError, TrackingError
from rowdelta.kernels import backend, geometry, nonzero
from rowdelta.kernels.backend import Backend
from rowdelta.kernels.geometry import MIX, POSITIVE, PROBES, ROW_MIX
from rowdelta.kernels.transfer import Task
from rowdelta.ops import library

op = library.define(
    "capture_raw(Tensor(a!) pairs, Tensor(b!) dropped, Tensor raw_ids, Tensor rows) -> ()"
)

Drained = tuple[np.ndarray, int]  # ``[n, 2]`` (raw id, row) pairs, and the number dropped

# A pair takes two stores. The native kernels reserve its slot atomically first, but aten cannot,
# and the CPU's update of ``dropped`` is not atomic. So those two paths hold this lock.
_lock = Mutex("the captured raw ids", TrackingError)


def num_slots(rows: int) -> int:
    """Size the hash set for every resident id of a table, and as many unknown ids again."""
    return max(4 * rows, 4096)


def drain(
    pairs: Tensor, dropped: Tensor, keep: Callable[[Drained], None] | None = None
) -> Task[Drained]:
    """Empty the set and return what it held, in two syncs. Inserts may run meanwhile.

    An exception can lose the return value. So the set is emptied if, and only if, the result is
    also passed to ``keep``, which may be called twice.
    """
    tags = pairs[:-1, 1]
    used = yield from nonzero.positions(_lock.run(torch.gt, tags, 0))
    seen = dropped.clone()
    on_host, lost = yield [pairs.index_select(0, used), seen]
    drained = on_host.numpy() - np.array([0, 1]), int(lost)

    def finish(dropped_since: Tensor) -> None:
        if keep is not None:
            keep(drained)
        tags.index_fill_(0, used, 0)  # only the tags: a new pair may reuse the slot at once
        dropped.copy_(dropped_since)

    _lock.run(lambda: complete(functools.partial(finish, dropped - seen)))
    return drained


def lower(pairs: Tensor, dropped: Tensor, raw_ids: Tensor, rows: Tensor) -> None:
    """Express the op in traceable aten, for any device and without a sync."""
    slots = pairs.shape[0] - 1
    new = torch.stack([raw_ids.long(), rows.long() + 1], dim=1)
    mixed = (new[:, 0] + new[:, 1] * ROW_MIX) * MIX
    home = ((mixed ^ (mixed >> 32)) & POSITIVE) % slots
    tickets = -1 - torch.arange(new.shape[0], device=new.device)
    waiting = rows >= 0
    for probe in range(PROBES):
        slot = (home + probe * probe) % slots
        # Several pairs may want one free slot. Each writes its ticket, and the one that stays wins.
        wanted = torch.where(waiting & (pairs[slot, 1] == 0), slot, slots)
        pairs.index_put_((wanted, torch.ones_like(wanted)), tickets)
        pairs.index_put_((torch.where(pairs[slot, 1] == tickets, slot, slots),), new)
        waiting = waiting & (pairs[slot] != new).any(dim=1)
    dropped.add_(waiting.sum())


def _capture_raw(pairs: Tensor, dropped: Tensor, raw_ids: Tensor, rows: Tensor) -> None:
    if pairs.dim() != 2 or len(pairs) < 2 or pairs.shape[1] != 2 or pairs.dtype != torch.int64:
        raise ArgumentError("pairs must be int64[slots + 1, 2]")
    if raw_ids.dim() != 1 or raw_ids.shape != rows.shape:
        raise ArgumentError("raw_ids and rows must be vectors of one length")
    if len(rows) and (raw_ids.is_floating_point() or rows.is_floating_point()):
        raise ArgumentError("raw_ids and rows must be integers")
    geometry.require_int64(pairs, "pairs", pairs.device)
    geometry.require_int64(dropped, "dropped", pairs.device)
    if dropped.numel() != 1:
        raise ArgumentError("dropped must be int64[1]")
    if raw_ids.device != pairs.device or rows.device != pairs.device:
        raise ArgumentError(f"raw_ids and rows must be on {pairs.device}, as the pairs are")
    if library.is_muted(pairs) or not len(rows):
        return
    raw_ids, rows = raw_ids.long().contiguous(), rows.long().contiguous()
    kind = backend.of(pairs.device)
    if kind is Backend.TRITON:
        kernels.triton.sets.insert_pairs(pairs, dropped, raw_ids, rows)
    elif kind is Backend.NUMBA:
        _lock.run(_insert_on_cpu, pairs, dropped, raw_ids, rows)
    else:
        _lock.run(lower, pairs, dropped, raw_ids, rows)


def _insert_on_cpu(pairs: Tensor, dropped: Tensor, raw_ids: Tensor, rows: Tensor) -> None:
    lost = kernels.cpu.sets.insert_pairs(pairs.numpy(), raw_ids.numpy(), rows.numpy())
    dropped.numpy()[...] += lost


library.implement(op, _capture_raw, lambda *args, **kwargs: None)
