"""How a restarted trainer begins a run with a delta, in a log that another writer may be using.

The delta holds what differs from one position, so unlike a takeover's snapshot it cannot move to a
later seq. It is created at the seq after that position, which fences the other writer. If that
writer has got there first, an empty delta *claims* the log: it is quick enough to win the race, and
leaves a head that stands still while the trainer compares again.
"""

import contextlib
import logging
from dataclasses import dataclass

from rowdelta.errors import FormatError, StreamError
from rowdelta.log.admin.takeover import empty_delta, newest, position_after
from rowdelta.log.format import records
from rowdelta.log.format.records import COMMITS, DATA, Commit, Digests, digests_after, record_name
from rowdelta.log.read.fold import schema_of
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_LOOKS = 5  # at a log whose history is being deleted
_RACES = 10  # that a claim may lose
_MAX_CHASE = 10_000  # commits of the other writer that a claim follows


class OutrunError(StreamError):
    """The run that was to be resumed has gone on meanwhile."""


@dataclass(frozen=True)
class Resumption:
    """An attempt to continue a log. ``commits`` lead from its newest snapshot to its head."""

    commits: tuple[Commit, ...]

    @staticmethod
    def begin(log: Log) -> "Resumption | None":
        """None if the log is empty, or lacks a record or a file that its head needs."""
        listing = log.listing()
        for _ in range(_LOOKS):
            if not listing.head:
                return None
            try:
                return Resumption(_checked(log, Planner(log, listing).way_to(listing.head)))
            except FormatError as error:
                before, listing = listing, log.listing()
                if listing == before:  # otherwise it may have been retention
                    logger.warning("%r cannot be resumed: %s", log.url, error)
                    return None
        return None

    @property
    def snapshot(self) -> Commit:
        return self.commits[0]

    @property
    def head(self) -> Commit:
        return self.commits[-1]

    @property
    def digests(self) -> Digests | None:
        """Of the whole state at the head. Format 1 has none."""
        return digests_after(self.commits)

    def fits(self, schema: Schema) -> bool:
        """Whether a replica would take the log's model and this one for the same."""
        logged = schema_of(self.snapshot)
        if logged.fingerprint != schema.fingerprint or logged.id_maps != schema.id_maps:
            return False
        return logged.extra_state == schema.extra_state and not logged.lookup_conflict(schema)

    def next_position(self) -> Position:
        """Of a new run's first commit."""
        return position_after(self.head)

    def check_still_head(self, log: Log) -> None:
        """Raise OutrunError if the head's run has gone on, and StreamError if another has begun."""
        run, seq = newest(log)
        if Position(run, seq) == self.head.position:
            return
        if run and run != self.head.run_id:
            raise _another_run(log)
        raise OutrunError(
            f"the head of {log.url!r} has moved since seq {self.head.seq}, which this publish was "
            "compared with; publish again"
        )

    def commit(self, log: Log, delta: Commit) -> Commit:
        """Put ``delta`` after the head, or raise as ``check_still_head`` does. Safe to repeat."""
        run, _ = newest(log)
        if run == delta.run_id:  # an earlier attempt went through
            log.leave_hint(delta.seq)
            return delta
        self.check_still_head(log)
        if not _place(log, delta):
            self.check_still_head(log)
            raise _another_run(log)
        return delta

    def claim(self, log: Log, writer: str) -> bool:
        """Fence the head's writer with an empty delta. False if that writer is too fast."""
        head, digests, lost = self.head, self.digests, 0
        with contextlib.suppress(FormatError):
            while lost < _RACES and head.seq < self.head.seq + _MAX_CHASE:
                following = log.record_if_present(head.seq + 1)
                if following is None:
                    if _place(log, empty_delta(head, digests, writer)):
                        return True
                    lost += 1
                elif following.run_id == head.run_id:
                    head, digests = following, digests_after([following], digests)
                else:
                    raise _another_run(log)
        return False


def _checked(log: Log, commits: tuple[Commit, ...]) -> tuple[Commit, ...]:
    """Equal digests spare a download, so at least see that the files are there."""
    schema_of(commits[0])
    present = set(log.names(DATA))
    for commit in commits:
        for file in commit.files:
            if file.name not in present:
                raise FormatError(f"{log.describe(records.data_name(file))} is missing")
    return commits


def _place(log: Log, delta: Commit) -> bool:
    """Whether the delta has become the head."""
    name = record_name(COMMITS, delta.seq)
    with contextlib.suppress(FileExistsError):  # it may be there from an attempt that timed out
        log.store.create(name, records.encode_record(delta))
    try:
        if log.record_if_present(delta.seq) != delta:
            return False
    except FormatError:
        return False
    run, _ = newest(log)
    if run == delta.resumes:  # the seq was free only because retention had passed it
        log.store.remove(name)
        return False
    if run != delta.run_id:
        raise _another_run(log)
    log.leave_hint(delta.seq)
    logger.info("%r: run %s resumes at seq %d", log.url, delta.run_id, delta.seq)
    return True


def _another_run(log: Log) -> StreamError:
    return StreamError(
        f"another writer began a run in {log.url!r} while this one was resuming. Trying again "
        "would replace that run."
    )
