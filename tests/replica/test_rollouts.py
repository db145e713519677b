"""``Replica.open``: a URL is enough, and a new program takes over between two requests."""

import gc
import threading
import weakref

import pytest
import torch

import rowdelta
from rowdelta.delta.update import BulkLoad
from rowdelta.log.format.records import data_name, program_name
from rowdelta.log.storage.log import Log
from tests.support.models.batches import one
from tests.support.models.recommenders import USER, Small
from tests.support.models.towers import Tower, TwoTowers, data_bytes, fetched
from tests.support.models.trainer import Trainer
from tests.support.oracles import same_state
from tests.support.processes import on_this_device, wait_until
from tests.support.rollouts import Narrow, Squashed, batch, program_of, serves, trainer_of


def opened(url, *args, **options):
    return rowdelta.Replica.open(url, *args, device=torch.get_default_device(), **options)


def test_a_cold_start_reads_the_weights_once(url, monkeypatch):
    (trainer := trainer_of(Small, url, file_bytes=1000)).publish(3, metadata={"step": 3})
    reads = fetched(monkeypatch, url)
    replica = opened(url)
    files = [name for name, _ in reads if name.startswith(("data/", "programs/"))]
    assert len(files) == len(set(files)) and data_bytes(reads) == trainer.publisher.bytes_published
    assert trainer.is_served_by(replica) and serves(replica, trainer) and replica.audit() == []
    assert replica.status.ready and replica.status.metadata == {"step": 3}
    with pytest.raises(rowdelta.ArgumentError, match="takes its targets from the log"):
        replica.target = Small()


def test_rollouts_and_rollbacks_fail_no_request(tmp_path):
    (old := trainer_of(Narrow, tmp_path)).publish(2)
    published, answers, done = [old.model(batch())], [], threading.Event()

    def serve():
        while not done.wait(0.001):
            answers.append(replica(batch()))

    def wait_for(seq):
        wait_until(lambda: replica.position.seq == seq)
        count = len(answers)
        wait_until(lambda: len(answers) > count + 1)

    with opened(tmp_path).follow(0.005) as replica:
        (client := threading.Thread(target=on_this_device(serve), daemon=True)).start()
        new = trainer_of(Small, tmp_path, resume=True)
        for options in ({}, {}, {"snapshot": True}):
            wait_for(new.publish(**options))
            published.append(new.model(batch()))
        assert serves(replica, new) and replica.audit() == []
        wait_for(rowdelta.rollback(tmp_path, 2))
        assert serves(replica, old) and client.is_alive() and replica.status.last_error is None
        done.set()
        client.join()
    assert all(any(torch.allclose(a, p, atol=1e-6) for p in published) for a in answers)


def test_other_layers_over_the_same_weights_need_no_download(tmp_path, monkeypatch):
    (old := trainer_of(Small, tmp_path)).publish(2)
    heard = []
    replicas = [opened(tmp_path), opened(tmp_path, on_commit=heard.append)]
    new = trainer_of(Squashed, tmp_path, old.states[2], resume=True)
    new.publisher.publish()
    new.publisher.flush()
    reads = fetched(monkeypatch, tmp_path)
    for replica in replicas:
        assert replica.sync() == 3 and serves(replica, new) and not serves(replica, old)
        assert replica.audit() == []
    assert data_bytes(reads) == 0 and [delta.position.seq for delta in heard] == [1, 2, 3]
    for replica in replicas:
        assert replica.sync(to=2) == 2 and serves(replica, old)
    assert heard[-1].position.seq == 2

    Trainer(tmp_path).publish()  # it brings no program, so its code may be any
    with pytest.raises(rowdelta.FormatError, match=r"seq 2 goes on serving.*has no program"):
        replicas[0].sync()
    assert serves(replicas[0], old) and replicas[0].status.last_error is not None
    with pytest.raises(rowdelta.FormatError, match=r"has no program\. Pass program="):
        opened(tmp_path)


