"""A restarted trainer ships what differs from the head, and still fences the one before."""

import contextlib
import copy
import shutil

import pytest
import torch
from torch import nn
from torchrec import PoolingType

import rowdelta
from rowdelta.log.format.records import data_name, lineage_of, record_name
from rowdelta.log.storage.log import Log
from tests.support.golden import RELEASES
from tests.support.models import collisions
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.models.trainer import Trainer, shipped, synced
from tests.support.oracles import difference, same_state, state
from tests.support.stores import intercept, leave_failures_in_doubt, refuse

NOTHING = ({}, set())


@pytest.fixture(autouse=True)
def as_in_a_long_log(monkeypatch):
    monkeypatch.setattr("rowdelta.log.storage.log.SHORT_LOG_SEQS", 0)


def resume(model, url, **options):
    """The record of a restart that publishes once."""
    tracker = rowdelta.track(model := copy.deepcopy(model))
    with rowdelta.Publisher(tracker, url, resume=True, **options) as publisher:
        seq = publisher.publish()
    return Log.at(url).record(seq)


def is_sound(url):
    report = rowdelta.verify(url)
    return not report.problems and not report.strays


def test_a_restart_ships_what_differs(url, monkeypatch):
    (first := Trainer(url, resume=True, file_bytes=1000)).publish(3)
    follower, log, reads = synced(url), Log.at(url), []
    second = first.restarted(url)
    with monkeypatch.context() as patch:
        intercept(patch, url, ["read", "read_at"], lambda read, *args: reads.append(args) or read())
        assert second.publish_as_is(metadata={"step": 3}) == 4
    assert shipped(url, 4) == NOTHING and not any(n.startswith("data/") for n, *_ in reads)
    before, resumed = log.record(3), log.record(4)
    assert (resumed.kind, resumed.resumes, resumed.metadata) == (
        "delta",
        before.run_id,
        {"step": 3},
    )
    assert resumed.run_id != before.run_id and lineage_of(resumed.run_id) == lineage_of(
        before.run_id
    )
    assert resumed.digests.tables.keys() == {ITEM, USER} and log.record(1).kind == "snapshot"
    assert second.publish() == follower.sync() == 5 and second.is_served_by(follower)

    third = first.restarted(url, seq=2)  # from an older checkpoint
    assert third.publish_as_is() == 6
    assert shipped(url, 6) == difference(second.states[5], first.states[2], [ITEM, USER])
    for fenced in (first, second):
        with pytest.raises(rowdelta.FencedError):
            fenced.publish()
    assert third.publish() == follower.sync() == 7 and third.is_served_by(follower)
    assert follower.audit() == [] and third.is_served_by(synced(url))
    assert not rowdelta.verify(url).problems


def test_only_the_table_that_differs_is_downloaded(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path, file_bytes=500)).publish()
    trainer.weight(USER)[7] += 1
    files, reads = Log.at(tmp_path).record(1).files, set()
    with monkeypatch.context() as patch:
        intercept(patch, tmp_path, ["read"], lambda read, name, _: reads.add(name) or read())
        trainer.restarted(tmp_path).publish_as_is()
    of_the_table = {data_name(file) for file in files if USER in file.index.tables}
    assert {name for name in reads if name.startswith("data/")} == of_the_table
    assert shipped(tmp_path, 2) == ({USER: [7]}, set())


def test_a_lossy_head_becomes_exact(tmp_path):
    options = {"mode": "embedding", "wire": "int8", "top_percentage": 0.5, "skip": ["user"]}
    (trainer := Trainer(tmp_path, **options)).publish(3)
    follower, again = synced(tmp_path), trainer.restarted(tmp_path, **options)
    expected = difference(state(follower.target), state(trainer.model), [ITEM, USER])
    assert shipped(tmp_path, again.publish_as_is()) == expected and len(expected[0]) == 2
    assert follower.sync() == 4 and again.is_served_by(follower) and is_sound(tmp_path)


