"""Forks, exits, and several writers on one log."""

import contextlib
import itertools
import multiprocessing
import shutil
import threading
import uuid

import pytest
import torch

import rowdelta
from rowdelta.log.storage.log import Log
from rowdelta.model.storage import access
from tests.support.models.batches import one
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, synced
from tests.support.oracles import same_state
from tests.support.processes import in_a_fork, on_this_device, run_python, wait_until
from tests.support.stores import CALLS, intercept
from tests.support.streaming import Recorder, streamer


@pytest.mark.parametrize("url", ["local", "s3"], indirect=True)
@pytest.mark.parametrize("first_use", ["request", "status", "follow"])
def test_a_forked_replica_goes_on_following(first_use, url):
    (trainer := Trainer(url)).publish()
    has_forked = multiprocessing.get_context("fork").Event()

    def worker():
        assert [thread.name for thread in threading.enumerate()] == ["MainThread"]
        uses = {"request": lambda: replica(one([1])), "status": lambda: replica.status}
        uses.get(first_use, replica.follow)()
        has_forked.set()
        wait_until(lambda: replica.position.seq == 2)
        assert replica.audit() == []
        replica.close()

    with synced(url).follow(0.002) as replica:
        join = in_a_fork(worker)
        has_forked.wait(60)
        trainer.publish()
        join()
        wait_until(lambda: replica.position.seq == 2)


