"""Decides what each publish holds, and has it copied."""

import collections
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import DeltaError, FormatError, TrackingError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.admin.resumption import Resumption
from rowdelta.log.format import digests
from rowdelta.log.format.records import Digests, Wire
from rowdelta.log.storage.log import Log
from rowdelta.model.walk import refreshed
from rowdelta.publisher.attribute_check import AttributeCheck
from rowdelta.publisher.commit.committer import Committer
from rowdelta.publisher.commit.in_flight import InFlightCommits
from rowdelta.publisher.commit.pending import PendingCommit
from rowdelta.publisher.commit.schedule import Due
from rowdelta.publisher.commit.sink import CommitSink
from rowdelta.publisher.diff.budget import with_costs
from rowdelta.publisher.diff.comparison import compare_with_head
from rowdelta.publisher.diff.published_hashes import PublishedHashes
from rowdelta.publisher.diff.rollback_guard import RollbackGuard
from rowdelta.publisher.diff.untracked_writes import Ids, UntrackedWriteScanner, union, without
from rowdelta.publisher.sender import Sender
from rowdelta.tracking.consumer import Consumer, ReadTransaction
from rowdelta.tracking.top_k import Selection

logger = logging.getLogger(__name__)

Metadata = dict[str, Any] | None


@dataclass(frozen=True)
class Policy:
    """What deltas hold. The fields are the Publisher's options.

    Attributes:
        recheck_period: In how many publishes, at most, every row is hashed once.
    """

    limits: Selection
    wire: Wire
    allow_nonfinite: bool
    scan_period: int
    override_rollback: bool


