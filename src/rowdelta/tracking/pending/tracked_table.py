"""A tracked table, and the two steps of a write to it: ``save_earlier``, and then ``mark``.

Both steps take all tables of a write at once, so that syncs do not grow with their number.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rowdelta._compat.torch_guards import outside_dynamo
from rowdelta._utils.locks import Mutex
from rowdelta.kernels import nonzero, transfer
from rowdelta.kernels.transfer import Task
from rowdelta.model.storage import caches
from rowdelta.model.storage.tables import QuantizedShard, Table
from rowdelta.tracking.pending.earlier_values import save_on_cpu
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.pending.modes import Mode, StateReader, read_states
from rowdelta.tracking.pending.raw_history import RawIdHistory
from rowdelta.tracking.pending.rows import PendingSet


class MarksRegion(NamedTuple):
    """The part of a ``Marks`` that belongs to one table."""

    marks: Marks
    table: int  # its index in the marks' spec


class TrackedTable:
    """One table, with the marks that record its rows and each consumer's pending set.

    Ids are local to this process's part of the table. ``lock`` is the tracker's. ``ModelHooks``
    fills in ``regions``, ``tied`` and ``raw_ids``.
    """

    def __init__(self, table: Table, mode: Mode, lock: Mutex) -> None:
        self.table = table
        self.mode = mode
        self.lock = lock
        self.state_reader = StateReader(mode, table)
        self.regions: list[MarksRegion] = []
        self.tied: list[TrackedTable] = [self]  # the tables that share its weights
        self.raw_ids: RawIdHistory | None = None
        self.pending: list[PendingSet] = []  # one for each consumer
        self.loads = 0  # the calls of load_state_dict that have reached it
        self.deliveries = 0  # goes up whenever a drain finds rows of it
        self.rewrites = 0  # a count, since a flag could be set just as a drain resets it
        self._drained_rewrites = 0

    @property
    def nbytes(self) -> int:
        """The memory of the pending sets and the raw ids. The marks belong to the collection."""
        raw_ids = 0 if self.raw_ids is None else self.raw_ids.nbytes
        return raw_ids + sum(pending.nbytes for pending in self.pending)

    def region_to_mark(self) -> MarksRegion | None:
        """Return where to mark written rows, moved to the table's device. None if it has none."""
        device = self.table.device
        if not self.regions or device.type == "meta":
            return None
        self.regions[0].marks.follow(device)
        return self.regions[0]

    def mark(self, ids: Tensor | None) -> None:
        """Mark rows that were written, or all rows for None. Ids out of range are ignored."""
        region = self.region_to_mark()
        if region is not None:
            region.marks.mark_rows(region.table, ids)

    def mark_rewritten(self) -> None:
        """Mark all rows, after a write that may have changed any of them by an unknown amount."""
        self.mark(None)
        self.rewrites += 1

    def mark_evicted(self, global_ids: Tensor) -> None:
        """Mark rows that the id map has just evicted. A sharded table resets them next."""
        ids = global_ids - self.table.row_offset
        save_earlier([(self, ids)])
        self.mark(ids)
        self.lock.run(self._queue_eviction, ids)

    def update_id_map(self, update: Callable[[], None], candidates: Tensor) -> None:
        """Call ``update``, in which the id map gives rows to some of the raw ids ``candidates``."""
        assert self.raw_ids is not None
        version = self.raw_ids.current_version()
        update()
        if version is not None:
            self.lock.run(self._queue_update, version, candidates)

    # The caller of each method below holds the lock.

    def deliver_rewrites(self, count: int) -> None:
        """Tell the consumers of the first ``count`` rewrites, whose marks have been drained."""
        if count != self._drained_rewrites:
            for tracked in self.tied:
                for pending in tracked.pending:
                    pending.all_rewritten = True
            self._drained_rewrites = count

    def deliver_applied(self, ids: np.ndarray) -> None:
        """Add rows that a replica has written to each consumer's next delta."""
        for tracked in self.tied:
            for pending in tracked.pending:
                pending.unshipped.add(ids)

    def deliver_reassigned(self) -> Task[None]:
        """Make the rows pending that have passed to another raw id."""
        assert self.raw_ids is not None
        change = yield from self.raw_ids.change_of_owners()
        if change is None:
            return
        for pending in self.pending:
            pending.rows.add(change.rows)
            pending.reassigned.add(change.rows)
        self.raw_ids.accept(change)  # last, so that after an exception it is found again

    def warn_if_unread(self) -> None:
        """Count a write that has saved earlier values, and warn of consumers that pile them up."""
        any_is_read = any(pending.warner.is_read for pending in self.pending)
        for pending in self.pending:
            pending.writes += 1
            pending.warner.check(self.table, pending.earlier.num_saved, pending.writes, any_is_read)

    def _queue_eviction(self, ids: Tensor) -> None:
        assert self.raw_ids is not None
        self.raw_ids.queue_eviction(ids)
        self._limit_queue()

    def _queue_update(self, version: Hashable, candidates: Tensor) -> None:
        assert self.raw_ids is not None
        self.raw_ids.queue_update(version, candidates)
        self._limit_queue()

    def _limit_queue(self) -> None:
        assert self.raw_ids is not None
        if self.raw_ids.is_queue_full:
            transfer.run(self.deliver_reassigned())


# Some local rows of a table, or None for all. Ids may repeat, and those out of range are ignored.
WrittenRows = tuple[TrackedTable, Tensor | None]
_OnHost = tuple[TrackedTable, np.ndarray]


