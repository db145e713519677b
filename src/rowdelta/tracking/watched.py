"""One tracked table: the marks that feed it, and what each consumer has yet to read."""

import functools
import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rowdelta.ops import rowset
from rowdelta.tracking.marks import Marks
from rowdelta.tracking.modes import Mode
from rowdelta.tracking.pending import Pending
from rowdelta.tracking.raw_store import RawIdStore
from rowdelta.tracking.tables import Table


class Watched:
    """Ids are local to this process's part of the table, and None stands for all its rows."""

    def __init__(
        self, table: Table, mode: Mode, lock: threading.RLock, flush: Callable[[], None]
    ) -> None:
        self.table = table
        self.mode = mode
        self.slots: list[tuple[Marks, int]] = []  # marks, and the table's index in them
        self.tied: list[Watched] = [self]  # the tables that share its weights
        self.pending: dict[str, Pending] = {}
        self.raw_store: RawIdStore | None = None
        self._lock = lock
        self._flush = flush

    def add_consumer(self, name: str) -> None:
        sample = (
            functools.partial(self.mode.sample, self.table) if self.mode.needs_earlier else None
        )
        self.pending[name] = Pending(self.table.local_rows, sample, self.raw_store is not None)

    def will_change(self, ids: Tensor | None) -> None:
        """Call just before rows are written. Ids that are out of range are ignored."""
        if not self.mode.needs_earlier or self.table.device.type == "meta":
            return
        rows = self.table.local_rows
        local = np.arange(rows) if ids is None else ids.long().cpu().numpy()
        with self._lock:
            self._flush()
            self.save_earlier(local[(local >= 0) & (local < rows)])

    def save_earlier(self, ids: np.ndarray) -> None:
        """The caller holds the lock, has flushed any cache, and has checked the ids."""
        for watched in self.tied:
            for pending in watched.pending.values():
                pending.save_earlier(ids)

    def changed(self, ids: Tensor | None) -> None:
        """Call after rows were written."""
        if self.slots and (device := self.table.device).type != "meta":
            marks, index = self.slots[0]
            marks.follow(device)
            marks.mark_rows(index, ids)

    def evicted(self, rows: Tensor) -> None:
        """A collision map has handed over these global rows; a sharded table resets them next."""
        ids = rows - self.table.row_offset
        self.will_change(ids)
        self.changed(ids)
        with self._lock:
            self._note_reassigned(ids)

    def drain(self) -> None:
        """Move the marks into every consumer's pending set. The caller holds the lock."""
        sets = [pending.rows for watched in self.tied for pending in watched.pending.values()]
        for marks, index in self.slots:
            buffer = marks.marks
            if not buffer.is_meta:
                rowset.drain(buffer, marks.bases[index], self.table.local_rows, sets)
        if self.raw_store is not None:
            self.raw_store.drain()
            self._note_reassigned(None)

    def _note_reassigned(self, among: Tensor | None) -> None:
        assert self.raw_store is not None
        rows = self.raw_store.reassigned_rows(among)
        for pending in self.pending.values():
            pending.rows.add(rows)
            pending.reassigned.add(rows)

    def global_ids(self, ids: np.ndarray) -> Tensor:
        offset = self.table.row_offset
        result, device = torch.from_numpy(ids + offset if offset else ids), self.table.device
        return result if device.type in ("cpu", "meta") else result.to(device)
