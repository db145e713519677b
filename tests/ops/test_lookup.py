import pytest
import torch

from rowdelta.ops import lookup


@pytest.mark.parametrize("weighted", [False, True])
def test_lookup_gradients_match_autograd(weighted):
    weights = [torch.randn(9, 4, requires_grad=True), torch.randn(9, 2, requires_grad=True)]
    scales = torch.rand(5, requires_grad=True) if weighted else None
    lookups = [0, 0, 0 if weighted else lookup.MEAN, 1, 1, 0, 1, 0, 0]
    args = (weights, torch.tensor([1, 2, 3, 3, 8]), torch.tensor([2, 0, 1, 2]), scales, lookups, 2)
    inputs, seed = [*weights, *([scales] if weighted else [])], torch.randn(2, 10)
    torch.testing.assert_close(
        torch.autograd.grad(lookup.op(*args), inputs, seed),
        torch.autograd.grad(lookup.lower(*args), inputs, seed),
    )
