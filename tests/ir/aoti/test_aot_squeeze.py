"""Compiled code keeps a squeezed dimension, so it refuses a size of 1 where that changes values."""

import pytest
import torch
from torch import nn

import rowdelta

pytestmark = [pytest.mark.host_only("it compiles for the CPU"), pytest.mark.slow]

THROWN = "Expected|API call failed"  # torch 2.11 prints the reason, and raises the second


class Squeezing(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(20, 4)

    def forward(self, normalized, returned):
        rows = self.items(returned)
        squeezed = rows.squeeze().sigmoid(), 3, rows[None, None].squeeze((1, -2))
        return self.items(normalized).squeeze().softmax(0), *squeezed


def test_a_size_of_one_is_refused_only_where_the_values_would_differ(tmp_path):
    model, path = Squeezing(), tmp_path / "compiled.pt2"
    with pytest.warns(rowdelta.RowDeltaWarning, match="squeezes a size that may vary") as seen:
        rowdelta.aot_compile(model, (torch.arange(4), torch.arange(3)), path, entry_points=False)
    assert [w.filename for w in seen if w.category is rowdelta.RowDeltaWarning] == [__file__]
    program, request = rowdelta.aot_load(path), (torch.arange(5), torch.arange(1))
    for answer, expected in zip(program(*request), model(*request), strict=True):
        torch.testing.assert_close(answer, expected)
    with pytest.raises(rowdelta.ArgumentError, match="normalized has a batch of 1"):
        program(torch.arange(1), torch.arange(2))
    with pytest.raises(RuntimeError, match=THROWN):  # as a C++ host calls it
        native(path).run([torch.arange(1), torch.arange(2)])


def native(path):
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)


class Branching(nn.Embedding):
    def forward(self, ids):
        rows = super().forward(ids)
        if ids.shape[1] > 1:  # a harmless branch
            rows = rows.clone()
        return rows * (2 if ids.shape[0] == 1 else 3)


def test_the_code_itself_refuses_the_other_side_of_a_branch(tmp_path):
    model, path, ids = Branching(20, 4), tmp_path / "compiled.pt2", torch.arange(12).view(4, 3)
    with pytest.warns(rowdelta.RowDeltaWarning, match="a batch of 1"):
        rowdelta.aot_compile(model, (ids,), path, entry_points=False)
    code = native(path)
    for request in (ids[:2], ids[:3, :1].contiguous()):
        torch.testing.assert_close(code.run([request])[0], model(request))
    with pytest.raises(RuntimeError, match=THROWN):
        code.run([ids[:1]])
