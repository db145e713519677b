"""Copies rows and dense state out of a model, as one rank's part of a commit."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rowdelta._utils import extra_state
from rowdelta._utils.ranks import Ranks
from rowdelta.delta.fetch import RowSelection, fetch_tensors
from rowdelta.errors import TrackingError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.format.codec import EXACT, WireCodec
from rowdelta.log.format.digests import dense_digest
from rowdelta.log.format.records import Digest
from rowdelta.log.storage.store import Store
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.model.view import ModelView
from rowdelta.publisher.attribute_check import AttributeCheck
from rowdelta.publisher.commit.delivery import DeliveryQueue
from rowdelta.publisher.commit.pending import PendingCommit, RankPart
from rowdelta.publisher.diff.aliases import TiedWeights
from rowdelta.publisher.diff.finite import FiniteCheck
from rowdelta.publisher.diff.published_hashes import PublishedHashes
from rowdelta.publisher.diff.row_ids import RowIds
from rowdelta.publisher.row_copier import RowCopier, rows_for_delta


@dataclass(eq=False)
class ModelCopier:
    """Copies the model's rows and dense state to the host, and queues them to be written."""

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
        self.view, self.schema = view, view.schema
        self.dense = view.dense_sent_by(self.ranks.rank)
        self._checkpoint_share = self.published.checkpoint_share(self.dense.keys())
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
        self._copy(commit, rows_for_delta(self.published, ids, wire, self.ranks), wire)

    def with_tied_rows(self, ids: RowIds) -> RowIds:
        """Add to each table's rows those of the tables that are tied to it."""
        return self._tied.spread(ids)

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
        writer = commit.new_writer(self.store, wire.name, self.file_bytes)
        undo, sends_all = commit.undo_for_hashes, commit.kind == "snapshot"
        tied = self._tied.also_dense
        rows = RowCopier(self.published, self.queue, writer, undo, self._finite, always_exact=tied)
        tasks: list[Task[Any]] = [  # they share a sync
            rows.copy(wanted, wire, sends_all),
            self._fetch_dense(),
            self.attribute_check.run(is_thorough=commit.leads_to_snapshot),
        ]
        _, dense, commit.attributes = transfer.run(transfer.together(tasks))
        commit.extra_state = self.extra_state()
        queued = self._queue_dense(dense, writer, sends_all)
        self.published.set_dense({**self.published.dense, **queued}, undo)
        files = functools.partial(self.queue.result, self.queue.submit(writer.finish))
        commit.part = RankPart(files, self.published.digests(), wire.name, self._checkpoint_share)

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