def test_a_restart_in_another_dtype(tmp_path):
    def new():
        return nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))

    model = new().half()
    resume(model, tmp_path)
    wider = resume(model.float(), tmp_path)
    assert shipped(tmp_path, 2) == ({}, {"1.weight", "1.bias"})
    model[0].weight.data[3] += 1e-5
    resume(model, tmp_path)
    narrower = resume(model.half(), tmp_path, snapshot_every=3)
    assert shipped(tmp_path, 3)[0] == shipped(tmp_path, 4)[0] == {"0": [3]}
    assert [commit.digests.tables["0"].dtype for commit in (wider, narrower)] == [
        "float32",
        "float16",
    ]
    (file,) = Log.at(tmp_path).record(4, "checkpoints").files
    assert file.index.tables["0"].size == 10 * (8 + 4 * 2)
    replica = synced(tmp_path, new().half())
    assert same_state(replica.target, model) and replica.audit() == [] and is_sound(tmp_path)


def test_raw_ids_are_compared_too(tmp_path):
    model = collisions.Managed()
    model(collisions.features(collisions.traffic(0)))
    resume(model, tmp_path)
    assert resume(model, tmp_path).files == []
    weight = model.get_parameter(f"{collisions.TABLE}.weight").clone()
    for step in (1, 2, 3):
        model(collisions.features(collisions.traffic(step)))
    assert torch.equal(weight, model.get_parameter(f"{collisions.TABLE}.weight"))
    assert resume(model, tmp_path, snapshot_every=2).kind == "delta"
    assert 0 < len(shipped(tmp_path, 3)[0][collisions.TABLE]) < collisions.ROWS
    replica, name = (
        synced(tmp_path, collisions.Managed().eval()),
        f"{collisions.MAP}._mch_sorted_raw_ids",
    )
    assert torch.equal(replica.target.get_buffer(name), model.get_buffer(name)) and is_sound(
        tmp_path
    )


def test_a_log_of_format_1(tmp_path):
    shutil.copytree(RELEASES[0] / "log", tmp_path, dirs_exist_ok=True)
    trained, served = (
        synced(tmp_path, rowdelta.load(RELEASES[0] / "model.pt2", torch.get_default_device()))
        for _ in range(2)
    )
    tracker = trained.target.tracker
    fqn = next(iter(tracker.fqn_to_feature_names()))
    trained.target.get_parameter(f"{fqn}.weight").data[1] += 1
    with rowdelta.Publisher(tracker, tmp_path, resume=True, snapshot_every=2) as publisher:
        assert publisher.publish() == served.sync() == 5
    assert shipped(tmp_path, 5) == ({fqn: [1]}, set()) and served.audit() == []
    assert same_state(served.target, trained.target) and is_sound(tmp_path)
    assert Log.at(tmp_path).listing().checkpoints == [3, 5]


@pytest.mark.parametrize(
    "obstacle", ["shape", "pooling", "asked", "head", "record", "missing file", "damaged file"]
)
def test_what_cannot_be_resumed_gets_a_snapshot(obstacle, tmp_path):
    (first := Trainer(tmp_path)).publish(3)
    models = {"shape": {"rows": 60}, "pooling": {"pooling": PoolingType.MEAN}}.get(obstacle, {})
    file = tmp_path / data_name(Log.at(tmp_path).record(2).files[0])
    if obstacle in ("head", "record"):
        (tmp_path / record_name("commits", 3 if obstacle == "head" else 2)).write_bytes(b"damaged")
    elif obstacle == "damaged file":
        file.write_bytes(b"damaged")
    elif obstacle == "missing file":
        file.unlink()
    second = Trainer(tmp_path, model=Small(**models), resume=True)
    if obstacle == "missing file":  # which shows even if nothing has to be downloaded
        second = first.restarted(tmp_path)
    assert second.publish_as_is(snapshot=obstacle == "asked") == 4
    assert Log.at(tmp_path).record(4).kind == "snapshot" and second.publish() == 5
    assert second.is_served_by(synced(tmp_path, Small(**models)))
    with pytest.raises(rowdelta.FencedError):
        first.publish()


