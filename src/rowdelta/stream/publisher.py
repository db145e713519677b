"""``Publisher``: the trainer's end of the log."""

import atexit
import collections
import logging
import multiprocessing.util
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

from rowdelta.arguments import (
    check_flag,
    check_seconds,
    check_size,
    check_type,
    checked_count,
    checked_timeout,
)
from rowdelta.errors import (
    ArgumentError,
    RowDeltaError,
    RowDeltaWarning,
    StreamError,
    TrackingError,
)
from rowdelta.log.log import Log
from rowdelta.log.records import WIRES, Wire
from rowdelta.log.store import StorageOptions, Url, WatchedStore, open_store
from rowdelta.log.writer import FILE_BYTES
from rowdelta.model.walk import refreshed
from rowdelta.ops import transfer
from rowdelta.ops.transfer import Task
from rowdelta.ranks import Ranks
from rowdelta.stream.backlog import Backlog
from rowdelta.stream.budget import with_costs
from rowdelta.stream.commit_sink import CommitSink
from rowdelta.stream.committer import FENCING_IS_OFF, Committer
from rowdelta.stream.delivery import DeliveryQueue, retrying
from rowdelta.stream.draft import Draft
from rowdelta.stream.ledger import Ledger
from rowdelta.stream.recheck import Findings, Ids, Recheck, union
from rowdelta.stream.schedule import Schedule
from rowdelta.stream.sender import Sender
from rowdelta.tracking.consumer import Claim
from rowdelta.tracking.selection import Selection
from rowdelta.tracking.tracker import Tracker
from rowdelta.worker import Progress

logger = logging.getLogger(__name__)

_RECHECK_PERIOD = 1000  # in publishes, where snapshot_every does not give it


