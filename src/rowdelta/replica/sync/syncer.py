"""Brings a replica's target to the head of a log, to its channel, or to a given seq."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence

from rowdelta._utils.locks import Mutex
from rowdelta.delta.binding import SchemaBinding
from rowdelta.errors import ArgumentError, DeltaError, FormatError, RetryRequestError, RowDeltaError
from rowdelta.log.format.records import COMMITS, Commit, lineage_of, record_name
from rowdelta.log.read.downloads import Files
from rowdelta.log.read.fold import FoldedState
from rowdelta.log.read.plan import Plan, Planner
from rowdelta.log.read.poller import LogPoller, PollResult
from rowdelta.log.read.staging import StagedCommit
from rowdelta.replica.sync.commit_reader import CommitReader, UnusableCommitError
from rowdelta.replica.sync.events import log_applied
from rowdelta.replica.sync.notifier import CommitNotifier
from rowdelta.replica.sync.program_loader import ProgramLoader
from rowdelta.replica.sync.rollout import Rollout
from rowdelta.replica.sync.served_model import ServedModel
from rowdelta.types import Position

logger = logging.getLogger(__name__)

RunSync = Callable[[Callable[[], None]], object]  # calls a sync, and notes its outcome


class Syncer:
    """Finds the commits that a replica lacks, checks each in full, and only then writes it.

    Rank 0 polls and plans, so that all ranks take the same steps. One thread at a time may use it.

    Attributes:
        rollout: Builds new targets. Only a replica from ``Replica.open`` has one.
        empty_reason: Why the last sync found no commit: an empty log, or a missing channel.
        ranks_may_differ: The ranks of a sharded target may be at different positions.
    """

    def __init__(
        self,
        served: ServedModel,
        reader: CommitReader,
        notifier: CommitNotifier,
        channel: str | None,
        loader: ProgramLoader | None,
    ) -> None:
        self.rollout = None if loader is None else Rollout(loader, served, reader, notifier)
        self.empty_reason: str | None = None
        self.ranks_may_differ = False
        self._log = reader.log
        self._ranks = reader.ranks
        self._served = served
        self._reader = reader
        self._notifier = notifier
        self._channel = channel
        self._poller = LogPoller(reader.log, channel)
        self._must_list = False  # the last sync listed the log, and failed
        self._last_served: Position | None = None  # kept even if the target loses its position

    def sync(self, to: int | None, on_wait: Callable[[], None]) -> None:
        """Catch up as the only writer, then give ``on_commit`` what it has missed. Collective."""
        try:
            self._served.run_as_writer(lambda: self._catch_up_and_report(to), on_wait)
        except RowDeltaError:
            with contextlib.suppress(Exception):  # the sync's error outranks the callback's
                self._notifier.flush(self._served.target)
            raise
        self._notifier.flush(self._served.target)

    def catch_up_for(self, error: RetryRequestError, lock: Mutex, run: RunSync) -> bool:
        """Sync under ``lock`` for a request that lacked rows. Return whether to run it again."""
        return True  # the error is another replica's, which has caught up

    def _catch_up_and_report(self, to: int | None) -> None:
        """Run ``_catch_up`` on all ranks, and store its outcome where every process sees it."""
        try:
            self._ranks.call(lambda: self._catch_up(to))
        except Exception as error:
            self._served.sync_error = error
            raise
        self._served.sync_error = self._empty_log_error()

    def _catch_up(self, to: int | None) -> None:
        """Find the seq to go to, by a cheap poll if possible, and ``_go_to`` it."""
        try:
            self._note_served()
            self._served.begin_sync(to)
            self._check_target_intact()
            if to is not None or not self._catch_up_by_polling():
                self._catch_up_by_listing(to)
        finally:
            self._note_served()

    def _go_to(self, seq: int, found: PollResult) -> None:
        """Apply the commits up to ``seq``, verify the position, and repair what failed an audit."""
        planner = self._start_planning(found)
        try:
            if found.pointer is not None:
                self._ranks.on_rank0(lambda: self._check_channel(planner, found))
            _replan_until_usable(planner, lambda: self._apply_up_to(planner, seq, found))
            record = self._ranks.on_rank0(lambda: self._verify_position(planner, seq))
        except (FormatError, DeltaError):
            self._reader.quarantine.keep_records(planner.records)
            raise
        self._reader.quarantine.forget_records()
        if self._served.record_at(record.position)[0] is None:  # the target came with its position
            self._served.remember([record])
        if any(self._ranks.gather(bool(self._served.target.damaged))):
            _replan_until_usable(planner, lambda: self._repair(planner))

    # Finding the seq to go to

    def has_new_commit(self) -> bool:
        """Check, with one call of the store, whether a commit follows the latest known one."""
        try:
            return self._log.stamp(record_name(COMMITS, self._served.latest_seq + 1)) is not None
        except RowDeltaError:  # a sync will report it
            return True

    def _catch_up_by_polling(self) -> bool:
        """Try to catch up without listing the log, and return whether that worked."""
        with contextlib.suppress(FormatError, DeltaError):  # a full listing may show another way
            found = self._ranks.on_rank0(self._poll)
            if found is not None:
                self._go_to(found.goal, found)
                return True
        return False

    def _poll(self) -> PollResult | None:
        target = self._served.target
        if self._must_list or target.is_torn or target.damaged:
            return None
        return self._poller.poll(target.position)

    def _catch_up_by_listing(self, to: int | None) -> None:
        self._must_list = True
        found = self._ranks.on_rank0(self._poller.list_all)
        if to is not None:
            self._check_reachable(found, to)
        if found.goal:
            self._go_to(to or found.goal, found)
        else:
            self._note_empty_log(found)
        self._must_list = False

    def _start_planning(self, found: PollResult) -> Planner:
        self._served.latest_seq = found.goal
        self.empty_reason = None
        known = self._reader.quarantine.known_records(found.goal) | found.records
        return Planner(self._log, found.listing, known)

    def _note_empty_log(self, found: PollResult) -> None:
        """Record why there is no commit to go to. Raise if an earlier sync has seen one."""
        self.empty_reason = found.channel_error or f"{self._log.url!r} has no commit"
        if self._served.latest_seq and found.listing.head:
            raise FormatError(self.empty_reason)
        if self._served.latest_seq:
            raise FormatError(f"the log {self._log.url!r} has vanished: it holds no commit")

    def _empty_log_error(self) -> Exception | None:
        """Return the status's error for a missing channel, or an empty log behind a position."""
        reason = self.empty_reason
        if reason is not None and self._channel is not None:
            return FormatError(reason)
        if reason is not None and self._served.target.position is not None:
            return FormatError(f"{reason}, and cannot vouch for the target")
        return None

    # Checks

    def _check_target_intact(self) -> None:
        path = self._served.target.view.replaced()
        if path is not None:
            raise DeltaError(
                f"{path!r} was replaced or resized after the Replica was made; make a new one"
            )

    def _check_reachable(self, found: PollResult, to: int) -> None:
        if found.channel_error is not None:
            raise ArgumentError(found.channel_error)
        found.listing.check_holds(to)
        if to > found.goal:
            raise ArgumentError(
                f"seq {to} lies beyond channel {self._channel!r}, which is at seq {found.goal}"
            )

    def _check_channel(self, planner: Planner, found: PollResult) -> None:
        record = planner.record(found.goal)
        is_another_run = isinstance(record, Commit) and record.position != found.pointer
        if is_another_run or found.goal > found.listing.head:
            raise FormatError(
                f"channel {self._channel!r} points at {found.pointer}, which "
                f"{self._log.url!r} does not hold; promote another seq"
            )

    def _verify_position(self, planner: Planner, seq: int) -> Commit:
        """Return the record of the target's position. Raise if the log does not hold it.

        An empty plan is no proof: a target ahead of the log, or of another run, gets one too.
        """
        position = self._served.target.position
        assert position is not None
        if position.seq > seq:
            raise self._vanished_error(seq, position)
        record = planner.record(position.seq)
        if isinstance(record, FormatError):
            for snapshot in planner.snapshots(up_to=position.seq, above=position.seq - 1):
                if snapshot.position == position:
                    return snapshot
            raise record
        if record.position != position:
            raise FormatError(f"{self._log.url!r} has another run than {position} at its seq")
        return record

    def _vanished_error(self, last_seq: int, position: Position) -> FormatError:
        return FormatError(
            f"the log {self._log.url!r} ends at seq {last_seq}, but this replica has "
            f"reached seq {position.seq}: commits have vanished"
        )

    # Applying commits

    def _apply_up_to(self, planner: Planner, seq: int, found: PollResult) -> None:
        """Plan the way to ``seq``, and apply it. Raise the plan's obstacle if it ends early."""
        start = self._agree_on_start()
        served = self._newest_served() if start is None else start
        furthest = 0 if served is None else served.seq + int(self.ranks_may_differ and bool(start))
        is_head = self._channel is None and seq == found.goal
        if furthest > seq and not is_head:  # going back: no request may see the snapshot on the way
            self._apply_together(planner, self._reader.way_to(planner, seq))
            return
        projection = self._served.target.projection
        tables = None if projection is None else projection.table_subset
        plan = self._ranks.on_rank0(lambda: planner.plan(seq, start, tables))
        commits = plan.commits
        num_replayed = self._count_replayed(plan, served) if start is None else 0
        if self.rollout is not None:
            together = self.rollout.commits_for_new_target(commits, num_replayed)
        else:
            together = slice(0, num_replayed if num_replayed > 1 else 0)
        self._apply_each(commits[: together.start])
        self._apply_together(planner, commits[together])
        self._apply_each(commits[together.stop :])
        if plan.obstacle is not None:
            raise plan.obstacle

    def _agree_on_start(self) -> Position | None:
        """Return the position that all ranks can go on from, or None if they need a snapshot.

        An interrupt can leave ranks one commit apart. Applying that commit again does no harm.
        """
        target = self._served.target
        positions = set(self._ranks.gather(None if target.is_torn else target.position))
        self.ranks_may_differ = len(positions) > 1
        known = [position for position in positions if position is not None]
        if len(known) < len(positions):
            return None
        first = min(known)
        return first if positions <= {first, Position(first.run_id, first.seq + 1)} else None

    def _note_served(self) -> None:
        self._last_served = self._served.position or self._last_served

    def _newest_served(self) -> Position | None:
        """Return the newest position that any rank has served."""
        positions = filter(None, self._ranks.gather(self._last_served))
        return max(positions, key=lambda position: position.seq, default=None)

    def _count_replayed(self, plan: Plan, served: Position | None) -> int:
        """Count the commits of a plan from a snapshot that only lead back to ``served``.

        They must become visible together, so that no request sees an older state than before. A
        log that was started anew has no such commits. Raises if the plan stops short of ``served``.
        """
        commits = plan.commits
        if served is None or not commits:
            return 0
        if lineage_of(commits[0].run_id) != lineage_of(served.run_id):
            return 0
        if commits[-1].seq < served.seq:
            raise plan.obstacle or self._vanished_error(commits[-1].seq, served)
        return sum(commit.seq <= served.seq for commit in commits)

    def _apply_each(self, commits: Sequence[Commit]) -> None:
        """Write the commits into the target one by one. Requests may see each."""
        if not commits:
            return
        binding = self._reader.bind(commits[0], self._served.target)
        keeps_rows = self._notifier.has_callback  # on_commit may keep those of one table
        downloads = self._reader.download(commits, binding.projection, keeps_rows)
        for commit, files in zip(commits, downloads, strict=True):
            self._write([commit], binding, files)

    def _apply_together(self, planner: Planner, commits: Sequence[Commit]) -> None:
        """Make the commits visible at once: by swapping in a new target, or else in one write."""
        if not commits:
            return
        if self.rollout is None:
            self._write(commits, self._reader.bind(commits[0], self._served.target))
        else:
            self.rollout.replace(planner, commits)

    def _write(
        self, commits: Sequence[Commit], binding: SchemaBinding, files: Files | None = None
    ) -> None:
        """Read and check one commit, or a snapshot and its deltas, and apply it in one write."""
        served, projection = self._served, binding.projection
        first, last = commits[0], commits[-1]
        commit = dataclasses.replace(last, kind=first.kind, model=first.model, files=first.files)
        self._note_served()
        before = self._last_served
        self._reader.check_attributes(commits, served.target)
        source: StagedCommit | FoldedState
        if len(commits) == 1:
            source = self._reader.stage(commit, projection, files)
        else:
            source = self._reader.fold(commits, projection)
        with source:
            differed = self.ranks_may_differ
            self.ranks_may_differ = self._ranks.size > 1  # another may write, and this one not
            try:
                update = self._reader.prepare_update(last, source, binding)
            except (UnusableCommitError, RowDeltaError):
                self.ranks_may_differ = differed
                raise
            served.remember(commits)
            served.write(update, commit.position, projection)
            served.counters.note_commits(commits)
            if commit.kind == "snapshot":
                served.target.damaged = frozenset()
            self._agree_on_start()
            log_applied(self._log.url, commits, before)
            self._notifier.notify(commit, source, projection)

    def _repair(self, planner: Planner) -> None:
        """Restore what failed an audit. It takes one write, so no request sees an older state."""
        target = self._served.target
        position = target.position
        assert position is not None
        names = frozenset().union(*self._ranks.gather(target.damaged))
        commits = self._reader.way_to(planner, position.seq)
        view, projection = self._reader.bind(commits[0], target)
        damaged = projection.narrowed(names)
        with self._reader.fold(commits, damaged) as state:
            update = self._reader.prepare_update(commits[-1], state, SchemaBinding(view, damaged))
            self._served.write(update, position, projection)
        target.damaged = frozenset()
        logger.warning("%r: restored %s at seq %d", self._log.url, sorted(names), position.seq)


def _replan_until_usable(planner: Planner, attempt: Callable[[], None]) -> None:
    """Repeat ``attempt``, and keep each commit that it finds unusable out of the next plan."""
    while True:
        try:
            return attempt()
        except UnusableCommitError as unusable:
            planner.reject(unusable.commit, unusable.error)
