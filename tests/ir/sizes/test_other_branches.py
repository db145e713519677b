"""A branch on a size is answered on both sides, or else refused with a warning at export."""

import logging.handlers
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import rowdelta
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import collection

pytestmark = pytest.mark.host_only("a trace is the same on any device")
slow = pytest.mark.slow

TRACES = []


class Branching(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.items, self.places = nn.Embedding(20, 4), nn.Embedding(9, 4)
        self.function = function

    def forward(self, ids):
        TRACES.append(ids.shape)
        return self.function(self, self.items(ids))


def ids(batch, length):
    return torch.randint(20, (batch, length))


def is_one(rows):
    return rows.shape[0] == 1


def like_gpt2(model, rows):
    where = torch.arange(rows.shape[1])[None]
    if where.shape[0] != rows.shape[0]:
        where = where.expand(rows.shape[0], -1)
    rows = (rows + model.places(where))[:, None]
    return scaled_dot_product_attention(rows, rows, rows, is_causal=bool(rows.shape[2] > 1))


def tiled(model, rows):
    first = (model.places.weight[:1] * 2).relu_()
    return rows.sum(1) + (first if is_one(rows) else first.repeat(rows.shape[0], 1))


def in_regions(model, rows):
    with torch.no_grad():
        where = torch.arange(4.0)[None]
        where = (where if is_one(rows) else where.expand(rows.shape[0], 4)).cos()
    return rows[rows[:, :, 0] > 0].sum(0) + where


def by_rank(model, rows):
    pooled = rows.sum(1).squeeze(0)
    return (pooled[None] if pooled.dim() == 1 else pooled).tanh()


def beyond(limit):
    return lambda _, rows: (
        rows.flatten(1) if rows.shape[0] > limit else rows.view(rows.shape[0], -1)
    )


def made_contiguous(model, rows):
    first = rows.sum(1).T
    return first if first.is_contiguous() else first.contiguous()


HARMLESS = [
    made_contiguous,
    like_gpt2,
    tiled,
    pytest.param(in_regions, marks=slow),
    pytest.param(beyond(2), id="over 2"),
    pytest.param(beyond(5), id="over 5", marks=slow),
]


@pytest.mark.parametrize("function", HARMLESS)
def test_both_sides_of_a_harmless_branch_are_answered(function, tmp_path):
    model = Branching(function).eval()
    rowdelta.save(rowdelta.export(model, (ids(4, 5),)), tmp_path / "model.pt2")
    program = rowdelta.load(tmp_path / "model.pt2")
    for shape in [(1, 5), (2, 3), (3, 1), (1, 1), (7, 9)]:
        request = ids(*shape)
        torch.testing.assert_close(program(request), model(request))
        assert set(program.tracker.get_unique_ids()["items"].tolist()) == set(
            request.flatten().tolist()
        )


def written_through_a_view(model, rows):
    (rows if is_one(rows) else rows.clone()).add_(1)
    return rows


def written_after_a_copy(model, rows):
    kept = rows if is_one(rows) else rows.clone()
    rows.add_(1)
    return kept


def in_another_precision(model, rows):
    with torch.autocast("cpu", torch.bfloat16, enabled=bool(is_one(rows))):
        return (rows @ model.places.weight.T).float()


def with_another_lookup(model, rows):
    if is_one(rows):
        model.places(torch.arange(2))
    return rows


def by_values_for_one(model, rows):
    return -rows if is_one(rows) and rows.sum() > 0 else rows


HARMFUL = {
    "number": lambda _, rows: rows * (2 if is_one(rows) else 3),
    "literal": lambda _, rows: rows * torch.tensor([2.0] if is_one(rows) else [3.0]),
    "weight": lambda model, rows: rows + (model.items if is_one(rows) else model.places).weight[0],
    "shape": lambda _, rows: rows[0] if is_one(rows) else rows,
    "structure": lambda _, rows: [rows] if is_one(rows) else (rows,),
    "order": lambda _, rows: (rows.transpose(1, 2) if is_one(rows) else rows).flatten(1),
    "squeezed": lambda _, rows: rows * rows.sum(1).squeeze().dim(),
    "squeezed earlier": lambda _, rows: rows * rows.sum(1).squeeze().sum(-1).dim(),
    "squeezed in place": lambda _, rows: rows * rows.sum(1).squeeze_().dim(),
    "squeezed and indexed": lambda _, rows: rows.sum(1).squeeze()[..., 0],
    "strides": lambda _, rows: rows * (1 + rows.sum(1).T.is_contiguous()),
    "rank": by_rank,
    "view": written_through_a_view,
    "copy": written_after_a_copy,
    "autocast": in_another_precision,
    "lookup": with_another_lookup,
    "values": by_values_for_one,
}
QUICK = ("number", "literal", "view", "squeezed earlier")


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=slow) for n in HARMFUL],
)
def test_any_other_branch_is_refused_and_export_says_so(name):
    model = Branching(HARMFUL[name]).eval()
    said = r"ids has a batch of 1\. .* at .*test_other_branches.py:\d+ .* second program"
    with pytest.warns(rowdelta.RowDeltaWarning, match=said) as seen:
        program = rowdelta.load(rowdelta.export(model, (ids(4, 5),)))
    assert [w.filename for w in seen if w.category is rowdelta.RowDeltaWarning] == [__file__]
    with pytest.raises(rowdelta.ArgumentError, match="ids has a batch of 1, but"):
        program(ids(1, 5))
    request = ids(2, 5)
    torch.testing.assert_close(program(request), model(request))


