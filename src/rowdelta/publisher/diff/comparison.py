"""Finds the rows in which a restarted trainer differs from the head of a log."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import FormatError
from rowdelta.log.admin.resumption import Resumption
from rowdelta.log.format import digests
from rowdelta.log.format.records import Digest, Digests, check_digests, schema_of
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.staging import stream_commits
from rowdelta.log.storage.log import Log
from rowdelta.model.storage.tables import Table
from rowdelta.publisher.diff.published_hashes import PublishedHashes, hashes_of
from rowdelta.publisher.diff.row_ids import RowIds
from rowdelta.types import TableRows


def compare_with_head(
    log: Log, resumption: Resumption, published: PublishedHashes, dense: Set[str], ranks: Ranks
) -> RowIds:
    """Set the ``published`` hashes to the head's, and return the local rows that differ.

    A table is downloaded only if its digest is not the model's, and then each rank takes its own
    rows. It is collective, and raises FormatError or DeltaError on all ranks if the log is damaged.

    Args:
        dense: The names of the tensors that this rank sends.
    """
    recorded = resumption.digests
    published.adopt_model()
    ours = digests.combine(ranks.gather(published.digests()))
    if recorded is None:
        differing, unknown_dense = set(ours.tables), dense
    else:
        differing, unknown_dense = set(ours.differing(Digests(recorded.tables, {}))), frozenset()
        published.record_dense({name: d for name, d in recorded.dense.items() if name in dense})

    tables = {fqn: t for fqn, t in published.tables.items() if fqn in differing and t.local_rows}
    logged, found = ranks.on_all_ranks(lambda: _hash_log(log, resumption, tables, unknown_dense))
    published.record_dense(found)
    stale = {fqn: published.adopt(fqn, hashes) for fqn, hashes in logged.items()}
    check_digests(resumption.head.seq, recorded, digests.combine(ranks.gather(published.digests())))
    return stale


def _hash_log(
    log: Log, resumption: Resumption, tables: dict[str, Table], dense: Set[str]
) -> tuple[dict[str, np.ndarray], dict[str, Digest]]:
    """Return the hash of each local row at the head, and the digests of these dense tensors."""
    hashes = {fqn: np.zeros(table.local_rows, np.int64) for fqn, table in tables.items()}
    found: dict[str, Digest] = {}
    if not tables and not dense:
        return hashes, found
    spans = {fqn: range(t.row_offset, t.row_offset + t.local_rows) for fqn, t in tables.items()}
    schema = schema_of(resumption.snapshot)
    for reader in stream_commits(log, resumption.commits, schema, TableSubset(spans, dense)):
        for fqn, rows in reader.rows():
            table = tables[fqn]
            hashes[fqn][rows.ids.numpy() - table.row_offset] = hashes_of(_own_columns(table, rows))
        found.update((name, digests.dense_digest(tensor)) for name, tensor in reader.dense.items())
    return hashes, found


def _own_columns(table: Table, rows: TableRows) -> TableRows:
    """Cut whole rows down to the columns that this rank has."""
    if table.id_map is None and rows.raw_ids is not None:
        raise FormatError(f"table {table.fqn!r} has raw ids in the log, but no managed collision")
    columns = table.columns
    if columns is None:
        return rows
    return replace(rows, values=rows.values[:, columns], columns=columns)
