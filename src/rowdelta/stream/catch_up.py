"""Brings a target to the head of a log."""

import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from rowdelta.errors import DeltaError, FormatError, RowDeltaError
from rowdelta.locks import ReadWriteLock
from rowdelta.log.fold import Folded
from rowdelta.log.log import Log
from rowdelta.log.plan import Plan, Planner
from rowdelta.log.quarantine import Quarantine
from rowdelta.log.records import Commit
from rowdelta.log.staging import StagedCommit
from rowdelta.model.view import ModelView
from rowdelta.ranks import Ranks
from rowdelta.stream.apply import Target
from rowdelta.stream.update import Update
from rowdelta.types import PathLike, Position, TableRows

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class _Unusable(Exception):
    """A commit of the plan cannot be applied, so another plan is needed."""

    def __init__(self, commit: Commit, error: RowDeltaError) -> None:
        self.commit = commit
        self.error = error


class CatchUp:
    """Reads and checks each commit in full, and only then writes it, under ``lock``.

    Rank 0 lists and plans, so that all ranks take the same steps. One thread at a time may use it.

    Args:
        on_progress: Called now and then during long work.
    """

    def __init__(
        self,
        log: Log,
        ranks: Ranks,
        lock: ReadWriteLock,
        staging_dir: PathLike | None,
        on_progress: Callable[[], None],
    ) -> None:
        self.head = 0  # the log's highest seq, as of the last look
        self.is_split = False  # ranks may be at different positions
        self.found_no_log = False
        self._log = log
        self._ranks = ranks
        self._lock = lock
        self._staging_dir = staging_dir
        self._on_progress = on_progress
        self._quarantine = Quarantine(log)
        self._last: Commit | None = None

    def commit_at(self, position: Position | None) -> Commit | None:
        """The record of ``position``, if that is where the last ``run`` has ended."""
        last = self._last
        return last if last is not None and last.position == position else None

    def run(self, target: Target) -> None:
        """Apply what is new, and then restore what an audit has found to differ. Collective."""
        path = target.view.replaced()
        if path is not None:
            raise DeltaError(
                f"{path!r} was replaced or resized after the Replica was made; make a new one"
            )
        listing = self._ranks.from_first(self._log.listing)
        self.found_no_log = not listing.head
        if self.found_no_log:
            if self.head:
                raise FormatError(f"the log {self._log.url!r} has vanished: it holds no commit")
            return
        self.head = listing.head
        planner = Planner(self._log, listing, self._quarantine.known_records(listing.head))
        try:
            self._until_usable(planner, functools.partial(self._advance, planner, target))
            self._check_at_head(planner, target)
        except FormatError:
            self._quarantine.keep_records(planner.records)
            raise
        if any(self._ranks.gather(bool(target.damaged))):
            self._until_usable(planner, functools.partial(self._repair, planner, target))

    def _check_at_head(self, planner: Planner, target: Target) -> None:
        """A plan can be empty for a target that is ahead of the log, or of another run."""
        position = target.position
        assert position is not None
        if position.seq > self.head:
            raise FormatError(
                f"the log {self._log.url!r} ends at seq {self.head}, but this replica has "
                f"reached seq {position.seq}: commits have vanished"
            )
        record = planner.record(position.seq)
        if not isinstance(record, FormatError):
            self._last = record
        elif not self._has_checkpoint(planner, position):
            raise record

    def _has_checkpoint(self, planner: Planner, position: Position) -> bool:
        snapshots = planner.snapshots(up_to=position.seq, above=position.seq - 1)
        return any(snapshot.position == position for snapshot in snapshots)

    def _until_usable(self, planner: Planner, attempt: Callable[[], None]) -> None:
        while True:  # each round ends the work, or rejects one more commit
            try:
                return attempt()
            except _Unusable as unusable:
                planner.reject(unusable.commit, unusable.error)

    def _plan(self, planner: Planner, goal: int, start: Position | None) -> Plan:
        return self._ranks.from_first(lambda: planner.plan(goal, start))

    def _agree_on_start(self, target: Target) -> Position | None:
        """An interrupt can leave ranks one commit apart. Applying that one again does no harm."""
        positions = set(self._ranks.gather(None if target.is_torn else target.position))
        self.is_split = len(positions) > 1
        known = [position for position in positions if position is not None]
        if len(known) < len(positions):
            return None
        first = min(known)
        return first if positions <= {first, Position(first.run_id, first.seq + 1)} else None

    def _advance(self, planner: Planner, target: Target) -> None:
        plan = self._plan(planner, self.head, self._agree_on_start(target))
        for commit in plan.commits:
            self._apply(commit, target)
        if plan.obstacle is not None:
            raise plan.obstacle

    def _apply(self, commit: Commit, target: Target) -> None:
        view = self._view_for(target, commit)
        was_split = self.is_split
        self.is_split = self._ranks.size > 1  # from now on, another rank may write and this one not
        try:
            staged = self._stage(commit, view)
        except (_Unusable, RowDeltaError):
            self.is_split = was_split
            raise
        with staged:
            chunks = functools.partial(self._chunks, staged, view.tables)
            self._lock.write(target.write, Update(view, chunks, staged.dense), commit.position)
        self._last = commit
        if commit.kind == "snapshot":
            target.damaged = frozenset()
        self._agree_on_start(target)
        logger.info("%r: applied seq %d, a %s", self._log.url, commit.seq, commit.kind)

    def _repair(self, planner: Planner, target: Target) -> None:
        """It writes the target's state in one go, so that no request sees an older one."""
        position = target.position
        assert position is not None
        names = frozenset().union(*self._ranks.gather(target.damaged))
        plan = self._plan(planner, position.seq, None)
        if plan.obstacle is not None:
            raise plan.obstacle
        for commit in plan.commits:  # before any of them is downloaded
            self._or_reject(commit, functools.partial(self._quarantine.check, commit))
        view = self._view_for(target, plan.commits[0])
        with Folded(plan.commits, lambda commit: self._stage(commit, view)) as state:
            dense = {name: tensor for name, tensor in state.dense.items() if name in names}
            chunks = functools.partial(self._chunks, state, names)
            self._lock.write(target.write, Update(view, chunks, dense), position)
        target.damaged = frozenset()
        logger.warning("%r: restored %s at seq %d", self._log.url, sorted(names), position.seq)

    def _chunks(
        self, source: StagedCommit | Folded, fqns: Collection[str]
    ) -> Iterator[tuple[str, TableRows]]:
        for fqn, rows in source.rows():
            self._on_progress()
            if fqn in fqns:
                yield fqn, rows

    def _view_for(self, target: Target, commit: Commit) -> ModelView:
        return self._or_reject(commit, lambda: target.view_for(commit.fingerprint, commit.model))

    def _stage(self, commit: Commit, view: ModelView) -> StagedCommit:
        return self._or_reject(commit, lambda: self._read(commit, view))

    def _read(self, commit: Commit, view: ModelView) -> StagedCommit:
        self._quarantine.check(commit)
        try:
            return StagedCommit(self._log, commit, view.schema, self._staging_dir)
        except (FormatError, DeltaError) as error:
            logger.warning("%r: seq %d is unusable: %s", self._log.url, commit.seq, error)
            self._quarantine.add(commit, error)
            raise

    def _or_reject(self, commit: Commit, action: Callable[[], _T]) -> _T:
        try:
            return self._ranks.everywhere(action)
        except FormatError as error:
            raise _Unusable(commit, error) from error
        except DeltaError as error:
            named = DeltaError(f"seq {commit.seq} of {self._log.url!r}: {error}")
            raise _Unusable(commit, named) from error
