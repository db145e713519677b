"""Deletes the history that neither a policy nor a channel needs."""

import logging
import time
from dataclasses import dataclass, field

from rowdelta.errors import FormatError
from rowdelta.log import channels
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import (
    FLOOR,
    FOLDERS,
    PROGRAMS,
    Commit,
    leading_seq,
    program_name,
)
from rowdelta.log.takeover import label_for

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retention:
    """History is kept if either limit asks for it. With neither, all of it is.

    Attributes:
        snapshots: Keep all from this many of the newest snapshots on.
        seconds: Keep every state that has been the head within this time.
    """

    snapshots: int | None = None
    seconds: float | None = None


@dataclass
class _Kept:
    """What stays: all from the seq ``floor`` on, and what channels need below it."""

    floor: int
    stretches: list[range] = field(default_factory=list)
    files: set[str] = field(default_factory=set)  # a takeover's may have a seq below its own

    def has(self, seq: int) -> bool:
        return seq >= self.floor or any(seq in stretch for stretch in self.stretches)


def prune(log: Log, retention: Retention) -> None:
    """Raises OSError, or FormatError for a channel of which nobody can tell what it needs."""
    if retention.snapshots is None and retention.seconds is None:
        return
    planner = Planner(log, log.listing())
    kept = _by_policy(planner, retention)
    if kept is None:
        return
    for channel in channels.names(log):
        position = channels.position_of(log, channel)
        if position is not None and position.seq < kept.floor:
            _keep_for_channel(planner, position.seq, kept)
    if kept.stretches:
        log.write_seq(FLOOR, max(kept.floor, log.read_seq(FLOOR) or 0))

    under_way = label_for(planner.newest_run())
    for folder in FOLDERS:
        for name in log.store.list(folder):
            seq = leading_seq(name)
            is_old = seq is not None and not kept.has(seq)
            if is_old and name not in kept.files and under_way not in name:
                log.store.remove(f"{folder}/{name}")
    _prune_programs(log)
    logger.info("%r: deleted the history before seq %d", log.url, kept.floor)


def _by_policy(planner: Planner, retention: Retention) -> _Kept | None:
    """None if the log has nothing that is old enough."""
    seqs: set[int] = set()
    files: set[str] = set()
    for snapshot in planner.snapshots(up_to=planner.listing.head):
        seqs.add(snapshot.seq)
        files.update(file.name for file in snapshot.files)
        is_old = retention.seconds is None or snapshot.time <= time.time() - retention.seconds
        if is_old and len(seqs) >= (retention.snapshots or 1):
            return _Kept(snapshot.seq, files=files)
    return None


def _keep_for_channel(planner: Planner, seq: int, kept: _Kept) -> None:
    last = _not_ending_a_run(planner, seq)
    first = next((snapshot.seq for snapshot in planner.snapshots(up_to=seq)), 0)
    kept.stretches.append(range(first, last + 1))
    for snapshot in planner.snapshots(up_to=last, above=first - 1):
        kept.files.update(file.name for file in snapshot.files)


def _not_ending_a_run(planner: Planner, seq: int) -> int:
    """The first seq from this one on whose run goes on after it.

    A fenced writer that found its last commit, and a free seq after it, would carry on.
    """
    for following in planner.listing.commits:
        if following <= seq:
            continue
        ours, theirs = planner.record(seq), planner.record(following)
        if isinstance(ours, Commit) and isinstance(theirs, Commit) and ours.run_id == theirs.run_id:
            break
        seq = following
    return seq


def _prune_programs(log: Log) -> None:
    """It usually reads one record, since the head names all programs that there are."""
    unused = {f"{PROGRAMS}/{name}" for name in log.store.list(PROGRAMS) if name.endswith(".pt2")}
    if not unused:
        return
    planner = Planner(log, log.listing())
    for seq, folder in reversed(planner.listing.records()):
        commit = planner.record(seq, folder)
        if isinstance(commit, FormatError):
            return
        unused.difference_update(map(program_name, commit.programs.values()))
        if not unused:
            return
    if Planner(log, log.listing()).newest_run() == planner.newest_run():  # it has no new program
        for name in unused:
            log.store.remove(name)
