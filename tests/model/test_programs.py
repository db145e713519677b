"""A module keeps its names and all its lookups in an exported program, or a warning says so."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.export import unflatten

import rowdelta
from tests.support.models import collisions
from tests.support.models.batches import one
from tests.support.models.recommenders import collection
from tests.support.oracles import read, state


class Scorer(nn.Module):
    """Has a table, a parameter and a buffer."""

    def __init__(self, bags=False):
        super().__init__()
        self.table = collection() if bags else nn.Embedding(50, 8)
        self.bias = nn.Parameter(torch.rand(1))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, ids):
        rows = self.table(ids)
        return (
            rows if isinstance(rows, torch.Tensor) else rows.values()
        ).sum() * self.scale + self.bias


class Thrice(nn.Module):
    def __init__(self, scorer):
        super().__init__()
        self.scorer = scorer

    def forward(self, first, second, third):
        return self.scorer(first) - 2 * self.scorer(second) + self.scorer(third)


class TwoNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.liked = self.skipped = nn.Embedding(50, 8)

    def forward(self, first, second, third):
        return self.liked(first) - 2 * self.skipped(second) + self.liked(third)


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.cast = nn.Embedding(50, 8), nn.Embedding(50, 8)

    def forward(self, first, second, third):
        with torch.no_grad():
            rows = self.frozen(first) - self.frozen(second)
        with torch.autocast("cpu"):
            return rows + self.cast(third)


def ids(*rows):
    return tuple(torch.tensor([row]) for row in rows)


def bags(*rows):
    return tuple(one([row], [row + 10]) for row in rows)


def plain_export(model, inputs, **options):
    rowdelta.track(model := copy.deepcopy(model))
    return torch.export.export(model, inputs(1, 2, 3), **options)


def check(module, model, inputs):
    """The eager model is the oracle, before and after a delta that changes all of it."""
    model = copy.deepcopy(model)
    tracker = rowdelta.tracker_of(module) or rowdelta.track(module)
    trainer, before = rowdelta.track(model), module(*inputs(4, 5, 6))
    torch.testing.assert_close(before, model(*inputs(4, 5, 6)))
    expected = read(trainer)
    assert read(tracker) == expected and all(expected.values())
    assert tracker.feature_stats() == trainer.feature_stats()

    model.load_state_dict(
        {name: 3 * t if t.is_floating_point() else t for name, t in state(model).items()}
    )
    rowdelta.apply_delta(module, trainer.get_delta())
    torch.testing.assert_close(module(*inputs(4, 5, 6)), model(*inputs(4, 5, 6)))
    assert not torch.equal(module(*inputs(4, 5, 6)), before)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")  # torch's own
@pytest.mark.parametrize(
    ("inputs", "kept", "decompose"),
    [
        (ids, (), True),
        (ids, ("scorer",), False),
        (ids, ("scorer",), True),
        (ids, ("scorer.table",), True),
        (bags, (), False),
        (bags, ("scorer.table",), False),
    ],
)
def test_unflatten_of_a_module_that_is_called_three_times(inputs, kept, decompose):
    model = Thrice(Scorer(bags=inputs is bags))
    program = plain_export(model, inputs, preserve_module_call_signature=kept)
    check(unflatten(program.run_decompositions({}) if decompose else program), model, inputs)


def test_unflatten_of_a_strict_export_that_calls_an_entry_of_a_dict_again():
    class ByName(nn.ModuleDict):
        def forward(self, first, second, third):
            return self["item"](first) - 2 * self["item"](second) + self["item"](third)

    model = ByName({"item": nn.Embedding(50, 8)})
    check(unflatten(plain_export(model, ids, strict=True)), model, ids)


def test_an_unflattened_module_that_is_cast_or_exported_again():
    model = Thrice(Scorer())
    program = plain_export(model, ids)
    check(rowdelta.load(rowdelta.export(unflatten(program), ids(1, 2, 3))), model, ids)
    check(unflatten(program).double().float(), model, ids)  # each call now has its own buffer


def test_raw_ids_of_every_call():
    managed = collisions.Managed()
    for _ in range(4):
        managed(collisions.features(range(1, 9)))
    model = Thrice(managed).eval()

    def raw(*raw_ids):
        return tuple(collisions.features([raw_id]) for raw_id in raw_ids)

    module = unflatten(rowdelta.export(model, raw(1, 2, 3)))
    check(module, model, raw)
    (seen,) = rowdelta.tracker_of(module).get_raw_ids().values()
    assert sorted(seen.raw_ids.tolist()) == [4, 5, 6]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("cls", [TwoNames, Regions])
def test_two_names_and_regions(cls, strict, tmp_path):
    model = cls()
    program = plain_export(model, ids, strict=strict)
    torch.export.save(program, tmp_path / "m.pt2")
    check(rowdelta.load(tmp_path / "m.pt2", allow_pickle=True), model, ids)
    check(unflatten(program), model, ids)
    check(unflatten(program.run_decompositions({})), model, ids)
    check(program.module(), model, ids)


@pytest.mark.host_only("under no_grad, torch cannot trace a preserved call on a simulated device")
def test_a_collection_that_is_also_called_in_a_region_loads_but_is_not_rebuilt():
    class PartlyFrozen(Thrice):
        def forward(self, first, second, third):
            with torch.no_grad():
                frozen = self.scorer(second)
            return self.scorer(first) - 2 * frozen + self.scorer(third)

    model = PartlyFrozen(Scorer(bags=True))
    program = rowdelta.export(copy.deepcopy(model), bags(1, 2, 3))
    with pytest.raises(rowdelta.ExportError, match=r"'scorer.table' cannot be rebuilt.*no_grad"):
        rowdelta.load(program, rebuild=True)
    check(rowdelta.load(program), model, bags)


def test_a_name_that_was_given_to_a_copy_after_tracking_is_another_table():
    model = TwoNames()
    rowdelta.track(model)
    model.skipped = copy.deepcopy(model.liked)
    module = torch.export.export(model, ids(1, 2, 3)).module()
    tracker = rowdelta.track(module)
    module(*ids(4, 5, 6))
    assert read(tracker) == {"liked": [4, 6], "skipped": [5]}


def test_a_users_name_may_look_like_a_second_call():
    model = nn.Sequential()
    model.add_module("a", nn.Embedding(50, 8))
    model.add_module("a@1", nn.Linear(8, 2))
    delta = rowdelta.load(rowdelta.export(model, ids(1))).tracker.get_delta()
    assert sorted(delta.dense) == ["a@1.bias", "a@1.weight"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_table_that_is_never_called_is_named(strict):
    model = Thrice(Scorer())
    model.spare = nn.Embedding(5, 2)
    program = plain_export(model, ids, strict=strict)
    warns = functools.partial(pytest.warns, rowdelta.RowDeltaWarning, match=r"\['spare'\]")
    for module in (program.module(), unflatten(program)):
        with warns():
            assert list(read(rowdelta.track(module))) == ["scorer.table"]
    with warns():
        rowdelta.load(program)
    with warns():
        rowdelta.export(program.module(), ids(1, 2, 3), dynamic_shapes=(None, None, None))
    assert "spare" in read(rowdelta.load(rowdelta.export(model, ids(1, 2, 3))).tracker)


def test_a_part_of_a_tracked_model_misses_no_table_outside_it():
    model = nn.ModuleDict({"part": Thrice(Scorer()), "other": nn.Embedding(5, 2)})
    rowdelta.track(model)
    module = torch.export.export(model["part"], ids(1, 2, 3)).module()
    assert list(read(rowdelta.track(module))) == ["scorer.table"]


def test_marks_that_a_pass_has_left_without_a_capture_op_are_named():
    module = plain_export(Regions(), ids).run_decompositions({}).module()
    for node in module.graph.nodes:
        if "description" in node.kwargs:
            node.target, node.args, node.kwargs = tuple, (), {}
    with (
        pytest.warns(rowdelta.RowDeltaWarning, match="'(frozen|cast)' was tracked before"),
        pytest.raises(rowdelta.TrackingError, match="nothing to track"),
    ):
        rowdelta.track(module)
