"""The warnings of ``export``. Any that a test does not expect is an error."""

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.items, self.function = nn.Embedding(10, 4), function

    def forward(self, x):
        return self.function(self.items(x["seq"]))


def export(function, **options):
    model = function if isinstance(function, Around) else Around(function)
    return rowdelta.export(model, ({"seq": torch.ones(3, 5, dtype=torch.int64)},), **options)


@pytest.mark.parametrize(
    ("function", "frozen"),
    [
        (lambda rows: rows * np.ones(rows.shape[0]).sum(), r"0 of x\['seq'\] at 3"),
        (lambda rows: rows + torch.ones(len(rows), 1, 1), r"0 of x\['seq'\] at 3"),
        (lambda rows: rows + torch.ones(3, 1, 1), r"0 of x\['seq'\] at 3,"),
        (
            lambda rows: sum(rows[:, i] for i in range(rows.shape[1])),
            r"1 of x\['seq'\] at 5 .*cautions",
        ),
    ],
)
def test_a_frozen_size(function, frozen):
    with pytest.warns(rowdelta.RowDeltaWarning, match=f"froze dimension {frozen}") as seen:
        export(function)
    assert [w.filename for w in seen if w.category is rowdelta.RowDeltaWarning] == [__file__]


def test_sizes_that_are_meant_to_be_fixed():
    fields = export(nn.Sequential(nn.Flatten(), nn.Linear(20, 1)))
    assert rowdelta.load(fields)({"seq": torch.ones(7, 5, dtype=torch.int64)}).shape == (7, 1)
    export(lambda rows: rows + torch.ones(3, 1, 1), dynamic_shapes={"x": {"seq": None}})


@pytest.mark.parametrize(
    ("layer", "found"),
    [
        (lambda: nn.Dropout(0.5), "dropout in 'function'"),
        (lambda: nn.Dropout1d(0.5), "dropout in 'function'"),
        (lambda: nn.BatchNorm1d(5), "batch norm in 'function'"),
        (lambda: nn.TransformerEncoderLayer(4, 1, 4, batch_first=True), "'function.self_attn'"),
    ],
)
def test_training_mode(layer, found):
    with pytest.warns(rowdelta.RowDeltaWarning, match=found):
        program = rowdelta.load(export(layer()))
    with pytest.warns(rowdelta.RowDeltaWarning, match=found):
        program.eval()
    rowdelta.load(export(Around(layer()).eval())).eval()


def test_dropout_that_ignores_eval():
    with pytest.warns(rowdelta.RowDeltaWarning, match="dropout in 'the model'"):
        export(Around(nn.functional.dropout).eval())


def test_layers_that_are_the_same_in_both_modes():
    export(nn.Sequential(nn.Dropout(0.0), nn.BatchNorm1d(5, track_running_stats=False)))
