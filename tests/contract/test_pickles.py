"""Pickles that a release wrote open whole: they compute, capture, and take the next delta."""

import copy
import importlib
import json
import pickle

import golden_modules
import pytest
import torch
from torchrec import KeyedJaggedTensor

import rowdelta
from rowdelta._moved import MOVED
from tests.support.golden import RELEASES
from tests.support.oracles import read

TABLES = "embedding_bag_collection.embedding_bags"
LOOKED_UP = {f"{TABLES}.user": [1, 4], f"{TABLES}.item": [2, 7], "words": [], "tags": []}


class Pickles:
    def __init__(self, folder):
        self.folder = folder
        self.expected = json.loads((folder / "expected.json").read_text())
        self.age, values, lengths = (self.tensor(name) for name in ("age", "values", "lengths"))
        self.features = KeyedJaggedTensor(["user", "item"], values, lengths=lengths)

    def tensor(self, name):
        return torch.tensor(self.expected[name])

    def load(self, name):
        return pickle.loads((self.folder / f"{name}.pkl").read_bytes())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def pickles(request):
    return Pickles(request.param / "pickles")


@pytest.mark.parametrize("name", ["model", "program"])
def test_it_computes_captures_and_takes_the_next_delta(name, pickles):
    model, delta = pickles.load(name), pickles.load("delta")
    tracker = rowdelta.track(model) if name == "model" else model.tracker
    torch.testing.assert_close(model(pickles.features), pickles.tensor("output"))
    assert read(tracker) == LOOKED_UP
    assert rowdelta.accessed_features(model)[""] == [rowdelta.AccessedFeatures("dense", ["age"])]

    rowdelta.apply_delta(model, delta)
    state = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    assert state == pickles.expected["final_state"]
    with pytest.raises(rowdelta.PositionError):
        rowdelta.apply_delta(model, delta)


@pytest.mark.parametrize("name", ["model", "program"])
def test_it_keeps_its_position_until_other_weights_are_loaded(name, pickles, tmp_path):
    model = pickles.load(name)
    replica = rowdelta.Replica(model, tmp_path)
    assert replica.position == pickles.load("delta").base
    model.load_state_dict(model.state_dict())
    assert replica.position is None


def test_a_model_can_be_exported_copied_and_detached(pickles):
    model = pickles.load("model")
    program = rowdelta.load(rowdelta.export(model, (pickles.features,)))
    torch.testing.assert_close(program(pickles.features), pickles.tensor("output"))
    assert read(program.tracker) == LOOKED_UP

    tracker = rowdelta.track(twin := copy.deepcopy(model), "embedding")
    twin.words(torch.tensor([3]))
    twin.tags(torch.tensor([[0, 2]]))
    assert list(read(tracker).values()) == [[], [], [3], [0, 2]]
    tracker.detach()
    assert "_rowdelta" not in repr(twin)
    torch.testing.assert_close(twin(pickles.features), pickles.tensor("output"))


def test_a_traced_model(pickles):
    traced = pickles.load("traced")
    counts = traced.get_buffer("0._rowdelta.counts").zero_()
    torch.testing.assert_close(traced(pickles.features).values(), pickles.tensor("traced_output"))
    assert counts.tolist() == [[2, 0], [3, 0]]


def test_a_program_with_managed_collision_and_a_mutated_buffer(pickles):
    program = pickles.load("managed")
    calls = program.calls.item()
    output = program(pickles.age, pickles.features)
    torch.testing.assert_close(output, pickles.tensor("managed_output"))
    (raw,) = program.tracker.get_raw_ids().values()
    assert raw.raw_ids.tolist() == [1, 2, 4, 7] and program.calls.item() == calls + 1


MODULES = [path for release in RELEASES for path in sorted(release.glob("modules/*.pkl"))]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_each_kind_of_module_computes_captures_and_pickles_again(path):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    module, features = pickle.loads(path.read_bytes()), golden_modules.features()
    if path.stem == "weightless":
        with pytest.raises(rowdelta.RowDeltaError, match="without weights"):
            module(features)
        module.load_state_dict({key: torch.tensor(v) for key, v in expected["state"].items()})

    for each in (module, pickle.loads(pickle.dumps(module))):
        tracker = rowdelta.track(each) if path.stem == "wrapped" else each.tracker
        tracker.clear()
        output = golden_modules.pooled(each(features))
        torch.testing.assert_close(output, torch.tensor(expected["output"]))
        if path.stem == "rebuilt_managed":
            (raw,) = tracker.get_raw_ids().values()
            assert raw.raw_ids.tolist() == [1, 2, 4, 7]
        else:
            assert sorted(row for rows in read(tracker).values() for row in rows) == [1, 2, 4, 7]


@pytest.mark.parametrize("old", MOVED)
def test_each_moved_name_is_found_in_its_old_module(old):
    module = importlib.import_module(f"rowdelta.{old}")
    assert all(callable(getattr(module, name)) for name in MOVED[old])
    assert not hasattr(module, "anything_else")
