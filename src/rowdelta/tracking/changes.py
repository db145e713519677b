"""What a write to tracked tables takes: saving rows before it, and marking them after it.

Each function serves all tables of a write at once, so that syncs do not grow with their number.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from rowdelta.model import caches
from rowdelta.ops import nonzero, transfer
from rowdelta.ops.transfer import Task
from rowdelta.tracking import modes
from rowdelta.tracking.marks import Marks
from rowdelta.tracking.modes import Mode
from rowdelta.tracking.tracked_table import TrackedTable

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
    tracked.lock.run(transfer.run, tracked.note_reassigned(ids))


def _without_padding(changes: Sequence[tuple[TrackedTable, Tensor]]) -> Task[list[_OnHost]]:
    """The ids of a dense gradient are padded to one for each row, which stays on the device."""
    joined = torch.cat([ids for _, ids in changes]).long()
    kept = yield from nonzero.positions(joined >= 0)
    positions, all_ids = yield [kept, joined.index_select(0, kept)]
    ends = list(itertools.accumulate(len(ids) for _, ids in changes))
    parts = np.split(all_ids.numpy(), positions.numpy().searchsorted(ends[:-1]))
    return [(tracked, ids) for (tracked, _), ids in zip(changes, parts, strict=True)]


def _save_earlier(changes: Sequence[_OnHost]) -> None:
    savers = [
        (tracked, pending, ids)
        for written, ids in changes
        for tracked in written.tied
        for pending in tracked.pending
    ]
    try:
        unsaved = [
            (tracked, pending, pending.start_saving(ids)) for tracked, pending, ids in savers
        ]
        unsaved = [(tracked, pending, ids) for tracked, pending, ids in unsaved if len(ids)]
        weights_read = (t.table for t, _, _ in unsaved if t.meter.mode is Mode.EMBEDDING)
        caches.flush(shard.cache for table in weights_read for shard in table.shards)
        samples = modes.samples([(tracked.meter, ids) for tracked, _, ids in unsaved])
        for (_, pending, ids), values in zip(unsaved, samples, strict=True):
            pending.finish_saving(ids, values)
    except BaseException:
        for _, pending, _ in savers:
            pending.abandon_saving()
        raise
