"""``verify``: reads every file of a log, and reports what a replica would trip over."""

from dataclasses import dataclass, field

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import FOLDERS, Commit, data_name, record_name
from rowdelta.log.replay import Replay
from rowdelta.log.store import StorageOptions, Url
from rowdelta.specs import Schema


@dataclass
class Report:
    """What ``verify`` found.

    Attributes:
        head: The log's highest seq.
        files_checked: The number of records and data files read.
        problems: One sentence for each. The log is intact if there is none.
        strays: Files that no record names. They are harmless, and retention deletes them.
    """

    head: int
    files_checked: int = 0
    problems: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)


def verify(url: Url, storage_options: StorageOptions = None) -> Report:
    """Check every checksum and digest, that every row fits its table, and that no link is missing.

    It holds one file at a time, and 8 bytes for each row of the model.
    """
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    planner, replay, report = Planner(log, listing), Replay(log), Report(listing.head)
    records = listing.as_written()
    named = {record_name(folder, seq) for seq, folder in records}
    previous_seq, _ = records[0]
    previous: Commit | None = None
    schema: Schema | None = None

    for seq, folder in records:
        commit = planner.record(seq, folder)
        has_leapt = isinstance(commit, Commit) and commit.skips_seqs
        if seq > previous_seq + 1 and not has_leapt:
            gap = f"from seq {previous_seq + 1} to {seq - 1}"
            report.problems.append(f"the commits {gap} are missing")
        previous_seq = seq
        if isinstance(commit, FormatError):
            report.problems.append(f"seq {seq}: {commit}")
            continue
        named.update(data_name(file) for file in commit.files)
        report.files_checked += 1 + len(commit.files)

        # After a first problem, a broken chain would only be its echo.
        start = None if previous is None else previous.position
        if not report.problems and planner.plan(seq, start).obstacle is not None:
            report.problems.append(f"no snapshot or delta leads up to {record_name(folder, seq)}")
        if previous is not None and (names := _disagreement(previous, commit)):
            report.problems.append(f"seq {seq}: its checkpoint has other values of {names}")
        previous = commit
        if commit.model is not None:
            schema = commit.model
        try:
            _check_data(log, replay, commit, schema)
        except (FormatError, DeltaError) as error:
            report.problems.append(f"seq {seq}: {error}")

    for folder in FOLDERS:
        present = (f"{folder}/{name}" for name in log.names(folder))
        report.strays += [name for name in present if name not in named]
    return report


def _disagreement(first: Commit, second: Commit) -> list[str]:
    """One position is one state: the names for which two records of it say otherwise."""
    if first.position != second.position or first.digests is None or second.digests is None:
        return []
    return first.digests.differing(second.digests)


def _check_data(log: Log, replay: Replay, commit: Commit, schema: Schema | None) -> None:
    if schema is not None:
        replay.check(commit, schema)
        return
    for _ in log.contents(commit):  # with no model to hold it to, the checksums still count
        pass
