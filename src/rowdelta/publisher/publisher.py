"""``Publisher``: the trainer's end of the log."""

import collections
import contextlib
import functools
import logging
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch.distributed as dist

from rowdelta import metrics
from rowdelta._utils import exits
from rowdelta._utils.arguments import (
    check_flag,
    check_seconds,
    check_size,
    check_type,
    checked_count,
    checked_names,
    checked_timeout,
)
from rowdelta._utils.ranks import Ranks
from rowdelta._utils.worker import Progress
from rowdelta.errors import (
    ArgumentError,
    RowDeltaError,
    RowDeltaWarning,
    StreamError,
    TrackingError,
)
from rowdelta.log.admin.resumption import OutrunError
from rowdelta.log.admin.retention import Retention
from rowdelta.log.format.codec import CODECS, WIRES
from rowdelta.log.format.records import Commit, Wire
from rowdelta.log.storage import fencing
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Store, Url, WatchedStore, open_store
from rowdelta.log.storage.writer import FILE_BYTES
from rowdelta.metrics import PublisherMetrics
from rowdelta.model.view import ModelView
from rowdelta.model.walk import refreshed
from rowdelta.publisher.attribute_check import AttributeCheck
from rowdelta.publisher.commit.checkpointer import Checkpointer
from rowdelta.publisher.commit.committer import Committer, RecordWriter
from rowdelta.publisher.commit.delivery import DeliveryQueue, retrying
from rowdelta.publisher.commit.in_flight import InFlightCommits
from rowdelta.publisher.commit.pending import Metadata, PendingCommit
from rowdelta.publisher.commit.program_files import (
    Prefixes,
    Programs,
    StoredProgram,
    inherited_programs,
    stored_programs,
)
from rowdelta.publisher.commit.schedule import SnapshotDue
from rowdelta.publisher.commit_builder import CommitBuilder
from rowdelta.publisher.copier import ModelCopier
from rowdelta.publisher.diff.budget import with_byte_budget
from rowdelta.publisher.diff.published_hashes import PublishedHashes
from rowdelta.publisher.diff.row_ids import RowIds
from rowdelta.publisher.diff.untracked_writes import UntrackedWriteScanner
from rowdelta.publisher.metadata import checked_metadata
from rowdelta.publisher.state_copier import TrainingStateCopier
from rowdelta.tracking.consumer import Consumer
from rowdelta.tracking.top_k import Selection
from rowdelta.tracking.tracker import Tracker
from rowdelta.trainer_state.state import StatefulObjects, group_of

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_SCAN_PERIOD = 1000  # in publishes, where snapshot_every does not give it


