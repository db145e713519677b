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
from rowdelta.log.format.records import WIRES, Commit, Wire
from rowdelta.log.storage import fencing
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Store, Url, WatchedStore, open_store
from rowdelta.log.storage.writer import FILE_BYTES
from rowdelta.metrics import PublisherMetrics
from rowdelta.model.view import ModelView
from rowdelta.model.walk import refreshed
from rowdelta.publisher.attribute_check import AttributeCheck
from rowdelta.publisher.commit.checkpointer import Checkpointer
from rowdelta.publisher.commit.committer import Committer
from rowdelta.publisher.commit.delivery import DeliveryQueue, retrying
from rowdelta.publisher.commit.in_flight import InFlightCommits
from rowdelta.publisher.commit.pending import PendingCommit
from rowdelta.publisher.commit.program_files import (
    Prefixes,
    Programs,
    StoredProgram,
    inherited_programs,
    stored_programs,
)
from rowdelta.publisher.commit.runs import Runs
from rowdelta.publisher.commit.schedule import Due, Schedule
from rowdelta.publisher.commit.sink import CommitSink
from rowdelta.publisher.commit_builder import CommitBuilder, Policy
from rowdelta.publisher.diff.budget import with_costs
from rowdelta.publisher.diff.untracked_writes import Ids
from rowdelta.publisher.metadata import checked_metadata
from rowdelta.tracking.top_k import Selection
from rowdelta.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_SCAN_PERIOD = 1000  # in publishes, where snapshot_every does not give it


