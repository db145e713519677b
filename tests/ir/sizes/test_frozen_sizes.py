"""The warnings of ``export``. Any that a test does not expect is an error."""

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import collection

pytestmark = pytest.mark.host_only("a trace is the same on any device")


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
        (lambda rows: torch.cat(rows.split(2)), r"0 of x\['seq'\] at 3"),
        (lambda rows: sum(rows.unbind(1)), r"1 of x\['seq'\] at 5 \(unbind"),
        (lambda rows: rows + torch.ones(3, 1, 1), r"0 of x\['seq'\] at 3,"),
        (
            lambda rows: sum(rows[:, i] for i in range(rows.shape[1])),
            r"1 of x\['seq'\] at 5 .*test_frozen_sizes",
        ),
    ],
)
def test_a_frozen_size(function, frozen):
    with pytest.warns(rowdelta.RowDeltaWarning, match=f"froze dimension {frozen}") as seen:
        export(function)
    assert [w.filename for w in seen if w.category is rowdelta.RowDeltaWarning] == [__file__]


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, rows):
        return self.call(self.layer, rows)


def batch(*shape):
    return {"seq": torch.randint(10, shape)}


def test_a_recurrent_layer_freezes_the_length_but_not_the_batch():
    model = Around(Calling(nn.GRU(4, 4, batch_first=True), lambda gru, rows: gru(rows)[0]))
    with pytest.warns(rowdelta.RowDeltaWarning, match=r"1 of x\['seq'\] at 5 \(a recurrent"):
        program = rowdelta.load(export(model))
    x = batch(1, 5)
    torch.testing.assert_close(program(x), model(x))


def test_attention_takes_a_batch_of_one_unless_the_model_branches_on_that():
    def attend(layer, rows):
        return layer(rows, rows, rows)[0]

    def branch(layer, rows):
        return attend(layer, rows) * (2 if rows.shape[0] == 1 else 3)

    model = Around(Calling(nn.MultiheadAttention(4, 2, batch_first=True), attend)).eval()
    program = rowdelta.load(export(model))
    for x in (batch(1, 5), batch(2, 1), batch(1, 1)):
        torch.testing.assert_close(program(x), model(x))
    model.function.call = branch
    with pytest.warns(rowdelta.RowDeltaWarning, match="has a batch of 1"):
        program = rowdelta.load(export(model))
    with pytest.raises(rowdelta.ArgumentError, match="is not 1"):
        program(batch(1, 5))


class Masked(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.items, self.weigh = nn.Embedding(10, 4), weigh

    def forward(self, ids, extra):
        return self.items(ids).sum(1) * self.weigh(ids, extra)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it traces a slice of a free size wrongly")
def test_a_size_that_the_model_relies_on_is_fixed_and_the_others_still_vary():
    def inputs(batch, length, extra):
        return torch.randint(10, (batch, length)), extra(batch)

    broadcast = Masked(lambda ids, extra: extra), lambda batch: torch.randint(2, (batch, 1))
    sliced = Masked(lambda ids, extra: extra[:, 2:3]), lambda batch: torch.rand(batch, 5)
    one_for_all = Masked(lambda ids, extra: extra), lambda batch: torch.rand(1, 4)
    for model, extra in (broadcast, sliced, one_for_all):
        program = rowdelta.load(rowdelta.export(model, inputs(3, 5, extra)))
        other = inputs(6, 2, extra)
        assert torch.equal(program(*other), model(*other))

    model = Masked(lambda ids, extra: ids[:, 2:3])
    with pytest.warns(rowdelta.RowDeltaWarning, match="dimension 1 of ids at 5"):
        program = rowdelta.load(rowdelta.export(model, inputs(3, 5, torch.rand)))
    other = inputs(6, 5, torch.rand)
    assert torch.equal(program(*other), model(*other))


def test_a_frozen_stride_and_an_example_of_one():
    model = Calling(collection(), lambda ebc, k: ebc(k).values() / int(k.stride()))
    with pytest.warns(rowdelta.RowDeltaWarning, match=r"0 of rows.lengths\(\) at 12"):
        rowdelta.export(model, (kjt(random_bags(0)),))
    with pytest.warns(rowdelta.RowDeltaWarning, match=r"0 of x\['seq'\] at 1"):
        rowdelta.export(Around(lambda rows: rows / len(rows)), (batch(1, 5),))


def test_a_squeeze_refuses_a_size_of_one_only_if_other_ops_follow():
    def by_rank(rows):
        rows = rows.squeeze(1) * 2
        return rows.mean(1) if rows.dim() == 3 else rows

    with pytest.warns(rowdelta.RowDeltaWarning, match="has size 1 in dimension 1"):
        program = rowdelta.load(export(by_rank))
    with pytest.raises(rowdelta.ArgumentError, match="is not 1"):
        program(batch(4, 1))
    model, x = Around(by_rank), batch(4, 1)
    assert torch.equal(rowdelta.load(rowdelta.export(model, (batch(3, 1),)))(x), model(x))
    model, x = Around(lambda rows: rows.sum((1, 2), keepdim=True).squeeze().tanh()), batch(1, 5)
    assert torch.equal(rowdelta.load(export(model))(x), model(x))


def test_one_tensor_given_twice_is_two_inputs():
    model, ids = Masked(lambda ids, extra: extra.sum()), torch.ones(3, 5, dtype=torch.int64)
    shapes = torch.export.ShapesCollection()
    shapes[ids] = {0: torch.export.Dim.DYNAMIC}
    program = rowdelta.load(rowdelta.export(model, (ids, ids), dynamic_shapes=shapes))
    other = batch(4, 5)["seq"], batch(2, 5)["seq"]
    assert torch.equal(program(*other), model(*other))


def test_sizes_that_are_meant_to_be_fixed():
    fields = export(nn.Sequential(nn.Flatten(), nn.Linear(20, 1)))
    assert rowdelta.load(fields)({"seq": torch.ones(7, 5, dtype=torch.int64)}).shape == (7, 1)
    export(lambda rows: rows + torch.ones(3, 1, 1), dynamic_shapes={"x": {"seq": None}})
