"""Brings a replica with a row store to the head of its log, as far as the store lets it."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rowdelta._utils.locks import Mutex
from rowdelta.delta.binding import SchemaBinding
from rowdelta.errors import ArgumentError, RetryRequestError, RowDeltaError, StreamError
from rowdelta.log.format.records import Commit, ProgramFile, lineage_of
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.poller import PollResult
from rowdelta.model.storage.remote import RemoteShard
from rowdelta.replica.remote.served_model import RemoteServedModel
from rowdelta.replica.sync.commit_reader import CommitReader
from rowdelta.replica.sync.notifier import CommitNotifier
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.syncer import RunSync, Syncer
from rowdelta.row_store import layout
from rowdelta.row_store.layout import StoreGeneration
from rowdelta.row_store.reader import most_pinned_bytes
from rowdelta.types import Position

_MAX_WAIT_SECONDS = 10.0  # for the store, by a replica that has a state to serve
_LONGEST_SLEEP = 1.0
_FUTILE_SECONDS = 0.2  # after a catch-up that got nowhere, failing requests start no other


class _StoreBehindError(StreamError):
    """The replica cannot go on until the store has."""


class _Way(NamedTuple):
    """The commits that fill a new target, and the generation that it reads, at ``position``."""

    commits: Sequence[Commit]
    generation: StoreGeneration
    position: Position


class RemoteSyncer(Syncer):
    """Applies deltas in place, and builds a new target whenever it changes to another generation.

    Args:
        timeout: How long the first state may take.
        on_wait: Is told what the first state is waiting for.
    """

    def __init__(
        self,
        served: RemoteServedModel,
        reader: CommitReader,
        notifier: CommitNotifier,
        channel: str | None,
        loader: ProgramLoader,
        timeout: float,
        on_wait: Callable[[str, bool], None],
    ) -> None:
        super().__init__(served, reader, notifier, channel, loader)
        self._remote = served
        self._loader = loader
        self._max_wait = min(timeout, _MAX_WAIT_SECONDS)
        self._first_deadline = time.monotonic() + timeout
        self._report_wait = on_wait
        self._futile_until = 0.0
        self._is_waiting = False  # a sync holds its lock, and waits for the store

    def sync(self, to: int | None, on_wait: Callable[[], None]) -> None:
        """Catch up, and wait a while for the store if that is what stands in the way."""
        if to is not None:
            raise ArgumentError(
                f"a replica with a row store cannot stay at seq {to}, since the store moves on; "
                "give both a channel"
            )
        try:
            self._sync_or_wait(on_wait)
            self._futile_until = 0.0
        finally:
            self._is_waiting = False

    def _sync_or_wait(self, on_wait: Callable[[], None]) -> None:
        started = time.monotonic()
        while True:
            try:
                return super().sync(None, on_wait)
            except _StoreBehindError as error:
                is_opening = self._last_served is None
                deadline = self._first_deadline if is_opening else started + self._max_wait
                if (now := time.monotonic()) >= deadline:
                    raise StreamError(str(error)) from None
                if is_opening:
                    self._report_wait(str(error), False)
            self._is_waiting = True
            on_wait()
            time.sleep(min(0.02 + (now - started) / 4, _LONGEST_SLEEP, deadline - now))

    def catch_up_for(self, error: RetryRequestError, lock: Mutex, run: RunSync) -> bool:
        def has_moved() -> bool:
            reader = self._remote.reader
            return reader is not None and reader.state != error.state

        def catch_up() -> None:
            if has_moved() or time.monotonic() < self._futile_until:
                return
            with contextlib.suppress(RowDeltaError):  # the status has it
                run(lambda: Syncer.sync(self, None, lambda: None))
            if not has_moved():
                self._futile_until = time.monotonic() + _FUTILE_SECONDS

        if not self._is_waiting:  # then the replica has gone as far as it can
            lock.run(catch_up)
        self._remote.fetch_counters.retries += has_moved()
        return has_moved()

    def _catch_up(self, to: int | None) -> None:
        """Follow the log even while the store fails, so that the cached rows stay fresh."""
        reader = self._remote.reader
        try:
            self._remote.look_at_store()  # before the log, so that it cannot seem to be ahead
        except StreamError as failure:
            with contextlib.suppress(_StoreBehindError):
                super()._catch_up(to)
            if self._remote.reader is reader:
                raise failure
        super()._catch_up(to)

    def _catch_up_by_polling(self) -> bool:
        with contextlib.suppress(_StoreBehindError):  # a new target takes a full listing
            return not self._is_superseded() and super()._catch_up_by_polling()
        return False

    def _apply_up_to(self, planner: Planner, seq: int, found: PollResult) -> None:
        self._apply_deltas(planner, seq)  # first, as the old generation may have them already
        target = self._served.target
        is_there = self._is_at(planner, seq) and not target.damaged
        if is_there and not self._is_superseded():
            return
        ways = filter(None, (self._way_with(planner, seq, *offer) for offer in self._remote.offers))
        if way := max(ways, key=self._preference, default=None):
            self._replace_target(way)
            self._apply_deltas(planner, seq)
        if not self._is_at(planner, seq):
            self._raise_obstacle(planner, seq)

    def _repair(self, planner: Planner) -> None:
        raise _StoreBehindError(
            f"waiting for {self._remote.client}, to restore what failed an audit"
        )

    def _is_at(self, planner: Planner, seq: int) -> bool:
        position = self._served.position
        return (
            position is not None and position.seq == seq and not planner.plan(seq, position).commits
        )

    def _is_superseded(self) -> bool:
        """Return whether a follower has filled a generation to replace the one that is served."""
        reader, offers = self._remote.reader, [each for each, _ in self._remote.offers]
        if reader is None or reader.generation in offers:
            return False
        lineage = lineage_of(reader.generation.start.run_id)
        return any(lineage_of(each.start.run_id) == lineage for each in offers)

    def _raise_obstacle(self, planner: Planner, seq: int) -> None:
        position = self._served.position
        plan = planner.plan(seq, position)
        if not plan.commits and plan.obstacle is not None:
            raise plan.obstacle
        if not plan.commits and self._channel is None:
            return  # the log has lost commits, which the caller reports
        raise _StoreBehindError(
            f"waiting for {self._remote.client} to get the rows of seq {seq} of "
            f"{self._log.url!r}. {self._remote.advice()}"
        )

    # Deltas

    def _apply_deltas(self, planner: Planner, seq: int) -> None:
        """Apply the deltas of the served program, for as long as their rows can be pinned."""
        position, reader = self._served.position, self._remote.reader
        if position is None or reader is None:
            return
        program = self._served.target.program
        while True:
            room = self._remote.max_pinned_bytes - reader.pinned.nbytes
            deltas = self._that_fit(
                planner.deltas(position, seq), program, reader.bytes_to_pin, room
            )
            if not deltas:
                return
            self._apply_each(deltas)
            position = deltas[-1].position

    def _that_fit(
        self,
        deltas: Iterable[Commit],
        program: ProgramFile | None,
        size_of: Callable[[Commit], int],
        room: int,
    ) -> list[Commit]:
        """Return the first deltas, up to one that has another program or is one too many to pin."""
        fitting = []
        for commit in deltas:
            room -= size_of(commit)
            if room < 0 or self._loader.named_by(commit) != program:
                break
            fitting.append(commit)
        return fitting

    # New targets

    def _way_with(
        self, planner: Planner, seq: int, generation: StoreGeneration, position: Position
    ) -> _Way | None:
        """Return the furthest way that a generation supports, unless that is of no use."""
        reader, served = self._remote.reader, self._served.position
        is_served = reader is not None and reader.generation == generation
        if is_served and served is not None and served.seq <= seq and not self._served.damaged:
            return None
        record = planner.record(position.seq) if position.seq <= seq else None
        if record is None or (isinstance(record, Commit) and record.position != position):
            return None
        commits = planner.plan(position.seq).commits
        if not commits or commits[-1].position != position:
            return None
        formats = [table.format for table in generation.tables.values()]
        deltas = self._that_fit(
            planner.deltas(position, seq),
            self._loader.named_by(commits[-1]),
            lambda commit: most_pinned_bytes(commit, formats),
            self._remote.max_pinned_bytes,
        )
        way = _Way((*commits, *deltas), generation, position)
        is_of_use = self._is_progress(way.commits[-1], seq) and self._remote.is_whole(generation)
        return way if is_of_use else None

    def _is_progress(self, commit: Commit, seq: int) -> bool:
        """Return whether a new target at this commit is due. Only a channel may lead back."""
        served = self._newest_served()
        if served is None or lineage_of(served.run_id) != lineage_of(commit.run_id):
            return True
        if served.seq > seq:
            return self._channel is not None and commit.seq == seq
        if commit.position != served:
            return commit.seq >= served.seq
        target = self._served.target
        return self._is_superseded() or self._served.position is None or bool(target.damaged)

    def _preference(self, way: _Way) -> tuple[int, int, bool, int]:
        source, own = way.generation.source, self._remote.source
        return (
            way.commits[-1].seq,
            way.position.seq,
            source == own,
            layout.number_in(way.generation.id),
        )

    def _replace_target(self, way: _Way) -> None:
        """Build a target without downloading its remote tables, except for their raw ids."""
        assert self.rollout is not None
        commits = way.commits
        with self.rollout.new_target(commits) as new:
            view, projection = binding = self._reader.bind(commits[0], new)
            builder = self._loader.last_loaded
            reader = self._remote.attach_reader(new, builder, binding, way.generation, way.position)
            self._served.remember(commits)
            local = {
                fqn
                for fqn, table in view.tables.items()
                if table.id_map is not None or not isinstance(table.shards[0], RemoteShard)
            }
            stored = [commit for commit in commits if commit.seq <= way.position.seq]
            narrowed = projection.narrowed(local | view.dense.keys())
            self.rollout.stream(stored, SchemaBinding(view, narrowed))
            for commit in commits[len(stored) :]:
                reader.advance(commit.position)
                self.rollout.stream([commit], binding)
                reader.unpin()
            self.rollout.swap(new, commits, binding)
