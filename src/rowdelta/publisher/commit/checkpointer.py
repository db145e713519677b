"""A publisher's upkeep of its log: folds checkpoints, and then applies retention."""

import collections
import enum
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import tenacity

from rowdelta._utils.ranks import Ranks
from rowdelta._utils.worker import Progress, Worker
from rowdelta.errors import DeltaError, FormatError, StreamError
from rowdelta.log.admin.retention import Retention, prune
from rowdelta.log.admin.takeover import newest
from rowdelta.log.admin.upkeep import add_checkpoint
from rowdelta.log.format import digests
from rowdelta.log.format.codec import FileHeader
from rowdelta.log.format.records import Commit, DataFile, Digests, digests_after
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.fold import as_snapshot, check_digests, folded_files
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Store, WatchedStore
from rowdelta.log.storage.writer import PartWriter
from rowdelta.model.view import ModelView
from rowdelta.specs import Schema
from rowdelta.types import dtype_named

logger = logging.getLogger(__name__)

# A fold is left out if more than this waits behind it, so that upkeep keeps up with any schedule.
_MAX_WAITING = 16
_MAX_WAITING_VALUES = 1 << 26


class Result(enum.Enum):
    """What has become of a checkpoint."""

    LANDED = enum.auto()
    NEEDLESS = enum.auto()  # the commit is a snapshot, or a later one stands in for it
    FAILED = enum.auto()
    DAMAGED = enum.auto()  # the history cannot be folded


class Outcome(NamedTuple):
    """The same on all ranks."""

    seq: int
    result: Result
    caution: str | None = None


