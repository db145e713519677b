"""Decides what each publish holds: a snapshot or a delta, and which rows."""

import collections
import logging
from typing import Any

from rowdelta.errors import DeltaError, FormatError, TrackingError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.admin.resumption import Resumption
from rowdelta.log.admin.takeover import position_after
from rowdelta.log.format import digests
from rowdelta.log.format.records import Digests, Kind
from rowdelta.log.storage.log import Log
from rowdelta.model.walk import refreshed
from rowdelta.publisher.commit.in_flight import InFlightCommits
from rowdelta.publisher.commit.pending import Metadata, PendingCommit
from rowdelta.publisher.commit.schedule import SnapshotDue
from rowdelta.publisher.copier import ModelCopier
from rowdelta.publisher.diff.budget import with_byte_budget
from rowdelta.publisher.diff.comparison import compare_with_head
from rowdelta.publisher.diff.row_ids import RowIds, union, without
from rowdelta.publisher.diff.untracked_writes import UntrackedWriteScanner
from rowdelta.publisher.restart_checks import RestartChecks
from rowdelta.publisher.state_copier import TrainingStateCopier
from rowdelta.tracking.consumer import Consumer, ReadTransaction
from rowdelta.tracking.top_k import Selection
from rowdelta.types import Position

logger = logging.getLogger(__name__)

_NO_LIMITS = Selection()


