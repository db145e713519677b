"""``verify``: reads every file of a log, and reports what is missing or damaged."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.format import records
from rowdelta.log.format.digests import RowHashes, dense_digest, row_hashes
from rowdelta.log.format.records import (
    Commit,
    Digest,
    Digests,
    ProgramFile,
    TrainingState,
    digests_after,
)
from rowdelta.log.read import channels
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import check_row_counts, checked_files, chunk_key
from rowdelta.log.storage import programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.specs import Schema
from rowdelta.types import Position, check_rows


@dataclass
class Report:
    """What ``verify`` found.

    Attributes:
        head: The log's highest seq.
        files_checked: The number of records and data files read.
        problems: One sentence for each problem. The log is intact if there is none.
        strays: Files that no record names. They are harmless. Retention deletes rowdelta's own.
    """

    head: int
    files_checked: int = 0
    problems: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)


def verify(url: Url, storage_options: StorageOptions = None) -> Report:
    """Check a log's checksums and digests, that every row fits, and that no commit is missing.

    It holds a few files in memory at a time, and 8 bytes for each row of the model.

    Raises:
        FormatError: ``url`` is not a log, or has no commit. Damage is reported, and not raised.
    """
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    planner, report = Planner(log, listing), Report(listing.head)
    _check_commits(planner, report)
    commits = [commit for commit in planner.records.values() if isinstance(commit, Commit)]
    used = {file for commit in commits for file in commit.programs.values()}
    _check_programs(log, used, report)
    _check_channels(planner, report)

    named = {records.record_name(folder, seq) for seq, folder in listing.records()}
    named.update(records.data_name(file) for commit in commits for file in commit.all_files)
    named.update(map(records.program_name, used))
    for folder in (*records.FOLDERS, records.PROGRAMS):
        present = (f"{folder}/{name}" for name in log.names(folder))
        report.strays += [name for name in present if name not in named]
    return report


def _check_commits(planner: Planner, report: Report) -> None:
    verifier, state_verifier = _DigestVerifier(planner.log), _TrainingStateVerifier(planner.log)
    listed = planner.listing.as_written()
    previous_seq, _ = listed[0]
    previous: Commit | None = None
    digests: Digests | None = None  # after ``previous``
    schema: Schema | None = None

    for seq, folder in listed:
        commit = planner.record(seq, folder)
        if seq > previous_seq + 1:
            if not _may_follow_a_gap(planner, seq):
                gap = f"from seq {previous_seq + 1} to {seq - 1}"
                report.problems.append(f"the commits {gap} are missing")
            previous = schema = None
        previous_seq = seq
        if isinstance(commit, FormatError):
            report.problems.append(f"seq {seq}: {commit}")
            continue
        report.files_checked += 1 + len(commit.all_files)

        # After a first problem, a broken chain would only report it again.
        start = None if previous is None else previous.position
        if not report.problems and planner.plan(seq, start).obstacle is not None:
            name = records.record_name(folder, seq)
            report.problems.append(f"no snapshot or delta leads up to {name}")
        before = digests if commit.position == start else None  # for a checkpoint, its commit's
        names = before.differing(commit.digests) if before and commit.digests else []
        if previous is not None and commit.position == start:
            names += _state_digests(previous).differing(_state_digests(commit))
        if names:
            report.problems.append(f"seq {seq}: its checkpoint has other values of {names}")
        previous = commit
        digests = digests_after([commit], digests if commit.follows(start) else None)
        if commit.model is not None:
            schema = commit.model
        try:
            verifier.check(commit, schema, digests)
        except (FormatError, DeltaError) as error:
            report.problems.append(f"seq {seq}: {error}")
        try:
            state_verifier.check(commit)
        except (FormatError, DeltaError) as error:
            report.problems.append(f"seq {seq}, in its training state: {error}")


def _state_digests(commit: Commit) -> Digests:
    return Digests({}, {}) if commit.training_state is None else commit.training_state.digests


def _may_follow_a_gap(planner: Planner, seq: int) -> bool:
    """Return whether a takeover that skipped seqs, or retention, explains a gap before ``seq``."""
    commit = planner.record(seq)
    if isinstance(commit, Commit) and commit.skips_seqs:
        return True
    has_snapshot = any(planner.snapshots(up_to=seq, above=seq - 1))
    return has_snapshot and seq <= planner.log.floor()


def _check_programs(log: Log, files: set[ProgramFile], report: Report) -> None:
    for file in sorted(files, key=records.program_name):
        report.files_checked += 1
        try:
            programs.read(log, file)
        except FormatError as error:
            report.problems.append(str(error))


def _check_channels(planner: Planner, report: Report) -> None:
    for channel in channels.names(planner.log):
        report.files_checked += 1
        try:
            position = channels.position_of(planner.log, channel)
            if position is not None and planner.way_to(position.seq)[-1].position != position:
                raise FormatError(f"the log has another run at seq {position.seq}")
        except FormatError as error:
            report.problems.append(f"channel {channel!r}: {error}")


class _DigestVerifier:
    """Recomputes each state's digests from the data files, given the commits in log order."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._position: Position | None = None  # whose state the hashes describe
        self._tables: dict[str, RowHashes] = {}
        self._dense: dict[str, Digest] = {}

    def check(self, commit: Commit, schema: Schema | None, recorded: Digests | None) -> None:
        """Raise unless the commit is intact, fits ``schema``, and leads to ``recorded``.

        The digests are checked only if an unbroken chain from a snapshot has been seen.
        """
        if schema is None:  # with no model to check it against, the checksums still count
            (files,) = download(self._log, [commit])
            for _ in files:
                pass
            return
        is_known = commit.kind == "snapshot" or commit.follows(self._position)
        self._position = None
        if not is_known:
            for _ in checked_files(self._log, commit, schema):
                pass
            return
        if commit.kind == "snapshot":
            self._tables, self._dense = {}, {}
            check_row_counts(commit, schema)
            for fqn, (rows, _) in schema.tables.items():
                self._tables[fqn] = RowHashes(np.zeros(rows, np.int64), torch.float32)
        _hash_files(checked_files(self._log, commit, schema), self._tables, self._dense)
        tables = {fqn: hashes.digest for fqn, hashes in self._tables.items()}
        records.check_digests(commit.seq, recorded, Digests(tables, self._dense))
        self._position = commit.position


