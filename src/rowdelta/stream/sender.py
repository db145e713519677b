"""Copies rows and dense state out of a model, as one rank's part of a commit."""

from typing import Any

import numpy as np
from torch import Tensor

from rowdelta.errors import TrackingError
from rowdelta.log import codec
from rowdelta.log.digests import dense_digest
from rowdelta.log.records import Digest, Digests, Wire
from rowdelta.model.tables import Table
from rowdelta.model.view import ModelView
from rowdelta.ops import transfer
from rowdelta.ops.transfer import Task
from rowdelta.stream.aliases import Aliases
from rowdelta.stream.commit_sink import CommitSink
from rowdelta.stream.draft import Draft, Part
from rowdelta.stream.finite import FiniteCheck
from rowdelta.stream.ledger import NO_IDS, Ledger
from rowdelta.stream.reading import fetch_tensors, visit_rows
from rowdelta.stream.recheck import Ids
from rowdelta.types import TableRows


class Sender:
    """Checks what it reads, enters it in the ledger, and queues it in the sink.

    All of that happens on the host, so that what replicas get does not depend on the device.

    Args:
        view: The model, with the dense state that it has for good.
        rank: This process's, which decides the dense tensors that it sends.
    """

    def __init__(
        self,
        view: ModelView,
        ledger: Ledger,
        sink: CommitSink,
        rank: int,
        allow_nonfinite: bool,
    ) -> None:
        for fqn, table in view.tables.items():
            if table.device.type == "meta":
                raise TrackingError(f"table {fqn!r} is on the meta device, and has no rows to send")
        self.view = view
        self._fingerprint = view.schema.fingerprint
        self._ledger = ledger
        self._aliases = Aliases(view, ledger.tables)
        self._sink = sink
        self._dense = view.dense_sent_by(rank)
        self._finite = None if allow_nonfinite else FiniteCheck(view)

    def stale_aliases(self) -> Task[Ids]:
        """The rows that each delta must hold, because they also go out as dense state."""
        compared = yield from self._ledger.compare(self._ledger.all_rows(self._aliases.also_dense))
        return {fqn: differences.stale for fqn, differences in compared.items()}

    def send(self, draft: Draft, ids: Ids | None, wire: Wire) -> Part:
        """Queue a part with these local rows, or with all of them."""
        label = "" if draft.takeover is None else draft.takeover.label
        self._sink.begin(codec.FileHeader(self._fingerprint, *draft.position, wire), label)
        backups = None if draft.begins_run else draft.backups  # a failed run is begun anew

        def send_rows(table: Table, local_ids: np.ndarray, rows: TableRows) -> None:
            its_wire = "exact" if table.fqn in self._aliases.also_dense else wire
            if self._finite is not None:
                self._finite.rows(table.fqn, rows, its_wire)
            rows = codec.pack(rows, its_wire)
            self._ledger.record(table.fqn, local_ids, rows, backups)
            self._sink.write(table.fqn, rows)

        tasks: list[Task[Any]] = [  # they share a sync
            visit_rows(self._wanted(ids), self._sink.file_bytes, send_rows),
            fetch_tensors({name: getter().detach() for name, getter in self._dense.items()}),
        ]
        _, dense = transfer.run(transfer.together(tasks))
        digests = Digests(self._ledger.digests(), self._send_dense(dense))
        return Part(self._sink.finish(), digests, wire)

    def _wanted(self, ids: Ids | None) -> list[tuple[Table, np.ndarray | range]]:
        tables = self._ledger.tables
        if ids is None:
            return [(table, range(table.local_rows)) for table in tables.values()]
        ids = self._aliases.spread(ids)
        return [(table, ids.get(fqn, NO_IDS)) for fqn, table in tables.items()]

    def _send_dense(self, dense: dict[str, Tensor]) -> dict[str, Digest]:
        digests = {}
        for name, tensor in dense.items():
            if self.view.dense[name]().is_cpu:  # then fetching it has made no copy
                tensor = tensor.clone()
            if self._finite is not None:
                self._finite.dense(name, tensor)
            digests[name] = dense_digest(tensor)
            self._sink.write_dense(name, tensor)
        return digests
