"""The rows that a replica has from commits that the store may still lack."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rowdelta.model.storage.packing import RowFormat
from rowdelta.specs import Position

ROW_OVERHEAD = 16  # bytes: a key and a seq
COMMIT_OVERHEAD = 1024  # so that a stream of empty deltas reaches the limit too


class _Run(NamedTuple):
    """Rows in the order of their keys, each with the seq that wrote it."""

    keys: np.ndarray
    seqs: np.ndarray
    rows: np.ndarray

    def select(self, index: np.ndarray) -> "_Run":
        return _Run(self.keys[index], self.seqs[index], self.rows[index])


@dataclass(frozen=True)
class PinnedRows:
    """The newest value of each row that has changed since the *floor*, the first of ``positions``.

    It never changes, so a request that takes one finds the rows and the floor in agreement.

    Attributes:
        positions: Those from the floor up to the replica's own, which have consecutive seqs.
        runs: For each format, sorted runs, the oldest first.
    """

    positions: tuple[Position, ...]
    runs: Mapping[RowFormat, tuple[_Run, ...]] = field(default_factory=dict)

    @property
    def num_rows(self) -> int:
        return sum(len(run.keys) for runs in self.runs.values() for run in runs)

    @property
    def nbytes(self) -> int:
        rows = sum(part.nbytes for runs in self.runs.values() for run in runs for part in run)
        return rows + COMMIT_OVERHEAD * (len(self.positions) - 1)

    def newest_stamp(self, marker: Position | None) -> int | None:
        """Return the highest stamp with which a row that is not pinned is the replica's own.

        This is the reader's rule of ir/row-store.md. None means that no row of a partition at the
        position ``marker`` can be used.
        """
        if marker is None:
            return None
        own, index = self.positions[-1], marker.seq - self.positions[0].seq
        if 0 <= index < len(self.positions) and self.positions[index] == marker:
            return marker.seq
        return own.seq if marker.run_id == own.run_id and marker.seq > own.seq else None

    def copy_to(
        self, row_format: RowFormat, keys: np.ndarray, matrix: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """Copy the pinned ones of these rows to their places, and return a mask of them."""
        is_pinned = np.zeros(len(keys), bool)
        for run in self.runs.get(row_format, ()):
            found = run.keys.searchsorted(keys).clip(max=len(run.keys) - 1)
            is_here = run.keys[found] == keys
            matrix[places[is_here], : row_format.nbytes] = run.rows[found[is_here]]
            is_pinned |= is_here
        return is_pinned

    def at(self, position: Position) -> "PinnedRows":
        """Go on to the next commit, whose rows are yet to be added."""
        return replace(self, positions=(*self.positions, position))

    def with_rows(self, row_format: RowFormat, keys: np.ndarray, rows: np.ndarray) -> "PinnedRows":
        """Add a copy of distinct rows of the last commit. At the floor, the store has them."""
        if len(self.positions) == 1 or not len(keys):
            return self
        run = _Run(keys, np.full(len(keys), self.positions[-1].seq), rows).select(keys.argsort())
        return replace(self, runs={**self.runs, row_format: (*self.runs.get(row_format, ()), run)})

    def since(self, seq: int) -> "PinnedRows":
        """Raise the floor towards ``seq``, and merge runs so that only a few are left."""
        first = min(max(seq - self.positions[0].seq, 0), len(self.positions) - 1)
        floor, runs = self.positions[first].seq, {}
        for row_format, old_runs in self.runs.items():
            kept = [run.select(run.seqs > floor) for run in old_runs] if first else old_runs
            runs[row_format] = _compacted([run for run in kept if len(run.keys)])
        return PinnedRows(self.positions[first:], runs)


def _compacted(runs: list[_Run]) -> tuple[_Run, ...]:
    """Merge the newest runs, so that each run has twice the rows of all that follow it."""
    newer_rows, start = 0, len(runs)
    for index in reversed(range(len(runs))):
        if len(runs[index].keys) < 2 * newer_rows:
            start = index
        newer_rows += len(runs[index].keys)
    if start == len(runs):
        return tuple(runs)
    newest_first = _Run(*map(np.concatenate, zip(*runs[start:][::-1], strict=True)))
    _, firsts = np.unique(newest_first.keys, return_index=True)
    return (*runs[:start], newest_first.select(firsts))