class _TrainingStateVerifier:
    """Does as ``_DigestVerifier`` does, for the training state, whose tables come and go."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._position: Position | None = None  # whose state the hashes describe
        self._tables: dict[str, RowHashes] = {}
        self._dense: dict[str, Digest] = {}

    def check(self, commit: Commit) -> None:
        state = commit.training_state
        is_known = commit.kind == "snapshot" or commit.follows(self._position)
        self._position = None
        if state is None or commit.kind == "snapshot":
            self._tables, self._dense = {}, {}
        if state is not None:
            self._check_files(replace(commit, files=state.files), state, is_known)
        if is_known:
            self._position = commit.position

    def _check_files(self, commit: Commit, state: TrainingState, is_known: bool) -> None:
        (files,) = download(self._log, [commit])
        if not is_known:
            for _ in files:
                pass
            return
        whole = {name: shape for name, shape in state.tables.items() if name in state.whole_tables}
        check_row_counts(commit, Schema(whole, {}))
        for name, (rows, dim) in state.tables.items():
            if name in whole:
                self._tables[name] = RowHashes(np.zeros(rows, np.int64), torch.float32)
            elif name not in self._tables or len(self._tables[name].hashes) != rows:
                raise DeltaError(f"no commit holds all {rows} x {dim} values of {name!r}")
        self._tables = {name: self._tables[name] for name in state.tables}
        _hash_files(_with_checked_rows(files, Schema(state.tables, {})), self._tables, self._dense)
        self._dense = {name: d for name, d in self._dense.items() if name in state.digests.dense}
        tables = {name: hashes.digest for name, hashes in self._tables.items()}
        records.check_state_digests(commit, Digests(tables, self._dense))


def _with_checked_rows(files: Files, schema: Schema) -> Files:
    for file in files:
        for name, rows in file.tables.items():
            check_rows(name, rows, schema)
        yield file


def _hash_files(files: Files, tables: dict[str, RowHashes], dense: dict[str, Digest]) -> None:
    """Update the hashes with the files of one commit."""
    begun: set[tuple[str, str]] = set()  # the chunks of which a column shard has been seen
    for file in files:
        dense.update((name, dense_digest(tensor)) for name, tensor in file.dense.items())
        for fqn, rows in file.tables.items():
            table, ids, hashes = tables[fqn], rows.ids.numpy(), row_hashes(rows)
            if rows.columns is not None:
                chunk = chunk_key(fqn, rows)
                if chunk in begun:
                    hashes += table.hashes[ids]
                begun.add(chunk)
            table.update(ids, hashes)