def mark(written: Iterable[WrittenRows]) -> None:
    """Mark rows that have just been written, in one call for each ``Marks`` where that pays."""
    by_marks: dict[Marks, list[tuple[int, Tensor]]] = {}
    for tracked, ids in written:
        region = tracked.region_to_mark()
        if region is None:
            continue
        if ids is None:
            region.marks.mark_rows(region.table, None)
        else:
            by_marks.setdefault(region.marks, []).append((region.table, ids))
    for marks, ids_by_table in by_marks.items():
        marks.mark_tables(ids_by_table)


def save_earlier(written: Iterable[WrittenRows]) -> None:
    """Save rows that are about to be written, if the mode keeps earlier values. Takes two syncs."""
    on_host: list[_OnHost] = []
    by_device: dict[torch.device, list[tuple[TrackedTable, Tensor]]] = {}
    for tracked, ids in written:
        if not tracked.mode.needs_earlier or tracked.table.device.type == "meta":
            continue
        if ids is None:
            on_host.append((tracked, np.arange(tracked.table.local_rows)))
        elif ids.is_cpu:
            on_host.append((tracked, ids.long().numpy()))
        else:
            by_device.setdefault(ids.device, []).append((tracked, ids))
    for fetched in transfer.run(transfer.together(map(_fetch_ids, by_device.values()))):
        on_host += fetched
    in_range = [(t, ids[(ids >= 0) & (ids < t.table.local_rows)]) for t, ids in on_host]
    save_earlier_by_host_ids(in_range)


@outside_dynamo
def save_earlier_by_host_ids(written: Sequence[_OnHost]) -> None:
    """Save earlier values, given ids that are on the host and in range, of one tracker's tables."""
    if written:
        tracked, _ = written[0]
        tracked.lock.run(_save_earlier, written)


def _fetch_ids(written: Sequence[tuple[TrackedTable, Tensor]]) -> Task[list[_OnHost]]:
    """Copy ids to the host, without the negative padding that those of a dense gradient have."""
    joined = torch.cat([ids for _, ids in written]).long()
    kept = yield from nonzero.positions(joined >= 0)
    positions, all_ids = yield [kept, joined.index_select(0, kept)]
    ends = list(itertools.accumulate(len(ids) for _, ids in written))
    parts = np.split(all_ids.numpy(), positions.numpy().searchsorted(ends[:-1]))
    return [(tracked, ids) for (tracked, _), ids in zip(written, parts, strict=True)]


def _save_earlier(written: Sequence[_OnHost]) -> None:
    by_table = _ids_by_table(written)
    try:
        others = _save_with_cpu_kernel(by_table)
        _save_with_gather(others)
    except BaseException:
        for tracked in by_table:
            for pending in tracked.pending:
                pending.earlier.cancel()
        raise
    for tracked in by_table:
        tracked.warn_if_unread()


def _ids_by_table(written: Sequence[_OnHost]) -> dict[TrackedTable, np.ndarray]:
    """Join the ids of each table. Tied tables each get the ids of them all."""
    by_weight: dict[TrackedTable, list[np.ndarray]] = {}
    for tracked, ids in written:
        by_weight.setdefault(tracked.tied[0], []).append(ids)
    by_table: dict[TrackedTable, np.ndarray] = {}
    for first, parts in by_weight.items():
        ids = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if len(first.tied) > 1:
            ids = np.unique(ids)  # each of the tied tables may have brought the same ones
        by_table |= dict.fromkeys(first.tied, ids)
    return by_table


def _save_with_cpu_kernel(
    by_table: Mapping[TrackedTable, np.ndarray],
) -> dict[TrackedTable, np.ndarray]:
    """Save the weights of the tables that are one matrix on the CPU, and return the others."""
    wanted, others, to_flush = [], {}, set()
    for tracked, ids in by_table.items():
        matrix = _cpu_matrix(tracked) if len(ids) else None
        if matrix is None:
            others[tracked] = ids
            continue
        cache = tracked.table.shards[0].cache
        for pending in tracked.pending:
            wanted.append((pending.earlier, matrix, ids))
            may_be_cached = cache is not None and cache not in to_flush
            if may_be_cached and not pending.earlier.saved.contains(ids).all():
                to_flush.add(cache)
    caches.flush(to_flush)
    save_on_cpu(wanted)
    return others


def _cpu_matrix(tracked: TrackedTable) -> Tensor | None:
    """Return the table's weight, if it is what the mode saves and ``save_on_cpu`` can read it."""
    if tracked.mode is not Mode.EMBEDDING or len(tracked.table.shards) != 1:
        return None
    (shard,) = tracked.table.shards
    if isinstance(shard, QuantizedShard):
        return None
    matrix = shard.weight()
    is_in_memory = type(matrix) in (Tensor, nn.Parameter) and matrix.is_cpu
    fits = is_in_memory and matrix.shape == (shard.rows, shard.cols) and matrix.stride(1) == 1
    return matrix if fits else None


def _save_with_gather(by_table: Mapping[TrackedTable, np.ndarray]) -> None:
    """Save weights or optimizer state on any device, with one gather for all tables."""
    unsaved = []
    for tracked, ids in by_table.items():
        for pending in tracked.pending:
            new = pending.earlier.reserve(ids)
            if len(new):
                unsaved.append((tracked, pending.earlier, new))
    tables = [tracked.table for tracked, _, _ in unsaved if tracked.mode is Mode.EMBEDDING]
    caches.flush(shard.cache for table in tables for shard in table.shards)
    all_values = read_states([(tracked.state_reader, ids) for tracked, _, ids in unsaved])
    for (_, earlier, ids), values in zip(unsaved, all_values, strict=True):
        if values is not None:
            earlier.append(ids, values)