@pytest.mark.slow_on_sim
def test_a_crash_loop_erases_no_history_and_its_chain_stays_short(tmp_path):
    options = {"snapshot_every": 4, "keep_snapshots": 3}
    (trainer := Trainer(tmp_path, **options)).publish(3)
    log = Log.at(tmp_path)
    for seq in range(4, 10):
        assert trainer.restarted(tmp_path, **options).publisher.publish() == seq
    assert log.listing() == ([*range(1, 10)], [5, 9]) and is_sound(tmp_path)

    (tmp_path / data_name(log.record(9, "checkpoints").files[0])).write_bytes(b"damaged")
    seqs = [trainer.restarted(tmp_path, **options).publisher.publish() for _ in range(4)]
    assert seqs == [10, 11, 12, 14] and log.record(14).kind == "snapshot"
    assert same_state(synced(tmp_path).target, trainer.model)


@pytest.mark.parametrize("moment", ["read", "write", "create"])
@pytest.mark.parametrize("commits", [1, 4], ids=["one commit", "with retention"])
def test_a_restart_that_is_outrun_claims_the_log(moment, commits, tmp_path, monkeypatch):
    (old := Trainer(tmp_path, snapshot_every=3, keep_snapshots=1)).publish(2)
    follower, new, turns = synced(tmp_path), old.restarted(tmp_path, seq=1), [commits]

    def let_the_old_one_go_first(call, name, *_):
        if turns and (moment == "create" or name.startswith("data/")):
            old.publish(turns.pop(), metadata={"of": "old"})
        return call()

    with monkeypatch.context() as patch:
        intercept(patch, tmp_path, [moment], let_the_old_one_go_first)
        seq = new.publish_as_is()
    claim = Log.at(tmp_path).record(seq - 1)
    assert seq == commits + 4 and (claim.files, claim.metadata) == ([], {"of": "old"})
    assert shipped(tmp_path, seq) == difference(state(old.model), new.states[seq], [ITEM, USER])
    assert follower.sync() == seq and new.is_served_by(follower) and is_sound(tmp_path)
    with pytest.raises(rowdelta.FencedError):
        old.publish()


def test_a_trainer_that_wins_every_race_is_replaced_by_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.log.admin.resumption._MAX_LOST_RACES", 2)
    (old := Trainer(tmp_path)).publish()
    new = old.restarted(tmp_path)

    def let_the_old_one_go_first(create, name, data):
        if b'"resumes":"' in data:
            old.publish()
        create()

    intercept(monkeypatch, tmp_path, ["create"], let_the_old_one_go_first)
    assert new.publish() == 5 and Log.at(tmp_path).record(5).kind == "snapshot"
    assert new.is_served_by(synced(tmp_path)) and is_sound(tmp_path)
    with pytest.raises(rowdelta.FencedError):
        old.publish()


def test_of_two_restarts_at_once_one_fails(tmp_path, monkeypatch):
    (old := Trainer(tmp_path)).publish()
    slow, quick = old.restarted(tmp_path), [old.restarted(tmp_path)]
    winner = quick[0]

    def let_the_other_go_first(create, *_):
        if quick:
            quick.pop().publish()
        create()

    intercept(monkeypatch, tmp_path, ["create"], let_the_other_go_first)
    with pytest.raises(rowdelta.StreamError, match="another writer began a run"):
        slow.publish()
    assert winner.publish() == 3 and winner.is_served_by(synced(tmp_path))


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize(
    ("call", "lands"), [("read", False), ("write", False), ("create", False), ("create", True)]
)
def test_a_store_that_fails_during_a_restart(call, lands, retries, tmp_path, monkeypatch):
    (old := Trainer(tmp_path)).publish(2)
    follower, new, failures = synced(tmp_path), old.restarted(tmp_path, 1, retries=retries), [1]

    def fail_once(real, name, *_):
        if failures and (call == "create" or name.startswith("data/")):
            refuse(failures.pop(), lands and real())
        return real()

    intercept(monkeypatch, tmp_path, [call], fail_once)
    leave_failures_in_doubt(monkeypatch, tmp_path)
    is_retried = retries and call != "read"
    with contextlib.nullcontext() if is_retried else pytest.raises(rowdelta.StreamError):
        new.publish_as_is()
    seq = new.publish()
    assert seq == (4 if lands or is_retried else 3) and Log.at(tmp_path).record(seq).kind == "delta"
    assert follower.sync() == seq and new.is_served_by(follower)
    assert not rowdelta.verify(tmp_path).problems
