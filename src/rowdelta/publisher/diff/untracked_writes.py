"""Finds the rows that were written without the tracker's knowledge, by hashing them again."""

import collections
import math
from collections.abc import Iterable, Mapping

import numpy as np

from rowdelta._utils.ranks import Ranks
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.model.view import ModelView
from rowdelta.publisher.diff.published_hashes import NO_IDS, Differences, PublishedHashes
from rowdelta.tracking.consumer import Consumer
from rowdelta.tracking.spot_check import sample_ids

Ids = Mapping[str, np.ndarray]  # sorted local rows, by fqn

_SLICE_VALUES = 1 << 21  # a model of this size is hashed whole at each publish: 8 MiB of float32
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


class UntrackedWriteScanner:
    """Compares rows with the ledger: some at each publish, or all of them.

    A publish compares a sample of every table, which shows a broad write at once, and a slice of
    the tables, which gets round to a narrow one. A table in which it finds a write is compared
    whole, in that publish and in each later one, until one finds none.

    Call it after the consumer has flushed the model's caches. Only ``audit`` is collective.

    Args:
        period: The most slices that it may take to cover the tracked tables.
    """

    def __init__(
        self, published_hashes: PublishedHashes, consumer: Consumer, ranks: Ranks, period: int
    ) -> None:
        self._published_hashes = published_hashes
        self._consumer = consumer
        self._ranks = ranks
        tables = [
            published_hashes.tables[fqn] for fqn in consumer.fqns if fqn in published_hashes.tables
        ]
        self._sizes = {t.fqn: (t.local_rows, t.spec.dim) for t in tables if t.spec.dim}
        self._num_values = sum(rows * dim for rows, dim in self._sizes.values())
        self._period = max(1, min(period, math.ceil(self._num_values / _SLICE_VALUES)))
        self._written: set[str] = set()  # the tables in which the last publish found a write
        self._compared_whole: set[str] = set()  # by the last ``compare_some``

    @property
    def compares_all(self) -> bool:
        """Whether the tracked tables are so small that each publish compares all of their rows."""
        return self._period == 1

    @property
    def _view(self) -> ModelView:
        return self._consumer.view

    def compare_some(self, seq: int, is_wide: bool) -> Task[dict[str, Differences]]:
        """Look at the samples and the slice that go with ``seq``.

        A wide slice is all of most models. It also has the whole of each skipped table.
        """
        spans = self._spans(seq % self._period, _WIDE_VALUES if is_wide else 0)
        spans |= self._published_hashes.all_rows(self._written)
        if is_wide:
            tracked = self._consumer.tables
            spans |= self._published_hashes.all_rows(
                fqn for fqn in self._published_hashes.tables if fqn not in tracked
            )
        samples, self._compared_whole = {}, set()
        for fqn, (rows, _) in self._sizes.items():
            span = spans.get(fqn, range(0))
            if len(span) == rows:
                self._compared_whole.add(fqn)
            else:
                ids = sample_ids(rows, seed=seq)
                samples[fqn] = ids[(ids < span.start) | (ids >= span.stop)]
        return self._published_hashes.compare(spans, samples)

    def unseen(self, compared: Mapping[str, Differences], pending: Ids) -> Ids:
        """The rows that nobody saw change, of each tracked table in which ``compared`` has one.

        Where there are some, it takes further syncs.
        """
        changed = {fqn: found.changed for fqn, found in compared.items() if fqn in self._sizes}
        unseen = self._not_pending(changed, pending)
        if rest := [fqn for fqn in unseen if fqn not in self._compared_whole]:
            unseen = union(unseen, self._not_pending(self.changed_rows(rest), pending))
        self._written = set(unseen)
        return unseen

    def changed_rows(self, fqns: Iterable[str]) -> Ids:
        """All local rows of these tables that differ from the ledger."""
        held = self._published_hashes.all_rows(
            fqn for fqn in fqns if fqn in self._published_hashes.tables
        )
        compared = transfer.run(self._published_hashes.compare(held))
        return {fqn: found.changed for fqn, found in compared.items() if len(found.changed)}

    def audit(self, known: Ids) -> tuple[Ids, collections.Counter[str]]:
        """The rows of any table that differ, and are neither pending nor ``known``.

        Returns this rank's, and how many there are on all ranks.
        """
        changed = self.changed_rows(self._published_hashes.tables)
        unseen = with_other_columns(self._not_pending(changed, known), self._view, self._ranks)
        ours: collections.Counter[str] = collections.Counter()
        for fqn, ids in unseen.items():
            columns = self._view.tables[fqn].columns
            if columns is None or 0 in columns:  # a row counts where its first column is
                ours[fqn] = len(ids)
        return unseen, sum(self._ranks.gather(ours), collections.Counter())

    def _spans(self, number: int, least_cells: int) -> dict[str, range]:
        """One of ``period`` equal cuts through the tracked tables, laid end to end, or more."""
        sizes, cells = self._sizes, self._num_values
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
        rows = without(rows, known)
        if not rows:
            return rows
        # Asked only now, so that a write which ran beside the comparison has been marked.
        return without(rows, self._consumer.pending_ids())


def without(rows: Ids, others: Ids) -> Ids:
    """It leaves out the tables that have no row left."""
    remaining = {}
    for fqn, ids in rows.items():
        unwanted = others.get(fqn, NO_IDS)
        if len(ids) and len(unwanted):  # as np.setdiff1d, which would sort them again
            ids = ids[unwanted.take(unwanted.searchsorted(ids), mode="clip") != ids]
        if len(ids):
            remaining[fqn] = ids
    return remaining
