"""Keeps a hash of each row as replicas hold it, so that unchanged rows are not sent again."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from rowdelta import kernels
from rowdelta.delta.fetch import (
    DEVICE_BATCH_BYTES,
    SCAN_BYTES,
    RowSelection,
    visit_hashes,
    visit_rows,
)
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.log.format import codec
from rowdelta.log.format.digests import RowHashes, row_hashes, whole_row_keys, wider
from rowdelta.log.format.records import Digest, Digests
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.model.storage.tables import Table
from rowdelta.publisher.diff.row_batches import (
    CopiedRows,
    ReplacedHashes,
    RowBatch,
    RowBatcher,
    StaleRows,
)
from rowdelta.publisher.diff.row_ids import NO_IDS
from rowdelta.types import TableRows

# Steps that restore the hashes when run in reverse order. Running them again does no harm.
UndoSteps = list[Callable[[], None]]

_COMPARE_BYTES = 32 << 20  # of the rows that are compared at once


class RowDifferences(NamedTuple):
    """The local rows whose values are not those that replicas hold."""

    stale: np.ndarray  # all of them
    changed: np.ndarray  # the stale rows that differ by more than the wire's rounding

    @staticmethod
    def joined(parts: list["RowDifferences"]) -> "RowDifferences":
        if len(parts) == 1:
            return parts[0]
        stale, changed = zip(*parts, strict=True)
        return RowDifferences(np.sort(np.concatenate(stale)), np.sort(np.concatenate(changed)))


class HashedRows(NamedTuple):
    """Rows as a file stores them, with their local ids, and their hashes as replicas get them.

    ``largest`` is the greatest magnitude of a value if hashing has found it, and otherwise NaN.
    """

    ids: np.ndarray
    rows: TableRows
    hashes: np.ndarray
    largest: float = math.nan

    @staticmethod
    def of(ids: np.ndarray, rows: TableRows) -> "HashedRows":
        plain = codec.unpack(rows)
        if plain.raw_ids is not None or plain.columns is not None or plain.values.itemsize > 4:
            return HashedRows(ids, rows, hashes_of(plain))
        words = plain.values.float().contiguous().numpy().view(np.int32)
        keys, hashes = whole_row_keys(words.shape[1]), np.empty(len(words), np.int64)
        bits = kernels.cpu.hashes.hash_rows(words, keys, plain.ids.contiguous().numpy(), hashes)
        return HashedRows(ids, rows, hashes, float(np.int32(bits).view(np.float32)))

    def differing_from(self, known: np.ndarray) -> "HashedRows":
        """Keep the rows whose hashes differ from those in ``known``."""
        differs = self.hashes != known[self.ids]
        if differs.all():
            return self
        rows = self.rows.select(torch.from_numpy(differs))
        return HashedRows(self.ids[differs], rows, self.hashes[differs])


class PublishedHashes:
    """The hashes of this rank's state as of the last publish, even if that is still in flight.

    Args:
        tables: The tables that this rank sends.
        wire: The form that deltas send rows in.
        on_progress: Called now and then during long work.
    """

    def __init__(
        self, tables: Iterable[Table], wire: codec.WireCodec, on_progress: Callable[[], None]
    ) -> None:
        self.tables = {table.fqn: table for table in tables}
        self.dense: Mapping[str, Digest] = {}  # of the dense tensors that this rank sends
        self.wire = wire
        self.on_progress = on_progress
        self._hashes: dict[str, RowHashes] = {}
        self._batcher = RowBatcher([], NO_IDS, {})
        # True for each row that a lossy wire may have rounded. A false positive is harmless.
        self._inexact: dict[str, np.ndarray] = {}

    def begin_run(self) -> None:
        """Forget all rows. A snapshot must follow."""
        self._hashes, self._inexact, self.dense = {}, {}, {}
        all_hashes = np.zeros(sum(table.local_rows for table in self.tables.values()), np.int64)
        starts, end = {}, 0
        for fqn, table in self.tables.items():
            starts[fqn], end = end, end + table.local_rows
            self._hashes[fqn] = RowHashes(all_hashes[starts[fqn] : end], table.dtype)
            if self.wire.is_lossy:
                self._inexact[fqn] = np.zeros(table.local_rows, bool)
        # Under a lossy wire, a row may also have the hash of its rounded values.
        exact_tables = [] if self.wire.is_lossy else self.tables.values()
        self._batcher = RowBatcher(exact_tables, all_hashes, starts)

    def with_tables(self, tables: Mapping[str, Table], kept: Iterable[str]) -> "PublishedHashes":
        """Return hashes for other tables. The ``kept`` get a copy of theirs, and the rest zeros."""
        other = PublishedHashes(tables.values(), self.wire, self.on_progress)
        other.begin_run()
        other.dense = self.dense
        for fqn in kept:
            other.adopt(fqn, self._hashes[fqn].hashes)
        return other

    def adopt_model(self, fqns: Iterable[str]) -> None:
        """Hash these tables, and assume that replicas hold each of their rows as it is now."""

        def record_hashes(table: Table, ids: np.ndarray, hashes: np.ndarray) -> None:
            self._hashes[table.fqn].update(ids, hashes)
            self.on_progress()

        tables = [self.tables[fqn] for fqn in fqns]
        self.recount()
        for table in tables:
            self._hashes[table.fqn].dtype = table.dtype
        transfer.run(visit_hashes([(t, range(t.local_rows)) for t in tables], record_hashes))

    def recount(self) -> None:
        """Add up each table's hashes afresh, since an interrupt may have left the sum behind."""
        if self.tables and not self._hashes:
            self.begin_run()
        for table in self._hashes.values():
            table.total = int(table.hashes.sum())

    def copy_of(self, fqn: str) -> np.ndarray:
        return self._hashes[fqn].hashes.copy()

    def adopt(self, fqn: str, hashes: np.ndarray) -> np.ndarray:
        """Set the hashes that replicas really hold, and return the ids of those that differ.

        Those rows must all be sent, exactly, for the table's dtype to hold what replicas have.
        """
        table = self._hashes[fqn]
        ids = np.flatnonzero(hashes != table.hashes)
        table.update(ids, hashes[ids])
        return ids

    def digests(self) -> Digests:
        """Return this rank's share of the model's digests."""
        tables = {fqn: hashes.digest for fqn, hashes in self._hashes.items()}
        return Digests(tables, dict(self.dense))

    def checkpoint_share(self, dense: Set[str]) -> TableSubset:
        """Return what this rank folds: ``dense``, and the whole rows whose first column it has."""
        tables = self.tables.items()
        rows = {fqn: t.row_range for fqn, t in tables if t.columns is None or 0 in t.columns}
        return TableSubset(rows, set(dense))

    def inexact_rows(self) -> dict[str, np.ndarray]:
        """Return the local rows that replicas may hold in a lossy form."""
        return {fqn: np.flatnonzero(flags) for fqn, flags in self._inexact.items()}

    def unpublished(self, fqn: str, exact: HashedRows, wire: codec.WireCodec) -> HashedRows:
        """Pack the rows that replicas hold neither exactly, nor as ``wire`` would round them."""
        known = self._hashes[fqn].hashes
        stale = exact.differing_from(known)
        if not wire.is_lossy or not len(stale.ids):
            return stale
        self._inexact[fqn][stale.ids] = True
        return HashedRows.of(stale.ids, wire.pack(stale.rows)).differing_from(known)

    def record(self, fqn: str, hashed: HashedRows, undo: UndoSteps | None) -> None:
        """Record that replicas will get these rows. The steps back are added to ``undo`` first."""
        table, flags, ids = self._hashes[fqn], self._inexact.get(fqn), hashed.ids
        if undo is not None:
            before = table.hashes[ids]
            changes = before != hashed.hashes
            changed = ids
            if not changes.all():
                changed, before = ids[changes], before[changes]
            undo.append(functools.partial(_restore_sums, [(table, table.total, table.dtype)]))
            undo.append(functools.partial(table.hashes.put, changed, before))
            if flags is not None:
                undo.append(functools.partial(flags.put, ids[flags[ids]], True))
        rows = hashed.rows
        table.update(ids, hashed.hashes)
        dtype = rows.dtype if isinstance(rows, codec.PackedRows) else rows.values.dtype
        table.dtype = wider(table.dtype, dtype)
        if flags is not None:
            flags[ids] = isinstance(rows, codec.PackedRows)

    def split(
        self, wanted: RowSelection, chunk_bytes: int
    ) -> tuple[Iterator[RowBatch], RowSelection]:
        """Return batches for ``copy_and_record``, and the rows that must be fetched instead."""
        return self._batcher.split(wanted, chunk_bytes, DEVICE_BATCH_BYTES)

    def copy_and_record(
        self, batch: RowBatch, copies_all: bool, undo: UndoSteps | None
    ) -> CopiedRows:
        """Copy the rows that replicas lack, or all of the batch, and record as ``record`` does."""
        tables = [self._hashes[table.fqn] for table in batch.tables]
        replaced = ReplacedHashes(batch.hashes, len(batch.ids))
        if undo is not None:
            undo.append(functools.partial(_restore_sums, [(t, t.total, t.dtype) for t in tables]))
            undo.append(replaced.restore)
        copied = batch.copy(replaced, copies_all)
        for table, count, change in zip(tables, copied.counts, copied.hash_changes, strict=True):
            if count:
                table.total += change
                table.dtype = wider(table.dtype, torch.float32)
        return copied

    def set_dense(self, digests: Mapping[str, Digest], undo: UndoSteps | None) -> None:
        if undo is not None:
            undo.append(functools.partial(setattr, self, "dense", self.dense))
        self.dense = dict(digests)

    def compare(self, *spans: Mapping[str, range | np.ndarray]) -> Task[dict[str, RowDifferences]]:
        """Hash these local rows as they are now, and return what differs, by table.

        The ids of each span must be sorted, and no row may repeat.
        """
        found: dict[str, list[RowDifferences]] = collections.defaultdict(list)

        def check_hashes(table: Table, ids: np.ndarray, hashes: np.ndarray) -> None:
            self.on_progress()
            stale = ids[hashes != self._hashes[table.fqn].hashes[ids]]
            found[table.fqn].append(RowDifferences(stale, stale))

        def check_rows(table: Table, ids: np.ndarray, rows: TableRows) -> None:
            self.on_progress()
            found[table.fqn].append(self._lossy_differences(table.fqn, ids, rows))

        everything = [(self.tables[fqn], ids) for some in spans for fqn, ids in some.items()]
        if self.wire.is_lossy:  # the rows must be packed on the host, as when they were sent
            yield from visit_rows(everything, SCAN_BYTES, check_rows, keeps_rows=False)
        else:
            batches, others = self._batcher.split(everything, _COMPARE_BYTES, _COMPARE_BYTES)
            tasks: list[Task[Any]] = [self._stale_rows(batches), visit_hashes(others, check_hashes)]
            in_batches, _ = yield from transfer.together(tasks)
            for fqn, stale in in_batches:
                found[fqn].append(RowDifferences(stale, stale))
        return {fqn: RowDifferences.joined(parts) for fqn, parts in found.items()}

    def all_rows(self, fqns: Iterable[str]) -> dict[str, range]:
        return {fqn: range(self.tables[fqn].local_rows) for fqn in fqns}

    def _stale_rows(self, batches: Iterator[RowBatch]) -> Task[StaleRows]:
        """Compare batches. On devices, each ``DEVICE_BATCH_BYTES`` of hashes take one sync."""
        found: list[StaleRows] = []
        waiting, nbytes = [], 0
        for batch in batches:
            self.on_progress()
            if batch.device.type == "cpu":
                found.append((yield from batch.stale_rows()))
                continue
            waiting.append(batch.stale_rows())
            nbytes += batch.ids.nbytes
            if nbytes >= DEVICE_BATCH_BYTES:
                found += yield from transfer.together(waiting)
                waiting, nbytes = [], 0
        found += yield from transfer.together(waiting)
        return [chunk for stale in found for chunk in stale]

    def _lossy_differences(self, fqn: str, ids: np.ndarray, rows: TableRows) -> RowDifferences:
        known = self._hashes[fqn].hashes
        stale = HashedRows.of(ids, rows).differing_from(known)
        if not len(stale.ids):
            return RowDifferences(NO_IDS, NO_IDS)
        self._inexact[fqn][stale.ids] = True
        as_sent = HashedRows.of(stale.ids, self.wire.pack(stale.rows))
        return RowDifferences(stale.ids, stale.ids[as_sent.hashes != known[stale.ids]])


def hashes_of(rows: TableRows) -> np.ndarray:
    return row_hashes(rows, kernels.cpu.hashes.weighted_sums)


def _restore_sums(earlier: list[tuple[RowHashes, int, torch.dtype]]) -> None:
    for table, total, dtype in earlier:
        table.total = total
        table.dtype = dtype
