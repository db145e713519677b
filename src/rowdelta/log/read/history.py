"""``read_log``: every commit of a log in turn."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from rowdelta._utils.arguments import check_flag, check_type, checked_count
from rowdelta.errors import ArgumentError, DeltaError, FormatError, VersionError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit, schema_of
from rowdelta.log.read.feed import Feed
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import stream_commits
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.specs import Schema
from rowdelta.types import Delta, Position

logger = logging.getLogger(__name__)


def read_log(
    url: Url,
    since: int | Position = 0,
    tables: Sequence[str] | None = None,
    storage_options: StorageOptions = None,
    evictions: bool = False,
) -> Iterator[Delta]:
    """Iterate over the commits after ``since``, in order, up to the head as it is now.

    A delta commit gives one ``Delta``, and a snapshot one for each chunk. Commits that have been
    deleted or are damaged are replaced by the next snapshot.

    Args:
        url: The log's directory or fsspec URL.
        since: The seq that the caller has reached, or 0. Pass its ``Position`` instead to also
            notice that the log was started anew.
        tables: Fetch only the tables with these fqns, and no dense tensor.
        storage_options: Passed to fsspec.
        evictions: Download the managed-collision tables as of ``since``, so that each Delta can say
            which raw ids it evicts. Otherwise that is known only when reading from 0, or after a
            snapshot.

    Raises:
        FormatError: The log is empty, or no snapshot follows a missing or damaged commit.
    """
    check_flag("evictions", evictions)
    if not isinstance(since, Position):
        since = checked_count("since", since, least=0)
    wanted = _checked_tables(tables)
    log = Log.at(url, storage_options)
    planner = Planner(log, log.nonempty_listing())
    start = _start_position(planner, since)
    feed = Feed(log, _callers_position(planner, since, start), evictions)
    return _read_from(start, planner, wanted, feed)


def _checked_tables(tables: Sequence[str] | None) -> frozenset[str] | None:
    if tables is None:
        return None
    if isinstance(tables, str) or not isinstance(tables, Iterable):
        raise ArgumentError(f"tables must be a list of fqns, not {tables!r}")
    fqns = list(tables)
    for fqn in fqns:
        check_type("each of tables", fqn, str, "an fqn")
    return frozenset(fqns)


def _start_position(planner: Planner, since: int | Position) -> Position:
    """Return the position to read on from. Its run is "" if only a snapshot can come next."""
    head = planner.listing.head
    if isinstance(since, Position):
        record = planner.record(since.seq)
        is_elsewhere = isinstance(record, Commit) and record.position != since
        return Position("", 0) if is_elsewhere or since.seq > head else since
    if since > head:
        raise ArgumentError(f"since is {since}, but {planner.log.url!r} ends at seq {head}")
    following = planner.record(since + 1) if since < head else None
    if since and isinstance(following, Commit) and following.kind == "delta":
        return following.base
    return Position("", since)


def _callers_position(planner: Planner, since: int | Position, start: Position) -> Position | None:
    """Return the position of the caller's state, or None if it has no state."""
    if isinstance(since, Position):
        return since if since.seq else None
    if not since:
        return None
    record = planner.record(since)
    return record.position if isinstance(record, Commit) else start


def _read_from(
    position: Position, planner: Planner, tables: frozenset[str] | None, feed: Feed
) -> Iterator[Delta]:
    """Yield the Deltas of every commit after ``position``. It takes no shortcut by checkpoint."""
    log, head = planner.log, planner.listing.head
    while position.seq < head:  # each round gets further, or rejects a commit
        commits = planner.next_commits(position, head)
        projection = _projection(planner, planner.schema_for(commits[0]), tables)
        for reader in stream_commits(log, commits, projection.source, projection.table_subset):
            commit = reader.commit
            try:
                yield from feed.deltas(commit, reader, projection)
            except VersionError:
                raise
            except (FormatError, DeltaError) as error:
                logger.warning("%r: seq %d is unusable: %s", log.url, commit.seq, error)
                planner.reject(commit, error)
                if commit.kind == "snapshot":  # the caller may hold a part of it
                    position = Position("", position.seq)
                break
            position = commit.position


def _projection(planner: Planner, schema: Schema, tables: frozenset[str] | None) -> Projection:
    """Select ``tables`` of a model. An older model may lack a table that the newest one has."""
    if tables is None:
        return Projection.whole(schema)
    if unknown := tables - schema.tables.keys():
        newest = schema_of(planner.way_to(planner.listing.head)[0])
        if unknown := unknown - newest.tables.keys():
            raise ArgumentError(
                f"{planner.log.url!r} has no table {min(unknown)!r}; it has {sorted(newest.tables)}"
            )
    return Projection(schema, {fqn: fqn for fqn in schema.tables if fqn in tables}, {})
