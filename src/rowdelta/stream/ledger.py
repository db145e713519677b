"""What replicas hold of one rank's tables, as a publisher knows it: a hash for each row."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from rowdelta.log import codec
from rowdelta.log.digests import RowHashes, row_hashes, wider
from rowdelta.log.records import Digest, Wire
from rowdelta.model.tables import Table
from rowdelta.ops import kernels
from rowdelta.ops.transfer import Task
from rowdelta.stream.reading import SCAN_BYTES, visit_rows
from rowdelta.types import TableRows

NO_IDS = np.empty(0, np.int64)


class Backup(NamedTuple):
    """What some hashes were before a publish changed them. Restoring twice does no harm."""

    table: RowHashes
    ids: np.ndarray
    hashes: np.ndarray
    total: int
    dtype: torch.dtype

    def restore(self) -> None:
        self.table.hashes[self.ids] = self.hashes
        self.table.total = self.total
        self.table.dtype = self.dtype


class Differences(NamedTuple):
    """The local rows whose values are not those that replicas hold."""

    stale: np.ndarray
    changed: np.ndarray  # those of them that a lossy wire does not account for

    @staticmethod
    def joined(parts: list["Differences"]) -> "Differences":
        stale, changed = zip(*parts, strict=True)
        return Differences(np.concatenate(stale), np.concatenate(changed))


class Ledger:
    """The hashes as of the last publish, whether or not its commit has landed yet.

    Args:
        tables: Those that this rank sends.
        wire: The form that deltas send rows in.
        on_progress: Called now and then during long work.
    """

    def __init__(
        self, tables: Iterable[Table], wire: Wire, on_progress: Callable[[], None]
    ) -> None:
        self.tables = {table.fqn: table for table in tables}
        self._wire = wire
        self._on_progress = on_progress
        self._hashes: dict[str, RowHashes] = {}

    def begin_run(self) -> None:
        """Forget all rows. A snapshot must follow."""
        self._hashes = {}
        for fqn, table in self.tables.items():
            self._hashes[fqn] = RowHashes(table.local_rows, table.dtype)

    def digests(self) -> dict[str, Digest]:
        """This rank's share of each table's."""
        return {fqn: hashes.digest for fqn, hashes in self._hashes.items()}

    def record(
        self, fqn: str, ids: np.ndarray, rows: TableRows, backups: list[Backup] | None
    ) -> None:
        """Replicas are to get ``rows``, packed or not, for the local ``ids``.

        Before anything changes, the way back is appended to ``backups``.
        """
        table, received = self._hashes[fqn], codec.unpack(rows)
        hashes = _hashes_of(received)
        if backups is not None:
            before = table.hashes[ids]
            changes = before != hashes
            backups.append(Backup(table, ids[changes], before[changes], table.total, table.dtype))
        table.update(ids, hashes)
        table.dtype = wider(table.dtype, received.values.dtype)
        self._on_progress()

    def compare(self, spans: Mapping[str, range]) -> Task[dict[str, Differences]]:
        """Hash these local rows of each table as they are now."""
        found = {fqn: [Differences(NO_IDS, NO_IDS)] for fqn in spans}

        def visit(table: Table, ids: np.ndarray, rows: TableRows) -> None:
            self._on_progress()
            found[table.fqn].append(self._differences(table.fqn, ids, rows))

        wanted = [(self.tables[fqn], span) for fqn, span in spans.items()]
        yield from visit_rows(wanted, SCAN_BYTES, visit)
        return {fqn: Differences.joined(parts) for fqn, parts in found.items()}

    def all_rows(self, fqns: Iterable[str]) -> dict[str, range]:
        return {fqn: range(self.tables[fqn].local_rows) for fqn in fqns}

    def _differences(self, fqn: str, ids: np.ndarray, rows: TableRows) -> Differences:
        known = self._hashes[fqn].hashes
        differs = _hashes_of(rows) != known[ids]
        stale = ids[differs]
        if self._wire == "exact" or not len(stale):
            return Differences(stale, stale)
        suspects = rows.select(torch.from_numpy(differs))
        as_sent = codec.unpack(codec.pack(suspects, self._wire))
        return Differences(stale, stale[_hashes_of(as_sent) != known[stale]])


def _hashes_of(rows: TableRows) -> np.ndarray:
    return row_hashes(rows, kernels.cpu_hashes.weighted_sums)
