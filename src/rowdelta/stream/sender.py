"""Copies rows and dense state out of a model, as one rank's part of a commit."""

from rowdelta.log import codec
from rowdelta.log.digests import dense_digest
from rowdelta.log.records import Digest, Digests, Wire
from rowdelta.model.view import ModelView
from rowdelta.stream.commit_sink import CommitSink
from rowdelta.stream.draft import Draft, Part
from rowdelta.stream.finite import FiniteCheck
from rowdelta.stream.ledger import NO_IDS, Ledger
from rowdelta.stream.reading import read_chunks
from rowdelta.stream.recheck import Ids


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
        self._sink = sink
        self._sends_dense = sends_dense
        self._finite = None if allow_nonfinite else FiniteCheck(view)

    def send(self, draft: Draft, ids: Ids | None, wire: Wire) -> Part:
        """Queue a part with these local rows, or with all of them."""
        label = "" if draft.takeover is None else draft.takeover.label
        self._sink.begin(codec.FileHeader(self._fingerprint, *draft.position, wire), label)
        backups = None if draft.begins_run else draft.backups  # a failed run is begun anew
        for fqn, table in self._ledger.tables.items():
            wanted = range(table.local_rows) if ids is None else ids.get(fqn, NO_IDS)
            for local_ids, rows in read_chunks(table, wanted, self._sink.file_bytes):
                if self._finite is not None:
                    self._finite.rows(fqn, rows, wire)
                rows = codec.pack(rows, wire)
                self._ledger.record(fqn, local_ids, rows, backups)
                self._sink.write(fqn, rows)
        dense = self._send_dense() if self._sends_dense else {}
        digests = Digests(self._ledger.digests(), dense)
        return Part(self._sink.finish(), digests, wire)

    def _send_dense(self) -> dict[str, Digest]:
        digests = {}
        for name, getter in self.view.dense.items():
            tensor = getter().detach().to("cpu", copy=True)
            if self._finite is not None:
                self._finite.dense(name, tensor)
            digests[name] = dense_digest(tensor)
            self._sink.write_dense(name, tensor)
        return digests
