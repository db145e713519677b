import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend
from rowdelta.kernels.backend import Backend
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


@pytest.mark.parametrize("op", [rows.gather_op, rows.patch_op])
def test_one_meta_tensor_does_not_turn_a_call_into_nothing(op):
    with pytest.raises(ArgumentError, match="meta device"):
        op([torch.zeros(9, 4)], [torch.tensor([0], device="meta")], [torch.ones(1, 4)])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.complex128])
@pytest.mark.parametrize("kind", [Backend.NUMBA, Backend.ATEN])
def test_any_dtype_is_copied_bit_for_bit(kind, dtype, monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: kind)
    bits, ids = torch.randint(256, (9, 32), dtype=torch.uint8), torch.tensor([7, 2])
    some, target = torch.zeros_like(bits[:2]), torch.zeros_like(bits)
    rows.gather_op([bits.view(dtype)], [ids], [some.view(dtype)])
    rows.patch_op([target.view(dtype)], [ids], [some.view(dtype)])
    assert torch.equal(target[ids], bits[ids]) and not target[0].any()


def test_autograd_learns_of_a_patch():
    weight = torch.ones(9, 4, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        rows.patch_op([weight], [torch.tensor([1])], [torch.zeros(1, 4)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
