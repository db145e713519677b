"""``read_log``: every commit of a log in turn."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from rowdelta._utils.arguments import check_flag, check_type, checked_count
from rowdelta.errors import ArgumentError, DeltaError, FormatError, VersionError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.downloads import download
from rowdelta.log.read.feed import Feed
from rowdelta.log.read.fold import schema_of
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import StreamedCommit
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
    """The commits after ``since``, in order, up to the head as it is now.

    A delta commit is one ``Delta``, and a snapshot one for each chunk. Where commits have been
    deleted or are damaged, the next snapshot stands in for them. If there is none, it raises.

    Args:
        url: The log's directory or fsspec URL.
        since: The seq that the caller has reached, or 0. Given the position instead, it also
            notices that a log was started anew.
        tables: Fetch only the tables with these fqns, and no dense tensor.
        storage_options: Passed to fsspec.
        evictions: Download the managed-collision tables as of ``since``, so that each Delta can
            say which raw ids it evicts. Otherwise only those from 0, or after a snapshot, do.
    """
    check_flag("evictions", evictions)
    if not isinstance(since, Position):
        since = checked_count("since", since, least=0)
    wanted = _checked_tables(tables)
    log = Log.at(url, storage_options)
    planner = Planner(log, log.nonempty_listing())
    start = _start(log, planner, since)
    feed = Feed(log, _held(planner, since, start), evictions)
    return _History(log, planner, wanted, feed).after(start)


def _checked_tables(tables: Sequence[str] | None) -> frozenset[str] | None:
    if tables is None:
        return None
    if isinstance(tables, str) or not isinstance(tables, Iterable):
        raise ArgumentError(f"tables must be a list of fqns, not {tables!r}")
    fqns = list(tables)
    for fqn in fqns:
        check_type("each of tables", fqn, str, "an fqn")
    return frozenset(fqns)


def _start(log: Log, planner: Planner, since: int | Position) -> Position:
    """A position that no delta follows, unless the log has one that goes on from ``since``."""
    head = planner.listing.head
    if isinstance(since, Position):
        record = planner.record(since.seq)
        is_elsewhere = isinstance(record, Commit) and record.position != since
        return Position("", 0) if is_elsewhere or since.seq > head else since
    if since > head:
        raise ArgumentError(f"since is {since}, but {log.url!r} ends at seq {head}")
    following = planner.record(since + 1) if since < head else None
    if since and isinstance(following, Commit) and following.kind == "delta":
        return following.base
    return Position("", since)


def _held(planner: Planner, since: int | Position, start: Position) -> Position | None:
    """The position of the caller's state, if it has one."""
    if isinstance(since, Position):
        return since if since.seq else None
    if not since:
        return None
    record = planner.record(since)
    return record.position if isinstance(record, Commit) else start


class _History:
    """Goes through a log commit by commit, where a replica would take the shortest way."""

    def __init__(
        self, log: Log, planner: Planner, tables: frozenset[str] | None, feed: Feed
    ) -> None:
        self._log = log
        self._planner = planner
        self._tables = tables
        self._feed = feed
        self._position = Position("", 0)

    def after(self, start: Position) -> Iterator[Delta]:
        self._position = start
        head = self._planner.listing.head
        while self._position.seq < head:  # each round gets further, or rejects a commit
            commits = self._planner.next_stretch(self._position, head)
            yield from self._read(commits)

    def _read(self, commits: Sequence[Commit]) -> Iterator[Delta]:
        projection = self._projection(self._planner.schema_for(commits[0]))
        only = projection.table_subset
        for commit, files in zip(commits, download(self._log, commits, only), strict=True):
            try:
                source = StreamedCommit(self._log, commit, projection.source, only, files)
                yield from self._feed.deltas(commit, source, projection)
            except VersionError:
                raise
            except (FormatError, DeltaError) as error:
                logger.warning("%r: seq %d is unusable: %s", self._log.url, commit.seq, error)
                self._planner.reject(commit, error)
                if commit.kind == "snapshot":  # the caller may hold a part of it
                    self._position = Position("", self._position.seq)
                return
            self._position = commit.position

    def _projection(self, schema: Schema) -> Projection:
        """A table may be missing from the models before the newest: it was added later."""
        if self._tables is None:
            return Projection.whole(schema)
        if unknown := self._tables - schema.tables.keys():
            newest = schema_of(self._planner.way_to(self._planner.listing.head)[0])
            if unknown := unknown - newest.tables.keys():
                raise ArgumentError(
                    f"{self._log.url!r} has no table {min(unknown)!r}; it has "
                    f"{sorted(newest.tables)}"
                )
        return Projection(schema, {fqn: fqn for fqn in schema.tables if fqn in self._tables}, {})
