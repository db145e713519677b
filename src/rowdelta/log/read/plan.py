"""Plans which commits lead a reader to a given seq."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rowdelta._utils.worker import prefetched
from rowdelta.errors import FormatError, RowDeltaError, StreamError
from rowdelta.log.format.records import CHECKPOINTS, COMMITS, Commit, Listing, lineage_of
from rowdelta.log.format.table_subset import TableSubset, bytes_of
from rowdelta.log.storage.log import Log
from rowdelta.specs import Position, Schema

# By seq and folder: a record, or the error from reading it.
Records = dict[tuple[int, str], Commit | FormatError]

_RECORD_BYTES = 1024  # roughly; counted so that a long chain of tiny deltas is not free
_READ_AHEAD = 16  # records that are read at once
_MAX_BATCH = 256  # deltas that ``next_commits`` returns at once


@dataclass(frozen=True)
class Plan:
    """The commits to apply, in order, to get from a start towards a goal seq.

    1. At most the first commit is a snapshot, and without a start it is one.
    2. Each delta follows the commit before it, or the start. So every prefix of a plan
       ends at a state that was published, and it is safe to stop after any commit.
    3. No commit lies beyond the goal, has a damaged record, or has been rejected.
    4. If deltas alone lead from the start to the goal, the plan is those deltas, unless several of
       them have more bytes than the newest checkpoint that would replace them. Otherwise it begins
       at the newest snapshot that gets further than they do, if there is one.
    5. If the goal is of another lineage than the start, or the log has another run at the start's
       seq, then seqs say nothing about progress: the log may have been started anew. Any snapshot
       of the goal's lineage gets further then, and no other snapshot does.
    6. ``obstacle`` is None exactly if the plan reaches the goal, and otherwise says why it stops.
       A start that is past the goal, and not known to be off its lineage, has reached it.
    """

    commits: tuple[Commit, ...]
    obstacle: RowDeltaError | None = None


class Planner:
    """Makes plans for one listing of a log. It reads each record at most once, and no data file.

    So a plan may hold a commit whose data turns out to be unusable. ``reject`` it, and plan again.
    A store that is down raises StreamError. If it goes down while the deltas after the start are
    being read, those found so far are the plan, and the error is its obstacle.
    """

    def __init__(self, log: Log, listing: Listing, known: Records | None = None) -> None:
        self.log = log
        self.listing = listing
        self.records: Records = dict(known or {})  # all that have been read
        self._rejected: list[tuple[Commit, RowDeltaError]] = []

    def plan(
        self,
        goal: int,
        start: Position | None = None,
        only: TableSubset | None = None,
        takes_shortcuts: bool = True,
    ) -> Plan:
        """Plan the way to the seq ``goal``, for a reader at ``start`` or with no state yet.

        ``only`` is the part of each commit that the reader will fetch. Only its bytes are counted.
        Without ``takes_shortcuts``, no checkpoint replaces deltas that lead to the goal.
        """
        new_lineage = self._other_lineage(goal, start)
        deltas: list[Commit] = []
        reached = 0
        if start is not None and new_lineage is None:
            with contextlib.suppress(StreamError):
                if takes_shortcuts and (shortcut := self._from_checkpoint(goal, start, only)):
                    return shortcut
            try:
                for delta in self.deltas(start, goal):
                    deltas.append(delta)
            except StreamError as error:  # a long backlog must shrink even if the store is flaky
                return Plan(tuple(deltas), error)
            reached = start.seq + len(deltas)
            if reached >= goal:
                return Plan(tuple(deltas))

        for snapshot in self.snapshots(up_to=goal, above=reached):
            if new_lineage is None or lineage_of(snapshot.run_id) == new_lineage:
                return self._from_snapshot(snapshot, goal)

        if start is None:
            return Plan((), self._obstacle(None, goal))
        if new_lineage is not None:  # the old run can go on, but only a snapshot leads to the goal
            return Plan(tuple(self.deltas(start, goal)), self._obstacle(None, goal))
        return Plan(tuple(deltas), self._obstacle(deltas[-1].position if deltas else start, goal))

    def way_to(self, seq: int) -> tuple[Commit, ...]:
        """Return a snapshot and the deltas that lead from it to ``seq``, or raise the obstacle."""
        plan = self.plan(seq)
        if plan.obstacle is not None:
            raise plan.obstacle
        return plan.commits

    def next_commits(self, start: Position, goal: int) -> tuple[Commit, ...]:
        """Return some deltas that follow ``start``, or else the next snapshot, or raise.

        This is for a reader that wants every commit, and not the shortest way.
        """
        deltas = tuple(itertools.islice(self.deltas(start, goal), _MAX_BATCH))
        if deltas:
            return deltas
        first = bisect.bisect_right(self._listed, start.seq, key=lambda record: record[0])
        for seq, folder in self._listed[first:]:
            commit = self._usable(seq, folder)
            if commit is not None and commit.kind == "snapshot":
                return (commit,)
        raise self._obstacle(start if start.run_id else None, goal)

    def schema_for(self, commit: Commit) -> Schema:
        """Find the model that a commit was made for. A delta records only its fingerprint."""
        checkpoints = (self._usable(seq, CHECKPOINTS) for seq in self.listing.checkpoints[::-1])
        oldest = (self._usable(seq) for seq in self.listing.commits[:1])
        for other in itertools.chain([commit], checkpoints, oldest, self.snapshots(commit.seq)):
            if other is None or other.model is None:
                continue
            is_same_lineage = lineage_of(other.run_id) == lineage_of(commit.run_id)
            if is_same_lineage and other.fingerprint == commit.fingerprint:
                return other.model
        raise FormatError(f"no snapshot in {self.log.url!r} has the model of seq {commit.seq}")

    def reject(self, commit: Commit, error: RowDeltaError) -> None:
        """Keep a commit out of later plans. ``error`` is their obstacle if they find no way."""
        self._rejected.append((commit, error))

    def record(self, seq: int, folder: str = COMMITS) -> Commit | FormatError:
        """Return a record, or the error that says why it cannot be read."""
        if (seq, folder) not in self.records:
            self.records[seq, folder] = self._read(seq, folder)
        return self.records[seq, folder]

    def snapshots(self, up_to: int, above: int = 0) -> Iterator[Commit]:
        """Yield the usable snapshots and checkpoints in this range of seqs, newest first."""
        for seq, folder in self._newest_first(up_to):
            if seq <= above:
                return
            if folder == COMMITS and (seq, folder) not in self.records and seq < up_to:
                self._read_ahead(self._seqs_below(seq, above))
            commit = self._usable(seq, folder)
            if commit is not None and commit.kind == "snapshot":
                yield commit

    def newest_commit(self) -> Commit | None:
        """Return the newest readable record, if there is one."""
        for seq, folder in self._newest_first(self.listing.head):
            commit = self.record(seq, folder)
            if not isinstance(commit, FormatError):
                return commit
        return None

    def newest_run(self) -> str:
        """Return the run of the newest readable record, or "" if there is none."""
        commit = self.newest_commit()
        return "" if commit is None else commit.run_id

    @functools.cached_property
    def _listed(self) -> list[tuple[int, str]]:
        return self.listing.records()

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

    def _other_lineage(self, goal: int, start: Position | None) -> str | None:
        """Return the goal's lineage if the start is known not to be on it, and otherwise None."""
        if start is None:
            return None
        commit = self.record(goal)
        if isinstance(commit, FormatError):
            return None
        lineage = lineage_of(commit.run_id)
        if lineage != lineage_of(start.run_id):
            return lineage
        if commit.run_id == start.run_id:
            return None
        ours = self.record(start.seq)  # a run may have been resumed after its end was lost
        return lineage if isinstance(ours, Commit) and ours.position != start else None

    def _from_snapshot(self, snapshot: Commit, goal: int) -> Plan:
        commits = (snapshot, *self.deltas(snapshot.position, goal))
        if commits[-1].seq == goal:
            return Plan(commits)
        return Plan(commits, self._obstacle(commits[-1].position, goal))

    def _from_checkpoint(self, goal: int, start: Position, only: TableSubset | None) -> Plan | None:
        """Return a plan that begins with a checkpoint, if that saves bytes."""
        seqs = [seq for seq in self.listing.checkpoints if start.seq + 1 < seq <= goal]
        checkpoint = self._usable(seqs[-1], CHECKPOINTS) if seqs else None
        if checkpoint is None or checkpoint.kind != "snapshot":
            return None
        saved = -bytes_of(checkpoint, only) - _RECORD_BYTES
        for delta in self.deltas(start, checkpoint.seq):
            saved += bytes_of(delta, only) + _RECORD_BYTES
            if saved > 0:
                plan = self._from_snapshot(checkpoint, goal)
                return plan if plan.obstacle is None else None
        return None

    def deltas(self, position: Position, goal: int) -> Iterator[Commit]:
        """Yield the unbroken chain of deltas from ``position``, as far as the goal at most."""
        while position.seq < goal:
            if (position.seq + 1, COMMITS) not in self.records:
                self._read_ahead(range(position.seq + 1, min(goal, position.seq + _READ_AHEAD) + 1))
            commit = self._usable(position.seq + 1)
            if commit is None or not commit.follows(position):
                return
            yield commit
            position = commit.position

    def _seqs_below(self, seq: int, above: int) -> range:
        """Return the seqs that a search for a snapshot reads next, down to any checkpoint."""
        checkpoints = [other for other in self.listing.checkpoints if other < seq]
        lowest = max(seq - _READ_AHEAD, above, self.listing.commits[0] - 1, *checkpoints[-1:])
        return range(seq, lowest, -1)

    def _read_ahead(self, seqs: range) -> None:
        """Read records in parallel. One that the store fails to give is read again when needed."""
        unread = [seq for seq in seqs if (seq, COMMITS) not in self.records]
        if len(unread) < 2:
            return
        reads = [(functools.partial(self._read, seq, COMMITS), 0) for seq in unread]
        with contextlib.suppress(StreamError):
            for seq, record in zip(unread, prefetched(reads, _READ_AHEAD), strict=True):
                self.records[seq, COMMITS] = record

    def _read(self, seq: int, folder: str) -> Commit | FormatError:
        try:
            return self.log.record(seq, folder)
        except FormatError as error:
            return error

    def _obstacle(self, end: Position | None, goal: int) -> RowDeltaError:
        """Explain why no commit follows ``end``, or, if that is None, why no snapshot serves."""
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
        return FormatError(f"{self.log.url!r} has {lacks}: a commit is missing")
