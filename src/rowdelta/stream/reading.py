"""Brings the rows of many tables, and dense state, to the host, in batches of bounded size."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from rowdelta.log.writer import chunk_rows
from rowdelta.model import access
from rowdelta.model.access import Wanted
from rowdelta.model.tables import Table
from rowdelta.ops.transfer import Task
from rowdelta.types import TableRows

SCAN_BYTES = 4 << 20  # of rows that are handled together on a CPU, where they stay in the cache
DEVICE_BATCH_BYTES = 128 << 20  # of rows that share one copy to or from a device

Visitor = Callable[[Table, np.ndarray, TableRows], None]


def visit_rows(
    wanted: Iterable[tuple[Table, np.ndarray | range]], chunk_bytes: int, visit: Visitor
) -> Task[None]:
    """Call ``visit`` for each chunk of local rows, with a copy of them. Each batch is one sync."""
    owners_of = functools.lru_cache(maxsize=1)(lambda id_map: id_map.owners())
    for batch in _batches(_chunks(wanted, chunk_bytes)):
        copies = access.read_rows(batch, owners_of)
        tensors = [rows.values for rows in copies]
        tensors += [rows.raw_ids for rows in copies if rows.raw_ids is not None]
        on_host = yield tensors
        raw_ids = iter(on_host[len(copies) :])
        for (table, ids), rows, values in zip(batch, copies, on_host, strict=False):
            its_raw_ids = None if rows.raw_ids is None else next(raw_ids)
            visit(table, ids, replace(rows, values=values, raw_ids=its_raw_ids))


def fetch_tensors(tensors: Mapping[str, Tensor]) -> Task[dict[str, Tensor]]:
    """The tensors on the host. Those that are there already are not copied."""
    batches: list[list[str]] = [[]]
    nbytes = 0
    for name, tensor in tensors.items():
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
    """The size at which a batch with rows of this table is full."""
    return SCAN_BYTES if table.device.type == "cpu" else DEVICE_BATCH_BYTES


def _chunks(wanted: Iterable[tuple[Table, np.ndarray | range]], nbytes: int) -> Iterator[Wanted]:
    for table, ids in wanted:
        step = chunk_rows(table.spec.dim, nbytes)
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            yield table, np.arange(some.start, some.stop) if isinstance(some, range) else some


def _batches(chunks: Iterable[Wanted]) -> Iterator[list[Wanted]]:
    batch: list[Wanted] = []
    nbytes, limit = 0, 0
    for table, ids in chunks:
        size = len(ids) * (table.spec.dim * table.dtype.itemsize + 8)
        limit = max(limit, batch_bytes(table))
        if batch and nbytes + size > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append((table, ids))
        nbytes += size
    if batch:
        yield batch
