"""Deletes the history that no retention limit, channel or restarting trainer needs."""

import itertools
import logging
import re
import time
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from rowdelta._utils.arguments import check_seconds
from rowdelta.errors import FormatError
from rowdelta.log.admin.takeover import label_for
from rowdelta.log.format import records
from rowdelta.log.format.records import PROGRAMS, Commit, lineage_of, program_name
from rowdelta.log.read import channels
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.training_state import restart_seq
from rowdelta.log.storage.log import Log

logger = logging.getLogger(__name__)

_PROGRAM_NAME = re.compile(r"[0-9a-f]{32}\.pt2")


@dataclass(frozen=True)
class Retention:
    """The limits on a log's history. What either asks for is kept, and with neither, all is."""

    snapshots: int | None = None  # keep this many snapshots or checkpoints, and all later commits
    seconds: float | None = None  # keep every state that was the newest during this many seconds
    outlasts_restarts: bool = False  # also keep the runs that restarts would otherwise push out

    def __post_init__(self) -> None:
        if self.seconds is not None:
            check_seconds("keep_seconds", self.seconds, allow_zero=True)

    @property
    def keeps_all(self) -> bool:
        return self.snapshots is None and self.seconds is None


@dataclass
class _KeptHistory:
    """The seqs that stay: all from ``floor`` on, and some ranges below it."""

    floor: int
    ranges: list[range] = field(default_factory=list)
    files: set[str] = field(default_factory=set)  # a takeover's may be named after a lower seq

    def has(self, seq: int) -> bool:
        return seq >= self.floor or any(seq in seqs for seqs in self.ranges)


def prune(log: Log, retention: Retention) -> None:
    """Delete old records, data files and programs, and never a file that rowdelta did not name.

    Raises:
        FormatError: A channel is damaged, so what it needs is unknown.
        OSError: The store has failed.
    """
    if retention.keeps_all:
        return
    planner = Planner(log, log.listing())
    kept = _by_policy(planner, retention)
    if kept is None:
        return
    if retention.outlasts_restarts:
        _keep_longer_lineages(planner, kept)
    needed = {restart_seq(planner)}
    for channel in channels.names(log):
        needed.update(position.seq for position in channels.positions_of(log, channel))
    for needed_seq in needed:
        if needed_seq < kept.floor:
            _keep_way_to(planner, needed_seq, kept)
    if kept.ranges:
        log.raise_floor(kept.floor)

    takeover_label = label_for(planner.newest_run())
    for folder in records.FOLDERS:
        for name in log.store.list(folder):
            seq = records.seq_of_own_file(folder, name)
            is_old = seq is not None and not kept.has(seq)
            if is_old and name not in kept.files and takeover_label not in name:
                log.store.remove(f"{folder}/{name}")
    _prune_programs(log)
    logger.info("%r: deleted the history before seq %d", log.url, kept.floor)


def _by_policy(planner: Planner, retention: Retention) -> _KeptHistory | None:
    """Return what the limits keep, or None if nothing is old enough to delete."""
    seqs: set[int] = set()
    files: set[str] = set()
    for snapshot in planner.snapshots(up_to=planner.listing.head):
        seqs.add(snapshot.seq)
        files.update(file.name for file in snapshot.all_files)
        is_old = retention.seconds is None or snapshot.time <= time.time() - retention.seconds
        if is_old and len(seqs) >= (retention.snapshots or 1):
            return _KeptHistory(snapshot.seq, files=files)
    return None


class _Lineage(NamedTuple):
    """The commits from one restart's snapshot up to the next one's, including resumed runs."""

    seqs: range
    length: tuple[int, int]  # the number of its snapshots, and then of its commits


def _keep_longer_lineages(planner: Planner, kept: _KeptHistory) -> None:
    """Keep a crash loop, which writes a snapshot at each start, from pushing out the trained model.

    A lineage stays whole until a later one is longer, or until the newest meets the limits by
    itself. Of several with the same length, only the first and the last stay, so the log does not
    grow.
    """
    lineages = _lineages(planner)
    num_snapshots, _ = lineages[-1].length
    if num_snapshots > 1 and kept.floor in lineages[-1].seqs:
        return
    longest_first: list[_Lineage] = []  # those that no later lineage is longer than
    for lineage in lineages:
        while longest_first and longest_first[-1].length < lineage.length:
            longest_first.pop()
        if len(longest_first) > 1 and longest_first[-2].length == lineage.length:
            longest_first.pop()
        longest_first.append(lineage)
    for lineage in longest_first:
        if lineage.seqs.start < kept.floor:
            # With the next lineage's snapshot, which tells this lineage's writer that it is fenced.
            _keep_range(planner, lineage.seqs.start, lineage.seqs.stop, kept)


def _lineages(planner: Planner) -> list[_Lineage]:
    """Return the log's lineages, oldest first."""
    listing = planner.listing
    snapshots = reversed(list(planner.snapshots(up_to=listing.head)))
    groups = [
        list(group) for _, group in itertools.groupby(snapshots, lambda s: lineage_of(s.run_id))
    ]
    starts = [group[0].seq for group in groups]
    lineages = []
    for group, start, stop in zip(groups, starts, [*starts[1:], listing.head + 1], strict=True):
        count = bisect_left(listing.commits, stop) - bisect_left(listing.commits, start)
        lineages.append(_Lineage(range(start, stop), (len(group), count)))
    return lineages


def _keep_way_to(planner: Planner, seq: int, kept: _KeptHistory) -> None:
    last = _first_seq_within_a_run(planner, seq)
    first = next((snapshot.seq for snapshot in planner.snapshots(up_to=seq)), 0)
    _keep_range(planner, first, last, kept)


def _keep_range(planner: Planner, first: int, last: int, kept: _KeptHistory) -> None:
    kept.ranges.append(range(first, last + 1))
    for snapshot in planner.snapshots(up_to=last, above=first - 1):
        kept.files.update(file.name for file in snapshot.all_files)


def _first_seq_within_a_run(planner: Planner, seq: int) -> int:
    """Return the first seq from ``seq`` on that is not the last of its run.

    A kept range must not end with a run: a fenced writer that found its last commit, and a free seq
    after it, would carry on.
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
    """Delete the programs that no record names. Usually the head's record alone names all."""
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
    if Planner(log, log.listing()).newest_run() == planner.newest_run():  # no new run names one
        for name in unused:
            data = log.read_if_present(name, records.MAX_FILE_BYTES)
            if data is not None and records.checksum(data) in name:  # else it is a user's file
                log.store.remove(name)
