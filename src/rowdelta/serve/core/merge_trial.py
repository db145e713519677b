"""Tests whether a program answers a request the same when it is merged with others.

The trial starts from a real request, since only a client knows what inputs a model accepts. It
makes *neighbours* by changing that request, and then requires that:

1. The request, run twice, gives the same bits. So the program has no state and no randomness.
2. Each request of a merged call gets its own answer, up to rounding. This finds a dependence on
   the size of the batch, or on an example's place in it.
3. Changing only the neighbours' values leaves the bits of the others as they were. The shapes stay
   the same, so nothing rounds differently, and the faintest dependence shows.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rowdelta.serve.errors import RequestError
from rowdelta.serve.signature.datatypes import is_finite, is_float
from rowdelta.serve.signature.jagged_arrays import JaggedArrays
from rowdelta.serve.signature.signature import Batch

Outputs = dict[str, np.ndarray]
Call = Callable[[Batch], Outputs]
# The ids that each example must have of a key, by the index of the input and of the key.
FixedLengths = dict[tuple[int, int], int]
# Takes an input's elements, and the rows of the smallest table that they reach, if any.
_Change = Callable[[np.ndarray, int | None], np.ndarray]

# A matrix product adds up in another order for each batch size.
_RELATIVE_ERROR = {8: 1e-6, 4: 1e-3, 2: 3e-2}  # by the size of the dtype
_ABSOLUTE_ERROR = 0.02  # as a share of the relative error


class CannotMergeError(Exception):
    """Merging would change what the program answers. The message says how."""


class InconclusiveError(Exception):
    """This request cannot show whether merging is safe, though another one may."""


def split(outputs: Outputs, sizes: Sequence[int]) -> list[Outputs]:
    """Divide the outputs of a merged call among its requests. Raises CannotMergeError."""
    total = sum(sizes)
    for name, array in outputs.items():
        if array.shape[:1] != (total,):
            raise CannotMergeError(f"output {name!r} does not have a row for each example")
    parts, start = [], 0
    for size in sizes:
        parts.append({name: array[start : start + size] for name, array in outputs.items()})
        start += size
    return parts


def check_same_answer(alone: Outputs, merged: Outputs) -> None:
    """Raise CannotMergeError unless a request's two answers differ only by rounding."""
    for name, expected in alone.items():
        got = merged[name]
        if got.shape != expected.shape:
            is_same = False
        elif is_float(expected.dtype):
            error = _RELATIVE_ERROR[expected.itemsize]
            expected, got = expected.astype(float), got.astype(float)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) + _ABSOLUTE_ERROR
            is_same = np.allclose(got, expected, rtol=0, atol=error * scale, equal_nan=True)
        else:
            is_same = np.array_equal(got, expected)
        if not is_same:
            raise CannotMergeError(f"output {name!r} differs between merged and separate calls")


def has_fixed_lengths(batch: Batch, fixed: FixedLengths) -> bool:
    """Return whether the batch has as many ids of each of these keys as the program expects."""
    counts = {index: batch.values[index].ids_per_key() for index in {index for index, _ in fixed}}
    return all(
        counts[index][key] == length * batch.values[index].strides[key]
        for (index, key), length in fixed.items()
    )


