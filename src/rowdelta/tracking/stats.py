"""Reads the counters that captures keep, for ``Tracker.feature_stats``."""

from collections.abc import Iterable, Sequence

import numpy as np

from rowdelta.kernels import transfer
from rowdelta.tracking.hooks.attach import MarkedSite
from rowdelta.tracking.pending.marks import Marks
from rowdelta.types import FeatureStats


class StatsTransaction:
    """One read of the counters of the tables ``fqns``. ``give_back`` undoes its reset."""

    def __init__(self, sites: Sequence[MarkedSite], fqns: Iterable[str]) -> None:
        self._sites = sites
        self._fqns = fqns
        self._earlier_resets: dict[Marks, np.ndarray | None] = {}

    def take(self, reset: bool) -> dict[str, dict[str, FeatureStats]]:
        """Return the counts since the last reset. The caller holds the tracker's lock."""
        on_host = transfer.to_host([site.marks.counts for site in self._sites])
        totals = {
            site.marks: t.numpy().copy() for site, t in zip(self._sites, on_host, strict=True)
        }
        stats: dict[str, dict[str, FeatureStats]] = {fqn: {} for fqn in self._fqns}
        for site in self._sites:
            marks, fqns = site.marks, site.fqns()
            counts = totals[marks]
            if marks.counts_at_reset is not None:
                counts = counts - marks.counts_at_reset
            for source, pair in zip(marks.inputs, counts.tolist(), strict=True):
                fqn = fqns[source.table]
                if fqn in stats:  # column shards repeat a feature, and the first one counts
                    stats[fqn].setdefault(source.feature, FeatureStats(*pair))
        if reset:
            for marks, counts in totals.items():
                self._earlier_resets[marks] = marks.counts_at_reset
                marks.counts_at_reset = counts
        return stats

    def give_back(self) -> None:
        for marks, counts in self._earlier_resets.items():
            marks.counts_at_reset = counts
