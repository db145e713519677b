"""How a restarted trainer or a rollback begins a run in a log that another writer may be using.

A snapshot takes long to write, and the other writer's seqs and retention move on meanwhile. So the
snapshot gets its seq last, and its files are labelled with the run that they are to replace:

1. Retention spares files that are labelled with the newest run.
2. A takeover fails if that run is no longer the newest.

Files of a takeover that died are therefore deleted once another has succeeded, with no clock.

A writer notices a takeover when it finds its next seq taken. So a takeover that has leapt ahead
also takes that one, with an empty delta.
"""

import contextlib
import logging
from dataclasses import dataclass, replace

from rowdelta.errors import FormatError, StreamError
from rowdelta.log.format import records
from rowdelta.log.format.records import COMMITS, DATA, Commit, Digests, digests_after, record_name
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_ROUNDS = 10
# How far beyond the head to try. A writer that is faster than this one is overtaken by the leaps.
_STEPS = (0, *(2**power for power in range(24)))


@dataclass(frozen=True)
class Takeover:
    """An attempt to replace the run ``old_run``, which had reached the seq ``head``."""

    old_run: str
    head: int

    @staticmethod
    def begin(log: Log) -> "Takeover":
        """Call it before writing any file."""
        return Takeover(*newest(log))

    @property
    def label(self) -> str:
        """For the names of its data files."""
        return label_for(self.old_run)

    def commit(self, log: Log, snapshot: Commit) -> Commit:
        """Put ``snapshot`` at the head, at its own seq or a later one. Safe to repeat."""
        for _ in range(_ROUNDS):
            run, head = newest(log)
            if run == snapshot.run_id:  # an earlier attempt went through
                self._close_gap(log, head)
                log.leave_hint(head)
                return replace(snapshot, seq=head)
            if run != self.old_run:
                raise StreamError(
                    f"another writer began a run in {log.url!r} while this snapshot was being "
                    "written. Trying again would replace that run."
                )
            _check_files(log, snapshot)
            placed = _place(log, snapshot, max(snapshot.seq, head + 1))
            if placed is None:
                continue
            run, _ = newest(log)
            if run == self.old_run:
                # The seq was free only because retention had passed it in the meantime.
                log.store.remove(record_name(COMMITS, placed.seq))
                continue
            _check_files(log, placed)
            if placed.skips_seqs:
                self._close_gap(log, placed.seq)
            log.leave_hint(placed.seq)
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
                delta = empty_delta(head, digests)
                with contextlib.suppress(FileExistsError):
                    log.store.create(record_name(COMMITS, delta.seq), records.encode_record(delta))
                    return


def position_after(head: Commit) -> Position:
    """Of a delta that follows ``head``, and begins a run."""
    return Position(records.new_run_id(head.run_id), head.seq + 1)


def empty_delta(head: Commit, digests: Digests | None, writer: str | None = None) -> Commit:
    """It ends the run of ``head``, whose state, ``digests``, programs and metadata it keeps."""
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
    )


def label_for(run: str) -> str:
    return f"after-{records.checksum(run.encode())[:8]}-"


def newest(log: Log) -> tuple[str, int]:
    """The newest run, or "" if no record can be read, and the head."""
    listing = log.listing()
    while not (run := Planner(log, listing).newest_run()):
        before, listing = listing, log.listing()
        if listing == before:  # otherwise retention took the records before they were read
            break
    return run, listing.head


def _place(log: Log, snapshot: Commit, first_seq: int) -> Commit | None:
    taken = first_seq - 1
    for seq in (first_seq + step for step in _STEPS):
        commit = replace(snapshot, seq=seq, skips_seqs=seq > taken + 1)
        try:
            log.store.create(record_name(COMMITS, seq), records.encode_record(commit))
        except FileExistsError:
            taken = seq
            continue
        return commit
    return None


def _check_files(log: Log, snapshot: Commit) -> None:
    """The first release's retention knows no labels."""
    present = set(log.names(DATA))
    for file in snapshot.files:
        if file.name not in present:
            name = log.describe(records.data_name(file))
            raise StreamError(f"{name} was deleted while its snapshot was being written; try again")
