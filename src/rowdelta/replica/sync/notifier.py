"""Calls a replica's ``on_commit`` for every commit, in order, and at least once."""

import logging
from collections.abc import Callable

from rowdelta.delta.apply import Target
from rowdelta.delta.binding import bind
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.downloads import download
from rowdelta.log.read.feed import CommitData, Feed
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import StreamedCommit
from rowdelta.replica.sync.commit_reader import CommitReader
from rowdelta.types import Delta, Position

logger = logging.getLogger(__name__)

OnCommit = Callable[[Delta], object]


class CommitNotifier:
    """Passes commits to the ``on_commit`` callback, and keeps the position that it has reached.

    If the callback raises, the target moves on without it, and a later sync reads the missed
    commits from the log again. So a broken callback neither holds up serving nor sees a gap.
    """

    def __init__(
        self, callback: OnCommit | None, position: Position | None, reader: CommitReader
    ) -> None:
        self.has_callback = callback is not None
        self.is_calling = False  # the thread that syncs is inside the callback
        self._callback = callback
        self._position = position  # of the last commit that the callback has had
        self._log = reader.log
        self._feed = Feed(reader.log, position, may_fetch=True)
        self._on_progress = reader.on_progress
        self._error: Exception | None = None  # what the callback has raised in this sync

    def notify(self, commit: Commit, source: CommitData, projection: Projection) -> None:
        """Pass on a commit that has just become visible, unless the callback has fallen behind."""
        is_next = commit.kind == "snapshot" or commit.follows(self._position)
        if not self.has_callback or self._error is not None or not is_next:
            return
        try:
            self._deliver(commit, source, projection)
        except Exception as error:
            logger.warning("%r: on_commit fails at seq %d: %r", self._log.url, commit.seq, error)
            self._error = error

    def flush(self, target: Target) -> None:
        """End a sync: raise the callback's error if it had one, or else pass on missed commits."""
        error, self._error = self._error, None
        if error is not None:
            raise error
        end, start = target.position, self._position
        if not self.has_callback or end is None or target.is_torn or end == start:
            return
        if start is not None and start.seq >= end.seq:
            start = None
        plan = Planner(self._log, self._log.listing()).plan(end.seq, start)
        if plan.obstacle is not None:
            raise plan.obstacle
        _, projection = bind(self._log, plan.commits[0], target)
        tables = projection.table_subset
        downloads = download(self._log, plan.commits, tables)
        for commit, files in zip(plan.commits, downloads, strict=True):
            source = StreamedCommit(self._log, commit, projection.source, tables, files)
            self._deliver(commit, source, projection)

    def _deliver(self, commit: Commit, source: CommitData, projection: Projection) -> None:
        assert self._callback is not None
        if commit.kind == "snapshot":  # if it is cut short, only another snapshot can follow
            self._position = None
        for delta in self._feed.deltas(commit, source, projection):
            try:
                self.is_calling = True
                self._callback(delta)
                self.is_calling = False
            except BaseException:
                self.is_calling = False
                raise
            self._on_progress()
        self._position = commit.position
