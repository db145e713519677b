"""Writes rows as Parquet, for warehouses and feature stores."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rowdelta.errors import ArgumentError, DeltaError, FormatError, InstallError
from rowdelta.ir.archive import PathLike, replacing
from rowdelta.stream.maintenance import open_log
from rowdelta.stream.staging import Staged
from rowdelta.stream.store import Url
from rowdelta.types import Delta, Position, TableRows


def to_parquet(
    source: Delta | Url,
    path: PathLike,
    seq: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Write a Delta, or a log's commit ``seq`` (its head by default). Returns the number of rows.

    The columns are ``table``, ``row_id``, ``raw_id`` (null without managed collision),
    ``embedding`` (float32), ``run_id`` and ``seq``. Dense state is left out.
    """
    if isinstance(source, Delta):
        return _write(source.tables.items(), source.position, path)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"source must be a Delta or a log's url, not {type(source).__name__}")
    log, listing = open_log(source, storage_options)
    commit = log.record(listing.head if seq is None else seq)
    snapshots = log.snapshots(listing, [])
    schema = next((s.model for s in snapshots if s.fingerprint == commit.fingerprint), None)
    if schema is None:
        raise FormatError(f"no snapshot in {log.store.url!r} describes seq {commit.seq}")
    with contextlib.closing(Staged(log, commit, schema)) as staged:
        return _write(staged.rows(), commit.position, path)


def _write(chunks: Iterable[tuple[str, TableRows]], position: Position, path: PathLike) -> int:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise InstallError('Parquet export needs pyarrow: pip install ".[parquet]"') from error
    types = [
        pa.string(),
        pa.int64(),
        pa.int64(),
        pa.large_list(pa.float32()),
        pa.string(),
        pa.int64(),
    ]
    names = ["table", "row_id", "raw_id", "embedding", "run_id", "seq"]
    schema, total = pa.schema(zip(names, types, strict=True)), 0
    with replacing(path) as temporary, pq.ParquetWriter(temporary, schema) as writer:
        for fqn, rows in chunks:
            count, dim = rows.values.shape
            if count and rows.columns is not None:
                raise DeltaError(
                    f"table {fqn!r} has only one rank's columns; use Delta.merge first"
                )
            values = rows.values.float().cpu().numpy().reshape(-1)
            columns = [
                pa.repeat(fqn, count),
                rows.ids.cpu().numpy(),
                pa.nulls(count, pa.int64()) if rows.raw_ids is None else rows.raw_ids.cpu().numpy(),
                pa.LargeListArray.from_arrays(np.arange(count + 1) * dim, values),
                pa.repeat(position.run_id, count),
                pa.repeat(position.seq, count),
            ]
            writer.write_table(pa.table(columns, schema=schema))
            total += count
    return total
