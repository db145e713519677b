"""One reader of a tracker: what it has yet to read, and reads that can be undone."""

import uuid
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rowdelta._utils.locks import Mutex
from rowdelta._utils.ranks import Ranks
from rowdelta.errors import ArgumentError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.model.view import ModelView
from rowdelta.tracking import top_k
from rowdelta.tracking.pending.modes import Mode
from rowdelta.tracking.pending.raw_history import (
    NO_FORMER_OWNERS,
    FormerOwners,
    Inbox,
    RawIdHistory,
    Traffic,
)
from rowdelta.tracking.pending.rows import Backup, Pending, PendingRows
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.pending.unread import UnreadWatch
from rowdelta.tracking.spot_check import SpotCheck
from rowdelta.tracking.top_k import Selection
from rowdelta.types import Evictions, Position, RawIds


class Drain(Protocol):
    """Brings all consumers up to date, under the lock. It raises if tracking has ended."""

    def __call__(
        self, about_to_clear: Container[Pending] = (), beside: Iterable[Task[None]] = ()
    ) -> None: ...


class Consumer:
    """The pending rows of one reader, over all tracked tables. A ``Claim`` takes them.

    Making one changes nothing. It gets the rows that are marked between ``open`` and ``close``.

    Args:
        view: The model, for readers that go on to read its rows.
        tables: The tracked tables, by fqn.
        lock: The tracker's. It guards ``pending``, ``inboxes`` and ``position``.
        name: The user's name for it. Only one with a name keeps raw ids and evictions too, and a
            spot check.
    """

    def __init__(
        self,
        view: ModelView,
        tables: Mapping[str, TrackedTable],
        lock: Mutex,
        drain: Drain,
        name: str | None,
    ) -> None:
        self.view = view
        self.tables = tables
        self.lock = lock
        self.drain = drain
        self.position = Position(uuid.uuid4().hex, 0)  # of its last Delta
        self.unread = UnreadWatch(name, (tracked.table for tracked in tables.values()))
        self.pending: dict[str, Pending] = {}
        self.inboxes: dict[str, Inbox] = {}
        self.is_closed = False
        self.spot_check = SpotCheck({} if name is None else {f: t.table for f, t in tables.items()})
        for fqn, tracked in tables.items():
            self.pending[fqn] = tracked.new_pending(self.unread)
            if name is not None and tracked.raw_ids is not None:
                self.inboxes[fqn] = tracked.raw_ids.new_inbox()

    @property
    def fqns(self) -> list[str]:
        """The tracked tables. ``view`` has the skipped ones too."""
        return list(self.tables)

    def history(self, fqn: str) -> RawIdHistory:
        """That of a table with managed collision."""
        history = self.tables[fqn].raw_ids
        assert history is not None
        return history

    def open(self) -> None:
        """Start with nothing pending. The caller holds the lock, and closes it if this raises."""
        if all(collection.description is None for collection in self.view.collections.values()):
            self.spot_check.reset()  # a program may have no weights yet, and starts at a delta
        self.drain()
        for fqn, tracked in self.tables.items():
            tracked.pending.append(self.pending[fqn])
            if tracked.raw_ids is not None and fqn in self.inboxes:
                tracked.raw_ids.inboxes.append(self.inboxes[fqn])

    def close(self) -> None:
        """Stop keeping rows, and free those that are pending. It is safe to repeat."""
        self.lock.run(self._close)

    def pending_ids(self) -> dict[str, np.ndarray]:
        """The local ids that are pending in each tracked table. They stay so."""
        transaction = ReadTransaction(self, peek=True)
        self.lock.run(transaction.take_ids)
        return transaction.ids

    def check(self, selection: Selection) -> None:
        """Raise unless a claim can select like this."""
        unknown = [fqn for fqn in selection.per_table_percentage if fqn not in self.tables]
        if unknown:
            raise ArgumentError(
                f"per_table_percentage names {unknown}; the tracked tables are {self.fqns}"
            )
        if not selection.is_limited:
            return
        if any(tracked.meter.mode is Mode.ID_ONLY for tracked in self.tables.values()):
            raise ArgumentError(
                "mode 'id_only' cannot rank rows, as a top_percentage below 1 or a byte budget "
                "needs; track with mode 'embedding'"
            )

    def put_back(self, fqn: str, parts: Iterable[PendingRows]) -> None:
        """Make rows pending, unless the consumer has been closed. The caller holds the lock."""
        if fqn in self.pending:
            for rows in parts:
                self.pending[fqn].put_back(rows)

    def _close(self) -> None:
        for fqn, tracked in self.tables.items():
            pending, inbox = self.pending.get(fqn), self.inboxes.get(fqn)
            if pending in tracked.pending:
                tracked.pending.remove(pending)
            if tracked.raw_ids is not None and inbox in tracked.raw_ids.inboxes:
                tracked.raw_ids.inboxes.remove(inbox)
        self.pending, self.inboxes, self.spot_check = {}, {}, SpotCheck({})
        self.is_closed = True