@pytest.mark.parametrize("victim", ["program", "data"])
def test_a_rollout_that_fails_leaves_the_old_program_serving(victim, tmp_path, monkeypatch):
    (old := trainer_of(Narrow, tmp_path)).publish()
    replica = opened(tmp_path)
    (new := trainer_of(Small, tmp_path, file_bytes=1000)).publish(2)
    commit = Log.at(tmp_path).record(2)
    names = {
        "program": program_name(commit.programs["default"]),
        "data": data_name(commit.files[-1]),
    }
    path = tmp_path / names[victim]
    good = path.read_bytes()
    path.write_bytes(good[:-1])
    reads = fetched(monkeypatch, tmp_path)
    for _ in range(2):
        reads.clear()
        with pytest.raises(rowdelta.FormatError, match=f"{path.name}' is damaged"):
            replica.sync()
        assert serves(replica, old) and replica.status.lag == 2 and replica.status.last_error
    assert all(name.startswith("commits/") for name, _ in reads)
    path.write_bytes(good)
    assert replica.sync() == 3 and serves(replica, new)


@pytest.mark.slow_on_sim
def test_a_broken_program_is_skipped_once_its_fix_is_out(tmp_path):
    (old := trainer_of(Small, tmp_path)).publish()
    replica = opened(tmp_path)
    old.publish()
    trainer_of(Squashed, tmp_path, old.states[2], resume=True).publish()
    (tmp_path / program_name(Log.at(tmp_path).record(3).programs["default"])).unlink()
    with pytest.raises(rowdelta.FormatError, match="seq 3 cannot be loaded, so seq 2 goes on"):
        replica.sync()
    (fixed := trainer_of(Small, tmp_path, old.states[2], resume=True)).publish()
    assert replica.sync() == 4 and serves(replica, fixed) and replica.audit() == []


@pytest.mark.slow_on_sim
def test_one_of_several_programs(tmp_path, monkeypatch):
    programs = {"query": program_of(Tower, "user"), "item": program_of(Tower, "item", 5000)}
    (trainer := Trainer(tmp_path, model=TwoTowers(5000), program=programs)).publish(2)
    rowdelta.promote(tmp_path, 1)
    reads = fetched(monkeypatch, tmp_path)
    assert same_state(opened(tmp_path, "query").target, trainer.model.query)
    assert data_bytes(reads) < 20_000
    assert opened(tmp_path, "item", channel="stable").position.seq == 1
    for name, words in [(None, "pick one with program="), ("user", r"it has \['item', 'query'\]")]:
        with pytest.raises(rowdelta.ArgumentError, match=words):
            opened(tmp_path, name)


@pytest.mark.slow_on_sim
def test_open_waits_for_the_trainer_but_not_for_ever(tmp_path, monkeypatch):
    with pytest.raises(rowdelta.StreamError, match="has no commit"):
        opened(tmp_path, timeout=0.3)
    trainer = trainer_of(Small, tmp_path)
    steps = [trainer.publish, lambda: rowdelta.promote(tmp_path, 1)]
    monkeypatch.setattr("rowdelta.replica.opening.sleep", lambda _: steps.pop(0)())
    assert trainer.is_served_by(opened(tmp_path, channel="stable")) and not steps


def test_a_swap_frees_the_old_tables_and_keeps_what_was_recorded(tmp_path):
    (trainer := trainer_of(Small, tmp_path)).publish()
    replica = opened(tmp_path)
    replica(one([3, 4]))
    table = weakref.ref(replica.target.get_parameter(f"{USER}.weight"))
    trainer.publish(snapshot=True)
    gc.disable()
    try:
        assert replica.sync() == 2 and table() is None
    finally:
        gc.enable()
    replica(one([7]))
    assert replica.target.tracker.get_unique_ids()[USER].tolist() == [3, 4, 7]


def test_a_rollout_that_fails_frees_what_it_has_built(tmp_path, monkeypatch):
    (trainer := trainer_of(Small, tmp_path)).publish()
    replica, tables = opened(tmp_path), []
    trainer.publish(snapshot=True)

    def finish(filling):
        tables.append(weakref.ref(filling._view.root.get_parameter(f"{USER}.weight")))
        raise rowdelta.StreamError("the store is down")

    with monkeypatch.context() as patch:
        patch.setattr(BulkLoad, "finish", finish)
        with pytest.raises(rowdelta.StreamError, match="the store is down"):
            replica.sync()
    assert len(tables) == 1 and tables[0]() is None and trainer.is_served_by(replica)
    assert replica.sync() == 2 and serves(replica, trainer)
