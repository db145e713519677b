"""Maintains a publisher's log in the background: folds checkpoints, and applies retention."""

import collections
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import tenacity
import torch.distributed as dist

from rowdelta._utils.ranks import Ranks
from rowdelta._utils.worker import Progress, Worker
from rowdelta.errors import DeltaError, FormatError, StreamError
from rowdelta.log.admin.maintenance import add_checkpoint
from rowdelta.log.admin.retention import Retention, prune
from rowdelta.log.admin.takeover import newest_run_and_seq
from rowdelta.log.format.codec import FileHeader
from rowdelta.log.format.records import (
    Commit,
    check_digests,
    check_state_digests,
    digests_after,
    format_for,
)
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.fold import as_snapshot, write_fold, write_training_state_fold
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Store, WatchedStore
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.publisher.commit.pending import WrittenFiles
from rowdelta.publisher.commit.schedule import SnapshotStatus
from rowdelta.specs import Schema

logger = logging.getLogger(__name__)

# A fold is skipped if more than this waits behind it, so the thread keeps up with any schedule.
_MAX_WAITING = 16
_MAX_WAITING_VALUES = 1 << 26
# Retention may rewrite the log's floor, and GCS and R2 take only one write a second to a name.
_PRUNE_INTERVAL_SECONDS = 1.0


class CheckpointShares(NamedTuple):
    """What one rank folds of the model, and of the training state."""

    model: TableSubset
    training_state: TableSubset | None = None


