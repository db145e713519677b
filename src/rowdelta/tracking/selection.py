"""Chooses the rows that a limited read returns: the most changed first, ties by id."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rowdelta.errors import ArgumentError


class Candidates(NamedTuple):
    """A table's pending rows. ``urgent`` ones go out whatever their score."""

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
    top_percentage: float = 1.0
    per_table_percentage: Mapping[str, float] = field(default_factory=dict)
    max_bytes: int | None = None
    max_age: int | None = None

    def __post_init__(self) -> None:
        shares = {f"per_table_percentage[{k!r}]": v for k, v in self.per_table_percentage.items()}
        for name, share in {"top_percentage": self.top_percentage, **shares}.items():
            if not isinstance(share, numbers.Real) or not 0 < share <= 1:
                raise ArgumentError(f"{name} must be a fraction in (0, 1], not {share!r}")
        for name, limit in (("max_bytes", self.max_bytes), ("max_age", self.max_age)):
            if limit is not None and (not isinstance(limit, int) or limit < 1):
                raise ArgumentError(f"{name} must be a positive integer, not {limit!r}")

    @property
    def is_limited(self) -> bool:
        shares = (self.top_percentage, *self.per_table_percentage.values())
        return min(shares) < 1 or self.max_bytes is not None

    def choose(
        self, candidates: Mapping[str, Candidates], row_bytes: Mapping[str, int]
    ) -> dict[str, np.ndarray]:
        """The sorted ids to return for each table. Urgent rows may exceed every limit."""
        chosen = {fqn: self._top(fqn, rows) for fqn, rows in candidates.items()}
        if self.max_bytes is not None:
            self._fit(chosen, candidates, row_bytes, self.max_bytes)
        return {fqn: rows.ids[chosen[fqn]] for fqn, rows in candidates.items()}

    def _top(self, fqn: str, rows: Candidates) -> np.ndarray:
        share = self.per_table_percentage.get(fqn, self.top_percentage)
        # As a fraction, 0.07 of 100 rows is 7; in floats it is a little more, and rounds up to 8.
        count = math.ceil(Fraction(float(share)).limit_denominator(10**9) * len(rows.ids))
        mask = rows.urgent.copy()
        mask[np.argsort(-rows.scores, kind="stable")[: max(1, count)]] = True
        return mask

    @staticmethod
    def _fit(
        chosen: dict[str, np.ndarray],
        candidates: Mapping[str, Candidates],
        row_bytes: Mapping[str, int],
        budget: int,
    ) -> None:
        """Drop the lowest scores, of whichever table, until the rest fits the budget."""
        budget -= sum(int(rows.urgent.sum()) * row_bytes[fqn] for fqn, rows in candidates.items())
        optional = {f: np.flatnonzero(chosen[f] & ~rows.urgent) for f, rows in candidates.items()}
        scores = np.concatenate([candidates[fqn].scores[i] for fqn, i in optional.items()])
        costs = np.concatenate([np.full(len(i), row_bytes[fqn]) for fqn, i in optional.items()])
        order = np.argsort(-scores, kind="stable")
        fits = np.empty(len(order), bool)
        fits[order] = costs[order].cumsum() <= budget
        for fqn, index in optional.items():
            chosen[fqn][index], fits = fits[: len(index)], fits[len(index) :]
