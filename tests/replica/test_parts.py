"""A replica of a part of the trainer's model, or of all of it under other names."""

import pickle

import pytest
import torch
from torch import nn
from torchrec.models.dlrm import DLRMTrain

import rowdelta
from tests.support.models.batches import DIM, request
from tests.support.models.recommenders import MODELS
from tests.support.models.towers import Tower, TwoTowers, data_bytes, fetched
from tests.support.models.trainer import Trainer, synced
from tests.support.oracles import same_state, train

QUERY_TOWER = {"rename": {"query.": ""}, "subset": True}


def test_a_dlrm_follows_a_dlrm_train(tmp_path):
    model = DLRMTrain(MODELS["dlrm"]())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    replica = rowdelta.Replica(MODELS["dlrm"](), tmp_path, rename={"model.": ""})
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        for step in range(3):
            train(model.model, optimizer, *request(step)[0])
            publisher.publish()
            publisher.flush()
            assert replica.sync() == step + 1 and same_state(replica.target, model.model)
    assert replica.audit() == []
    with pytest.raises(rowdelta.DeltaError, match=r"fits with rename=\{'model\.': ''\}\.$"):
        synced(tmp_path, MODELS["dlrm"]())
    with pytest.raises(rowdelta.DeltaError, match=r"fits with rename=\{'model\.': '0\.'\}"):
        synced(tmp_path, nn.Sequential(MODELS["dlrm"]()), rename={"modle.": "0."})


def test_a_tower_fetches_nothing_of_the_other(url, monkeypatch):
    items = 5000
    (trainer := Trainer(url, model=TwoTowers(items))).publish(2)
    reads = fetched(monkeypatch, url)
    replica = synced(url, Tower("user"), **QUERY_TOWER)
    trainer.publish(2)
    assert replica.sync() == 4 and same_state(replica.target, trainer.model.query)

    table = "ebc.embedding_bags.t"
    replica.target.get_parameter(f"{table}.weight").data[3] = 0
    assert replica.audit() == [table]
    replica.sync()
    assert same_state(replica.target, trainer.model.query) and replica.audit() == []
    assert 0 < data_bytes(reads) < items * DIM * 4 / 8


def test_a_position_counts_only_under_the_rename_that_led_to_it(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path, model=TwoTowers())).publish(2)
    tower = pickle.loads(pickle.dumps(synced(tmp_path, Tower("user"), **QUERY_TOWER).target))
    trainer.publish()
    reads = fetched(monkeypatch, tmp_path)
    replica = synced(tmp_path, tower, **QUERY_TOWER)
    assert same_state(tower, trainer.model.query)
    assert {int(name[5:25]) for name, _ in reads if name.startswith("data/")} == {3}
    assert replica.audit() == []
    synced(tmp_path, tower, rename={"item.": ""}, subset=True)
    assert same_state(tower, trainer.model.item)


def test_a_table_that_is_the_whole_target(tmp_path):
    (trainer := Trainer(tmp_path, model=TwoTowers())).publish(2)
    rename = {"item.ebc.embedding_bags.t.": ""}
    target = synced(
        tmp_path, nn.EmbeddingBag(50, DIM, mode="sum"), rename=rename, subset=True
    ).target
    assert torch.equal(target.weight, trainer.model.item.ebc.embedding_bags["t"].weight)


def test_refusals(tmp_path):
    Trainer(tmp_path, model=TwoTowers()).publish()
    larger, lone = Tower("user"), TwoTowers()
    larger.bias = nn.Parameter(torch.zeros(1))
    del lone.item
    both = r"'item\.': ''\} and subset=True.*'query\.': ''|'query\.': ''\} and subset=True.*'item"
    for target, options, words in [
        (Tower("user"), {}, both),
        (lone, {}, r"fits with subset=True\."),
        (TwoTowers(), {"rename": {"query.": "q."}}, "fits without rename"),
        (larger, QUERY_TOWER, "only the target has the tensor 'bias'"),
        (larger, {"rename": {"q.": ""}, "subset": True}, "begins with rename's 'q.'"),
        (Tower("user", 60), QUERY_TOWER, r"is \(50, 8\), but \(60, 8\) in the target"),
        (larger, {"rename": {"query.": "", "item.": ""}, "subset": True}, "rename gives both"),
    ]:
        with pytest.raises(rowdelta.DeltaError, match=words):
            synced(tmp_path, target, **options)
    for name, value in [
        ("rename", "a."),
        ("rename", {1: ""}),
        ("rename", {"": None}),
        ("subset", "no"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=name):
            rowdelta.Replica(lone, tmp_path, **{name: value})
