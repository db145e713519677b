"""Errors call an input what the user calls it."""

import collections
import dataclasses
import re

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import rowdelta
from rowdelta.ir.inputs.signature import Signature
from tests.support.models.batches import kjt, one, random_bags
from tests.support.models.recommenders import Small, collection

pytestmark = pytest.mark.host_only("it tests messages")

Span = collections.namedtuple("Span", ["start", "end"])
pytree._register_namedtuple(Span, serialized_type_name="tests.Span")


@dataclasses.dataclass
class Context:
    age: torch.Tensor | None = None
    hour: torch.Tensor | None = None


torch.export.register_dataclass(Context, serialized_type_name="tests.Context")


class Everything(Small):
    def forward(self, features, x, pair, span, *, context):
        dense = x["seq"] + x[7] + pair[0] - pair[1] + span.start * span.end + context.age
        return super().forward(features).sum() + dense


def inputs():
    a, b, c, d, e, f, g = torch.arange(14.0).view(7, 2).unbind()
    x = collections.defaultdict(list, {"seq": a, 7: b})
    fields = {"x": x, "pair": [c, d], "span": Span(e, f), "context": Context(age=g)}
    return {"features": kjt(random_bags(0)), **fields}


@pytest.fixture(scope="module")
def exported():
    *args, context = inputs().values()
    return rowdelta.export(Everything(), args, {"context": context})


def test_each_leaf_has_a_name(exported):
    signature = Signature.of(exported, None)
    names = signature.input_names()
    assert len(names) == len(signature.slots)
    assert [name for name, slot in zip(names, signature.slots, strict=True) if slot.dtype] == [
        *("features.values()", "features.lengths()", "x['seq']", "x[7]", "pair[0]", "pair[1]"),
        *("span.start", "span.end", "context.age"),
    ]


def test_errors_use_those_names(exported):
    program, good, bad = rowdelta.load(exported), torch.ones(2), torch.ones(2, 2)
    for change, message in [
        ({"x": {7: good, "seq": bad}}, "x['seq'] must be"),
        ({"pair": [good, bad]}, "pair[1] must be"),
        ({"span": Span(good, bad)}, "span.end must be"),
        ({"context": Context(age=bad)}, "context.age must be"),
        ({"context": Context(hour=good)}, "context.hour was None at export"),
        ({"x": {7: good, "seq": torch.ones(3)}}, "x['seq'] has a batch of 3"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=re.escape(message)) as caught:
            program(**inputs() | change)
        assert "L[" not in str(caught.value)


def test_a_guard_names_the_batch_of_a_jagged_tensor():
    class Scaled(Small):
        def forward(self, features, scale):
            return super().forward(features) + scale

    program = rowdelta.load(rowdelta.export(Scaled(), (kjt(random_bags(0)), torch.ones(4, 1))))
    with pytest.raises(rowdelta.ArgumentError, match="features has a batch of 4"):
        program(kjt(random_bags(0)), torch.ones(3, 1))


def test_a_model_that_was_rebuilt_whole_names_its_inputs():
    class Whole(nn.Module):
        def __init__(self, ebc):
            super().__init__()
            self.ebc = ebc

        def forward(self, x):
            return self.ebc(x["sparse"]).values()

    rowdelta.register_serializer(Whole, lambda _: {}, lambda cls, _, parts: cls(parts["ebc"]))
    exported = rowdelta.export(Whole(collection()), ({"sparse": one([1])},))
    with pytest.raises(rowdelta.ArgumentError, match=re.escape("x['sparse'] has 2 bags")):
        rowdelta.load(exported, rebuild=True)({"sparse": kjt({"a": [[1]], "b": [[2]], "c": []})})
