"""``verify``: reads every file of a log, and reports what a replica would trip over."""

from dataclasses import dataclass, field

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.admin.replay import Replay
from rowdelta.log.format.records import (
    FLOOR,
    FOLDERS,
    PROGRAMS,
    Commit,
    Digests,
    ProgramFile,
    data_name,
    digests_after,
    program_name,
    record_name,
)
from rowdelta.log.read import channels
from rowdelta.log.read.downloads import download
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage import programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.specs import Schema


@dataclass
class Report:
    """What ``verify`` found.

    Attributes:
        head: The log's highest seq.
        files_checked: The number of records and data files read.
        problems: One sentence for each. The log is intact if there is none.
        strays: Files that no record names. They are harmless. Retention deletes rowdelta's own.
    """

    head: int
    files_checked: int = 0
    problems: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)


def verify(url: Url, storage_options: StorageOptions = None) -> Report:
    """Check every checksum and digest, that every row fits its table, and that no link is missing.

    It holds a few files at a time, and 8 bytes for each row of the model.
    """
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    planner, report = Planner(log, listing), Report(listing.head)
    _check_commits(log, planner, report)
    commits = [commit for commit in planner.records.values() if isinstance(commit, Commit)]
    used = {file for commit in commits for file in commit.programs.values()}
    _check_programs(log, used, report)
    _check_channels(log, planner, report)

    named = {record_name(folder, seq) for seq, folder in listing.records()}
    named.update(data_name(file) for commit in commits for file in commit.files)
    named.update(map(program_name, used))
    for folder in (*FOLDERS, PROGRAMS):
        present = (f"{folder}/{name}" for name in log.names(folder))
        report.strays += [name for name in present if name not in named]
    return report


def _check_commits(log: Log, planner: Planner, report: Report) -> None:
    replay, records = Replay(log), planner.listing.as_written()
    previous_seq, _ = records[0]
    previous: Commit | None = None
    digests: Digests | None = None  # after ``previous``
    schema: Schema | None = None

    for seq, folder in records:
        commit = planner.record(seq, folder)
        if seq > previous_seq + 1 and not _may_follow_a_gap(log, planner, seq):
            gap = f"from seq {previous_seq + 1} to {seq - 1}"
            report.problems.append(f"the commits {gap} are missing")
        if seq > previous_seq + 1:
            previous = schema = None
        previous_seq = seq
        if isinstance(commit, FormatError):
            report.problems.append(f"seq {seq}: {commit}")
            continue
        report.files_checked += 1 + len(commit.files)

        # After a first problem, a broken chain would only be its echo.
        start = None if previous is None else previous.position
        if not report.problems and planner.plan(seq, start).obstacle is not None:
            report.problems.append(f"no snapshot or delta leads up to {record_name(folder, seq)}")
        if commit.position == start and (names := _disagreement(digests, commit.digests)):
            report.problems.append(f"seq {seq}: its checkpoint has other values of {names}")
        previous, digests = (
            commit,
            digests_after([commit], digests if commit.follows(start) else None),
        )
        if commit.model is not None:
            schema = commit.model
        try:
            _check_data(log, replay, commit, schema)
        except (FormatError, DeltaError) as error:
            report.problems.append(f"seq {seq}: {error}")


def _may_follow_a_gap(log: Log, planner: Planner, seq: int) -> bool:
    """A takeover may leap, and retention leaves a gap after each older stretch that it keeps."""
    commit = planner.record(seq)
    if isinstance(commit, Commit) and commit.skips_seqs:
        return True
    has_snapshot = any(planner.snapshots(up_to=seq, above=seq - 1))
    return has_snapshot and seq <= (log.read_seq(FLOOR) or 0)


def _disagreement(first: Digests | None, second: Digests | None) -> list[str]:
    """One position is one state: the names for which two accounts of it say otherwise."""
    return [] if first is None or second is None else first.differing(second)


def _check_data(log: Log, replay: Replay, commit: Commit, schema: Schema | None) -> None:
    if schema is not None:
        replay.check(commit, schema)
        return
    (files,) = download(log, [commit])
    for _ in files:  # with no model to hold it to, the checksums still count
        pass


def _check_programs(log: Log, files: set[ProgramFile], report: Report) -> None:
    for file in sorted(files, key=program_name):
        report.files_checked += 1
        try:
            programs.read(log, file)
        except FormatError as error:
            report.problems.append(str(error))


def _check_channels(log: Log, planner: Planner, report: Report) -> None:
    for channel in channels.names(log):
        report.files_checked += 1
        try:
            position = channels.position_of(log, channel)
            if position is not None and planner.way_to(position.seq)[-1].position != position:
                raise FormatError(f"the log has another run at seq {position.seq}")
        except FormatError as error:
            report.problems.append(f"channel {channel!r}: {error}")
