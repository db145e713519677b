"""What shortens or rewinds a log: retention, ``compact`` and ``rollback``."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import replace

from rowdelta.errors import ArgumentError, StreamError
from rowdelta.log.fold import fold, schema_of
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import FOLDERS, Commit, Listing, leading_seq
from rowdelta.log.staging import check_commit
from rowdelta.log.store import StorageOptions, Url
from rowdelta.types import Position


def compact(url: Url, keep_snapshots: int = 1, storage_options: StorageOptions = None) -> int:
    """Fold the log into a snapshot of its head, delete older history, and return the head's seq.

    It takes no new seq, so a live trainer and its replicas carry on undisturbed.

    Args:
        url: The log's directory or fsspec URL.
        keep_snapshots: History is kept from this many of the newest snapshots on.
        storage_options: Passed to fsspec.
    """
    if keep_snapshots < 1:
        raise ArgumentError(f"keep_snapshots must be at least 1, not {keep_snapshots}")
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    commits = _commits_up_to(log, listing, listing.head)
    with _writing(log):
        if len(commits) > 1:
            log.add_checkpoint(fold(log, commits, commits[-1].position))
        else:  # older history may only go if this snapshot is sound
            check_commit(log, commits[0], schema_of(commits[0]))
        prune(log, keep_snapshots)
    return listing.head


def rollback(url: Url, seq: int, storage_options: StorageOptions = None) -> int:
    """Publish the state at ``seq`` again, as a new run. Returns its seq. Fences a live trainer."""
    log = Log.at(url, storage_options)
    listing = log.nonempty_listing()
    seqs = listing.commits + listing.checkpoints
    if seq not in seqs:
        raise ArgumentError(
            f"seq {seq} is not in the log, which holds {min(seqs)} to {listing.head}"
        )
    commits = _commits_up_to(log, listing, seq)
    with _writing(log):
        snapshot = fold(log, commits, Position(uuid.uuid4().hex, listing.head + 1))
        # A live trainer has moved on meanwhile, and a snapshot can stand at any seq.
        snapshot = replace(snapshot, seq=log.listing().head + 1)
        log.append(snapshot)
    return snapshot.seq


def prune(log: Log, keep_snapshots: int) -> None:
    """Delete all that is older than the newest snapshots, if the log has that many."""
    listing = log.listing()
    kept: set[int] = set()
    in_use: set[str] = set()  # a rollback's files may be named after a seq below its own
    for snapshot in Planner(log, listing).snapshots(up_to=listing.head):
        kept.add(snapshot.seq)
        in_use.update(file.name for file in snapshot.files)
        if len(kept) == keep_snapshots:
            break
    if len(kept) < keep_snapshots:
        return
    for folder in FOLDERS:
        for name in log.store.list(folder):
            seq = leading_seq(name)
            if seq is not None and seq < min(kept) and name not in in_use:
                log.store.remove(f"{folder}/{name}")


def _commits_up_to(log: Log, listing: Listing, seq: int) -> tuple[Commit, ...]:
    plan = Planner(log, listing).plan(seq)
    if plan.obstacle is not None:
        raise plan.obstacle
    return plan.commits


@contextlib.contextmanager
def _writing(log: Log) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StreamError(f"cannot write to {log.url!r}: {error}") from error
