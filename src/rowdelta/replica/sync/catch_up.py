"""Brings a replica's target to the head of a log, to its channel, or to a given seq."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from rowdelta._utils.ranks import Ranks
from rowdelta.delta.binding import Binding
from rowdelta.errors import ArgumentError, DeltaError, FormatError, RowDeltaError
from rowdelta.log.format.records import COMMITS, Commit, line_of, record_name
from rowdelta.log.read.downloads import Files
from rowdelta.log.read.fold import Folded
from rowdelta.log.read.plan import Plan, Planner
from rowdelta.log.read.poller import LogPoller, Sighting
from rowdelta.log.read.staging import StagedCommit
from rowdelta.log.storage.log import Log
from rowdelta.replica.sync.commit_reader import CommitReader, UnusableCommitError
from rowdelta.replica.sync.listener import Listener
from rowdelta.replica.sync.rollout import Rollout
from rowdelta.replica.sync.served_model import ServedModel
from rowdelta.types import Position

logger = logging.getLogger(__name__)


class CatchUp:
    """Reads and checks each commit in full, and only then writes it, under the seat's lock.

    Rank 0 looks and plans, so that all ranks take the same steps. One thread at a time may use it.

    Attributes:
        absence: Words for a log without a commit, or for a channel that does not exist.
        rollout: Set for a replica that makes its own targets.
    """

    def __init__(
        self,
        log: Log,
        channel: str | None,
        ranks: Ranks,
        served_model: ServedModel,
        commit_reader: CommitReader,
        listener: Listener,
    ) -> None:
        self.absence: str | None = None
        self.rollout: Rollout | None = None
        self._log = log
        self._channel = channel
        self._ranks = ranks
        self._served_model = served_model
        self._commit_reader = commit_reader
        self._listener = listener
        self._poller = LogPoller(log, channel)
        self._is_stuck = False
        self._served: Position | None = None  # the last, even if the target has lost it since

    def run(self, to: int | None = None) -> None:
        """Apply what is new, and then restore what an audit has found to differ. Collective."""
        try:
            self._note_served()
            self._run(to)
        finally:
            self._note_served()

    def _run(self, to: int | None) -> None:
        self._served_model.begin_sync(to)
        path = self._served_model.target.view.replaced()
        if path is not None:
            raise DeltaError(
                f"{path!r} was replaced or resized after the Replica was made; make a new one"
            )
        if to is None:
            with contextlib.suppress(FormatError, DeltaError):  # a survey may find a way
                sighting = self._ranks.from_first(self._glance)
                if sighting is not None:
                    self._pursue(sighting, sighting.goal)
                    return
        self._is_stuck = True
        sighting = self._ranks.from_first(self._poller.survey)
        if to is not None:
            self._check_reachable(sighting, to)
        if sighting.goal:
            self._pursue(sighting, to or sighting.goal)
        else:
            self._note_absence(sighting)
        self._is_stuck = False

    def has_news(self) -> bool:
        """Whether the commit after the head has landed. It takes one call of the store."""
        try:
            return self._log.stamp(record_name(COMMITS, self._served_model.goal + 1)) is not None
        except RowDeltaError:  # a sync will report it
            return True

    def _note_served(self) -> None:
        self._served = self._served_model.position or self._served

    def _glance(self) -> Sighting | None:
        target = self._served_model.target
        if self._is_stuck or target.is_torn or target.damaged:
            return None
        return self._poller.poll(target.position)

    def _check_reachable(self, sighting: Sighting, to: int) -> None:
        if sighting.complaint is not None:
            raise ArgumentError(sighting.complaint)
        sighting.listing.check_holds(to)
        if to > sighting.goal:
            raise ArgumentError(
                f"seq {to} lies beyond channel {self._channel!r}, which is at seq {sighting.goal}"
            )

    def _note_absence(self, sighting: Sighting) -> None:
        self.absence = sighting.complaint or f"{self._log.url!r} has no commit"
        if self._served_model.goal and sighting.listing.head:
            raise FormatError(self.absence)
        if self._served_model.goal:
            raise FormatError(f"the log {self._log.url!r} has vanished: it holds no commit")

    def _pursue(self, sighting: Sighting, goal: int) -> None:
        self._served_model.aim_at(sighting.goal)
        self.absence = None
        quarantine = self._commit_reader.quarantine
        known = quarantine.known_records(sighting.goal) | sighting.records
        planner = Planner(self._log, sighting.listing, known)
        is_the_head = self._channel is None and goal == sighting.goal
        try:
            if sighting.pointer is not None:
                self._ranks.from_first(functools.partial(self._check_pointer, planner, sighting))
            self._until_usable(planner, lambda: self._advance(planner, goal, is_the_head))
            record = self._ranks.from_first(lambda: self._record_of_arrival(planner, goal))
        except (FormatError, DeltaError):
            quarantine.keep_records(planner.records)
            raise
        quarantine.forget_records()
        if (
            self._served_model.commit_at(record.position) is None
        ):  # the target came with this position
            self._served_model.expect([record])
        if any(self._ranks.gather(bool(self._served_model.target.damaged))):
            self._until_usable(planner, functools.partial(self._repair, planner))

    def _check_pointer(self, planner: Planner, sighting: Sighting) -> None:
        record = planner.record(sighting.goal)
        is_elsewhere = isinstance(record, Commit) and record.position != sighting.pointer
        if is_elsewhere or sighting.goal > sighting.listing.head:
            raise FormatError(
                f"channel {self._channel!r} points at {sighting.pointer}, which "
                f"{self._log.url!r} does not hold; promote another seq"
            )

    def _record_of_arrival(self, planner: Planner, goal: int) -> Commit:
        """A plan can be empty for a target that is ahead of the log, or of another run."""
        position = self._served_model.target.position
        assert position is not None
        if position.seq > goal:
            raise self._vanished(goal, position)
        record = planner.record(position.seq)
        if isinstance(record, FormatError):
            for snapshot in planner.snapshots(up_to=position.seq, above=position.seq - 1):
                if snapshot.position == position:
                    return snapshot
            raise record
        if record.position != position:
            raise FormatError(f"{self._log.url!r} has another run than {position} at its seq")
        return record

    def _until_usable(self, planner: Planner, attempt: Callable[[], None]) -> None:
        while True:  # each round ends the work, or rejects one more commit
            try:
                return attempt()
            except UnusableCommitError as unusable:
                planner.reject(unusable.commit, unusable.error)

    def _agree_on_start(self) -> Position | None:
        """An interrupt can leave ranks one commit apart. Applying that one again does no harm."""
        target = self._served_model.target
        positions = set(self._ranks.gather(None if target.is_torn else target.position))
        self._served_model.is_split = len(positions) > 1
        known = [position for position in positions if position is not None]
        if len(known) < len(positions):
            return None
        first = min(known)
        return first if positions <= {first, Position(first.run_id, first.seq + 1)} else None

    def _advance(self, planner: Planner, goal: int, is_the_head: bool) -> None:
        start = self._agree_on_start()
        served = self._last_served() if start is None else start
        furthest = (
            0 if served is None else served.seq + int(self._served_model.is_split and bool(start))
        )
        if furthest > goal and not is_the_head:
            self._go_back(planner, goal)
            return
        plan = self._commit_reader.plan(planner, goal, start, self._served_model.target)
        commits, num_hidden = plan.commits, self._num_up_to(served, plan) if start is None else 0
        if self.rollout is not None:
            span = self.rollout.span(commits, num_hidden)
            self._apply_all(commits[: span.start])
            if commits[span]:
                self.rollout.replace(planner, commits[span])
            self._apply_all(commits[span.stop :])
        elif num_hidden > 1:
            self._apply(
                commits[:num_hidden],
                self._commit_reader.bind(commits[0], self._served_model.target),
            )
            self._apply_all(commits[num_hidden:])
        else:
            self._apply_all(commits)
        if plan.obstacle is not None:
            raise plan.obstacle

    def _last_served(self) -> Position | None:
        """The newest position that any rank has served."""
        positions = filter(None, self._ranks.gather(self._served))
        return max(positions, key=lambda position: position.seq, default=None)

    def _num_up_to(self, served: Position | None, plan: Plan) -> int:
        """How many commits of a plan that starts over only lead back to what was served already.

        They become visible together, so that no request sees an older state. Raises if the plan
        stops short of that. A log that was started anew has nothing older.
        """
        commits = plan.commits
        if served is None or not commits or line_of(commits[0].run_id) != line_of(served.run_id):
            return 0
        if commits[-1].seq < served.seq:
            raise plan.obstacle or self._vanished(commits[-1].seq, served)
        return sum(commit.seq <= served.seq for commit in commits)

    def _vanished(self, goal: int, position: Position) -> FormatError:
        return FormatError(
            f"the log {self._log.url!r} ends at seq {goal}, but this replica has "
            f"reached seq {position.seq}: commits have vanished"
        )

    def _apply_all(self, commits: Sequence[Commit]) -> None:
        if not commits:
            return
        binding = self._commit_reader.bind(commits[0], self._served_model.target)
        downloads = self._commit_reader.download(commits, binding.projection)
        for commit, files in zip(commits, downloads, strict=True):
            self._apply([commit], binding, files)

    def _go_back(self, planner: Planner, goal: int) -> None:
        """It goes there in one step, so that no request sees the snapshot on the way."""
        commits = self._commit_reader.way_to(planner, goal)
        if self.rollout is None:
            self._apply(commits, self._commit_reader.bind(commits[0], self._served_model.target))
        else:
            self.rollout.replace(planner, commits)

    def _apply(
        self, commits: Sequence[Commit], binding: Binding, files: Files | None = None
    ) -> None:
        """In one write: a single commit, or a snapshot and its deltas."""
        served_model, projection = self._served_model, binding.projection
        first, last = commits[0], commits[-1]
        commit = dataclasses.replace(last, kind=first.kind, model=first.model, files=first.files)
        self._note_served()
        self._commit_reader.check_attributes(commits, served_model.target)
        source: StagedCommit | Folded
        if len(commits) == 1:
            source = self._commit_reader.stage(commit, projection, files)
        else:
            source = self._commit_reader.fold(commits, projection)
        with source:
            was_split = served_model.is_split
            served_model.is_split = (
                self._ranks.size > 1
            )  # now another rank may write, and this one not
            try:
                update = self._commit_reader.update(last, source, binding)
            except (UnusableCommitError, RowDeltaError):
                served_model.is_split = was_split
                raise
            served_model.expect(commits)
            served_model.write(update, commit.position, projection)
            served_model.counters.note_commits(commits)
            if commit.kind == "snapshot":
                served_model.target.damaged = frozenset()
            self._agree_on_start()
            logger.info("%r: applied seq %d, a %s", self._log.url, commit.seq, commit.kind)
            self._listener.tell(commit, source, projection)

    def _repair(self, planner: Planner) -> None:
        """It writes the target's state in one go, so that no request sees an older one."""
        target = self._served_model.target
        position = target.position
        assert position is not None
        names = frozenset().union(*self._ranks.gather(target.damaged))
        commits = self._commit_reader.way_to(planner, position.seq)
        view, projection = self._commit_reader.bind(commits[0], target)
        damaged = projection.narrowed(names)
        with self._commit_reader.fold(commits, damaged) as state:
            update = self._commit_reader.update(commits[-1], state, Binding(view, damaged))
            self._served_model.write(update, position, projection)
        target.damaged = frozenset()
        logger.warning("%r: restored %s at seq %d", self._log.url, sorted(names), position.seq)
