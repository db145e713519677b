"""A poll costs the same in a long log, and no gap in the log hides the head from it."""

import shutil

import pytest

import rowdelta
from rowdelta.log.format.records import FLOOR, record_name
from rowdelta.log.read import poller
from rowdelta.log.storage.log import Log
from tests.support.models.recommenders import Small
from tests.support.models.towers import data_bytes, fetched
from tests.support.models.trainer import Trainer, synced
from tests.support.stores import CALLS, intercept, treat_as_long

pytestmark = pytest.mark.host_only("it tests the log")


@pytest.fixture(autouse=True)
def every_log_is_long(monkeypatch):
    treat_as_long(monkeypatch)
    monkeypatch.setattr(poller, "_RELIST_SECONDS", float("inf"))


@pytest.fixture
def calls_of(monkeypatch):
    def count(url, action):
        calls = []
        with monkeypatch.context() as patch:
            for kind in CALLS:
                intercept(patch, url, [kind], lambda call, *_, k=kind: calls.append(k) or call())
            action()
        return calls

    return count


def test_an_idle_poll_takes_four_reads_and_no_listing(url, calls_of):
    (trainer := Trainer(url)).publish(3)
    rowdelta.promote(url, 2)
    replica, held = synced(url), synced(url, channel="stable")
    assert calls_of(url, replica.sync) == ["read"] * 4
    assert calls_of(url, held.sync) == ["read"] * 2
    trainer.publish()
    assert calls_of(url, replica.sync) == ["read"] * 5  # with the data file
    assert replica.position.seq == 4 and trainer.is_served_by(replica)


def test_a_replica_that_is_behind_finds_the_head_in_a_few_reads(tmp_path, calls_of):
    (trainer := Trainer(tmp_path)).publish()
    watcher, first = poller.LogPoller(Log.at(tmp_path), None), synced(tmp_path).position
    for head in range(2, 71):
        trainer.publish_as_is()
        found = []
        calls = calls_of(tmp_path, lambda found=found: found.append(watcher.poll(first)))
        assert found[0].goal == head and calls.count("read") <= min(4 * head, 32)
        assert calls.count("list") <= 1  # of the checkpoints


@pytest.mark.parametrize("floor", [b"junk", b"1", b"7", b"200", b"9" * 20])
def test_a_wrong_floor(floor, tmp_path, calls_of):
    (trainer := Trainer(tmp_path)).publish(2)
    replica = synced(tmp_path)
    (tmp_path / FLOOR).write_bytes(floor)
    for count in (3, 1, 10):
        assert trainer.publish(count) == replica.sync() and trainer.is_served_by(replica)
        assert replica.status.lag == 0 and len(calls_of(tmp_path, replica.sync)) == 4


def test_a_replica_gets_past_the_gap_after_a_channels_history(tmp_path):
    (trainer := Trainer(tmp_path, snapshot_every=None)).publish()
    behind = synced(tmp_path)
    trainer.publish()
    at_the_gap = synced(tmp_path)
    rowdelta.promote(tmp_path, 2)
    trainer.publish(5)
    rowdelta.compact(tmp_path)
    assert Log.at(tmp_path).listing().commits == [1, 2, 7]
    for replica in (behind, at_the_gap):
        assert replica.sync() == 7 and trainer.is_served_by(replica)


def test_a_replica_gets_past_the_seqs_that_a_takeover_has_skipped(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish(2)
    replica = synced(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("rowdelta.log.admin.takeover._STEPS", [10])
        trainer.states[rowdelta.rollback(tmp_path, 1)] = trainer.states[1]
    assert Log.at(tmp_path).listing().commits == [1, 2, 3, 13]
    assert replica.sync() == 13 and trainer.is_served_by(replica)


@pytest.mark.parametrize(("lost", "quiet_polls"), [(1, 0), (3, 1), (7, 2)])
def test_lost_records_are_soon_reported(lost, quiet_polls, tmp_path):
    (trainer := Trainer(tmp_path)).publish(2)
    replica = synced(tmp_path)
    head = trainer.publish(lost + 1)
    for seq in range(3, head):
        (tmp_path / record_name("commits", seq)).unlink()
    assert [replica.sync() for _ in range(quiet_polls)] == [2] * quiet_polls
    with pytest.raises(rowdelta.FormatError, match="missing"):
        replica.sync()
    assert replica.status.lag == head - 2


def test_a_poll_notices_what_a_listing_would(tmp_path):
    (trainer := Trainer(tmp_path, snapshot_every=2, keep_snapshots=1)).publish(2)
    replica = synced(tmp_path)
    trainer.publish(5)  # retention passes the replica
    assert replica.sync() == 7 and trainer.is_served_by(replica)
    for length in (7, 3, 5):  # the log is started anew
        shutil.rmtree(tmp_path)
        (trainer := Trainer(tmp_path)).publish(length)
        assert replica.sync() == length and trainer.is_served_by(replica)
    (tmp_path / record_name("commits", 5)).unlink()
    with pytest.raises(rowdelta.FormatError, match="commits have vanished"):
        replica.sync()


def test_a_gap_that_no_poll_notices_is_found_by_the_next_listing(tmp_path, monkeypatch):
    Trainer(tmp_path).publish(2)
    replica = synced(tmp_path)
    (trainer := Trainer(tmp_path)).publish(2)
    rowdelta.rollback(tmp_path, 3)
    for seq in (3, 4):
        (tmp_path / record_name("commits", seq)).unlink()
    assert replica.sync() == 2
    monkeypatch.setattr(poller, "_RELIST_SECONDS", -1)
    trainer.states[5] = trainer.states[3]
    assert replica.sync() == 5 and trainer.is_served_by(replica)


def test_a_replica_that_is_far_behind_takes_the_snapshot(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path, snapshot_every=9)).publish()
    replica = synced(tmp_path)
    trainer.publish(9)
    reads = fetched(monkeypatch, tmp_path)
    assert replica.sync() == 10 and trainer.is_served_by(replica)
    checkpoint = rowdelta.inspect(tmp_path)["commits"][-1]
    assert checkpoint["kind"] == "checkpoint" and data_bytes(reads) == checkpoint["bytes"]


def test_a_stuck_replica_reads_each_record_once(tmp_path, calls_of):
    Trainer(tmp_path).publish()
    replica = synced(tmp_path)
    (trainer := Trainer(tmp_path, model=Small(rows=60))).publish(6)

    def poll():
        with pytest.raises(rowdelta.DeltaError):
            replica.sync()

    for _ in range(2):
        trainer.publish()
        calls = calls_of(tmp_path, poll)
    assert calls.count("read") == 1
