"""A replica answers only from a state that was published, in full, and never from an older one."""

import pytest
import torch

import rowdelta
from rowdelta.delta import update
from rowdelta.log.format.records import data_name
from rowdelta.log.storage.log import Log
from tests.support.models.batches import kjt, one, random_bags
from tests.support.models.inference import Served
from tests.support.models.recommenders import USER, Small, quantized
from tests.support.models.trainer import Trainer, synced
from tests.support.oracles import same_state, state, train
from tests.support.rollouts import serves, trainer_of


def test_no_answer_before_the_first_commit(tmp_path):
    replica = synced(tmp_path)
    with pytest.raises(rowdelta.StreamError, match=r"no commit.*serve_initial_weights=True"):
        replica(one([1]))
    with pytest.raises(rowdelta.StreamError, match="no commit"), replica.pinned():
        pass
    told = synced(tmp_path, serve_initial_weights=True)
    assert torch.equal(told(one([1])), told.target(one([1])))

    (trainer := Trainer(tmp_path)).publish()
    assert replica.sync() == 1 and torch.equal(replica(one([1])), trainer.model(one([1])))
    replica.target = Small()
    with pytest.raises(rowdelta.StreamError, match="no commit"):
        replica(one([1]))


def seqs_served_during(action, replica, monkeypatch):
    """Each commit is noted once it is visible."""
    seen, note = [], type(replica._served.counters).note_commits

    def note_and_look(counters, commits):
        seen.append(replica.position.seq)
        note(counters, commits)

    with monkeypatch.context() as patch:
        patch.setattr(type(replica._served.counters), "note_commits", note_and_look)
        action()
    return seen


@pytest.mark.host_only("shared tables are on the host")
def test_a_shared_directory_is_repaired_at_its_position(tmp_path, monkeypatch):
    (trainer := trainer_of(Small, tmp_path / "log")).publish(5)
    replica = rowdelta.Replica.open(tmp_path / "log", shared=tmp_path / "shared")

    def damage():
        replica.target.get_parameter(f"{USER}.weight").data[7] += 1
        assert replica.audit() == [USER]

    damage()
    trainer.publish(2)
    assert seqs_served_during(replica.sync, replica, monkeypatch) == [5, 6, 7]
    assert serves(replica, trainer) and replica.audit() == []

    damage()
    log = Log.at(tmp_path / "log")
    log.store.remove(data_name(log.record(3).files[0]))
    with pytest.raises(rowdelta.FormatError, match="missing"):
        replica.sync()
    assert replica.position.seq == 7
    assert trainer.publish(snapshot=True) == replica.sync() and replica.audit() == []


def test_a_target_that_has_lost_its_state_comes_back_at_its_position(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish(4)
    replica = synced(tmp_path)
    replica.target.load_state_dict(Small().state_dict())
    trainer.publish()
    assert seqs_served_during(replica.sync, replica, monkeypatch) == [4, 5]
    assert trainer.is_served_by(replica)


NARROW = {
    "float16": lambda: Small().half(),
    "quantized float16": lambda: quantized(Small(), torch.float16),
    "int8": lambda: quantized(Small(), torch.qint8),
}


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("target", NARROW)
def test_a_row_that_overflows_the_target_changes_nothing(target, in_batches, tmp_path, monkeypatch):
    if in_batches:
        monkeypatch.setattr(update, "DEVICE_BATCH_BYTES", 1)
    (trainer := Trainer(tmp_path, file_bytes=300)).publish()
    replica = synced(tmp_path, NARROW[target]())
    before = state(replica.target)
    trainer.weight(USER)[-1] = -1e6
    trainer.publish(snapshot=True)
    with pytest.raises(rowdelta.DeltaError, match=f"{USER}.*overflows float16"):
        replica.sync()
    with pytest.raises(rowdelta.DeltaError, match="overflows"):
        rowdelta.apply_delta(NARROW[target](), trainer.tracker.get_delta())
    assert replica.position.seq == 1 and same_state(replica.target, before)
    replica.target = Small()
    assert replica.sync() == 2 and trainer.is_served_by(replica)


@pytest.mark.parametrize(("value", "dtype"), [(1e6, torch.float16), (2**40, torch.int32)])
def test_a_dense_tensor_that_overflows_the_target(value, dtype, tmp_path):
    model, target = Small(), Small()
    model.register_buffer("total", torch.tensor([1, value]))
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    target.register_buffer("total", torch.zeros(2, dtype=dtype))
    target.register_buffer("mask", torch.zeros(1, dtype=torch.float16))
    (trainer := Trainer(tmp_path, model=model)).publish()
    with pytest.raises(rowdelta.DeltaError, match=r"'total' holds 1.*overflows"):
        synced(tmp_path, target)
    model.total[1] = 7
    assert trainer.publish(snapshot=True) == synced(tmp_path, target).position.seq
    assert target.total.tolist() == [1, 7] and target.mask.item() == -torch.inf


def test_allow_nonfinite_lets_no_finite_value_become_infinite(tmp_path):
    (trainer := Trainer(tmp_path, wire="fp16", allow_nonfinite=True)).publish()
    trainer.weight(USER)[3] = 1e6
    with pytest.raises(rowdelta.DeltaError, match="overflows float16"):
        trainer.publish_as_is()


@pytest.mark.host_only("torch's own file")
def test_a_parameter_that_torch_has_saved_twice(tmp_path):
    model, features = Served("processed"), kjt(random_bags(0))
    tracker, frozen, whole = rowdelta.track(model), tmp_path / "frozen.pt2", tmp_path / "whole.pt2"
    exported = torch.export.export(model, (features,))
    exported.example_inputs = None
    torch.export.save(exported, frozen)
    loaded = rowdelta.load(frozen)
    assert torch.equal(loaded(features), model(features))
    with pytest.raises(rowdelta.DeltaError, match=r"a copy of .*position_weights.*rowdelta.save"):
        rowdelta.Replica(loaded, tmp_path / "log")
    with pytest.raises(rowdelta.ExportError, match=r"a copy of .*position_weights"):
        rowdelta.Publisher(tracker, tmp_path / "log", program=frozen)

    rowdelta.save(exported, whole)
    before = model(features)
    train(model, torch.optim.SGD(model.parameters(), 0.1), features)
    rowdelta.apply_delta(loaded := rowdelta.load(whole), tracker.get_delta())
    assert torch.equal(loaded(features), model(features)) and not torch.equal(
        model(features), before
    )
