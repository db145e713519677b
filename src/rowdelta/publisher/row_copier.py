"""Copies the rows that a log lacks out of some tables, and queues them for one commit's files."""

import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowdelta._utils.casts import checked_cast
from rowdelta._utils.ranks import Ranks
from rowdelta.delta.fetch import RowSelection, visit_rows
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.format.codec import EXACT, WireCodec
from rowdelta.log.storage.writer import DataFileWriter
from rowdelta.model.storage.tables import Table
from rowdelta.publisher.commit.delivery import DeliveryQueue
from rowdelta.publisher.diff.finite import FiniteCheck, nonfinite_row_error
from rowdelta.publisher.diff.published_hashes import HashedRows, PublishedHashes, UndoSteps
from rowdelta.publisher.diff.row_batches import RowBatch
from rowdelta.publisher.diff.row_ids import RowIds, with_other_columns
from rowdelta.types import TableRows

# A copy that fills the queue this many times has to wait for most of its writes anyway, so it keeps
# only one file there.
_LONG_COPY = 4


@dataclass
class RowCopier:
    """Copies rows to the host, checks them, records their hashes, and queues them for ``writer``.

    Packing and hashing happen on the host, so what replicas get does not depend on the device.

    Attributes:
        undo: Gets the steps that restore the hashes.
        always_exact: The tables that no lossy wire applies to.
    """

    published: PublishedHashes
    queue: DeliveryQueue
    writer: DataFileWriter
    undo: UndoSteps | None
    finite: FiniteCheck | None = None
    always_exact: Container[str] = ()
    _is_long: bool = False

    def copy(self, wanted: RowSelection, wire: WireCodec, sends_all: bool) -> Task[None]:
        """Queue those of the rows that have changed, or all of them."""
        file_bytes, wanted = self.writer.file_bytes, list(wanted)
        if sends_all:
            nbytes = sum(len(ids) * t.spec.dim * t.dtype.itemsize for t, ids in wanted)
            self._is_long = nbytes > _LONG_COPY * self.queue.max_bytes
        batches, others = self.published.split(wanted, file_bytes)
        queue_chunk = functools.partial(self._queue_chunk, wire, sends_all)
        tasks: list[Task[Any]] = [  # they share a sync
            self._queue_batches(batches, sends_all),
            visit_rows(others, file_bytes, queue_chunk),
        ]
        yield from transfer.together(tasks)

    def _after_chunk(self) -> None:
        self.published.on_progress()
        if self._is_long:
            self.queue.wait_until_below(self.writer.file_bytes)

    def _queue_batches(self, batches: Iterator[RowBatch], sends_all: bool) -> Task[None]:
        for batch in batches:
            yield from batch.fetch()
            copied = self.published.copy_and_record(batch, sends_all, self.undo)
            if self.finite is not None and copied.nonfinite is not None:
                raise nonfinite_row_error(*copied.nonfinite, EXACT)
            if any(copied.counts):
                write = functools.partial(self.writer.write_some, copied.by_table())
                self.queue.submit_steps(write, copied.nbytes)
            self._after_chunk()

    def _queue_chunk(
        self, wire: WireCodec, sends_all: bool, table: Table, local_ids: np.ndarray, rows: TableRows
    ) -> None:
        wire = EXACT if table.fqn in self.always_exact else wire
        hashed = HashedRows.of(local_ids, rows)
        if self.finite is not None:
            self.finite.check_rows(table.fqn, rows, wire, hashed.largest)
        elif wire.range_dtype is not None:  # a finite value must not become infinite
            checked_cast(rows.values, wire.range_dtype, f"table {table.fqn!r}")
        if not sends_all and not table.split_columns:
            hashed = self.published.unpublished(table.fqn, hashed, wire)
        elif wire.is_lossy:
            hashed = HashedRows.of(local_ids, wire.pack(rows))
        if len(hashed.ids):
            self.published.record(table.fqn, hashed, self.undo)
            write = functools.partial(self.writer.write, table.fqn, hashed.rows)
            self.queue.submit(write, hashed.rows.nbytes)
        self._after_chunk()


def rows_for_delta(
    published: PublishedHashes, ids: RowIds, wire: WireCodec, ranks: Ranks
) -> RowSelection:
    """Return the local rows to copy, given those that may have changed. Collective.

    All ranks that hold some columns of a row send it, or none does. So they compare those rows now,
    and agree on which have changed.
    """
    tables = published.tables
    ids = {fqn: some for fqn, some in ids.items() if fqn in tables}
    split = {fqn: ids.pop(fqn) for fqn in list(ids) if tables[fqn].split_columns}
    compared = transfer.run(published.compare(split)).items()
    changed = {fqn: found.changed if wire.is_lossy else found.stale for fqn, found in compared}
    ids |= with_other_columns(changed, tables, ranks)
    return [(table, ids[fqn]) for fqn, table in tables.items() if fqn in ids]
