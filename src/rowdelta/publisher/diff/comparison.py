"""Finds the rows in which a restarted trainer differs from the head of a log."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

import numpy as np

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import FormatError
from rowdelta.kernels import transfer
from rowdelta.log.format import digests
from rowdelta.log.format.records import Commit, Digest, Digests, digests_after, schema_of
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.staging import stream_commits
from rowdelta.log.storage.log import Log
from rowdelta.model.storage.tables import Table
from rowdelta.publisher.diff.published_hashes import PublishedHashes, hashes_of
from rowdelta.publisher.diff.row_ids import RowIds
from rowdelta.specs import Schema
from rowdelta.types import TableRows


def compare_with_head(
    log: Log, commits: Sequence[Commit], published: PublishedHashes, dense: Set[str], ranks: Ranks
) -> RowIds:
    """Set the ``published`` hashes to those after ``commits``, and return the rows that differ.

    If the hashes are those of one of the commits, as after ``restore``, only the later deltas are
    downloaded. Otherwise a table is downloaded unless its digest is the model's. Each rank takes
    its own rows. It is collective, and raises FormatError or DeltaError on all ranks if the log is
    damaged.

    Args:
        commits: A snapshot and its deltas.
        dense: The names of the tensors that this rank sends.
    """
    schema, recorded = schema_of(commits[0]), digests_after(commits)
    fqns = [fqn for fqn in published.tables if fqn in schema.tables]

    def over_all_ranks() -> Digests:
        return digests.combine(ranks.gather(published.digests().of_tables(schema.tables)))

    published.recount()
    ours = over_all_ranks()
    later = _commits_after(ours, commits)
    is_known = len(later) < len(commits)
    if not is_known:
        published.adopt_model(fqns)
        ours = over_all_ranks()
    if recorded is None:
        differing, unknown_dense = set(fqns), dense
    else:
        differing, unknown_dense = set(_differing(ours, recorded)), frozenset()
    tables = {fqn: t for fqn, t in published.tables.items() if fqn in differing and t.local_rows}
    logged = {fqn: published.copy_of(fqn) for fqn in tables}
    found = ranks.on_all_ranks(lambda: _hash_log(log, later, schema, tables, unknown_dense, logged))
    stale = {fqn: published.adopt(fqn, hashes) for fqn, hashes in logged.items()}
    if recorded is not None:
        found = {name: digest for name, digest in recorded.dense.items() if name in dense}
        if names := _differing(over_all_ranks(), recorded):
            raise FormatError(f"{names} at seq {commits[-1].seq} do not match their digests")
    published.dense = found
    if is_known:  # the model may have been trained since it had those hashes
        compared = transfer.run(published.compare(published.all_rows(fqns)))
        stale = {fqn: differences.stale for fqn, differences in compared.items()}
    return stale


def _differing(ours: Digests, recorded: Digests) -> list[str]:
    """Return those of our tables that have another digest in the log."""
    return ours.differing(recorded.of_tables(ours.tables))


def _commits_after(ours: Digests, commits: Sequence[Commit]) -> Sequence[Commit]:
    """Return the commits after the last one whose tables have our digests, or else all of them."""
    later, recorded = commits, None
    for count, commit in enumerate(commits, start=1):
        recorded = digests_after([commit], recorded)
        if recorded is not None and not _differing(ours, recorded):
            later = commits[count:]
    return later


def _hash_log(
    log: Log,
    commits: Sequence[Commit],
    schema: Schema,
    tables: Mapping[str, Table],
    dense: Set[str],
    hashes: Mapping[str, np.ndarray],
) -> dict[str, Digest]:
    """Put the hashes of the commits' local rows in ``hashes``. Return the digests of ``dense``."""
    found: dict[str, Digest] = {}
    if not tables and not dense:
        return found
    only = TableSubset({fqn: table.row_range for fqn, table in tables.items()}, dense)
    for reader in stream_commits(log, commits, schema, only):
        for fqn, rows in reader.rows():
            table = tables[fqn]
            hashes[fqn][rows.ids.numpy() - table.row_offset] = hashes_of(_own_columns(table, rows))
        found.update((name, digests.dense_digest(tensor)) for name, tensor in reader.dense.items())
    return found


def _own_columns(table: Table, rows: TableRows) -> TableRows:
    """Cut whole rows down to the columns that this rank has."""
    if table.id_map is None and rows.raw_ids is not None:
        raise FormatError(f"table {table.fqn!r} has raw ids in the log, but no managed collision")
    columns = table.columns
    if columns is None:
        return rows
    return replace(rows, values=rows.values[:, columns], columns=columns)
