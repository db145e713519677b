"""SIGKILL of a shared directory's writer at each step, and of its readers."""

import itertools
import os
import signal
import sys

import pytest
import torch

import rowdelta
from rowdelta.delta import update
from rowdelta.replica import shared as package
from tests.support.interrupts import (
    first_and_last_visits,
    in_another_thread,
    interrupted,
    step_of_a_variant,
)
from tests.support.models.recommenders import Small
from tests.support.oracles import same_state
from tests.support.processes import wait_until
from tests.support.rollouts import batch, serves, trainer_of

pytestmark = pytest.mark.host_only("shared tables are in host memory")

WRITING = (os.path.dirname(package.__file__), update.__file__)


def fork(action):
    """The pid of a child that runs ``action``, and exits with 0 if that returns."""
    pid = os.fork()
    if pid:
        return pid
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


def contents(shared):
    """All of the directory that matters, so that lines which change nothing are not tried."""
    with open(shared / "rowdelta.control", "rb") as control:
        turn_and_upcoming = control.read(64)[16:56:8]
    files = sorted(shared.glob("*/*"))
    return turn_and_upcoming, files, [f.read_bytes() for f in files if f.name[0] in "wj"]


def killed_at(change, action, shared):
    """Whether a child was killed in ``action``, right after that change of the directory."""

    def child():
        changes, last = itertools.count(), contents(shared)

        def trace(frame, *_):
            nonlocal last
            if not frame.f_code.co_filename.startswith(WRITING):
                return None
            if frame.f_code.co_filename.endswith(("byte_locks.py", "control.py")):
                return None
            before, last = last, contents(shared)
            if before != last and next(changes) == change:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        action()

    code = os.waitstatus_to_exitcode(os.waitpid(fork(child), 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.fixture
def trainer(tmp_path):
    trainer = trainer_of(Small, tmp_path / "log")
    trainer.publish()
    return trainer


def opened(tmp_path, **options):
    return rowdelta.Replica.open(tmp_path / "log", shared=tmp_path / "shared", **options)


def is_whole(replica, trainer):
    with replica.pinned() as model:
        return same_state(model, trainer.states[replica.position.seq])


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_killed_writer_leaves_all_of_a_commit_or_none(snapshot, trainer, tmp_path):
    replica, outcomes = opened(tmp_path), set()
    for change in itertools.count():
        seq = trainer.publish(snapshot=snapshot)
        if not killed_at(change, replica.sync, tmp_path / "shared"):
            break
        assert is_whole(replica, trainer)
        outcomes.add(replica.position.seq == seq)
        assert replica.sync() == seq and is_whole(replica, trainer)
    assert outcomes == {False, True} and change > 8
    assert len(list((tmp_path / "shared").iterdir())) == 2


def test_a_restart_after_a_kill_needs_no_snapshot(trainer, tmp_path):
    """Nobody is present when the writer dies, so the next one checks every byte."""
    replica = opened(tmp_path)
    for change in itertools.count():
        seq = trainer.publish()
        was_killed = killed_at(change, replica.sync, tmp_path / "shared")
        replica._served.directory.owner.close()
        replica = opened(tmp_path)
        assert replica.position.seq == seq and is_whole(replica, trainer)
        if not was_killed:
            break
    assert (tmp_path / "shared" / "rowdelta-generation-1").exists()


def die_in_a_write(replica):
    def child():
        update.Update._write_dense = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        replica.sync()

    os.waitpid(fork(child), 0)


def test_whoever_undoes_a_write_may_be_killed_too(trainer, tmp_path):
    replica = opened(tmp_path)
    trainer.publish()
    for change in itertools.count():
        die_in_a_write(replica)
        assert not same_state(replica._served.target.module, trainer.states[1])
        was_killed = killed_at(change, lambda: replica(batch()), tmp_path / "shared")
        assert is_whole(replica, trainer) and replica.position.seq == 1
        if not was_killed:
            break
    assert change >= 2


def test_a_torn_state_without_its_journal_is_not_served(trainer, tmp_path):
    replica = opened(tmp_path)
    trainer.publish()
    die_in_a_write(replica)
    (tmp_path / "shared" / "rowdelta-generation-1" / "journal").unlink()
    with pytest.raises(rowdelta.StreamError, match="holds no state"):
        replica(batch())
    assert not replica.status.ready
    assert replica.sync() == 2 and serves(replica, trainer)


def test_a_killed_reader_and_its_children_hold_nothing(trainer, tmp_path):
    replica, (wait, wake) = opened(tmp_path, timeout=30), os.pipe()

    def reader():
        with replica.pinned():
            fork(lambda: os.read(wait, 1))  # as a data loader would, which outlives it
            os.kill(os.getpid(), signal.SIGKILL)

    os.waitpid(fork(reader), 0)
    trainer.publish()
    assert replica.sync() == 2
    os.write(wake, b".")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_takes_over(fate, trainer, tmp_path):
    replica = opened(tmp_path)

    def leader():
        replica.follow(600)
        signal.pause()

    trainer.publish()
    pid = fork(leader)
    try:
        directory = replica._served.directory
        wait_until(lambda: replica.position.seq == 2 and directory.wait_for_writer(0))
        os.kill(pid, fate)
        with replica.follow(0.01):
            trainer.publish()
            wait_until(lambda: replica.position.seq == 3)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert is_whole(replica, trainer)


def test_requests_of_several_processes_see_whole_commits(tmp_path):
    """Every weight of a commit is its seq, so a request can tell by itself."""
    trainer, last = trainer_of(Small, tmp_path / "log"), 40

    def publish(seq):
        with torch.no_grad():
            for weight in trainer.model.parameters():
                weight.fill_(seq)
        trainer.publish_as_is(snapshot=seq % 10 == 0)

    def worker():
        replica.follow(0.001)
        seq = 0
        while seq < last:
            with replica.pinned() as model:
                seq = replica.position.seq
                assert all((weight == seq).all() for weight in model.parameters())

    publish(1)
    replica = opened(tmp_path)
    workers = [fork(worker) for _ in range(3)]
    try:
        for seq in range(2, last + 1):
            publish(seq)
            wait_until(lambda seq=seq: replica.position.seq == seq)
        assert [os.waitpid(workers.pop(), 0)[1] for _ in range(3)] == [0, 0, 0]
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("call", ["sync", "pinned"])
def test_an_interrupt_leaves_no_lock_held(call, trainer, tmp_path, is_thorough):
    replica, other = opened(tmp_path), opened(tmp_path, timeout=30)

    def pinned():
        with replica.pinned():
            pass

    action = replica.sync if call == "sync" else pinned
    trainer.publish()
    step = step_of_a_variant(is_thorough) if call == "sync" else 1
    for line in first_and_last_visits(action)[::step]:
        seq = trainer.publish()
        interrupted(action, line)
        assert is_whole(other, trainer) and in_another_thread(other.sync) == seq
        assert is_whole(replica, trainer)
