"""Copies rows and dense state out of a model, as one rank's part of a commit."""

from rowdelta.log import codec
from rowdelta.log.digests import dense_digest
from rowdelta.log.records import Digest, Digests, Wire
from rowdelta.model.view import ModelView
from rowdelta.stream.aliases import Aliases
from rowdelta.stream.commit_sink import CommitSink
from rowdelta.stream.draft import Draft, Part
from rowdelta.stream.finite import FiniteCheck
from rowdelta.stream.ledger import NO_IDS, Ledger
from rowdelta.stream.reading import read_chunks
from rowdelta.stream.recheck import Ids, union


class Sender:
    """Checks what it reads, enters it in the ledger, and queues it in the sink.

    Args:
        view: The model, with the dense state that it has for good.
        sends_dense: Whether this is the rank that sends what all ranks hold alike.
    """

    def __init__(
        self,
        view: ModelView,
        ledger: Ledger,
        sink: CommitSink,
        sends_dense: bool,
        allow_nonfinite: bool,
    ) -> None:
        self.view = view
        self._fingerprint = view.schema.fingerprint
        self._ledger = ledger
        self._aliases = Aliases(view, ledger.tables)
        self._sink = sink
        self._sends_dense = sends_dense
        self._finite = None if allow_nonfinite else FiniteCheck(view)

    def send(self, draft: Draft, ids: Ids | None, wire: Wire) -> Part:
        """Queue a part with these local rows, or with all of them."""
        label = "" if draft.takeover is None else draft.takeover.label
        self._sink.begin(codec.FileHeader(self._fingerprint, *draft.position, wire), label)
        backups = None if draft.begins_run else draft.backups  # a failed run is begun anew
        if ids is not None:
            ids = self._with_aliases(ids)
        for fqn, table in self._ledger.tables.items():
            its_wire = "exact" if fqn in self._aliases.also_dense else wire
            wanted = range(table.local_rows) if ids is None else ids.get(fqn, NO_IDS)
            for local_ids, rows in read_chunks(table, wanted, self._sink.file_bytes):
                if self._finite is not None:
                    self._finite.rows(fqn, rows, its_wire)
                rows = codec.pack(rows, its_wire)
                self._ledger.record(fqn, local_ids, rows, backups)
                self._sink.write(fqn, rows)
        dense = self._send_dense() if self._sends_dense else {}
        digests = Digests(self._ledger.digests(), dense)
        return Part(self._sink.finish(), digests, wire)

    def _with_aliases(self, ids: Ids) -> Ids:
        for fqn in self._aliases.also_dense:
            all_rows = range(self._ledger.tables[fqn].local_rows)
            ids = union(ids, {fqn: self._ledger.compare(fqn, all_rows).stale})
        return self._aliases.spread(ids)

    def _send_dense(self) -> dict[str, Digest]:
        digests = {}
        for name, getter in self.view.dense.items():
            tensor = getter().detach().to("cpu", copy=True)
            if self._finite is not None:
                self._finite.dense(name, tensor)
            digests[name] = dense_digest(tensor)
            self._sink.write_dense(name, tensor)
        return digests
