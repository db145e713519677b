"""Whatever breaks, a replica serves a published state, says why it is stuck, and recovers."""

import errno
import itertools
import os
import random
import shutil
import signal
from dataclasses import replace

import pytest
import torch

import rowdelta
from rowdelta.log.format import codec
from rowdelta.log.format.records import DataFile, checksum, encode_record, record_name
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import open_store
from tests.support.models.batches import ROWS
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.models.trainer import Trainer
from tests.support.oracles import same_state, state
from tests.support.processes import forking_context
from tests.support.stores import CALLS, contents, intercept, leave_failures_in_doubt, restore


def damaged(files, victim, damage, rng):
    files, data = dict(files), bytearray(files[victim])
    if damage == "truncated":
        files[victim] = bytes(data[: rng.randrange(len(data) - 1)])
    elif damage == "flipped":
        data[rng.randrange(len(data) - 1)] ^= 1 << rng.randrange(8)
        files[victim] = bytes(data)
    elif damage == "duplicated":
        folder = victim.partition("/")[0]
        siblings = [name for name in files if name.startswith(folder) and name != victim]
        files[victim] = files[rng.choice(siblings)]
    else:
        del files[victim]
    return files


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing", "duplicated"])
def test_any_one_file(damage, url):
    rng, store = random.Random(0), open_store(url)
    trainer = Trainer(url, file_bytes=2000)
    trainer.publish(4)
    good = contents(store)
    for victim in good:
        restore(store, damaged(good, victim, damage, rng))
        replica = rowdelta.Replica(Small(), url)
        initial, seq = state(replica.target), int(victim.partition("/")[2][:20])
        if (damage, victim) == ("missing", record_name("commits", 4)):
            assert replica.sync() == 3  # as if it was never committed
        else:
            with pytest.raises(rowdelta.FormatError, match=f"{victim}|commit is missing"):
                replica.sync()
            assert replica.status.last_error and replica.status.lag == 5 - seq
            assert rowdelta.verify(url).problems
        assert same_state(replica.target, trainer.states.get(seq - 1, initial))

        restarted = Trainer(url)
        assert restarted.publish(2) == replica.sync() and restarted.is_served_by(replica)
        assert replica.status.last_error is None


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("debris", ["head deleted", "copy at the next seq", "copy far ahead"])
def test_a_live_publisher_mends_a_broken_chain(debris, tmp_path):
    trainer, replica = Trainer(tmp_path), rowdelta.Replica(Small(), tmp_path)
    trainer.publish(3)
    replica.sync()
    head = tmp_path / record_name("commits", 3)
    shutil.copy(head, head.with_name(f"{head.stem} (copy).json"))
    if debris == "head deleted":
        head.unlink()
    else:
        shutil.copy(head, tmp_path / record_name("commits", 4 if "next" in debris else 9))
    with pytest.raises(rowdelta.FormatError, match=r"missing|duplicate"):
        trainer.publish()
    assert trainer.publish(2) == replica.sync() and trainer.is_served_by(replica)


def test_a_periodic_snapshot_gets_a_replica_past_damage(tmp_path):
    trainer, replica = Trainer(tmp_path, snapshot_every=3), rowdelta.Replica(Small(), tmp_path)
    trainer.publish()
    replica.sync()
    trainer.publish(4)
    (tmp_path / "data" / Log.at(tmp_path).record(2).files[0].name).unlink()
    assert replica.sync() == 5 and trainer.is_served_by(replica)


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("commits", [2, 5, 7])
def test_a_rerun_in_a_wiped_log(commits, url):
    Trainer(url).publish(5)
    (replica := rowdelta.Replica(Small(), url)).sync()
    restore(open_store(url), {})
    with pytest.raises(rowdelta.FormatError, match="has vanished"):
        replica.sync()
    assert replica.status.position.seq == 5 and replica.status.last_error
    rerun = Trainer(url)
    assert rerun.publish(commits) == replica.sync() == commits and rerun.is_served_by(replica)