class CommitBuilder:
    """Begins each commit and picks this rank's rows for it, on the training thread.

    Its methods are collective, and must run inside ``ranks.call``.

    Args:
        log: For reading, with a timeout.
        limits: The Publisher's limits on the rows of a delta.
    """

    def __init__(
        self,
        consumer: Consumer,
        copier: ModelCopier,
        state_copier: TrainingStateCopier | None,
        scanner: UntrackedWriteScanner,
        in_flight: InFlightCommits,
        log: Log,
        limits: Selection,
        override_rollback: bool,
        overwrite_training_state: bool,
    ) -> None:
        self._consumer = consumer
        self._copier = copier
        self._state_copier = state_copier
        self._published = copier.published
        self._ranks = copier.ranks
        self._scanner = scanner
        self._in_flight = in_flight
        self._committer = in_flight.committer
        self._log = log
        self._limits = limits
        self._selection = limits  # with the byte budget that is left for rows
        self.restart_checks = RestartChecks(
            log,
            consumer,
            self._ranks,
            self._hash_model,
            state_copier,
            override_rollback,
            overwrite_training_state,
        )

    def begin_commit(self, full: bool, snapshot: bool, metadata: Metadata) -> PendingCommit:
        """Undo any failed publish, check the model, and register an empty commit as in flight."""
        due = self._recover()
        self._check_model()
        position = self._in_flight.next_position
        if position is None:
            commit = self._first_of_run(snapshot, metadata)
        elif snapshot or due is SnapshotDue.SNAPSHOT:
            commit = self._new_commit("snapshot", position, metadata)
        else:
            commit = self._new_commit("delta", position, metadata)
            commit.wants_checkpoint = due is SnapshotDue.CHECKPOINT
            if not full and not commit.wants_checkpoint:
                commit.selection = self._selection
        self._in_flight.add(commit)
        return commit

    def select_rows(self, commit: PendingCommit) -> RowIds:
        """Return the rows to send: the taken ones within the limits, and any untracked writes.

        Applying the limits and searching for untracked writes share one host sync. A checkpoint
        must be exact, so its delta also gets the changed rows of skipped tables, and the rows that
        a lossy wire has rounded.
        """
        transaction, is_exact = commit.transaction, commit.wants_checkpoint
        apply_limits = transaction.narrow(commit.selection, self._ranks)
        if commit.kind == "snapshot" or commit.begins_run:  # every row is sent, or was just hashed
            transfer.run(apply_limits)
            return union(commit.stale, transaction.ids)
        pending = union(transaction.ids, commit.audited)  # before the limits leave some out
        search = self._scanner.compare_some(commit.position.seq, is_wide=is_exact)
        tasks: list[Task[Any]] = [apply_limits, search, self._copier.stale_aliases()]
        _, compared, aliased = transfer.run(transfer.together(tasks))
        commit.untracked = self._scanner.untracked_rows(compared, pending)
        ids = union(transaction.ids, commit.audited, commit.untracked, aliased)
        if is_exact:
            skipped = {fqn: d.stale for fqn, d in compared.items() if fqn not in transaction.ids}
            ids = union(ids, skipped, self._published.inexact_rows())
        return ids

    def copy_and_queue(self, commit: PendingCommit, ids: RowIds) -> None:
        """Queue this rank's part of a commit, given the result of ``select_rows``."""
        ids = self._copier.with_tied_rows(ids)
        self._copier.copy_and_queue(commit, ids)
        if self._state_copier is not None:
            self._state_copier.copy_and_queue(commit, ids)

    def audit(self) -> collections.Counter[str]:
        """Count the untracked writes in each table, and keep their rows for the next commit."""
        self._recover()
        if self._in_flight.next_position is None:  # the next commit looks at every row anyway
            return collections.Counter()
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        if self._state_copier is not None:
            self._state_copier.writes.forget()
        found, counts = self._scanner.audit(known=self._in_flight.audited)
        self._in_flight.audited = union(self._in_flight.audited, found)
        return counts

    def has_unpublished_changes(self) -> bool:
        """Return whether the model differs from the log in anything that no limit holds back.

        This hashes all tracked tables, and keeps any untracked writes for the next commit.
        """
        self._recover()
        newest = self._committer.newest
        if self._in_flight.next_position is None:  # the next commit begins a run
            if newest is not None:
                return True
            # A publisher whose model has not been used must not fence a live one.
            return any(self._ranks.gather(any(map(len, self._pending_ids().values()))))
        self._check_model()
        pending = self._pending_ids()
        self._consumer.view.flush_caches()
        changed = self._scanner.changed_rows(self._consumer.fqns)
        self._in_flight.audited = union(self._in_flight.audited, without(changed, pending))
        transfer.run(self._copier.attribute_check.run(is_thorough=True))
        is_first_rank = self._ranks.rank == 0
        differences = [
            bool(self._in_flight.audited),
            any(not self._selection.limits(fqn) for fqn in changed),
            self._copier.dense_digests() != self._published.dense,
            is_first_rank and self._copier.extra_state() != (newest and newest.extra_state),
        ]
        # With metadata, a trainer restarts from its last publish, and not from the next commit.
        if self._state_copier is not None and newest is not None and newest.metadata is None:
            differences.append(self._state_copier.has_changed())
        return any(self._ranks.gather(any(differences)))

    def _recover(self) -> SnapshotDue:
        """Undo what has failed on any rank, and return what is due with the next commit."""
        in_flight = self._in_flight
        by_rank = self._ranks.gather((in_flight.needs_recovery, in_flight.due))
        if any(needs_recovery for needs_recovery, _ in by_rank):
            in_flight.recover(self._ranks)
            return max(self._ranks.gather(in_flight.due))
        return max(due for _, due in by_rank)

    def _check_model(self) -> None:
        """Raise if the model's layout is not the one that the first publish has recorded."""
        if self._in_flight.next_position is None and self._committer.newest is None:
            view, fqns = refreshed(self._consumer.view), self._consumer.fqns
            self._selection = with_byte_budget(self._limits, view, fqns, self._published.wire)
            self._copier.set_view(view)
            if self._state_copier is not None:
                self._state_copier.state.view = view
        name = self._copier.view.changed_tensor()
        if name is not None and self._copier.view.replaced() is None:  # else the tracker raises
            raise TrackingError(
                f"the dense tensor {name!r} has appeared, gone or changed shape since the first "
                "publish, so nothing is published. Make a new Publisher, and give the replicas "
                "the new shapes; or make it a buffer with persistent=False."
            )
        if (fqn := self._copier.view.changed_pooling()) is not None:
            raise TrackingError(
                f"table {fqn!r} has changed its mode or padding_idx since the first publish, so "
                "nothing is published. Make a new Publisher, and give the replicas the new pooling."
            )

    def _new_commit(self, kind: Kind, position: Position, metadata: Metadata) -> PendingCommit:
        transaction = ReadTransaction(self._consumer, wants_rows=False)
        schema = self._copier.schema
        commit = PendingCommit(kind, position, schema, transaction, _NO_LIMITS, metadata)
        commit.has_training_state = self._state_copier is not None
        return commit

    def _first_of_run(self, snapshot: bool, metadata: Metadata) -> PendingCommit:
        """Begin a run: with a delta if the log can be resumed, and otherwise with a snapshot."""
        schema = self._copier.schema
        start = self._ranks.on_rank0(lambda: self._committer.plan_run(schema, snapshot))
        if start.takeover is not None:  # from here on, the takeover notices a rollback itself
            self.restart_checks.check()
        if start.resumption is not None:
            stale = self._compare_with_head(start.resumption)
            if stale is not None:
                return self._resuming_delta(start.resumption, stale, metadata)
        self._published.begin_run()
        commit = self._new_commit("snapshot", start.position, metadata)
        commit.begins_run, commit.restart = True, start.takeover
        return commit

    def _compare_with_head(self, resumption: Resumption) -> RowIds | None:
        """Return the rows that differ from the log's head, or None if the log is too damaged."""
        self._consumer.pending_ids()  # raises if the model has changed under its tracker
        self._consumer.view.flush_caches()
        stale, dense, commits = None, self._copier.dense.keys(), resumption.commits
        try:
            if self._state_copier is not None:
                self._state_copier.compare_with_head(self._log, commits)
            stale = compare_with_head(self._log, commits, self._published, dense, self._ranks)
        except (FormatError, DeltaError) as error:
            logger.warning("%r cannot be resumed: %s", self._log.url, error)
        self._ranks.on_rank0(lambda: self._committer.check_still_head(resumption))
        return stale

    def _resuming_delta(
        self, resumption: Resumption, stale: RowIds, metadata: Metadata
    ) -> PendingCommit:
        """Begin the delta that resumes a log. It is exact, as a snapshot would be."""
        position = self._ranks.on_rank0(lambda: position_after(resumption.head))
        commit = self._new_commit("delta", position, metadata)
        commit.begins_run, commit.restart, commit.stale = True, resumption, stale
        schedule = self._in_flight.schedule
        schedule.start_at(resumption.snapshot.seq)
        commit.wants_checkpoint = schedule.due_at(position.seq) is not SnapshotDue.NOTHING
        return commit

    def _pending_ids(self) -> RowIds:
        return {} if self._consumer.is_closed else self._consumer.pending_ids()

    def _hash_model(self) -> Digests:
        """Hash the whole model. This resets the published hashes, so no commit may precede it."""
        self._check_model()
        self._consumer.view.flush_caches()
        self._published.adopt_model(self._published.tables)
        ours = Digests(self._published.digests().tables, self._copier.dense_digests())
        return digests.combine(self._ranks.gather(ours))
