"""Dense state that changes its form is shipped or refused, and so is one that has diverged."""

import copy

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models.batches import DIM, ROWS
from tests.support.models.recommenders import USER, Small
from tests.support.models.trainer import synced
from tests.support.oracles import same_state


def new():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    model.register_buffer("shift", None)
    model.register_buffer("scale", torch.ones(1))
    return model


CHANGES = {
    "shift": lambda model: setattr(model, "shift", torch.ones(2)),
    "scale": lambda model: model.scale.resize_(2).fill_(3),
    "1.bias": lambda model: setattr(model[1], "bias", None),
    "0.gain": lambda model: model[0].register_parameter("gain", nn.Parameter(torch.ones(1))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_publish_is_refused(name, tmp_path):
    model = new()
    tracker, first = rowdelta.track(model), copy.deepcopy(model.state_dict())
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
        CHANGES[name](model)
        for snapshot in (False, True):
            with pytest.raises(rowdelta.TrackingError, match=f"'{name}'.*new Publisher"):
                publisher.publish(snapshot=snapshot)
    replica = synced(tmp_path, new())
    assert same_state(replica.target, first)

    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
    with pytest.raises(rowdelta.DeltaError, match=name):
        replica.sync()
    CHANGES[name](replica.target)
    assert replica.sync() == 2 and same_state(replica.target, model) and replica.audit() == []


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_the_first_publish_or_a_read_is_shipped(name, tmp_path):
    model, target = new(), new()
    tracker = rowdelta.track(model)
    tracker.get_delta()
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        CHANGES[name](model)
        publisher.publish()
    tracker.mark("0")
    delta = tracker.get_delta()
    with pytest.raises(rowdelta.DeltaError, match=name):
        rowdelta.apply_delta(target, delta)
    CHANGES[name](target)
    rowdelta.apply_delta(target, delta)
    assert same_state(target, model) and same_state(synced(tmp_path, target).target, model)


def test_a_lazy_module_that_runs_before_the_first_publish(tmp_path):
    model = nn.Sequential(nn.Embedding(10, 4), nn.LazyLinear(2))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        with pytest.raises(rowdelta.TrackingError, match=r"'1\.(weight|bias)'.*run the model"):
            publisher.publish()
        model(torch.tensor([1]))
        publisher.publish()
    assert same_state(synced(tmp_path, new()[:]).target, model)


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_parameter_that_diverges_is_refused(bad, is_frozen, tmp_path):
    model = new()
    model[1].weight.requires_grad_(not is_frozen)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        model[1].weight.data[0, 0] = bad
        with pytest.raises(rowdelta.DeltaError, match=r"'1\.weight' holds.*allow_nonfinite"):
            publisher.publish()
        model[1].weight.data[0, 0] = 1
        assert publisher.publish() == 2
    assert same_state(synced(tmp_path, new()).target, model)


def test_masks_and_odd_dtypes_are_published(tmp_path):
    def odd():
        model = new()
        model.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        model.register_buffer("minimum", torch.tensor(torch.inf))
        model.register_buffer("flags", torch.rand(3) < 0.5)
        model.register_buffer("none", torch.empty(0, 2))
        model.register_buffer("strided", torch.randint(99, (4, 6))[::2, ::3].T)
        return model

    model = odd()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        model.scale.fill_(-torch.inf)
        publisher.publish()
    replica = synced(tmp_path, odd())
    assert same_state(replica.target, model) and replica.audit() == []
    assert not rowdelta.verify(tmp_path).problems


def test_a_table_that_gets_wider_is_refused(tmp_path):
    model = Small()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        model.get_submodule(USER).weight = nn.Parameter(torch.ones(ROWS, 2 * DIM))
        with pytest.raises(rowdelta.TrackingError, match=f"{USER}.*resized"):
            publisher.publish(snapshot=True)


def test_a_buffer_inside_a_collections_table_is_shipped(tmp_path):
    model, target = Small(), Small()
    for each in (model, target):
        each.get_submodule(USER).register_buffer("counts", torch.rand(3))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
    assert same_state(synced(tmp_path, target).target, model)
