"""Finds the rows that were written without the tracker's knowledge, by hashing them again."""

import collections
from collections.abc import Mapping

import numpy as np

from rowdelta.model.view import ModelView
from rowdelta.ops import transfer
from rowdelta.ops.transfer import Task
from rowdelta.ranks import Ranks
from rowdelta.stream.ledger import NO_IDS, Differences, Ledger
from rowdelta.tracking.consumer import Consumer

Ids = Mapping[str, np.ndarray]  # sorted local rows, by fqn

_WIDE_VALUES = 1 << 28  # hashed before a checkpoint: 1 GiB of float32


def union(first: Ids, second: Ids) -> dict[str, np.ndarray]:
    merged = dict(first)
    for fqn, ids in second.items():
        if not len(merged.get(fqn, NO_IDS)):
            merged[fqn] = ids
        elif len(ids):
            merged[fqn] = np.union1d(merged[fqn], ids)
    return merged


def with_other_columns(rows: Ids, view: ModelView, ranks: Ranks) -> Ids:
    """Add the rows that the ranks which hold their other columns have. Collective."""
    split = {fqn: table for fqn, table in view.tables.items() if table.split_columns}
    if not split:
        return rows
    ours = {fqn: ids + split[fqn].row_offset for fqn, ids in rows.items() if fqn in split}
    for theirs in ranks.gather(ours):
        for fqn, global_ids in theirs.items():
            here = split[fqn].local_ids(global_ids)
            if len(here):
                rows = union(rows, {fqn: here})
    return rows


class Recheck:
    """Compares rows with the ledger: a slice at each publish, or all of them.

    Call it after the consumer has flushed the model's caches. Only ``audit`` is collective.

    Args:
        period: The number of slices that cover the tracked tables.
    """

    def __init__(self, ledger: Ledger, consumer: Consumer, ranks: Ranks, period: int) -> None:
        self._ledger = ledger
        self._consumer = consumer
        self._ranks = ranks
        self._period = period

    @property
    def _view(self) -> ModelView:
        return self._consumer.view

    def compare_slice(self, seq: int, is_wide: bool) -> Task[dict[str, Differences]]:
        """Look at the slice that goes with ``seq``.

        A wide one is all of a small model. It also has the whole of each skipped table.
        """
        spans = self._spans(seq % self._period, _WIDE_VALUES if is_wide else 0)
        if is_wide:
            tracked = self._consumer.tables
            spans |= self._ledger.all_rows(fqn for fqn in self._ledger.tables if fqn not in tracked)
        return self._ledger.compare(spans)

    def unseen(self, compared: Mapping[str, Differences], claimed: Ids) -> Ids:
        """The rows of tracked tables that ``compare_slice`` has found changed, and nobody saw."""
        tracked = self._consumer.tables
        changed = {fqn: found.changed for fqn, found in compared.items() if fqn in tracked}
        return self._not_pending(changed, claimed)

    def audit(self, known: Ids) -> tuple[Ids, collections.Counter[str]]:
        """The rows of any table that differ, and are neither pending nor ``known``.

        Returns this rank's, and how many there are on all ranks.
        """
        changed = {fqn: differences.changed for fqn, differences in self._compare_all().items()}
        unseen = with_other_columns(self._not_pending(changed, known), self._view, self._ranks)
        ours: collections.Counter[str] = collections.Counter()
        for fqn, ids in unseen.items():
            columns = self._view.tables[fqn].columns
            if columns is None or 0 in columns:  # a row counts where its first column is
                ours[fqn] = len(ids)
        return unseen, sum(self._ranks.gather(ours), collections.Counter())

    def _compare_all(self) -> dict[str, Differences]:
        return transfer.run(self._ledger.compare(self._ledger.all_rows(self._ledger.tables)))

    def _spans(self, number: int, least_cells: int) -> dict[str, range]:
        """One of ``period`` equal cuts through the tracked tables, laid end to end, or more."""
        tables = [self._ledger.tables.get(fqn) for fqn in self._consumer.fqns]
        sizes = {t.fqn: (t.local_rows, t.spec.dim) for t in tables if t is not None and t.spec.dim}
        cells = sum(rows * dim for rows, dim in sizes.values())
        first, last = cells * number // self._period, cells * (number + 1) // self._period
        if last - first < least_cells:
            first = max(0, min(first, cells - least_cells))
            last = first + least_cells
        spans = {}
        for fqn, (rows, dim) in sizes.items():
            span = range(max(0, first // dim), min(rows, last // dim))
            if span:
                spans[fqn] = span
            first, last = first - rows * dim, last - rows * dim
        return spans

    def _not_pending(self, rows: Ids, known: Ids) -> Ids:
        rows = _without(rows, known)
        if not rows:
            return rows
        # Asked only now, so that a write which ran beside the comparison has been marked.
        return _without(rows, self._consumer.pending_ids())


def _without(rows: Ids, others: Ids) -> Ids:
    """It leaves out the tables that have no row left."""
    remaining = {}
    for fqn, ids in rows.items():
        if len(ids):
            ids = np.setdiff1d(ids, others.get(fqn, NO_IDS), assume_unique=True)
        if len(ids):
            remaining[fqn] = ids
    return remaining
