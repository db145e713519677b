"""How a restarted trainer or a rollback begins a run in a log that another writer may be using.

A snapshot takes long to write, and the other writer's seqs and retention move on meanwhile. So the
snapshot gets its seq last, and its files are labelled with the run that they are to replace:

1. Retention spares files that are labelled with the newest run.
2. A takeover fails if that run is no longer the newest.

Files of a takeover that died are therefore deleted once another has succeeded, with no clock.
"""

import logging
from dataclasses import dataclass, replace

from rowdelta.errors import StreamError
from rowdelta.log import records
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import COMMITS, DATA, Commit, record_name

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
            log.leave_hint(placed.seq)
            logger.info("%r: run %s takes over at seq %d", log.url, placed.run_id, placed.seq)
            return placed
        raise StreamError(f"another writer keeps getting to the head of {log.url!r} first")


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
            log.store.create(record_name(COMMITS, seq), records.seal(commit))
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
