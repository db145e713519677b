"""``Publisher``: the trainer's end of the log."""

import atexit
import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rowdelta.errors import ArgumentError, DeltaError, RowDeltaError, StreamError
from rowdelta.log import codec
from rowdelta.log.codec import FileHeader, Wire
from rowdelta.log.log import Log
from rowdelta.log.records import DataFile, Kind
from rowdelta.log.store import StorageOptions, Url
from rowdelta.log.writer import FILE_BYTES, chunk_rows
from rowdelta.model.tables import Table
from rowdelta.ranks import Ranks
from rowdelta.stream.commit_sink import CommitSink
from rowdelta.stream.committer import Committer
from rowdelta.stream.delivery import retrying
from rowdelta.tracking.consumer import Claim
from rowdelta.tracking.selection import Selection
from rowdelta.tracking.tracker import Tracker
from rowdelta.types import Position, TableRows

# Upper bounds on what a data file's header spends, besides names: on itself, on each table, and on
# each dense tensor.
_HEADER_BYTES, _TABLE_HEADER_BYTES, _DENSE_HEADER_BYTES = 256, 384, 128


class Publisher:
    """Appends a tracker's changes to the log at ``url``, a directory or an fsspec URL.

    Its first commit is a full snapshot under a new run id, which fences any earlier writer. Call it
    from the training thread. On a sharded model, creating it, ``publish`` and ``close`` are
    collective, and each rank writes its own rows. As a context manager, it closes on exit.

    Args:
        tracker: From ``track``. The publisher reads it through a consumer of its own.
        url: The log's directory or fsspec URL.
        top_percentage: The fraction of each table's pending rows to send, the most changed first.
        per_table_percentage: The same, for single tables by fqn.
        max_bytes: A budget for each delta, filled with the most changed rows of all tables.
        max_age: A row that this many deltas have left out goes with the next.
        wire: ``fp16`` and ``int8`` shrink the rows of deltas, and lose precision.
        snapshot_every: Add a snapshot for late joiners after this many deltas; None for never.
        keep_snapshots: Delete what is older than this many snapshots; None keeps everything.
        allow_nonfinite: Publish NaN and infinite rows, which are refused by default.
        max_queue_bytes: ``publish`` waits while this much is copied but not yet written.
        file_bytes: The size at which a data file is closed.
        retries: How often a failed write is repeated.
        backoff: The first wait before a retry, in seconds. It doubles each time.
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
        storage_options: StorageOptions = None,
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
        self._wire = wire
        self._allow_nonfinite = allow_nonfinite
        self._file_bytes = file_bytes
        self._snapshot_every = snapshot_every
        self._since_snapshot = 0
        self._closed = False
        selection = Selection(top_percentage, per_table_percentage or {}, max_bytes, max_age)

        with contextlib.ExitStack() as resources:
            self._consumer = tracker.open_consumer()
            resources.callback(self._consumer.close)
            self._view = view = self._consumer.view
            self._consumer.check(selection)
            self._selection = self._with_costs(selection)

            log = Log.at(url, storage_options)
            self._sink = CommitSink(log.store, file_bytes, max_queue_bytes, retries, backoff)
            resources.callback(self._sink.close)
            # Commits run beside the trainer's own calls, so the two need separate groups.
            self._ranks = Ranks.beside(view.group, timeout)
            resources.callback(self._ranks.close)
            self._committer = Committer(
                log,
                view.schema,
                Ranks.beside(view.group, timeout),
                retrying(retries, backoff),
                keep_snapshots,
            )
            resources.callback(self._committer.close)
            self._resources = resources.pop_all()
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
        if any(self._ranks.gather(self._committer.failure is not None)):
            self._raise_failure()
        position = self._committer.next_position(self._ranks)
        sends_delta = not snapshot and not self._committer.needs_snapshot
        sends_snapshot = not sends_delta or self._snapshot_is_due()
        selection = Selection() if full or sends_snapshot else self._selection

        claim = Claim(self._consumer)
        parts: dict[Kind, Future[list[DataFile]]] = {}
        try:
            claim.take(selection, self._ranks)
            with self._ranks.together():
                if sends_delta:
                    parts["delta"] = self._send(position, claim.ids, self._wire)
                if sends_snapshot:
                    parts["snapshot"] = self._send(position, None, "exact")
        except BaseException:
            claim.give_back()
            self._settle()
            raise
        self._committer.submit(position, parts, claim)
        self._since_snapshot = 0 if sends_snapshot else self._since_snapshot + 1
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
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except RowDeltaError:
            if kind is None:  # otherwise this failure would hide the block's own
                raise

    def _flush_at_exit(self) -> None:
        """Python waits for the commit thread by itself; this reports a failure that nobody saw."""
        if not self._committer.is_idle:
            self.flush()

    def _snapshot_is_due(self) -> bool:
        if self._snapshot_every is None:
            return False
        return self._since_snapshot + 1 >= self._snapshot_every

    def _with_costs(self, selection: Selection) -> Selection:
        """The selection, with each row's size, and its budget less what an empty delta costs."""
        if selection.max_bytes is None:
            return selection
        row_bytes = {
            fqn: codec.row_bytes(
                table.spec.dim, table.dtype.itemsize, self._wire, table.id_map is not None
            )
            for fqn, table in self._view.tables.items()
        }
        header = _HEADER_BYTES + sum(len(fqn) + _TABLE_HEADER_BYTES for fqn in self._consumer.fqns)
        fixed = header * self._view.num_ranks
        for name, tensor in self._view.dense.items():
            fixed += tensor().nbytes + len(name) + _DENSE_HEADER_BYTES
        if selection.max_bytes < fixed + max(row_bytes.values()):
            raise ArgumentError(
                f"max_bytes={selection.max_bytes} leaves no room for a row: dense state and "
                f"headers take up to {fixed} bytes of each delta"
            )
        return replace(selection, max_bytes=selection.max_bytes - fixed, row_bytes=row_bytes)

    def _send(
        self, position: Position, ids: Mapping[str, np.ndarray] | None, wire: Wire
    ) -> Future[list[DataFile]]:
        """Queue this rank's part of a commit with these local rows, or with all of them."""
        is_first_rank = self._ranks.rank == 0  # it sends what all ranks hold alike
        self._sink.begin(FileHeader(self._view.schema.fingerprint, *position, wire))
        for fqn, table in self._view.tables.items():
            if not table.sharded and not is_first_rank:
                continue
            if ids is None:
                self._send_rows(table, None, wire)
            elif fqn in ids:
                self._send_rows(table, ids[fqn], wire)
        if is_first_rank:
            self._send_dense()
        return self._sink.finish()

    def _send_rows(self, table: Table, ids: np.ndarray | None, wire: Wire) -> None:
        owners = None if table.id_map is None else table.id_map.owners()
        for chunk in self._chunks(table, ids):
            rows = table.read_rows(chunk, owners)
            if not self._allow_nonfinite:
                _check_finite(table.fqn, rows, wire)
            self._sink.write(table.fqn, rows)

    def _send_dense(self) -> None:
        for name, getter in self._view.dense.items():
            tensor = getter().detach().to("cpu", copy=True)
            if not self._allow_nonfinite and tensor.isnan().any():  # masks may hold infinities
                raise DeltaError(f"the dense tensor {name!r} holds NaN, and is not published")
            self._sink.write_dense(name, tensor)

    def _chunks(self, table: Table, ids: np.ndarray | None) -> Iterator[Tensor]:
        step = chunk_rows(table.spec.dim, self._file_bytes)
        count = table.local_rows if ids is None else len(ids)
        for start in range(0, count, step):
            stop = min(start + step, count)
            yield torch.arange(start, stop) if ids is None else torch.from_numpy(ids[start:stop])

    def _raise_failure(self) -> None:
        failure = self._settle()
        assert failure is not None
        raise failure

    def _settle(self) -> Exception | None:
        """Undo the publishes that failed, make the sink usable again, and return why they did."""
        failure = self._committer.settle()
        self._sink.restart()
        return failure


def _check_finite(fqn: str, rows: TableRows, wire: Wire) -> None:
    limit = torch.finfo(torch.float16 if wire == "fp16" else rows.values.dtype).max
    low, high = torch.aminmax(rows.values)
    if -limit <= float(low) and float(high) <= limit:  # false for NaN too
        return
    is_finite = (rows.values.abs() <= limit).all(dim=1)
    where = " in fp16" if wire == "fp16" else ""
    raise DeltaError(
        f"table {fqn!r}: row {int(rows.ids[~is_finite][0])} is NaN or infinite{where}, so nothing "
        "is published. Repair the rows, or pass allow_nonfinite=True."
    )
