"""Copies rows and dense state out of a model, as one rank's part of a commit."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowdelta._utils import extra_state
from rowdelta._utils.casts import checked_cast
from rowdelta._utils.ranks import Ranks
from rowdelta.delta.reading import Spans, fetch_tensors, visit_rows
from rowdelta.errors import TrackingError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.admin.takeover import Takeover
from rowdelta.log.format import codec
from rowdelta.log.format.digests import dense_digest
from rowdelta.log.format.records import Digest, Wire
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.model.storage.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.publisher.attribute_check import AttributeCheck
from rowdelta.publisher.commit.pending import Part, PendingCommit
from rowdelta.publisher.commit.sink import CommitSink
from rowdelta.publisher.diff.aliases import Aliases
from rowdelta.publisher.diff.finite import FiniteCheck
from rowdelta.publisher.diff.published_hashes import Entry, PublishedHashes
from rowdelta.publisher.diff.untracked_writes import Ids, with_other_columns
from rowdelta.types import TableRows


class Sender:
    """Checks what it reads, enters it in the ledger, and queues it in the sink.

    All of that happens on the host, so that what replicas get does not depend on the device.

    Args:
        view: The model, with the dense state that it has for good.
        on_progress: Called now and then during long work.

    Attributes:
        dense: The tensors that this rank sends.
        portion: What this rank folds of a checkpoint: whole rows, where their first column is.
    """

    def __init__(
        self,
        view: ModelView,
        published_hashes: PublishedHashes,
        sink: CommitSink,
        ranks: Ranks,
        attribute_check: AttributeCheck,
        allow_nonfinite: bool,
        on_progress: Callable[[], None],
    ) -> None:
        for fqn, table in view.tables.items():
            if table.device.type == "meta":
                raise TrackingError(f"table {fqn!r} is on the meta device, and has no rows to send")
        self.view = view
        self._fingerprint = view.schema.fingerprint
        self.dense = view.dense_sent_by(ranks.rank)
        self.table_subset = TableSubset(_leading_rows(published_hashes), set(self.dense))
        self._published_hashes = published_hashes
        self._aliases = Aliases(view, published_hashes.tables)
        self._sink = sink
        self._ranks = ranks
        self._attribute_check = attribute_check
        self._finite = None if allow_nonfinite else FiniteCheck(view)
        self._on_progress = on_progress

    def stale_aliases(self) -> Task[Ids]:
        """The rows that each delta must hold, because they also go out as dense state."""
        compared = yield from self._published_hashes.compare(
            self._published_hashes.all_rows(self._aliases.also_dense)
        )
        return {fqn: differences.stale for fqn, differences in compared.items()}

    def dense_digests(self) -> dict[str, Digest]:
        """Of the tensors that this rank sends, as they are now."""
        return {name: dense_digest(t) for name, t in transfer.run(self._fetch_dense()).items()}

    def extra_state(self) -> dict[str, Any]:
        """That of the model as it is now, encoded."""
        return extra_state.encode(self.view.read_extra_state())

    def send_snapshot(self, pending_commit: PendingCommit) -> Part:
        """Queue all that this rank holds."""
        tables = self._published_hashes.tables.values()
        return self._send(
            pending_commit, [(table, range(table.local_rows)) for table in tables], "exact"
        )

    def send_delta(self, pending_commit: PendingCommit, ids: Ids, wire: Wire) -> Part:
        """Queue what replicas lack of these local rows, and of the dense state. Collective."""
        tables = self._published_hashes.tables
        ids = {fqn: some for fqn, some in self._aliases.spread(ids).items() if fqn in tables}
        split = {fqn: ids.pop(fqn) for fqn in list(ids) if tables[fqn].split_columns}
        ids |= self._changed_on_any_rank(split, wire)
        return self._send(
            pending_commit, [(tables[fqn], ids[fqn]) for fqn in tables if fqn in ids], wire
        )

    def _fetch_dense(self) -> Task[dict[str, Tensor]]:
        return fetch_tensors({name: getter().detach() for name, getter in self.dense.items()})

    def _changed_on_any_rank(self, split: Ids, wire: Wire) -> Ids:
        """A row that is split by columns is sent by all its ranks or none, so they look first."""
        changed = {}
        for fqn, differences in transfer.run(self._published_hashes.compare(split)).items():
            changed[fqn] = differences.stale if wire == "exact" else differences.changed
        return with_other_columns(changed, self.view, self._ranks)

    def _send(self, pending_commit: PendingCommit, wanted: Spans, wire: Wire) -> Part:
        label = pending_commit.way_in.label if isinstance(pending_commit.way_in, Takeover) else ""
        self._sink.begin(codec.FileHeader(self._fingerprint, *pending_commit.position, wire), label)
        undo = (
            None if pending_commit.begins_run else pending_commit.undo_hashes
        )  # a failed run is begun anew

        def send_rows(table: Table, local_ids: np.ndarray, rows: TableRows) -> None:
            its_wire = "exact" if table.fqn in self._aliases.also_dense else wire
            entry = Entry.of(local_ids, rows)
            if self._finite is not None:
                self._finite.rows(table.fqn, rows, its_wire, entry.largest)
            elif its_wire == "fp16":  # an infinity may pass, but a finite value must not become one
                checked_cast(rows.values, torch.float16, f"table {table.fqn!r}")
            if pending_commit.kind != "snapshot" and not table.split_columns:
                entry = self._published_hashes.news(table.fqn, entry, its_wire)
            elif its_wire != "exact":
                entry = Entry.of(local_ids, codec.pack(rows, its_wire))
            if len(entry.ids):
                self._published_hashes.record(table.fqn, entry, undo)
                self._sink.write(table.fqn, entry.rows)
            self._on_progress()

        tasks: list[Task[Any]] = [  # they share a sync
            visit_rows(wanted, self._sink.file_bytes, send_rows),
            self._fetch_dense(),
            self._attribute_check.run(is_thorough=pending_commit.leads_to_snapshot),
        ]
        _, dense, pending_commit.attributes = transfer.run(transfer.together(tasks))
        pending_commit.extra_state = self.extra_state()
        self._published_hashes.record_dense(
            self._send_dense(dense, pending_commit.kind == "snapshot"), undo
        )
        return Part(self._sink.finish(), self._published_hashes.digests(), wire, self.table_subset)

    def _send_dense(self, dense: dict[str, Tensor], sends_all: bool) -> dict[str, Digest]:
        """Returns the digests of those that it has sent."""
        digests = {}
        for name, tensor in dense.items():
            digest = None if sends_all else dense_digest(tensor)
            if digest is not None and digest == self._published_hashes.dense.get(name):
                continue
            if self.dense[name]().is_cpu:  # fetching made no copy, and another thread may write
                tensor, digest = tensor.clone(), None
            if self._finite is not None:
                self._finite.dense(name, tensor)
            digests[name] = digest or dense_digest(tensor)
            self._sink.write_dense(name, tensor)
        return digests


def _leading_rows(published_hashes: PublishedHashes) -> dict[str, range]:
    rows = {}
    for fqn, table in published_hashes.tables.items():
        columns = table.columns
        if columns is None or 0 in columns:
            rows[fqn] = range(table.row_offset, table.row_offset + table.local_rows)
    return rows