class Publisher:
    """Appends a tracker's changes to the log at ``url``, a directory or an fsspec URL.

    Its first commit is a full snapshot under a new run id, which fences any earlier writer. Call it
    from the training thread. On a sharded model, creating it, ``publish``, ``audit`` and ``close``
    are collective, and each rank writes its own rows. As a context manager, it closes on exit.

    An exception at any point, Ctrl-C too, loses no row: the next ``publish`` sends it.

    Args:
        tracker: From ``track``. The publisher reads it through a consumer of its own.
        url: The log's directory or fsspec URL.
        top_percentage: The fraction of each table's pending rows to send, the most changed first.
        per_table_percentage: The same, for single tables by fqn.
        max_bytes: A budget for each delta, filled with the most changed rows of all tables.
        max_age: A row that this many deltas have left out goes with the next.
        wire: ``fp16`` and ``int8`` shrink the rows of deltas, and lose precision.
        snapshot_every: Add a snapshot for late joiners after this many deltas; None for never.
            Every row is checked for unseen writes once in as many publishes, or in 1000.
        keep_snapshots: Delete what is older than this many snapshots; None keeps everything.
        allow_nonfinite: Publish NaN and infinite values, which are refused by default.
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
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        max_bytes: int | None = None,
        max_age: int | None = None,
        wire: Wire = "exact",
        snapshot_every: int | None = 1000,
        keep_snapshots: int | None = 3,
        allow_nonfinite: bool = False,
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
        if keep_snapshots is not None:
            keep_snapshots = checked_count("keep_snapshots", keep_snapshots)
        timeout = checked_timeout(timeout)
        check_type("per_table_percentage", per_table_percentage, Mapping | None, "a dict")
        check_flag("allow_nonfinite", allow_nonfinite)
        retry = retrying(retries, backoff)
        self._limits = Selection(top_percentage, per_table_percentage or {}, max_bytes, max_age)
        self._wire = wire
        self._allow_nonfinite = allow_nonfinite
        self._pid = os.getpid()
        self._closed = False
        self._warned: set[str] = set()
        self._releases: list[Callable[[], None]] = []  # each is safe to repeat

        store = WatchedStore(open_store(url, storage_options), self._note_progress)
        try:
            self._consumer = tracker.open_consumer()
            self._releases.append(self._consumer.close)
            view = refreshed(self._consumer.view)
            self._consumer.check(self._limits)
            self._selection = with_costs(self._limits, view, self._consumer.fqns, wire)

            # Commits run beside the trainer's own calls, so the two need separate connections.
            self._ranks = Ranks.beside(view.group, timeout)
            self._releases.append(self._ranks.close)
            self._commit_ranks = Ranks.beside(view.group, timeout, self._note_waiting)
            self._releases.append(self._commit_ranks.close)
            # Among several ranks, the others time out first, and can tell more.
            self._progress = Progress(timeout if view.num_ranks == 1 else 2 * timeout)
            queue = DeliveryQueue(max_queue_bytes, retry, self._progress)
            self._releases.append(queue.close)
            self._committer = Committer(
                Log(store), self._commit_ranks, retry, keep_snapshots, self._progress
            )
            self._releases.append(self._committer.close)
            if not store.creates_exclusively:
                warnings.warn(FENCING_IS_OFF.format(store.url), RowDeltaWarning, stacklevel=2)
        except BaseException:
            self._release()
            raise

        is_first_rank = self._ranks.rank == 0  # it sends what all ranks hold alike
        tables = [table for table in view.tables.values() if table.sharded or is_first_rank]
        self._ledger = Ledger(tables, wire, self._note_progress)
        period = snapshot_every or _RECHECK_PERIOD
        self._recheck = Recheck(self._ledger, self._consumer, self._ranks, period)
        self._sink = CommitSink(store, queue, file_bytes)
        self._sender: Sender | None = None
        self._backlog = Backlog(self._committer, self._sink, Schedule(snapshot_every))

        atexit.register(self._flush_at_exit)
        self._releases.append(lambda: atexit.unregister(self._flush_at_exit))
        # A child of multiprocessing skips atexit.
        finalizer = multiprocessing.util.Finalize(None, self._flush_at_exit, exitpriority=0)
        self._releases.append(finalizer.cancel)

    @property
    def rows_published(self) -> int:
        """The rows of all durable commits so far, over all ranks."""
        return self._committer.rows

    @property
    def bytes_published(self) -> int:
        """The size of their data files."""
        return self._committer.nbytes

    def publish(self, *, full: bool = False, snapshot: bool = False) -> int:
        """Copy the pending rows and the dense state, queue them, and return their seq.

        ``full`` sends every pending row, whatever the limits. ``snapshot`` sends the whole model,
        exactly. If this publish or an earlier one has failed, it raises and the rows stay pending;
        the next call carries on.

        The first publish to a log that has commits waits until it has landed. Only then is its seq
        known, since the writer before may still be at work.
        """
        check_flag("full", full)
        check_flag("snapshot", snapshot)
        self._check_open()
        self._backlog.make_room()
        try:
            draft = self._ranks.call(lambda: self._draft(full, snapshot), self._committer.submit)
        except RowDeltaError as error:
            # A store that is down fails this publish and those in flight alike.
            self._backlog.tidy(is_reported=isinstance(error, StreamError))
            raise
        if draft.takeover is not None:
            self._backlog.flush()
        draft.is_complete = True
        self._warn_of(draft.unseen)
        return draft.position.seq

    def audit(self) -> collections.Counter[str]:
        """Hash every row, and count those that differ from the log and were not pending.

        The result has an entry for each table with such rows, and is the same on all ranks. The
        next ``publish`` sends them. It reads the whole model, skipped tables too.
        """
        self._check_open()
        return self._ranks.call(self._audit)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every publish is durable and visible. Raises what went wrong.

        Without a ``timeout``, it waits for as long as the writing makes progress.
        """
        if timeout is not None:
            check_seconds("timeout", timeout, allow_zero=True)
        if self._closed:
            return
        self._check_open()
        self._ranks.settle()
        self._backlog.flush(timeout)

    def close(self) -> None:
        """Flush, and release the consumer and the threads. It does not publish.

        If the wait is interrupted, the publisher stays open.
        """
        if os.getpid() != self._pid:  # the threads and connections are the parent's
            self._closed = True
            return
        try:
            self.flush()
        except (RowDeltaError, RowDeltaWarning):
            self._release()
            raise
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except RowDeltaError:
            if kind is None:  # otherwise this failure would hide the block's own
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
        if self._backlog.has_unreported_failure:
            self._backlog.flush()

    def _note_progress(self) -> None:
        self._note_waiting()
        self._commit_ranks.keep_alive()

    def _note_waiting(self) -> None:
        """A rank that waits for a slow one is not stuck itself."""
        self._progress.note()
        self._ranks.keep_alive()

    def _recover(self) -> bool:
        """Undo what has failed on any rank. Returns whether a checkpoint is due."""
        backlog = self._backlog
        outlooks = self._ranks.gather((backlog.needs_recovery, backlog.checkpoint_is_due))
        if any(needs_recovery for needs_recovery, _ in outlooks):
            backlog.recover(self._ranks)
            return any(self._ranks.gather(backlog.checkpoint_is_due))
        return any(is_due for _, is_due in outlooks)

    def _draft(self, full: bool, snapshot: bool) -> Draft:
        """Consume the pending rows, and queue this rank's part of a commit."""
        wants_checkpoint = self._recover() and not snapshot
        sender = self._checked_sender()
        position, takeover = self._backlog.next_position, None
        begins_run = position is None
        if position is None:
            position, takeover = self._ranks.from_first(self._committer.start_of_run)
            self._ledger.begin_run()
        claim = Claim(self._consumer, wants_rows=False)
        draft = Draft(position, sender.view.schema, claim, begins_run, takeover, wants_checkpoint)
        draft.wants_snapshot = snapshot or begins_run or wants_checkpoint
        self._backlog.add(draft)

        if snapshot or begins_run:
            claim.take(Selection(), self._ranks)
        else:
            findings = self._claim_and_recheck(draft, sender, full)
            ids = union(claim.ids, draft.audited)
            draft.unseen = findings.unseen
            wire = "exact" if wants_checkpoint else self._wire
            draft.parts["delta"] = sender.send(draft, union(ids, findings.rows), wire)
        if draft.wants_snapshot:
            draft.parts["snapshot"] = sender.send(draft, None, "exact")
        return draft

    def _claim_and_recheck(self, draft: Draft, sender: Sender, full: bool) -> Findings:
        claim = draft.claim
        if draft.wants_checkpoint:  # this delta must lead to the very state of the snapshot
            claim.take(Selection(), self._ranks)
            return self._recheck.everything(union(claim.ids, draft.audited))
        selection = Selection() if full else self._selection
        claim.take_rows(selection)
        tasks: list[Task[Any]] = [  # they share a sync
            claim.narrow(selection, self._ranks),
            self._recheck.compare_slice(draft.position.seq),
            sender.stale_aliases(),
        ]
        _, compared, aliased = transfer.run(transfer.together(tasks))
        findings = self._recheck.findings(compared, union(claim.ids, draft.audited))
        return Findings(union(findings.rows, aliased), findings.unseen)

    def _checked_sender(self) -> Sender:
        """The names and shapes of the dense state are those that the first publish finds."""
        has_published = self._backlog.next_position is not None or self._committer.has_committed
        if self._sender is None or not has_published:
            view = refreshed(self._consumer.view)
            self._selection = with_costs(self._limits, view, self._consumer.fqns, self._wire)
            self._sender = Sender(
                view, self._ledger, self._sink, self._ranks.rank, self._allow_nonfinite
            )
        name = self._sender.view.changed_tensor()
        if name is not None and self._sender.view.replaced() is None:  # or the tracker says more
            raise TrackingError(
                f"the dense tensor {name!r} has appeared, gone or changed shape since the first "
                "publish, so nothing is published. Make a new Publisher, and give the replicas "
                "the new shapes; or make it a buffer with persistent=False."
            )
        return self._sender

    def _audit(self) -> collections.Counter[str]:
        self._recover()
        if self._backlog.next_position is None:  # the next commit holds everything
            return collections.Counter()
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        found, counts = self._recheck.audit(known=self._backlog.audited)
        self._backlog.audited = union(self._backlog.audited, found)
        return counts

    def _warn_of(self, unseen: Ids) -> None:
        for fqn, ids in unseen.items():
            logger.warning("table %r: found %d rows that were written unseen", fqn, len(ids))
            if fqn not in self._warned:
                self._warned.add(fqn)
                warnings.warn(
                    f"table {fqn!r} was written in a way that tracking cannot see, such as through "
                    f".data, so replicas have served stale rows. {len(ids)} such rows are sent "
                    "now, and any others as they are found. Call tracker.mark after such a write, "
                    "or publisher.audit to find them all at once.",
                    RowDeltaWarning,
                    stacklevel=3,
                )


def _check_file_options(wire: Wire, file_bytes: int) -> None:
    if wire not in WIRES:
        raise ArgumentError(f"wire must be one of {WIRES}, not {wire!r}")
    check_size("file_bytes", file_bytes)
    if file_bytes > 1 << 30:
        raise ArgumentError(f"file_bytes must be between 1 and 2**30, not {file_bytes}")
