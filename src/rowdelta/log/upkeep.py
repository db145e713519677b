"""What shortens or rewinds a log: retention, ``compact`` and ``rollback``."""

import contextlib
import logging
import uuid
from collections.abc import Iterator

from rowdelta.arguments import checked_count
from rowdelta.errors import ArgumentError, StreamError
from rowdelta.log.digests import Tally
from rowdelta.log.fold import check_digests, fold, schema_of
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import CHECKPOINTS, FOLDERS, Commit, leading_seq, record_name
from rowdelta.log.staging import checked_contents
from rowdelta.log.store import StorageOptions, Url
from rowdelta.log.takeover import Takeover, label_for
from rowdelta.types import Position

logger = logging.getLogger(__name__)


def compact(url: Url, keep_snapshots: int = 1, storage_options: StorageOptions = None) -> int:
    """Fold the log into a snapshot of its head, delete older history, and return the head's seq.

    It takes no new seq, so a live trainer and its replicas carry on undisturbed. Nothing is deleted
    unless the snapshot matches the head's digests.

    Args:
        url: The log's directory or fsspec URL.
        keep_snapshots: History is kept from this many of the newest snapshots on.
        storage_options: Passed to fsspec.
    """
    keep_snapshots = checked_count("keep_snapshots", keep_snapshots)
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    commits = _commits_up_to(Planner(log, listing), listing.head)
    with _writing(log):
        if len(commits) > 1:
            _add_checkpoint(log, fold(log, commits, commits[-1].position))
        else:
            _check_snapshot(log, commits[0])
        prune(log, keep_snapshots)
    return listing.head


def rollback(url: Url, seq: int, storage_options: StorageOptions = None) -> int:
    """Publish the state at ``seq`` again, as a new run. Returns its seq. Fences a live trainer."""
    seq = checked_count("seq", seq)
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    seqs = listing.commits + listing.checkpoints
    if seq not in seqs:
        raise ArgumentError(
            f"seq {seq} is not in the log, which holds {min(seqs)} to {listing.head}"
        )
    commits = _commits_up_to(Planner(log, listing), seq)
    takeover = Takeover.begin(log)
    with _writing(log):
        position = Position(uuid.uuid4().hex, takeover.head + 1)
        snapshot = takeover.commit(log, fold(log, commits, position, takeover.label))
    logger.info("%r: seq %d holds the state of seq %d", log.url, snapshot.seq, seq)
    return snapshot.seq


def prune(log: Log, keep_snapshots: int) -> None:
    """Delete all that is older than the newest snapshots, if the log has that many."""
    listing = log.listing()
    planner = Planner(log, listing)
    kept: set[int] = set()
    in_use: set[str] = set()  # a takeover's files may be named after a seq below its own
    for snapshot in planner.snapshots(up_to=listing.head):
        kept.add(snapshot.seq)
        in_use.update(file.name for file in snapshot.files)
        if len(kept) == keep_snapshots:
            break
    if len(kept) < keep_snapshots:
        return
    under_way = label_for(planner.newest_run())
    for folder in FOLDERS:
        for name in log.store.list(folder):
            seq = leading_seq(name)
            is_old = seq is not None and seq < min(kept)
            if is_old and name not in in_use and under_way not in name:
                log.store.remove(f"{folder}/{name}")
    logger.info("%r: deleted the history before seq %d", log.url, min(kept))


def _commits_up_to(planner: Planner, seq: int) -> tuple[Commit, ...]:
    plan = planner.plan(seq)
    if plan.obstacle is not None:
        raise plan.obstacle
    return plan.commits


def _check_snapshot(log: Log, snapshot: Commit) -> None:
    schema = schema_of(snapshot)
    tally = Tally(schema.tables)
    for contents in checked_contents(log, snapshot, schema):
        tally.add_dense(contents.dense)
        for fqn, rows in contents.tables.items():
            tally.add_rows(fqn, rows)
    check_digests(snapshot, tally.digests())


def _add_checkpoint(log: Log, snapshot: Commit) -> None:
    log.add_checkpoint(snapshot)
    commits = log.listing().commits
    if commits and commits[0] > snapshot.seq:  # retention has passed it, and takes its files too
        log.store.remove(record_name(CHECKPOINTS, snapshot.seq))


@contextlib.contextmanager
def _writing(log: Log) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StreamError(f"cannot write to {log.url!r}: {error}") from error
