"""Copies a trainer's optimizers and other state, as one rank's part of a commit."""

import functools
from collections.abc import Callable, Mapping, Sequence, Set

from rowdelta._utils.ranks import Ranks
from rowdelta.kernels import transfer
from rowdelta.log.format import digests
from rowdelta.log.format.codec import EXACT
from rowdelta.log.format.records import Commit, Digests, TrainingState
from rowdelta.log.read.training_state import table_histories
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import Store
from rowdelta.model.storage.tables import Table
from rowdelta.publisher.commit.delivery import DeliveryQueue
from rowdelta.publisher.commit.pending import PendingCommit, RankPart
from rowdelta.publisher.diff.comparison import compare_with_head
from rowdelta.publisher.diff.published_hashes import PublishedHashes, UndoSteps
from rowdelta.publisher.diff.row_ids import NO_IDS, RowIds, union
from rowdelta.publisher.diff.state_writes import StateWriteDetector
from rowdelta.publisher.diff.untracked_writes import UntrackedWriteScanner
from rowdelta.publisher.row_copier import RowCopier, rows_for_delta
from rowdelta.specs import Position
from rowdelta.trainer_state.capture import CapturedState, capture
from rowdelta.trainer_state.origins import note_origin, origins
from rowdelta.trainer_state.state import StatefulObjects


