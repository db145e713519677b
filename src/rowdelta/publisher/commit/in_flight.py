"""The publishes whose outcome a Publisher has yet to take in."""

import collections
import contextlib
import time
import warnings

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import FencedError, RowDeltaWarning, StreamError
from rowdelta.publisher.commit.checkpointer import Checkpointer, Result
from rowdelta.publisher.commit.committer import Committer
from rowdelta.publisher.commit.pending import PendingCommit
from rowdelta.publisher.commit.schedule import Due, Schedule
from rowdelta.publisher.commit.sink import CommitSink
from rowdelta.publisher.diff.untracked_writes import Ids, union
from rowdelta.types import Position

_MAX_IN_FLIGHT = 16


class InFlightCommits:
    """The drafts that have been begun, and neither retired nor undone, oldest first.

    Nothing is undone at the moment of a failure or an interrupt. The drafts stay here until the
    next call finds them, and each step of ``recover`` is safe to repeat. So it does not matter
    where an exception is raised, or how many are.
    """

    def __init__(
        self, committer: Committer, checkpointer: Checkpointer, sink: CommitSink, schedule: Schedule
    ) -> None:
        self.audited: Ids = {}  # rows that an audit has found, and that no draft has taken
        self.schedule = schedule
        self._committer = committer
        self._checkpointer = checkpointer
        self._sink = sink
        self._pending_commits: collections.deque[PendingCommit] = collections.deque()
        self._cautions: collections.deque[str] = collections.deque()
        self._reported: Exception | None = None

    @property
    def next_position(self) -> Position | None:
        """None if the next commit has to begin a run."""
        last = (
            self._pending_commits[-1].position if self._pending_commits else self._committer.durable
        )
        return None if last is None else Position(last.run_id, last.seq + 1)

    @property
    def num_in_flight(self) -> int:
        """The publishes that are not durable yet. Any thread may ask."""
        durable = self._committer.durable
        pending_commits = self._pending_commits.copy()
        return sum(
            pending_commit.is_complete and not pending_commit.is_covered_by(durable)
            for pending_commit in pending_commits
        )

    @property
    def due(self) -> Due:
        position = self.next_position
        return Due.NOTHING if position is None else self.schedule.due_at(position.seq)

    @property
    def needs_recovery(self) -> bool:
        is_cut_short = bool(self._pending_commits) and not self._pending_commits[-1].is_complete
        return is_cut_short or self._committer.failure is not None

    @property
    def has_unreported_failure(self) -> bool:
        return self._committer.failure not in (None, self._reported)

    def add(self, pending_commit: PendingCommit) -> None:
        """Call it before the draft consumes anything. It takes the audited rows."""
        self._pending_commits.append(pending_commit)
        pending_commit.audited = self.audited
        self.audited = {}
        if pending_commit.leads_to_snapshot:
            self.schedule.begun(pending_commit.position.seq)

    def make_room(self) -> None:
        """Retire what has landed, and wait while too much is in flight."""
        self.retire()
        if len(self._pending_commits) >= _MAX_IN_FLIGHT and not self.needs_recovery:
            oldest = self._pending_commits[0]
            self._committer.wait_until(lambda: oldest.is_covered_by(self._committer.durable))
            self.retire()

    def retire(self) -> None:
        """Forget the drafts that have landed, and take in what upkeep has come to."""
        while self._pending_commits and self._pending_commits[0].is_covered_by(
            self._committer.durable
        ):
            pending_commit = self._pending_commits[0]
            if pending_commit.kind == "snapshot":
                self.schedule.landed(pending_commit.position.seq)
            elif pending_commit.wants_checkpoint and not pending_commit.has_upkeep:
                self.schedule.failed(pending_commit.position.seq)
            self._pending_commits.popleft()
            self._cautions += pending_commit.cautions
        outcomes = self._checkpointer.outcomes
        while outcomes:
            seq, result, caution = outcomes[0]
            if result is Result.LANDED:
                self.schedule.landed(seq)
            elif result is Result.FAILED:
                self.schedule.failed(seq)
            elif result is Result.DAMAGED:
                self.schedule.found_damage(seq)
            outcomes.popleft()
            if caution is not None:
                self._cautions.append(caution)

    def warn(self) -> None:
        """Of all that ``retire`` has found. A filter may turn each warning into an exception."""
        while self._cautions:
            warnings.warn(self._cautions.popleft(), RowDeltaWarning, stacklevel=3)

    def flush(self, timeout: float | None = None) -> None:
        """Wait for all that is in flight, and for its upkeep. Then raise as ``_check`` does."""
        started = time.monotonic()
        self._committer.wait(timeout)
        if timeout is not None:
            timeout = max(0, started + timeout - time.monotonic())
        self._checkpointer.wait(timeout)
        self._check()

    def tidy(self, is_reported: bool) -> None:
        """After an error: delete the files of unfinished parts, if the store allows."""
        with contextlib.suppress(StreamError):
            self._committer.wait()
            if is_reported:
                self._reported = self._committer.failure
            self._sink.restart()

    def recover(self, ranks: Ranks) -> None:
        """Undo the drafts that have not landed, so that their rows are pending. Collective."""
        self._committer.wait()
        self._check()
        self._sink.restart()
        durable = ranks.from_first(self._committer.find_durable)
        while self._pending_commits and not self._pending_commits[-1].is_covered_by(durable):
            pending_commit = self._pending_commits[-1]
            pending_commit.undo()
            self.audited = union(self.audited, pending_commit.audited)
            if pending_commit.leads_to_snapshot:
                self.schedule.failed(pending_commit.position.seq)
            self._pending_commits.pop()
        self._committer.resume(durable)
        self.retire()

    def _check(self) -> None:
        """With nothing in flight: raise a failure once, and a fence every time."""
        failure = self._committer.failure
        if isinstance(failure, FencedError) or self.has_unreported_failure:
            assert failure is not None
            self.tidy(is_reported=True)
            raise failure
        self.retire()
