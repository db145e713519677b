"""``compact`` and ``rollback``, which both fold a log's history into a new snapshot."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import tenacity

from rowdelta._utils.arguments import check_flag, checked_count
from rowdelta.errors import ArgumentError
from rowdelta.log.admin.retention import Retention, prune
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format import records
from rowdelta.log.format.codec import FileHeader, lossiest
from rowdelta.log.format.digests import DigestBuilder
from rowdelta.log.format.records import (
    CHECKPOINTS,
    COMMITS,
    Commit,
    Digests,
    Wire,
    record_name,
    schema_of,
)
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.read.fold import as_snapshot, write_fold, write_training_state_fold
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import checked_files
from rowdelta.log.read.training_state import state_commits
from rowdelta.log.storage import fencing, programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.types import Position

logger = logging.getLogger(__name__)

# For the writes from a rollback's record on. A failure would leave the user unsure if it happened.
_retry = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(OSError),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_exponential(multiplier=0.1),
    reraise=True,
)


def compact(
    url: Url,
    keep_snapshots: int = 1,
    storage_options: StorageOptions = None,
    *,
    keep_seconds: float | None = None,
) -> int:
    """Fold the log into a snapshot of its head, delete older history, and return the head's seq.

    It takes no new seq, so a live trainer and its replicas carry on undisturbed. What a channel
    needs is never deleted.

    Args:
        url: The log's directory or fsspec URL.
        keep_snapshots: Keep this many of the newest snapshots or checkpoints, and all later
            commits.
        storage_options: Passed to fsspec.
        keep_seconds: Also keep every state that was the newest during this many seconds.

    Raises:
        FormatError: The head cannot be read, or does not match its digests. Nothing is deleted.
    """
    retention = Retention(checked_count("keep_snapshots", keep_snapshots), keep_seconds)
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    commits = Planner(log, listing).way_to(listing.head)
    with log.writing():
        if len(commits) > 1:
            add_checkpoint(log, _fold(log, commits, commits[-1].position))
        else:
            _check_snapshot(log, commits[0])
        prune(log, retention)
    return listing.head


def rollback(
    url: Url, seq: int, storage_options: StorageOptions = None, *, allow_unfenced: bool = False
) -> int:
    """Publish the state at ``seq`` again as a new run, and return the new commit's seq.

    This fences a live trainer. The new commit has the programs, the metadata and the training state
    of the old one. No channel moves.

    Args:
        url: The log's directory or fsspec URL.
        seq: A commit that the log still holds.
        storage_options: Passed to fsspec.
        allow_unfenced: Accept a store that cannot fence the trainer. Stop the trainer first.

    Raises:
        ArgumentError: The log does not hold ``seq``, a trainer could not restart from that commit,
            or the store cannot fence.
        FormatError: A file that the state needs is missing or damaged.
    """
    seq = checked_count("seq", seq)
    check_flag("allow_unfenced", allow_unfenced)
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    listing.check_holds(seq)
    commits = Planner(log, listing).way_to(seq)
    if (state := commits[-1].training_state) is not None and state.restart_at is not None:
        raise ArgumentError(
            f"close() has published seq {seq}, which has later steps than its metadata says, so a "
            f"trainer would repeat them. Roll back to seq {state.restart_at.seq} instead."
        )
    its_programs = {file: programs.read(log, file) for file in commits[-1].programs.values()}
    takeover = Takeover.begin(log)
    with log.writing():
        if not allow_unfenced:
            fencing.check_client(log.store)
            fencing.check_server(log.store)
        position = Position(records.new_run_id(), takeover.head + 1)
        snapshot = _fold(log, commits, position, takeover.label)
        snapshot = replace(snapshot, rolls_back_to=seq, time=time.time())
        snapshot = _retry(takeover.commit, log, snapshot)
        for file, data in its_programs.items():  # retention may have deleted them meanwhile
            _retry(programs.ensure, log, file, data)
    logger.info("%r: seq %d holds the state of seq %d", log.url, snapshot.seq, seq)
    return snapshot.seq


def rollback_at_head(log: Log) -> Commit | None:
    """Return the rollback at the head, if any, looking past deltas that change nothing."""
    planner = Planner(log, log.listing())
    for seq, folder in reversed(planner.listing.as_written()):
        commit = planner.record(seq, folder)
        if not isinstance(commit, Commit):
            continue
        if commit.rolls_back_to is not None and commit.digests is not None:
            return commit
        if folder == COMMITS and (commit.kind == "snapshot" or commit.files):
            return None
    return None


def add_checkpoint(log: Log, snapshot: Commit) -> bool:
    """Add a checkpoint, or return False if its commit has gone meanwhile. Safe to repeat."""
    commit = log.record_if_present(snapshot.seq)
    if commit is None or commit.position != snapshot.position:
        for file in snapshot.all_files:
            log.store.remove(records.data_name(file))
        return False
    log.add_checkpoint(snapshot)
    if log.stamp(record_name(COMMITS, snapshot.seq)) is None:  # retention has just deleted it
        log.store.remove(record_name(CHECKPOINTS, snapshot.seq))
        return False
    return True


def _fold(log: Log, commits: Sequence[Commit], position: Position, label: str = "") -> Commit:
    """Write the state after ``commits`` to data files, and return a snapshot record for them.

    The record is not in the log yet. Raises FormatError unless the state has the recorded digests.
    """
    schema = schema_of(commits[0])
    wire = lossiest(_wire_of(log, commit) for commit in commits)
    last = commits[-1]
    version = records.format_for(last.training_state is not None)
    header = FileHeader(schema.fingerprint, *position, wire, format_version=version)
    writer, state_writer = (DataFileWriter(log.store, header, label=label) for _ in range(2))
    try:
        found, recorded = write_fold(log, commits, writer), records.digests_after(commits)
        records.check_digests(last.seq, recorded, found)
        files = writer.finish()
        records.check_state_digests(last, write_training_state_fold(log, commits, state_writer))
    except Exception:
        writer.delete()
        state_writer.delete()
        raise
    snapshot = as_snapshot(commits, schema, files, state_writer.finish(), recorded or found, wire)
    return replace(snapshot, run_id=position.run_id, seq=position.seq)


def _wire_of(log: Log, commit: Commit) -> Wire:
    if commit.wire is not None:
        return commit.wire
    (files,) = download(log, [replace(commit, files=commit.files[:1])])  # format 1: see a header
    return lossiest(file.header.wire for file in files)


def _check_snapshot(log: Log, snapshot: Commit) -> None:
    schema = schema_of(snapshot)
    found = _digests_of(checked_files(log, snapshot, schema), schema.tables)
    records.check_digests(snapshot.seq, snapshot.digests, found)
    if (state := snapshot.training_state) is not None:
        (files,) = download(log, state_commits([snapshot]))
        records.check_digests(snapshot.seq, state.digests, _digests_of(files, state.tables))


def _digests_of(files: Files, tables: Iterable[str]) -> Digests:
    builder = DigestBuilder(tables)
    for file in files:
        for fqn, rows in file.tables.items():
            builder.add_rows(fqn, rows)
        builder.add_dense(file.dense)
    return builder.digests()
