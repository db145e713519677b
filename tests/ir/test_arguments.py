"""An argument of the wrong type raises ArgumentError, which names it."""

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import one
from tests.support.models.recommenders import Small

WRONG = {
    "export": {
        "model": [None, "model", Small],
        "args": [None, torch.ones(1), one()],
        "kwargs": [3, ["features"], {1: 2}],
        "dynamic_shapes": [3, "auto"],
    },
    "save": {"program": [None, Small()], "path": [None, 3, b"x", "a\0b"]},
    "load": {
        "source": [None, 3, b"x", Small()],
        "device": ["gpu", 0.5, [], "cuda:99"],
        "rebuild": ["no"],
        "mode": [3, None, []],
        "consumers": [3, "one", [3]],
        "allow_pickle": ["false"],
    },
    "aot_compile": {
        "model": [None, "model.pt2"],
        "args": [None, one()],
        "path": [None, 3],
        "kwargs": [3],
        "lowering": [None, np.arange(2)],
        "inductor_configs": [3, {1: 2}, {"freezing": True}],
        "weights": ["no"],
        "entry_points": [["delta"]],
    },
    "aot_load": {
        "path": [None, 3, Small()],
        "device": ["gpu", 0.5],
        "num_runners": [0, -1, "2", 1.5, None],
    },
    "accessed_features": {"source": [None, 3, b"x", Small]},
    "register_serializer": {
        "cls": [None, Small(), int],
        "serialize": [3],
        "deserialize": [3],
        "aliases": [None, 3, "name", [3], [[]]],
    },
}


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    model, path = Small(), tmp_path_factory.mktemp("arguments") / "model.pt2"
    rowdelta.save(exported := rowdelta.export(model, (one([1]),)), path)
    return {
        "export": {"model": model, "args": (one([1]),)},
        "save": {"program": exported, "path": path},
        "load": {"source": path},
        "aot_compile": {"model": exported, "args": (one([1]),), "path": path.with_name("c.pt2")},
        "aot_load": {"path": path},
        "accessed_features": {},
        "register_serializer": {"cls": Small, "serialize": repr, "deserialize": repr},
    }


@pytest.mark.parametrize(
    ("function", "argument"), [(function, name) for function in WRONG for name in WRONG[function]]
)
def test_functions(function, argument, right):
    for value in WRONG[function][argument]:
        with pytest.raises(rowdelta.ArgumentError, match=argument):
            getattr(rowdelta, function)(**right[function] | {argument: value})


def test_calls_of_a_program():
    class Scaled(Small):
        def forward(self, features, scale, power):
            return (super().forward(features) * scale) ** power

    program = rowdelta.load(rowdelta.export(Scaled(), (one([1]), torch.ones(1), 2)))
    right = {"features": one([1]), "scale": torch.ones(1), "power": 2}
    listed = type(one())(one().keys(), [1], lengths=torch.tensor([1, 0, 0]))
    for name in right:
        for value in (None, "x", [1], {}, np.ones(3), nn.Identity(), torch.ones(1, 1), listed):
            with pytest.raises(rowdelta.ArgumentError, match=name):
                program(**right | {name: value})
