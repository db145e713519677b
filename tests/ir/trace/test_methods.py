"""``export(method=...)``."""

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import one
from tests.support.models.recommenders import Small
from tests.support.oracles import read, train


class TwoTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.items = Small(), nn.Embedding(10, 1)

    def encode(self, features, *, scale):
        return self.query(features) * scale

    def forward(self, features, item):
        return self.encode(features, scale=2.0) * self.items(item)

    def predict(self, features, item):
        return self(features, item).sigmoid()


def calls():
    features, item = one([1], [2]), torch.tensor([3])
    return {
        "encode": ((features,), {"scale": torch.tensor(3.0)}),
        "predict": ((features, item), {}),
        "query": ((features,), {}),
        "items.forward": ((item,), {}),
    }


@pytest.mark.parametrize("method", ["encode", "predict", "query", "items.forward"])
def test_a_method_is_a_program_that_follows_the_whole_model(method, tmp_path):
    model, (args, kwargs) = TwoTower(), calls()[method]
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    attributes = set(vars(model))
    rowdelta.save(rowdelta.export(model, args, kwargs, method=method), tmp_path / "m.pt2")
    assert set(vars(model)) == attributes
    assert rowdelta.inspect(tmp_path / "m.pt2")["method"] == method

    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log") as publisher:
        train(model, torch.optim.SGD(model.parameters(), 0.1), *calls()["predict"][0])
        publisher.publish()
    eager = model.items if method == "items.forward" else getattr(model, method)
    for rebuild in (False, True):
        program = rowdelta.load(tmp_path / "m.pt2", rebuild=rebuild)
        rowdelta.Replica(program, tmp_path / "log").sync()
        assert torch.equal(program(*args, **kwargs), eager(*args, **kwargs))
        has_query, has_item = method != "items.forward", method in ("predict", "items.forward")
        assert read(program.tracker) == {
            "query.ebc.embedding_bags.user": [1] if has_query else [],
            "query.ebc.embedding_bags.item": [2] if has_query else [],
            "items": [3] if has_item else [],
        }


def test_a_model_with_a_serializer_is_not_rebuilt_to_run_its_forward():
    rowdelta.register_serializer(TwoTower, lambda model: {}, lambda cls, settings, children: cls())
    model, (args, kwargs) = TwoTower(), calls()["encode"]
    program = rowdelta.load(rowdelta.export(model, args, kwargs, method="encode"), rebuild=True)
    assert torch.equal(program(features=args[0], **kwargs), model.encode(*args, **kwargs))


@pytest.mark.parametrize("method", ["decode", "training", "query.decode", "", 3])
def test_what_is_no_method(method):
    with pytest.raises(rowdelta.ArgumentError, match="method"):
        rowdelta.export(TwoTower(), (one([1]),), method=method)