class TrainingStateCopier:
    """Sends the rows and tensors of the training state whose hashes differ from the log's.

    Where an optimizer changes its state only in rows that have a gradient, just the model's pending
    rows are compared, and a sample and a slice as for untracked writes. Any other table is compared
    whole, and so is one that has been written outside a step.

    Its methods are collective, and must run inside ``ranks.call``.

    Args:
        period: The most publishes that it may take to compare every row.
    """

    def __init__(
        self,
        state: StatefulObjects,
        store: Store,
        queue: DeliveryQueue,
        ranks: Ranks,
        file_bytes: int,
        period: int,
        on_progress: Callable[[], None],
    ) -> None:
        self.state = state
        self.writes = StateWriteDetector()
        self._store = store
        self._queue = queue
        self._ranks = ranks
        self._file_bytes = file_bytes
        self._period = period
        self._published = PublishedHashes([], EXACT, on_progress)

    def hash_state(self) -> Digests:
        """Hash the whole state. This resets the published hashes, so no commit may precede it."""
        captured = capture(self.state, self._ranks)
        self._published = self._published.with_tables(captured.tables, kept=())
        self._published.adopt_model(captured.tables)
        ours = Digests(self._published.digests().tables, captured.digests)
        return digests.combine(self._ranks.gather(ours))

    def compare_with_head(self, log: Log, commits: Sequence[Commit]) -> None:
        """Set the published hashes to those of the state after ``commits``, which may have none."""
        logged, tables = commits[-1].training_state, capture(self.state, self._ranks).tables
        shapes = {} if logged is None else logged.tables
        tables = {
            name: table for name, table in tables.items() if shapes.get(name) == _shape(table)
        }
        self._published = self._published.with_tables(tables, self._alike(tables))
        for history in table_histories(commits):
            compare_with_head(log, history, self._published, frozenset(), self._ranks)
        self._published.dense = {} if logged is None else logged.digests.dense
        self.writes.forget()

    def has_changed(self) -> bool:
        """Return whether this rank's state differs from what it has published."""
        captured = capture(self.state, self._ranks)
        if captured.digests != self._published.dense:
            return True
        if not self._has_only(captured.tables, self._alike(captured.tables)):
            return True
        self._published.tables = captured.tables
        compared = transfer.run(self._published.compare(self._published.all_rows(captured.tables)))
        return any(len(found.stale) for found in compared.values())

    def copy_and_queue(self, commit: PendingCommit, model_rows: RowIds) -> None:
        """Queue this rank's part of a commit, given the rows of the model that may have changed."""
        commit.undo_hashes.append(self.writes.forget)  # what this call finds is pending nowhere
        captured, undo = capture(self.state, self._ranks), commit.undo_for_hashes
        tables = captured.tables
        kept = set() if commit.kind == "snapshot" else self._alike(tables)
        self._set_tables(tables, kept, undo)
        candidates = self._candidates(captured, kept, commit, model_rows)
        whole = [(t, range(t.local_rows)) for name, t in tables.items() if name not in kept]

        writer = commit.new_writer(self._store, EXACT.name, self._file_bytes)
        copier = RowCopier(self._published, self._queue, writer, undo)
        changed = rows_for_delta(self._published, candidates, EXACT, self._ranks)
        tasks = copier.copy(whole, EXACT, sends_all=True), copier.copy(changed, EXACT, False)
        transfer.run(transfer.together(tasks))
        known = {} if commit.kind == "snapshot" else self._published.dense
        for name, tensor in captured.dense.items():
            if captured.digests[name] != known.get(name):
                write = functools.partial(writer.write_dense, name, tensor)
                self._queue.submit(write, tensor.nbytes)
        self._published.set_dense(captured.digests, undo)

        commit.training_state = TrainingState(
            self.state.names,
            self._ranks.size,
            {name: _shape(table) for name, table in tables.items()},
            whole_tables=tuple(table.fqn for table, _ in whole),
            digests=Digests({}, {}),
            files=[],
            restart_at=self._last_publish() if commit.is_at_close else None,
        )
        files = functools.partial(self._queue.result, self._queue.submit(writer.finish))
        share = self._published.checkpoint_share(captured.dense.keys())
        commit.state_part = RankPart(files, self._published.digests(), EXACT.name, share)

    def note_durable(self, commit: Commit) -> None:
        """Let ``close``, and a later Publisher of this model, go on from this commit."""
        if commit.training_state is not None and commit.training_state.restart_at is None:
            note_origin(self.state.view.root, commit.position, commit.metadata, self.state.objects)

    def _last_publish(self) -> Position | None:
        """Return the commit that the trainer last published or restored with its metadata."""
        origin = origins.get(self.state.view.root)
        if origin and origin.has_metadata and origin.optimizers is not None:
            return origin.position
        return None

    def _alike(self, tables: Mapping[str, Table]) -> set[str]:
        """Return the names of those tables that have published hashes, in the same shape."""
        known = self._published.tables
        return {
            name for name in tables.keys() & known.keys() if tables[name].spec == known[name].spec
        }

    def _has_only(self, tables: Mapping[str, Table], kept: Set[str]) -> bool:
        """Return whether ``kept`` names all of these tables, and all of the published ones."""
        return tables.keys() == kept == self._published.tables.keys()

    def _set_tables(self, tables: dict[str, Table], kept: Set[str], undo: UndoSteps | None) -> None:
        if self._has_only(tables, kept):
            self._published.tables = tables  # an optimizer may have replaced its tensors
            return
        if undo is not None:
            undo.append(functools.partial(self._set_published, self._published))
        self._set_published(self._published.with_tables(tables, kept))

    def _set_published(self, published: PublishedHashes) -> None:
        self._published = published

    def _candidates(
        self, captured: CapturedState, kept: Set[str], commit: PendingCommit, model_rows: RowIds
    ) -> RowIds:
        """Return the local rows of the ``kept`` tables that may have changed."""
        unwritten = self.writes.take_unwritten(captured.rows) & kept
        pending = {
            name: model_rows.get(captured.rows[name][0].table.fqn, NO_IDS)
            for name in captured.tables
            if name in unwritten
        }
        scanner = UntrackedWriteScanner(
            self._published, pending, lambda: pending, self._ranks, self._period
        )
        tasks = [
            scanner.compare_some(commit.position.seq, is_wide=commit.wants_checkpoint),
            self._published.compare(self._published.all_rows(kept - unwritten)),
        ]
        sampled, compared = transfer.run(transfer.together(tasks))
        stale = {name: found.stale for name, found in compared.items()}
        return union(pending, scanner.untracked_rows(sampled, pending), stale)


def _shape(table: Table) -> tuple[int, int]:
    return table.spec.rows, table.spec.dim
