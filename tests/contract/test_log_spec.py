"""ir/log.md is enough to write a reader: one that shares no code with rowdelta agrees with it."""

import ast
import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import rowdelta
from tests.support import stranger
from tests.support.golden import RELEASES
from tests.support.models import collisions
from tests.support.models.recommenders import ITEM, Small
from tests.support.models.restarts import adagrad_run
from tests.support.models.trainer import Trainer, synced


def as_lists(state):
    return {name: tensor.tolist() for name, tensor in state.items()}


def test_the_reader_is_a_stranger():
    imported = set()
    for node in ast.walk(ast.parse(Path(stranger.__file__).read_text())):
        assert not isinstance(node, ast.ImportFrom)
        if isinstance(node, ast.Import):
            imported.update(alias.name.partition(".")[0] for alias in node.names)
    assert imported == {
        "base64",
        "json",
        "re",
        "struct",
        "urllib",
        "safetensors",
        "torch",
        "xxhash",
    }


@pytest.mark.filterwarnings("ignore:.*rollback")
@pytest.mark.parametrize(
    ("wire", "dtype"), [("exact", torch.float64), ("fp16", torch.float32), ("int8", torch.bfloat16)]
)
def test_it_follows_deltas_restarts_rollbacks_and_channels(wire, dtype, tmp_path):
    def new_model():
        model = Small()
        model.ebc.to(dtype)
        model.register_buffer('é"\\\n\x1f\x7f\U0001f600', torch.arange(3))
        model.register_buffer("\uffff", torch.tensor(True))
        return model

    def check(*kinds, goal=None):
        assert reader.sync(goal) == list(kinds) and replica.sync(to=goal) == reader.position[1]
        assert reader.state_dict() == as_lists(replica.target.state_dict())

    options = {"wire": wire, "file_bytes": 700, "snapshot_every": 3}
    reader, replica = stranger.Reader(tmp_path), rowdelta.Replica(new_model(), tmp_path)
    (trainer := Trainer(tmp_path, model=new_model(), **options)).publish(2)
    check("snapshot", "delta")
    restored = new_model()
    restored.load_state_dict(trainer.states[1])
    trainer.publish()
    Trainer(tmp_path, model=restored, resume=True, **options).publish(2, metadata={"step": 1})
    check("delta", "delta", "delta")
    assert reader.commit["metadata"] == {"step": 1}

    rowdelta.promote(tmp_path, 2, "can/ary é")
    rowdelta.rollback(tmp_path, 3)
    rowdelta.compact(tmp_path)
    check("snapshot")
    check("snapshot", "delta", goal=reader.channel("can/ary é"))


def test_managed_collision(tmp_path):
    model = collisions.Managed(collisions.mch())
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        for step in range(4):
            model(collisions.features(collisions.traffic(step)))
            publisher.publish()
    (reader := stranger.Reader(tmp_path)).sync()
    state = {key.rpartition(".")[2]: tensor for key, tensor in model.state_dict().items()}
    (owners,) = reader.raw_ids.values()
    assert torch.equal(owners[state["_mch_remapped_ids_mapping"]], state["_mch_sorted_raw_ids"])


def test_training_state(tmp_path):
    (run := adagrad_run()).publish_steps(tmp_path, 5, snapshot_every=3, file_bytes=700)
    for goal in (3, 6):
        (reader := stranger.Reader(tmp_path)).sync(goal)
        assert reader.entry("loader/state_dict") == {"next": goal - 1}
    assert reader.state_dict() == as_lists(run.model.state_dict())
    of_table = run.optimizer.state[run.model.get_parameter(f"{ITEM}.weight")]
    assert reader.state_tables[f"optimizer/{ITEM}/sum"].tolist() == of_table["sum"].tolist()
    of_head = as_lists(run.optimizer.state[run.model.head.weight])
    assert reader.entry("optimizer/state/head.weight")["state"] == of_head
    assert reader.entry(f"optimizer/group/{ITEM}")["settings"]["lr"] == 0.1


def test_it_would_notice_a_wrong_value(tmp_path):
    with rowdelta.Publisher(rowdelta.track(nn.Embedding(3, 2)), tmp_path) as publisher:
        publisher.publish()
    (reader := stranger.Reader(tmp_path)).sync()
    reader.tables[""][1, 1] *= -1
    with pytest.raises(AssertionError):
        reader.check()


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_golden_log_is_read_and_continued(release, tmp_path):
    log = shutil.copytree(release / "log", tmp_path / "log")
    (reader := stranger.Reader(log)).sync()
    expected = json.loads((release / "expected.json").read_text())["final_state"]
    assert reader.state_dict() == expected

    replica = synced(log, rowdelta.load(release / "model.pt2"))
    model = copy.deepcopy(replica.target)
    model.get_parameter("ebc.embedding_bags.user.weight").data[2] += 1
    with rowdelta.Publisher(model.tracker, log, resume=True) as publisher:
        publisher.publish()
    assert publisher.rows_published == 1 and reader.sync() == ["delta"] and replica.sync() == 5
    assert reader.state_dict() == as_lists(model.state_dict()) != expected
    assert replica.audit() == [] and not rowdelta.verify(log).problems
