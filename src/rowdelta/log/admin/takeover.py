"""Begins a run with a snapshot, for a restart or a rollback, while another writer may be active.

A snapshot takes long to write, and the other writer's seqs and retention move on meanwhile. So the
snapshot gets its seq last, and its files are labelled with the run that they are to replace:

1. Retention spares files that are labelled with the newest run.
2. A takeover fails if that run is no longer the newest.

Files of a takeover that died are therefore deleted once another has succeeded, with no clock.

A writer notices a takeover when it finds its next seq taken. So a takeover that has skipped seqs
also takes that one, with an empty delta, which tells readers too that the log goes on after a gap.
"""

import contextlib
import logging
from dataclasses import dataclass, replace

from rowdelta.errors import FormatError, StreamError
from rowdelta.log.format import records
from rowdelta.log.format.records import COMMITS, Commit, Digests, digests_after, record_name
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 10
# How far beyond the head to try. The steps double, to overtake a writer that is faster.
_STEPS = (0, *(2**power for power in range(24)))


@dataclass(frozen=True)
class Takeover:
    """An attempt to replace the run ``old_run``, which had reached the seq ``head``."""

    old_run: str
    head: int

    @staticmethod
    def begin(log: Log) -> "Takeover":
        """Note the run to replace. Call this before writing any file."""
        return Takeover(*newest_run_and_seq(log))

    @property
    def label(self) -> str:
        """The label that the names of the snapshot's data files must carry."""
        return label_for(self.old_run)

    def commit(self, log: Log, snapshot: Commit) -> Commit:
        """Put ``snapshot`` at the head, at its own seq or a later one. Safe to repeat."""
        for _ in range(_MAX_ATTEMPTS):
            run, head = newest_run_and_seq(log)
            if run == snapshot.run_id:  # an earlier attempt went through
                self._close_gap(log, head)
                return replace(snapshot, seq=head)
            if run != self.old_run:
                raise StreamError(
                    f"another writer began a run in {log.url!r} while this snapshot was being "
                    "written. Trying again would replace that run."
                )
            _check_files(log, snapshot)
            placed = _create_record(log, snapshot, max(snapshot.seq, head + 1))
            if placed is None:
                continue
            run, _ = newest_run_and_seq(log)
            if run == self.old_run:
                # The seq was free only because retention had passed it in the meantime.
                log.store.remove(record_name(COMMITS, placed.seq))
                continue
            _check_files(log, placed)
            if placed.skips_seqs:
                self._close_gap(log, placed.seq)
            logger.info("%r: run %s takes over at seq %d", log.url, placed.run_id, placed.seq)
            return placed
        raise StreamError(f"another writer keeps getting to the head of {log.url!r} first")

    def _close_gap(self, log: Log, seq: int) -> None:
        """Keep the old run from going on in the unused seqs below ``seq``."""
        listing = log.listing()
        last = max((earlier for earlier in listing.commits if earlier < seq), default=seq)
        if last + 1 >= seq:
            return
        plan = Planner(log, listing).plan(last)
        digests = digests_after(plan.commits) if plan.obstacle is None else None
        with contextlib.suppress(FormatError):  # without its last commit, it finds out by listing
            for taken in range(last, seq - 1):
                head = log.record(taken)
                if head.run_id != self.old_run:
                    return
                digests = digests_after([head], digests)
                if log.try_create(empty_delta(head, digests)):
                    return


def position_after(head: Commit) -> Position:
    """Return the position for a delta that follows ``head`` and begins a new run."""
    return Position(records.new_run_id(head.run_id), head.seq + 1)


def empty_delta(head: Commit, digests: Digests | None, writer: str | None = None) -> Commit:
    """Return a delta that ends the run of ``head``, and keeps its state, programs and metadata."""
    state = head.training_state
    return Commit(
        "delta",
        *position_after(head),
        head.fingerprint,
        files=[],
        digests=digests,
        wire="exact",
        writer=writer,
        resumes=head.run_id,
        programs=head.programs,
        metadata=head.metadata,
        extra_state=head.extra_state,
        training_state=state and replace(state, files=[], whole_tables=()),
    )


def label_for(run: str) -> str:
    return f"after-{records.checksum(run.encode())[:8]}-"


def newest_run_and_seq(log: Log) -> tuple[str, int]:
    """Return the newest run, or "" if no record can be read, and the head's seq."""
    listing = log.listing()
    while not (run := Planner(log, listing).newest_run()):
        before, listing = listing, log.listing()
        if listing == before:  # otherwise retention took the records before they were read
            break
    return run, listing.head


def _create_record(log: Log, snapshot: Commit, first_seq: int) -> Commit | None:
    """Create the record at a free seq from ``first_seq`` on, or return None if none is found."""
    taken = first_seq - 1
    for seq in (first_seq + step for step in _STEPS):
        commit = replace(snapshot, seq=seq, skips_seqs=seq > taken + 1)
        if log.try_create(commit):
            return commit
        taken = seq
    return None


def _check_files(log: Log, snapshot: Commit) -> None:
    """Refuse to replace a live run with a snapshot that has lost a file.

    Retention spares labelled files, but other cleanup does not: until the record exists, ``verify``
    lists them as strays, and writers of format 1 know no labels.
    """
    if missing := log.missing_data_files(snapshot.all_files):
        name = log.describe(missing[0])
        raise StreamError(f"{name} was deleted while its snapshot was being written; try again")
