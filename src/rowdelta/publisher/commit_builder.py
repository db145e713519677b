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
from rowdelta.publisher.commit.in_flight import Backlog
from rowdelta.publisher.commit.pending import Draft
from rowdelta.publisher.commit.schedule import Due
from rowdelta.publisher.commit.sink import CommitSink
from rowdelta.publisher.diff.budget import with_costs
from rowdelta.publisher.diff.comparison import compare_with_head
from rowdelta.publisher.diff.published_hashes import Ledger
from rowdelta.publisher.diff.rollback_guard import RollbackGuard
from rowdelta.publisher.diff.untracked_writes import Ids, Recheck, union, without
from rowdelta.publisher.sender import Sender
from rowdelta.tracking.consumer import Claim, Consumer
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
    recheck_period: int
    override_rollback: bool


class Drafter:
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
        backlog: Backlog,
        attribute_check: AttributeCheck,
        on_progress: Callable[[], None],
    ) -> None:
        self._consumer = consumer
        self._policy = policy
        self._log = log
        self._ranks = ranks
        self._sink = sink
        self._committer = committer
        self._backlog = backlog
        self._attribute_check = attribute_check
        self._on_progress = on_progress
        is_first_rank = ranks.rank == 0  # it sends what all ranks hold alike
        tables = [t for t in consumer.view.tables.values() if t.sharded or is_first_rank]
        self._ledger = Ledger(tables, policy.wire, on_progress)
        self._recheck = Recheck(self._ledger, consumer, ranks, policy.recheck_period)
        self._selection = policy.limits
        self._sender: Sender | None = None
        self._rollback_guard = RollbackGuard(log, consumer, ranks, self._hash_model)

    @property
    def compares_all_rows(self) -> bool:
        """Whether each publish finds every unseen write, since the model is small."""
        return self._recheck.compares_all

    def check_rollback(self) -> None:
        """Raise FencedError if the first commit would undo a rollback."""
        if not self._policy.override_rollback:
            self._rollback_guard.check()

    def draft(self, full: bool, snapshot: bool, metadata: Metadata) -> Draft:
        """Consume the pending rows, and queue this rank's part of a commit."""
        due = self._recover()
        sender = self._checked_sender()
        position, schema = self._backlog.next_position, sender.view.schema
        if position is None:
            return self._first_of_run(sender, snapshot, metadata)
        claim = Claim(self._consumer, wants_rows=False)
        if snapshot or due is Due.SNAPSHOT:
            return self._snapshot(Draft("snapshot", position, schema, claim, metadata), sender)

        draft = Draft("delta", position, schema, claim, metadata)
        draft.wants_checkpoint = due is Due.CHECKPOINT
        self._backlog.add(draft)
        selection = Selection() if full or draft.wants_checkpoint else self._selection
        wire = "exact" if draft.wants_checkpoint else self._policy.wire
        draft.part = sender.send_delta(draft, self._claim_rows(draft, sender, selection), wire)
        return draft

    def audit(self) -> collections.Counter[str]:
        """As ``Publisher.audit``."""
        self._recover()
        if self._backlog.next_position is None:  # the next commit looks at everything
            return collections.Counter()
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        found, counts = self._recheck.audit(known=self._backlog.audited)
        self._backlog.audited = union(self._backlog.audited, found)
        return counts

    def has_unpublished_changes(self) -> bool:
        """Whether the model differs from the log in anything that no limit holds back.

        It hashes all tracked tables. The next commit holds the rows that it finds written unseen.
        """
        self._recover()
        if self._backlog.next_position is None:  # the next commit begins a run
            return self._committer.has_committed or self._has_used_the_model()
        sender, consumer = self._checked_sender(), self._consumer
        pending = self._pending_ids()
        consumer.view.flush_caches()
        changed = self._recheck.changed_rows(consumer.fqns)
        self._backlog.audited = union(self._backlog.audited, without(changed, pending))
        transfer.run(self._attribute_check.run(is_thorough=True))
        differences = [
            bool(self._backlog.audited),
            any(not self._selection.limits(fqn) for fqn in changed),
            sender.dense_digests() != self._ledger.dense,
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
        self._ledger.begin_run()
        transfer.run(self._ledger.adopt_model())
        ours = Digests(self._ledger.digests().tables, sender.dense_digests())
        return digests.combine(self._ranks.gather(ours))

    def _recover(self) -> Due:
        """Undo what has failed on any rank. Returns what the schedule asks of the next commit."""
        backlog = self._backlog
        outlooks = self._ranks.gather((backlog.needs_recovery, backlog.due))
        if any(needs_recovery for needs_recovery, _ in outlooks):
            backlog.recover(self._ranks)
            return max(self._ranks.gather(backlog.due))
        return max(due for _, due in outlooks)

    def _checked_sender(self) -> Sender:
        """The names and shapes of the dense state are those that the first publish finds."""
        has_published = self._backlog.next_position is not None or self._committer.has_committed
        if self._sender is None or not has_published:
            view, policy = refreshed(self._consumer.view), self._policy
            self._selection = with_costs(policy.limits, view, self._consumer.fqns, policy.wire)
            parts = (self._ledger, self._sink, self._ranks, self._attribute_check)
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

    def _claim_rows(self, draft: Draft, sender: Sender, selection: Selection) -> Ids:
        """The rows that replicas may lack. Before a checkpoint, that means lack exactly."""
        claim, is_exact = draft.claim, draft.wants_checkpoint
        claim.take_rows(selection)
        pending = union(claim.ids, draft.audited)  # before the limits leave some out
        tasks: list[Task[Any]] = [  # they share a sync
            claim.narrow(selection, self._ranks),
            self._recheck.compare_some(draft.position.seq, is_wide=is_exact),
            sender.stale_aliases(),
        ]
        _, compared, aliased = transfer.run(transfer.together(tasks))
        draft.unseen = self._recheck.unseen(compared, pending)
        ids = union(union(claim.ids, draft.audited), union(draft.unseen, aliased))
        if is_exact:
            skipped = {fqn: d.stale for fqn, d in compared.items() if fqn not in claim.ids}
            ids = union(union(ids, skipped), self._ledger.inexact_rows())
        return ids

    def _first_of_run(self, sender: Sender, snapshot: bool, metadata: Metadata) -> Draft:
        schema = sender.view.schema
        start = self._ranks.from_first(lambda: self._committer.start_of_run(schema, snapshot))
        if start.takeover is not None:  # after the start, which notices any later rollback itself
            self.check_rollback()
        if start.resumption is not None:
            stale = self._compare(start.resumption, sender)
            if stale is not None:
                return self._resume(start.resumption, stale, sender, metadata)
        self._ledger.begin_run()
        claim = Claim(self._consumer, wants_rows=False)
        draft = Draft("snapshot", start.position, schema, claim, metadata, True, start.takeover)
        return self._snapshot(draft, sender)

    def _snapshot(self, draft: Draft, sender: Sender) -> Draft:
        self._backlog.add(draft)
        draft.claim.take(Selection(), self._ranks)
        draft.part = sender.send_snapshot(draft)
        return draft

    def _compare(self, resumption: Resumption, sender: Sender) -> Ids | None:
        """The rows that differ from the head, or None if damage keeps that from being known."""
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        self._ledger.begin_run()
        stale, dense = None, sender.dense.keys()
        try:
            stale = compare_with_head(self._log, resumption, self._ledger, dense, self._ranks)
        except (FormatError, DeltaError) as error:
            logger.warning("%r cannot be resumed: %s", self._log.url, error)
        self._ranks.from_first(lambda: self._committer.check_still_head(resumption))
        return stale

    def _resume(
        self, resumption: Resumption, stale: Ids, sender: Sender, metadata: Metadata
    ) -> Draft:
        """The delta is exact, as a snapshot would be."""
        position = self._ranks.from_first(resumption.next_position)
        claim = Claim(self._consumer, wants_rows=False)
        draft = Draft("delta", position, sender.view.schema, claim, metadata, True, resumption)
        schedule = self._backlog.schedule
        schedule.start_at(resumption.snapshot.seq)
        draft.wants_checkpoint = schedule.due_at(position.seq) is not Due.NOTHING
        self._backlog.add(draft)
        claim.take(Selection(), self._ranks)  # some may have been written since they were hashed
        draft.part = sender.send_delta(draft, union(stale, claim.ids), "exact")
        return draft