class Publisher:
    """Appends a tracker's changes to the log at ``url``, a directory or an fsspec URL.

    The first commit begins a new run, and fences any earlier writer. It is a full snapshot, unless
    ``resume`` is set. Use a publisher from the training thread. On a sharded model, creating it,
    ``publish``, ``audit`` and ``close`` are collective, and each rank writes its own rows. As a
    context manager, it closes on exit, and publishes no more if the block has raised.

    An exception at any point, Ctrl-C too, loses no row: the next ``publish`` sends it.

    Args:
        tracker: From ``track``. The publisher reads it through a consumer of its own.
        url: The log's directory or fsspec URL.
        program: What replicas serve, for ``Replica.open``: an ExportedProgram, the path of a
            ``.pt2`` (compiled or not), or a dict of those by name. The log stores each once,
            without weights. On a sharded model, only that of rank 0 counts.
        program_prefix: The path of the submodule that a program was exported from, if it fits
            several; or a dict of such paths by program name.
        inherit_programs: In place of ``program``, keep those of the log's head. This vouches that
            the model's code has not changed, which no check of its weights can show.
        allow_changed: Attributes, by dotted name, that may differ from what a program has built in,
            since no output depends on them. ``publish`` raises for any other that does.
        training_state: What ``restore`` needs besides the model, by name: optimizers, schedulers,
            random generators, and any objects with ``state_dict`` and ``load_state_dict``. Each
            commit gets what has changed in them, in the model's fused optimizers, and in its
            managed collision. No replica downloads that.
        overwrite_training_state: Publish even if the log has training state that this trainer has
            not restored, or does not keep. New commits then lack it.
        process_group: The ranks of a data-parallel model that is not sharded, so that each one's
            ``training_state`` is saved. All of them then make the publisher, and call it.
        resume: Continue the log: the first commit holds only what differs from its head. On an
            empty log, a damaged one or another model's, it is a snapshot.
        override_rollback: Publish after a rollback even if the model lacks the restored weights.
        top_percentage: The fraction of each table's pending rows to send, the most changed first.
        per_table_percentage: ``top_percentage`` for single tables, by fqn.
        max_bytes: A budget for each delta, filled with the most changed rows of all tables.
        max_age: Always send a row that this many deltas have left out.
        wire: ``fp16`` and ``int8`` shrink the rows of deltas, and lose precision.
        snapshot_every: Write a checkpoint, in the background, after this many deltas; None for
            never. Every row is checked for unseen writes within this many publishes, or within
            1000 if it is None.
        keep_snapshots: Keep this many of the newest snapshots or checkpoints, and all later
            commits. Short restarts do not push out a longer run.
        keep_seconds: Also keep every state that was the newest during this many seconds. What
            neither limit asks for is deleted, unless both are None.
        allow_nonfinite: Publish NaN and infinite values, which are refused by default.
        allow_unfenced: Accept a store without conditional writes, if only one writer ever runs.
        max_queue_bytes: ``publish`` waits while this much is copied but not yet written.
        file_bytes: The size at which a data file is closed.
        retries: How often a failed write is repeated.
        backoff: The first wait before a retry, in seconds. It doubles each time.
        timeout: How many seconds to wait for a store or a rank that makes no progress.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        tracker: Tracker,
        url: Url,
        *,
        program: Programs | None = None,
        program_prefix: Prefixes | None = None,
        inherit_programs: bool = False,
        allow_changed: Sequence[str] = (),
        training_state: Mapping[str, Any] | None = None,
        overwrite_training_state: bool = False,
        process_group: dist.ProcessGroup | None = None,
        resume: bool = False,
        override_rollback: bool = False,
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        max_bytes: int | None = None,
        max_age: int | None = None,
        wire: Wire = "exact",
        snapshot_every: int | None = 1000,
        keep_snapshots: int | None = 3,
        keep_seconds: float | None = None,
        allow_nonfinite: bool = False,
        allow_unfenced: bool = False,
        max_queue_bytes: int = 256 << 20,
        file_bytes: int = FILE_BYTES,
        retries: int = 5,
        backoff: float = 0.1,
        timeout: float = 300.0,
        storage_options: StorageOptions = None,
    ) -> None:
        check_type("tracker", tracker, Tracker, "the result of rowdelta.track")
        if wire not in WIRES:
            raise ArgumentError(f"wire must be one of {WIRES}, not {wire!r}")
        check_size("file_bytes", file_bytes)
        if file_bytes > 1 << 30:
            raise ArgumentError(f"file_bytes must be between 1 and 2**30, not {file_bytes}")
        if snapshot_every is not None:
            snapshot_every = checked_count("snapshot_every", snapshot_every)
        if keep_snapshots is not None:
            keep_snapshots = checked_count("keep_snapshots", keep_snapshots)
        retention = Retention(keep_snapshots, keep_seconds, outlasts_restarts=True)
        timeout = checked_timeout(timeout)
        check_type("per_table_percentage", per_table_percentage, Mapping | None, "a dict")
        check_flag("allow_nonfinite", allow_nonfinite)
        check_flag("allow_unfenced", allow_unfenced)
        check_flag("resume", resume)
        check_flag("override_rollback", override_rollback)
        check_flag("overwrite_training_state", overwrite_training_state)
        check_flag("inherit_programs", inherit_programs)
        if inherit_programs and program is not None:
            raise ArgumentError("pass program or inherit_programs=True, and not both")
        allow_changed = checked_names("allow_changed", allow_changed)
        retry = retrying(retries, backoff)
        limits = Selection(top_percentage, per_table_percentage or {}, max_bytes, max_age)
        codec = CODECS[wire]

        self._pid = os.getpid()
        self._tracker = tracker
        self._counters = metrics.Counters()
        self._closed = False
        self._metadata: Metadata = None  # of the last publish
        self._last_refusal: str | None = None  # the last publish's error, if about the model
        self._warned: set[str] = set()  # the tables whose untracked writes have been warned of
        self._releases: list[Callable[[], None]] = []  # each is safe to repeat

        bare_store = open_store(url, storage_options)
        if not allow_unfenced:
            fencing.check_client(bare_store)
        store = WatchedStore(bare_store, self._note_progress)
        try:
            consumer = tracker.open_consumer()
            self._releases.append(consumer.close)
            view = refreshed(consumer.view)
            consumer.check(limits)
            with_byte_budget(limits, view, consumer.fqns, codec)  # raises if max_bytes is too small

            group, state = group_of(view, process_group), None
            if training_state is not None:
                state = StatefulObjects(training_state, view)
                _check_can_restore(state, consumer, group, limits, wire)

            ranks = self._ranks = Ranks.connect(group, timeout)
            self._releases.append(self._ranks.close)
            programs = self._on_first_rank(
                lambda: stored_programs(program, program_prefix, view, storage_options)
            )
            self._attribute_check = AttributeCheck(view, allow_changed)
            self._on_first_rank(lambda: self._attribute_check.expect(programs or {}))

            # Start the background threads. Commits run beside the trainer's own calls, so they need
            # a connection between ranks of their own.
            self._commit_ranks = Ranks.connect(group, timeout, self._note_waiting)
            self._releases.append(self._commit_ranks.close)
            # With several ranks, their exchange should time out first: its error says more.
            self._progress = Progress(timeout if ranks.size == 1 else 2 * timeout)
            queue = self._queue = DeliveryQueue(max_queue_bytes, retry, self._progress)
            self._releases.append(queue.close)
            self._checkpointer = Checkpointer(
                bare_store, group, retention, retry, file_bytes, timeout
            )
            self._releases.append(self._checkpointer.close)
            inherit = functools.partial(self._inherit, view) if inherit_programs else None
            writer = RecordWriter(
                Log(store), retry, bool(resume), programs, inherit, allow_unfenced
            )
            timed_store = WatchedStore(bare_store, self._note_progress, timeout)
            self._on_first_rank(lambda: _check_fencing_if_reachable(writer, timed_store))
            self._committer = Committer(
                writer, self._commit_ranks, self._checkpointer, self._progress
            )
            self._releases.append(self._committer.close)
        except BaseException:
            self._release()
            raise

        self._in_flight = InFlightCommits(self._committer, queue, snapshot_every)
        # Rank 0 alone sends the tables that every rank has a copy of.
        tables = [t for t in consumer.view.tables.values() if t.sharded or ranks.rank == 0]
        published = PublishedHashes(tables, codec, self._note_progress)
        period = snapshot_every or _SCAN_PERIOD
        scanner = self._scanner = UntrackedWriteScanner(
            published, consumer.tables, consumer.pending_ids, ranks, period
        )
        copier = ModelCopier(
            published, store, queue, ranks, self._attribute_check, file_bytes, allow_nonfinite
        )
        self._state_copier = None
        if state is not None:
            self._state_copier = TrainingStateCopier(
                state, store, queue, ranks, file_bytes, period, self._note_progress
            )
            self._releases.append(self._state_copier.writes.close)
        self._builder = CommitBuilder(
            consumer,
            copier,
            self._state_copier,
            scanner,
            self._in_flight,
            Log(timed_store),
            limits,
            override_rollback,
            overwrite_training_state,
        )

        self._releases.append(exits.call_at_exit(self._flush_at_exit))
        with contextlib.suppress(RowDeltaError):  # the first publish raises it, if it still holds
            self._ranks.call(lambda: self._builder.restart_checks.note_start(bool(resume)))

    @property
    def rows_published(self) -> int:
        """The number of rows in all durable commits and checkpoints so far, over all ranks."""
        return self._committer.rows + self._checkpointer.rows

    @property
    def bytes_published(self) -> int:
        """The size of the data files of all durable commits and checkpoints, over all ranks."""
        return self._committer.nbytes + self._checkpointer.nbytes

    def publish(
        self, *, full: bool = False, snapshot: bool = False, metadata: dict[str, Any] | None = None
    ) -> int:
        """Copy the pending rows and the changed dense tensors, and return their commit's seq.

        The commit is written in the background, and ``flush`` waits for it. This call waits only
        while 16 commits or ``max_queue_bytes`` are unwritten. The first publish to a log that has
        commits also waits for its own, since its seq depends on the previous writer.

        If this publish or an earlier one fails, the rows stay pending for the next call.

        Args:
            full: Send every pending row, whatever the limits.
            snapshot: Send the whole model, exactly.
            metadata: A dict of JSON values to store with the commit, of at most 64 KiB. On a
                sharded model, that of rank 0 is stored.

        Raises:
            FencedError: Another writer or a rollback has taken over the log.
            StreamError: The store or another rank has failed, or the publisher is closed.
            DeltaError: A row or a dense tensor is NaN or infinite.
            TrackingError: The model's tables or dense tensors have been replaced or reshaped.
            ExportError: An attribute differs from the value that a program has built in.
        """
        check_flag("full", full)
        check_flag("snapshot", snapshot)
        return self._publish(full, snapshot, metadata)

    def metrics(self) -> PublisherMetrics:
        """Return figures for monitoring. Any thread may call it, and it is not collective."""
        committer, counters, features = self._committer, self._counters.read(), {}
        with contextlib.suppress(TrackingError):  # the tracker was detached
            features = self._tracker.feature_stats()
        newest = committer.newest
        return PublisherMetrics(
            position=None if newest is None else newest.position,
            lag=self._in_flight.num_in_flight,
            age=None if newest is None else time.time() - newest.time,
            is_failing=committer.failure is not None,
            commits_published=committer.commits,
            rows_published=self.rows_published,
            bytes_published=self.bytes_published,
            commit_errors=committer.failures,
            publish_errors=counters[metrics.FAILED_CALLS],
            queued_bytes=self._queue.nbytes,
            publishes=metrics.latency_in(counters),
            features=features,
        )

    def audit(self) -> collections.Counter[str]:
        """Hash every row, and count those that differ from the log and were not pending.

        It reads the whole model, skipped tables too. The next ``publish`` sends the rows found.

        Returns:
            The count for each table that has such rows. It is the same on all ranks.
        """
        self._check_open()
        return self._ranks.call(self._builder.audit)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every publish is durable and visible, and every checkpoint is written.

        Without a ``timeout``, it waits for as long as the writing makes progress.

        Raises:
            FencedError: Another writer or a rollback has taken over the log.
            StreamError: A commit has failed, or the wait has timed out.
        """
        if timeout is not None:
            check_seconds("timeout", timeout, allow_zero=True)
        if self._closed:
            return
        self._check_open()
        self._ranks.settle()
        self._in_flight.flush(timeout)
        self._note_durable()
        self._in_flight.emit_warnings()

    def close(self, *, publish: bool = True) -> None:
        """Publish what is left, wait for it, and release the consumer and the threads.

        It hashes all tracked tables, and publishes once more if anything has changed that the
        limits do not hold back. That commit has the metadata of the one before, so ``restore``
        passes over it. A publisher that has neither committed nor seen a row used adds nothing. If
        it is interrupted, the publisher stays open.

        Args:
            publish: If False, only wait for what has been published.
        """
        check_flag("publish", publish)
        if os.getpid() != self._pid:  # the threads and connections are the parent's
            self._closed = True
            return
        try:
            self.flush()
            if publish and not self._closed:
                self._publish_remaining_changes()
        except (RowDeltaError, RowDeltaWarning):
            self._release()
            raise
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close(publish=kind is None)
        except RowDeltaError:
            if kind is None:  # otherwise this failure would hide the block's own
                raise

    def _publish(
        self, full: bool, snapshot: bool, metadata: Metadata, is_at_close: bool = False
    ) -> int:
        self._check_open()
        publish_once = functools.partial(self._publish_once, full, metadata, is_at_close)
        with self._counters.time_call():
            self._in_flight.make_room()
            try:
                commit = publish_once(snapshot)
            except OutrunError:  # the previous writer has committed again: fence it, and resume
                commit = publish_once(snapshot)
            if commit.restart is not None and self._in_flight.due is SnapshotDue.SNAPSHOT:
                # The resumed history cannot be folded. Write the snapshot now, since a trainer in
                # a crash loop would not get to another publish.
                commit = publish_once(snapshot=True)
                self._in_flight.flush()
        self._metadata = commit.metadata
        self._note_durable()
        self._in_flight.emit_warnings(stacklevel=4)
        self._warn_of_untracked_writes(commit.untracked)
        return commit.position.seq

    def _publish_once(
        self, full: bool, metadata: Metadata, is_at_close: bool, snapshot: bool
    ) -> PendingCommit:
        """Prepare a commit, and hand it to the Committer's thread, on all ranks or on none."""

        def prepare() -> PendingCommit:  # an error in here, on any rank, is raised on all
            commit = self._builder.begin_commit(full, snapshot, checked_metadata(metadata))
            commit.is_at_close = is_at_close
            commit.take_pending_rows()
            self._builder.copy_and_queue(commit, self._builder.select_rows(commit))
            return commit

        self._last_refusal = None
        try:
            commit = self._ranks.call(prepare, then=self._committer.submit)
        except RowDeltaError as error:
            if not isinstance(error, StreamError):
                self._last_refusal = str(error)
            # A store that is down fails this publish and those in flight alike.
            self._in_flight.clean_up(is_reported=isinstance(error, StreamError))
            raise
        if commit.restart is not None:  # its seq is known only once it is in the log
            self._in_flight.flush()
        commit.is_complete = True
        return commit

    def _on_first_rank(self, action: Callable[[], _T]) -> _T | None:
        """Run ``action`` on rank 0. Its result stays there, and its error goes to all ranks."""
        ranks = self._ranks
        return ranks.call(lambda: ranks.on_all_ranks(lambda: action() if ranks.rank == 0 else None))

    def _inherit(self, view: ModelView, log: Log, head: Commit) -> dict[str, StoredProgram]:
        programs = inherited_programs(log, head, view)
        self._attribute_check.expect(programs)
        return programs

    def _publish_remaining_changes(self) -> None:
        """Publish any changes, without repeating the last publish's error about the model."""
        reported = self._last_refusal
        try:
            if self._ranks.call(self._builder.has_unpublished_changes):
                self._publish(False, False, self._metadata, is_at_close=True)
                self.flush()
        except RowDeltaError as error:
            if str(error) != reported:
                raise

    def _check_open(self) -> None:
        if self._closed:
            raise StreamError("the publisher is closed")
        if os.getpid() != self._pid:
            raise StreamError(
                "this Publisher was made before the process forked, and stays with the parent; "
                "make it in the process that publishes"
            )

    def _release(self) -> None:
        self._closed = True
        for release in reversed(self._releases):
            release()

    def _flush_at_exit(self) -> None:
        """Finish what is in flight, and report a failure that nobody has seen."""
        if os.getpid() != self._pid or self._closed:
            return
        self._ranks.settle()
        self._committer.wait()
        self._checkpointer.wait()
        if self._in_flight.has_unreported_failure:
            self._in_flight.flush()

    def _note_durable(self) -> None:
        if self._state_copier is not None and self._committer.newest is not None:
            self._state_copier.note_durable(self._committer.newest)

    def _note_progress(self) -> None:
        self._note_waiting()
        self._commit_ranks.keep_alive()

    def _note_waiting(self) -> None:
        """Hold off the timeouts: a rank that waits for a slow one is not stuck itself."""
        self._progress.note()
        self._ranks.keep_alive()

    def _warn_of_untracked_writes(self, untracked: RowIds) -> None:
        """Warn of untracked writes once a table, unless each publish hashes every row anyway."""
        for fqn, ids in untracked.items():
            logger.info("table %r: found %d rows that were written unseen", fqn, len(ids))
            if fqn not in self._warned and not self._scanner.compares_all:
                self._warned.add(fqn)
                warnings.warn(
                    f"table {fqn!r} was written in a way that tracking cannot see, such as through "
                    f".data. All {len(ids)} such rows are sent now, and each publish hashes the "
                    "whole table while that goes on. Call tracker.mark after such a write to save "
                    "that time.",
                    RowDeltaWarning,
                    stacklevel=4,
                )


