"""Scores the rows that a read has taken, and has all ranks agree on which of them to return."""

from collections.abc import Mapping

import numpy as np

from rowdelta.ops import transfer
from rowdelta.ops.transfer import Task
from rowdelta.ranks import Ranks
from rowdelta.tracking.pending import PendingRows
from rowdelta.tracking.selection import Candidates, Selection
from rowdelta.tracking.tracked_table import TrackedTable

_ABOVE_ANY_CHANGE = 1e50  # changes are measured in float32


def choose(
    tables: Mapping[str, TrackedTable],
    taken: Mapping[str, PendingRows],
    selection: Selection,
    ranks: Ranks,
) -> Task[dict[str, np.ndarray]]:
    """The local ids to read, for each table where that is not simply what was taken."""
    tasks = {}
    for fqn, rows in taken.items():
        # Ranks that share the columns of a row must agree on it even when nothing is left out.
        must_agree = tables[fqn].table.split_columns and ranks.size > 1
        if selection.is_limited or must_agree:
            tasks[fqn] = _candidates(tables[fqn], rows, selection, ranks.rank)
    if not tasks:
        return {}
    candidates = yield from transfer.together(tasks.values())
    ours = dict(zip(tasks, candidates, strict=True))

    by_rank = ranks.gather(ours)
    merged = {fqn: Candidates.merge([theirs[fqn] for theirs in by_rank]) for fqn in ours}
    chosen = {}
    for fqn, global_ids in selection.choose(merged).items():
        chosen[fqn] = tables[fqn].table.local_ids(global_ids)
    return chosen


def _candidates(
    tracked: TrackedTable, rows: PendingRows, selection: Selection, rank: int
) -> Task[Candidates]:
    scores = np.zeros(len(rows.ids), np.float32)
    counts_here = rank == 0 or tracked.table.sharded  # a replicated row is scored once
    if selection.is_limited and counts_here:
        (on_host,) = yield [tracked.meter.scores(rows.ids, rows.earlier)]
        scores = on_host.numpy()
        if rows.rewritten.any():
            # The oldest go first, or a write that recurs would send the same few rows for ever.
            scores = np.where(rows.rewritten, _ABOVE_ANY_CHANGE * (rows.ages + 1.0), scores)
    urgent = np.isin(rows.ids, rows.reassigned, assume_unique=True)
    if selection.max_age is not None:
        urgent |= rows.ages >= selection.max_age
    return Candidates(rows.ids + tracked.table.row_offset, scores, urgent)
