"""A program, and a replica's own target, answer as the model does in eval mode."""

import copy

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.ir.passes import training_ops
from tests.support.models.rankers import Ranker, ids, opened, publish
from tests.support.models.trainer import synced

pytestmark = pytest.mark.host_only("a mode is the same on any device")


class Noisy(nn.Module):
    """Its mode is more than a flag."""

    noise = 1.0

    def train(self, mode=True):
        self.noise = float(mode)
        return super().train(mode)

    def forward(self, rows):
        return rows + self.noise * torch.randn_like(rows)


class Adapted(nn.Linear):
    """It merges an adapter into its weight in eval mode."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "attention": lambda: nn.TransformerEncoderLayer(8, 1, 4, dropout=0.5),
}


def modes(model):
    return [module.training for module in model.modules()]


@pytest.mark.parametrize("layer", [*LAYERS.values(), Noisy], ids=[*LAYERS, "own train"])
def test_both_kinds_of_replica_serve_a_model_that_was_left_in_training_mode(layer, tmp_path):
    model = Ranker(layer())
    model.head.eval()
    rowdelta.track(model)
    before = modes(model)
    publish(model, tmp_path, program=rowdelta.export(model, (ids(),)))
    assert modes(model) == before
    eager = synced(tmp_path, Ranker(layer()))
    assert eager.target.training  # a sync alone may be restoring a trainer
    answers = opened(tmp_path)(ids()), eager(ids()), eager.target.train() and eager(ids())
    assert not torch.allclose(model(ids()), answers[0])
    model.load_state_dict(eager.target.state_dict())  # that call has moved batch norm's statistics
    for answer in answers:
        torch.testing.assert_close(answer, model.eval()(ids()))


def test_a_failed_export_restores_the_modes():
    model = Ranker(Noisy())
    with pytest.raises(rowdelta.ExportError):
        rowdelta.export(model, (torch.ones(2, 2),))
    assert all(modes(model)) and model.middle.noise == 1


def test_training_mode_can_be_asked_for(tmp_path):
    model = Ranker(nn.Dropout(0.5))
    publish(model, tmp_path, program=rowdelta.export(model, (ids(),), training=True))
    replica = opened(tmp_path)
    assert not torch.equal(replica(ids()), replica(ids()))


@pytest.mark.parametrize("name", LAYERS)
def test_a_plain_export_in_training_mode_is_not_stored(name, tmp_path, monkeypatch):
    rowdelta.track(model := Ranker(LAYERS[name]()))
    program = torch.export.export(model, (ids(),))
    with pytest.raises(rowdelta.ExportError, match=r"training mode.* in 'middle"):
        rowdelta.save(program, tmp_path / "model.pt2")
    with pytest.raises(rowdelta.ExportError, match="training mode"):
        publish(model, tmp_path / "log", program=program)

    # An earlier release stored such programs, and they are served in eval mode.
    monkeypatch.setattr(training_ops, "check_intended", lambda *_: None)
    publish(model, tmp_path / "log", program=program)
    expected = model.eval()(ids())
    torch.testing.assert_close(opened(tmp_path / "log")(ids()), expected)
    torch.testing.assert_close(rowdelta.load(program).eval()(ids()), expected)
    with pytest.raises(rowdelta.ArgumentError, match="traced in training mode"):
        synced(tmp_path / "log", program.module())(ids())


def test_the_module_of_a_plain_export_has_no_mode_to_set(tmp_path):
    publish(model := Ranker(nn.Dropout(0.5)).eval(), tmp_path)
    target = torch.export.export(copy.deepcopy(model), (ids(),)).module()
    assert torch.equal(synced(tmp_path, target)(ids()), model(ids()))


def test_such_a_module_follows_commits_beside_one_with_a_train_of_its_own(tmp_path):
    def new(middle):
        return Ranker(nn.Sequential(middle, Noisy()))

    exported = torch.export.export(nn.Tanh(), (torch.zeros(len(ids()), 8),)).module()
    replica = rowdelta.Replica(new(exported), tmp_path)
    for _ in range(2):
        publish(model := new(nn.Tanh()).eval(), tmp_path)
        replica.sync()
        assert torch.equal(replica(ids()), model(ids()))


def test_a_layer_whose_eval_rewrites_its_weight_is_refused(tmp_path):
    model = Ranker(Adapted(8, 8))
    weight = model.middle.weight.detach().clone()
    with pytest.raises(rowdelta.ArgumentError, match=r"eval\(\) rewrites 'middle.weight'"):
        rowdelta.export(model, (ids(),))
    assert all(modes(model)) and torch.allclose(model.middle.weight, weight, atol=1e-6)
    publish(model, tmp_path)
    replica = synced(tmp_path, Ranker(Adapted(8, 8)))
    for _ in range(2):
        with pytest.raises(rowdelta.ArgumentError, match="rewrites"):
            replica(ids())
