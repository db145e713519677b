"""Warns when deltas hold most of a table, although few of its rows are looked up.

A gradient that comes from lookups has no more rows than they had ids. So some steps leave a *probe*
on the device, with both numbers. The next read fetches it, in a sync that it makes anyway.
"""

import collections
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rowdelta.errors import RowDeltaWarning
from rowdelta.kernels import nonzero
from rowdelta.kernels.transfer import Task
from rowdelta.tracking.pending.tracked_table import TrackedTable

_MIN_ROWS = 2048  # a smaller table is cheap to send whole
_MARGIN = 2  # a gradient may have this many rows for each recent id, since batches differ in size
_PROBES_PER_READ = 3  # in a row, so that they have the lookups of only two steps between them
_REWRITES_IN_A_ROW = 3  # fewer may be an initialisation and a checkpoint


# On the table's device: how many rows have a gradient, and a copy of its features' id counters.
_Probe = tuple[Tensor, Tensor]


class _HostProbe(NamedTuple):
    """A probe that has been copied to the host."""

    rows: int  # how many had a gradient
    seen: int  # the ids that had been looked up by then


class _TableHistory:
    """The recent probes and rewrites of one table, and of those that are tied to it."""

    def __init__(self, tracked: TrackedTable) -> None:
        self.tracked = tracked
        self.probes: list[_Probe] = []
        self.fetched = collections.deque([_HostProbe(0, 0)], maxlen=_PROBES_PER_READ)
        self.rewrites_in_a_row = 0
        self._rewrites = 0
        self._deliveries = 0

    def counts(self) -> list[Tensor]:
        """Return views of the id counters, on the table's device."""
        regions = filter(None, (tied.region_to_mark() for tied in self.tracked.tied))
        return [marks.counts[marks.inputs_of[table]] for marks, table in regions]

    def recent_ids(self) -> int:
        """Count the ids looked up for the last probed step, and for one or more before it.

        Earlier steps count because a pipeline looks ahead, and two optimizers may share a gradient.
        """
        return self.fetched[-1].seen - self.fetched[0].seen

    def is_most(self, rows: int) -> bool:
        return 2 * rows >= self.tracked.table.local_rows

    def has_wide_gradient(self) -> bool:
        table, rows = self.tracked.table, self.fetched[-1].rows
        is_replicated = not table.sharded and dist.is_available() and dist.is_initialized()
        ranks = dist.get_world_size() if is_replicated else 1  # all their lookups may count
        return self.is_most(rows) and rows > _MARGIN * ranks * self.recent_ids()

    def count_rewrites(self) -> None:
        """Count the drains in a row that found a rewrite. One that found no rows is ignored."""
        rewrites, deliveries = self.tracked.rewrites, self.tracked.deliveries
        if rewrites != self._rewrites:
            self.rewrites_in_a_row += 1
        elif deliveries != self._deliveries:
            self.rewrites_in_a_row = 0
        self._rewrites, self._deliveries = rewrites, deliveries


class LargeDeltaWarner:
    """Warns once of wide gradients, and once of whole-table writes that keep recurring.

    Steps call ``note_step`` without a lock. A race or an exception can only lose a probe.
    """

    def __init__(self, tables: Iterable[TrackedTable]) -> None:
        self._histories = {
            tracked: _TableHistory(tracked)
            for tracked in tables
            if tracked.table.local_rows >= _MIN_ROWS and tracked is tracked.tied[0]
        }
        self._has_paused = False
        self._warned_of_gradient = False
        self._warned_of_rewrites = False

    def note_pause(self) -> None:
        """Note that some lookups go uncounted from now on."""
        self._has_paused = True

    def note_step(self, gradient_rows: Mapping[TrackedTable, Tensor]) -> None:
        """Probe a step, given ``nonzero.rows`` of its dense gradients. It never syncs."""
        if self._warned_of_gradient:
            return
        due: dict[torch.device, dict[_TableHistory, Tensor]] = {}
        for tracked, ids in gradient_rows.items():
            history = self._histories.get(tracked)
            if history is None or ids.is_meta or not tracked.regions:
                continue
            may_be_wide = history.is_most(len(ids))  # on a CPU there is no padding, so mostly not
            if may_be_wide and len(history.probes) < _PROBES_PER_READ:
                due.setdefault(ids.device, {})[history] = ids
        for ids_by_table in due.values():
            _probe(ids_by_table)

    def fetch(self) -> Task[None]:
        """Bring the probes to the host. The caller holds the tracker's lock."""
        taken = []
        for history in self._histories.values():
            probes, history.probes = history.probes, []
            taken += [(history, probe) for probe in probes]
        if not taken:
            return
        on_host = yield [tensor for _, probe in taken for tensor in probe]
        for (history, _), rows, counts in zip(taken, on_host[::2], on_host[1::2], strict=True):
            seen = sum(seen for seen, _ in counts.tolist())
            history.fetched.append(_HostProbe(int(rows), seen))

    def warn(self) -> None:
        """Give any warning that is due. Call it after ``fetch`` and a drain, under the lock."""
        histories = self._histories.values()
        for history in histories:
            history.count_rewrites()
        if not self._warned_of_gradient and (found := list(filter(self._is_too_wide, histories))):
            self._warned_of_gradient = True
            _warn_of_gradient(found)
        found = [h for h in histories if h.rewrites_in_a_row >= _REWRITES_IN_A_ROW]
        if found and not self._warned_of_rewrites:
            self._warned_of_rewrites = True
            _warn_of_rewrites(found)

    def _is_too_wide(self, history: _TableHistory) -> bool:
        trains_while_paused = self._has_paused and not history.recent_ids()
        return history.has_wide_gradient() and not trains_while_paused


def _warn_of_gradient(found: Sequence[_TableHistory]) -> None:
    first = found[0]
    warnings.warn(
        f"{_name(found)} has a gradient in {first.fetched[-1].rows:,} of its "
        f"{first.tracked.table.local_rows:,} rows, although the latest steps looked up only "
        f"{first.recent_ids():,} ids, so each delta holds all those rows. Something in "
        "the loss reads the whole weight, as an L2 or L1 term, a tied output layer or a full "
        "softmax does; or gradients are never zeroed. For small deltas, regularize only the "
        "rows that were looked up, and use a sampled softmax that looks its rows up.",
        RowDeltaWarning,
        stacklevel=2,
    )


def _warn_of_rewrites(found: Sequence[_TableHistory]) -> None:
    warnings.warn(
        f"{_name(found)} is written outside any optimizer between one read and the next, as by "
        "a clamp_ or a hand-written update, so each delta holds the whole table. For small "
        "deltas, write only the rows that were looked up, through weight.data, and pass them "
        "to tracker.mark.",
        RowDeltaWarning,
        stacklevel=2,
    )


def _probe(ids_by_table: Mapping[_TableHistory, Tensor]) -> None:
    """Probe tables on one device, in a few launches however many they are."""
    all_rows = nonzero.count(list(ids_by_table.values()))
    sources = [history.counts() for history in ids_by_table]
    joined = torch.cat([part for parts in sources for part in parts])
    all_counts = joined.split([sum(len(part) for part in parts) for parts in sources])
    for history, rows, counts in zip(ids_by_table, all_rows, all_counts, strict=True):
        history.probes.append((rows, counts))


def _name(found: Sequence[_TableHistory]) -> str:
    name = f"table {found[0].tracked.table.fqn!r}"
    return name if len(found) == 1 else f"{name} (like {len(found) - 1:,} more)"
