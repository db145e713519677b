"""Replicas that quantize a float log's tables themselves."""

import copy
import logging

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models import rankers
from tests.support.models.batches import DIM, ROWS, one
from tests.support.models.recommenders import ITEM, USER, Small, quantized
from tests.support.models.table_forms import FORMS, FormTrainer
from tests.support.oracles import read
from tests.support.rollouts import Squashed, batch, successor, trainer_of

DTYPES = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}


def opened(url, quantize, **options):
    device = torch.get_default_device()
    return rowdelta.Replica.open(url, device=device, quantize=quantize, **options)


def rounded(model, quantize):
    """A copy whose tables have been through FBGEMM's own quantization, and back."""
    model, bits = copy.deepcopy(model), {"int8": 8, "int4": 4}.get(quantize)
    kinds = nn.Embedding | nn.EmbeddingBag
    for weight in {module.weight for module in model.modules() if isinstance(module, kinds)}:
        values = weight.detach().cpu()
        if bits is not None:
            packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, bits)
            values = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, bits)
        weight.data.copy_(values if bits else values.half())
    return model


@pytest.mark.parametrize("name", FORMS)
def test_it_answers_as_the_model_does_on_quantized_rows(tmp_path, name):
    trainer = FormTrainer(name, tmp_path)
    for quantize in DTYPES if name in ("dlrm", "plain") else ["int8"]:
        replica = opened(tmp_path, quantize)
        before = replica(*trainer.inputs(trainer.steps + 1))
        assert trainer.publish() == replica.sync() and replica.audit() == []
        for inputs in (trainer.inputs(trainer.steps - 1), trainer.inputs(9, batch=7)):
            expected = rounded(trainer.model, quantize)(*inputs)
            torch.testing.assert_close(replica(*inputs), expected, atol=1e-5, rtol=1e-5)
        assert not torch.equal(before, replica(*trainer.inputs(trainer.steps - 1)))
        floats = [t for t in replica.target.state_dict().values() if t.is_floating_point()]
        assert not any(len(each) >= 32 for each in floats if each.dim() == 2)


@pytest.mark.host_only("TorchRec quantizes on the host")
@pytest.mark.parametrize("quantize", DTYPES)
def test_rows_are_torchrecs_own_bytes(tmp_path, quantize):
    (trainer := trainer_of(Small, tmp_path)).publish(3)
    replica, theirs = opened(tmp_path, quantize), quantized(trainer.model, DTYPES[quantize])
    for fqn in (USER, ITEM):
        expected = theirs.state_dict()[f"{fqn}.weight"]
        expected = getattr(expected, "elem", expected)  # int4 comes in a wrapper
        held = replica.target.get_parameter(f"{fqn}.weight").view(ROWS, -1)
        width = {"int8": 4 + DIM, "int4": 4 + DIM // 2, "fp16": 2 * DIM}[quantize]
        assert torch.equal(held[:, :width], expected[:, :width])
    torch.testing.assert_close(replica(batch()), theirs(batch()))


def test_capture_audits_and_rollouts_go_on(tmp_path):
    (trainer := trainer_of(Small, tmp_path)).publish(2)
    replica = opened(tmp_path, "int8")
    replica(one([1, 2], [3], [3, 4]))
    assert read(replica.target.tracker) == {USER: [1, 2], ITEM: [3, 4]}

    replica.target.get_parameter(f"{ITEM}.weight").data[-1] += 1
    assert replica.audit() == [ITEM] and replica.sync() == 2 and replica.audit() == []
    (trainer := successor(trainer, Squashed, tmp_path)).publish()
    assert replica.sync() == 3 and replica.audit() == []
    torch.testing.assert_close(replica(batch()), rounded(trainer.model, "int8")(batch()))


@pytest.mark.host_only("a GPU fails an assertion")
def test_an_id_out_of_range_is_an_error(tmp_path):
    trainer_of(Small, tmp_path).publish()
    replica = opened(tmp_path, "int4")
    for bad in (ROWS, -1):
        with pytest.raises((IndexError, RuntimeError), match="range"):
            replica(one([bad]))


@pytest.mark.host_only("a shared directory is on the host")
def test_a_shared_directory_holds_one_form(tmp_path):
    (trainer := trainer_of(Small, tmp_path / "log")).publish()
    first, second = (opened(tmp_path / "log", "int8", shared=tmp_path / "dir") for _ in range(2))
    assert trainer.publish() == first.sync() and second.audit() == []
    torch.testing.assert_close(second(batch()), rounded(trainer.model, "int8")(batch()))
    with pytest.raises(rowdelta.ArgumentError, match="quantize='int8', and not quantize=None"):
        opened(tmp_path / "log", None, shared=tmp_path / "dir")


class Widths(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(600, dim) for dim in (1, 3, 6, 34))
        self.halves = nn.Embedding(600, 2, dtype=torch.bfloat16)

    def forward(self, ids):
        return torch.cat([*(bag(ids[:, :1]) for bag in self.bags), self.halves(ids[:, 0])], dim=1)


def test_tables_may_have_any_width_and_dtype(tmp_path):
    model, ids = Widths(), rankers.ids()
    rankers.publish(model, tmp_path, program=rowdelta.export(model, (ids,)))
    for quantize, steps in [("int8", 255), ("int4", 15), ("fp16", 1000)]:
        replica = opened(tmp_path, quantize)
        error = (replica(ids) - model(ids)).abs().max()
        assert 0 < error < 4 / steps and replica.audit() == []  # half a step, in a range below 8


class Scoring(rankers.Ranker):
    def forward(self, ids):
        return self.items(ids) @ self.items.weight.T


def test_a_table_that_is_read_whole_stays_float(tmp_path, monkeypatch):
    model, warnings = Scoring(), []
    monkeypatch.setattr(
        logging.Logger, "warning", lambda _, text, *args: warnings.append(text % args)
    )
    rankers.publish(model, tmp_path, program=rowdelta.export(model, (rankers.ids(),)))
    torch.testing.assert_close(opened(tmp_path, "int8")(rankers.ids()), model(rankers.ids()))
    assert any("'items' is held whole" in each for each in warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "'int8', 'int4' or 'fp16', not 'int3'"),
        ({"quantize": torch.qint8}, "not torch.qint8"),
        ({"quantize": "int8", "mode": "embedding"}, "mode must be 'id_only'"),
        ({"cache_bytes": 5}, "pass row_store= too"),
        ({"row_store": "redis://127.0.0.1:1", "shared": "x"}, "not both"),
    ],
)
def test_options_are_checked_before_the_log_is_read(tmp_path, options, message):
    with pytest.raises(rowdelta.ArgumentError, match=message):
        rowdelta.Replica.open(tmp_path / "none", **options)
