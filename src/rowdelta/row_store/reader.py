"""Supplies one program with rows as of its replica's position: cached, pinned, or fetched."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rowdelta.errors import RetryRequestError, StreamError
from rowdelta.log.format.records import Commit
from rowdelta.metrics import Counters
from rowdelta.model.storage import packing
from rowdelta.model.storage.packing import RowFormat
from rowdelta.model.storage.remote import RemoteTable
from rowdelta.row_store import pinned
from rowdelta.row_store.cache import RowCache
from rowdelta.row_store.directory import StoreDirectory
from rowdelta.row_store.layout import STAMP_BYTES, StoredTable
from rowdelta.row_store.partitions import Partitions, Records
from rowdelta.row_store.pinned import PinnedRows
from rowdelta.specs import Position

_SLOW_FETCH_SECONDS = 0.01
_AUDITED_ROWS = 8192  # at once


class FetchCounters:
    """What a replica's requests have needed of the store. It outlasts the replica's programs."""

    def __init__(self) -> None:
        self.hits = self.misses = self.retries = 0
        self.fetches = Counters()
        self.was_slow = False  # the last fetch; or it has failed


class _Wanted(NamedTuple):
    """Rows of one format that have to come from the store, and their places in ``matrix``."""

    format: RowFormat
    matrix: np.ndarray
    places: np.ndarray
    tables: np.ndarray
    ids: np.ndarray


class StoreReader:
    """The ``RowSource`` of one program. Requests may run side by side, and with ``refresh``.

    Args:
        tables: The program's remote tables, each with the generation's table that has its rows.
        position: Where the generation is, and the program's state will be before ``advance``.
    """

    def __init__(
        self,
        partitions: Partitions,
        tables: Sequence[tuple[RemoteTable, StoredTable]],
        position: Position,
        cache_bytes: int,
        counters: FetchCounters,
    ) -> None:
        self.generation = partitions.generation
        self.store_position = position
        self.store_moved_at = time.monotonic()  # or was level with the replica
        self.is_store_lost = False  # a partition had no marker at the last ``refresh``
        self.pinned = PinnedRows((position,))
        self._partitions = partitions
        self._client = partitions.client
        self._counters = counters
        self._tables = [table for table, _ in tables]
        self._stored_formats = list(dict.fromkeys(stored.format for _, stored in tables))
        self._geometry = np.array(
            [
                (
                    t.first_block,
                    t.rows_per_block,
                    t.record_bytes,
                    self._stored_formats.index(t.format),
                )
                for _, t in tables
            ],
            np.int64,
        )
        total = sum(table.rows * table.format.stride for table in self._tables)
        self._caches = {}
        for row_format in dict.fromkeys(table.format for table in self._tables):
            sizes = [table.rows if table.format == row_format else -1 for table in self._tables]
            nbytes = row_format.stride * sum(size for size in sizes if size > 0)
            self._caches[row_format] = RowCache(
                sizes, row_format.stride, cache_bytes * nbytes // total
            )

    @property
    def state(self) -> tuple[str, Position]:
        """What has to change before a request that has failed is worth repeating."""
        return self.generation.id, self.pinned.positions[-1]

    # Requests

    def gather(self, tables: np.ndarray, ids: np.ndarray) -> dict[RowFormat, np.ndarray]:
        pins, matrices, wanted = self.pinned, {}, []
        for row_format, cache in self._caches.items():
            matrix, count, missing = cache.look_up(tables, ids)
            matrices[row_format] = matrix
            if len(missing) and pins.runs.get(row_format):
                keys = cache.keys_of(missing[:, 1], missing[:, 2])
                missing = missing[~pins.copy_to(row_format, keys, matrix, missing[:, 0])]
            if len(missing):
                wanted.append(_Wanted(row_format, matrix, *missing.T))
            self._counters.hits += count - len(missing)
            self._counters.misses += len(missing)
        if wanted:
            self._fetch(wanted, pins)
        return matrices

    def _fetch(self, wanted: list[_Wanted], pins: PinnedRows) -> None:
        tables = np.concatenate([each.tables for each in wanted])
        ids = np.concatenate([each.ids for each in wanted])
        started, self._counters.was_slow = time.perf_counter(), True
        with self._counters.fetches.time_call():
            blocks, records = self._read(tables, ids)
        self._counters.was_slow = time.perf_counter() - started > _SLOW_FETCH_SECONDS

        stamps = _stamps(records)
        if (stamps > self._newest_stamps(records, pins)).any():
            raise self._error(f"is at seq {stamps.max()} already, and this replica cannot catch up")
        if not stamps.all():
            self._report(blocks[stamps == 0])
            fqn = self._tables[tables[stamps.argmin()]].fqn
            raise self._error(f"has lost rows of {fqn!r}, until rowdelta follow writes them again")
        first = 0
        for row_format, matrix, places, its_tables, its_ids in wanted:
            starts = records.starts[first : first + len(places)]
            rows = self._rows_in(records.data, starts, its_tables, row_format)
            matrix[places, : row_format.nbytes] = rows
            cache = self._caches[row_format]
            cache.insert(cache.keys_of(its_tables, its_ids), rows)
            first += len(places)

    def _read(self, tables: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, Records]:
        """Return the block of each row, and their records."""
        first_blocks, rows_per_block, lengths, _ = self._geometry[tables].T
        blocks, places = np.divmod(ids, rows_per_block)
        blocks += first_blocks
        return blocks, self._partitions.read(blocks, places * lengths, lengths)

    def _newest_stamps(self, records: Records, pins: PinnedRows) -> np.ndarray:
        """Return, for each record, the highest stamp with which it is the replica's row."""
        limits = [pins.newest_stamp(each) for each in records.positions]
        if None in limits:
            raise self._error(_problem_with(records.positions[limits.index(None)], pins))
        return np.array(limits)[records.groups]

    def _rows_in(
        self, data: bytes, starts: np.ndarray, tables: np.ndarray, row_format: RowFormat
    ) -> np.ndarray:
        """Cut rows out of a reply, and convert those that the store holds in another format."""
        if self._stored_formats == [row_format]:
            return _cut(data, starts + STAMP_BYTES, row_format.nbytes)
        rows = np.empty((len(starts), row_format.nbytes), np.uint8)
        kinds = self._geometry[tables, 3]
        for kind in set(kinds.tolist()):
            stored_format, is_of_kind = self._stored_formats[kind], kinds == kind
            some = _cut(data, starts[is_of_kind] + STAMP_BYTES, stored_format.nbytes)
            if stored_format != row_format:
                values = packing.unpack(torch.from_numpy(some), stored_format)
                some = packing.pack(values, row_format.dtype, str(self._client)).numpy()
            rows[is_of_kind] = some
        return rows

    def _error(self, problem: str) -> RetryRequestError:
        error = RetryRequestError(f"{self._client} {problem}")
        error.state = self.state
        return error

    def _report(self, blocks: np.ndarray) -> None:
        with contextlib.suppress(StreamError):  # a follower finds them by itself, only later
            StoreDirectory(self._client).add_missing(self.generation, np.unique(blocks).tolist())

    # Commits

    def bytes_to_pin(self, commit: Commit) -> int:
        """Return an upper bound on what a delta adds to the pinned rows."""
        if commit.seq <= self.store_position.seq:
            return 0
        return most_pinned_bytes(commit, [table.format for table in self._tables])

    def advance(self, position: Position) -> None:
        """Move on to the next commit, whose rows ``write`` is then given. No request may run."""
        if position.seq <= self.store_position.seq:
            self.pinned = PinnedRows((position,))
        else:
            self.pinned = self.pinned.at(position)

    def write(self, table: int, ids: np.ndarray, rows: np.ndarray) -> None:
        row_format = self._tables[table].format
        keys = self._caches[row_format].keys_of(table, ids)
        self._caches[row_format].overwrite(keys, rows)
        self.pinned = self.pinned.with_rows(row_format, keys, rows)

    def unpin(self) -> None:
        """Drop the pinned rows that the store has, and merge the rest."""
        self.pinned = self.pinned.since(self.store_position.seq)

    def refresh(self) -> None:
        """Find out how far the store has got. Raise a StreamError if a part of it is of no use."""
        positions = [marker.position for marker in self._partitions.markers()]
        self.is_store_lost = not all(positions)
        if not self.is_store_lost:
            lowest = min(filter(None, positions), key=lambda each: each.seq)
            if lowest != self.store_position or lowest == self.pinned.positions[-1]:
                self.store_moved_at = time.monotonic()
            self.store_position = lowest
            self.unpin()
        for position in positions:
            if position is None or position.seq < self.pinned.positions[0].seq:
                raise StreamError(f"{self._client} {_problem_with(position, self.pinned)}")

    # Audits

    def holds(self, table: int, ids: np.ndarray, rows: np.ndarray) -> bool:
        """Compare the cache, the pinned rows and the store with the right rows.

        Blocks that differ are deleted, and so written again. A row that the store has from a later
        commit is left out: no request gets it at this position.
        """
        verdicts = [
            self._holds(table, ids[start : start + _AUDITED_ROWS], rows[start:][:_AUDITED_ROWS])
            for start in range(0, len(ids), _AUDITED_ROWS)
        ]
        return all(verdicts)

    def _holds(self, table: int, ids: np.ndarray, rows: np.ndarray) -> bool:
        row_format, pins = self._tables[table].format, self.pinned
        cache, tables, places = (
            self._caches[row_format],
            np.full(len(ids), table),
            np.arange(len(ids)),
        )
        cached, _, missing = cache.look_up(tables, ids.copy())
        cached[missing[:, 0], : row_format.nbytes] = rows[missing[:, 0]]
        with_pins = rows.copy()
        is_pinned = pins.copy_to(row_format, cache.keys_of(table, ids), with_pins, places)
        is_intact = np.array_equal(cached[: len(ids), : row_format.nbytes], rows)
        is_intact &= np.array_equal(with_pins, rows)

        blocks, records = self._read(tables, ids)
        try:
            is_due = (_stamps(records) <= self._newest_stamps(records, pins)) & ~is_pinned
        except RetryRequestError:
            return False
        stored = self._rows_in(records.data, records.starts, tables, row_format)
        highest = np.array([each.seq + 1 if each else 0 for each in records.positions])
        has_bad_stamp = (_stamps(records) <= 0) | (_stamps(records) > highest[records.groups])
        is_wrong = has_bad_stamp | (is_due & (stored != rows).any(axis=1))
        if is_wrong.any():
            self._partitions.delete(np.unique(blocks[is_wrong]).tolist())
            self._report(blocks[is_wrong])
        return is_intact and not is_wrong.any()


def most_pinned_bytes(commit: Commit, formats: Sequence[RowFormat]) -> int:
    widest = max((each.nbytes + pinned.ROW_OVERHEAD for each in formats), default=0)
    return pinned.COMMIT_OVERHEAD + commit.rows * widest


def _problem_with(marker: Position | None, pins: PinnedRows) -> str:
    floor, own = pins.positions[0], pins.positions[-1]
    if marker is None:
        return "has lost a part of the tables, until rowdelta follow fills it again"
    if marker.seq < floor.seq:
        return (
            f"has gone back from seq {floor.seq} to seq {marker.seq}, until rowdelta follow writes "
            "those commits again"
        )
    return f"is at {marker}, which does not follow this replica's {own}"


def _stamps(records: Records) -> np.ndarray:
    return _cut(records.data, records.starts, STAMP_BYTES).view("<i8")[:, 0]


def _cut(data: bytes, starts: np.ndarray, length: int) -> np.ndarray:
    """Copy ``length`` bytes from each start into a matrix."""
    return np.ndarray((len(data) - length + 1, length), np.uint8, data, strides=(1, 1))[starts]
