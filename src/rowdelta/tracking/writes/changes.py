"""What a write to tracked tables takes: saving rows before it, and marking them after it.

Each function serves all tables of a write at once, so that syncs do not grow with their number.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta._compat.torch_guards import outside_dynamo
from rowdelta.kernels import nonzero, transfer
from rowdelta.kernels.transfer import Task
from rowdelta.model.storage import caches
from rowdelta.model.storage.tables import QuantizedShard
from rowdelta.tracking.pending import modes, slabs
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.pending.modes import Mode
from rowdelta.tracking.pending.rows import Pending
from rowdelta.tracking.pending.tracked_table import TrackedTable

# Some local rows of a table, or None for all. Ids may repeat, and those out of range are ignored.
Change = tuple[TrackedTable, Tensor | None]
_OnHost = tuple[TrackedTable, np.ndarray]


def announce(changes: Iterable[Change]) -> None:
    """Call just before rows are written. Where the mode keeps earlier values, it takes 2 syncs."""
    on_host: list[_OnHost] = []
    by_device: dict[torch.device, list[tuple[TrackedTable, Tensor]]] = {}
    for tracked, ids in changes:
        if not tracked.meter.mode.needs_earlier or tracked.table.device.type == "meta":
            continue
        if ids is None:
            on_host.append((tracked, np.arange(tracked.table.local_rows)))
        elif ids.is_cpu:
            on_host.append((tracked, ids.long().numpy()))
        else:
            by_device.setdefault(ids.device, []).append((tracked, ids))
    for fetched in transfer.run(transfer.together(map(_without_padding, by_device.values()))):
        on_host += fetched
    in_range = [(t, ids[(ids >= 0) & (ids < t.table.local_rows)]) for t, ids in on_host]
    save_earlier(in_range)


@outside_dynamo
def save_earlier(changes: Sequence[_OnHost]) -> None:
    """``announce`` for ids that are on the host and in range. All tables are one tracker's."""
    if changes:
        tracked, _ = changes[0]
        tracked.lock.run(_save_earlier, changes)


def mark(changes: Iterable[Change]) -> None:
    """Call after rows were written."""
    by_marks: dict[Marks, list[tuple[int, Tensor]]] = {}
    for tracked, ids in changes:
        region = tracked.region_to_mark()
        if region is None:
            continue
        if ids is None:
            region.marks.mark_rows(region.table, None)
        else:
            by_marks.setdefault(region.marks, []).append((region.table, ids))
    for marks, ids_by_table in by_marks.items():
        marks.mark_tables(ids_by_table)


def evicted(tracked: TrackedTable, rows: Tensor) -> None:
    """A collision map has handed over these global rows; a sharded table resets them next."""
    ids = rows - tracked.table.row_offset
    announce([(tracked, ids)])
    tracked.changed(ids)
    tracked.lock.run(tracked.note_evicted, ids)


def _without_padding(changes: Sequence[tuple[TrackedTable, Tensor]]) -> Task[list[_OnHost]]:
    """The ids of a dense gradient are padded to one for each row, which stays on the device."""
    joined = torch.cat([ids for _, ids in changes]).long()
    kept = yield from nonzero.positions(joined >= 0)
    positions, all_ids = yield [kept, joined.index_select(0, kept)]
    ends = list(itertools.accumulate(len(ids) for _, ids in changes))
    parts = np.split(all_ids.numpy(), positions.numpy().searchsorted(ends[:-1]))
    return [(tracked, ids) for (tracked, _), ids in zip(changes, parts, strict=True)]


class _Unsaved(NamedTuple):
    """The rows of a table that one consumer has no earlier value of."""

    tracked: TrackedTable
    pending: Pending
    ids: np.ndarray


def _save_earlier(changes: Sequence[_OnHost]) -> None:
    written = _by_table(changes)
    try:
        unsaved = list(_start_saving(_save_in_slabs(written)))
        tables = [
            rows.tracked.table for rows in unsaved if rows.tracked.meter.mode is Mode.EMBEDDING
        ]
        caches.flush(shard.cache for table in tables for shard in table.shards)
        samples = modes.samples([(rows.tracked.meter, rows.ids) for rows in unsaved])
        for rows, values in zip(unsaved, samples, strict=True):
            rows.pending.finish_saving(rows.ids, values)
    except BaseException:
        for tracked in written:
            for pending in tracked.pending:
                pending.abandon_saving()
        raise
    for tracked in written:
        tracked.note_saved()


def _by_table(changes: Sequence[_OnHost]) -> dict[TrackedTable, np.ndarray]:
    """Each table that is written, under any of its names, with all the ids."""
    by_weight: dict[TrackedTable, list[np.ndarray]] = {}
    for tracked, ids in changes:
        by_weight.setdefault(tracked.tied[0], []).append(ids)
    written: dict[TrackedTable, np.ndarray] = {}
    for first, parts in by_weight.items():
        ids = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if len(first.tied) > 1:
            ids = np.unique(ids)  # each name may have brought the same ones
        written |= dict.fromkeys(first.tied, ids)
    return written


def _save_in_slabs(written: Mapping[TrackedTable, np.ndarray]) -> dict[TrackedTable, np.ndarray]:
    """For the tables whose rows lie in one matrix on the CPU. Returns the others."""
    requests, others, to_flush = [], {}, set()
    for tracked, ids in written.items():
        matrix = _matrix_for_slabs(tracked) if len(ids) else None
        if matrix is None:
            others[tracked] = ids
            continue
        cache = tracked.table.shards[0].cache
        for pending in tracked.pending:
            request = pending.request_saving(ids, matrix)
            requests.append(request)
            if (
                cache is not None
                and cache not in to_flush
                and not request.slab.saved.contains(ids).all()
            ):
                to_flush.add(cache)
    caches.flush(to_flush)
    slabs.save(requests)
    return others


def _matrix_for_slabs(tracked: TrackedTable) -> Tensor | None:
    if tracked.meter.mode is not Mode.EMBEDDING or len(tracked.table.shards) != 1:
        return None
    (shard,) = tracked.table.shards
    if isinstance(shard, QuantizedShard):
        return None
    matrix = shard.weight()
    return matrix if slabs.can_take(matrix, shard.rows, shard.cols) else None


def _start_saving(written: Mapping[TrackedTable, np.ndarray]) -> Iterator[_Unsaved]:
    for tracked, ids in written.items():
        for pending in tracked.pending:
            new = pending.start_saving(ids)
            if len(new):
                yield _Unsaved(tracked, pending, new)