class Checkpointer:
    """It has a thread and a connection between ranks of its own, so no commit waits for it.

    It reads the log, and never the model. Making one is collective.

    Attributes:
        outcomes: One for each ``submit`` that is through, oldest first, for its owner to take.
        rows: Of the checkpoints that have landed, over all ranks.
        nbytes: The size of their data files.
    """

    def __init__(
        self,
        store: Store,
        view: ModelView,
        retention: Retention,
        retry: tenacity.Retrying,
        file_bytes: int,
        timeout: float,
    ) -> None:
        self.outcomes: collections.deque[Outcome] = collections.deque()
        self.rows = 0
        self.nbytes = 0
        self._log = Log(WatchedStore(store, self._note_progress))
        self._retention = retention
        self._retry = retry
        self._file_bytes = file_bytes
        self._submitted = 0  # each of the two is changed by one thread alone
        self._begun = 0
        self._progress = Progress(timeout if view.num_ranks == 1 else 2 * timeout)
        self._ranks = Ranks.beside(view.group, timeout, self._progress.note)
        self._worker = Worker("rowdelta-upkeep", f"upkeep of {store.url!r}", self._progress)

    def submit(self, commit: Commit, schema: Schema, table_subset: TableSubset) -> None:
        """``commit`` has landed: a snapshot, or a delta that leads to the model's exact state.

        All ranks must submit the same commits, and their portions must make up the model.
        """
        self._submitted += 1
        self._worker.submit(lambda: self._run(commit, schema, table_subset))

    def wait(self, timeout: float | None = None) -> None:
        if not self._worker.drain(timeout):
            raise StreamError(f"the upkeep of {self._log.url!r} has not ended within the timeout")

    def close(self) -> None:
        self._worker.stop()
        self._ranks.close()

    def _note_progress(self) -> None:
        self._progress.note()
        self._ranks.keep_alive()

    def _run(self, commit: Commit, schema: Schema, table_subset: TableSubset) -> None:
        self._begun += 1
        result = Result.FAILED if commit.kind == "delta" else Result.NEEDLESS
        caution = None
        try:
            if commit.kind == "delta":
                result = self._ranks.call(lambda: self._checkpoint(commit, schema, table_subset))
            if commit.kind == "snapshot" or result is Result.LANDED:
                self._ranks.call(lambda: self._ranks.from_first(lambda: self._prune(commit)))
        except Exception as error:  # the commit itself stands
            logger.warning("%r: upkeep failed: %s", self._log.url, error)
            caution = f"upkeep of {self._log.url!r} failed: {error}"
        self.outcomes.append(Outcome(commit.seq, result, caution))

    def _checkpoint(self, delta: Commit, schema: Schema, table_subset: TableSubset) -> Result:
        if self._ranks.from_first(lambda: self._is_far_behind(schema)):
            return Result.NEEDLESS
        tried: Sequence[Commit] = ()
        damage: Exception | None = None
        while True:  # `compact` may delete a plan's files, but then there is a shorter plan
            try:
                commits = self._ranks.from_first(lambda: self._history(delta))
            except FormatError as error:
                return self._damaged(delta, error)
            if not commits:
                return Result.NEEDLESS
            if len(commits) == 1:
                return Result.LANDED
            if commits == tried:
                return self._damaged(delta, damage)
            try:
                checkpoint = self._fold(commits, schema, table_subset)
            except (FormatError, DeltaError) as error:
                tried, damage = commits, error
            else:
                return self._add(checkpoint)

    def _is_far_behind(self, schema: Schema) -> bool:
        waiting = self._submitted - self._begun
        values = sum(rows * dim for rows, dim in schema.tables.values())
        return waiting > _MAX_WAITING or waiting * values > _MAX_WAITING_VALUES

    def _history(self, delta: Commit) -> Sequence[Commit]:
        """The way to ``delta``. It is empty if the log has moved on, and has no use for that."""
        planner = Planner(self._log, self._log.listing())
        plan = planner.plan(delta.seq)
        if plan.obstacle is None:
            return plan.commits if plan.commits[-1].position == delta.position else ()
        if any(planner.snapshots(up_to=planner.listing.head, above=delta.seq)):
            return ()
        raise plan.obstacle

    def _damaged(self, delta: Commit, error: Exception | None) -> Result:
        logger.warning(
            "%r: seq %d cannot be folded, so a snapshot of the model follows: %s",
            *(self._log.url, delta.seq, error),
        )
        return Result.DAMAGED

    def _fold(self, commits: Sequence[Commit], schema: Schema, table_subset: TableSubset) -> Commit:
        """The record of all ranks' files, once they are durable and have the recorded digests."""
        delta, recorded = commits[-1], digests_after(commits)
        if recorded is None:
            raise FormatError(f"the records that lead to seq {delta.seq} lack its digests")
        header = FileHeader(schema.fingerprint, *delta.position, "exact")
        writer = PartWriter(self._log.store, header, self._file_bytes)
        try:
            by_rank = self._ranks.run(lambda: self._write(commits, table_subset, recorded, writer))
            check_digests(delta.seq, recorded, digests.combine(share for _, share in by_rank))
        except Exception:
            writer.delete()
            raise
        files = [file for its_files, _ in by_rank for file in its_files]
        return as_snapshot(commits, schema, files, recorded, "exact")

    def _write(
        self,
        commits: Sequence[Commit],
        table_subset: TableSubset,
        recorded: Digests,
        writer: PartWriter,
    ) -> tuple[list[DataFile], Digests]:
        tally = digests.Tally(table_subset.tables)
        for file in folded_files(self._log, commits, table_subset):
            for fqn, rows in file.tables.items():
                dtype = dtype_named(recorded.tables[fqn].dtype)  # a restart may have narrowed it
                rows = replace(rows, values=rows.values.to(dtype))
                tally.add_rows(fqn, rows)
                self._retry(writer.write, fqn, rows)
            tally.add_dense(file.dense)
            for name, tensor in file.dense.items():
                self._retry(writer.write_dense, name, tensor)
        return self._retry(writer.finish), tally.digests()

    def _add(self, checkpoint: Commit) -> Result:
        if not self._ranks.from_first(lambda: self._retry(add_checkpoint, self._log, checkpoint)):
            return Result.NEEDLESS
        rows, nbytes = checkpoint.rows, checkpoint.size
        self.rows += rows
        self.nbytes += nbytes
        facts = (self._log.url, checkpoint.seq, rows, nbytes)
        logger.info("%r: added a checkpoint at seq %d, of %d rows in %d bytes", *facts)
        return Result.LANDED

    def _prune(self, commit: Commit) -> None:
        """A writer that has been fenced leaves the history to the policy of the next."""
        if self._retention.keeps_all:
            return
        run, _ = newest(self._log)
        if run == commit.run_id:
            prune(self._log, self._retention)
