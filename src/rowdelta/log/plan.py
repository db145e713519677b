"""Which records lead to a seq. Replicas, ``verify``, ``compact`` and ``rollback`` all ask here."""

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from rowdelta.errors import FormatError, RowDeltaError, StreamError
from rowdelta.log.log import Log
from rowdelta.log.records import COMMITS, Commit, Listing
from rowdelta.types import Position

# By seq and folder: a record, or what is wrong with it.
Records = dict[tuple[int, str], Commit | FormatError]


@dataclass(frozen=True)
class Plan:
    """The commits to apply, in order, to get from a start towards a goal seq.

    1. At most the first commit is a snapshot, and without a start it is one.
    2. Each delta follows the commit before it, or the start: same run, next seq. So every prefix
       of a plan ends at a state that was published, and it is safe to stop after any commit.
    3. No commit lies beyond the goal, has a damaged record, or has been rejected.
    4. If deltas alone lead from the start to the goal, the plan is those deltas. Otherwise it
       begins at the newest snapshot that gets further than they do, if there is one.
    5. If the goal belongs to another run than the start, seqs say nothing about progress, since
       the log may have been started anew. Then any snapshot of the goal's run gets further, and no
       other snapshot does.
    6. ``obstacle`` is None exactly if the plan reaches the goal, and otherwise says why it stops.
       A start that is past the goal, and not known to be of another run, has reached it.
    """

    commits: tuple[Commit, ...]
    obstacle: RowDeltaError | None = None


class Planner:
    """Makes plans for one listing of a log. It reads each record at most once, and no data file.

    So a plan may hold a commit whose data turns out to be unusable. ``reject`` it, and plan again.
    A store that is down raises StreamError. If it goes down among the deltas from the start, those
    found so far are the plan, and the error is its obstacle.
    """

    def __init__(self, log: Log, listing: Listing, known: Records | None = None) -> None:
        self._log = log
        self._listing = listing
        self.records: Records = dict(known or {})  # all that have been read
        self._rejected: list[tuple[Commit, RowDeltaError]] = []

    def plan(self, goal: int, start: Position | None = None) -> Plan:
        """The way to the seq ``goal``, for a reader at ``start`` or with no state yet."""
        new_run = self._other_run(goal, start)
        deltas: list[Commit] = []
        reached = 0
        if start is not None and new_run is None:
            try:
                for delta in self._deltas(start, goal):
                    deltas.append(delta)
            except StreamError as error:  # a long backlog must shrink even if the store is flaky
                return Plan(tuple(deltas), error)
            reached = start.seq + len(deltas)
            if reached >= goal:
                return Plan(tuple(deltas))

        for snapshot in self.snapshots(up_to=goal, above=reached):
            if new_run is None or snapshot.run_id == new_run:
                commits = (snapshot, *self._deltas(snapshot.position, goal))
                if commits[-1].seq == goal:
                    return Plan(commits)
                return Plan(commits, self._obstacle(commits[-1].position, goal))

        if start is None:
            return Plan((), self._obstacle(None, goal))
        if new_run is not None:  # the old run can go on, but only a snapshot leads to the goal
            return Plan(tuple(self._deltas(start, goal)), self._obstacle(None, goal))
        return Plan(tuple(deltas), self._obstacle(Position(start.run_id, reached), goal))

    def reject(self, commit: Commit, error: RowDeltaError) -> None:
        """Keep a commit out of later plans. ``error`` is their obstacle if they find no way."""
        self._rejected.append((commit, error))

    def record(self, seq: int, folder: str = COMMITS) -> Commit | FormatError:
        """The record, or what is wrong with it."""
        if (seq, folder) not in self.records:
            try:
                self.records[seq, folder] = self._log.record(seq, folder)
            except FormatError as error:
                self.records[seq, folder] = error
        return self.records[seq, folder]

    def snapshots(self, up_to: int, above: int = 0) -> Iterator[Commit]:
        """The usable snapshots and checkpoints in this range of seqs, newest first."""
        for seq, folder in self._newest_first(up_to):
            if seq <= above:
                return
            commit = self._usable(seq, folder)
            if commit is not None and commit.kind == "snapshot":
                yield commit

    def newest_run(self) -> str:
        """The run of the newest record that can be read, or "" if there is none."""
        for seq, folder in self._newest_first(self._listing.head):
            commit = self.record(seq, folder)
            if not isinstance(commit, FormatError):
                return commit.run_id
        return ""

    @functools.cached_property
    def _listed(self) -> list[tuple[int, str]]:
        return self._listing.records()

    def _newest_first(self, up_to: int) -> Iterator[tuple[int, str]]:
        count = bisect.bisect_right(self._listed, up_to, key=lambda record: record[0])
        for index in reversed(range(count)):
            yield self._listed[index]

    def _usable(self, seq: int, folder: str = COMMITS) -> Commit | None:
        commit = self.record(seq, folder)
        if isinstance(commit, FormatError):
            return None
        if any(commit == rejected for rejected, _ in self._rejected):
            return None
        return commit

    def _other_run(self, goal: int, start: Position | None) -> str | None:
        """The goal's run, if it is known and is not the start's."""
        if start is None:
            return None
        commit = self.record(goal)
        if isinstance(commit, FormatError) or commit.run_id == start.run_id:
            return None
        return commit.run_id

    def _deltas(self, position: Position, goal: int) -> Iterator[Commit]:
        """The unbroken chain of deltas from ``position``, as far as the goal at most."""
        while position.seq < goal:
            commit = self._usable(position.seq + 1)
            if commit is None or not commit.follows(position):
                return
            yield commit
            position = commit.position

    def _obstacle(self, end: Position | None, goal: int) -> RowDeltaError:
        """The most telling reason why nothing leads on from ``end``, or no snapshot is there."""
        if self._rejected:
            _, error = self._rejected[0]
            return error
        if end is not None:
            following = self.record(end.seq + 1)
            if isinstance(following, FormatError):
                return following
        for listed in self._newest_first(goal):
            record = self.records.get(listed)
            if isinstance(record, FormatError):
                return record  # it may have been the snapshot that is needed
        if end is None:
            lacks = f"no snapshot that leads up to seq {goal}"
        else:
            lacks = f"neither a delta that follows {end} nor a later snapshot"
        return FormatError(f"{self._log.url!r} has {lacks}: a commit is missing")
