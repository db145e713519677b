"""What replicas hold of one rank's state, as a publisher knows it: a hash for each row."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rowdelta import kernels
from rowdelta.delta.reading import SCAN_BYTES, visit_hashes, visit_rows
from rowdelta.kernels.transfer import Task
from rowdelta.log.format import codec
from rowdelta.log.format.digests import RowHashes, row_hashes, whole_row_keys, wider
from rowdelta.log.format.records import Digest, Digests, Wire
from rowdelta.model.storage.tables import Table
from rowdelta.types import TableRows

NO_IDS = np.empty(0, np.int64)

# Steps that put the ledger back, to be taken last to first. Taking them again does no harm.
Undo = list[Callable[[], None]]


class Differences(NamedTuple):
    """The local rows whose values are not those that replicas hold."""

    stale: np.ndarray
    changed: np.ndarray  # those of them that a lossy wire does not account for

    @staticmethod
    def joined(parts: list["Differences"]) -> "Differences":
        stale, changed = zip(*parts, strict=True)
        return Differences(np.sort(np.concatenate(stale)), np.sort(np.concatenate(changed)))


class Entry(NamedTuple):
    """Rows as a file stores them, with their local ids, and their hashes as replicas get them.

    ``largest`` is the greatest magnitude of a value, if hashing has found that out, and else NaN.
    """

    ids: np.ndarray
    rows: TableRows
    hashes: np.ndarray
    largest: float = math.nan

    @staticmethod
    def of(ids: np.ndarray, rows: TableRows) -> "Entry":
        plain = codec.unpack(rows)
        if plain.raw_ids is not None or plain.columns is not None or plain.values.itemsize > 4:
            return Entry(ids, rows, hashes_of(plain))
        words = plain.values.float().contiguous().numpy().view(np.int32)
        keys, hashes = whole_row_keys(words.shape[1]), np.empty(len(words), np.int64)
        bits = kernels.cpu.hashes.hash_rows(words, keys, plain.ids.contiguous().numpy(), hashes)
        return Entry(ids, rows, hashes, float(np.int32(bits).view(np.float32)))

    def differing_from(self, known: np.ndarray) -> "Entry":
        """The rows whose hashes are not those that ``known`` has for them."""
        differs = self.hashes != known[self.ids]
        if differs.all():
            return self
        rows = _selected(self.rows, torch.from_numpy(differs))
        return Entry(self.ids[differs], rows, self.hashes[differs])


class PublishedHashes:
    """The hashes as of the last publish, whether or not its commit has landed yet.

    Args:
        tables: Those that this rank sends.
        wire: The form that deltas send rows in.
        on_progress: Called now and then during long work.

    Attributes:
        dense: The digests of the dense tensors that this rank sends.
    """

    def __init__(
        self, tables: Iterable[Table], wire: Wire, on_progress: Callable[[], None]
    ) -> None:
        self.tables = {table.fqn: table for table in tables}
        self.dense: Mapping[str, Digest] = {}
        self._wire = wire
        self._on_progress = on_progress
        self._hashes: dict[str, RowHashes] = {}
        # Under a lossy wire, true for each row that it may have rounded. One too many is harmless.
        self._inexact: dict[str, np.ndarray] = {}

    def begin_run(self) -> None:
        """Forget all rows. A snapshot must follow, or ``adopt``."""
        self._hashes, self._inexact, self.dense = {}, {}, {}
        for fqn, table in self.tables.items():
            self._hashes[fqn] = RowHashes(table.local_rows, table.dtype)
            if self._wire != "exact":
                self._inexact[fqn] = np.zeros(table.local_rows, bool)

    def adopt_model(self) -> Task[None]:
        """Suppose that replicas hold each row as it is now."""

        def enter(table: Table, ids: np.ndarray, hashes: np.ndarray) -> None:
            self._hashes[table.fqn].update(ids, hashes)
            self._on_progress()

        yield from visit_hashes([(t, range(t.local_rows)) for t in self.tables.values()], enter)

    def adopt(self, fqn: str, hashes: np.ndarray) -> np.ndarray:
        """Replicas turn out to hold rows with these hashes. Returns the ids of those that differ.

        They must all be sent, exactly, for the table's dtype to hold what replicas have.
        """
        table = self._hashes[fqn]
        ids = np.flatnonzero(hashes != table.hashes)
        table.update(ids, hashes[ids])
        return ids

    def digests(self) -> Digests:
        """This rank's share of the model's."""
        tables = {fqn: hashes.digest for fqn, hashes in self._hashes.items()}
        return Digests(tables, dict(self.dense))

    def inexact_rows(self) -> dict[str, np.ndarray]:
        """The local rows that replicas may hold in a lossy form."""
        return {fqn: np.flatnonzero(flags) for fqn, flags in self._inexact.items()}

    def news(self, fqn: str, exact: Entry, wire: Wire) -> Entry:
        """Those of the rows that replicas hold neither exactly, nor as ``wire`` makes them."""
        known = self._hashes[fqn].hashes
        stale = exact.differing_from(known)
        if wire == "exact" or not len(stale.ids):
            return stale
        self._inexact[fqn][stale.ids] = True
        return Entry.of(stale.ids, codec.pack(stale.rows, wire)).differing_from(known)

    def record(self, fqn: str, entry: Entry, undo: Undo | None) -> None:
        """Replicas are to get these rows. Before anything changes, the way back joins ``undo``."""
        table, flags, ids = self._hashes[fqn], self._inexact.get(fqn), entry.ids
        if undo is not None:
            before = table.hashes[ids]
            changes = before != entry.hashes
            changed = ids
            if not changes.all():
                changed, before = ids[changes], before[changes]
            state = (table, changed, before, table.total, table.dtype)
            undo.append(functools.partial(_restore, *state))
            if flags is not None:
                undo.append(functools.partial(flags.put, ids[flags[ids]], True))
        rows = entry.rows
        table.update(ids, entry.hashes)
        if isinstance(rows, codec.PackedRows):
            table.dtype = wider(table.dtype, rows.dtype)
        else:
            table.dtype = wider(table.dtype, rows.values.dtype)
        if flags is not None:
            flags[ids] = isinstance(rows, codec.PackedRows)

    def record_dense(self, digests: Mapping[str, Digest], undo: Undo | None) -> None:
        if undo is not None:
            undo.append(functools.partial(setattr, self, "dense", self.dense))
        self.dense = {**self.dense, **digests}

    def compare(self, *spans: Mapping[str, range | np.ndarray]) -> Task[dict[str, Differences]]:
        """Hash these local rows of each table as they are now. No row may come twice."""
        found = {fqn: [Differences(NO_IDS, NO_IDS)] for some in spans for fqn in some}

        def check_hashes(table: Table, ids: np.ndarray, hashes: np.ndarray) -> None:
            self._on_progress()
            stale = ids[hashes != self._hashes[table.fqn].hashes[ids]]
            found[table.fqn].append(Differences(stale, stale))

        def check_rows(table: Table, ids: np.ndarray, rows: TableRows) -> None:
            self._on_progress()
            found[table.fqn].append(self._lossy_differences(table.fqn, ids, rows))

        wanted = [(self.tables[fqn], some[fqn]) for fqn in found for some in spans if fqn in some]
        if self._wire == "exact":
            yield from visit_hashes(wanted, check_hashes)
        else:  # the rows have to be packed as they were when sent, which was on the host
            yield from visit_rows(wanted, SCAN_BYTES, check_rows, keeps_rows=False)
        return {fqn: Differences.joined(parts) for fqn, parts in found.items()}

    def all_rows(self, fqns: Iterable[str]) -> dict[str, range]:
        return {fqn: range(self.tables[fqn].local_rows) for fqn in fqns}

    def _lossy_differences(self, fqn: str, ids: np.ndarray, rows: TableRows) -> Differences:
        known = self._hashes[fqn].hashes
        stale = Entry.of(ids, rows).differing_from(known)
        if not len(stale.ids):
            return Differences(NO_IDS, NO_IDS)
        self._inexact[fqn][stale.ids] = True
        as_sent = Entry.of(stale.ids, codec.pack(stale.rows, self._wire))
        return Differences(stale.ids, stale.ids[as_sent.hashes != known[stale.ids]])


def hashes_of(rows: TableRows) -> np.ndarray:
    return row_hashes(rows, kernels.cpu.hashes.weighted_sums)


def _selected(rows: TableRows, mask: torch.Tensor) -> TableRows:
    some = rows.select(mask)
    if not isinstance(rows, codec.PackedRows):
        return some
    scale_bias = None if rows.scale_bias is None else rows.scale_bias[mask]
    return replace(rows, **vars(some), scale_bias=scale_bias)


def _restore(
    table: RowHashes, ids: np.ndarray, hashes: np.ndarray, total: int, dtype: torch.dtype
) -> None:
    table.hashes[ids] = hashes
    table.total = total
    table.dtype = dtype