def _check_can_restore(
    state: StatefulObjects,
    consumer: Consumer,
    group: dist.ProcessGroup | None,
    limits: Selection,
    wire: Wire,
) -> None:
    """Raise ArgumentError unless each commit will hold the trainer's whole state, exactly."""
    obstacles = {
        f"wire={wire!r}": CODECS[wire].is_lossy,
        "top_percentage, per_table_percentage or max_bytes": limits.is_limited,
        "a tracker that skips tables": len(consumer.tables) < len(consumer.view.tables),
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise ArgumentError(
                f"training_state needs exact commits, and cannot go with {obstacle}. Track all "
                "tables, and make two Publishers: one with training_state to a log for restarts, "
                "and one with the limits or the wire to a second log for replicas."
            )
    is_one_of_many = group is None and dist.is_initialized() and dist.get_world_size() > 1
    if is_one_of_many and (names := state.may_differ_by_rank()):
        raise ArgumentError(
            f"training_state[{names[0]!r}] may differ from rank to rank, and the model is not "
            "sharded. Make the Publisher on every rank that trains it, with their process_group, "
            "and pass that to restore too."
        )


def _check_fencing_if_reachable(writer: RecordWriter, store: Store) -> None:
    with contextlib.suppress(OSError):  # the first publish checks again, and raises the error
        writer.check_fencing(store)