def test_a_proof_holds_only_for_the_sizes_that_it_was_made_for():
    def twice(model, rows):
        return rows * 2 if is_one(rows) and rows.shape[1] > 6 else rows

    model = Branching(twice)
    program = rowdelta.load(rowdelta.export(model, (ids(4, 5),)))
    for request in (ids(1, 6), ids(2, 7)):
        assert torch.equal(program(request), model(request))
    with pytest.raises(rowdelta.ArgumentError, match="size 7 in dimension 1"):
        program(ids(1, 7))


@pytest.mark.parametrize(
    ("test", "refused"),
    [
        (lambda batch, length: batch > 64, "a batch of 65 or more"),
        (lambda batch, length: batch > 3, "a batch of 1 to 3"),
        (lambda batch, length: batch == 1 and length == 1, "a batch of 1 and ids has size 1"),
        (lambda batch, length: batch * length == 1, "a batch of 1 and ids has size 1"),
        (lambda batch, length: batch > 4 and batch > 32, "a batch of 33 or more"),
    ],
)
def test_a_warning_names_all_sizes_on_the_other_side(test, refused):
    model = Branching(lambda _, rows: rows * (2 if test(*rows.shape[:2]) else 3))
    with pytest.warns(rowdelta.RowDeltaWarning, match=refused):
        rowdelta.export(model, (ids(4, 5),))


def test_no_warning_for_a_size_that_the_model_or_the_caller_rules_out():
    def insisting(model, rows):
        assert rows.shape[0] > 1
        return rows

    rowdelta.export(Branching(insisting), (ids(4, 5),))
    shapes = {"ids": {0: Dim("batch", min=2)}}
    rowdelta.export(Branching(HARMFUL["number"]), (ids(4, 5),), dynamic_shapes=shapes)


def test_nothing_is_said_of_a_size_that_an_op_cannot_take():
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logged = logging.handlers.BufferingHandler(capacity=100)
    logger.addHandler(logged)
    try:
        for function in (lambda _, rows: rows[:, 2], lambda _, rows: rows.topk(3, 1).values):
            with warnings.catch_warnings(action="error", category=rowdelta.RowDeltaWarning):
                rowdelta.export(Branching(function), (ids(4, 5),))
    finally:
        logger.removeHandler(logged)
    assert not logged.buffer


def test_a_squeezed_size_of_one_in_the_example_is_not_mistaken_for_a_dimension():
    model = Branching(lambda _, rows: rows * rows.squeeze(1).sum(-1).dim())
    program, request = rowdelta.load(rowdelta.export(model, (ids(4, 1),))), ids(3, 1)
    assert torch.equal(program(request), model(request))


