"""``Publisher``: the trainer's end of the log."""

import atexit
import contextlib
import functools
import itertools
import math
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import (
    ArgumentError,
    DeltaError,
    RowDeltaError,
    StreamError,
)
from rowdelta.stream import codec
from rowdelta.stream.codec import FileHeader, Wire
from rowdelta.stream.committer import Committer, Part
from rowdelta.stream.log import Log
from rowdelta.stream.sink import FILE_BYTES, LogSink, chunk_rows
from rowdelta.stream.store import Url
from rowdelta.stream.streamer import RawEmbeddingStreamer, retrying
from rowdelta.tracking.claims import claim_rows
from rowdelta.tracking.peers import Peers
from rowdelta.tracking.selection import Selection
from rowdelta.tracking.tracker import Tracker
from rowdelta.types import Position


class Publisher:
    """Appends a tracker's changes to the log at ``url``, a directory or an fsspec URL.

    Its first commit is a full snapshot under a new run id, which fences any earlier writer. Call it
    from the training thread. On a sharded model, creating it, ``publish`` and ``close`` are
    collective, and each rank writes its own rows.

    Args:
        top_percentage, per_table_percentage, max_age: As in ``Tracker.get_unique``.
        max_bytes: A budget for each delta, filled with the most changed rows of all tables.
        wire: ``fp16`` and ``int8`` shrink the rows of deltas, and lose precision.
        snapshot_every: Add a snapshot for late joiners after this many deltas; None for never.
        keep_snapshots: Delete what is older than this many snapshots; None keeps everything.
        allow_nonfinite: Publish NaN and infinite rows, which are refused by default.
        max_queue_bytes: ``publish`` waits while this much is copied but not yet written.
        file_bytes: The size at which a data file is closed.
        retries, backoff: How often a failed write is repeated, and the first wait in seconds.
        timeout: How many seconds a rank waits for the others.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        tracker: Tracker,
        url: Url,
        *,
        top_percentage: float = 1.0,
        per_table_percentage: Mapping[str, float] | None = None,
        max_bytes: int | None = None,
        max_age: int | None = None,
        wire: Wire = "exact",
        snapshot_every: int | None = 1000,
        keep_snapshots: int | None = 3,
        allow_nonfinite: bool = False,
        max_queue_bytes: int = 256 << 20,
        file_bytes: int = FILE_BYTES,
        retries: int = 5,
        backoff: float = 0.1,
        timeout: float = 300.0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(tracker, Tracker):
            raise ArgumentError(
                f"tracker must come from rowdelta.track, not {type(tracker).__name__}"
            )
        if wire not in codec.WIRES:
            raise ArgumentError(f"wire must be one of {codec.WIRES}, not {wire!r}")
        for name, count in (("snapshot_every", snapshot_every), ("keep_snapshots", keep_snapshots)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ArgumentError(f"{name} must be a positive integer or None, not {count!r}")
        if not 1 <= file_bytes <= 1 << 30:
            raise ArgumentError(f"file_bytes must be between 1 and 2**30, not {file_bytes}")
        self._ledger, self._layout = tracker._ledger, tracker._ledger.layout
        self._wire, self._allow_nonfinite, self._file_bytes = wire, allow_nonfinite, file_bytes
        self._snapshot_every = snapshot_every
        selection = Selection(top_percentage, per_table_percentage or {}, max_bytes, max_age)
        self._ledger.check_live()
        self._ledger.check_selection(selection)
        self._selection = self._net_of_overhead(selection)

        log = Log(url, storage_options)
        self._sink = LogSink(log, file_bytes)
        sizes = [table.spec.rows for table in self._layout.tables.values()]
        offsets = [0, *itertools.accumulate(sizes)][:-1]
        self._new_streamer = functools.partial(
            RawEmbeddingStreamer,
            *(list(self._layout.tables), offsets, sizes, self._sink),
            max_queue_bytes=max_queue_bytes,
            retries=retries,
            backoff=backoff,
        )
        self._streamer = self._new_streamer()
        # Commits run beside the trainer's own calls, so the two need separate groups.
        self._peers = Peers.beside(self._layout.group, timeout)
        self._committer = Committer(
            log,
            self._layout.schema,
            Peers.beside(self._layout.group, timeout),
            retrying(retries, backoff),
            keep_snapshots,
        )
        self._consumer = f"publisher-{uuid.uuid4().hex}"
        self._ledger.add_consumer(self._consumer)
        self._since_snapshot = 0
        self._closed = False
        atexit.register(self._flush_at_exit)

    @property
    def rows_published(self) -> int:
        """The rows of all durable commits so far, over all ranks."""
        return self._committer.rows

    @property
    def bytes_published(self) -> int:
        """The size of their data files."""
        return self._committer.nbytes

    def publish(self, *, full: bool = False, snapshot: bool = False) -> int:
        """Copy the pending rows and the dense state, queue them, and return their seq.

        ``full`` sends every pending row, whatever the limits. ``snapshot`` sends the whole model,
        exactly. If this publish or an earlier one has failed, it raises and the rows stay pending;
        the next call carries on.
        """
        if self._closed:
            raise StreamError("the publisher is closed")
        self._committer.forget_committed()
        if any(self._peers.gather(self._committer.failure is not None)):
            self._raise_failure()
        position = self._committer.next_position(self._peers)
        snapshot = snapshot or self._committer.needs_snapshot
        checkpoint = not snapshot and self._since_snapshot + 1 >= (self._snapshot_every or math.inf)
        selection = Selection() if full or snapshot or checkpoint else self._selection

        claim = claim_rows(self._ledger, self._consumer, selection, self._peers, self._row_bytes)
        parts: dict[str, Part] = {}

        def send() -> None:
            if not snapshot:
                parts["delta"] = self._send(position, claim.ids)
            if snapshot or checkpoint:
                parts["snapshot"] = self._send(position, None)

        try:
            self._peers.run(send)
        except BaseException:
            claim.give_back()
            self._settle()
            raise
        self._committer.submit(position, parts, undo=claim.give_back)
        self._since_snapshot = 0 if snapshot or checkpoint else self._since_snapshot + 1
        return position.seq

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every publish is durable and visible. Raises what went wrong."""
        self._committer.wait(timeout)
        if self._committer.failure is not None:
            self._raise_failure()

    def close(self) -> None:
        """Flush, and release the consumer and the threads. It does not publish."""
        if self._closed:
            return
        try:
            self.flush()
        finally:
            self._closed = True
            atexit.unregister(self._flush_at_exit)
            self._streamer.close()
            self._committer.close()
            self._ledger.remove_consumer(self._consumer)
            self._peers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(RowDeltaError) if kind else contextlib.nullcontext():
            self.close()  # a failure here must not hide the block's own

    def _flush_at_exit(self) -> None:
        """Python waits for the commit thread by itself; this reports a failure that nobody saw."""
        if not self._committer.is_idle:
            self.flush()

    @functools.cached_property
    def _row_bytes(self) -> dict[str, int]:
        return {
            fqn: codec.row_bytes(t.spec.dim, t.dtype.itemsize, self._wire, t.id_map is not None)
            for fqn, t in self._layout.tables.items()
        }

    def _net_of_overhead(self, selection: Selection) -> Selection:
        """The selection, with its byte budget less what each delta costs before its first row."""
        if selection.max_bytes is None:
            return selection
        ranks = 1 if self._layout.group is None else self._layout.group.size()
        fixed = sum(
            tensor().nbytes + len(name) + 128 for name, tensor in self._layout.dense.items()
        )
        fixed += ranks * (256 + sum(len(fqn) + 384 for fqn in self._ledger.tables))
        if selection.max_bytes < fixed + max(self._row_bytes.values()):
            raise ArgumentError(
                f"max_bytes={selection.max_bytes} leaves no room for a row: dense state and "
                f"headers take up to {fixed} bytes of each delta"
            )
        return replace(selection, max_bytes=selection.max_bytes - fixed)

    def _send(self, position: Position, ids: Mapping[str, np.ndarray] | None) -> Part:
        """Queue this rank's part of a delta with these rows, or of a snapshot."""
        layout, streamer, first_rank = self._layout, self._streamer, self._peers.rank == 0
        wire = "exact" if ids is None else self._wire
        header = FileHeader(layout.schema.fingerprint, *position, wire)
        streamer.submit(functools.partial(self._sink.begin, header))
        for fqn, table in layout.tables.items():
            if not (first_rank or table.sharded) or (ids is not None and fqn not in ids):
                continue
            owners = table.id_map.owners() if table.id_map else None
            for chunk in self._chunks(fqn, None if ids is None else ids[fqn]):
                rows = table.export(chunk, owners)
                self._check_finite(fqn, rows.ids, rows.values, wire)
                streamer.put(fqn, rows)
        for name, getter in layout.dense.items() if first_rank else ():
            tensor = getter().detach().to("cpu", copy=True)
            if not self._allow_nonfinite and tensor.isnan().any():  # masks may hold infinities
                raise DeltaError(f"the dense tensor {name!r} holds NaN, and is not published")
            streamer.submit(functools.partial(self._sink.write_dense, name, tensor), tensor.nbytes)
        return streamer.submit(self._sink.finish)

    def _chunks(self, fqn: str, ids: np.ndarray | None) -> Iterator[Tensor]:
        table = self._layout.tables[fqn]
        step = chunk_rows(table.spec.dim, self._file_bytes)
        count = table.local_rows if ids is None else len(ids)
        for start in range(0, count, step):
            stop = min(start + step, count)
            yield torch.arange(start, stop) if ids is None else torch.from_numpy(ids[start:stop])

    def _check_finite(self, fqn: str, ids: Tensor, values: Tensor, wire: Wire) -> None:
        limit = torch.finfo(torch.float16 if wire == "fp16" else values.dtype).max
        if self._allow_nonfinite or all(abs(float(x)) <= limit for x in torch.aminmax(values)):
            return
        bad = ids[~(values.abs() <= limit).all(dim=1)]
        raise DeltaError(
            f"table {fqn!r}: row {int(bad[0])} is NaN or infinite"
            f"{' in fp16' if wire == 'fp16' else ''}, so nothing is published. "
            "Repair the rows, or pass allow_nonfinite=True."
        )

    def _raise_failure(self) -> None:
        failure = self._settle()
        assert failure is not None
        raise failure

    def _settle(self) -> Exception | None:
        """Undo the publishes that failed, start a clean streamer, and return why they failed."""
        failure = self._committer.settle()
        with contextlib.suppress(StreamError):
            self._streamer.close()
        self._sink.discard()
        self._streamer = self._new_streamer()
        return failure
