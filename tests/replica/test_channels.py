"""Canaries: ``sync(to=)``, channels, and the history that retention keeps for them."""

import shutil

import pytest

import rowdelta
from rowdelta.log.storage.log import Log
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, synced
from tests.support.oracles import same_state

pytestmark = pytest.mark.host_only("it tests the log")


def test_sync_goes_to_any_seq_and_shows_no_state_on_the_way_back(url):
    (trainer := Trainer(url, snapshot_every=3, keep_snapshots=None)).publish(6)
    seen = []
    replica = rowdelta.Replica(Small(), url, on_commit=lambda _: seen.append(replica.position.seq))
    for seq in (2, 5, 5, 3, 1, 6, 4):
        before = replica.position
        seen.clear()
        assert replica.sync(to=seq) == seq and trainer.is_served_by(replica)
        assert replica.status.lag == 6 - seq and replica.audit() == []
        if before is not None and before.seq > seq:
            assert set(seen) == {seq}
    assert replica.sync() == 6 and trainer.is_served_by(replica)
    with pytest.raises(rowdelta.ArgumentError, match="holds 1 to 6"):
        replica.sync(to=7)
    with replica.follow(), pytest.raises(rowdelta.ArgumentError, match="would not stay"):
        replica.sync(to=2)


def test_a_canary_gets_a_commit_before_the_fleet(url):
    (first := Trainer(url)).publish(3)
    fleet, canary = (rowdelta.Replica(Small(), url, channel=name) for name in ("stable", "é/.."))
    assert fleet.sync() == 0 and "has no channel 'stable'" in str(fleet.status.last_error)
    (second := Trainer(url)).publish(2)
    states = first.states | second.states
    for stable, trial in [(1, 2), (2, 5), (4, 3), (2, 2), (5, 1)]:
        rowdelta.promote(url, stable)
        rowdelta.promote(url, trial, channel="é/..")
        for replica, seq in [(fleet, stable), (canary, trial)]:
            assert replica.sync() == seq and same_state(replica.target, states[seq])
            assert (replica.status.lag, replica.status.last_error) == (0, None)
    with pytest.raises(rowdelta.ArgumentError, match="beyond channel"):
        canary.sync(to=2)
    rowdelta.drop_channel(url, "stable")
    with pytest.raises(rowdelta.FormatError, match=r"no channel 'stable'; it has \['é/..'\]"):
        fleet.sync()


def test_retention_keeps_what_a_channel_needs_and_then_lets_go(url):
    (trainer := Trainer(url, snapshot_every=2, keep_snapshots=1)).publish(2)
    rowdelta.promote(url, 2)
    trainer.publish(8)
    rowdelta.compact(url)
    assert Log.at(url).listing().commits == [1, 2, 10] and not rowdelta.verify(url).problems
    replica = synced(url, channel="stable")
    assert replica.position.seq == 2 and trainer.is_served_by(replica)
    with pytest.raises(rowdelta.ArgumentError, match="with gaps"):
        rowdelta.promote(url, 5)

    rowdelta.promote(url, 10)
    assert replica.sync() == 10 and trainer.is_served_by(replica)
    rowdelta.drop_channel(url, "stable")
    rowdelta.compact(url)
    assert Log.at(url).listing().commits == [10]


def test_a_channel_can_go_back_three_times_whatever_retention_has_deleted(url):
    trainer, promoted = Trainer(url, snapshot_every=2, keep_snapshots=1), []
    for _ in range(5):
        promoted.append(rowdelta.promote(url, trainer.publish(5)))
        rowdelta.promote(url, promoted[-1])  # a repeat uses up no place
    trainer.publish(5)
    rowdelta.compact(url)
    assert promoted[0] not in Log.at(url).listing().commits and not rowdelta.verify(url).problems
    fleet = synced(url, channel="stable")
    for seq in promoted[-2:0:-1]:
        assert rowdelta.promote(url, back=True) == seq
        assert fleet.sync() == seq and trainer.is_served_by(fleet)
        rowdelta.compact(url)
    for arguments, words in [
        ({"back": True}, "remembers no position before"),
        ({"back": True, "channel": "other"}, "has no channel 'other'"),
        ({"back": True, "seq": 3}, "either seq or back"),
        ({}, "either seq or back"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=words):
            rowdelta.promote(url, **arguments)
    assert fleet.sync() == promoted[1]


def test_a_fenced_trainer_learns_whether_it_was_a_rollback(url):
    (first := Trainer(url)).publish(2)
    (second := Trainer(url)).publish(2)
    with pytest.raises(rowdelta.FencedError, match="another writer"):
        first.publish()
    rowdelta.rollback(url, 3)
    with pytest.raises(rowdelta.FencedError, match=r"a rollback to seq 3 has taken over .* seq 5"):
        second.publish()


def test_a_pointer_that_is_damaged_or_of_another_log_moves_nobody(tmp_path):
    (trainer := Trainer(tmp_path)).publish(3)
    rowdelta.promote(tmp_path, 2)
    replica, pointer = synced(tmp_path, channel="stable"), tmp_path / "channels" / "stable.json"
    good = pointer.read_text()
    pointer.write_text(good.replace('"seq":2', '"seq":3'))
    with pytest.raises(rowdelta.FormatError, match="fails its checksum"):
        replica.sync()
    assert "channel 'stable'" in rowdelta.verify(tmp_path).problems[0]

    pointer.write_text(good)
    shutil.rmtree(tmp_path / "commits")
    Trainer(tmp_path).publish(3)
    with pytest.raises(rowdelta.FormatError, match="promote another seq"):
        replica.sync()
    assert replica.position.seq == 2 and trainer.is_served_by(replica)
    for name in ("", "a\n", "x" * 65, 1):
        with pytest.raises(rowdelta.ArgumentError, match="channel"):
            rowdelta.Replica(Small(), tmp_path, channel=name)