class MergeTrial:
    """One trial of a program, at one position.

    Args:
        call: Runs the program. It raises RequestError for inputs that the program refuses.
        request: A batch that has a ``size``.
        tries_extremes: Also give the neighbours huge numbers, NaN and any integers. A model may
            turn those into an index out of range, which a GPU does not recover from.
    """

    def __init__(self, call: Call, request: Batch, tries_extremes: bool) -> None:
        self._call = call
        self._request = request
        self._signature = request.signature
        self._tries_extremes = tries_extremes
        self._random = np.random.default_rng(0)

    def run(self) -> FixedLengths:
        """Return the keys whose number of ids may not vary, if the program can be merged.

        A model may rely on one id for each example. It then refuses a request with two ids, and one
        with none. But merged they add up, and would shift the ids of the requests between them.

        Raises:
            CannotMergeError: The program has failed the trial.
            InconclusiveError: The trial needs another request.
        """
        try:
            return self._run()
        except RequestError as error:
            raise InconclusiveError(str(error)) from error

    def _run(self) -> FixedLengths:
        request = self._request
        (alone,) = self._answers([request])
        if not all(map(is_finite, alone.values())):
            raise InconclusiveError("the answer is not finite")
        _check_same_bits(alone, self._answers([request])[0], "from one call to the next")

        resized, fixed = self._with_other_lengths()
        other = self._changed(resized, _flipped)
        (other_alone,) = self._answers([other])
        merged = self._answers([other, request, other, other])
        for expected, got in zip(
            [other_alone, alone, other_alone, other_alone], merged, strict=True
        ):
            check_same_answer(expected, got)

        for neighbour, is_required in self._neighbours(other, resized):
            try:
                again = self._answers([neighbour, request, other, neighbour])
            except RequestError:
                if is_required:
                    raise
                continue
            for place in (1, 2):
                _check_same_bits(merged[place], again[place], "with the other requests of a call")
        if _first_difference(alone, other_alone) is None:
            raise InconclusiveError("the answer does not change with the request")
        return fixed

    def _answers(self, batches: list[Batch]) -> list[Outputs]:
        outputs = self._call(self._signature.merge(batches))
        return split(outputs, [batch.largest for batch in batches])

    def _with_other_lengths(self) -> tuple[Batch, FixedLengths]:
        """Return the request with other numbers of ids, for each key where the program allows."""
        values = self._request.values
        jagged = [index for index, value in enumerate(values) if isinstance(value, JaggedArrays)]
        keys = [(index, key) for index in jagged for key in range(len(values[index].strides))]
        if not keys or self._takes(self._resized(keys)):
            return self._resized(keys), {}
        free = [key for key in keys if self._takes(self._resized([key]))]
        fixed = {
            (index, key): int(values[index].ids_per_key()[key]) // values[index].strides[key]
            for index, key in keys
            if (index, key) not in free
        }
        if not has_fixed_lengths(self._request, fixed):
            raise InconclusiveError("the examples have different numbers of ids")
        return self._resized(free), fixed

    def _takes(self, batch: Batch) -> bool:
        try:
            self._answers([batch])
        except (RequestError, CannotMergeError):
            return False
        return True

    def _resized(self, keys: list[tuple[int, int]]) -> Batch:
        values = list(self._request.values)
        for index in {index for index, _ in keys}:
            values[index] = _with_resized_bags(
                values[index], [key for at, key in keys if at == index]
            )
        return Batch(self._signature, values, self._request.shapes)

    def _neighbours(self, other: Batch, resized: Batch) -> Iterator[tuple[Batch, bool]]:
        """Yield batches of the shapes of ``other``, and whether the program has to accept each."""
        yield resized, True
        yield self._changed(resized, self._random_ids), False
        if self._tries_extremes:
            for number in (1e4, -1e4, np.nan):
                yield self._changed(other, lambda array, rows: _extreme(array, rows, number)), False  # noqa: B023

    def _random_ids(self, array: np.ndarray, rows: int | None) -> np.ndarray:
        if rows is None:
            return array
        return self._random.integers(rows, size=array.shape).astype(array.dtype)

    def _changed(self, batch: Batch, change: _Change) -> Batch:
        """Return the batch with other values in all inputs that differ between examples."""
        values = []
        for index, (each, value) in enumerate(
            zip(self._signature.inputs.inputs, batch.values, strict=True)
        ):
            rows = self._signature.id_ranges.fewest_rows(index)
            if isinstance(value, JaggedArrays):
                weights = None if value.weights is None else change(value.weights, None)
                value = value._replace(values=change(value.values, rows), weights=weights)
            elif each.is_batched:
                value = change(value, rows)
            values.append(value)
        return Batch(self._signature, values, batch.shapes)


def _with_resized_bags(arrays: JaggedArrays, keys: list[int]) -> JaggedArrays:
    """Give each bag of these keys one id, or two if it has one. A new id is 0, and its weight 1."""
    old = arrays.lengths
    is_resized = np.isin(np.arange(len(arrays.strides)), keys).repeat(arrays.strides)
    # A key with as many ids as bags gets two in each, so that its total changes for certain.
    has_one_each = np.equal(arrays.ids_per_key(), arrays.strides).repeat(arrays.strides)
    lengths = np.where(is_resized, 1 + has_one_each, old).astype(old.dtype)
    place_in_bag = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    is_kept = place_in_bag < old.repeat(lengths)
    sources = ((old.cumsum() - old).repeat(lengths) + place_in_bag)[is_kept]

    def resized(array: np.ndarray, new: int) -> np.ndarray:
        result = np.full((len(is_kept), *array.shape[1:]), new, array.dtype)
        result[is_kept] = array[sources]
        return result

    weights = None if arrays.weights is None else resized(arrays.weights, 1)
    return arrays._replace(values=resized(arrays.values, 0), lengths=lengths, weights=weights)


def _flipped(array: np.ndarray, rows: int | None) -> np.ndarray:
    """Change each element to a value that any model should take. An integer becomes 0 or 1."""
    if is_float(array.dtype):
        return np.where(array < 0.5, 0.75, 0.25).astype(array.dtype)
    return array if rows == 1 else (array == 0).astype(array.dtype)


def _extreme(array: np.ndarray, rows: int | None, number: float) -> np.ndarray:
    if is_float(array.dtype):
        return np.full_like(array, number)
    is_any_integer = rows is None and array.itemsize > 1 and number > 0
    return np.full_like(array, number) if is_any_integer else array


def _first_difference(first: Outputs, second: Outputs) -> str | None:
    return next((name for name in first if first[name].tobytes() != second[name].tobytes()), None)


def _check_same_bits(first: Outputs, second: Outputs, when: str) -> None:
    if (name := _first_difference(first, second)) is not None:
        raise CannotMergeError(f"output {name!r} changes {when}")
