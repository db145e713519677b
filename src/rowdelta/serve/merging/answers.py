"""Divides the outputs of a merged call among its requests, and compares two answers."""

from collections.abc import Callable, Sequence

import numpy as np

from rowdelta.serve.signature.datatypes import is_float
from rowdelta.serve.signature.outputs import Outputs
from rowdelta.serve.signature.signature import Batch

Call = Callable[[Batch], Outputs]  # runs the program; raises RequestError if that refuses

# A matrix product adds up in another order for each batch size.
_RELATIVE_ERROR = {8: 1e-6, 4: 1e-3, 2: 3e-2}  # by the size of the dtype
_ABSOLUTE_ERROR = 0.02  # as a share of the relative error


class CannotMergeError(Exception):
    """Merging would change what the program answers. The message says how."""


class InconclusiveTrialError(Exception):
    """This request cannot show whether merging is safe, though another one may."""


def run_merged(call: Call, batches: Sequence[Batch]) -> list[Outputs]:
    """Run batches as one call, and return the outputs of each. Raises CannotMergeError."""
    outputs = call(batches[0].signature.merge(batches))
    total = sum([batch.largest for batch in batches])
    for name, array in outputs.items():
        if array.shape[:1] != (total,):
            raise CannotMergeError(f"output {name!r} does not have a row for each example")
    parts, start = [], 0
    for batch in batches:
        end = start + batch.largest
        parts.append({name: array[start:end] for name, array in outputs.items()})
        start = end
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


def first_difference(first: Outputs, second: Outputs) -> str | None:
    """Return the name of an output whose bits differ, if there is one."""
    return next((name for name in first if first[name].tobytes() != second[name].tobytes()), None)


def check_same_bits(
    first: Outputs, second: Outputs, when: str = "with the other requests of a call"
) -> None:
    if (name := first_difference(first, second)) is not None:
        raise CannotMergeError(f"output {name!r} changes {when}")
