"""One tracked table: the marks that feed it, and the consumers that it feeds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta.locks import Mutex
from rowdelta.model.tables import Table
from rowdelta.ops import rowset
from rowdelta.tracking.marks import Marks
from rowdelta.tracking.modes import Meter, Mode
from rowdelta.tracking.pending import Pending
from rowdelta.tracking.raw_history import RawIdHistory


class Region(NamedTuple):
    """The part of a Marks that belongs to one table."""

    marks: Marks
    table: int  # its index in the marks' spec


class TrackedTable:
    """Turns what happens to a table into pending rows, for each of its consumers.

    Ids are local to this process's part of the table, and None stands for all its rows. ``Hooks``
    fills in ``regions``, ``tied`` and ``raw_ids``.
    """

    def __init__(
        self, table: Table, mode: Mode, lock: Mutex, flush_caches: Callable[[], None]
    ) -> None:
        self.table = table
        self.meter = Meter(mode, table)
        self.regions: list[Region] = []
        self.tied: list[TrackedTable] = [self]  # the tables that share its weights
        self.raw_ids: RawIdHistory | None = None
        self.pending: list[Pending] = []  # one for each consumer
        self._rewrites = 0  # counted, since a flag could be set just as a drain resets it
        self._drained_rewrites = 0
        self._lock = lock
        self._flush_caches = flush_caches

    @property
    def nbytes(self) -> int:
        """The memory of its consumers and its raw ids. The marks belong to the collection."""
        raw_ids = 0 if self.raw_ids is None else self.raw_ids.nbytes
        return raw_ids + sum(pending.nbytes for pending in self.pending)

    def new_pending(self) -> Pending:
        """For one more consumer, which adds it to ``pending``."""
        sample = self.meter.sample if self.meter.mode.needs_earlier else None
        return Pending(self.table.local_rows, sample, has_id_map=self.raw_ids is not None)

    def will_change(self, ids: Tensor | None) -> None:
        """Call just before rows are written. Ids that are out of range are ignored."""
        if not self.meter.mode.needs_earlier or self.table.device.type == "meta":
            return
        rows = self.table.local_rows
        local = np.arange(rows) if ids is None else ids.long().cpu().numpy()
        self._lock.run(self._flush_and_save, local[(local >= 0) & (local < rows)])

    def _flush_and_save(self, ids: np.ndarray) -> None:
        self._flush_caches()
        self.save_earlier(ids)

    def save_earlier(self, ids: np.ndarray) -> None:
        """The caller holds the lock, has flushed any cache, and has checked the ids."""
        for tracked in self.tied:
            for pending in tracked.pending:
                pending.save_earlier(ids)

    def changed(self, ids: Tensor | None) -> None:
        """Call after rows were written."""
        device = self.table.device
        if self.regions and device.type != "meta":
            marks, index = self.regions[0]
            marks.follow(device)
            marks.mark_rows(index, ids)

    def rewritten(self) -> None:
        """Call after a write that may have changed any row, by an unknown amount."""
        self.changed(None)
        self._rewrites += 1

    def evicted(self, rows: Tensor) -> None:
        """A collision map has handed over these global rows; a sharded table resets them next."""
        ids = rows - self.table.row_offset
        self.will_change(ids)
        self.changed(ids)
        self._lock.run(self._note_reassigned, ids)

    def drain(self) -> None:
        """Move the marks into every consumer's pending rows. The caller holds the lock."""
        rewrites = self._rewrites  # before the marks, which then hold the rows of all these
        readers = [pending for tracked in self.tied for pending in tracked.pending]
        sets = [pending.rows for pending in readers]
        for marks, index in self.regions:
            buffer = marks.marks
            if not buffer.is_meta:
                rowset.drain(buffer, marks.bases[index], self.table.local_rows, sets)
        if rewrites != self._drained_rewrites:
            for pending in readers:
                pending.all_rewritten = True
            self._drained_rewrites = rewrites
        if self.raw_ids is not None:
            self.raw_ids.drain()
            self._note_reassigned(None)

    def global_ids(self, ids: np.ndarray) -> Tensor:
        """Local ``ids`` as a read returns them: global, and on the table's device."""
        if self.table.row_offset:
            ids = ids + self.table.row_offset
        device = self.table.device
        if device.type in ("cpu", "meta"):
            return torch.from_numpy(ids)
        return torch.from_numpy(ids).to(device)

    def _note_reassigned(self, among: Tensor | None) -> None:
        assert self.raw_ids is not None
        change = self.raw_ids.change_of_owners(among)
        if change is None:
            return
        rows = change.rows.cpu().numpy()
        for pending in self.pending:
            pending.rows.add(rows)
            pending.reassigned.add(rows)
        self.raw_ids.accept(change)  # last, so that after an exception it is found again
