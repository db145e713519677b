"""Brings the rows of many tables, and dense state, to the host, in batches of bounded size."""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta.kernels import transfer
from rowdelta.kernels.addresses import require_memory
from rowdelta.kernels.transfer import Task
from rowdelta.log.format import digests
from rowdelta.log.format.records import Digest
from rowdelta.log.storage.writer import chunk_rows
from rowdelta.model.storage import access
from rowdelta.model.storage.access import LocalRows
from rowdelta.model.storage.tables import Table
from rowdelta.types import TableRows

SCAN_BYTES = 4 << 20  # a batch of rows on a CPU: small enough to stay in its cache
DEVICE_BATCH_BYTES = 128 << 20  # a batch of rows that share one copy to or from a device
_SMALL_CHUNK_BYTES = 256 << 10  # smaller chunks are cheaper to join than to hash one by one

RowSelection = Iterable[tuple[Table, np.ndarray | range]]  # tables, each with local ids
_T = TypeVar("_T")
ChunkVisitor: TypeAlias = Callable[[Table, np.ndarray, _T], None]  # gets a chunk and its local ids


class _Chunk(NamedTuple):
    """Some rows of one table, with their ids."""

    table: Table
    ids: np.ndarray  # local
    rows: TableRows  # on the table's device


def visit_rows(
    wanted: RowSelection,
    chunk_bytes: int,
    visit: ChunkVisitor[TableRows],
    *,
    keeps_rows: bool = True,
) -> Task[None]:
    """Call ``visit`` with each chunk of rows, on the host. Each batch of chunks takes one sync.

    Unless ``keeps_rows`` is set, a chunk may be the table's own memory rather than a copy.
    """
    for batch in _read_batches(wanted, chunk_bytes, keeps_rows):
        on_host = yield from transfer.together(_rows_to_host(rows) for _, _, rows in batch)
        for (table, ids, _), rows in zip(batch, on_host, strict=True):
            visit(table, ids, rows)


def visit_hashes(wanted: RowSelection, visit: ChunkVisitor[np.ndarray]) -> Task[None]:
    """Call ``visit`` with the hashes of each chunk. Only 8 bytes of a row leave its device."""

    def finish(parts: list[LocalRows], global_ids: Tensor, sums: Tensor) -> None:
        hashes, start = digests.hashes_from(global_ids, sums), 0
        for table, ids in parts:
            visit(table, ids, hashes[start : start + len(ids)])
            start += len(ids)

    def fetch_and_finish(parts: list[LocalRows], global_ids: Tensor, sums: Tensor) -> Task[None]:
        (on_host,) = yield [sums]
        finish(parts, global_ids, on_host)

    waiting, nbytes = [], 0
    for batch in _read_batches(wanted, SCAN_BYTES, needs_copies=False):
        for chunks in _hash_groups(batch):
            parts = [(chunk.table, chunk.ids) for chunk in chunks]
            rows = _concatenated([chunk.rows for chunk in chunks])
            sums = digests.row_sums(rows, kernels.cpu.hashes.weighted_sums)
            if sums.is_cpu:
                finish(parts, rows.ids, sums)
            else:
                waiting.append(fetch_and_finish(parts, rows.ids, sums))
                nbytes += sums.nbytes
        if nbytes >= DEVICE_BATCH_BYTES:
            yield from transfer.together(waiting)
            waiting, nbytes = [], 0
    yield from transfer.together(waiting)


def table_digests(tables: Collection[Table], on_progress: Callable[[], None]) -> dict[str, Digest]:
    """Hash all local rows, and return this process's share of each table's digest."""
    totals = {table.fqn: 0 for table in tables}

    def visit(table: Table, ids: np.ndarray, hashes: np.ndarray) -> None:
        totals[table.fqn] += int(hashes.sum())
        on_progress()

    transfer.run(visit_hashes([(table, range(table.local_rows)) for table in tables], visit))
    return {table.fqn: digests.table_digest(table.dtype, totals[table.fqn]) for table in tables}


