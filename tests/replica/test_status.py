"""A replica that is not ready, stale, stuck or cut off says so, and no wait lasts for ever."""

import dataclasses
import threading
import uuid

import pytest
import torch

import rowdelta
from rowdelta.log.format.records import data_name, record_name
from rowdelta.log.read import quarantine
from rowdelta.log.storage import data_files
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import open_store
from tests.support import log_messages
from tests.support.interrupts import in_another_thread
from tests.support.models.batches import one
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, synced
from tests.support.processes import wait_until
from tests.support.stores import intercept
from tests.support.streaming import Recorder, streamer

pytestmark = pytest.mark.host_only("it tests statuses and messages")


def test_ready(tmp_path):
    replica = rowdelta.Replica(Small(), tmp_path)
    assert replica.status == rowdelta.ReplicaStatus(None, 0, None, None, None)
    assert not replica.status.ready
    with pytest.raises(dataclasses.FrozenInstanceError):
        replica.status.lag = 1
    assert replica.sync() == 0 and not replica.status.ready
    Trainer(tmp_path).publish()
    assert replica.sync() == 1 and replica.status.ready
    replica.target.load_state_dict(Small().state_dict())
    assert not replica.status.ready and replica.status.lag == 1


def test_on_a_local_disk_a_commit_ends_the_interval(tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.replica.replica._WAKE_EARLY_BELOW_SECONDS", float("inf"))
    trainer = Trainer(tmp_path)
    with rowdelta.Replica(Small(), tmp_path).follow(3600) as replica:
        for seq in (1, 2, 3):
            trainer.publish()
            wait_until(lambda seq=seq: replica.status.ready and replica.position.seq == seq)
            assert trainer.is_served_by(replica)


def test_a_log_that_vanishes_and_comes_back(tmp_path):
    log, away = tmp_path / "log", tmp_path / "away"
    (trainer := Trainer(log)).publish(2)
    with synced(log).follow(0.002) as replica:
        log.rename(away)
        wait_until(lambda: "has vanished" in str(replica.status.last_error))
        assert trainer.is_served_by(replica)
        away.rename(log)
        wait_until(lambda: replica.status.last_error is None)


def test_a_log_that_loses_its_newest_commits(url):
    Trainer(url).publish(3)
    replica = synced(url)
    open_store(url).remove(record_name("commits", 3))
    with pytest.raises(rowdelta.FormatError, match=r"ends at seq 2.*reached seq 3"):
        replica.sync()


@pytest.mark.parametrize("url", ["s3"], indirect=True)
def test_a_bucket_that_does_not_exist(url):
    with pytest.raises(rowdelta.StreamError, match="bucket"):
        synced(f"s3://absent-{uuid.uuid4().hex}/log")
    assert synced(url).position is None


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_stuck_replica_fetches_the_file_again_only_once_it_changes(damage, url, monkeypatch):
    monkeypatch.setattr(data_files, "_PARALLEL_FILES", 1)  # a file fetched ahead may come late
    (trainer := Trainer(url, file_bytes=300)).publish(2)
    store, reads = open_store(url), []
    name = data_name(Log.at(url).record(2).files[-1])
    good = store.read(name, 1 << 20)
    store.remove(name)
    if damage == "flipped":
        store.write(name, good[:-1] + bytes([good[-1] ^ 1]))
    replica = rowdelta.Replica(Small(), url)
    intercept(monkeypatch, url, ["read"], lambda read, name, _: reads.append(name) or read())

    def files_read_by_a_poll():
        reads.clear()
        with pytest.raises(rowdelta.FormatError, match=name):
            replica.sync()
        return sum(name.startswith("data/") for name in reads)

    assert files_read_by_a_poll() and not files_read_by_a_poll() and not files_read_by_a_poll()
    with monkeypatch.context() as patch:
        patch.setattr(quarantine, "_RETRY_SECONDS", -1)
        assert files_read_by_a_poll()
    store.write(name, good)
    assert replica.sync() == 2 and trainer.is_served_by(replica)


def test_a_refusal_leaves_a_replica_able_to_go_on(tmp_path):
    replica = rowdelta.Replica(Small(), tmp_path)
    for _ in range(2):
        Trainer(tmp_path, model=Small(rows=60)).publish(2)
        with pytest.raises(rowdelta.DeltaError):
            replica.sync()
        good = Trainer(tmp_path)
        assert good.publish(2) == replica.sync() and good.is_served_by(replica)


@pytest.fixture
def hang(monkeypatch):
    """Makes some calls of a store wait until the returned event is set, or the test ends."""
    release = threading.Event()

    def begin(url, calls):
        intercept(monkeypatch, url, calls, lambda call, *_: release.wait(120) and call())
        return release

    yield begin
    release.set()


def test_a_follower_whose_store_hangs(tmp_path, hang):
    Trainer(tmp_path).publish()
    replica = synced(tmp_path)
    replica._log.store.timeout = 0.05
    release = hang(tmp_path, ["list"])
    replica.follow(0.002)
    wait_until(lambda: "no progress" in str(replica.status.last_error))
    with pytest.raises(rowdelta.StreamError, match="no progress"):
        replica.sync()
    release.set()
    wait_until(lambda: replica.status.last_error is None)
    replica.close()


def test_a_first_publish_whose_store_hangs(tmp_path, hang):
    trainer = Trainer(tmp_path, timeout=0.05)
    hang(tmp_path, ["list"])
    with pytest.raises(rowdelta.StreamError, match="no progress"):
        trainer.publisher.publish()


def test_a_damaged_record_is_not_read_at_each_poll(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish()
    replica, path, reads = synced(tmp_path), tmp_path / record_name("commits", 2), []
    trainer.publish(5)
    good = path.read_bytes()
    path.write_bytes(b"damaged")
    intercept(monkeypatch, tmp_path, ["read"], lambda read, name, _: reads.append(name) or read())
    for _ in range(3):
        reads.clear()
        with pytest.raises(rowdelta.FormatError, match=r"2\.json' is damaged"):
            replica.sync()
    assert reads == [record_name("commits", 6)]
    path.write_bytes(good)
    assert replica.sync() == 6 and trainer.is_served_by(replica)

    (tmp_path / record_name("commits", 6)).write_bytes(b"damaged")  # it might be another run's
    with pytest.raises(rowdelta.FormatError, match=r"6\.json' is damaged"):
        replica.sync()


def test_a_target_that_was_filled_elsewhere(tmp_path):
    Trainer(tmp_path / "log").publish()
    replica = synced(tmp_path / "empty", synced(tmp_path / "log").target)
    assert "has no commit" in str(replica.status.last_error)


@pytest.mark.parametrize("call", ["write", "create"])
def test_a_publisher_whose_store_hangs(call, tmp_path, hang):
    trainer = Trainer(tmp_path, max_queue_bytes=20_000)
    trainer.publish()
    progress, release = trainer.publisher._progress, hang(tmp_path, [call])
    progress.timeout = 0.05
    with pytest.raises(rowdelta.StreamError, match="no progress"):
        for _ in range(100):
            trainer.train()
            trainer.publisher.publish()
    progress.timeout = 60
    release.set()
    try:
        trainer.publisher.flush()
    except rowdelta.StreamError as error:  # the commit gave up waiting for its files
        assert "no progress" in str(error)
    trainer.publish()
    assert trainer.is_served_by(synced(tmp_path)) and not rowdelta.verify(tmp_path).problems


def test_a_sink_that_hangs():
    sink = Recorder()
    sink.gate.clear()
    stream = streamer(sink, timeout=0.05)
    stream.stream(torch.tensor([1]), torch.ones(1, 1))
    with pytest.raises(rowdelta.StreamError, match="no progress"):
        stream.close()
    sink.gate.set()


def test_a_long_pinned_block_holds_up_commits_and_no_request(tmp_path):
    (trainer := Trainer(tmp_path)).publish()
    with synced(tmp_path).follow(0.002) as replica:
        with replica.pinned():
            trainer.publish()
            wait_until(lambda: replica.status.lag == 1)
            wait_until(lambda: replica._request_lock._changed._waiters)  # the commit is waiting
            batch = one([1])
            for _ in range(20):
                assert torch.equal(in_another_thread(lambda: replica(batch)), replica(batch))
            assert replica.position.seq == 1
        wait_until(lambda: replica.position.seq == 2)

    impatient = synced(tmp_path)
    impatient._request_lock._timeout = 0.05
    trainer.publish()
    with (
        impatient.pinned(),
        pytest.raises(rowdelta.StreamError, match=r"pinned\(\) block has kept"),
    ):
        in_another_thread(impatient.sync)
    assert impatient.sync() == 3 and trainer.is_served_by(impatient)


@pytest.fixture
def logged():
    with log_messages.logged() as messages:
        yield messages


def test_logging(logged, tmp_path, monkeypatch):
    def fail_once(write, *_):
        if failures:
            raise failures.pop()
        write()

    log, failures = tmp_path / "100%s\n", [OSError("hiccup")]
    intercept(monkeypatch, log, ["write"], fail_once)
    first = Trainer(log)
    first.publish()
    Trainer(log).publish()
    with pytest.raises(rowdelta.FencedError):
        first.publish()
    with synced(log).follow(0.002) as replica:
        log.rename(tmp_path / "away")
        wait_until(lambda: any("cannot follow" in message for message in logged))
    assert replica.status.last_error and not any("\n" in message for message in logged)
    for level, words in [
        ("WARNING", "retry 1 of 5 after OSError('hiccup')"),
        ("INFO", "committed seq 1, a snapshot of 100 rows"),
        ("INFO", "takes over at seq 2"),
        ("ERROR", "another writer has taken over"),
        ("INFO", "applied seq 2"),
    ]:
        assert sum(m.startswith(level) and words in m for m in logged) == 1, words
    # A poll that the rename cuts in two has a complaint of its own. None comes twice.
    complaints = [m for m in logged if m.startswith("WARNING") and "cannot follow" in m]
    assert complaints and len(set(complaints)) == len(complaints)


def test_wrong_argument_types(tmp_path):
    trainer, model = Trainer(tmp_path), Small()
    trainer.publish()
    tracker, replica, stream = trainer.tracker, synced(tmp_path), streamer(Recorder())
    calls = [
        ("url", lambda: rowdelta.Publisher(tracker, None)),
        ("url", lambda: rowdelta.Replica(model, b"log")),
        ("url", lambda: rowdelta.verify(3)),
        ("path", lambda: rowdelta.inspect(None)),
        ("path", lambda: rowdelta.to_parquet(tmp_path, None)),
        ("tracker", lambda: rowdelta.Publisher(model, tmp_path)),
        ("target", lambda: rowdelta.Replica(tracker, tmp_path)),
        ("target", lambda: setattr(replica, "target", None)),
        ("delta", lambda: rowdelta.apply_delta(model, {})),
        ("Delta.merge", lambda: rowdelta.Delta.merge([None])),
        ("staging_dir", lambda: rowdelta.Replica(model, tmp_path, staging_dir=1)),
        ("timeout", lambda: rowdelta.Replica(model, tmp_path, timeout="1")),
        ("timeout", lambda: trainer.publisher.flush("1")),
        ("interval", lambda: replica.follow("1")),
        ("seq", lambda: rowdelta.rollback(tmp_path, "1")),
        ("keep_snapshots", lambda: rowdelta.compact(tmp_path, None)),
        ("indices", lambda: stream.stream([1], torch.ones(1, 1))),
        ("rows", lambda: stream.put("a", torch.ones(1, 1))),
        ("an offset", lambda: rowdelta.RawEmbeddingStreamer(["a"], None, [1], Recorder())),
    ]
    options = "top_percentage per_table_percentage max_bytes max_age wire snapshot_every "
    options += "keep_snapshots max_queue_bytes file_bytes retries backoff timeout storage_options"
    options += " resume keep_seconds"
    for name in options.split():
        calls.append((name, lambda n=name: rowdelta.Publisher(tracker, tmp_path, **{n: "1"})))
    for name, call in calls:
        with pytest.raises(rowdelta.ArgumentError, match=name):
            call()
    stream.close()
