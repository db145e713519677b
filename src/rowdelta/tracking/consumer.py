"""One reader of a tracker: what it has yet to read, and reads that can be undone."""

import uuid
from collections.abc import Container, Mapping
from dataclasses import replace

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
from rowdelta.tracking.draining import Drainer
from rowdelta.tracking.pending.modes import Mode
from rowdelta.tracking.pending.pair_runs import PairRuns
from rowdelta.tracking.pending.raw_history import NO_RUNS, PendingRawIds, RawIdEvents, RawIdHistory
from rowdelta.tracking.pending.rows import PendingRows, PendingSet, PendingState
from rowdelta.tracking.pending.tracked_table import TrackedTable
from rowdelta.tracking.pending.unread import UnreadWarner
from rowdelta.tracking.spot_check import SpotCheck
from rowdelta.tracking.top_k import Selection
from rowdelta.types import Evictions, Position, RawIds


class Consumer:
    """The pending rows of one reader, in all tracked tables. A ``ReadTransaction`` takes them.

    Making one changes nothing. It gets the rows that are marked between ``open`` and ``close``.

    Args:
        view: The model, for readers that go on to read its rows.
        lock: The tracker's. It guards ``pending``, ``pending_raw_ids`` and ``position``.
        name: None for a Publisher's consumer, which keeps no raw ids, evictions or spot check.
    """

    def __init__(
        self,
        view: ModelView,
        tables: Mapping[str, TrackedTable],
        lock: Mutex,
        drainer: Drainer,
        name: str | None,
    ) -> None:
        self.view = view
        self.tables = tables
        self.lock = lock
        self.drainer = drainer
        self.position = Position(uuid.uuid4().hex, 0)  # of its last Delta
        self.warner = UnreadWarner(name, (tracked.table for tracked in tables.values()))
        self.pending: dict[str, PendingSet] = {}
        self.pending_raw_ids: dict[str, PendingRawIds] = {}
        self.is_closed = False
        self.spot_check = SpotCheck({} if name is None else {f: t.table for f, t in tables.items()})
        for fqn, tracked in tables.items():
            read = tracked.state_reader.read if tracked.mode.needs_earlier else None
            rows, history = tracked.table.local_rows, tracked.raw_ids
            self.pending[fqn] = PendingSet(rows, read, self.warner, has_id_map=history is not None)
            if name is not None and history is not None:
                self.pending_raw_ids[fqn] = PendingRawIds(RawIdEvents(history.capacity))

    @property
    def fqns(self) -> list[str]:
        """The tracked tables. ``view`` has the skipped ones too."""
        return list(self.tables)

    def history(self, fqn: str) -> RawIdHistory:
        """Return the raw-id history of a table, which must have managed collision."""
        history = self.tables[fqn].raw_ids
        assert history is not None
        return history

    def open(self) -> None:
        """Start with nothing pending. The caller holds the lock, and closes it if this raises."""
        if all(collection.description is None for collection in self.view.collections.values()):
            self.spot_check.reset()  # a program may have no weights yet, and starts at a delta
        self.drainer.run()
        for fqn, tracked in self.tables.items():
            tracked.pending.append(self.pending[fqn])
            if tracked.raw_ids is not None and fqn in self.pending_raw_ids:
                tracked.raw_ids.pending.append(self.pending_raw_ids[fqn])

    def close(self) -> None:
        """Stop keeping rows, and free those that are pending. It is safe to repeat."""
        self.lock.run(self._close)

    def pending_ids(self) -> dict[str, np.ndarray]:
        """List the local ids that are pending in each tracked table, without consuming them."""
        transaction = ReadTransaction(self, peek=True)
        self.lock.run(transaction.take_ids)
        return transaction.ids

    def check(self, selection: Selection) -> None:
        """Raise ``ArgumentError`` unless the tracked tables and the mode allow ``selection``."""
        unknown = [fqn for fqn in selection.per_table_percentage if fqn not in self.tables]
        if unknown:
            raise ArgumentError(
                f"per_table_percentage names {unknown}; the tracked tables are {self.fqns}"
            )
        if not selection.is_limited:
            return
        if any(tracked.mode is Mode.ID_ONLY for tracked in self.tables.values()):
            raise ArgumentError(
                "mode 'id_only' cannot rank rows, as a top_percentage below 1 or a byte budget "
                "needs; track with mode 'embedding'"
            )

    def _close(self) -> None:
        for fqn, tracked in self.tables.items():
            pending, raw = self.pending.get(fqn), self.pending_raw_ids.get(fqn)
            if pending in tracked.pending:
                tracked.pending.remove(pending)
            if tracked.raw_ids is not None and raw in tracked.raw_ids.pending:
                tracked.raw_ids.pending.remove(raw)
        self.pending, self.pending_raw_ids, self.spot_check = {}, {}, SpotCheck({})
        self.is_closed = True