class ReadTransaction:
    """What one read has consumed. ``give_back`` undoes it if that never arrives.

    It starts empty, and notes each thing before it removes it from the consumer. So whoever made it
    can undo a read that was cut short at any point, and no method here cleans up after itself.

    Args:
        peek: Consume nothing, and only fill in the attributes.
        wants_rows: If False, ``rows`` stays empty unless a selection needs it. That saves sorting
            the earlier values.
        for_delta: Whether the rows are shipped. If not, the consumer's next delta still has them.

    Attributes:
        rows: By fqn, the rows that ``take`` selected of those pending here.
        ids: By fqn, the local rows to read. They include those of ``rows``, and those that are
            pending only on a rank that holds other columns of the table.
        id_tensors: The same as tensors, each on the host or on its table's device.
    """

    def __init__(
        self,
        consumer: Consumer,
        peek: bool = False,
        wants_rows: bool = True,
        for_delta: bool = True,
    ) -> None:
        self.consumer = consumer
        self._for_delta = for_delta
        self._wants_rows = wants_rows
        self.rows: dict[str, PendingRows] = {}
        self.ids: dict[str, np.ndarray] = {}
        self.id_tensors: dict[str, Tensor] = {}
        self._peek = peek
        self._owed_rows: dict[str, Backup | list[PendingRows]] = {}
        self._owed_traffic: dict[str, Traffic] = {}
        self._owed_owners: dict[str, FormerOwners] = {}
        self._owed_position: tuple[Position, Position] | None = None  # before, and after

    def take(self, selection: Selection, ranks: Ranks) -> None:
        """Consume the selected rows, which ``ranks`` select together.

        The rows left out stay pending, and grow older by one read.
        """
        self.take_rows(selection)
        transfer.run(self.narrow(selection, ranks))

    def take_rows(self, selection: Selection) -> None:
        """The first half of ``take``, which consumes all rows."""
        consumer = self.consumer
        consumer.check(selection)
        is_split = any(tracked.table.split_columns for tracked in consumer.tables.values())
        needs_rows = self._wants_rows or selection.is_limited or is_split
        consumer.lock.run(self._take_rows if needs_rows else self._take_ids_to_read)

    def narrow(self, selection: Selection, ranks: Ranks) -> Task[None]:
        """The second half, which returns the rows that are not selected. It takes one sync."""
        chosen = yield from top_k.choose(self.consumer.tables, self.rows, selection, ranks)
        if chosen:
            self.consumer.lock.run(self._keep_only, chosen)

    def give_back(self) -> None:
        """Make everything pending again. Give several claims back newest first.

        It is safe to repeat, also after it was cut short itself.
        """
        if self._owed_rows or self._owed_traffic or self._owed_owners or self._owed_position:
            self.consumer.lock.run(self._give_back)

    # The other ways to take are for a caller that holds the lock.

    def take_ids(self) -> None:
        """Consume all rows, without working out their earlier values. It leaves ``rows`` empty."""
        self._drain()
        for fqn, pending in self.consumer.pending.items():
            backup = pending.backup()
            self.ids[fqn], self.id_tensors[fqn] = backup.ids, pending.as_tensor(backup.ids)
            if not self._peek:
                self._owed_rows[fqn] = backup
                self._clear(pending, backup.ids, backup.reassigned)

    def take_raw_ids(self) -> dict[str, RawIds]:
        """Consume the raw ids and evictions, and return them."""
        self.consumer.drain()
        result = {}
        for fqn, inbox in self.consumer.inboxes.items():
            traffic = inbox.traffic
            result[fqn] = traffic.raw_ids()
            if not self._peek:
                empty = Traffic(traffic.capacity)
                self._owed_traffic[fqn], inbox.traffic = traffic, empty  # both or neither
        return result

    def evictions(self) -> dict[str, Evictions]:
        """What goes with the rows that were consumed. No selection leaves those rows out."""
        history = self.consumer.history
        return {fqn: history(fqn).evictions(former) for fqn, former in self._owed_owners.items()}

    def take_all(self) -> None:
        self.consumer.spot_check.reset()
        self.take_ids()
        self.take_raw_ids()

    def take_position(self) -> tuple[Position, Position]:
        """Move the consumer on by one delta. Returns the positions before and after."""
        before = self.consumer.position
        after = Position(before.run_id, before.seq + 1)
        self._owed_position = before, after
        self.consumer.position = after
        return before, after

    def _drain(self) -> None:
        consumer = self.consumer
        ours = set(consumer.pending.values())
        if self._for_delta:
            for pending in ours:
                pending.take_in_unshipped()
        if self._peek:
            consumer.drain()
            for pending in ours:  # an interrupted read may have left an array, which must stay ours
                pending.rows.settle()
            return
        consumer.unread.is_read = True
        if not self._for_delta:
            consumer.drain(about_to_clear=ours)
            return
        self._drain_and_spot_check(ours)
        for fqn, inbox in consumer.inboxes.items():
            self._owed_owners[fqn] = inbox.former_owners
            inbox.former_owners = NO_FORMER_OWNERS

    def _drain_and_spot_check(self, ours: Container[Pending]) -> None:
        """Make a whole table pending if a sampled row of it has changed and is not pending."""
        consumer, check = self.consumer, self.consumer.spot_check
        consumer.drain(about_to_clear=ours, beside=[check.compare()])
        if written := check.unexplained(consumer.pending):
            for fqn in written:
                consumer.tables[fqn].rewritten()
            consumer.drain(about_to_clear=ours)
        check.accept()

    def _clear(self, pending: Pending, ids: np.ndarray, reassigned: np.ndarray) -> None:
        if not self._for_delta:
            pending.unshipped.add(ids, reassigned)
        pending.clear()

    def _take_ids_to_read(self) -> None:
        self.take_ids()
        self.consumer.view.flush_caches()

    def _take_rows(self) -> None:
        self._drain()
        self.consumer.view.flush_caches()
        for fqn, pending in self.consumer.pending.items():
            rows = pending.peek()
            self.rows[fqn], self.ids[fqn] = rows, rows.ids
            self.id_tensors[fqn] = pending.as_tensor(rows.ids)
            if not self._peek:
                self._owed_rows[fqn] = [rows]
                self._clear(pending, rows.ids, rows.reassigned)

    def _keep_only(self, chosen: Mapping[str, np.ndarray]) -> None:
        for fqn, ids in chosen.items():
            claimed, rest = self.rows[fqn].split(ids)
            self.rows[fqn], self.ids[fqn] = claimed, ids
            self.id_tensors[fqn] = torch.from_numpy(ids)
            if not self._peek:
                self.consumer.put_back(fqn, [replace(rest, ages=rest.ages + 1)])
                # The consumer has the earlier values of the rest again, but not their old ages.
                self._owed_rows[fqn] = [claimed, replace(rest, earlier=None)]

    def _give_back(self) -> None:
        consumer = self.consumer
        for fqn, owed in list(self._owed_rows.items()):
            consumer.put_back(fqn, owed.parts() if isinstance(owed, Backup) else owed)
            del self._owed_rows[fqn]
        for fqn, inbox in consumer.inboxes.items():
            if fqn in self._owed_owners:
                consumer.history(fqn).put_back(inbox, self._owed_owners[fqn])
                del self._owed_owners[fqn]
            if fqn in self._owed_traffic:
                merged = self._owed_traffic[fqn].followed_by(inbox.traffic)
                empty = Traffic(merged.capacity)
                inbox.traffic, self._owed_traffic[fqn] = merged, empty  # both or neither
        if self._owed_position is not None:
            before, after = self._owed_position
            if consumer.position is after:
                consumer.position = before
            self._owed_position = None
