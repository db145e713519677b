"""``torch.ops.rowdelta.capture_raw``: remember (raw id, row) pairs in a hash set of fixed size.

``pairs`` is ``int64[slots + 1, 2]``. A slot holds a raw id and its row plus one, so that zero there
means free and raw ids keep the whole int64 range. A negative number there means that the slot is
being filled. The last slot is scratch. A pair that finds no room in ``PROBES`` slots is counted in
``dropped``.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from rowdelta import kernels
from rowdelta._compat import torch_nn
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
_Ids = TypeVar("_Ids", Tensor, np.ndarray)

_SLOTS_PER_INSERT = 32  # after more inserts, a scan of the set beats a search for each

# A pair takes two stores. The native kernels reserve its slot atomically first, but aten cannot,
# and the CPU's update of ``dropped`` is not atomic. So those two paths hold this lock.
_lock = Mutex("the captured raw ids", TrackingError)


class _InsertLog:
    """What the CPU kernel has inserted since a set was empty, which spares a drain its scan.

    Attributes:
        version: The set's version counter when it was empty. The kernel does not raise it, and any
            other in-place op does. It is None if the log is incomplete.
    """

    def __init__(self, slots: int) -> None:
        self.version: int | None = None
        self.count = 0
        self._inserts = np.empty((2, slots // _SLOTS_PER_INSERT), np.int64)

    def add(self, raw_ids: np.ndarray, rows: np.ndarray) -> None:
        start, stop = self.count, self.count + len(rows)
        if stop <= self._inserts.shape[1]:
            self._inserts[0, start:stop], self._inserts[1, start:stop] = raw_ids, rows
        else:
            self.version = None
        self.count = stop

    def used_slots(self, tags: np.ndarray) -> np.ndarray:
        """Probe as the inserts did. No pair lies beyond a free slot, since none has been freed."""
        raw_ids, rows = self._inserts[:, : self.count]
        homes, used = np.unique(_home_slots(raw_ids, rows + 1, len(tags))), []
        for probe in range(PROBES):
            slots = (homes + probe * probe) % len(tags)
            is_used = tags[slots] > 0
            used.append(slots[is_used])
            homes = homes[is_used]
            if not len(homes):
                break
        return np.unique(np.concatenate(used))


_logs: weakref.WeakKeyDictionary[UntypedStorage, _InsertLog] = weakref.WeakKeyDictionary()


def num_slots(rows: int) -> int:
    """Size the hash set for every resident id of a table, and as many unknown ids again."""
    return max(4 * rows, 4096)


def drain(
    pairs: Tensor,
    dropped: Tensor,
    keep: Callable[[Drained], None] | None = None,
    logs_inserts: bool = False,
) -> Task[Drained]:
    """Empty the set and return what it held, in two syncs. Inserts may run meanwhile.

    An exception can lose the return value. So the set is emptied if, and only if, the result is
    also passed to ``keep``, which may be called twice.

    ``logs_inserts`` makes the next drain on a CPU cost only as much as the inserts until then. Set
    it only if no compiled code writes to the set, except through the op.
    """
    tags, version = pairs[:-1, 1], torch_nn.version(pairs)
    # Other processes, which may insert into shared memory, have logs of their own.
    has_log = logs_inserts and backend.of(pairs.device) is Backend.NUMBA and not pairs.is_shared()
    log, used = _lock.run(_restart_log, pairs) if has_log else (None, None)
    if used is None:
        used = yield from nonzero.positions(_lock.run(torch.gt, tags, 0))
    seen = dropped.clone()
    on_host, lost = yield [pairs.index_select(0, used), seen]
    drained = on_host.numpy() - np.array([0, 1]), int(lost)

    def finish(dropped_since: Tensor) -> None:
        if keep is not None:
            keep(drained)
        has_other_writes = torch_nn.version(pairs) != version
        tags.index_fill_(0, used, 0)  # only the tags: a new pair may reuse the slot at once
        dropped.copy_(dropped_since)
        if log is not None and not log.count and not has_other_writes:  # the set is empty
            log.version = torch_nn.version(pairs)

    _lock.run(lambda: complete(functools.partial(finish, dropped - seen)))
    return drained


def _restart_log(pairs: Tensor) -> tuple[_InsertLog, Tensor | None]:
    """Return the set's log, emptied, and the slots that are in use if the log has shown them."""
    storage = pairs.untyped_storage()
    if storage not in _logs:
        _logs[storage] = _InsertLog(len(pairs) - 1)
    log, used = _logs[storage], None
    if log.version is not None and log.version == torch_nn.version(pairs):
        used = torch.from_numpy(log.used_slots(pairs.numpy()[:-1, 1]))
    log.version, log.count = None, 0
    return log, used


def _home_slots(raw_ids: _Ids, tags: _Ids, slots: int) -> _Ids:
    """Return the first slot that each pair tries. A tag is a row plus one."""
    mixed = (raw_ids + tags * ROW_MIX) * MIX
    return ((mixed ^ (mixed >> 32)) & POSITIVE) % slots


def lower(pairs: Tensor, dropped: Tensor, raw_ids: Tensor, rows: Tensor) -> None:
    """Express the op in traceable aten, for any device and without a sync."""
    slots = pairs.shape[0] - 1
    new = torch.stack([raw_ids.long(), rows.long() + 1], dim=1)
    home = _home_slots(new[:, 0], new[:, 1], slots)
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
    if (log := _logs.get(pairs.untyped_storage())) is not None:
        log.add(raw_ids.numpy(), rows.numpy())  # first, in case of an interrupt
    lost = kernels.cpu.sets.insert_pairs(pairs.numpy(), raw_ids.numpy(), rows.numpy())
    dropped.numpy()[...] += lost


library.implement(op, _capture_raw, lambda *args, **kwargs: None)