class ReadTransaction:
    """One read of a consumer's pending rows, which ``give_back`` undoes if they never arrive.

    It starts empty, and notes each thing before it removes it from the consumer. So whoever made it
    can undo a read that was cut short at any point, and no method here cleans up after itself.

    Args:
        peek: Consume nothing, and only fill in the attributes.
        wants_rows: If False, ``rows`` stays empty unless a selection needs it. That saves sorting
            the earlier values.
        for_delta: Whether the rows are shipped. If not, the consumer's next delta still has them.

    Attributes:
        rows: By fqn, the rows that ``take`` selected of those pending on this rank.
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
        # What ``give_back`` has to put back.
        self._owed_rows: dict[str, PendingState | list[PendingRows]] = {}
        self._owed_events: dict[str, RawIdEvents] = {}
        self._owed_owners: dict[str, PairRuns] = {}
        self._owed_position: tuple[Position, Position] | None = None  # before, and after

    def take(self, selection: Selection, ranks: Ranks) -> None:
        """Consume the rows that ``ranks`` select together. The rest grow older by one read."""
        self.take_rows(selection)
        transfer.run(self.narrow(selection, ranks))

    def take_rows(self, selection: Selection) -> None:
        """Consume all pending rows. This is the first half of ``take``."""
        consumer = self.consumer
        consumer.check(selection)
        is_split = any(tracked.table.split_columns for tracked in consumer.tables.values())
        needs_rows = self._wants_rows or selection.is_limited or is_split
        consumer.lock.run(self._take_rows, needs_rows)

    def narrow(self, selection: Selection, ranks: Ranks) -> Task[None]:
        """Put back the rows that are not selected, in one sync. This is the second half."""
        chosen = yield from top_k.choose(self.consumer.tables, self.rows, selection, ranks)
        if chosen:
            self.consumer.lock.run(self._keep_only, chosen)

    def give_back(self) -> None:
        """Make everything pending again. Give several transactions back newest first.

        It is safe to repeat, also after it was cut short itself.
        """
        if self._owed_rows or self._owed_events or self._owed_owners or self._owed_position:
            self.consumer.lock.run(self._give_back)

    # The caller of each method below holds the lock.

    def take_ids(self) -> None:
        """Consume all rows, without working out their earlier values. It leaves ``rows`` empty."""
        self._drain()
        for fqn, pending in self.consumer.pending.items():
            state = pending.state()
            self.ids[fqn], self.id_tensors[fqn] = state.ids, pending.as_tensor(state.ids)
            if not self._peek:
                self._owed_rows[fqn] = state
                self._clear(pending, state.ids, state.reassigned)

    def take_raw_ids(self) -> dict[str, RawIds]:
        """Consume the raw ids and evictions, and return them."""
        self.consumer.drainer.run()
        result = {}
        for fqn, raw in self.consumer.pending_raw_ids.items():
            events = raw.events
            result[fqn] = events.raw_ids()
            if not self._peek:
                empty = RawIdEvents(events.capacity)
                self._owed_events[fqn], raw.events = events, empty  # both or neither
        return result

    def evictions(self) -> dict[str, Evictions]:
        """Return the evictions of the consumed rows. A selection never leaves such rows out."""
        history = self.consumer.history
        return {fqn: history(fqn).evictions(former) for fqn, former in self._owed_owners.items()}

    def take_all(self) -> None:
        """Consume the rows and the raw ids, and restart the spot check."""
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
                pending.add_unshipped()
        if self._peek:
            consumer.drainer.run()
            for pending in ours:  # the caller must not get an array that an interrupted read left
                pending.rows.settle()
            return
        consumer.warner.is_read = True
        if not self._for_delta:
            consumer.drainer.run(about_to_clear=ours)
            return
        self._drain_and_spot_check(ours)
        for fqn, raw in consumer.pending_raw_ids.items():
            self._owed_owners[fqn] = raw.former_owners
            raw.former_owners = NO_RUNS

    def _drain_and_spot_check(self, ours: Container[PendingSet]) -> None:
        """Make a whole table pending if a sampled row of it has changed and is not pending."""
        consumer, check = self.consumer, self.consumer.spot_check
        consumer.drainer.run(about_to_clear=ours, beside=[check.compare()])
        if written := check.unexplained(consumer.pending):
            for fqn in written:
                consumer.tables[fqn].mark_rewritten()
            consumer.drainer.run(about_to_clear=ours)
        check.accept()

    def _clear(self, pending: PendingSet, ids: np.ndarray, reassigned: np.ndarray) -> None:
        if not self._for_delta:
            pending.unshipped.add(ids, reassigned)
        pending.clear()

    def _take_rows(self, needs_rows: bool) -> None:
        if not needs_rows:
            self.take_ids()
            self.consumer.view.flush_caches()
            return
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
            kept, rest = self.rows[fqn].split(ids)
            self.rows[fqn], self.ids[fqn] = kept, ids
            self.id_tensors[fqn] = torch.from_numpy(ids)
            if not self._peek and fqn in self.consumer.pending:  # it is not, once closed
                self.consumer.pending[fqn].put_back(replace(rest, ages=rest.ages + 1))
                # The consumer has the earlier values of the rest again, but not their old ages.
                self._owed_rows[fqn] = [kept, replace(rest, earlier=None)]

    def _give_back(self) -> None:
        consumer = self.consumer
        for fqn, owed in list(self._owed_rows.items()):
            if fqn in consumer.pending:
                consumer.pending[fqn].restore(owed)
            del self._owed_rows[fqn]
        for fqn, raw in consumer.pending_raw_ids.items():
            if fqn in self._owed_owners:
                consumer.history(fqn).put_back(raw, self._owed_owners[fqn])
                del self._owed_owners[fqn]
            if fqn in self._owed_events:
                merged = self._owed_events[fqn].followed_by(raw.events)
                empty = RawIdEvents(merged.capacity)
                raw.events, self._owed_events[fqn] = merged, empty  # both or neither
        if self._owed_position is not None:
            before, after = self._owed_position
            if consumer.position is after:
                consumer.position = before
            self._owed_position = None
