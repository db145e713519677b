"""Copies rows and dense state out of a model, as one rank's part of a commit."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from rowdelta._utils import extra_state
from rowdelta._utils.casts import checked_cast
from rowdelta._utils.ranks import Ranks
from rowdelta.delta.fetch import RowSelection, fetch_tensors, visit_rows
from rowdelta.errors import TrackingError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format.codec import EXACT, FileHeader, WireCodec
from rowdelta.log.format.digests import dense_digest
from rowdelta.log.format.records import Digest
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.storage.store import Store
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.publisher.attribute_check import AttributeCheck
from rowdelta.publisher.commit.delivery import DeliveryQueue
from rowdelta.publisher.commit.pending import PendingCommit, RankPart
from rowdelta.publisher.diff.aliases import TiedWeights
from rowdelta.publisher.diff.finite import FiniteCheck, nonfinite_row_error
from rowdelta.publisher.diff.published_hashes import HashedRows, PublishedHashes, UndoSteps
from rowdelta.publisher.diff.row_batches import RowBatch
from rowdelta.publisher.diff.row_ids import RowIds, with_other_columns
from rowdelta.types import TableRows


@dataclass(eq=False)
class StateCopier:
    """Copies state to the host, checks it, records its hashes, and queues it to be written.

    Packing and hashing happen on the host, so what replicas get does not depend on the device.
    """

    published: PublishedHashes
    store: Store
    queue: DeliveryQueue
    ranks: Ranks
    attribute_check: AttributeCheck
    file_bytes: int
    allow_nonfinite: bool

    def set_view(self, view: ModelView) -> None:
        """Record the names and shapes of the dense state. Call this before any other method."""
        for fqn, table in view.tables.items():
            if table.device.type == "meta":
                raise TrackingError(f"table {fqn!r} is on the meta device, and has no rows to send")
        self.view = view
        self.dense = view.dense_sent_by(self.ranks.rank)
        self._fingerprint = view.schema.fingerprint
        rows = {  # a rank checkpoints the whole rows whose first column it has
            fqn: range(table.row_offset, table.row_offset + table.local_rows)
            for fqn, table in self.published.tables.items()
            if table.columns is None or 0 in table.columns
        }
        self._checkpoint_share = TableSubset(rows, set(self.dense))
        self._tied = TiedWeights(view, self.published.tables)
        self._finite = None if self.allow_nonfinite else FiniteCheck(view)

    def copy_and_queue(self, commit: PendingCommit, ids: RowIds) -> None:
        """Queue this rank's part of a commit. Collective.

        For a delta, that is what replicas lack of the local rows ``ids``, and of the dense state.
        """
        tables = self.published.tables
        if commit.kind == "snapshot":
            self._copy(commit, [(t, range(t.local_rows)) for t in tables.values()], EXACT)
            return
        wire = EXACT if commit.wants_checkpoint or commit.begins_run else self.published.wire
        ids = {fqn: some for fqn, some in self._tied.spread(ids).items() if fqn in tables}
        split = {fqn: ids.pop(fqn) for fqn in list(ids) if tables[fqn].split_columns}
        ids |= self._changed_on_any_rank(split, wire)
        self._copy(commit, [(tables[fqn], ids[fqn]) for fqn in tables if fqn in ids], wire)

    def stale_aliases(self) -> Task[RowIds]:
        """Find the changed rows of tables tied to dense state, which every delta must hold."""
        tied_rows = self.published.all_rows(self._tied.also_dense)
        compared = yield from self.published.compare(tied_rows)
        return {fqn: differences.stale for fqn, differences in compared.items()}

    def dense_digests(self) -> dict[str, Digest]:
        """Hash the current values of the dense tensors that this rank sends."""
        return {name: dense_digest(t) for name, t in transfer.run(self._fetch_dense()).items()}

    def extra_state(self) -> dict[str, Any]:
        """Return the model's current extra state, encoded for a record."""
        return extra_state.encode(self.view.read_extra_state())

    def _copy(self, commit: PendingCommit, wanted: RowSelection, wire: WireCodec) -> None:
        """Queue the rows and the dense state, and then set ``commit.part``."""
        label = commit.restart.label if isinstance(commit.restart, Takeover) else ""
        header = FileHeader(self._fingerprint, *commit.position, wire.name)
        writer = commit.writer = DataFileWriter(self.store, header, self.file_bytes, label)
        undo = None if commit.begins_run else commit.undo_hashes  # a failed run is begun anew

        def queue_rows(table: Table, local_ids: np.ndarray, rows: TableRows) -> None:
            table_wire = EXACT if table.fqn in self._tied.also_dense else wire
            hashed = HashedRows.of(local_ids, rows)
            if self._finite is not None:
                self._finite.check_rows(table.fqn, rows, table_wire, hashed.largest)
            elif table_wire.range_dtype is not None:  # a finite value must not become infinite
                checked_cast(rows.values, table_wire.range_dtype, f"table {table.fqn!r}")
            if commit.kind != "snapshot" and not table.split_columns:
                hashed = self.published.unpublished(table.fqn, hashed, table_wire)
            elif table_wire.is_lossy:
                hashed = HashedRows.of(local_ids, table_wire.pack(rows))
            if len(hashed.ids):
                self.published.record(table.fqn, hashed, undo)
                write = functools.partial(writer.write, table.fqn, hashed.rows)
                self.queue.submit(write, hashed.rows.nbytes)
            self.published.on_progress()

        batches, others = self.published.split(wanted, self.file_bytes)
        tasks: list[Task[Any]] = [  # they share a sync
            self._queue_batches(batches, writer, undo, sends_all=commit.kind == "snapshot"),
            visit_rows(others, self.file_bytes, queue_rows),
            self._fetch_dense(),
            self.attribute_check.run(is_thorough=commit.leads_to_snapshot),
        ]
        _, _, dense, commit.attributes = transfer.run(transfer.together(tasks))
        commit.extra_state = self.extra_state()
        queued = self._queue_dense(dense, writer, sends_all=commit.kind == "snapshot")
        self.published.record_dense(queued, undo)
        files = functools.partial(self.queue.result, self.queue.submit(writer.finish))
        commit.part = RankPart(files, self.published.digests(), wire.name, self._checkpoint_share)

    def _queue_batches(
        self,
        batches: Iterator[RowBatch],
        writer: DataFileWriter,
        undo: UndoSteps | None,
        sends_all: bool,
    ) -> Task[None]:
        """Queue the rows that have changed, or all of them."""
        for batch in batches:
            yield from batch.fetch()
            copied = self.published.copy_and_record(batch, sends_all, undo)
            if self._finite is not None and copied.nonfinite is not None:
                raise nonfinite_row_error(*copied.nonfinite, EXACT)
            if any(copied.counts):
                write = functools.partial(writer.write_some, copied.by_table())
                self.queue.submit_steps(write, copied.nbytes)
            self.published.on_progress()

    def _queue_dense(
        self, dense: dict[str, Tensor], writer: DataFileWriter, sends_all: bool
    ) -> dict[str, Digest]:
        """Queue the dense tensors that have changed, or all of them, and return their digests."""
        digests = {}
        for name, tensor in dense.items():
            digest = None if sends_all else dense_digest(tensor)
            if digest is not None and digest == self.published.dense.get(name):
                continue
            if self.dense[name]().is_cpu:  # fetching made no copy, and another thread may write
                tensor, digest = tensor.clone(), None
            if self._finite is not None:
                self._finite.check_dense(name, tensor)
            digests[name] = digest or dense_digest(tensor)
            self.queue.submit(functools.partial(writer.write_dense, name, tensor), tensor.nbytes)
        return digests

    def _fetch_dense(self) -> Task[dict[str, Tensor]]:
        return fetch_tensors({name: getter().detach() for name, getter in self.dense.items()})

    def _changed_on_any_rank(self, split: RowIds, wire: WireCodec) -> RowIds:
        """Agree on which column-sharded rows have changed: all their ranks send them, or none."""
        changed = {}
        for fqn, differences in transfer.run(self.published.compare(split)).items():
            changed[fqn] = differences.changed if wire.is_lossy else differences.stale
        return with_other_columns(changed, self.view, self.ranks)
