"""Turns commits into the ``Delta`` values that ``read_log`` and ``on_commit`` deliver."""

import copy
import logging
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

import torch

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.format.projection import Projection
from rowdelta.log.format.records import Commit
from rowdelta.log.read.fold import FoldedState
from rowdelta.log.read.owners import RowOwners
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import StagedCommit, StreamedCommit
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import Delta, Evictions, Position, TableRows

logger = logging.getLogger(__name__)

_Rows = Iterator[tuple[str, TableRows]]
CommitData = StreamedCommit | StagedCommit | FoldedState  # rows and tensors, by the log's names


class Feed:
    """Makes Deltas for one reader, and follows the owners of its rows to report evictions.

    Args:
        position: The position of the reader's state, or None if it has no state.
        may_fetch: Whether to download that state's owners. If not, or if that state is gone,
            evictions are unknown until after a snapshot.
    """

    def __init__(self, log: Log, position: Position | None, may_fetch: bool) -> None:
        self._log = log
        self._may_fetch = may_fetch
        self._owners = RowOwners() if position is None else None
        self._owners_at = position
        self._evictions: dict[str, Evictions] | None = None  # of the commit at ``_owners_at``
        self._undelivered: set[Position] = set()  # the reader may hold a part of each

    def deltas(self, commit: Commit, source: CommitData, projection: Projection) -> Iterator[Delta]:
        """Yield a commit's Deltas. It counts as delivered once the iterator is exhausted."""
        is_repeat = commit.position == self._owners_at
        has_other_rows = bool(self._undelivered - {commit.position})
        managed = projection.source.id_maps.keys() & projection.tables.keys()
        known = None if is_repeat or has_other_rows else self._owners_before(commit, managed)
        owners = known
        if known is None and not is_repeat and commit.kind == "snapshot":
            owners = RowOwners()
        if owners is not None:
            owners.begin(commit, managed)

        def chunks() -> _Rows:
            for fqn, rows in source.rows():
                if owners is not None:
                    owners.add_rows(fqn, rows)
                yield fqn, rows

        for delta in _deltas(commit, chunks(), source, projection):
            if delta.is_last and not is_repeat:
                self._owners = None  # so they stay unknown if the next step is interrupted
                evictions = None if owners is None else owners.finish()
                self._evictions = None if known is None else evictions
                self._owners, self._owners_at = owners, commit.position
            self._undelivered.add(commit.position)
            yield replace(delta, evictions=self._evictions_in(delta, projection))
        self._undelivered.clear()

    def _owners_before(self, commit: Commit, managed: Set[str]) -> RowOwners | None:
        owners, position = self._owners, self._owners_at
        if owners is not None and (commit.kind == "snapshot" or owners.tables == managed):
            return owners
        if not managed:
            return RowOwners()
        if position is None or not self._may_fetch:
            return None
        planner = Planner(self._log, self._log.listing())
        try:
            if planner.way_to(position.seq)[-1].position != position:
                return None
            self._owners = RowOwners.at(self._log, planner, position.seq, managed)
        except (FormatError, DeltaError) as error:
            logger.warning("%r: seq %d has unknown evictions: %s", self._log.url, commit.seq, error)
            return None
        return self._owners

    def _evictions_in(self, delta: Delta, projection: Projection) -> dict[str, Evictions] | None:
        """Return a Delta's evictions. A table that the model has lost keeps the log's name."""
        if not delta.is_last:
            return {}
        if self._evictions is None:
            return None
        names = projection.tables
        return {names.get(fqn, fqn): evicted for fqn, evicted in self._evictions.items()}


def _deltas(
    commit: Commit, chunks: _Rows, source: CommitData, projection: Projection
) -> Iterator[Delta]:
    """Yield one Delta, or for a snapshot, chunks of about the size of its data files."""
    is_snapshot = commit.kind == "snapshot"
    limit = max((file.size for file in commit.files), default=0)
    empty = Delta(
        projection.schema.fingerprint,
        commit.base,
        commit.position,
        _no_rows(projection.schema),
        {},
        projection.schema,
        is_snapshot=is_snapshot,
        has_all_dense=False,
        metadata=copy.deepcopy(commit.metadata),
    )
    parts: dict[str, list[TableRows]] = {}
    chunk = nbytes = 0
    for fqn, rows in projection.rows(chunks):
        if is_snapshot and parts and nbytes + rows.nbytes > limit:
            yield replace(_with_rows(empty, parts), chunk=chunk, is_last=False)
            parts, chunk, nbytes = {}, chunk + 1, 0
        parts.setdefault(fqn, []).append(rows)
        nbytes += rows.nbytes
    dense, extra = projection.tensors(source.dense), projection.extra_state_of(commit)
    yield replace(_with_rows(empty, parts), dense=dense, chunk=chunk, extra_state=extra)


def _no_rows(schema: Schema) -> dict[str, TableRows]:
    """Return an empty TableRows for each table."""
    ids = torch.empty(0, dtype=torch.int64, device="cpu")
    tables = {}
    for fqn, (_, dim) in schema.tables.items():
        values = torch.empty(0, dim, dtype=torch.float32, device="cpu")
        tables[fqn] = TableRows(ids, values, ids if fqn in schema.id_maps else None)
    return tables


def _with_rows(delta: Delta, parts: Mapping[str, list[TableRows]]) -> Delta:
    tables = dict(delta.tables)
    for fqn, rows in parts.items():
        tables[fqn] = rows[0] if len(rows) == 1 else TableRows.stack(rows)
    return replace(delta, tables=tables)
