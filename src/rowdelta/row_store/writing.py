"""Turns a log's rows into records, and writes them: whole blocks, or the rows of one delta."""

import collections
from collections.abc import Sequence

import numpy as np

from rowdelta.log.format.records import Commit
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.fold import stream_fold
from rowdelta.log.read.staging import StagedCommit
from rowdelta.log.storage.log import Log
from rowdelta.model.storage import packing
from rowdelta.row_store.layout import STAMP_BYTES, StoredTable
from rowdelta.row_store.partitions import DeltaWrite, Partitions
from rowdelta.specs import Schema
from rowdelta.types import TableRows

_BLOCKS_AT_ONCE = 8


def fill_blocks(
    partitions: Partitions, blocks: Sequence[int], log: Log, commits: Sequence[Commit]
) -> None:
    """Write these sorted blocks as they are after a snapshot and its deltas.

    Raises:
        OvertakenError: A partition is not at the last of ``commits``.
    """
    position, tables, wanted = commits[-1].position, partitions.generation.tables, set(blocks)
    spans = {}
    for fqn, table in tables.items():
        first, stop = np.searchsorted(blocks, [table.blocks.start, table.blocks.stop])
        if first < stop:
            spans[fqn] = range(
                table.rows_of(blocks[first]).start, table.rows_of(blocks[stop - 1]).stop
            )

    builder = _BlockBuilder(wanted)
    for chunks, _ in stream_fold(log, commits, TableSubset(spans, frozenset())):
        for fqn, rows in chunks.items():
            table = tables[fqn]
            step = table.rows_per_block * _BLOCKS_AT_ONCE
            for start in range(0, len(rows.ids), step):
                some = rows.select(slice(start, start + step))
                records = _records(fqn, table, some, position.seq)
                if complete := builder.add(table, some.ids.numpy(), records):
                    partitions.fill(complete, position)


class _BlockBuilder:
    """Collects records until they make up a block. A block may span several of the log's files."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._partial: dict[int, np.ndarray] = {}
        self._counts: collections.Counter[int] = collections.Counter()

    def add(
        self, table: StoredTable, ids: np.ndarray, records: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Return the wanted blocks that these records complete."""
        blocks, offsets = table.locate(ids)
        complete = {}
        for block in self._wanted.intersection(np.unique(blocks).tolist()):
            size, is_inside = len(table.rows_of(block)), blocks == block
            if block not in self._partial:
                self._partial[block] = np.zeros((size, table.record_bytes), np.uint8)
            self._partial[block][offsets[is_inside] // table.record_bytes] = records[is_inside]
            self._counts[block] += int(is_inside.sum())
            if self._counts[block] == size:
                complete[block] = self._partial.pop(block)
                del self._counts[block]
        return complete


def write_delta(
    partitions: Partitions, behind: Sequence[int], log: Log, commit: Commit, schema: Schema
) -> None:
    """Read and check a whole delta, and then write it into the partitions that are ``behind``.

    Raises:
        OvertakenError: One of those is not at the delta's base.
    """
    tables = partitions.generation.tables
    only = TableSubset.of(schema, tables.keys())
    with StagedCommit(log, commit, schema, only=only) as staged:
        for fqn, rows in staged.rows():
            if tables[fqn].is_quantized:  # an overflow must show before the first write
                _records(fqn, tables[fqn], rows, commit.seq)
        write = DeltaWrite(partitions, behind, commit.base, commit.position)
        for fqn, rows in staged.rows():
            records = _records(fqn, tables[fqn], rows, commit.seq)
            write.add(*tables[fqn].locate(rows.ids.numpy()), records)
        write.finish()


def _records(fqn: str, table: StoredTable, rows: TableRows, seq: int) -> np.ndarray:
    records = np.empty((len(rows.ids), table.record_bytes), np.uint8)
    records[:, :STAMP_BYTES] = np.array([seq], "<i8").view(np.uint8)
    records[:, STAMP_BYTES:] = packing.pack(rows.values, table.dtype, f"table {fqn!r}").numpy()
    return records