def fetch_tensors(tensors: Mapping[str, Tensor]) -> Task[dict[str, Tensor]]:
    """Bring the tensors to the host. Those that are there already are not copied."""
    batches: list[list[str]] = [[]]
    nbytes = 0
    for name, tensor in tensors.items():
        require_memory(tensor, f"tensor {name!r}")
        if batches[-1] and nbytes + tensor.nbytes > DEVICE_BATCH_BYTES:
            batches.append([])
            nbytes = 0
        batches[-1].append(name)
        nbytes += tensor.nbytes
    on_host: dict[str, Tensor] = {}
    for names in batches:
        copies = yield [tensors[name] for name in names]
        on_host.update(zip(names, copies, strict=True))
    return on_host


def batch_bytes(table: Table) -> int:
    """Return the size at which a batch with rows of this table is full."""
    return SCAN_BYTES if table.device.type == "cpu" else DEVICE_BATCH_BYTES


def _rows_to_host(rows: TableRows) -> Task[TableRows]:
    if rows.raw_ids is None:
        (values,) = yield [rows.values]
        return replace(rows, values=values)
    values, raw_ids = yield [rows.values, rows.raw_ids]
    return replace(rows, values=values, raw_ids=raw_ids)


def _hash_groups(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    """Group small chunks that can be hashed as one. Each large chunk is a group by itself."""
    groups: dict[Hashable, list[_Chunk]] = {}
    nbytes: collections.Counter[Hashable] = collections.Counter()
    for chunk in chunks:
        rows, values = chunk.rows, chunk.rows.values
        if values.nbytes > _SMALL_CHUNK_BYTES:
            yield [chunk]
            continue
        columns = values.shape[1] if rows.columns is None else tuple(rows.columns.tolist())
        kind = (values.device, values.dtype, columns, rows.raw_ids is None)
        groups.setdefault(kind, []).append(chunk)
        nbytes[kind] += values.nbytes
        if nbytes[kind] >= SCAN_BYTES:
            del nbytes[kind]
            yield groups.pop(kind)
    yield from groups.values()


def _concatenated(parts: list[TableRows]) -> TableRows:
    if len(parts) == 1:
        return parts[0]
    raw_ids = [rows.raw_ids for rows in parts if rows.raw_ids is not None]
    return TableRows(
        torch.cat([rows.ids for rows in parts]),
        torch.cat([rows.values for rows in parts]),
        torch.cat(raw_ids) if raw_ids else None,
        parts[0].columns,
    )


def _read_batches(
    wanted: RowSelection, chunk_bytes: int, needs_copies: bool
) -> Iterator[list[_Chunk]]:
    read = access.read_rows if needs_copies else access.peek_rows
    wanted = list(wanted)
    # A read of a whole table must show every write to its id map, so it takes no cached copy.
    whole = {table.id_map for table, ids in wanted if len(ids) == table.local_rows}
    owners_of = functools.lru_cache(maxsize=1)(
        lambda id_map: id_map.owners() if id_map in whole else id_map.cached_owners()
    )
    for batch in batches_of(chunks_of(wanted, chunk_bytes), batch_bytes):
        chunks = read(batch, owners_of)
        yield [_Chunk(table, ids, rows) for (table, ids), rows in zip(batch, chunks, strict=True)]


def chunks_of(wanted: RowSelection, nbytes: int) -> Iterator[LocalRows]:
    """Cut each table's ids into chunks whose rows take at most about ``nbytes``."""
    for table, ids in wanted:
        if not len(ids):
            continue
        step = chunk_rows(table.spec.dim, nbytes)
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            yield table, np.arange(some.start, some.stop) if isinstance(some, range) else some


def batches_of(
    chunks: Iterable[LocalRows], limit_for: Callable[[Table], int], itemsize: int | None = None
) -> Iterator[list[LocalRows]]:
    """Group chunks into batches, each of one chunk or of at most its tables' largest limit.

    Args:
        itemsize: That of every table's values, if it is known.
    """
    batch: list[LocalRows] = []
    nbytes, limit = 0, 0
    for table, ids in chunks:
        size = len(ids) * (table.spec.dim * (itemsize or table.dtype.itemsize) + 8)
        limit = max(limit, limit_for(table))
        if batch and nbytes + size > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append((table, ids))
        nbytes += size
    if batch:
        yield batch
