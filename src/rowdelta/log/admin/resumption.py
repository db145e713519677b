"""Begins a restarted trainer's run with a delta, in a log that another writer may be using.

The delta holds what differs from one position, so unlike a takeover's snapshot it cannot move to a
later seq. It is created at the seq after that position, which fences the other writer. If that
writer has got there first, the trainer fences it with an empty delta. That is quick enough to win
the race, and leaves a head that stands still while the trainer compares again.
"""

import contextlib
import logging
from dataclasses import dataclass

from rowdelta.errors import FormatError, StreamError
from rowdelta.log.admin.takeover import empty_delta, newest_run_and_seq
from rowdelta.log.format import records
from rowdelta.log.format.records import COMMITS, Commit, Digests, digests_after, schema_of
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_MAX_LISTINGS = 5  # of a log whose history is being deleted
_MAX_LOST_RACES = 10  # before ``fence`` gives up
_MAX_CHASE = 10_000  # commits of the other writer that ``fence`` follows


class OutrunError(StreamError):
    """The run that was to be resumed has committed again in the meantime."""


@dataclass(frozen=True)
class Resumption:
    """An attempt to continue a log. ``commits`` lead from its newest snapshot to its head."""

    commits: tuple[Commit, ...]

    @staticmethod
    def begin(log: Log) -> "Resumption | None":
        """Plan the way to the head. Return None if the log is empty, or lacks a needed file."""
        listing = log.listing()
        for _ in range(_MAX_LISTINGS):
            if not listing.head:
                return None
            try:
                commits = Planner(log, listing).way_to(listing.head)
                schema_of(commits[0])  # raises if the snapshot lacks its model
                # A resume with equal digests downloads no file, so would not notice a missing one.
                files = (file for commit in commits for file in commit.all_files)
                if missing := log.missing_data_files(files):
                    raise FormatError(f"{log.describe(missing[0])} is missing")
                return Resumption(commits)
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
        """The digests of the whole state at the head. Format 1 has none."""
        return digests_after(self.commits)

    def fits(self, schema: Schema) -> bool:
        """Return whether a replica would take the log's model and this one for the same."""
        logged = schema_of(self.snapshot)
        if logged.fingerprint != schema.fingerprint or logged.id_maps != schema.id_maps:
            return False
        return logged.extra_state == schema.extra_state and not logged.lookup_conflict(schema)

    def check_still_head(self, log: Log) -> None:
        """Raise OutrunError if the head's run has gone on, and StreamError if another has begun."""
        run, seq = newest_run_and_seq(log)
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
        run, _ = newest_run_and_seq(log)
        if run == delta.run_id:  # an earlier attempt went through
            return delta
        self.check_still_head(log)
        if not _create_record(log, delta):
            self.check_still_head(log)
            raise _another_run(log)
        return delta

    def fence(self, log: Log, writer: str) -> bool:
        """Stop the head's writer with an empty delta. Return False if that writer is too fast."""
        head, digests, lost = self.head, self.digests, 0
        with contextlib.suppress(FormatError):
            while lost < _MAX_LOST_RACES and head.seq < self.head.seq + _MAX_CHASE:
                following = log.record_if_present(head.seq + 1)
                if following is None:
                    if _create_record(log, empty_delta(head, digests, writer)):
                        return True
                    lost += 1
                elif following.run_id == head.run_id:
                    head, digests = following, digests_after([following], digests)
                else:
                    raise _another_run(log)
        return False


def _create_record(log: Log, delta: Commit) -> bool:
    """Create the delta's record, and return whether it has become the head."""
    if not log.try_create(delta):
        return False
    run, _ = newest_run_and_seq(log)
    if run == delta.resumes:  # the seq was free only because retention had passed it
        log.store.remove(records.record_name(COMMITS, delta.seq))
        return False
    if run != delta.run_id:
        raise _another_run(log)
    logger.info("%r: run %s resumes at seq %d", log.url, delta.run_id, delta.seq)
    return True


def _another_run(log: Log) -> StreamError:
    return StreamError(
        f"another writer began a run in {log.url!r} while this one was resuming. Trying again "
        "would replace that run."
    )
