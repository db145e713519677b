"""Writes rows as Parquet, for warehouses and feature stores."""

import os
from collections.abc import Iterable

import numpy as np

from rowdelta import atomic
from rowdelta.arguments import check_path, checked_count
from rowdelta.errors import ArgumentError, DeltaError, FormatError, InstallError
from rowdelta.log.log import Log
from rowdelta.log.plan import Planner
from rowdelta.log.records import Commit, Listing
from rowdelta.log.staging import StagedCommit
from rowdelta.log.store import StorageOptions, Url
from rowdelta.specs import Schema
from rowdelta.types import Delta, PathLike, Position, TableRows


def to_parquet(
    source: Delta | Url,
    path: PathLike,
    seq: int | None = None,
    storage_options: StorageOptions = None,
) -> int:
    """Write a Delta, or a log's commit ``seq`` (its head by default). Returns the number of rows.

    The columns are ``table``, ``row_id``, ``raw_id`` (null without managed collision),
    ``embedding`` (float32), ``run_id`` and ``seq``. Dense state is left out.
    """
    check_path("path", path)
    if seq is not None:
        seq = checked_count("seq", seq)
    if isinstance(source, Delta):
        return _write(source.tables.items(), source.position, path)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"source must be a Delta or a log's url, not {type(source).__name__}")
    log = Log.at(source, storage_options)
    listing = log.nonempty_listing()
    commit = log.record(listing.head if seq is None else seq)
    with StagedCommit(log, commit, _schema_for(commit, log, listing)) as staged:
        return _write(staged.rows(), commit.position, path)


def _schema_for(commit: Commit, log: Log, listing: Listing) -> Schema:
    for snapshot in Planner(log, listing).snapshots(up_to=listing.head):
        if snapshot.fingerprint == commit.fingerprint and snapshot.model is not None:
            return snapshot.model
    raise FormatError(f"no snapshot in {log.url!r} describes seq {commit.seq}")


def _write(chunks: Iterable[tuple[str, TableRows]], position: Position, path: PathLike) -> int:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise InstallError('Parquet export needs pyarrow: pip install ".[parquet]"') from error
    schema = pa.schema(
        {
            "table": pa.string(),
            "row_id": pa.int64(),
            "raw_id": pa.int64(),
            "embedding": pa.large_list(pa.float32()),
            "run_id": pa.string(),
            "seq": pa.int64(),
        }
    )
    total = 0
    with (
        atomic.output_file(path, "rows.parquet") as temporary,
        pq.ParquetWriter(temporary, schema) as writer,
    ):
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
