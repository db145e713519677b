"""Makes requests for testing a program, by changing a real one."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from rowdelta.serve.signature.datatypes import is_float
from rowdelta.serve.signature.jagged_arrays import JaggedArrays
from rowdelta.serve.signature.signature import Batch

Key = tuple[int, int]  # the place of a jagged input, and that of a feature in it
# Takes the elements of a tensor or a feature, and the rows of the smallest table that they reach.
Change = Callable[[np.ndarray, int | None], np.ndarray]


def with_other_lengths(batch: Batch, keys: Collection[Key]) -> Batch:
    """Give each bag of these keys one id, or two where a key has as many ids as bags already."""

    def lengths_of(arrays: JaggedArrays) -> np.ndarray:
        return 1 + np.equal(arrays.ids_per_key(), arrays.strides)

    return _resized(batch, keys, lengths_of)


def with_empty_bags(batch: Batch, keys: Collection[Key]) -> Batch:
    return _resized(batch, keys, lambda arrays: np.zeros(len(arrays.strides), int))


def with_values(batch: Batch, change: Change) -> Batch:
    """Return the batch with other values in all inputs that differ between examples."""
    signature, values = batch.signature, []
    for place, (each, value) in enumerate(zip(signature.inputs.inputs, batch.values, strict=True)):
        if isinstance(value, JaggedArrays):
            by_key = enumerate(np.split(value.values, value.ids_per_key().cumsum()[:-1]))
            ids = [
                change(part, signature.id_ranges.fewest_rows(place, key)) for key, part in by_key
            ]
            weights = None if value.weights is None else change(value.weights, None)
            value = value._replace(values=np.concatenate(ids), weights=weights)
        elif each.is_batched:
            value = change(value, signature.id_ranges.fewest_rows(place, None))
        values.append(value)
    return Batch(signature, values, batch.shapes)


def flipped(array: np.ndarray, rows: int | None) -> np.ndarray:
    """Change each element to a value that any model should take. An integer becomes 0 or 1."""
    if is_float(array.dtype):
        return np.where(array < 0.5, 0.75, 0.25).astype(array.dtype)
    return array if rows == 1 else (array == 0).astype(array.dtype)


def random_ids(array: np.ndarray, rows: int | None) -> np.ndarray:
    if rows is None:
        return array
    return np.random.default_rng(0).integers(rows, size=array.shape).astype(array.dtype)


def extreme(number: float) -> Change:
    """Put ``number`` into all floats, and if it is positive, into all integers that are not ids."""

    def change(array: np.ndarray, rows: int | None) -> np.ndarray:
        is_any_integer = rows is None and array.itemsize > 1 and number > 0
        return np.full_like(array, number) if is_float(array.dtype) or is_any_integer else array

    return change


def filled(ids: Iterator[int], others: Iterator[int]) -> Change:
    """Fill each tensor or feature that reaches a table with the next of ``ids``.

    Any other of integers gets the next of ``others``.
    """

    def change(array: np.ndarray, rows: int | None) -> np.ndarray:
        if rows is not None:
            return np.full_like(array, next(ids) % rows)
        return np.full_like(array, next(others)) if array.dtype.kind in "iu" else array

    return change


def _resized(
    batch: Batch, keys: Collection[Key], lengths_of: Callable[[JaggedArrays], np.ndarray]
) -> Batch:
    values = list(batch.values)
    for place in {place for place, _ in keys}:
        old = values[place]
        is_resized = np.isin(np.arange(len(old.strides)), [key for at, key in keys if at == place])
        new = np.where(
            is_resized.repeat(old.strides), lengths_of(old).repeat(old.strides), old.lengths
        )
        values[place] = _with_lengths(old, new.astype(old.lengths.dtype))
    return Batch(batch.signature, values, batch.shapes)


def _with_lengths(arrays: JaggedArrays, lengths: np.ndarray) -> JaggedArrays:
    """Cut or extend each bag. A new id is 0, and its weight 1."""
    old = arrays.lengths
    place_in_bag = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    is_kept = place_in_bag < old.repeat(lengths)
    sources = ((old.cumsum() - old).repeat(lengths) + place_in_bag)[is_kept]

    def resized(array: np.ndarray, new: int) -> np.ndarray:
        result = np.full((len(is_kept), *array.shape[1:]), new, array.dtype)
        result[is_kept] = array[sources]
        return result

    weights = None if arrays.weights is None else resized(arrays.weights, 1)
    return arrays._replace(values=resized(arrays.values, 0), lengths=lengths, weights=weights)
