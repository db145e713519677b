"""Finds the rows that were written without the tracker's knowledge, by hashing them again."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rowdelta.model.view import ModelView
from rowdelta.ops import transfer
from rowdelta.ops.transfer import Task
from rowdelta.ranks import Ranks
from rowdelta.stream.ledger import NO_IDS, Differences, Ledger
from rowdelta.tracking.consumer import Consumer

Ids = Mapping[str, np.ndarray]  # sorted local rows, by fqn


class Findings(NamedTuple):
    """What a delta has to add to the rows that it has claimed, and which of those nobody saw."""

    rows: Ids
    unseen: Ids


def union(first: Ids, second: Ids) -> dict[str, np.ndarray]:
    merged = dict(first)
    for fqn, ids in second.items():
        merged[fqn] = np.union1d(merged[fqn], ids) if fqn in merged else ids
    return merged


class Recheck:
    """Compares rows with the ledger: a slice at each publish, or all of them.

    Call it after the consumer has flushed the model's caches. All methods but
    ``compare_slice`` are collective.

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

    def compare_slice(self, seq: int) -> Task[dict[str, Differences]]:
        """Look at the slice that goes with ``seq``."""
        return self._ledger.compare(self._spans(seq % self._period))

    def findings(self, compared: Mapping[str, Differences], claimed: Ids) -> Findings:
        """What ``compare_slice`` has brought to light."""
        changed = {fqn: differences.changed for fqn, differences in compared.items()}
        unseen = self._not_pending(changed, claimed)
        return Findings(self._whole_rows(unseen), unseen)

    def everything(self, claimed: Ids) -> Findings:
        """Find all that an exact delta must hold, for replicas to equal the model.

        That includes the rows of skipped tables, and those that were last sent in a lossy form.
        """
        tracked = set(self._consumer.fqns)
        stale, changed = {}, {}
        for fqn, differences in self._compare_all().items():
            if len(differences.stale):
                stale[fqn] = differences.stale
            if fqn in tracked:
                changed[fqn] = differences.changed
        return Findings(self._whole_rows(stale), self._not_pending(changed, claimed))

    def audit(self, known: Ids) -> tuple[Ids, collections.Counter[str]]:
        """The rows of any table that differ, and are neither pending nor ``known``.

        Returns this rank's, and how many there are on all ranks.
        """
        changed = {fqn: differences.changed for fqn, differences in self._compare_all().items()}
        unseen = self._whole_rows(self._not_pending(changed, known))
        ours: collections.Counter[str] = collections.Counter()
        for fqn, ids in unseen.items():
            columns = self._view.tables[fqn].columns
            if columns is None or 0 in columns:  # a row counts where its first column is
                ours[fqn] = len(ids)
        return unseen, sum(self._ranks.gather(ours), collections.Counter())

    def _compare_all(self) -> dict[str, Differences]:
        return transfer.run(self._ledger.compare(self._ledger.all_rows(self._ledger.tables)))

    def _spans(self, number: int) -> dict[str, range]:
        """One of ``period`` equal cuts through the tracked tables, laid end to end."""
        tables = [self._ledger.tables.get(fqn) for fqn in self._consumer.fqns]
        sizes = {t.fqn: (t.local_rows, t.spec.dim) for t in tables if t is not None and t.spec.dim}
        cells = sum(rows * dim for rows, dim in sizes.values())
        first, last = cells * number // self._period, cells * (number + 1) // self._period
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

    def _whole_rows(self, rows: Ids) -> Ids:
        """Add what the ranks that hold other columns have found. A row is sent by all or none."""
        split = {fqn: table for fqn, table in self._view.tables.items() if table.split_columns}
        if not split:
            return rows
        ours = {fqn: ids + split[fqn].row_offset for fqn, ids in rows.items() if fqn in split}
        for theirs in self._ranks.gather(ours):
            for fqn, global_ids in theirs.items():
                here = split[fqn].local_ids(global_ids)
                if len(here):
                    rows = union(rows, {fqn: here})
        return rows


def _without(rows: Ids, others: Ids) -> Ids:
    """It leaves out the tables that have no row left."""
    remaining = {}
    for fqn, ids in rows.items():
        if len(ids):
            ids = np.setdiff1d(ids, others.get(fqn, NO_IDS), assume_unique=True)
        if len(ids):
            remaining[fqn] = ids
    return remaining
