"""Works out which raw ids each commit evicts. A log says only who owns the rows that it ships."""

from collections.abc import Set

import numpy as np
import torch

from rowdelta.errors import DeltaError, FormatError
from rowdelta.log.format.records import Commit, schema_of
from rowdelta.log.format.table_subset import TableSubset
from rowdelta.log.read.plan import Planner
from rowdelta.log.read.staging import stream_commits
from rowdelta.log.storage.log import Log
from rowdelta.specs import Schema
from rowdelta.types import Evictions, TableRows

# What stands for the raw id of a row that has no owner. Each is a real raw id in the other kind of
# map, and older snapshots do not say which kind a table has.
MCH_UNOWNED = 2**63 - 1
HASH_ZCH_UNOWNED = -1

_FILTER_BITS = 22
_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio

_Owned = tuple[np.ndarray, np.ndarray]  # rows, and the raw id of each
_NO_ROWS: _Owned = np.empty(0, np.int64), np.empty(0, np.int64)


class RowOwners:
    """The raw id that owns each row of a log's managed-collision tables, in 8 bytes a row.

    A new instance is empty, as before a log's first commit. For each commit in turn, call
    ``begin``, then ``add_rows`` with each chunk, and then ``finish``. Only ``finish`` changes the
    owners, so a commit may be abandoned.
    """

    def __init__(self) -> None:
        self._owners: dict[str, np.ndarray] = {}
        self._unowned: dict[str, int] = {}
        self._snapshot: Schema | None = None  # the model of the commit under way, if it is one
        self._buffered: dict[str, list[_Owned]] = {}

    @staticmethod
    def at(log: Log, planner: Planner, seq: int, tables: Set[str] | None = None) -> "RowOwners":
        """Read the owners as of ``seq``, which may be 0. Raises if no commits lead there.

        Only managed-collision tables are fetched, and of those only ``tables``, if given.
        """
        owners = RowOwners()
        if not seq:
            return owners
        commits = planner.way_to(seq)
        schema = schema_of(commits[0])
        only = TableSubset.of(schema, _followed(schema, tables))
        if not only.tables:
            return owners
        for reader in stream_commits(log, commits, schema, only):
            owners.begin(reader.commit, tables)
            for fqn, rows in reader.rows():
                owners.add_rows(fqn, rows)
            owners._apply_buffered()
        return owners

    @staticmethod
    def before(planner: Planner, commit: Commit) -> "RowOwners":
        """Read the owners as they were before ``commit``. Raises if that history is gone."""
        try:
            return RowOwners.at(planner.log, planner, _seq_before(planner, commit))
        except FormatError as error:
            raise FormatError(
                f"the evictions of seq {commit.seq} follow from the state before it, which cannot "
                f"be read: {error}. Keep more history, or fill the store anew from a snapshot."
            ) from error

    @property
    def tables(self) -> Set[str]:
        return self._owners.keys()

    def unowned(self, fqn: str) -> int:
        """Return the raw id that marks a row without an owner in this table."""
        return self._unowned[fqn]

    def begin(self, commit: Commit, tables: Set[str] | None = None) -> None:
        """Start on a snapshot, or on the delta that follows the last finished commit.

        From a snapshot on, only ``tables`` are followed, if they are given.
        """
        self._snapshot = schema_of(commit) if commit.kind == "snapshot" else None
        followed = self._owners if self._snapshot is None else _followed(self._snapshot, tables)
        self._buffered = {fqn: [] for fqn in followed}

    def add_rows(self, fqn: str, rows: TableRows) -> None:
        """Buffer a copy of the raw ids of checked rows. ``fqn`` is the log's name of any table."""
        if fqn in self._buffered and rows.raw_ids is not None:
            self._buffered[fqn].append((rows.ids.numpy().copy(), rows.raw_ids.numpy().copy()))

    def finish(self) -> dict[str, Evictions]:
        """Apply the commit, and return the raw ids that had a row before it and have none now.

        That includes the tables that a snapshot no longer has. A table is scanned once if any of
        its rows has a new owner.
        """
        unowned_before = dict(self._unowned)
        reassigned = self._apply_buffered()
        evictions = {}
        for fqn, unowned in (unowned_before | self._unowned).items():
            rows, raw_ids = reassigned.get(fqn, _NO_ROWS)
            is_evicted = raw_ids != unowned_before.get(fqn, unowned)
            if is_evicted.any() and fqn in self._owners:
                is_evicted &= (raw_ids == unowned) | ~_is_among(raw_ids, self._owners[fqn])
            raw_ids, rows = raw_ids[is_evicted], rows[is_evicted]
            evictions[fqn] = Evictions(torch.from_numpy(raw_ids), torch.from_numpy(rows), unowned)
        return evictions

    def _apply_buffered(self) -> dict[str, _Owned]:
        """Update the owners. Return the rows that may have a new one, with their former owners."""
        buffered = {fqn: _concatenated(parts) for fqn, parts in self._buffered.items()}
        self._buffered = {}
        if self._snapshot is not None:
            return self._replace_all(buffered, self._snapshot)
        reassigned = {}
        for fqn, (rows, raw_ids) in buffered.items():
            before = self._owners[fqn][rows]
            self._owners[fqn][rows] = raw_ids
            reassigned[fqn] = rows[before != raw_ids], before[before != raw_ids]
        return reassigned

    def _replace_all(self, buffered: dict[str, _Owned], schema: Schema) -> dict[str, _Owned]:
        owners, unowned = {}, {}
        for fqn, (rows, raw_ids) in buffered.items():
            size, _ = schema.tables[fqn]
            if len(rows) != size or not np.bincount(rows, minlength=size).all():
                raise DeltaError(f"table {fqn!r}: the snapshot does not hold each row once")
            owners[fqn] = np.empty(size, np.int64)
            owners[fqn][rows] = raw_ids
            unowned[fqn] = recorded_unowned(schema, fqn) or _unowned_of_whole(raw_ids)
        reassigned = {}
        for fqn, before in self._owners.items():
            is_same_kind = unowned.get(fqn) == self._unowned[fqn]
            if is_same_kind and len(owners[fqn]) == len(before):
                rows = np.flatnonzero(before != owners[fqn])
            else:
                rows = np.arange(len(before))
            reassigned[fqn] = rows, before[rows]
        self._owners, self._unowned = owners, unowned
        return reassigned


