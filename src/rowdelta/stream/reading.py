"""Reads a table's rows in chunks of bounded size."""

from collections.abc import Iterator

import numpy as np
import torch

from rowdelta.log.writer import chunk_rows
from rowdelta.model.tables import Table
from rowdelta.types import TableRows

SCAN_BYTES = 4 << 20  # for rows that are only hashed; it stays in the cache


def read_chunks(
    table: Table, ids: np.ndarray | range, chunk_bytes: int
) -> Iterator[tuple[np.ndarray, TableRows]]:
    """Each chunk's local ids, and a copy of its rows."""
    if not len(ids):
        return
    owners = None if table.id_map is None else table.id_map.owners()
    step = chunk_rows(table.spec.dim, chunk_bytes)
    for start in range(0, len(ids), step):
        some = ids[start : start + step]
        chunk = np.arange(some.start, some.stop) if isinstance(some, range) else some
        yield chunk, table.read_rows(torch.from_numpy(chunk), owners)