class CommitBuilder:
    """Its methods are collective, and need a ``call`` of ``ranks`` on the training thread.

    Args:
        log: For reading, with a timeout.
        on_progress: Called now and then during long work.
    """

    def __init__(
        self,
        consumer: Consumer,
        policy: Policy,
        log: Log,
        ranks: Ranks,
        sink: CommitSink,
        committer: Committer,
        in_flight: InFlightCommits,
        attribute_check: AttributeCheck,
        on_progress: Callable[[], None],
    ) -> None:
        self._consumer = consumer
        self._policy = policy
        self._log = log
        self._ranks = ranks
        self._sink = sink
        self._committer = committer
        self._in_flight = in_flight
        self._attribute_check = attribute_check
        self._on_progress = on_progress
        is_first_rank = ranks.rank == 0  # it sends what all ranks hold alike
        tables = [t for t in consumer.view.tables.values() if t.sharded or is_first_rank]
        self._published_hashes = PublishedHashes(tables, policy.wire, on_progress)
        self._scanner = UntrackedWriteScanner(
            self._published_hashes, consumer, ranks, policy.scan_period
        )
        self._selection = policy.limits
        self._sender: Sender | None = None
        self._rollback_guard = RollbackGuard(log, consumer, ranks, self._hash_model)

    @property
    def compares_all_rows(self) -> bool:
        """Whether each publish finds every unseen write, since the model is small."""
        return self._scanner.compares_all

    def check_rollback(self) -> None:
        """Raise FencedError if the first commit would undo a rollback."""
        if not self._policy.override_rollback:
            self._rollback_guard.check()

    def pending_commit(self, full: bool, snapshot: bool, metadata: Metadata) -> PendingCommit:
        """Consume the pending rows, and queue this rank's part of a commit."""
        due = self._recover()
        sender = self._checked_sender()
        position, schema = self._in_flight.next_position, sender.view.schema
        if position is None:
            return self._first_of_run(sender, snapshot, metadata)
        transaction = ReadTransaction(self._consumer, wants_rows=False)
        if snapshot or due is Due.SNAPSHOT:
            return self._snapshot(
                PendingCommit("snapshot", position, schema, transaction, metadata), sender
            )

        pending_commit = PendingCommit("delta", position, schema, transaction, metadata)
        pending_commit.wants_checkpoint = due is Due.CHECKPOINT
        self._in_flight.add(pending_commit)
        selection = Selection() if full or pending_commit.wants_checkpoint else self._selection
        wire = "exact" if pending_commit.wants_checkpoint else self._policy.wire
        pending_commit.part = sender.send_delta(
            pending_commit, self._claim_rows(pending_commit, sender, selection), wire
        )
        return pending_commit

    def audit(self) -> collections.Counter[str]:
        """As ``Publisher.audit``."""
        self._recover()
        if self._in_flight.next_position is None:  # the next commit looks at everything
            return collections.Counter()
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        found, counts = self._scanner.audit(known=self._in_flight.audited)
        self._in_flight.audited = union(self._in_flight.audited, found)
        return counts

    def has_unpublished_changes(self) -> bool:
        """Whether the model differs from the log in anything that no limit holds back.

        It hashes all tracked tables. The next commit holds the rows that it finds written unseen.
        """
        self._recover()
        if self._in_flight.next_position is None:  # the next commit begins a run
            return self._committer.has_committed or self._has_used_the_model()
        sender, consumer = self._checked_sender(), self._consumer
        pending = self._pending_ids()
        consumer.view.flush_caches()
        changed = self._scanner.changed_rows(consumer.fqns)
        self._in_flight.audited = union(self._in_flight.audited, without(changed, pending))
        transfer.run(self._attribute_check.run(is_thorough=True))
        differences = [
            bool(self._in_flight.audited),
            any(not self._selection.limits(fqn) for fqn in changed),
            sender.dense_digests() != self._published_hashes.dense,
            self._ranks.rank == 0 and sender.extra_state() != self._committer.newest_extra_state,
        ]
        return any(self._ranks.gather(any(differences)))

    def _has_used_the_model(self) -> bool:
        """An idle publisher must not take the log from a live trainer."""
        return any(self._ranks.gather(any(map(len, self._pending_ids().values()))))

    def _pending_ids(self) -> Ids:
        return {} if self._consumer.is_closed else self._consumer.pending_ids()

    def _hash_model(self) -> Digests:
        """It fills the ledger, so it is only for the time before the first commit."""
        sender = self._checked_sender()
        self._consumer.view.flush_caches()
        self._published_hashes.begin_run()
        transfer.run(self._published_hashes.adopt_model())
        ours = Digests(self._published_hashes.digests().tables, sender.dense_digests())
        return digests.combine(self._ranks.gather(ours))

    def _recover(self) -> Due:
        """Undo what has failed on any rank. Returns what the schedule asks of the next commit."""
        in_flight = self._in_flight
        outlooks = self._ranks.gather((in_flight.needs_recovery, in_flight.due))
        if any(needs_recovery for needs_recovery, _ in outlooks):
            in_flight.recover(self._ranks)
            return max(self._ranks.gather(in_flight.due))
        return max(due for _, due in outlooks)

    def _checked_sender(self) -> Sender:
        """The names and shapes of the dense state are those that the first publish finds."""
        has_published = self._in_flight.next_position is not None or self._committer.has_committed
        if self._sender is None or not has_published:
            view, policy = refreshed(self._consumer.view), self._policy
            self._selection = with_costs(policy.limits, view, self._consumer.fqns, policy.wire)
            parts = (self._published_hashes, self._sink, self._ranks, self._attribute_check)
            self._sender = Sender(view, *parts, policy.allow_nonfinite, self._on_progress)
        name = self._sender.view.changed_tensor()
        if name is not None and self._sender.view.replaced() is None:  # or the tracker says more
            raise TrackingError(
                f"the dense tensor {name!r} has appeared, gone or changed shape since the first "
                "publish, so nothing is published. Make a new Publisher, and give the replicas "
                "the new shapes; or make it a buffer with persistent=False."
            )
        if (fqn := self._sender.view.repooled()) is not None:
            raise TrackingError(
                f"table {fqn!r} has changed its mode or padding_idx since the first publish, so "
                "nothing is published. Make a new Publisher, and give the replicas the new pooling."
            )
        return self._sender

    def _claim_rows(
        self, pending_commit: PendingCommit, sender: Sender, selection: Selection
    ) -> Ids:
        """The rows that replicas may lack. Before a checkpoint, that means lack exactly."""
        transaction, is_exact = pending_commit.transaction, pending_commit.wants_checkpoint
        transaction.take_rows(selection)
        pending = union(transaction.ids, pending_commit.audited)  # before the limits leave some out
        tasks: list[Task[Any]] = [  # they share a sync
            transaction.narrow(selection, self._ranks),
            self._scanner.compare_some(pending_commit.position.seq, is_wide=is_exact),
            sender.stale_aliases(),
        ]
        _, compared, aliased = transfer.run(transfer.together(tasks))
        pending_commit.unseen = self._scanner.unseen(compared, pending)
        ids = union(
            union(transaction.ids, pending_commit.audited), union(pending_commit.unseen, aliased)
        )
        if is_exact:
            skipped = {fqn: d.stale for fqn, d in compared.items() if fqn not in transaction.ids}
            ids = union(union(ids, skipped), self._published_hashes.inexact_rows())
        return ids

    def _first_of_run(self, sender: Sender, snapshot: bool, metadata: Metadata) -> PendingCommit:
        schema = sender.view.schema
        start = self._ranks.from_first(lambda: self._committer.start_of_run(schema, snapshot))
        if start.takeover is not None:  # after the start, which notices any later rollback itself
            self.check_rollback()
        if start.resumption is not None:
            stale = self._compare(start.resumption, sender)
            if stale is not None:
                return self._resume(start.resumption, stale, sender, metadata)
        self._published_hashes.begin_run()
        transaction = ReadTransaction(self._consumer, wants_rows=False)
        pending_commit = PendingCommit(
            "snapshot", start.position, schema, transaction, metadata, True, start.takeover
        )
        return self._snapshot(pending_commit, sender)

    def _snapshot(self, pending_commit: PendingCommit, sender: Sender) -> PendingCommit:
        self._in_flight.add(pending_commit)
        pending_commit.transaction.take(Selection(), self._ranks)
        pending_commit.part = sender.send_snapshot(pending_commit)
        return pending_commit

    def _compare(self, resumption: Resumption, sender: Sender) -> Ids | None:
        """The rows that differ from the head, or None if damage keeps that from being known."""
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        self._published_hashes.begin_run()
        stale, dense = None, sender.dense.keys()
        try:
            stale = compare_with_head(
                self._log, resumption, self._published_hashes, dense, self._ranks
            )
        except (FormatError, DeltaError) as error:
            logger.warning("%r cannot be resumed: %s", self._log.url, error)
        self._ranks.from_first(lambda: self._committer.check_still_head(resumption))
        return stale

    def _resume(
        self, resumption: Resumption, stale: Ids, sender: Sender, metadata: Metadata
    ) -> PendingCommit:
        """The delta is exact, as a snapshot would be."""
        position = self._ranks.from_first(resumption.next_position)
        transaction = ReadTransaction(self._consumer, wants_rows=False)
        pending_commit = PendingCommit(
            "delta", position, sender.view.schema, transaction, metadata, True, resumption
        )
        schedule = self._in_flight.schedule
        schedule.start_at(resumption.snapshot.seq)
        pending_commit.wants_checkpoint = schedule.due_at(position.seq) is not Due.NOTHING
        self._in_flight.add(pending_commit)
        transaction.take(
            Selection(), self._ranks
        )  # some may have been written since they were hashed
        pending_commit.part = sender.send_delta(
            pending_commit, union(stale, transaction.ids), "exact"
        )
        return pending_commit