@pytest.mark.parametrize("fails_at", range(4))
@pytest.mark.parametrize("after_writing", [False, True])
def test_a_full_disk_leaves_the_rows_pending(fails_at, after_writing, url, monkeypatch):
    if not url.startswith("memory"):  # then records are appended as in a long log
        monkeypatch.setattr("rowdelta.log.storage.log.SHORT_LOG_SEQS", 0)
    trainer = Trainer(url, "embedding", file_bytes=600, retries=0)
    replica, calls = rowdelta.Replica(Small(), url), []
    trainer.publish()

    def failing(write, name, *parts):
        calls.append(name)
        fails = name.startswith("commits") if fails_at == 3 else len(calls) > fails_at
        if after_writing or not fails:
            write()
        if fails:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError, match="No space left"):
        intercept(patch, url, ["write", "create"], failing)
        leave_failures_in_doubt(patch, url)
        for _ in range(3):  # several publishes are in flight
            trainer.train()
            trainer.states[trainer.publisher.publish()] = state(trainer.model)
        trainer.publisher.flush()
    assert replica.sync() <= 2 and trainer.is_served_by(replica)
    assert trainer.publish() == replica.sync() and trainer.is_served_by(replica)
    assert Log.at(url).record(replica.position.seq).kind == "delta"
    assert not rowdelta.verify(url).problems


def test_the_store_is_down_for_a_while(url, monkeypatch):
    trainer, replica = Trainer(url, retries=3), rowdelta.Replica(Small(), url)
    trainer.publish()
    replica.sync()

    def flaky(call, *_):
        nonlocal outage
        outage -= 1
        if outage >= 0:
            raise ConnectionError("connection refused")
        return call()

    intercept(monkeypatch, url, CALLS, flaky)
    outage = 3
    assert trainer.publish() == 2  # ridden out by retries
    outage = 10**6
    for call in (trainer.publish, trainer.publish, replica.sync):
        with pytest.raises(rowdelta.StreamError, match="connection refused"):
            call()
    assert replica.position.seq == 1 and trainer.is_served_by(replica)
    outage = 0
    assert trainer.publish() == replica.sync() == 3 and trainer.is_served_by(replica)


def test_a_replica_gets_as_far_as_the_store_lets_it(tmp_path, monkeypatch):
    trainer, replica = Trainer(tmp_path), rowdelta.Replica(Small(), tmp_path)
    assert trainer.publish() == replica.sync()
    trainer.publish(4)

    def fail_on_one_record(read, name, limit):
        if name == record_name("commits", 4):
            raise ConnectionError("reset")
        return read()

    intercept(monkeypatch, tmp_path, ["read"], fail_on_one_record)
    with pytest.raises(rowdelta.StreamError, match="reset"):
        replica.sync()
    assert replica.position.seq == 3 and trainer.is_served_by(replica)


def test_a_log_of_another_model(tmp_path):
    trainer, replica = Trainer(tmp_path), rowdelta.Replica(Small(), tmp_path)
    trainer.publish(2)
    replica.sync()
    Trainer(tmp_path, model=Small(rows=60)).publish()
    with pytest.raises(rowdelta.DeltaError, match=rf"seq 3.*another model.*{ITEM}.*\(60, 8\)"):
        replica.sync()
    assert trainer.is_served_by(replica)
    assert (again := Trainer(tmp_path)).publish() == replica.sync() and again.is_served_by(replica)


def out_of_range(data):
    file = codec.decode(data, "")
    file.tables[ITEM].ids[-1] = ROWS
    return b"".join(codec.encode(file.header, file.tables, file.dense))


@pytest.mark.parametrize(
    ("forge", "size", "message"),
    [
        (out_of_range, None, f"id {ROWS} is out of range"),
        (lambda data: (2**62).to_bytes(8, "little") + data[8:], None, "claims a header of"),
        (lambda data: data.replace(b'"shape":[1]', b'"shape":[9]'), None, "is damaged"),
        (lambda data: data.replace(b'version\\":2', b'version\\":7'), None, "format version 7"),
        (lambda data: data, 2**31, "is not 2147483648 bytes"),
        (lambda data: data, 2**60, "size"),
    ],
)
def test_forged_files_with_good_checksums(forge, size, message, tmp_path):
    (trainer := Trainer(tmp_path)).publish(2)
    commit = Log.at(tmp_path).record(2)
    path = tmp_path / "data" / commit.files[0].name
    path.write_bytes(data := forge(path.read_bytes()))
    forged = replace(commit, files=[DataFile(path.name, size or len(data), checksum(data), 0)])
    (tmp_path / record_name("commits", 2)).write_bytes(encode_record(forged))
    replica = rowdelta.Replica(Small(), tmp_path)
    with pytest.raises(rowdelta.RowDeltaError, match=message):
        replica.sync()
    assert replica.position.seq == 1 and trainer.is_served_by(replica)
    assert rowdelta.verify(tmp_path).problems


