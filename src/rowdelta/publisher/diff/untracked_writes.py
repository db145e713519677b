"""Finds the rows that were written without the tracker's knowledge, by hashing them again."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from rowdelta._utils.ranks import Ranks
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.publisher.diff.published_hashes import PublishedHashes, RowDifferences
from rowdelta.publisher.diff.row_ids import RowIds, union, with_other_columns, without
from rowdelta.tracking.spot_check import sample_ids

_SLICE_VALUES = 1 << 21  # a model of this size is hashed whole at each publish: 8 MiB of float32
_WIDE_VALUES = 1 << 28  # hashed before a checkpoint: 1 GiB of float32


class UntrackedWriteScanner:
    """Compares rows with their published hashes: some at each publish, or all of them.

    A publish compares a sample of every table, which shows a broad write at once, and a rotating
    slice of the tables, which finds a narrow one in time. A table in which it finds a write is
    compared whole, in that publish and in each later one, until one finds none.

    Call it after the consumer has flushed the model's caches. Only ``audit`` is collective.

    Args:
        tracked: The tables whose writes are usually known.
        pending_ids: Returns the rows that are known to have been written, and are not taken yet.
        period: The most slices that it may take to cover the tracked tables.
    """

    def __init__(
        self,
        published: PublishedHashes,
        tracked: Collection[str],
        pending_ids: Callable[[], RowIds],
        ranks: Ranks,
        period: int,
    ) -> None:
        self._published = published
        self._tracked = tracked
        self._pending_ids = pending_ids
        self._ranks = ranks
        tables = [published.tables[fqn] for fqn in tracked if fqn in published.tables]
        self._sizes = {t.fqn: (t.local_rows, t.spec.dim) for t in tables if t.spec.dim}
        self._num_values = sum(rows * dim for rows, dim in self._sizes.values())
        self._period = max(1, min(period, math.ceil(self._num_values / _SLICE_VALUES)))
        self._written: set[str] = set()  # the tables in which the last publish found a write
        self._compared_whole: set[str] = set()  # by the last ``compare_some``

    @property
    def compares_all(self) -> bool:
        """Whether the tracked tables are so small that each publish compares all of their rows."""
        return self._period == 1

    def compare_some(self, seq: int, is_wide: bool) -> Task[dict[str, RowDifferences]]:
        """Compare the samples and the slice that go with ``seq``.

        ``is_wide`` widens the slice to cover most models whole, and adds all skipped tables.
        """
        spans = self._slice(seq % self._period, _WIDE_VALUES if is_wide else 0)
        spans |= self._published.all_rows(self._written)
        if is_wide:
            skipped = [fqn for fqn in self._published.tables if fqn not in self._tracked]
            spans |= self._published.all_rows(skipped)
        to_sample = {
            fqn: rows for fqn, (rows, _) in self._sizes.items() if len(spans.get(fqn, ())) < rows
        }
        self._compared_whole = self._sizes.keys() - to_sample.keys()
        samples = sample_ids(to_sample, seed=seq)
        for fqn in samples.keys() & spans.keys():
            ids, span = samples[fqn], spans[fqn]
            samples[fqn] = ids[(ids < span.start) | (ids >= span.stop)]
        return self._published.compare(spans, samples)

    def untracked_rows(self, compared: Mapping[str, RowDifferences], pending: RowIds) -> RowIds:
        """Return all changed rows that are not pending, of each table where ``compared`` has one.

        It takes further syncs only if there are such rows.
        """
        changed = {fqn: found.changed for fqn, found in compared.items() if fqn in self._sizes}
        untracked = self._not_pending(changed, pending)
        if rest := [fqn for fqn in untracked if fqn not in self._compared_whole]:
            untracked = union(untracked, self._not_pending(self.changed_rows(rest), pending))
        self._written = set(untracked)
        return untracked

    def changed_rows(self, fqns: Iterable[str]) -> RowIds:
        """Return all local rows of these tables that differ from their published hashes."""
        held = self._published.all_rows(fqn for fqn in fqns if fqn in self._published.tables)
        compared = transfer.run(self._published.compare(held))
        return {fqn: found.changed for fqn, found in compared.items() if len(found.changed)}

    def audit(self, known: RowIds) -> tuple[RowIds, collections.Counter[str]]:
        """Find the rows of any table that differ, and are neither pending nor ``known``.

        Returns:
            This rank's rows, and their number in each table over all ranks.
        """
        changed = self.changed_rows(self._published.tables)
        tables = self._published.tables
        untracked = with_other_columns(self._not_pending(changed, known), tables, self._ranks)
        ours: collections.Counter[str] = collections.Counter()
        for fqn, ids in untracked.items():
            columns = tables[fqn].columns
            if columns is None or 0 in columns:  # a row counts where its first column is
                ours[fqn] = len(ids)
        return untracked, sum(self._ranks.gather(ours), collections.Counter())

    def _slice(self, number: int, min_values: int) -> dict[str, range]:
        """Return one of ``period`` equal slices of the tracked tables, at least ``min_values``."""
        sizes, total = self._sizes, self._num_values
        first, last = total * number // self._period, total * (number + 1) // self._period
        if last - first < min_values:
            first = max(0, min(first, total - min_values))
            last = first + min_values
        spans = {}
        for fqn, (rows, dim) in sizes.items():
            span = range(max(0, first // dim), min(rows, last // dim))
            if span:
                spans[fqn] = span
            first, last = first - rows * dim, last - rows * dim
        return spans

    def _not_pending(self, rows: RowIds, known: RowIds) -> RowIds:
        rows = without(rows, known)
        if not rows:
            return rows
        # Asked only now, so that a write which ran beside the comparison has been marked.
        return without(rows, self._pending_ids())
