import random

import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.kernels import geometry
from rowdelta.ops import bags, capture


def any_lengths(seed):
    """Six lengths for nine ids: right ones for every fourth seed."""
    rng = random.Random(seed)
    lengths = rng.sample([0, 0, 1, 2, 3, 3], 6)
    dtype = rng.choice([torch.int32, torch.int64])
    extremes = [-1, -5, 4, 10**7, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for position in rng.sample(range(6), seed % 4):
        lengths[position] = rng.choice(extremes)
    return torch.tensor(lengths, dtype=dtype), min(lengths) < 0 or sum(lengths) != 9


def test_malformed_lengths_are_clamped_and_counted():
    marks = torch.zeros(geometry.allocate([100])[1], dtype=torch.uint8)
    for seed in range(200):
        lengths, is_malformed = any_lengths(seed)
        counts = torch.zeros(2, 2, dtype=torch.int64)
        capture.lower(marks, counts, torch.arange(9), lengths, [0, 0, 100, 2, 0, 100], 3, "")
        assert counts[:, 1].tolist() == [is_malformed] * 2
        clamped = bags.clamp_lengths(lengths, 9).tolist()
        assert min(clamped) >= 0 and sum(clamped) == 9
        assert (clamped != lengths.tolist()) == is_malformed


@pytest.mark.parametrize("route", [[0, 0, 513], [0, -1, 5], [1, 0, 5], [0, 0]])
def test_routes_that_leave_the_buffer_are_refused(route):
    marks = torch.zeros(geometry.allocate([5])[1], dtype=torch.uint8)
    with pytest.raises(ArgumentError, match="route"):
        capture.op(marks, torch.zeros(1, 2).long(), torch.tensor([1]), None, route, 1, "")


def test_ids_or_marks_without_memory_are_refused():
    marks, ids = torch.zeros(geometry.allocate([9])[1], dtype=torch.uint8), torch.tensor([1, 2])
    hollow_marks, hollow_ids = marks.clone(), ids.clone()
    hollow_marks.untyped_storage().resize_(0), hollow_ids.untyped_storage().resize_(0)
    for given in ((hollow_marks, ids, None), (marks, hollow_ids, None), (marks, ids, hollow_ids)):
        with pytest.raises(ArgumentError, match="no memory"):
            capture.run(given[0], None, *given[1:], [0, 0, 9], 1)
    assert not marks.any()
