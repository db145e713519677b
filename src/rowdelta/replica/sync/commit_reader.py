"""Reads commits for a replica, on all of its ranks or none, and remembers the unusable ones."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rowdelta._utils.ranks import Ranks
from rowdelta.delta.apply import Target
from rowdelta.delta.binding import Binding, bind
from rowdelta.delta.update import Filling, Update
from rowdelta.errors import DeltaError, FormatError, RowDeltaError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.downloads import Files, download
from rowdelta.log.read.feed import Source
from rowdelta.log.read.fold import Folded
from rowdelta.log.read.plan import Plan, Planner
from rowdelta.log.read.quarantine import Quarantine
from rowdelta.log.read.staging import StagedCommit, checked_contents, joined
from rowdelta.log.storage.log import Log
from rowdelta.types import PathLike, Position, TableRows

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class UnusableCommitError(Exception):
    """A commit of the plan cannot be applied, so another plan is needed."""

    def __init__(self, commit: Commit, error: RowDeltaError) -> None:
        self.commit = commit
        self.error = error


class CommitReader:
    """Its methods are collective, and raise ``Unusable`` for a commit that is to blame.

    Args:
        on_progress: Called now and then during long work.
    """

    def __init__(
        self, log: Log, ranks: Ranks, staging_dir: PathLike | None, on_progress: Callable[[], None]
    ) -> None:
        self.quarantine = Quarantine(log)
        self._log = log
        self._ranks = ranks
        self._staging_dir = staging_dir
        self._on_progress = on_progress

    def plan(self, planner: Planner, goal: int, start: Position | None, target: Target) -> Plan:
        """Rank 0 plans, so that all ranks take the same steps."""
        only = None if target.projection is None else target.projection.table_subset
        return self._ranks.from_first(lambda: planner.plan(goal, start, only))

    def way_to(self, planner: Planner, seq: int) -> tuple[Commit, ...]:
        """A snapshot and deltas, none of which is known to be unusable."""
        commits = self._ranks.from_first(lambda: planner.way_to(seq))
        self.check(commits)
        return commits

    def check(self, commits: Sequence[Commit]) -> None:
        """Raise what reading them would raise again."""
        for commit in commits:
            self._or_reject(commit, functools.partial(self.quarantine.check, commit))

    def bind(self, commit: Commit, target: Target) -> Binding:
        return self._or_reject(commit, lambda: bind(self._log, commit, target))

    def download(self, commits: Sequence[Commit], projection: Projection) -> Iterator[Files | None]:
        """The files of each, fetched ahead. From one in quarantine on, nothing is."""
        clean = list(itertools.takewhile(lambda commit: commit not in self.quarantine, commits))
        yield from download(self._log, clean, projection.table_subset)
        yield from itertools.repeat(None, len(commits) - len(clean))

    def stage(
        self, commit: Commit, projection: Projection, files: Files | None = None
    ) -> StagedCommit:
        """Read and check all of it."""
        schema, only, folder = projection.source, projection.table_subset, self._staging_dir
        return self._read(
            commit, lambda: StagedCommit(self._log, commit, schema, folder, only, files)
        )

    def fold(self, commits: Sequence[Commit], projection: Projection) -> Folded:
        return Folded(commits, lambda commit: self.stage(commit, projection))

    def check_attributes(self, commits: Sequence[Commit], target: Target) -> None:
        """Raise if the state after ``commits`` has an attribute that the target cannot follow."""
        logged: dict[str, str] = {}
        for commit in commits:
            logged |= {} if commit.digests is None else commit.digests.attributes
        self._or_reject(commits[-1], lambda: target.check_attributes(logged))

    def update(self, commit: Commit, source: Source, binding: Binding) -> Update:
        """``source`` is staged or folded, and leads to ``commit``."""
        view, projection = binding

        def chunks() -> Iterator[tuple[str, TableRows]]:
            for chunk in projection.rows(source.rows()):
                self._on_progress()
                yield chunk

        def prepare() -> Update:
            dense = projection.tensors(source.dense)
            return Update(view, chunks, dense, projection.extra_state_of(commit))

        return self._read(commit, prepare)

    def pour(self, commit: Commit, binding: Binding, files: Files | None) -> None:
        """Write each file as it comes, into a model that nobody uses until all are through."""
        view, projection = binding
        schema = projection.source

        def write_all() -> None:
            checked = checked_contents(self._log, commit, schema, projection.table_subset, files)
            filling = Filling(view)
            for contents in joined(checked, schema):
                tables = dict(projection.rows(contents.tables.items()))
                filling.add(tables, projection.tensors(contents.dense))
                self._on_progress()
            filling.finish()

        self._read(commit, write_all)

    def _read(self, commit: Commit, action: Callable[[], _T]) -> _T:
        def unless_in_quarantine() -> _T:
            self.quarantine.check(commit)
            try:
                return action()
            except (FormatError, DeltaError) as error:
                logger.warning("%r: seq %d is unusable: %s", self._log.url, commit.seq, error)
                self.quarantine.add(commit, error)
                raise

        return self._or_reject(commit, unless_in_quarantine)

    def _or_reject(self, commit: Commit, action: Callable[[], _T]) -> _T:
        try:
            return self._ranks.everywhere(action)
        except FormatError as error:
            raise UnusableCommitError(commit, error) from error
        except DeltaError as error:
            named = DeltaError(f"seq {commit.seq} of {self._log.url!r}: {error}")
            raise UnusableCommitError(commit, named) from error
