"""Folds a snapshot and the deltas after it into one new snapshot."""

from collections.abc import Sequence

import torch

from rowdelta.errors import FormatError
from rowdelta.log.codec import FileHeader
from rowdelta.log.log import Log
from rowdelta.log.records import Commit
from rowdelta.log.staging import StagedCommit
from rowdelta.log.writer import PartWriter
from rowdelta.specs import Schema
from rowdelta.types import Position, TableRows


def schema_of(snapshot: Commit) -> Schema:
    if snapshot.model is None:
        raise FormatError(f"the snapshot at seq {snapshot.seq} does not describe its model")
    return snapshot.model


def fold(log: Log, commits: Sequence[Commit], position: Position) -> Commit:
    """Write the state after a plan's ``commits`` to data files, and return their snapshot record.

    The record is not in the log yet. Memory follows the number of rows that the deltas change.
    """
    snapshot, *deltas = commits
    schema = schema_of(snapshot)
    changes: dict[str, list[TableRows]] = {}
    dense = None
    for delta in deltas:
        with StagedCommit(log, delta, schema) as staged:
            dense = staged.dense
            for fqn, rows in staged.rows():
                _add_change(changes.setdefault(fqn, []), rows)
    latest = {fqn: TableRows.stack(parts) for fqn, parts in changes.items()}

    writer = PartWriter(log.store, FileHeader(snapshot.fingerprint, *position))
    with StagedCommit(log, snapshot, schema) as staged:
        for fqn, rows in staged.rows():
            if fqn in latest:
                _overwrite(rows, latest[fqn])
            writer.write(fqn, rows)
        if dense is None:
            dense = staged.dense
        for name, tensor in dense.items():
            writer.write_dense(name, tensor)
    return Commit("snapshot", *position, snapshot.fingerprint, writer.finish(), schema)


def _add_change(parts: list[TableRows], rows: TableRows) -> None:
    """Append ``rows``, and drop superseded ones each time that the list has doubled."""
    parts.append(rows)
    if sum(len(part.ids) for part in parts[1:]) > len(parts[0].ids):
        parts[:] = [TableRows.stack(parts)]


def _overwrite(rows: TableRows, newer: TableRows) -> None:
    """Replace those of ``rows`` that the sorted ``newer`` has too."""
    place = torch.searchsorted(newer.ids, rows.ids).clamp_(max=len(newer.ids) - 1)
    found = newer.ids[place] == rows.ids
    rows.values[found] = newer.values[place[found]].to(rows.values.dtype)
    if rows.raw_ids is not None and newer.raw_ids is not None:
        rows.raw_ids[found] = newer.raw_ids[place[found]]
