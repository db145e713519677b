"""An argument that is no tensor must stay as it was at export, even if it is NaN."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.serve.core.model import InferenceModel
from tests.support.models.inference_requests import dense
from tests.support.serving import infer

pytestmark = pytest.mark.host_only("constants are compared on the host")


class Filling(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.missing, self.bounds = nn.Embedding(10, 2), math.nan, [math.nan, math.inf]

    def forward(self, ids, unknown, options):
        rows, (low, high) = self.items(ids), options["bounds"]
        rows = rows.clamp(low, min(high, self.bounds[1])).masked_fill(
            ids[:, None] == 1, self.missing
        )
        rows = rows.masked_fill(ids[:, None] == 0, unknown).copysign(options["sign"])
        return rows.nan_to_num(options["fill"][0]), high


def call(unknown=math.nan, low=-math.inf, sign=-0.0):
    options = {"bounds": (low, math.inf), "sign": sign, "fill": [float("nan")]}
    return torch.arange(4), unknown, options


def check(program, model):
    for unknown in (float("nan"), np.float32("nan")):
        torch.testing.assert_close(program(*call(unknown)), model(*call()), equal_nan=True)
    for name, value in (("unknown", 0.0), ("unknown", None), ("low", math.inf), ("sign", 0.0)):
        with pytest.raises(rowdelta.ArgumentError, match="at export, and cannot change"):
            program(*call(**{name: value}))


def test_in_a_file_a_log_and_a_server(tmp_path):
    model = Filling()
    exported = rowdelta.export(model, call())
    rowdelta.save(exported, tmp_path / "model.pt2")
    check(rowdelta.load(tmp_path / "model.pt2"), model)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path / "log", program=exported) as publisher:
        model.missing = float("nan")  # another object
        publisher.publish()
        model.missing = 0.0
        with pytest.raises(rowdelta.ExportError, match="'missing' has another value"):
            publisher.publish()
        model.missing = math.nan
    replica = rowdelta.Replica.open(tmp_path / "log")
    check(replica, model)
    outputs = infer(InferenceModel(replica, trusts_ids=False), [dense("ids", torch.arange(4))])
    torch.testing.assert_close(outputs["output.0"], model(*call())[0], equal_nan=True)


def test_an_example_with_a_numpy_float_can_be_saved(tmp_path):
    model = Filling()
    rowdelta.save(rowdelta.export(model, call(np.float64("nan"))), tmp_path / "model.pt2")
    check(rowdelta.load(tmp_path / "model.pt2"), model)


class Rebuildable(Filling):
    def __init__(self, missing=math.nan):
        super().__init__()
        self.missing = missing


def test_in_the_settings_and_the_call_of_a_rebuilt_module(tmp_path):
    rowdelta.register_serializer(Rebuildable, lambda m: [m.missing], lambda cls, s, _: cls(*s))
    model = nn.ModuleDict({"inner": Rebuildable()})
    rowdelta.save(rowdelta.export(model, call(), method="inner"), tmp_path / "model.pt2")
    program = rowdelta.load(tmp_path / "model.pt2", rebuild=True)
    assert isinstance(program.inner, Rebuildable)
    check(program, model.inner)


@pytest.mark.slow
def test_in_a_compiled_package(tmp_path):
    model = Filling()
    rowdelta.aot_compile(model, call(), tmp_path / "model.pt2", entry_points=False)
    check(rowdelta.aot_load(tmp_path / "model.pt2"), model)
