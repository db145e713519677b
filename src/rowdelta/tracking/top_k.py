"""Chooses the rows that a limited read returns: the most changed first, ties by id."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rowdelta._utils.ranks import Ranks
from rowdelta.errors import ArgumentError
from rowdelta.kernels import transfer
from rowdelta.kernels.transfer import Task
from rowdelta.tracking.pending.rows import PendingRows
from rowdelta.tracking.pending.tracked_table import TrackedTable

_ABOVE_ANY_CHANGE = 1e50  # changes are measured in float32


class Candidates(NamedTuple):
    """A table's pending rows, by global id. ``urgent`` ones are chosen whatever their score."""

    ids: np.ndarray
    scores: np.ndarray
    urgent: np.ndarray

    @staticmethod
    def merge(parts: Sequence["Candidates"]) -> "Candidates":
        """Combine ranks. The score of a row split by columns is the norm of its parts' scores."""
        ids, scores, urgent = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        ids, inverse = np.unique(ids, return_inverse=True)
        squares = np.bincount(inverse, scores.astype(np.float64) ** 2, len(ids))
        return Candidates(ids, np.sqrt(squares), np.bincount(inverse, urgent, len(ids)) > 0)


@dataclass(frozen=True)
class Selection:
    """The limits of one read, as ``Tracker.get_unique`` and ``Publisher`` describe them.

    ``row_bytes`` is what a row of each table counts against ``max_bytes``.
    """

    top_percentage: float = 1.0
    per_table_percentage: Mapping[str, float] = field(default_factory=dict)
    max_bytes: int | None = None
    max_age: int | None = None
    row_bytes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.per_table_percentage, Mapping):
            raise ArgumentError(
                "per_table_percentage must map fqns to fractions, "
                f"not be a {type(self.per_table_percentage).__name__}"
            )
        shares = {"top_percentage": self.top_percentage}
        for fqn, share in self.per_table_percentage.items():
            shares[f"per_table_percentage[{fqn!r}]"] = share
        for name, share in shares.items():
            if not isinstance(share, numbers.Real) or not 0 < share <= 1:
                raise ArgumentError(f"{name} must be a fraction in (0, 1], not {share!r}")
        for name, limit in (("max_bytes", self.max_bytes), ("max_age", self.max_age)):
            if limit is not None and (not isinstance(limit, int) or limit < 1):
                raise ArgumentError(f"{name} must be a positive integer, not {limit!r}")

    @functools.cached_property
    def is_limited(self) -> bool:
        shares = (self.top_percentage, *self.per_table_percentage.values())
        return min(shares) < 1 or self.max_bytes is not None

    def limits(self, fqn: str) -> bool:
        """Tell whether a read may leave out rows of this table."""
        share = self.per_table_percentage.get(fqn, self.top_percentage)
        return share < 1 or self.max_bytes is not None

    def choose(self, candidates: Mapping[str, Candidates]) -> dict[str, np.ndarray]:
        """Choose the sorted ids to return for each table. Urgent rows may exceed every limit."""
        chosen = {fqn: self._top(fqn, rows) for fqn, rows in candidates.items()}
        if self.max_bytes is not None:
            self._fit(chosen, candidates, self.max_bytes)
        return {fqn: rows.ids[chosen[fqn]] for fqn, rows in candidates.items()}

    def _top(self, fqn: str, rows: Candidates) -> np.ndarray:
        """Return a mask of the table's share of highest scores, and of its urgent rows."""
        share = self.per_table_percentage.get(fqn, self.top_percentage)
        # As a fraction, 0.07 of 100 rows is 7; in floats it is a little more, and rounds up to 8.
        count = math.ceil(Fraction(float(share)).limit_denominator(10**9) * len(rows.ids))
        mask = rows.urgent.copy()
        mask[np.argsort(-rows.scores, kind="stable")[: max(1, count)]] = True
        return mask

    def _fit(
        self, chosen: dict[str, np.ndarray], candidates: Mapping[str, Candidates], budget: int
    ) -> None:
        """Unset the lowest scores in the masks, of whichever table, until the rest fits."""
        optional, scores, costs = {}, [], []
        for fqn, rows in candidates.items():
            budget -= int(rows.urgent.sum()) * self.row_bytes[fqn]
            optional[fqn] = np.flatnonzero(chosen[fqn] & ~rows.urgent)
            scores.append(rows.scores[optional[fqn]])
            costs.append(np.full(len(optional[fqn]), self.row_bytes[fqn]))

        order = np.argsort(-np.concatenate(scores), kind="stable")
        fits = np.empty(len(order), bool)
        fits[order] = np.concatenate(costs)[order].cumsum() <= budget
        start = 0
        for fqn, positions in optional.items():
            chosen[fqn][positions] = fits[start : start + len(positions)]
            start += len(positions)


def choose(
    tables: Mapping[str, TrackedTable],
    taken: Mapping[str, PendingRows],
    selection: Selection,
    ranks: Ranks,
) -> Task[dict[str, np.ndarray]]:
    """Score the ``taken`` rows, and agree with all ranks on which of them to read.

    Returns:
        The local ids to read, for each table where those may differ from the taken ones.
    """
    tasks = {}
    for fqn, rows in taken.items():
        # Ranks that share the columns of a row must agree on it even when nothing is left out.
        must_agree = tables[fqn].table.split_columns and ranks.size > 1
        if selection.is_limited or must_agree:
            tasks[fqn] = _candidates(tables[fqn], rows, selection, ranks.rank)
    if not tasks:
        return {}
    candidates = yield from transfer.together(tasks.values())
    ours = dict(zip(tasks, candidates, strict=True))

    by_rank = ranks.gather(ours)
    merged = {fqn: Candidates.merge([theirs[fqn] for theirs in by_rank]) for fqn in ours}
    chosen = {}
    for fqn, global_ids in selection.choose(merged).items():
        chosen[fqn] = tables[fqn].table.local_ids(global_ids)
    return chosen


def _candidates(
    tracked: TrackedTable, rows: PendingRows, selection: Selection, rank: int
) -> Task[Candidates]:
    scores = np.zeros(len(rows.ids), np.float32)
    counts_here = rank == 0 or tracked.table.sharded  # a replicated row is scored once
    if selection.is_limited and counts_here:
        (on_host,) = yield [tracked.state_reader.scores(rows.ids, rows.earlier)]
        scores = on_host.numpy()
        if rows.rewritten.any():
            # The oldest go first, or a write that recurs would send the same few rows for ever.
            scores = np.where(rows.rewritten, _ABOVE_ANY_CHANGE * (rows.ages + 1.0), scores)
    urgent = np.isin(rows.ids, rows.reassigned, assume_unique=True)
    if selection.max_age is not None:
        urgent |= rows.ages >= selection.max_age
    return Candidates(rows.ids + tracked.table.row_offset, scores, urgent)