def recorded_unowned(schema: Schema, fqn: str) -> int | None:
    """Return a table's no-owner raw id, or None if the schema does not name its kind of map."""
    kind = (schema.id_map_kinds or {}).get(fqn)
    return None if kind is None else {"sorted": MCH_UNOWNED, "hashed": HASH_ZCH_UNOWNED}[kind]


def unowned_in(rows: TableRows, size: int | None) -> int | None:
    """Infer the no-owner raw id from some rows of a table of ``size``, or return None.

    A real raw id has only one row, and MCH never gives its last row away.
    """
    assert rows.raw_ids is not None
    raw_ids = rows.raw_ids.cpu().numpy()
    like_hash_zch = np.count_nonzero(raw_ids == HASH_ZCH_UNOWNED)
    like_mch = rows.ids.cpu().numpy()[raw_ids == MCH_UNOWNED]
    if like_hash_zch > 1:
        return HASH_ZCH_UNOWNED
    if len(like_mch) > 1 or (size is not None and size - 1 in like_mch):
        return MCH_UNOWNED
    if not like_hash_zch and not len(like_mch):  # every row has an owner, so either would do
        return MCH_UNOWNED
    return None


def _followed(schema: Schema, tables: Set[str] | None) -> set[str]:
    return {fqn for fqn in schema.id_maps if tables is None or fqn in tables}


def _unowned_of_whole(raw_ids: np.ndarray) -> int:
    """Infer the no-owner raw id from a whole table. MCH always has a row without an owner."""
    may_be_mch = np.count_nonzero(raw_ids == HASH_ZCH_UNOWNED) <= 1
    return MCH_UNOWNED if may_be_mch and MCH_UNOWNED in raw_ids else HASH_ZCH_UNOWNED


def _seq_before(planner: Planner, commit: Commit) -> int:
    if not commit.skips_seqs:
        return commit.seq - 1
    earlier = [seq for seq, _ in planner.listing.records() if seq < commit.seq]
    floor = planner.log.floor()  # below it, later commits may have been deleted
    return earlier[-1] if earlier and earlier[-1] >= floor else commit.seq - 1


def _is_among(raw_ids: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Compute ``np.isin`` behind a hash filter, so that only a few owners have to be sorted."""
    is_possible = np.zeros(1 << _FILTER_BITS, bool)
    is_possible[_hashes(raw_ids)] = True
    return np.isin(raw_ids, owners[is_possible[_hashes(owners)]])


def _hashes(raw_ids: np.ndarray) -> np.ndarray:
    return ((raw_ids.view(np.uint64) * _MIX) >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _concatenated(parts: list[_Owned]) -> _Owned:
    rows, raw_ids = zip(_NO_ROWS, *parts, strict=True)
    return np.concatenate(rows), np.concatenate(raw_ids)