class WithAColumn(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(20, 4)

    def forward(self, history, candidate, mask):
        scores = self.items(history) * self.items(candidate).squeeze(1).unsqueeze(1)
        return (scores.sum(2) * mask).sum(1, keepdim=True).squeeze()


def test_a_squeezed_column_leaves_the_other_sizes_free():
    def inputs(batch, length):
        return ids(batch, length), ids(batch, 1), torch.rand(batch, length)

    model = WithAColumn()
    program = rowdelta.load(rowdelta.export(model, inputs(4, 5)))
    for request in (inputs(1, 3), inputs(7, 9)):
        torch.testing.assert_close(program(*request), model(*request))


def test_a_test_of_a_size_that_is_passed_as_a_flag_gets_its_own_advice():
    def attend(_, rows):
        return scaled_dot_product_attention(rows, rows, rows, is_causal=rows.shape[0] > 1)

    with pytest.raises(rowdelta.ExportError, match=r"Put bool\(\) around it"):
        rowdelta.export(Branching(attend), (ids(4, 5),))


def test_a_named_dim_that_includes_one():
    model, request = Branching(tiled), ids(1, 5)
    shapes = {"ids": {0: Dim("batch", max=8)}}
    program = rowdelta.load(rowdelta.export(model, (ids(4, 5),), dynamic_shapes=shapes))
    assert torch.equal(program(request), model(request))
    with pytest.raises(rowdelta.ArgumentError, match="has a batch of 9"):
        program(ids(9, 5))


def test_a_loaded_program_keeps_its_guards_when_it_is_exported_again():
    model, request = Branching(HARMFUL["number"]), ids(2, 3)
    with pytest.warns(rowdelta.RowDeltaWarning):
        program = rowdelta.load(rowdelta.export(model, (ids(4, 5),)))
    again = rowdelta.load(rowdelta.export(program, (ids(4, 5),)))
    assert torch.equal(again(request), model(request))
    with pytest.raises(rowdelta.ArgumentError, match="has a batch of 1"):
        again(ids(1, 5))


def test_a_model_without_a_branch_is_traced_once():
    TRACES.clear()
    rowdelta.export(Branching(lambda _, rows: rows if rows.numel() else rows + 1), (ids(4, 5),))
    assert len(TRACES) == 1


def test_an_example_of_one_on_the_small_side_of_a_branch():
    model, request = Branching(beyond(1)), ids(6, 5)
    assert torch.equal(rowdelta.load(rowdelta.export(model, (ids(1, 5),)))(request), model(request))


class WithOffsets(nn.Module):
    """No other input has the size of its batch."""

    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(20, 4, include_last_offset=True)

    def forward(self, dense, values, offsets, pairs):
        rows = torch.cat([dense, self.bags(values, offsets), pairs.view(-1, 2)], dim=1)
        return rows if is_one(dense) else rows.expand(dense.shape[0], -1)


def test_sizes_that_are_tied_to_the_batch():
    def inputs(batch):
        offsets = 3 * torch.arange(batch + 1)
        return torch.rand(batch, 2), ids(batch, 3).flatten(), offsets, torch.rand(2 * batch)

    model, request = WithOffsets(), inputs(1)
    assert torch.equal(rowdelta.load(rowdelta.export(model, inputs(4)))(*request), model(*request))


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc, self.bias = collection(), nn.Parameter(torch.randn(1, 2))

    def forward(self, dense, features):
        bias = self.bias.expand(features.stride(), -1) if features.stride() > 1 else self.bias
        return torch.cat([self.ebc(features).values(), dense, bias], dim=1)


def test_the_batch_of_a_jagged_input_also_after_a_rebuild():
    model = WithFeatures()
    exported = rowdelta.export(model, (torch.rand(4, 2), kjt(random_bags(0))))
    request = torch.rand(1, 2), kjt(random_bags(1, batch=1))
    for rebuild in (False, True):
        assert torch.equal(rowdelta.load(exported, rebuild=rebuild)(*request), model(*request))
