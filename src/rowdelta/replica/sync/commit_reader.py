"""Reads commits for a replica, on all of its ranks or none, and remembers the unusable ones."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rowdelta._utils.ranks import Ranks
from rowdelta.delta.apply import Target
from rowdelta.delta.binding import SchemaBinding, bind
from rowdelta.delta.update import BulkLoad, Update
from rowdelta.errors import DeltaError, FormatError, RowDeltaError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.read.feed import CommitData
from rowdelta.log.read.fold import FoldedState
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.quarantine import Quarantine
from rowdelta.log.read.staging import StagedCommit, checked_files, join_column_shards
from rowdelta.log.storage.log import Log
from rowdelta.types import PathLike, TableRows

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class UnusableCommitError(Exception):
    """A commit is damaged or does not fit the target, so the sync needs another plan."""

    def __init__(self, commit: Commit, error: RowDeltaError) -> None:
        self.commit = commit
        self.error = error


class CommitReader:
    """Downloads and validates commits. All ranks must call each method.

    A method raises ``UnusableCommitError`` on all ranks if a commit is damaged or does not fit.
    """

    def __init__(
        self, log: Log, ranks: Ranks, staging_dir: PathLike | None, on_progress: Callable[[], None]
    ) -> None:
        self.quarantine = Quarantine(log)
        self.log = log
        self.ranks = ranks
        self._staging_dir = staging_dir
        self.on_progress = on_progress  # called now and then during long work
        self._on_download: Callable[[int, int], None] | None = None

    @contextlib.contextmanager
    def reporting_downloads(self, on_download: Callable[[int, int], None]) -> Iterator[None]:
        """Pass on the bytes that a ``download`` has fetched so far, and their total, in a block."""
        self._on_download = on_download
        try:
            yield
        finally:
            self._on_download = None

    def way_to(self, planner: Planner, seq: int) -> tuple[Commit, ...]:
        """Return a snapshot and the deltas up to ``seq``, none of which is known to be unusable."""
        commits = self.ranks.on_rank0(lambda: planner.way_to(seq))
        self.check_quarantine(commits)
        return commits

    def check_quarantine(self, commits: Sequence[Commit]) -> None:
        """Raise the remembered error of any of these commits that is in quarantine."""
        for commit in commits:
            self._on_all_ranks(commit, functools.partial(self.quarantine.check, commit))

    def bind(self, commit: Commit, target: Target) -> SchemaBinding:
        return self._on_all_ranks(commit, lambda: bind(self.log, commit, target))

    def download(
        self, commits: Sequence[Commit], projection: Projection, keeps_rows: bool
    ) -> Iterator[Files | None]:
        """Yield each commit's files, fetched ahead. From the first in quarantine on, yield None."""
        clean = list(itertools.takewhile(lambda commit: commit not in self.quarantine, commits))
        yield from download(self.log, clean, projection.table_subset, keeps_rows, self._on_download)
        yield from itertools.repeat(None, len(commits) - len(clean))

    def stage(
        self, commit: Commit, projection: Projection, files: Files | None = None
    ) -> StagedCommit:
        """Read and check a whole commit, and hold it until it is written."""
        schema, only, folder = projection.source, projection.table_subset, self._staging_dir
        return self._read(
            commit, lambda: StagedCommit(self.log, commit, schema, folder, only, files)
        )

    def fold(self, commits: Sequence[Commit], projection: Projection) -> FoldedState:
        return FoldedState(commits, lambda commit: self.stage(commit, projection))

    def check_attributes(self, commits: Sequence[Commit], target: Target) -> None:
        """Raise if the state after ``commits`` has an attribute that the target cannot follow."""
        logged: dict[str, str] = {}
        for commit in commits:
            logged |= {} if commit.digests is None else commit.digests.attributes
        self._on_all_ranks(commits[-1], lambda: target.check_attributes(logged))

    def prepare_update(self, commit: Commit, source: CommitData, binding: SchemaBinding) -> Update:
        """Check a staged or folded state that ends at ``commit``, and prepare its write."""
        view, projection = binding

        def chunks() -> Iterator[tuple[str, TableRows]]:
            for chunk in projection.rows(source.rows()):
                self.on_progress()
                yield chunk

        def prepare() -> Update:
            dense = projection.tensors(source.dense)
            return Update(view, chunks, dense, projection.extra_state_of(commit))

        return self._read(commit, prepare)

    def stream_into(self, commit: Commit, binding: SchemaBinding, files: Files | None) -> None:
        """Write a commit's files as they arrive, into a model that is not being served yet."""
        view, projection = binding
        schema = projection.source

        def write_all() -> None:
            checked = checked_files(self.log, commit, schema, projection.table_subset, files)
            bulk_load = BulkLoad(view)
            for contents in join_column_shards(checked, schema):
                tables = dict(projection.rows(contents.tables.items()))
                bulk_load.add(tables, projection.tensors(contents.dense))
                self.on_progress()
            bulk_load.finish()

        self._read(commit, write_all)

    def _read(self, commit: Commit, action: Callable[[], _T]) -> _T:
        """Run ``action`` unless the commit is in quarantine, and quarantine it on failure."""

        def unless_in_quarantine() -> _T:
            self.quarantine.check(commit)
            try:
                return action()
            except (FormatError, DeltaError) as error:
                logger.warning("%r: seq %d is unusable: %s", self.log.url, commit.seq, error)
                self.quarantine.add(commit, error)
                raise

        return self._on_all_ranks(commit, unless_in_quarantine)

    def _on_all_ranks(self, commit: Commit, action: Callable[[], _T]) -> _T:
        try:
            return self.ranks.on_all_ranks(action)
        except FormatError as error:
            raise UnusableCommitError(commit, error) from error
        except DeltaError as error:
            named = DeltaError(f"seq {commit.seq} of {self.log.url!r}: {error}")
            raise UnusableCommitError(commit, named) from error