class Publisher:
    """Appends a tracker's changes to the log at ``url``, a directory or an fsspec URL.

    Its first commit begins a new run, which fences any earlier writer. That is a full snapshot,
    unless it resumes. Call it from the training thread. On a sharded model, creating it,
    ``publish``, ``audit`` and ``close`` are collective, and each rank writes its own rows. As a
    context manager, it closes on exit, and publishes no more if the block has raised.

    An exception at any point, Ctrl-C too, loses no row: the next ``publish`` sends it.

    Args:
        tracker: From ``track``. The publisher reads it through a consumer of its own.
        url: The log's directory or fsspec URL.
        program: What replicas serve, for ``Replica.open``: an ExportedProgram, the path of a
            ``.pt2`` (compiled or not), or a dict of those by name. The log stores each once,
            without weights. On a sharded model, only that of rank 0 counts.
        program_prefix: The submodule that a program is of, if it fits several; or a dict of those.
        inherit_programs: In place of ``program``, keep those of the log's head. This vouches that
            the model's code has not changed, which no check of its weights can show.
        allow_changed: Attributes, by dotted name, that may differ from what a program has built in,
            since no output depends on them. ``publish`` raises for any other that does.
        resume: Continue the log: the first commit holds only what differs from its head. On an
            empty log, a damaged one or another model's, it is a snapshot.
        override_rollback: Begin on top of a rollback with other weights than it restored.
        top_percentage: The fraction of each table's pending rows to send, the most changed first.
        per_table_percentage: The same, for single tables by fqn.
        max_bytes: A budget for each delta, filled with the most changed rows of all tables.
        max_age: A row that this many deltas have left out goes with the next.
        wire: ``fp16`` and ``int8`` shrink the rows of deltas, and lose precision.
        snapshot_every: Fold a snapshot for late joiners, in the background, after this many
            deltas; None for never. Every row is checked for unseen writes at least once in as many
            publishes, or in 1000.
        keep_snapshots: Keep the history from this many snapshots on. Restarts do not push out a
            run that was longer than theirs.
        keep_seconds: Also keep every state that has been the head within this time. What neither
            limit asks for is deleted, unless both are None.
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
        _check_file_options(wire, file_bytes)
        if snapshot_every is not None:
            snapshot_every = checked_count("snapshot_every", snapshot_every)
        retention = _checked_retention(keep_snapshots, keep_seconds)
        timeout = checked_timeout(timeout)
        check_type("per_table_percentage", per_table_percentage, Mapping | None, "a dict")
        check_flag("allow_nonfinite", allow_nonfinite)
        check_flag("allow_unfenced", allow_unfenced)
        check_flag("resume", resume)
        check_flag("override_rollback", override_rollback)
        check_flag("inherit_programs", inherit_programs)
        if inherit_programs and program is not None:
            raise ArgumentError("pass program or inherit_programs=True, and not both")
        allow_changed = checked_names("allow_changed", allow_changed)
        retry = retrying(retries, backoff)
        limits = Selection(top_percentage, per_table_percentage or {}, max_bytes, max_age)
        period = snapshot_every or _SCAN_PERIOD
        policy = Policy(limits, wire, allow_nonfinite, period, override_rollback)
        self._pid = os.getpid()
        self._tracker = tracker
        self._counters = metrics.Counters()
        self._closed = False
        self._metadata: dict[str, Any] | None = None  # of the last publish
        self._refusal: str | None = None  # why the last publish raised, if the model was at fault
        self._warned: set[str] = set()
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
            with_costs(limits, view, consumer.fqns, wire)  # raises if max_bytes is too small

            # Commits run beside the trainer's own calls, so the two need separate connections.
            self._ranks = Ranks.beside(view.group, timeout)
            self._releases.append(self._ranks.close)
            programs = self._on_first_rank(
                lambda: stored_programs(program, program_prefix, view, storage_options)
            )
            self._attribute_check = AttributeCheck(view, allow_changed)
            self._on_first_rank(lambda: self._attribute_check.expect(programs or {}))
            self._commit_ranks = Ranks.beside(view.group, timeout, self._note_waiting)
            self._releases.append(self._commit_ranks.close)
            # Among several ranks, the others time out first, and can tell more.
            self._progress = Progress(timeout if view.num_ranks == 1 else 2 * timeout)
            queue = self._queue = DeliveryQueue(max_queue_bytes, retry, self._progress)
            self._releases.append(queue.close)
            self._checkpointer = Checkpointer(
                bare_store, view, retention, retry, file_bytes, timeout
            )
            self._releases.append(self._checkpointer.close)
            inherit = functools.partial(self._inherit, view) if inherit_programs else None
            runs = Runs(Log(store), retry, bool(resume), programs, inherit, allow_unfenced)
            timed_store = WatchedStore(bare_store, self._note_progress, timeout)
            self._on_first_rank(lambda: _check_fencing_if_reachable(runs, timed_store))
            self._committer = Committer(
                store.url, runs, self._commit_ranks, self._checkpointer, self._progress
            )
            self._releases.append(self._committer.close)
        except BaseException:
            self._release()
            raise

        sink = CommitSink(store, queue, file_bytes)
        self._in_flight = InFlightCommits(
            self._committer, self._checkpointer, sink, Schedule(snapshot_every)
        )
        self._commit_builder = CommitBuilder(
            consumer,
            policy,
            Log(timed_store),
            self._ranks,
            sink,
            self._committer,
            self._in_flight,
            self._attribute_check,
            self._note_progress,
        )

        self._releases.append(exits.call_at_exit(self._flush_at_exit))
        # A model that has a rollback's weights now may be trained before its first publish.
        with contextlib.suppress(RowDeltaError):  # that publish raises it, if it still holds
            self._ranks.call(self._commit_builder.check_rollback)

    @property
    def rows_published(self) -> int:
        """The rows of all durable commits and checkpoints so far, over all ranks."""
        return self._committer.rows + self._checkpointer.rows

    @property
    def bytes_published(self) -> int:
        """The size of their data files."""
        return self._committer.nbytes + self._checkpointer.nbytes

    def publish(
        self, *, full: bool = False, snapshot: bool = False, metadata: dict[str, Any] | None = None
    ) -> int:
        """Copy the pending rows and the dense tensors that have changed, and return their seq.

        ``full`` sends every pending row, whatever the limits. ``snapshot`` sends the whole model,
        exactly. If this publish or an earlier one has failed, it raises and the rows stay pending;
        the next call carries on.

        ``metadata`` is stored with the commit: a dict of JSON values, of at most 64 KiB. On a
        sharded model it is that of rank 0.

        The first publish to a log that has commits waits until it has landed. Only then is its seq
        known, since the writer before may still be at work.
        """
        check_flag("full", full)
        check_flag("snapshot", snapshot)
        self._check_open()
        with self._counters.timing():
            pending_commit = self._publish(full, snapshot, metadata)
        self._metadata = pending_commit.metadata
        self._in_flight.warn()
        self._warn_of(pending_commit.unseen)
        return pending_commit.position.seq

    def metrics(self) -> PublisherMetrics:
        """Its figures, for monitoring. Any thread may call it, and it is not collective."""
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

        The result has an entry for each table with such rows, and is the same on all ranks. The
        next ``publish`` sends them. It reads the whole model, skipped tables too.
        """
        self._check_open()
        return self._ranks.call(self._commit_builder.audit)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every publish is durable and visible. Raises what went wrong.

        It waits for checkpoints too. Without a ``timeout``, it does so for as long as the writing
        makes progress.
        """
        if timeout is not None:
            check_seconds("timeout", timeout, allow_zero=True)
        if self._closed:
            return
        self._check_open()
        self._ranks.settle()
        self._in_flight.flush(timeout)
        self._in_flight.warn()

    def close(self, *, publish: bool = True) -> None:
        """Bring the log level with the model, and release the consumer and the threads.

        It hashes all tracked tables, and publishes once more if anything has changed that the
        limits do not hold back. That commit has the metadata of the one before. A publisher that
        has neither committed nor seen a row used adds nothing. If it is interrupted, the publisher
        stays open.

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
                self._publish_the_rest()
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

    def _on_first_rank(self, action: Callable[[], _T]) -> _T | None:
        """Its result stays on rank 0, and its error goes to all ranks."""
        ranks = self._ranks
        return ranks.call(lambda: ranks.everywhere(lambda: action() if ranks.rank == 0 else None))

    def _inherit(self, view: ModelView, log: Log, head: Commit) -> dict[str, StoredProgram]:
        programs = inherited_programs(log, head, view)
        self._attribute_check.expect(programs)
        return programs

    def _publish_the_rest(self) -> None:
        """It does not raise again what the last publish has just raised about the model."""
        reported = self._refusal
        try:
            if self._ranks.call(self._commit_builder.has_unpublished_changes):
                self.publish(metadata=self._metadata)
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

    def _note_progress(self) -> None:
        self._note_waiting()
        self._commit_ranks.keep_alive()

    def _note_waiting(self) -> None:
        """A rank that waits for a slow one is not stuck itself."""
        self._progress.note()
        self._ranks.keep_alive()

    def _publish(
        self, full: bool, snapshot: bool, metadata: dict[str, Any] | None
    ) -> PendingCommit:
        self._in_flight.make_room()
        try:
            pending_commit = self._attempt(full, snapshot, metadata)
        except OutrunError:  # this time, the writer before is fenced first
            pending_commit = self._attempt(full, snapshot, metadata)
        if pending_commit.way_in is not None and self._in_flight.due is Due.SNAPSHOT:
            # What it has resumed cannot be folded, and a crash loop gets to no later publish.
            pending_commit = self._attempt(full, True, metadata)
            self._in_flight.flush()
        return pending_commit

    def _attempt(
        self, full: bool, snapshot: bool, metadata: dict[str, Any] | None
    ) -> PendingCommit:
        def prepare() -> PendingCommit:  # inside the call, so that all ranks refuse what one does
            return self._commit_builder.pending_commit(full, snapshot, checked_metadata(metadata))

        self._refusal = None
        try:
            pending_commit = self._ranks.call(prepare, self._committer.submit)
        except RowDeltaError as error:
            if not isinstance(error, StreamError):
                self._refusal = str(error)
            # A store that is down fails this publish and those in flight alike.
            self._in_flight.tidy(is_reported=isinstance(error, StreamError))
            raise
        if pending_commit.way_in is not None:
            self._in_flight.flush()
        pending_commit.is_complete = True
        return pending_commit

    def _warn_of(self, unseen: Ids) -> None:
        """A small model is hashed whole at each publish, so there such writes cost nothing."""
        for fqn, ids in unseen.items():
            logger.info("table %r: found %d rows that were written unseen", fqn, len(ids))
            if fqn not in self._warned and not self._commit_builder.compares_all_rows:
                self._warned.add(fqn)
                warnings.warn(
                    f"table {fqn!r} was written in a way that tracking cannot see, such as through "
                    f".data. All {len(ids)} such rows are sent now, and each publish hashes the "
                    "whole table while that goes on. Call tracker.mark after such a write to save "
                    "that time.",
                    RowDeltaWarning,
                    stacklevel=3,
                )


def _check_fencing_if_reachable(runs: Runs, store: Store) -> None:
    with contextlib.suppress(OSError):  # the first publish asks again, and raises that
        runs.check_fencing(store)


def _checked_retention(keep_snapshots: int | None, keep_seconds: float | None) -> Retention:
    if keep_snapshots is not None:
        keep_snapshots = checked_count("keep_snapshots", keep_snapshots)
    if keep_seconds is not None:
        check_seconds("keep_seconds", keep_seconds, allow_zero=True)
    return Retention(keep_snapshots, keep_seconds, outlasts_restarts=True)


def _check_file_options(wire: Wire, file_bytes: int) -> None:
    if wire not in WIRES:
        raise ArgumentError(f"wire must be one of {WIRES}, not {wire!r}")
    check_size("file_bytes", file_bytes)
    if file_bytes > 1 << 30:
        raise ArgumentError(f"file_bytes must be between 1 and 2**30, not {file_bytes}")