class Checkpointer:
    """Folds checkpoints from the log, never from the model, and then deletes old history.

    It has its own thread and connection between ranks, so no commit waits for it. Creating one is
    collective.
    """

    def __init__(
        self,
        store: Store,
        group: dist.ProcessGroup | None,
        retention: Retention,
        retry: tenacity.Retrying,
        file_bytes: int,
        timeout: float,
    ) -> None:
        # The seq, status and any warning of each finished ``submit``, the same on all ranks. The
        # owner takes them, oldest first.
        self.outcomes = collections.deque[tuple[int, SnapshotStatus, str | None]]()
        self.rows = 0  # of the checkpoints that have been written, over all ranks
        self.nbytes = 0
        self._log = Log(WatchedStore(store, self._note_progress))
        self._retention = retention
        self._retry = retry
        self._file_bytes = file_bytes
        self._submitted = 0  # two counts, so that each is changed by one thread alone
        self._begun = 0
        self._last_pruned = -math.inf
        self._progress = Progress(timeout if group is None or group.size() == 1 else 2 * timeout)
        self._ranks = Ranks.connect(group, timeout, self._progress.note)
        self._worker = Worker("rowdelta-upkeep", f"upkeep of {store.url!r}", self._progress)

    def submit(self, commit: Commit, schema: Schema, shares: CheckpointShares) -> None:
        """Queue retention after a visible snapshot, or a checkpoint first after an exact delta.

        All ranks must submit the same commits, and their shares must make up the model.
        """
        self._submitted += 1
        self._worker.submit(lambda: self._run(commit, schema, shares))

    def wait(self, timeout: float | None = None) -> None:
        if not self._worker.drain(timeout):
            raise StreamError(f"the upkeep of {self._log.url!r} has not ended within the timeout")

    def close(self) -> None:
        self._worker.stop()
        self._ranks.close()

    def _note_progress(self) -> None:
        self._progress.note()
        self._ranks.keep_alive()

    def _run(self, commit: Commit, schema: Schema, shares: CheckpointShares) -> None:
        self._begun += 1
        status = SnapshotStatus.FAILED if commit.kind == "delta" else SnapshotStatus.SKIPPED
        warning = None
        try:
            if commit.kind == "delta":
                status = self._ranks.call(lambda: self._checkpoint(commit, schema, shares))
            if commit.kind == "snapshot" or status is SnapshotStatus.WRITTEN:
                self._ranks.call(lambda: self._ranks.on_rank0(lambda: self._prune(commit)))
        except Exception as error:  # the commit itself stands
            logger.warning("%r: upkeep failed: %s", self._log.url, error)
            warning = f"upkeep of {self._log.url!r} failed: {error}"
        self.outcomes.append((commit.seq, status, warning))

    def _checkpoint(
        self, delta: Commit, schema: Schema, shares: CheckpointShares
    ) -> SnapshotStatus:
        if self._ranks.on_rank0(lambda: self._is_far_behind(schema)):
            return SnapshotStatus.SKIPPED
        tried: Sequence[Commit] = ()
        damage: Exception | None = None
        while True:  # `compact` may delete a plan's files, but then there is a shorter plan
            try:
                commits = self._ranks.on_rank0(lambda: self._history(delta))
            except FormatError as error:
                return self._damaged(delta, error)
            if not commits:
                return SnapshotStatus.SKIPPED
            if len(commits) == 1:
                return SnapshotStatus.WRITTEN
            if commits == tried:
                return self._damaged(delta, damage)
            try:
                checkpoint = self._fold(commits, schema, shares)
            except (FormatError, DeltaError) as error:
                tried, damage = commits, error
            else:
                return self._add(checkpoint)

    def _is_far_behind(self, schema: Schema) -> bool:
        waiting = self._submitted - self._begun
        values = sum(rows * dim for rows, dim in schema.tables.values())
        return waiting > _MAX_WAITING or waiting * values > _MAX_WAITING_VALUES

    def _history(self, delta: Commit) -> Sequence[Commit]:
        """Return the commits that lead to ``delta``, or none if the log has left it behind."""
        planner = Planner(self._log, self._log.listing())
        plan = planner.plan(delta.seq)
        if plan.obstacle is None:
            return plan.commits if plan.commits[-1].position == delta.position else ()
        if any(planner.snapshots(up_to=planner.listing.head, above=delta.seq)):
            return ()
        raise plan.obstacle

    def _damaged(self, delta: Commit, error: Exception | None) -> SnapshotStatus:
        logger.warning(
            "%r: seq %d cannot be folded, so a snapshot of the model follows: %s",
            *(self._log.url, delta.seq, error),
        )
        return SnapshotStatus.DAMAGED

    def _fold(self, commits: Sequence[Commit], schema: Schema, shares: CheckpointShares) -> Commit:
        """Write all ranks' files, check their digests, and return the checkpoint's record."""
        delta, recorded = commits[-1], digests_after(commits)
        if recorded is None:
            raise FormatError(f"the records that lead to seq {delta.seq} lack its digests")
        version = format_for(delta.training_state is not None)
        header = FileHeader(schema.fingerprint, *delta.position, "exact", format_version=version)
        log, retry = self._log, self._retry
        writer, state_writer = (
            DataFileWriter(log.store, header, self._file_bytes) for _ in range(2)
        )

        def fold_model() -> WrittenFiles:
            # The tables get their recorded dtypes, which a restart may have narrowed.
            found = write_fold(log, commits, writer, shares.model, recorded, retry)
            return WrittenFiles(retry(writer.finish), found)

        def fold_state() -> WrittenFiles:
            share = shares.training_state
            found = write_training_state_fold(log, commits, state_writer, share, retry)
            return WrittenFiles(retry(state_writer.finish), found)

        try:
            model = WrittenFiles.joined(self._ranks.run(fold_model))
            check_digests(delta.seq, recorded, model.digests)
            state = WrittenFiles.joined(self._ranks.run(fold_state))
            check_state_digests(delta, state.digests)
        except Exception:
            writer.delete()
            state_writer.delete()
            raise
        return as_snapshot(commits, schema, model.files, state.files, recorded, "exact")

    def _add(self, checkpoint: Commit) -> SnapshotStatus:
        if not self._ranks.on_rank0(lambda: self._retry(add_checkpoint, self._log, checkpoint)):
            return SnapshotStatus.SKIPPED
        rows, nbytes = checkpoint.rows, checkpoint.total_size
        self.rows += rows
        self.nbytes += nbytes
        facts = (self._log.url, checkpoint.seq, rows, nbytes)
        logger.info("%r: added a checkpoint at seq %d, of %d rows in %d bytes", *facts)
        return SnapshotStatus.WRITTEN

    def _prune(self, commit: Commit) -> None:
        """Apply retention, unless this writer is fenced: then its successor's limits count."""
        if self._retention.keeps_all:
            return
        is_too_soon = time.monotonic() - self._last_pruned < _PRUNE_INTERVAL_SECONDS
        if is_too_soon and self._submitted > self._begun:  # a later job will do it
            return
        run, _ = newest_run_and_seq(self._log)
        if run == commit.run_id:
            prune(self._log, self._retention)
            self._last_pruned = time.monotonic()
