"""Turns marks into ids and delivers them to every consumer, in two syncs for all tables."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rowdelta.kernels import geometry, host_memory, transfer
from rowdelta.kernels.rowset import RowSet
from rowdelta.kernels.transfer import Task
from rowdelta.ops import drain
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.pending.rows import PendingSet
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.writes.detector import WriteDetector
from rowdelta.tracking.writes.large_deltas import LargeDeltaWarner

_SPARE_IDS = 256  # room for the rows that are marked between counting and draining
_IDS_PER_BLOCK = 8  # a guess at the marked rows in a block that has any
_MAX_IDS = 1 << 24  # for one call of the op, which on a GPU needs some 40 bytes for each


class Drainer:
    """Drains the marks and raw ids of a tracker's tables, unless ``check_readable`` raises."""

    def __init__(
        self,
        tables: Iterable[TrackedTable],
        detector: WriteDetector,
        warner: LargeDeltaWarner,
        check_readable: Callable[[], None],
    ) -> None:
        self._tables = list(tables)
        self._detector = detector
        self._warner = warner
        self._check_readable = check_readable
        # The rows of each group of tied tables gather under the first, and then go to them all.
        self._tied_rows = {
            tracked: RowSet(tracked.table.local_rows)
            for tracked in self._tables
            if len(tracked.tied) > 1 and tracked is tracked.tied[0]
        }
        by_marks: dict[Marks, dict[int, TrackedTable]] = {}
        for tracked in self._tables:
            for marks, index in tracked.regions:
                by_marks.setdefault(marks, {}).setdefault(index, tracked)  # others are tied to it
        self._drainers = [
            _MarksDrainer(marks, by_index, self._tied_rows) for marks, by_index in by_marks.items()
        ]

    def run(
        self, about_to_clear: Container[PendingSet] = (), beside: Iterable[Task[None]] = ()
    ) -> None:
        """Bring every consumer up to date. Call it under the lock, before reading any weight.

        A mark is moved or kept, and never lost: not if it is set meanwhile, nor if this raises.

        Args:
            about_to_clear: Sets that the caller lists and clears next, which can skip setting bits.
            beside: Other tasks, which start before the marks are read and share the syncs.
        """
        self._check_readable()
        self._detector.check()
        # Counted before the marks are read, so that those hold the rows of all these rewrites.
        rewrites = [tracked.rewrites for tracked in self._tables]
        tasks = [marks.drain(about_to_clear) for marks in self._drainers]
        for tracked in self._tables:
            if tracked.raw_ids is not None:
                tasks += [tracked.raw_ids.drain(), tracked.deliver_reassigned()]
        transfer.run(transfer.together([*beside, *tasks, self._warner.fetch()]))
        self._spread_tied_rows()
        for tracked, count in zip(self._tables, rewrites, strict=True):
            tracked.deliver_rewrites(count)
        self._warner.warn()

    def _spread_tied_rows(self) -> None:
        for first, rows in self._tied_rows.items():
            ids = rows.ids()
            for tracked in first.tied:
                for pending in tracked.pending:
                    pending.rows.add(ids)
            rows.clear()  # last, so that after an exception the next drain spreads them


@dataclass(eq=False)
class _MarksDrainer:
    """Drains one Marks into ``tables``. The rows of a tied table go to ``tied_rows`` instead."""

    marks: Marks
    tables: dict[int, TrackedTable]  # by their index in the marks
    tied_rows: Mapping[TrackedTable, RowSet]
    _last_total: int = 0
    _undelivered: tuple[Tensor, Tensor] | None = None  # ids and counts, noted before the op runs

    def drain(self, about_to_clear: Container[PendingSet]) -> Task[None]:
        marks = self.marks.marks
        if marks.is_meta:
            return
        if self._undelivered is not None:  # an exception has left them behind
            yield from self._deliver(*self._undelivered, about_to_clear=())

        # A GPU counts first, which takes it no time. A CPU would read the marks twice for that.
        room = self._likely_room(marks) if marks.is_cpu else 0
        total = 0
        for attempt in itertools.count():
            ids = _new_ids(min(room, _MAX_IDS), marks.device)
            counts = marks.new_zeros(len(self.marks.table_rows) + 1, dtype=torch.int64)
            self._undelivered = ids, counts
            drain.op(marks, self.marks.table_rows, ids, counts)
            moved, left = yield from self._deliver(ids, counts, about_to_clear)
            total += moved
            if not left:
                break
            # The margin soon outgrows what other threads are marking meanwhile.
            room = left + left // 16 + _SPARE_IDS * 16**attempt
        self._last_total = total

    def _likely_room(self, marks: Tensor) -> int:
        """Guess the number of marked rows: from the last drain, or else from the marked blocks."""
        if self._last_total > _SPARE_IDS:
            return 2 * self._last_total + _SPARE_IDS
        blocks = marks.numpy()[geometry.summary_start(len(marks)) : -1]
        return _IDS_PER_BLOCK * int(np.count_nonzero(blocks)) + _SPARE_IDS

    def _deliver(
        self, ids: Tensor, counts: Tensor, about_to_clear: Container[PendingSet]
    ) -> Task[tuple[int, int]]:
        """Hand the op's ids to the consumers. Return how many rows it moved, and how many left."""
        ids_on_host, counts = yield [ids, counts]
        *moved, left = counts.tolist()
        all_ids, end = ids_on_host.numpy(), 0
        for index, count in enumerate(moved):
            start, end = end, end + count
            tracked = self.tables.get(index)
            if not count or tracked is None:
                continue
            its_ids, first = all_ids[start:end], tracked.tied[0]
            first.deliveries += 1
            if first in self.tied_rows:
                self.tied_rows[first].add(its_ids)
                continue
            for pending in tracked.pending:
                if pending in about_to_clear:
                    pending.adopt(its_ids, None if ids.is_cpu else ids[start:end])
                else:
                    pending.rows.add(its_ids)
        self._undelivered = None
        return end, left


def _new_ids(count: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return host_memory.empty([count], torch.int64)
    return torch.empty(count, dtype=torch.int64, device=device)
