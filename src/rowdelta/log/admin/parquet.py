"""Writes rows as Parquet, for warehouses and feature stores."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from rowdelta._utils import atomic
from rowdelta._utils.arguments import check_flag, check_path, checked_count
from rowdelta._utils.casts import checked_cast
from rowdelta.errors import ArgumentError, DeltaError, FormatError, InstallError
from rowdelta.log.format.records import Commit, schema_of
from rowdelta.log.read.owners import RowOwners, recorded_unowned, unowned_in
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import StagedCommit
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import StorageOptions, Url
from rowdelta.types import Delta, Evictions, PathLike, Position, TableRows


class _ParquetBatch(NamedTuple):
    """Some rows of the Parquet file, all of one table."""

    fqn: str
    row_ids: np.ndarray
    raw_ids: np.ndarray | None
    unowned: int | None  # the raw id that is written as null
    embeddings: np.ndarray | None  # None for tombstones


def to_parquet(
    source: Delta | Url,
    path: PathLike,
    seq: int | None = None,
    storage_options: StorageOptions = None,
    evictions: bool = False,
) -> int:
    """Write a Delta, or one commit of a log, as a Parquet file, and return the number of rows.

    The columns are ``table``, ``row_id``, ``raw_id`` (null without managed collision, and for a row
    that has no owner), ``embedding`` (float32), ``run_id`` and ``seq``. Dense state is left out.

    Args:
        source: A Delta, or a log's directory or fsspec URL.
        path: The file to write.
        seq: The log's commit. By default, its head.
        storage_options: Passed to fsspec.
        evictions: Begin the file with a tombstone for each evicted raw id: its former row's id, the
            raw id, and a null embedding. For a log, this reads the managed-collision tables as of
            the commit before.
    """
    check_path("path", path)
    check_flag("evictions", evictions)
    if seq is not None:
        seq = checked_count("seq", seq)
    if isinstance(source, Delta):
        return _write(_batches_of_delta(source, evictions), source.position, path)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"source must be a Delta or a log's url, not {type(source).__name__}")
    log = Log.at(source, storage_options)
    planner = Planner(log, log.nonempty_listing())
    commit = log.record(planner.listing.head if seq is None else seq)
    return _write(_batches_of_commit(planner, commit, evictions), commit.position, path)


def _batches_of_delta(delta: Delta, evictions: bool) -> Iterator[_ParquetBatch]:
    known = delta.evictions or {}
    if evictions:
        is_managed = any(rows.raw_ids is not None for rows in delta.tables.values())
        if is_managed and delta.evictions is None:
            raise DeltaError(
                "this Delta does not say which raw ids it evicts. One from read_log does if that "
                "gets evictions=True too, and the log still has the state before it."
            )
        yield from _tombstones(known, delta.tables)

    def unowned(fqn: str, rows: TableRows) -> int:
        if fqn in known:
            return known[fqn].unowned
        if delta.schema is None:
            found = unowned_in(rows, None)
        else:
            size, _ = delta.schema.tables[fqn]
            found = recorded_unowned(delta.schema, fqn) or unowned_in(rows, size)
        if found is None:
            raise DeltaError(
                f"table {fqn!r}: this Delta does not name its kind of managed collision, so a raw "
                "id cannot be told from a row without one. Give to_parquet the log's url, or give "
                "read_log evictions=True."
            )
        return found

    yield from _rows(delta.tables.items(), unowned)


def _batches_of_commit(
    planner: Planner, commit: Commit, evictions: bool
) -> Iterator[_ParquetBatch]:
    snapshot = _snapshot_for(commit, planner)
    schema = schema_of(snapshot)

    @functools.cache
    def in_snapshot(fqn: str) -> int:
        return RowOwners.at(planner.log, planner, snapshot.seq, {fqn}).unowned(fqn)

    def unowned(fqn: str, rows: TableRows) -> int:
        size, _ = schema.tables[fqn]
        return recorded_unowned(schema, fqn) or unowned_in(rows, size) or in_snapshot(fqn)

    with StagedCommit(planner.log, commit, schema) as staged:
        # A snapshot also evicts the raw ids of any table that only the state before it had.
        has_earlier = any(seq < commit.seq for seq in planner.listing.commits)
        may_evict = bool(schema.id_maps) or (commit.kind == "snapshot" and has_earlier)
        if not (evictions and may_evict):
            yield from _rows(staged.rows(), unowned)
            return
        owners = RowOwners.before(planner, commit)
        owners.begin(commit)
        for fqn, rows in staged.rows():
            owners.add_rows(fqn, rows)
        yield from _tombstones(owners.finish(), {})
        yield from _rows(staged.rows(), lambda fqn, _: owners.unowned(fqn))


def _snapshot_for(commit: Commit, planner: Planner) -> Commit:
    """Find a snapshot of a commit's model. The nearest earlier one has its kinds of id map."""
    earlier = planner.snapshots(up_to=commit.seq)
    later = planner.snapshots(up_to=planner.listing.head, above=commit.seq)
    for snapshot in itertools.chain(earlier, later):
        if snapshot.fingerprint == commit.fingerprint and snapshot.model is not None:
            return snapshot
    raise FormatError(f"no snapshot in {planner.log.url!r} describes seq {commit.seq}")


def _tombstones(
    evictions: Mapping[str, Evictions], tables: Mapping[str, TableRows]
) -> Iterator[_ParquetBatch]:
    """Yield each evicted raw id once, except those that have a row again in ``tables``."""
    for fqn, evicted in evictions.items():
        raw_ids, first = np.unique(evicted.raw_ids.numpy(), return_index=True)
        row_ids = evicted.rows.numpy()[first]
        owners = tables[fqn].raw_ids if fqn in tables else None
        if owners is not None:
            is_gone = ~np.isin(raw_ids, owners.cpu().numpy())
            raw_ids, row_ids = raw_ids[is_gone], row_ids[is_gone]
        if len(raw_ids):
            yield _ParquetBatch(fqn, row_ids, raw_ids, None, None)


def _rows(
    chunks: Iterable[tuple[str, TableRows]], unowned: Callable[[str, TableRows], int]
) -> Iterator[_ParquetBatch]:
    for fqn, rows in chunks:
        if len(rows.ids) and rows.columns is not None:
            raise DeltaError(f"table {fqn!r} has only one rank's columns; use Delta.merge first")
        row_ids = rows.ids.cpu().numpy()
        embeddings = checked_cast(rows.values.cpu(), torch.float32, f"table {fqn!r}").numpy()
        raw_ids = None if rows.raw_ids is None else rows.raw_ids.cpu().numpy()
        null_id = None if raw_ids is None else unowned(fqn, rows)
        yield _ParquetBatch(fqn, row_ids, raw_ids, null_id, embeddings)


def _write(batches: Iterable[_ParquetBatch], position: Position, path: PathLike) -> int:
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
        for fqn, row_ids, raw_ids, unowned, embeddings in batches:
            count = len(row_ids)
            columns = {name: pa.nulls(count, schema.field(name).type) for name in schema.names}
            columns["table"] = pa.repeat(fqn, count)
            columns["row_id"] = row_ids
            if raw_ids is not None:
                columns["raw_id"] = pa.array(raw_ids, mask=raw_ids == unowned)
            if embeddings is not None:
                offsets = np.arange(count + 1) * embeddings.shape[1]
                columns["embedding"] = pa.LargeListArray.from_arrays(offsets, embeddings.ravel())
            columns["run_id"] = pa.repeat(position.run_id, count)
            columns["seq"] = pa.repeat(position.seq, count)
            writer.write_table(pa.table(columns, schema=schema))
            total += count
    return total
