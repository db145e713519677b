"""Replicas that read a healthy row store."""

import pytest
import torch

import rowdelta
from tests.support.models.batches import ROWS, one
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.processes import in_a_fork
from tests.support.rollouts import Narrow, Squashed, batch, serves, successor, trainer_of
from tests.support.row_stores import (
    Deployment,
    every_row,
    expire_leases,
    follower_of,
    generations_in,
    replica_of,
)


def metrics(replica):
    return replica.metrics().row_store


def test_rows_are_pinned_until_the_store_has_them(deployed_anywhere):
    each = deployed_anywhere
    assert each.serves(2) and metrics(each.replica).pinned_rows == 0
    each.trainer.publish(9)
    assert each.replica.sync() == 11 and each.serves(11)
    assert each.serves(11, replica_of(each.url, each.store))
    assert metrics(each.replica).position.seq == 2 and metrics(each.replica).pinned_rows > 0
    each.follower.sync()
    each.replica.sync()
    assert metrics(each.replica).position.seq == 11 and metrics(each.replica).pinned_rows == 0
    assert each.serves(11)


def test_a_commit_waits_for_the_store_once_the_pinned_rows_are_at_their_limit(
    deployed, monkeypatch
):
    monkeypatch.setattr("rowdelta.replica.remote.served_model._MIN_PINNED_BYTES", 6000)
    replica = deployed.replica
    deployed.trainer.publish(9)
    with pytest.raises(rowdelta.StreamError, match=r"waiting for the row store.*follow"):
        replica.sync()
    reached = replica.position.seq
    assert 2 < reached < 11 and deployed.serves(reached) and replica.status.lag == 11 - reached
    assert 0 < metrics(replica).pinned_bytes <= 6000
    deployed.follower.sync()
    assert replica.sync() == 11 and deployed.serves(11) and replica.status.last_error is None


def test_a_request_that_finds_the_store_ahead_catches_up_and_counts_once(deployed):
    replica = deployed.replica
    deployed.trainer.publish(2)
    deployed.follower.sync()
    assert replica.position.seq == 2 and deployed.serves(4)
    figures = replica.metrics()
    assert (figures.row_store.retries, figures.request_errors, figures.requests.count) == (1, 0, 1)
    assert figures.features[USER]["user"].seen == ROWS

    deployed.trainer.publish()
    deployed.follower.sync()
    with pytest.raises(BlockingIOError), replica.pinned(wait=False) as model:
        model(every_row())
    with pytest.raises(rowdelta.RetryRequestError), replica.pinned():
        replica(every_row())
    with replica.pinned() as model:
        torch.testing.assert_close(model(every_row()), deployed.expected(5))


def test_cached_rows_follow_commits_and_small_tables_stay_local(deployed, monkeypatch):
    local = replica_of(deployed.url, deployed.store, cache_bytes=1 << 20)
    assert deployed.serves(2, local) and metrics(local).cache_misses == 0
    monkeypatch.setattr("rowdelta.replica.opening._MAX_LOCAL_BYTES", 0)
    cached = replica_of(deployed.url, deployed.store, cache_bytes=1 << 20)
    assert deployed.serves(2, cached) and metrics(cached).cache_misses == 2 * ROWS
    deployed.trainer.publish(2)
    deployed.follower.sync()
    assert cached.sync() == 4 and deployed.serves(4, cached)
    assert metrics(cached).fetches.count == 1 and metrics(cached).hit_rate == 0.5


@pytest.mark.parametrize("change", ["snapshot", "program", "rollback", "new log"])
def test_a_new_generation_is_filled_beside_the_old_one(deployed_anywhere, change):
    each, kind = deployed_anywhere, Squashed if change == "program" else Small
    replica, (old,) = each.replica, generations_in(each.store)
    each.trainer.publish()
    each.follower.sync()
    if change == "rollback":
        each.trainer.states[rowdelta.rollback(each.url, 2)] = each.trainer.states[2]
    elif change == "new log":
        states, each.trainer = each.trainer.states, trainer_of(Small, each.url)
        each.trainer.states |= states
        each.trainer.publish()
    elif change == "program":
        successor(each.trainer, kind, each.url).publish()
    else:
        each.trainer.publish(snapshot=True)
    with pytest.raises(rowdelta.StreamError, match="waiting for the row store"):
        replica.sync()
    assert each.serves(3) and replica.status.lag == 1
    assert each.serves(3, replica_of(each.url, each.store))

    each.follower.sync()
    assert len(generations_in(each.store)) == 2 and each.serves(3)
    assert replica.sync() == 4 and each.serves(4, kind=kind)
    expire_leases(each.store)
    each.follower.sync()
    assert old not in generations_in(each.store) and each.serves(4, kind=kind)


