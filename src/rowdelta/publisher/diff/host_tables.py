"""Copies, hashes and compares the rows of many tables in one kernel call.

This serves the usual table on a CPU: whole float32 rows in one matrix, without managed collision.
Other tables go through ``delta.fetch``, chunk by chunk.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from rowdelta import kernels
from rowdelta.delta import fetch
from rowdelta.delta.fetch import RowSelection
from rowdelta.log.format.digests import whole_row_keys
from rowdelta.model.storage.access import LocalRows
from rowdelta.model.storage.tables import Table
from rowdelta.types import TableRows

_FLOAT32_BYTES = 4


class _Matrix(NamedTuple):
    """Where a table's rows are."""

    storage: torch.UntypedStorage  # keeps the memory alive
    address: int
    stride: int  # in bytes


class ReplacedHashes:
    """The hashes that a copy has overwritten. The kernel lists them as it goes."""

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
    """Rows of several tables, one table after the other.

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


class HostBatch:
    """Chunks of rows that one kernel call goes through, and the hashes to compare them with.

    Args:
        starts: By fqn, the index of a table's first row in ``hashes``.
    """

    def __init__(
        self,
        chunks: list[LocalRows],
        matrices: Mapping[str, _Matrix],
        hashes: np.ndarray,
        starts: Mapping[str, int],
    ) -> None:
        self.tables = [table for table, _ in chunks]
        self.ids = np.concatenate([ids for _, ids in chunks])
        self._matrices = matrices
        self.hashes = hashes
        jobs = []
        for table, ids in chunks:
            _, address, stride = matrices[table.fqn]
            start = starts[table.fqn]
            jobs.append((address, stride, table.spec.dim, len(ids), table.row_offset, start))
        self._jobs = np.array(jobs, np.int64)
        _, _, self._dims, self._num_ids, _, _ = self._jobs.T
        self._keys = whole_row_keys(int(self._dims.max()))

    def stale_rows(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the local ids of the rows that do not have their hashes, for each such chunk."""
        stale, counts = np.empty_like(self.ids), np.empty(len(self.tables), np.int64)
        find_stale = kernels.cpu.hashes.find_stale_rows
        find_stale(self._jobs, self.ids, self._keys, self.hashes, stale, counts)
        end = 0
        for table, count in zip(self.tables, counts.tolist(), strict=True):
            start, end = end, end + count
            if count:
                yield table.fqn, stale[start:end].copy()

    def copy(self, replaced: ReplacedHashes, copies_all: bool) -> CopiedRows:
        """Copy the rows that do not have their hashes, or all rows, and update the hashes."""
        num_values = int(self._dims @ self._num_ids)
        words = np.empty(num_values, np.int32)
        ids, results = np.empty_like(self.ids), np.empty((3, len(self.tables)), np.int64)
        kernels.cpu.hashes.copy_and_hash_rows(
            *(self._jobs, self.ids, self._keys, self.hashes, copies_all),
            *(ids, words, results, replaced.entries, replaced.count),
        )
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


class HostTables:
    """Picks the tables that the kernels can read, and groups their rows into batches.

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
        self, wanted: RowSelection, batch_bytes: int
    ) -> tuple[Iterator[HostBatch], RowSelection]:
        """Return batches of the rows that the kernels can read, and the rest of ``wanted``."""
        ours, others = [], []
        matrices: dict[str, _Matrix] = {}
        for table, ids in wanted:
            if not len(ids):
                continue
            matrix = _matrix_of(table) if table.fqn in self._candidates else None
            if matrix is None:
                others.append((table, ids))
            else:
                ours.append((table, ids))
                matrices[table.fqn] = matrix
        batches = _batches(fetch.chunks_of(ours, batch_bytes), batch_bytes)
        return (HostBatch(some, matrices, self._hashes, self._starts) for some in batches), others


def _has_whole_rows(table: Table) -> bool:
    if len(table.shards) != 1 or table.is_quantized or table.id_map is not None:
        return False
    return table.shards[0].cols == table.spec.dim > 0


def _matrix_of(table: Table) -> _Matrix | None:
    """Locate a table's rows. Return None unless they are contiguous float32 in host memory."""
    (shard,) = table.shards
    weight = shard.weight()
    if not weight.is_cpu or weight.dtype != torch.float32:
        return None
    if weight.shape != (shard.rows, shard.cols) or not weight.is_contiguous():
        return None
    storage = weight.untyped_storage()
    if storage.nbytes() < weight.storage_offset() * _FLOAT32_BYTES + weight.nbytes:
        return None  # it was freed, which the other path reports
    return _Matrix(storage, weight.data_ptr(), shard.cols * _FLOAT32_BYTES)


def _batches(chunks: Iterable[LocalRows], limit: int) -> Iterator[list[LocalRows]]:
    batch: list[LocalRows] = []
    nbytes = 0
    for table, ids in chunks:
        size = len(ids) * (table.spec.dim * _FLOAT32_BYTES + 8)
        if batch and nbytes + size > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append((table, ids))
        nbytes += size
    if batch:
        yield batch
