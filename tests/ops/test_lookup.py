import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.kernels.lookup_plan import MEAN
from rowdelta.ops import lookup


@pytest.mark.parametrize("weighted", [False, True])
def test_lookup_gradients_match_autograd(weighted):
    weights = [torch.randn(9, 4, requires_grad=True), torch.randn(9, 2, requires_grad=True)]
    scales = torch.rand(5, requires_grad=True) if weighted else None
    lookups = [0, 0, 0 if weighted else MEAN, 1, 1, 0, 1, 0, 0]
    args = (weights, torch.tensor([1, 2, 3, 3, 8]), torch.tensor([2, 0, 1, 2]), scales, lookups, 2)
    inputs, seed = [*weights, *([scales] if weighted else [])], torch.randn(2, 10)
    torch.testing.assert_close(
        torch.autograd.grad(lookup.op(*args), inputs, seed),
        torch.autograd.grad(lookup.lower(*args), inputs, seed),
    )


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [2, 0, 1, 1]}, "5 values, but lengths for 4"),
        ({"lengths": [-(10**7), 10**7 + 2, 1, 2]}, "negative length"),
        ({"lengths": [2**63 - 1, 2**63 - 1, 5, 2]}, "5 values, but lengths for"),
        ({"lengths": [2, 1, 2]}, "3 bags, which 2 keys"),
        ({"lengths": [2.0, 0.0, 1.0, 2.0]}, "lengths must be int32 or int64"),
        ({"values": [[1, 2, 3, 3, 8]]}, "values must have 1 dimension"),
        ({"scales": [1.0]}, "5 values, but weights"),
        ({"routes": [2, 0, 0]}, "route"),
        ({"routes": [0, -1, 0]}, "route"),
        ({"routes": [0, 0, 2]}, "route"),
        ({"routes": [0, 0]}, "triples"),
        ({"num_keys": 0}, "route"),
    ],
)
def test_malformed_arguments_are_refused(change, message, backward):
    given = {"values": [1, 2, 3, 3, 8], "lengths": [2, 0, 1, 2], "scales": [1.0] * 5}
    given |= {"routes": [0, 0, 0], "num_keys": 2} | change
    tensors = [torch.tensor(given[name]) for name in ("values", "lengths", "scales")]
    args = ([torch.randn(9, 4)], *tensors, given["routes"], given["num_keys"])
    with pytest.raises(ArgumentError, match=message):
        lookup.backward_op(torch.ones(2, 4), *args) if backward else lookup.op(*args)


def test_the_lowered_lookup_refuses_negative_lengths_that_add_up():
    lengths = torch.tensor([-(10**7), 10**7 + 2, 1, 2])
    with pytest.raises(RuntimeError, match="split"):
        lookup.lower([torch.randn(9, 4)], torch.arange(5), lengths, None, [0, 0, 0], 2)
