"""Copies, hashes and compares the rows of many tables at once.

This serves the usual table: whole float32 rows in one matrix, without managed collision. Other
tables go through ``delta.fetch``, chunk by chunk.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta.delta import fetch
from rowdelta.delta.fetch import RowSelection
from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import has_memory
from rowdelta.kernels.transfer import Task
from rowdelta.log.format import digests
from rowdelta.log.storage.writer import MAX_ROWS
from rowdelta.model.storage.access import LocalRows
from rowdelta.model.storage.tables import Table
from rowdelta.ops import rows as row_ops
from rowdelta.types import TableRows

StaleRows = list[tuple[str, np.ndarray]]  # an fqn and local ids, for each chunk that has any

_FLOAT32_BYTES = 4


class ReplacedHashes:
    """The row hashes that a publish has overwritten, kept to undo it if its commit fails."""

    def __init__(self, hashes: np.ndarray, capacity: int) -> None:
        self.hashes = hashes
        self.entries = np.empty((capacity, 2), np.int64)  # an index in ``hashes``, and its value
        self.count = np.zeros(1, np.int64)

    def restore(self) -> None:
        indices, values = self.entries[: self.count[0]].T
        self.hashes[indices] = values

    def shrink(self) -> None:
        """Free the unused entries, if they are the majority."""
        if 2 * self.count[0] < len(self.entries):
            self.entries = self.entries[: self.count[0]].copy()


class CopiedRows(NamedTuple):
    """The rows that a publish has copied out of several tables, one table after the other.

    Attributes:
        counts: For each of ``tables``, the number of its rows.
        hash_changes: For each, by how much the sum of its hashes has changed.
        nonfinite: The first table that has a NaN or an infinity, and the global id of that row.
    """

    tables: list[Table]
    counts: list[int]
    hash_changes: list[int]
    ids: np.ndarray  # global
    values: np.ndarray  # flat
    nonfinite: tuple[str, int] | None

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.values.nbytes

    def by_table(self) -> Iterator[tuple[str, TableRows]]:
        """Yield the fqn and the rows of each table that has any."""
        first_id = first_value = 0
        for table, count in zip(self.tables, self.counts, strict=True):
            if not count:
                continue
            dim = table.spec.dim
            ids = self.ids[first_id : first_id + count]
            values = self.values[first_value : first_value + count * dim].reshape(count, dim)
            yield table.fqn, TableRows(torch.from_numpy(ids), torch.from_numpy(values))
            first_id, first_value = first_id + count, first_value + count * dim


class RowBatch:
    """Rows of several tables on one device, which one kernel call copies or compares.

    Args:
        weights: Each table's matrix, by fqn.
        starts: By fqn, the index of a table's first row in ``hashes``.
    """

    def __init__(
        self,
        chunks: list[LocalRows],
        weights: Mapping[str, Tensor],
        hashes: np.ndarray,
        starts: Mapping[str, int],
    ) -> None:
        self.tables = [table for table, _ in chunks]
        self.ids = np.concatenate([ids for _, ids in chunks])
        self.hashes = hashes
        self._weights = [weights[table.fqn] for table in self.tables]
        self.device = self._weights[0].device
        jobs = [
            (weight.data_ptr(), table.spec.dim, len(ids), table.row_offset, starts[table.fqn])
            for (table, ids), weight in zip(chunks, self._weights, strict=True)
        ]
        self._jobs = np.array(jobs, np.int64)
        _, self._dims, self._num_ids, self._row_offsets, self._starts = self._jobs.T
        self._keys = digests.whole_row_keys(int(self._dims.max()))
        self._positions = self.ids  # of each row, counted from its job's address
        self._fetched: Tensor | None = None  # what those addresses point into, after ``fetch``

    def stale_rows(self) -> Task[StaleRows]:
        """Find the rows that do not have their hashes. Only 8 bytes of a row leave a device."""
        if self.device.type == "cpu":
            is_stale = np.empty(len(self.ids), bool)
            kernels.cpu.hashes.compare_rows(self._jobs, self.ids, self._keys, self.hashes, is_stale)
        else:
            sums = yield self._sums_on_device()
            global_ids = self.ids + self._row_offsets.repeat(self._num_ids)
            hashes = digests.hashes_from(torch.from_numpy(global_ids), torch.cat(sums))
            is_stale = hashes != self.hashes[self.ids + self._starts.repeat(self._num_ids)]
        positions = np.flatnonzero(is_stale)
        stale = self.ids[positions]
        bounds = [0, *positions.searchsorted(self._num_ids.cumsum()).tolist()]
        spans = zip(self.tables, itertools.pairwise(bounds), strict=True)
        return [(table.fqn, stale[start:end]) for table, (start, end) in spans if start < end]

    def fetch(self) -> Task[None]:
        """Bring the rows of a device to the host, in one sync. Call it before ``copy``."""
        if self.device.type == "cpu":
            return
        (self._fetched,) = yield [self._gather()]
        sizes = self._dims * self._num_ids * _FLOAT32_BYTES
        self._jobs[:, 0] = self._fetched.data_ptr() + sizes.cumsum() - sizes
        first_ids = self._num_ids.cumsum() - self._num_ids
        self._positions = np.arange(len(self.ids)) - first_ids.repeat(self._num_ids)

    def copy(self, replaced: ReplacedHashes, copies_all: bool) -> CopiedRows:
        """Copy the rows that do not have their hashes, or all rows, and update the hashes."""
        assert self.device.type == "cpu" or self._fetched is not None
        num_values = int(self._dims @ self._num_ids)
        ids = np.empty_like(self.ids)
        words = kernels.cpu.hashes.new_words(num_values)
        results = np.empty((3, len(self.tables)), np.int64)
        kernels.cpu.hashes.copy_and_hash_rows(
            self._jobs,
            self.ids,
            self._positions,
            self._keys,
            self.hashes,
            copies_all,
            ids,
            words,
            results,
            replaced.entries,
            replaced.count,
        )
        self._fetched = None
        replaced.shrink()
        counts, hash_changes, nonfinite_ids = results
        num_copied = int(self._dims @ counts)
        if 2 * num_copied < num_values:  # a queued batch must not hold much unused memory
            ids, words = ids[: counts.sum()].copy(), words[:num_copied].copy()
        nonfinite = None
        if len(found := np.flatnonzero(nonfinite_ids >= 0)):
            nonfinite = self.tables[found[0]].fqn, int(nonfinite_ids[found[0]])
        values = words.view(np.float32)
        return CopiedRows(
            self.tables, counts.tolist(), hash_changes.tolist(), ids, values, nonfinite
        )

    def _gather(self) -> Tensor:
        """Copy all rows into one vector on their device."""
        sizes = (self._dims * self._num_ids).tolist()
        (ids,) = transfer.to_device([torch.from_numpy(self.ids)], self.device)
        values = torch.empty(sum(sizes), dtype=torch.float32, device=self.device)
        parts = zip(values.split(sizes), self._dims.tolist(), strict=True)
        rows = [part.view(-1, dim) for part, dim in parts]
        row_ops.gather_op(self._weights, ids.split(self._num_ids.tolist()), rows)
        return values

    def _sums_on_device(self) -> list[Tensor]:
        """Compute ``digests.row_sums``, once for each run of chunks of the same width."""
        firsts = np.flatnonzero(np.diff(self._dims, prepend=0))
        sizes = np.add.reduceat(self._dims * self._num_ids, firsts).tolist()
        runs = zip(self._gather().split(sizes), self._dims[firsts].tolist(), strict=True)
        no_ids, weighted_sums = torch.from_numpy(self.ids[:0]), kernels.cpu.hashes.weighted_sums
        return [
            digests.row_sums(TableRows(no_ids, values.view(-1, dim)), weighted_sums)
            for values, dim in runs
        ]


class RowBatcher:
    """Picks the tables that a ``RowBatch`` can read, and groups their rows into batches.

    Args:
        hashes: The hashes of all tables' rows.
        starts: By fqn, the index of a table's first row in ``hashes``.
    """

    def __init__(
        self, tables: Iterable[Table], hashes: np.ndarray, starts: Mapping[str, int]
    ) -> None:
        self._candidates = {table.fqn for table in tables if _has_whole_rows(table)}
        self._hashes = hashes
        self._starts = starts

    def split(
        self, wanted: RowSelection, chunk_bytes: int, device_bytes: int
    ) -> tuple[Iterator[RowBatch], RowSelection]:
        """Return batches of the rows that they can hold, and the rest of ``wanted``.

        Args:
            chunk_bytes: The most bytes of a chunk, and of a batch on the host.
            device_bytes: The most bytes of a batch on a device, unless it has only one chunk.
        """
        by_device: dict[torch.device, list[tuple[Table, np.ndarray | range]]] = {}
        weights, others = {}, []
        for table, ids in wanted:
            if not len(ids):
                continue
            weight = _plain_weight(table) if table.fqn in self._candidates else None
            if weight is None:
                others.append((table, ids))
            else:
                by_device.setdefault(weight.device, []).append((table, ids))
                weights[table.fqn] = weight

        def batches_on(device: torch.device) -> Iterator[RowBatch]:
            ours = by_device[device]
            if device.type != "cpu":
                ours.sort(key=lambda some: some[0].spec.dim)  # each width is hashed at once

            def limit_for(table: Table) -> int:
                most_rows = MAX_ROWS * (table.spec.dim * _FLOAT32_BYTES + 8)
                return min(chunk_bytes, most_rows) if device.type == "cpu" else device_bytes

            chunks = fetch.chunks_of(ours, chunk_bytes)
            for batch in fetch.batches_of(chunks, limit_for, _FLOAT32_BYTES):
                yield RowBatch(batch, weights, self._hashes, self._starts)

        return itertools.chain.from_iterable(map(batches_on, by_device)), others


def _has_whole_rows(table: Table) -> bool:
    if len(table.shards) != 1 or table.is_quantized or table.id_map is not None:
        return False
    return not table.split_columns and table.shards[0].cols == table.spec.dim > 0


def _plain_weight(table: Table) -> Tensor | None:
    """Return a table's matrix if it is contiguous float32, and has all of its rows in memory."""
    (shard,) = table.shards
    weight = shard.readable()
    if weight.dtype != torch.float32 or weight.shape != (shard.rows, shard.cols):
        return None
    return weight if weight.is_contiguous() and not weight.is_meta and has_memory(weight) else None
