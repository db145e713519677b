"""A ``forward`` that takes ``*args`` or ``**kwargs`` exports like any other."""

import functools

import pytest
import torch
from torch import nn
from torch.export import Dim

import rowdelta
from rowdelta.serve.core.model import InferenceModel
from tests.support.models.batches import kjt, random_bags
from tests.support.models.inference_requests import dense
from tests.support.models.recommenders import collection
from tests.support.serving import infer

pytestmark = pytest.mark.host_only("a trace is the same on any device")


class Match(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(50, 4), nn.Embedding(50, 4)

    def forward(self, **columns):
        return self.users(columns["user id"]) * self.items(columns["class"]) - columns["columns"]


def columns(batch):
    users, items = torch.randint(50, (2, batch))
    return {"user id": users, "class": items, "columns": torch.rand(batch, 4)}


def reverse(mapping):
    return dict(reversed(mapping.items()))


def test_keywords_that_are_no_identifiers_from_export_to_the_server(tmp_path):
    model = Match()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"class": kwargs["class"] // 2}), with_kwargs=True
    )
    exported = rowdelta.export(model, (), columns(4))
    assert "forward" not in vars(model)
    rowdelta.save(exported, tmp_path / "model.pt2")
    inputs = rowdelta.accessed_inputs(tmp_path / "model.pt2")
    assert inputs.tables == {"users": ["user id"], "items": ["class"]}
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log", program=exported) as publisher:
        publisher.publish()
    replica = rowdelta.Replica.open(tmp_path / "log")
    served = InferenceModel(replica, trusts_ids=False)
    assert [each["name"] for each in served.current_signature().metadata["inputs"]] == list(
        columns(1)
    )

    for request in (columns(1), reverse(columns(7))):
        expected = model(**request)
        assert torch.equal(rowdelta.load(tmp_path / "model.pt2")(**request), expected)
        assert torch.equal(replica(**request), expected)
        inputs = [dense(name, tensor) for name, tensor in request.items()]
        assert torch.equal(infer(served, inputs)["output"], expected)
    with pytest.raises(rowdelta.ArgumentError, match="class has a batch of 3"):
        replica(**columns(2) | {"class": torch.arange(3)})
    with pytest.raises(rowdelta.ArgumentError, match="positional"):
        replica(*columns(2).values())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = collection()

    def forward(self, dense, *more, scale, power=1, **rest):
        pooled = self.ebc(rest["sparse"]).values().sum(1, keepdim=True)
        return (dense - more[0] * more[1] + rest["context"]["age"] + pooled) * scale**power


def mixed(batch):
    rest = {"sparse": kjt(random_bags(batch, batch)), "context": {"age": torch.rand(batch, 2)}}
    return tuple(torch.rand(3, batch, 2)), rest | {"scale": torch.rand(batch, 1), "power": 2}


def passing_on(function, wraps):
    def wrapper(self, *args, **kwargs):
        kwargs.pop("return_dict", None)
        return function(self, *args, **kwargs)

    return functools.wraps(function)(wrapper) if wraps else wrapper


class Decorated(Mixed):
    forward = passing_on(Mixed.forward, wraps=True)


class Hidden(Mixed):
    forward = passing_on(Mixed.forward, wraps=False)


ROOTS = {
    "plain": Mixed,
    "decorated": Decorated,
    "hidden": Hidden,
    "compiled": lambda: torch.compile(Mixed(), backend="eager"),
    "loaded": lambda: rowdelta.load(rowdelta.export(Mixed(), *mixed(3))),
}


@pytest.mark.parametrize(
    "root", [r if r == "plain" else pytest.param(r, marks=pytest.mark.slow) for r in ROOTS]
)
def test_every_kind_of_parameter_at_once(root):
    model = ROOTS[root]()
    exported = rowdelta.export(model, *mixed(4))
    for batch, rebuild in ((1, False), (6, root != "loaded")):
        args, kwargs = mixed(batch)
        answer = rowdelta.load(exported, rebuild=rebuild)(*args, **reverse(kwargs))
        with torch.compiler.set_stance("force_eager"):
            assert torch.equal(answer, model(*args, **kwargs))


FREE = {name: {0: Dim.DYNAMIC} for name in columns(1)}


@pytest.mark.parametrize(
    "shapes", [{"columns": FREE}, FREE, (FREE,), tuple(FREE.values())], ids=range(4)
)
def test_dynamic_shapes_by_parameter_or_by_keyword(shapes):
    model, request = Match(), columns(7)
    program = rowdelta.load(rowdelta.export(model, (), columns(4), dynamic_shapes=shapes))
    assert torch.equal(program(**request), model(**request))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50, 4)

    def forward(self, first, second, third=None, fourth=None):
        return self.items(first) - 2 * self.items(second) + 3 * self.items(fourth)


def test_positional_arguments_go_where_the_model_would_put_them():
    model, (a, b, c) = Named(), torch.randint(50, (3, 5))
    program = rowdelta.load(rowdelta.export(model, (), {"fourth": c, "second": b, "first": a}))
    assert torch.equal(program(a, b, fourth=c), model(a, b, fourth=c))
    with pytest.raises(rowdelta.ArgumentError, match=r"but got \['first', 'second', 'third'\]"):
        program(a, b, c)
    with pytest.raises(rowdelta.ExportError, match=r"does not fit forward\(first, .*'second'"):
        rowdelta.export(model, (a,))


def test_a_keyword_that_only_a_decorator_takes():
    class Popping(Named):
        forward = passing_on(Named.forward, wraps=True)

    model, (a, b, c) = Popping(), torch.randint(50, (3, 5))
    program = rowdelta.load(rowdelta.export(model, (a, b), {"fourth": c, "return_dict": False}))
    answer = program(a[:2], b[:2], fourth=c[:2], return_dict=False)
    assert torch.equal(answer, model(a, b, fourth=c)[:2])
