"""A jagged tensor as NumPy arrays, and the ways in which the server rearranges its bags."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class JaggedArrays(NamedTuple):
    """The fields of a KeyedJaggedTensor. A JaggedTensor is one with a single key.

    The lengths must be known to add up to the values, and the inverse indices to be in range.
    Otherwise merging would give the ids of one request to another.

    Attributes:
        strides: The number of bags of each key.
        inverse: For each key, the bag that each example uses, or None if example i uses bag i. It
            is empty if that holds for all keys.
    """

    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None
    strides: list[int]
    inverse: Sequence[np.ndarray | None]

    @property
    def nbytes(self) -> int:
        weights = 0 if self.weights is None else self.weights.nbytes
        return self.values.nbytes + self.lengths.nbytes + weights

    def batch_sizes(self) -> list[int]:
        """Return the number of examples of each key."""
        if not self.inverse:
            return self.strides
        pairs = zip(self.strides, self.inverse, strict=True)
        return [stride if row is None else len(row) for stride, row in pairs]

    def ids_per_key(self) -> np.ndarray:
        offsets = np.concatenate(([0], self.lengths.cumsum()))
        return np.diff(offsets[_starts(self.strides)])

    def inverse_rows(self) -> list[np.ndarray]:
        """Return a row of inverse indices for each key, also where the request gave none."""
        rows = self.inverse or [None] * len(self.strides)
        pairs = zip(self.strides, rows, strict=True)
        return [np.arange(stride) if row is None else row for stride, row in pairs]

    def select_keys(self, positions: Sequence[int]) -> "JaggedArrays":
        starts = _starts(self.strides)
        bags = np.concatenate([np.arange(starts[key], starts[key + 1]) for key in positions])
        inverse = [self.inverse[key] for key in positions] if self.inverse else ()
        return self._take_bags(bags, [self.strides[key] for key in positions], inverse)

    def repeat_bags(self, count: int) -> "JaggedArrays":
        """Give each key that has one bag ``count`` copies of it."""
        copies = np.repeat([count if stride == 1 else 1 for stride in self.strides], self.strides)
        strides = [count if stride == 1 else stride for stride in self.strides]
        return self._take_bags(np.arange(len(copies)).repeat(copies), strides, ())

    def repeat_inverse(self, count: int) -> "JaggedArrays":
        """Point ``count`` examples at the bag of each key that has one example."""
        rows = [row.repeat(count) if len(row) == 1 else row for row in self.inverse_rows()]
        return self._replace(inverse=rows)

    def _take_bags(
        self, bags: np.ndarray, strides: list[int], inverse: Sequence[np.ndarray | None]
    ) -> "JaggedArrays":
        lengths = self.lengths[bags]
        # How far each bag's end moves, and so each of its values.
        shifts = self.lengths.cumsum()[bags] - lengths.cumsum()
        sources = shifts.repeat(lengths)
        sources += np.arange(len(sources))
        weights = None if self.weights is None else self.weights[sources]
        return JaggedArrays(self.values[sources], lengths, weights, strides, inverse)


def concatenate(parts: Sequence[JaggedArrays]) -> JaggedArrays:
    """Join batches that have the same keys, so that each key has their examples in order."""
    values, lengths, weights, all_strides, all_inverse = zip(*parts, strict=True)
    joined = JaggedArrays(
        np.concatenate(values),
        np.concatenate(lengths),
        None if weights[0] is None else np.concatenate(weights),
        strides=[],
        inverse=(),
    )
    strides = np.array(all_strides)  # [parts, keys]
    inverse: Sequence[np.ndarray] = ()
    if any(all_inverse):
        earlier_bags = (strides.cumsum(0) - strides)[:, :, None]
        rows = [np.stack(part.inverse_rows()) for part in parts]
        inverse = list(np.concatenate(list(map(np.add, rows, earlier_bags)), axis=1))
    key_of_bag = (np.arange(strides.size) % strides.shape[1]).repeat(strides.ravel())
    bags = key_of_bag.astype(np.min_scalar_type(strides.shape[1])).argsort(kind="stable")
    return joined._take_bags(bags, strides.sum(0).tolist(), inverse)  # noqa: SLF001


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]
