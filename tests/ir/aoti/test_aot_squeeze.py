"""Compiled code keeps a squeezed dimension, so it refuses a size of 1 where that changes values."""

import pytest
import torch
from torch import nn

import rowdelta

pytestmark = [pytest.mark.host_only("it compiles for the CPU"), pytest.mark.slow]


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
