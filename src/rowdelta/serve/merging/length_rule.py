"""Finds what a program assumes about the lengths of its bags, by calling it.

A request that breaks such an assumption can reach into the requests beside it, so it runs alone:

- A model may rely on one id for each example, or on two features of equal lengths. It refuses a
  request with an id too many, and one with an id too few. But merged they add up, and shift the ids
  of the requests between them.
- A model may take the last id of each bag. For an empty bag, that is the id of the bag before.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rowdelta.serve.errors import RequestError
from rowdelta.serve.merging import answers, variants
from rowdelta.serve.merging.answers import Call, CannotMergeError, InconclusiveTrialError
from rowdelta.serve.merging.variants import Key
from rowdelta.serve.signature.jagged_arrays import JaggedArrays
from rowdelta.serve.signature.signature import Batch


class LengthRule(NamedTuple):
    """What a request's lengths must be like for it to be merged. It may be stricter than needed.

    Attributes:
        fixed: The length that each bag of a key must have.
        tied: Groups of keys that must have the same lengths.
        not_empty: The keys that may have no empty bag.
    """

    fixed: dict[Key, int]
    tied: list[list[Key]]
    not_empty: frozenset[Key]

    def allows(self, batch: Batch) -> bool:
        if not any(self):
            return True
        lengths = _lengths_by_key(batch)
        return (
            all(lengths[key].count(n) == len(lengths[key]) for key, n in self.fixed.items())
            and all(lengths[key] == lengths[group[0]] for group in self.tied for key in group)
            and not any(0 in lengths[key] for key in self.not_empty)
        )


def learn(call: Call, request: Batch) -> tuple[LengthRule, Batch]:
    """Return the program's rule, and the request with other lengths wherever those may vary."""

    def may_vary(keys: list[Key]) -> bool:
        try:
            answers.run_merged(call, [variants.with_other_lengths(request, keys)] * 2)
        except (RequestError, CannotMergeError):
            return False
        return True

    lengths_by_key = _lengths_by_key(request)
    keys = list(lengths_by_key)
    free = keys if all(map(may_vary, _subsets(keys))) else [key for key in keys if may_vary([key])]
    by_lengths = collections.defaultdict(list)
    for key, lengths in lengths_by_key.items():
        if key not in free:
            by_lengths[lengths].append(key)

    fixed: dict[Key, int] = {}
    tied = []
    for lengths, group in by_lengths.items():
        if len(group) > 1 and may_vary(group):
            tied.append(group)
        elif len(set(lengths)) == 1:
            fixed |= dict.fromkeys(group, lengths[0])
        else:
            raise InconclusiveTrialError("the program takes only some lengths of a feature")

    varying = [key for key in keys if key not in fixed]
    resized = variants.with_other_lengths(request, varying)
    not_empty: set[Key] = set()
    if varying and not _may_be_empty(call, resized, varying):
        groups = [*([key] for key in free), *tied]
        failing = [group for group in groups if not _may_be_empty(call, resized, group)]
        not_empty.update(*failing or [varying])
    return LengthRule(fixed, tied, frozenset(not_empty)), resized


def _subsets(keys: list[Key]) -> Iterator[list[Key]]:
    """Yield all keys, and then a few subsets, so that any two keys are apart in one of those."""
    yield keys
    for bit in range((len(keys) - 1).bit_length()):
        yield [key for index, key in enumerate(keys) if index >> bit & 1]


def _may_be_empty(call: Call, full: Batch, keys: list[Key]) -> bool:
    """Return whether a request without ids for these keys gets its own answer among others."""
    empty, other = (
        variants.with_empty_bags(full, keys),
        variants.with_values(full, variants.flipped),
    )
    try:
        first, second = (answers.run_merged(call, [each, empty, each])[1] for each in (full, other))
        answers.check_same_bits(first, second)
        with contextlib.suppress(RequestError):  # a model may fail where a whole batch has no id
            answers.check_same_answer(answers.run_merged(call, [empty])[0], first)
    except (RequestError, CannotMergeError):
        return False
    return True


def _lengths_by_key(batch: Batch) -> dict[Key, tuple[int, ...]]:
    found = {}
    for place, value in enumerate(batch.values):
        if isinstance(value, JaggedArrays):
            lengths = iter(value.lengths.tolist())
            for key, stride in enumerate(value.strides):
                found[place, key] = tuple(itertools.islice(lengths, stride))
    return found