def test_an_idle_replica_catches_up_once_its_generation_has_gone(deployed):
    assert deployed.serves(2)
    deployed.trainer.publish(snapshot=True)
    expire_leases(deployed.store)
    deployed.follower.sync()
    deployed.follower.sync()
    assert len(generations_in(deployed.store)) == 1 and deployed.serves(3)


def test_logs_and_channels_share_a_store(tmp_path, any_store):
    first = Deployment(tmp_path / "first", any_store)
    (other := trainer_of(Narrow, tmp_path / "other")).publish()
    follower_of(tmp_path / "other", any_store).sync()
    channel = "a b:{c}*"
    first.trainer.publish(3)
    rowdelta.promote(first.url, 3, channel)
    (follower := follower_of(first.url, any_store, channel=channel)).sync()
    stable = replica_of(first.url, any_store, channel=channel)
    for seq in (5, 2, 4):
        rowdelta.promote(first.url, seq, channel)
        follower.sync()
        first.follower.sync()
        assert stable.sync() == seq and first.serves(seq, stable) and first.serves(5)
    assert serves(replica_of(tmp_path / "other", any_store), other)
    with pytest.raises(rowdelta.ArgumentError, match="give both a channel"):
        stable.sync(to=2)


def test_a_trainer_that_is_cast_or_resumed_keeps_the_store_exact(tmp_path, store):
    each = Deployment(tmp_path, store)
    (old,) = generations_in(store)
    each.trainer = successor(each.trainer, Small, tmp_path)
    assert each.serves(2)
    seq = each.trainer.publish()
    each.follower.sync()
    assert generations_in(store) == {old} and each.serves(seq)

    each.trainer.model.double()
    each.trainer.weight(ITEM)[0] += 1e-12
    seq = each.trainer.publish_as_is()
    each.follower.sync()
    assert len(generations_in(store)) == 2
    assert each.replica.sync() == seq and each.serves(seq) and each.replica.audit() == []


def test_on_commit_gets_all_rows(deployed):
    copy, commits = Small(), []

    def on_commit(delta):
        commits.append(delta.position.seq)
        rowdelta.apply_delta(copy, delta)

    replica = replica_of(deployed.url, deployed.store, on_commit=on_commit)
    deployed.trainer.publish()
    assert replica.sync() == 3 and commits == [1, 2, 3]
    assert torch.equal(copy(batch()), deployed.trainer.model(batch()))


def test_an_id_out_of_range_is_an_error_and_is_counted(deployed):
    for bad in (ROWS, -1, 2**62):
        with pytest.raises(IndexError):
            deployed.replica(one([bad]))
    assert deployed.replica.metrics().features[USER]["user"].out_of_range == 3
    assert deployed.serves(2)


def test_a_forked_child_has_connections_of_its_own(deployed_anywhere):
    assert deployed_anywhere.serves(2)

    def check():
        assert all(deployed_anywhere.serves(2) for _ in range(5))

    join = in_a_fork(check)
    check()
    join()


def test_opening_says_what_it_waits_for(tmp_path, store):
    trainer_of(Small, tmp_path).publish()
    follower, reasons = follower_of(tmp_path, store), []

    def on_wait(reason, is_fault):
        reasons.append(reason)
        if "Is rowdelta follow --row-store running?" in reason:
            follower.sync()

    assert replica_of(tmp_path, store, on_wait=on_wait).position.seq == 1
    assert any("waiting for the row store" in reason for reason in reasons)
