"""Tests whether a program answers a request the same when it is merged with others.

The trial starts from a real request, since only a client knows what inputs a model accepts. It
makes *neighbours* by changing that request, and then requires that:

1. The request, run twice, gives the same bits. So the program has no state and no randomness.
2. Each request of a merged call gets its own answer, up to rounding. This finds a dependence on
   the size of the batch, or on an example's place in it.
3. Changing only the neighbours' values leaves the bits of the others as they were. The shapes stay
   the same, so nothing rounds differently, and the faintest dependence shows.
4. That holds too when neighbours have the request's own ids, in each of their features. Random ids
   would never meet in a large table, so a model that compares ids would pass.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rowdelta.serve.errors import RequestError
from rowdelta.serve.merging import answers, length_rule, variants
from rowdelta.serve.merging.answers import Call, InconclusiveTrialError
from rowdelta.serve.merging.length_rule import LengthRule
from rowdelta.serve.signature.datatypes import is_finite
from rowdelta.serve.signature.outputs import Outputs
from rowdelta.serve.signature.signature import Batch

_SHARED_IDS = range(2, 10)


class MergeTrial:
    """One trial of a program, at one position.

    Args:
        call: Runs the program.
        tries_extremes: Also give the neighbours huge numbers, NaN and any integers. A model may
            turn those into an index out of range, which a GPU does not recover from.
    """

    def __init__(self, call: Call, tries_extremes: bool) -> None:
        self._call = call
        self._tries_extremes = tries_extremes

    def run(self, request: Batch) -> LengthRule:
        """Return the rule for requests that may be merged. ``request`` must have a ``size``.

        Raises:
            CannotMergeError: The program has failed the trial.
            InconclusiveTrialError: The trial needs another request.
        """
        try:
            (alone,) = self._answers([request])
            if not all(map(is_finite, alone.values())):
                raise InconclusiveTrialError("the answer is not finite")
            (again,) = self._answers([request])
            answers.check_same_bits(alone, again, "from one call to the next")
            rule, resized = length_rule.learn(self._call, request)
            self._test_among_neighbours(request if rule.allows(request) else resized, resized)
        except RequestError as error:
            raise InconclusiveTrialError(f"the program refuses a test request: {error}") from error
        with contextlib.suppress(RequestError):
            self._test_with_shared_ids(resized)
        return rule

    def _test_among_neighbours(self, request: Batch, resized: Batch) -> None:
        other = variants.with_values(resized, variants.flipped)
        (alone,), (other_alone,) = self._answers([request]), self._answers([other])
        merged = self._answers([other, request, other, other])
        for place, got in enumerate(merged):
            answers.check_same_answer(alone if place == 1 else other_alone, got)

        for neighbour in self._neighbours(other, resized):
            try:
                again = self._answers([neighbour, request, other, neighbour])
            except RequestError:
                if neighbour is resized:  # it has only the client's own values
                    raise
                continue
            for place in (1, 2):
                answers.check_same_bits(merged[place], again[place])
        if answers.first_difference(alone, other_alone) is None:
            raise InconclusiveTrialError("the answer does not change with the request")

    def _neighbours(self, other: Batch, resized: Batch) -> Iterator[Batch]:
        """Yield batches of the shapes of ``other``."""
        yield resized
        yield variants.with_values(resized, variants.random_ids)
        if self._tries_extremes:
            for number in (1e4, -1e4, np.nan):
                yield variants.with_values(other, variants.extreme(number))

    def _test_with_shared_ids(self, batch: Batch) -> None:
        """Give each input of a request an id, and then fill one neighbour with each of those.

        Without extremes, integers that reach no table stay 0 or 1, which are in any range.
        """

        def filled(ids: Sequence[int], other: int) -> Batch:
            turns = itertools.cycle(ids)
            others = turns if self._tries_extremes else itertools.repeat(other)
            return variants.with_values(batch, variants.filled(turns, others))

        requests = [filled(_SHARED_IDS, other=0), filled([1], other=0)]
        apart = self._answers([*requests, *[filled([0], other=0)] * len(_SHARED_IDS)])
        shared = self._answers([*requests, *[filled([each], other=1) for each in _SHARED_IDS]])
        for first, second in zip(apart[: len(requests)], shared, strict=False):
            answers.check_same_bits(first, second, "with the ids of other requests")

    def _answers(self, batches: list[Batch]) -> list[Outputs]:
        return answers.run_merged(self._call, batches)
