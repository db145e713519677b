"""Keeps a Publisher's unfinished publishes, and undoes those that fail."""

import collections
import contextlib
import time
import warnings

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import FencedError, RowDeltaWarning, StreamError
from rowdelta.publisher.commit.committer import Committer
from rowdelta.publisher.commit.delivery import DeliveryQueue
from rowdelta.publisher.commit.pending import PendingCommit
from rowdelta.publisher.commit.schedule import SnapshotDue, SnapshotSchedule, SnapshotStatus
from rowdelta.publisher.diff.row_ids import RowIds, union
from rowdelta.types import Position

_MAX_IN_FLIGHT = 16


class InFlightCommits:
    """The commits that have been begun, and not yet found durable or undone, oldest first.

    Nothing is undone at the moment of a failure or an interrupt. The commits stay here until the
    next call finds them, and each step of ``recover`` is safe to repeat. So it does not matter
    where an exception is raised, or how many are.
    """

    def __init__(
        self, committer: Committer, queue: DeliveryQueue, snapshot_every: int | None
    ) -> None:
        self.audited: RowIds = {}  # rows that an audit has found, and that no commit has taken
        self.schedule = SnapshotSchedule(snapshot_every)
        self.committer = committer
        self._queue = queue
        self._commits: collections.deque[PendingCommit] = collections.deque()
        self._warnings: collections.deque[str] = collections.deque()
        self._reported: Exception | None = None  # the last failure that the user has been told of

    @property
    def next_position(self) -> Position | None:
        """The position of the next commit, or None if that commit has to begin a run."""
        last = self._commits[-1].position if self._commits else self.committer.durable
        return None if last is None else Position(last.run_id, last.seq + 1)

    @property
    def num_in_flight(self) -> int:
        """The number of publishes that are not durable yet. Any thread may read it."""
        durable = self.committer.durable
        commits = self._commits.copy()
        return sum(commit.is_complete and not commit.is_covered_by(durable) for commit in commits)

    @property
    def due(self) -> SnapshotDue:
        """What the schedule asks of the next commit."""
        position = self.next_position
        return SnapshotDue.NOTHING if position is None else self.schedule.due_at(position.seq)

    @property
    def needs_recovery(self) -> bool:
        is_cut_short = bool(self._commits) and not self._commits[-1].is_complete
        return is_cut_short or self.committer.failure is not None

    @property
    def has_unreported_failure(self) -> bool:
        return self.committer.failure not in (None, self._reported)

    def add(self, commit: PendingCommit) -> None:
        """Register a commit before it consumes anything, and hand it the audited rows."""
        self._commits.append(commit)
        commit.audited = self.audited
        self.audited = {}
        if commit.leads_to_snapshot:
            self.schedule.begin(commit.position.seq)

    def make_room(self) -> None:
        """Forget the durable commits, and wait while too many are in flight."""
        self._retire()
        if len(self._commits) >= _MAX_IN_FLIGHT and not self.needs_recovery:
            oldest = self._commits[0]
            self.committer.wait_until(lambda: oldest.is_covered_by(self.committer.durable))
            self._retire()

    def emit_warnings(self, stacklevel: int = 3) -> None:
        """Issue the background threads' warnings. A filter may turn each into an exception."""
        while self._warnings:
            warnings.warn(self._warnings.popleft(), RowDeltaWarning, stacklevel)

    def flush(self, timeout: float | None = None) -> None:
        """Wait for all commits, checkpoints and retention, and raise if a commit has failed."""
        started = time.monotonic()
        self.committer.wait(timeout)
        if timeout is not None:
            timeout = max(0, started + timeout - time.monotonic())
        self.committer.checkpointer.wait(timeout)
        self._raise_or_retire()

    def clean_up(self, is_reported: bool) -> None:
        """Delete unfinished data files after an error, if the store allows.

        Args:
            is_reported: Whether that error also tells the user of the Committer's failure.
        """
        with contextlib.suppress(StreamError):
            self.committer.wait()
            if is_reported:
                self._reported = self.committer.failure
            self._discard_unfinished_files()

    def recover(self, ranks: Ranks) -> None:
        """Undo the commits that are not in the log, so that their rows are pending. Collective."""
        self.committer.wait()
        self._raise_or_retire()
        self._discard_unfinished_files()
        durable = ranks.on_rank0(self.committer.find_durable)
        while self._commits and not self._commits[-1].is_covered_by(durable):
            commit = self._commits[-1]
            commit.undo()
            self.audited = union(self.audited, commit.audited)
            if commit.leads_to_snapshot:
                self.schedule.record(commit.position.seq, SnapshotStatus.FAILED)
            self._commits.pop()
        self.committer.continue_from(durable)
        self._retire()

    def _retire(self) -> None:
        """Forget the durable commits, and tell the schedule how snapshots and checkpoints went."""
        while self._commits and self._commits[0].is_covered_by(self.committer.durable):
            commit = self._commits[0]
            if commit.kind == "snapshot":
                self.schedule.record(commit.position.seq, SnapshotStatus.WRITTEN)
            elif commit.wants_checkpoint and not commit.is_confirmed:
                self.schedule.record(commit.position.seq, SnapshotStatus.FAILED)
            self._commits.popleft()
            self._warnings += commit.warnings
        outcomes = self.committer.checkpointer.outcomes
        while outcomes:
            seq, status, warning = outcomes[0]
            self.schedule.record(seq, status)
            outcomes.popleft()
            if warning is not None:
                self._warnings.append(warning)

    def _raise_or_retire(self) -> None:
        """Raise the idle Committer's failure once, or every time if it is a FencedError."""
        failure = self.committer.failure
        if isinstance(failure, FencedError) or self.has_unreported_failure:
            assert failure is not None
            self.clean_up(is_reported=True)
            raise failure
        self._retire()

    def _discard_unfinished_files(self) -> None:
        """Drain the queue, clear its failure, and delete the files of unfinished writers."""
        self._queue.restart()
        for commit in self._commits:
            for writer in commit.writers:
                self._queue.submit(writer.discard)
        self._queue.flush()
        for commit in self._commits:
            commit.writers = []
