"""Deletes the history that neither a policy nor a channel needs, and no file of anyone else's."""

import itertools
import logging
import re
import time
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from rowdelta.errors import FormatError
from rowdelta.log.admin.takeover import label_for
from rowdelta.log.format.records import (
    FLOOR,
    FOLDERS,
    MAX_FILE_BYTES,
    PROGRAMS,
    Commit,
    checksum,
    line_of,
    program_name,
    seq_of_own_file,
)
from rowdelta.log.read import channels
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log

logger = logging.getLogger(__name__)

_PROGRAM_NAME = re.compile(r"[0-9a-f]{32}\.pt2")


@dataclass(frozen=True)
class Retention:
    """History is kept if either limit asks for it. With neither, all of it is.

    Attributes:
        snapshots: Keep all from this many of the newest snapshots on.
        seconds: Keep every state that has been the head within this time.
        outlasts_restarts: Also keep the runs that restarts would otherwise push out.
    """

    snapshots: int | None = None
    seconds: float | None = None
    outlasts_restarts: bool = False

    @property
    def keeps_all(self) -> bool:
        return self.snapshots is None and self.seconds is None


@dataclass
class _Kept:
    """What stays: all from the seq ``floor`` on, and some stretches below it."""

    floor: int
    stretches: list[range] = field(default_factory=list)
    files: set[str] = field(default_factory=set)  # a takeover's may have a seq below its own

    def has(self, seq: int) -> bool:
        return seq >= self.floor or any(seq in stretch for stretch in self.stretches)


def prune(log: Log, retention: Retention) -> None:
    """Raises OSError, or FormatError for a channel of which nobody can tell what it needs."""
    if retention.keeps_all:
        return
    planner = Planner(log, log.listing())
    kept = _by_policy(planner, retention)
    if kept is None:
        return
    if retention.outlasts_restarts:
        _keep_longer_lines(planner, kept)
    for channel in channels.names(log):
        position = channels.position_of(log, channel)
        if position is not None and position.seq < kept.floor:
            _keep_for_channel(planner, position.seq, kept)
    if kept.stretches:
        log.write_seq(FLOOR, max(kept.floor, log.read_seq(FLOOR) or 0))

    under_way = label_for(planner.newest_run())
    for folder in FOLDERS:
        for name in log.store.list(folder):
            seq = seq_of_own_file(folder, name)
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


class _Line(NamedTuple):
    """The commits from one restart's snapshot up to the next one's. Resumed runs belong to it."""

    seqs: range
    snapshots: list[Commit]
    num_commits: int

    @property
    def length(self) -> tuple[int, int]:
        return len(self.snapshots), self.num_commits


def _keep_longer_lines(planner: Planner, kept: _Kept) -> None:
    """Keep a crash loop, which writes a snapshot at each start, from pushing out the trained model.

    A line stays whole until a later one is longer, or until the newest meets the policy by itself.
    Of several with the same length, only the first and the last stay, so the log does not grow.
    """
    lines = _lines(planner)
    if len(lines[-1].snapshots) > 1 and kept.floor in lines[-1].seqs:
        return
    longest_first: list[_Line] = []  # those that no later line is longer than
    for line in lines:
        while longest_first and longest_first[-1].length < line.length:
            longest_first.pop()
        if len(longest_first) > 1 and longest_first[-2].length == line.length:
            longest_first.pop()
        longest_first.append(line)
    for line in longest_first:
        if line.seqs.start < kept.floor:
            # With the next line's snapshot, which tells this line's writer that it is fenced.
            _keep_stretch(planner, line.seqs.start, line.seqs.stop, kept)


def _lines(planner: Planner) -> list[_Line]:
    """Oldest first."""
    listing = planner.listing
    snapshots = reversed(list(planner.snapshots(up_to=listing.head)))
    groups = [list(group) for _, group in itertools.groupby(snapshots, lambda s: line_of(s.run_id))]
    starts = [group[0].seq for group in groups]
    lines = []
    for group, start, stop in zip(groups, starts, [*starts[1:], listing.head + 1], strict=True):
        count = bisect_left(listing.commits, stop) - bisect_left(listing.commits, start)
        lines.append(_Line(range(start, stop), group, count))
    return lines


def _keep_for_channel(planner: Planner, seq: int, kept: _Kept) -> None:
    last = _not_ending_a_run(planner, seq)
    first = next((snapshot.seq for snapshot in planner.snapshots(up_to=seq)), 0)
    _keep_stretch(planner, first, last, kept)


def _keep_stretch(planner: Planner, first: int, last: int, kept: _Kept) -> None:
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
    names = filter(_PROGRAM_NAME.fullmatch, log.store.list(PROGRAMS))
    unused = {f"{PROGRAMS}/{name}" for name in names}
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
            data = log.read_if_present(name, MAX_FILE_BYTES)
            if data is not None and checksum(data) in name:  # a user's file may be named alike
                log.store.remove(name)
