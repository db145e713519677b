"""What shortens or rewinds a log: ``compact`` and ``rollback``."""

import logging
import time
from dataclasses import replace

from rowdelta._utils.arguments import check_flag, check_seconds, checked_count
from rowdelta.log.admin.retention import Retention, prune
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format.digests import Tally
from rowdelta.log.format.records import (
    CHECKPOINTS,
    COMMITS,
    Commit,
    data_name,
    new_run_id,
    record_name,
)
from rowdelta.log.read.fold import check_digests, fold, schema_of
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import checked_contents
from rowdelta.log.storage import fencing, programs
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.types import Position

logger = logging.getLogger(__name__)


def compact(
    url: Url,
    keep_snapshots: int = 1,
    storage_options: StorageOptions = None,
    *,
    keep_seconds: float | None = None,
) -> int:
    """Fold the log into a snapshot of its head, delete older history, and return the head's seq.

    It takes no new seq, so a live trainer and its replicas carry on undisturbed. Nothing is deleted
    unless the snapshot matches the head's digests, and nothing that a channel needs.

    Args:
        url: The log's directory or fsspec URL.
        keep_snapshots: History is kept from this many of the newest snapshots on.
        storage_options: Passed to fsspec.
        keep_seconds: So is every state that has been the head within this time.
    """
    keep_snapshots = checked_count("keep_snapshots", keep_snapshots)
    if keep_seconds is not None:
        check_seconds("keep_seconds", keep_seconds, allow_zero=True)
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    commits = Planner(log, listing).way_to(listing.head)
    with log.writing():
        if len(commits) > 1:
            add_checkpoint(log, fold(log, commits, commits[-1].position))
        else:
            _check_snapshot(log, commits[0])
        prune(log, Retention(keep_snapshots, keep_seconds))
    return listing.head


def rollback(
    url: Url, seq: int, storage_options: StorageOptions = None, *, allow_unfenced: bool = False
) -> int:
    """Publish the state at ``seq`` again, as a new run. Returns its seq. Fences a live trainer.

    The new commit has the programs and the metadata of the old one. No channel moves.

    Args:
        url: The log's directory or fsspec URL.
        seq: A commit that the log still holds.
        storage_options: Passed to fsspec.
        allow_unfenced: Accept a store that cannot fence the trainer. Stop the trainer first.
    """
    seq = checked_count("seq", seq)
    check_flag("allow_unfenced", allow_unfenced)
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    listing.check_holds(seq)
    commits = Planner(log, listing).way_to(seq)
    its_programs = {file: programs.read(log, file) for file in commits[-1].programs.values()}
    takeover = Takeover.begin(log)
    with log.writing():
        if not allow_unfenced:
            fencing.check_client(log.store)
            fencing.check_server(log.store)
        snapshot = fold(log, commits, Position(new_run_id(), takeover.head + 1), takeover.label)
        snapshot = takeover.commit(log, replace(snapshot, rolls_back_to=seq, time=time.time()))
        for file, data in its_programs.items():  # retention may have taken them meanwhile
            programs.ensure(log, file, data)
    logger.info("%r: seq %d holds the state of seq %d", log.url, snapshot.seq, seq)
    return snapshot.seq


def add_checkpoint(log: Log, snapshot: Commit) -> bool:
    """Put a fold beside its commit. False if that has gone while it was made. Safe to repeat."""
    commit = log.record_if_present(snapshot.seq)
    if commit is None or commit.position != snapshot.position:
        for file in snapshot.files:
            log.store.remove(data_name(file))
        return False
    log.add_checkpoint(snapshot)
    if log.stamp(record_name(COMMITS, snapshot.seq)) is None:  # retention takes its files too
        log.store.remove(record_name(CHECKPOINTS, snapshot.seq))
        return False
    return True


def _check_snapshot(log: Log, snapshot: Commit) -> None:
    schema = schema_of(snapshot)
    tally = Tally(schema.tables)
    for contents in checked_contents(log, snapshot, schema):
        tally.add(contents.tables, contents.dense)
    check_digests(snapshot.seq, snapshot.digests, tally.digests())
