"""One tracked table: the marks that feed it, and the consumers that it feeds."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from rowdelta._utils.locks import Mutex
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.model.storage.tables import Table
from rowdelta.tracking.pending.marks import Marks
from rowdelta.tracking.pending.modes import Meter, Mode
from rowdelta.tracking.pending.raw_history import RawIdHistory
from rowdelta.tracking.pending.rows import Pending
from rowdelta.tracking.pending.unread import UnreadWatch


class Region(NamedTuple):
    """The part of a Marks that belongs to one table."""

    marks: Marks
    table: int  # its index in the marks' spec


class TrackedTable:
    """Turns what happens to a table into pending rows, for each of its consumers.

    Ids are local to this process's part of the table, and None stands for all its rows. ``Hooks``
    fills in ``regions``, ``tied`` and ``raw_ids``. ``lock`` is the tracker's.
    """

    def __init__(self, table: Table, mode: Mode, lock: Mutex) -> None:
        self.lock = lock
        self.table = table
        self.meter = Meter(mode, table)
        self.regions: list[Region] = []
        self.tied: list[TrackedTable] = [self]  # the tables that share its weights
        self.raw_ids: RawIdHistory | None = None
        self.pending: list[Pending] = []  # one for each consumer
        self.rewrites = 0  # counted, since a flag could be set just as a drain resets it
        self._drained_rewrites = 0
        self.loads = 0  # the calls of load_state_dict that have reached it
        self.deliveries = 0  # goes up whenever a drain finds rows of it

    @property
    def nbytes(self) -> int:
        """The memory of its consumers and its raw ids. The marks belong to the collection."""
        raw_ids = 0 if self.raw_ids is None else self.raw_ids.nbytes
        return raw_ids + sum(pending.nbytes for pending in self.pending)

    def new_pending(self, unread: UnreadWatch) -> Pending:
        """For one more consumer, which adds it to ``pending``."""
        sample = self.meter.sample if self.meter.mode.needs_earlier else None
        return Pending(self.table.local_rows, sample, unread, has_id_map=self.raw_ids is not None)

    def region_to_mark(self) -> Region | None:
        """Where to mark rows that were written, on the table's device. None if it has no rows."""
        device = self.table.device
        if not self.regions or device.type == "meta":
            return None
        self.regions[0].marks.follow(device)
        return self.regions[0]

    def changed(self, ids: Tensor | None) -> None:
        """Call after rows were written. Ids that are out of range are ignored."""
        region = self.region_to_mark()
        if region is not None:
            region.marks.mark_rows(region.table, ids)

    def rewritten(self) -> None:
        """Call after a write that may have changed any row, by an unknown amount."""
        self.changed(None)
        self.rewrites += 1

    # The rest is for a caller that holds the lock.

    def note_rewrites(self, count: int) -> None:
        """The marks of the first ``count`` rewrites have reached the consumers."""
        if count != self._drained_rewrites:
            for tracked in self.tied:
                for pending in tracked.pending:
                    pending.all_rewritten = True
            self._drained_rewrites = count

    def note_applied(self, ids: np.ndarray) -> None:
        """A replica has written these rows. Deltas must hold them, though none was looked up."""
        for tracked in self.tied:
            for pending in tracked.pending:
                pending.unshipped.add(ids)

    def note_saved(self) -> None:
        """A write has saved its earlier values. It may warn."""
        any_is_read = any(pending.unread.is_read for pending in self.pending)
        for pending in self.pending:
            pending.writes += 1
            pending.unread.check(self.table, pending.saved_rows, pending.writes, any_is_read)

    def note_evicted(self, ids: Tensor) -> None:
        assert self.raw_ids is not None
        self.raw_ids.queue_eviction(ids)
        if self.raw_ids.is_queue_full:
            transfer.run(self.note_reassigned())

    def note_reassigned(self) -> Task[None]:
        """Make the rows pending that have passed to another raw id."""
        assert self.raw_ids is not None
        change = yield from self.raw_ids.change_of_owners()
        if change is None:
            return
        for pending in self.pending:
            pending.rows.add(change.rows)
            pending.reassigned.add(change.rows)
        self.raw_ids.accept(change)  # last, so that after an exception it is found again