@pytest.mark.parametrize(
    ("bad", "wire"), [(torch.nan, "exact"), (-torch.inf, "int8"), (1e6, "fp16")]
)
def test_rows_that_are_not_finite_are_refused(bad, wire, tmp_path):
    trainer, replica = (
        Trainer(tmp_path, wire=wire, file_bytes=300),
        rowdelta.Replica(Small(), tmp_path),
    )
    trainer.publish()
    trainer.train()
    weight = trainer.model.get_parameter(f"{ITEM}.weight").data
    weight[49, 3] = bad
    trainer.tracker.mark(ITEM, [49])
    with pytest.raises(rowdelta.DeltaError, match=f"{ITEM}.*row 49 is NaN or infinite"):
        trainer.publisher.publish()
    assert replica.sync() == 1 and not rowdelta.verify(tmp_path).strays
    weight[49] = 0.5
    assert trainer.publish() == replica.sync() == 2
    torch.testing.assert_close(replica.target.state_dict(), trainer.states[2], atol=5e-3, rtol=0)


def test_nan_can_be_allowed(tmp_path):
    trainer = Trainer(tmp_path, allow_nonfinite=True)
    trainer.model.get_parameter(f"{USER}.weight").data[0] = torch.nan
    with trainer.publisher as publisher:
        publisher.publish()
    (replica := rowdelta.Replica(Small(), tmp_path)).sync()
    assert replica.target.get_parameter(f"{USER}.weight")[0].isnan().all()


def die_after(calls):
    """SIGKILL this process once its threads have made that many more changes to the disk."""
    made = itertools.count()
    for name in ("fsync", "link", "remove", "replace", "unlink"):

        def counted(*args, real=getattr(os, name), **kwargs):  # noqa: B008
            if next(made) >= calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        setattr(os, name, counted)


def publish_until_killed(folder, seed, flushed, calls):
    """Progress, not the clock, sets the point of death, so a slow disk tests the same points."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    options = {"file_bytes": 1000, "snapshot_every": 3, "keep_snapshots": 2}
    trainer = Trainer(folder / "log", resume=seed % 3 > 0, **options)
    for step in range(2000):
        if step == flushed:
            trainer.publisher.flush()
            die_after(calls)
        trainer.train()
        torch.save(state(trainer.model), folder / "next")
        os.rename(folder / "next", folder / f"state-{seed}-{step}")
        trainer.publisher.publish()


def test_the_trainer_is_killed_at_random_points(tmp_path, is_thorough):
    context, rng = forking_context(), random.Random(0)
    replica, reached = rowdelta.Replica(Small(), tmp_path / "log"), 0
    for seed in range(12 if is_thorough else 4):
        flushed = seed % 4  # it dies from its first commit on, or a delta, or a checkpoint
        arguments = (tmp_path, seed, flushed, rng.randrange(60))
        process = context.Process(target=publish_until_killed, args=arguments, daemon=True)
        process.start()
        process.join(180)
        assert process.exitcode == -signal.SIGKILL
        before, reached = reached, replica.sync()
        assert reached >= before + flushed
        if reached:
            published = (torch.load(path) for path in tmp_path.glob("state-*"))
            assert any(same_state(replica.target, candidate) for candidate in published)
            late = rowdelta.Replica(Small(), tmp_path / "log")
            assert late.sync() == reached and same_state(late.target, state(replica.target))
    last = Trainer(tmp_path / "log")
    assert last.publish(2) == replica.sync() and last.is_served_by(replica)
