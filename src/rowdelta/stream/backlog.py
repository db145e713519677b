"""The publishes whose outcome a Publisher has yet to take in."""

import collections
import contextlib
import warnings

from rowdelta.errors import FencedError, RowDeltaWarning, StreamError
from rowdelta.ranks import Ranks
from rowdelta.stream.commit_sink import CommitSink
from rowdelta.stream.committer import Committer
from rowdelta.stream.draft import Draft
from rowdelta.stream.recheck import Ids, union
from rowdelta.stream.schedule import Schedule
from rowdelta.types import Position

_MAX_IN_FLIGHT = 16


class Backlog:
    """The drafts that have been begun, and neither retired nor undone, oldest first.

    Nothing is undone at the moment of a failure or an interrupt. The drafts stay here until the
    next call finds them, and each step of ``recover`` is safe to repeat. So it does not matter
    where an exception is raised, or how many are.
    """

    def __init__(self, committer: Committer, sink: CommitSink, schedule: Schedule) -> None:
        self.audited: Ids = {}  # rows that an audit has found, and that no draft has taken
        self._committer = committer
        self._sink = sink
        self._schedule = schedule
        self._drafts: collections.deque[Draft] = collections.deque()
        self._reported: Exception | None = None

    @property
    def next_position(self) -> Position | None:
        """None if the next commit has to begin a run."""
        last = self._drafts[-1].position if self._drafts else self._committer.durable
        return None if last is None else Position(last.run_id, last.seq + 1)

    @property
    def checkpoint_is_due(self) -> bool:
        position = self.next_position
        return position is not None and self._schedule.is_due(position.seq)

    @property
    def needs_recovery(self) -> bool:
        is_cut_short = bool(self._drafts) and not self._drafts[-1].is_complete
        return is_cut_short or self._committer.failure is not None

    @property
    def has_unreported_failure(self) -> bool:
        return self._committer.failure not in (None, self._reported)

    def add(self, draft: Draft) -> None:
        """Call it before the draft consumes anything. It takes the audited rows."""
        self._drafts.append(draft)
        draft.audited = self.audited
        self.audited = {}
        if draft.wants_snapshot:
            self._schedule.begun(draft.position.seq)

    def make_room(self) -> None:
        """Retire what has landed, and wait while too much is in flight."""
        self.retire()
        if len(self._drafts) >= _MAX_IN_FLIGHT and not self.needs_recovery:
            oldest = self._drafts[0]
            self._committer.wait_until(lambda: oldest.is_covered_by(self._committer.durable))
            self.retire()

    def retire(self) -> None:
        """Forget the drafts that have landed."""
        while self._drafts and self._drafts[0].is_covered_by(self._committer.durable):
            draft = self._drafts[0]
            if draft.has_snapshot:
                self._schedule.landed(draft.position.seq)
            elif draft.wants_snapshot:
                self._schedule.failed(draft.position.seq)
            self._drafts.popleft()
            if draft.upkeep_error is not None:
                warnings.warn(draft.upkeep_error, RowDeltaWarning, stacklevel=1)

    def flush(self, timeout: float | None = None) -> None:
        """Wait for all that is in flight. Raises a failure once, and a fence every time."""
        self._committer.wait(timeout)
        failure = self._committer.failure
        if isinstance(failure, FencedError) or self.has_unreported_failure:
            assert failure is not None
            self.tidy(is_reported=True)
            raise failure
        self.retire()

    def tidy(self, is_reported: bool) -> None:
        """After an error: delete the files of unfinished parts, if the store allows."""
        with contextlib.suppress(StreamError):
            self._committer.wait()
            if is_reported:
                self._reported = self._committer.failure
            self._sink.restart()

    def recover(self, ranks: Ranks) -> None:
        """Undo the drafts that have not landed, so that their rows are pending. Collective."""
        self.flush()
        self._sink.restart()
        durable = ranks.from_first(self._committer.find_durable)
        while self._drafts and not self._drafts[-1].is_covered_by(durable):
            draft = self._drafts[-1]
            draft.undo()
            self.audited = union(self.audited, draft.audited)
            if draft.wants_snapshot:
                self._schedule.failed(draft.position.seq)
            self._drafts.pop()
        self._committer.resume(durable)
        self.retire()