@pytest.mark.host_only("its thread would wait a minute for a fork that is skipped")
def test_a_fork_waits_for_the_commit_that_is_being_written(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish()
    replica, write, is_writing = synced(tmp_path), access.write, threading.Event()
    trainer.publish()

    def write_until_a_fork_waits(*args):
        write(*args)
        is_writing.set()
        wait_until(lambda: replica._request_lock._changed._waiters)

    def worker():
        assert replica.position.seq == 2 and trainer.is_served_by(replica) and replica.sync() == 2

    monkeypatch.setattr(access, "write", write_until_a_fork_waits)
    thread = threading.Thread(target=replica.sync)
    thread.start()
    is_writing.wait(60)
    in_a_fork(worker)()
    thread.join()


def test_what_cannot_cross_a_fork_raises(tmp_path):
    in_memory = f"memory://{uuid.uuid4().hex}"
    for url in (in_memory, tmp_path):
        (trainer := Trainer(url)).publish()
    stream, frozen = streamer(Recorder()), synced(in_memory)
    shared = synced(tmp_path, Small().share_memory())

    def worker():
        for call, words in [
            (trainer.publisher.publish, "forked"),
            (trainer.publisher.flush, "forked"),
            (trainer.publisher.audit, "forked"),
            (stream.flush, "forked"),
            (lambda: stream.stream(torch.tensor([1]), torch.ones(1, 1)), "forked"),
            (frozen.sync, "memory://"),
            (lambda: shared(one([1])), "shared"),
        ]:
            with pytest.raises(rowdelta.StreamError, match=words):
                call()
        assert "cannot cross a fork" in str(shared.status.last_error)
        trainer.publisher.close()

    in_a_fork(worker)()
    assert trainer.publish() == shared.sync() == 2 and trainer.is_served_by(shared)
    stream.close()


def test_a_process_that_ends_without_a_flush_still_commits(tmp_path):
    code = """
import multiprocessing, sys, time, torch, rowdelta
from rowdelta.log.storage.store import LocalStore
write = LocalStore.write
LocalStore.write = lambda *args: time.sleep(0.2) or write(*args)
def publish(log):
    publisher = rowdelta.Publisher(rowdelta.track(torch.nn.Embedding(3, 2)), log)
    publisher.publish(), publisher.publish(snapshot=True)
publish(sys.argv[1] + "/main")
child = multiprocessing.get_context("fork").Process(target=publish, args=[sys.argv[1] + "/child"])
child.start()
child.join()
"""
    run_python(code, tmp_path)
    assert [Log.at(tmp_path / name).listing().head for name in ("main", "child")] == [2, 2]


def at_each_store_call(url, monkeypatch, prepare, call, meanwhile):
    """Run ``call`` many times, with ``meanwhile`` before another of its store calls each time."""
    countdown = None

    def maybe_interleave(real, *_):
        nonlocal countdown
        if countdown is not None:
            countdown -= 1
            if countdown < 0:
                countdown = None
                meanwhile()
        return real()

    intercept(monkeypatch, url, CALLS, maybe_interleave)
    for moment in itertools.count():
        prepare()
        countdown = moment
        try:
            outcome = call()
        except rowdelta.RowDeltaError as error:
            outcome = error
        is_last, countdown = countdown is not None, None
        yield outcome
        if is_last:
            return


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("resume", [False, True])
def test_a_restart_takes_over_whatever_the_old_one_does_meanwhile(resume, tmp_path, monkeypatch):
    trainers, options = [], {"snapshot_every": 2, "keep_snapshots": 1, "resume": resume}
    if resume:
        monkeypatch.setattr("rowdelta.log.storage.log.SHORT_LOG_SEQS", 0)

    def prepare():
        trainers[:] = [Trainer(tmp_path, **options) for _ in range(2)]
        trainers[0].publish()

    def old_trainer_carries_on():
        with contextlib.suppress(rowdelta.FencedError):
            trainers[0].publish(5)

    outcomes = at_each_store_call(
        tmp_path, monkeypatch, prepare, lambda: trainers[1].publish(), old_trainer_carries_on
    )
    for seq in outcomes:
        old, new = trainers
        replica = synced(tmp_path)
        assert replica.position.seq == seq and new.is_served_by(replica)
        with pytest.raises(rowdelta.FencedError):
            old.publish()
        assert new.publish() == replica.sync() == seq + 1 and new.is_served_by(replica)
        assert not rowdelta.verify(tmp_path).problems


@pytest.mark.parametrize("resume", [False, True])
def test_a_restart_overtakes_a_trainer_that_never_pauses(resume, url):
    old, fenced = Trainer(url, snapshot_every=3, keep_snapshots=1), threading.Event()
    old.publish()

    def keep_publishing():
        with pytest.raises(rowdelta.FencedError):
            while True:
                old.publisher.publish()
        fenced.set()

    threading.Thread(target=on_this_device(keep_publishing), daemon=True).start()
    new = Trainer(url, file_bytes=300, resume=resume)
    seq = new.publish(2)
    assert fenced.wait(60)
    assert (replica := synced(url)).position.seq == seq and new.is_served_by(replica)


@pytest.mark.slow_on_sim
def test_a_restart_overtakes_a_trainer_that_is_several_times_faster(tmp_path, monkeypatch):
    (old := Trainer(tmp_path)).publish()
    follower, new = synced(tmp_path), Trainer(tmp_path)

    def let_the_old_one_go_first(create, name, data):
        if b'"kind":"snapshot"' in data:
            with contextlib.suppress(rowdelta.FencedError):
                old.publish(3)
        create()

    with monkeypatch.context() as patch:
        intercept(patch, tmp_path, ["create"], let_the_old_one_go_first)
        seq = new.publish(2)
    assert len(Log.at(tmp_path).listing().commits) < seq and not rowdelta.verify(tmp_path).problems
    assert follower.sync() == seq and new.is_served_by(follower)
    with pytest.raises(rowdelta.FencedError):
        old.publish()


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("commits", [1, 3, 5])
@pytest.mark.parametrize("has_noticed", [False, True])
def test_a_restart_that_wipes_the_log_fences_the_old_trainer(commits, has_noticed, tmp_path):
    (old := Trainer(tmp_path / "log")).publish(3)
    shutil.rmtree(tmp_path / "log")
    if has_noticed:
        with pytest.raises(rowdelta.FormatError, match="missing"):
            old.publish()
    (new := Trainer(tmp_path / "log")).publish(commits)
    for _ in range(3):
        with pytest.raises(rowdelta.FencedError):
            old.publish()
    assert new.publish() == commits + 1 and new.is_served_by(synced(tmp_path / "log"))


@pytest.mark.slow_on_sim
@pytest.mark.filterwarnings("ignore:.*was a rollback")
@pytest.mark.parametrize("rival", ["retention", "compact", "restart"])
def test_a_rollback_succeeds_with_its_files_or_fails(rival, tmp_path, monkeypatch):
    goal, succeeded = {}, 0

    def prepare():
        trainer = Trainer(tmp_path, snapshot_every=3, keep_snapshots=1, override_rollback=True)
        seq = trainer.publish(3) - 1
        goal.update(trainer=trainer, seq=seq, state=trainer.states[seq], is_replaced=False)

    def meanwhile():
        if rival == "restart":
            Trainer(tmp_path, keep_snapshots=1, override_rollback=True).publish()
            goal["is_replaced"] = True
            return
        with contextlib.suppress(rowdelta.FencedError):
            goal["trainer"].publish(4 if rival == "retention" else 2)
        if rival == "compact":
            rowdelta.compact(tmp_path)

    def roll_back():
        return rowdelta.rollback(tmp_path, goal["seq"])

    for outcome in at_each_store_call(tmp_path, monkeypatch, prepare, roll_back, meanwhile):
        replica = synced(tmp_path)  # the head loads, whoever has won
        assert replica.audit() == []
        if isinstance(outcome, int) and not (
            goal["is_replaced"] and replica.position.seq > outcome
        ):
            assert replica.position.seq == outcome and same_state(replica.target, goal["state"])
            succeeded += 1
    assert succeeded > (0 if rival == "restart" else 4)


@pytest.mark.slow_on_sim
def test_a_compact_beside_retention_leaves_a_sound_log(tmp_path, monkeypatch):
    trainer = Trainer(tmp_path, snapshot_every=4, keep_snapshots=1)
    steps = (lambda: trainer.publish(2), lambda: rowdelta.compact(tmp_path, 3))
    for _ in at_each_store_call(tmp_path, monkeypatch, *steps, lambda: trainer.publish(4)):
        assert not rowdelta.verify(tmp_path).problems and trainer.is_served_by(synced(tmp_path))


def test_the_files_of_a_takeover_that_died_go_after_the_next(tmp_path, monkeypatch):
    (old := Trainer(tmp_path, snapshot_every=2, keep_snapshots=1)).publish()
    dying = Trainer(tmp_path, retries=0)
    with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError):
        intercept(patch, tmp_path, ["create"], lambda *_: open("/dev/full/x", "wb"))  # noqa: SIM115
        dying.publish()
    assert old.publish(4) == 5 and rowdelta.verify(tmp_path).strays
    Trainer(tmp_path, keep_snapshots=1).publish()
    assert not rowdelta.verify(tmp_path).strays


def test_a_write_that_lands_late_does_not_fence_its_own_publisher(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path, retries=0)).publish()
    late = []

    def time_out_and_land_later(create, *_):
        if not late:
            late.append(create)
            raise TimeoutError
        late[0]()
        create()

    with monkeypatch.context() as patch:
        intercept(patch, tmp_path, ["create"], time_out_and_land_later)
        for error in (rowdelta.StreamError, rowdelta.FormatError):
            with pytest.raises(error):
                trainer.publish()
    assert trainer.publish() == 3 and trainer.is_served_by(synced(tmp_path))
