import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.ops import rows


@pytest.mark.parametrize("op", [rows.gather_op, rows.patch_op])
@pytest.mark.parametrize(
    ("ids", "values", "message"),
    [
        ([], [], "one length"),
        ([torch.tensor([1], dtype=torch.int32)], [torch.ones(1, 4)], "table 1: .*int64"),
        ([torch.tensor([1])], [torch.ones(2, 4)], r"table 1: rows must be \(1, 4\)"),
        ([torch.tensor([1])], [torch.ones(1, 4).half()], "table 1: .* of torch.float32"),
    ],
)
def test_a_call_that_does_not_fit_writes_nothing(op, ids, values, message):
    weights, first = [torch.zeros(9, 4), torch.zeros(9, 4)], torch.ones(1, 4)
    with pytest.raises(ArgumentError, match=message):
        op(weights, [torch.tensor([0]), *ids], [first, *values])
    assert first.all() and not any(weight.any() for weight in weights)


def test_autograd_learns_of_a_patch():
    weight = torch.ones(9, 4, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        rows.patch_op([weight], [torch.tensor([1])], [torch.zeros(1, 4)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
