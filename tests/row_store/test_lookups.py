"""Each kind of lookup, on rows from a store. These also run on a device."""

import pytest
import torch

import rowdelta
from tests.support.models.recommenders import Small
from tests.support.models.table_forms import FORMS, FormTrainer
from tests.support.oracles import read
from tests.support.rollouts import trainer_of
from tests.support.row_stores import (
    every_row,
    follower_of,
    replica_of,
)


def metrics(replica):
    return replica.metrics().row_store


@pytest.mark.parametrize("name", FORMS)
def test_it_answers_and_captures_as_a_replica_in_memory_does(tmp_path, store, name):
    trainer, follower = FormTrainer(name, tmp_path), follower_of(tmp_path, store)
    follower.sync()
    remote = replica_of(tmp_path, store)
    local = rowdelta.Replica.open(tmp_path, device=torch.get_default_device())
    for follows in (False, True):
        assert trainer.publish() == remote.sync() == local.sync()
        if follows:
            follower.sync()
            remote.sync()
        for inputs in (trainer.inputs(trainer.steps), trainer.inputs(9, batch=7)):
            torch.testing.assert_close(remote(*inputs), trainer.model(*inputs))
            local(*inputs)
        assert remote.audit() == [] and bool(metrics(remote).pinned_rows) != follows
    assert remote.metrics().features == local.metrics().features != {}
    assert read(remote.target.tracker) == read(local.target.tracker)
    floats = [t for t in remote.target.state_dict().values() if t.is_floating_point()]
    assert not any(len(each) >= 32 for each in floats if each.dim() == 2)
    trips = {"plain": 2}.get(name, 1)  # there, one table's ids come from another
    assert 0 < metrics(remote).fetches.count <= 4 * trips


@pytest.mark.parametrize("in_store", [None, "int8"])
def test_quantize_gives_the_same_rows_wherever_it_is_done(tmp_path, store, in_store):
    (trainer := trainer_of(Small, tmp_path)).publish()
    (follower := follower_of(tmp_path, store, quantize=in_store)).sync()
    remote = replica_of(tmp_path, store, quantize="int8")
    local = rowdelta.Replica.open(tmp_path, device=torch.get_default_device(), quantize="int8")
    for step in (trainer.publish, follower.sync):
        step()
        assert remote.sync() == local.sync() and remote.audit() == []
        assert torch.equal(remote(every_row()), local(every_row()))
    assert not torch.allclose(remote(every_row()), trainer.model(every_row()), atol=1e-6)
