"""Stores that lose data or go down, and followers that die or race. No answer may be wrong."""

import concurrent.futures
import contextlib
import random

import pytest
import torch

import rowdelta
from tests.support.models.recommenders import ITEM, USER
from tests.support.models.trainer import files
from tests.support.processes import wait_until
from tests.support.row_stores import (
    Deployment,
    every_row,
    expire_leases,
    follower_of,
    generations_in,
    replica_of,
)

BLOCKS = "rowdelta:*}:[0-9]*"


def save(store):
    return {
        node: {key: node.client.dump(key) for key in node.client.keys("*")} for node in store.all
    }


def go_back(node, saved):
    """Lose a node's newest writes, as a failover does."""
    node.client.flushall()
    for key, data in saved[node].items():
        node.client.restore(key, 0, data)


def evict(store, pattern, rng=None):
    keys = store.keys(pattern)
    if keys:
        key = min(keys) if rng is None else rng.choice(sorted(keys))
        keys[key].client.delete(key)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("flush", "has lost a part"),
        ("block", "has lost rows of"),
        ("short block", "has lost rows of"),
        ("marker", "has lost a part"),
        ("failover", "has gone back from seq 4 to seq 2"),
    ],
)
def test_lost_data_gives_an_error_until_it_is_repaired(deployed_anywhere, fault, message):
    each, store = deployed_anywhere, deployed_anywhere.store
    saved = save(store)
    each.trainer.publish(2)
    each.follower.sync()
    assert each.replica.sync() == 4
    if fault == "flush":
        store.flush()
    elif fault == "failover":
        go_back(store.all[-1], saved)
    elif fault == "short block":
        key, node = min(store.keys(BLOCKS).items())
        node.client.set(key, node.client.get(key)[:-1])
    else:
        evict(store, BLOCKS if fault == "block" else "*:marker")
    with pytest.raises(rowdelta.StreamError, match=message):
        each.replica(every_row())
    assert "block" in fault or message in str(each.replica.status.last_error)

    each.trainer.publish()
    follower_of(each.url, store).sync()
    assert each.replica.sync() == 5 and each.serves(5) and each.replica.audit() == []
    expire_leases(store)
    each.follower.sync()
    each.follower.sync()
    assert len(generations_in(store)) == 1


def test_a_lost_directory_costs_no_refill(deployed):
    before = generations_in(deployed.store)
    assert deployed.serves(2)
    for key, node in deployed.store.keys("*{directory}*").items():
        node.client.delete(key)
    assert deployed.replica.sync() == 2 and deployed.serves(2)
    deployed.follower.sync()
    assert generations_in(deployed.store) == before
    assert deployed.serves(2, replica_of(deployed.url, deployed.store))


def test_a_store_that_is_down_shows_while_the_log_is_still_followed(tmp_path, start_nodes):
    with start_nodes(1) as store:
        each, (node,) = Deployment(tmp_path, store), store.all
        node.client.save()
        replica = each.replica
        node.kill()
        each.trainer.publish()
        for action in (
            lambda: replica(every_row()),
            replica.sync,
            each.follower.sync,
            replica.audit,
        ):
            with pytest.raises(rowdelta.StreamError, match=r"the row store 'redis://127.*fails"):
                action()
        assert replica.position.seq == 3 and replica.metrics().is_failing
        assert replica.metrics().row_store.fetch_errors == 1
        with pytest.raises(BlockingIOError), replica.pinned(wait=False):
            pass
        node.start()
        assert each.serves(3) and replica.sync() == 3 and replica.status.last_error is None


def test_a_reply_that_comes_too_late_is_not_taken_for_the_next(deployed):
    (node,) = deployed.store.all
    assert deployed.serves(2)
    client = deployed.replica._served.client._client
    for connection in client.connection_pool._available_connections:
        connection._sock.settimeout(0.05)
        connection.socket_timeout = connection._parser._socket_timeout = 0.05
    node.client.client_pause(60_000, all=False)  # scripts wait, and the command below does not
    try:
        with pytest.raises(rowdelta.StreamError, match="Timeout"):
            deployed.replica(every_row())
    finally:
        node.client.client_unpause()
        client.connection_pool.reset()
    assert deployed.serves(2)


def test_a_full_store_refuses_writes_and_goes_on_serving(deployed):
    (node,), replica = deployed.store.all, deployed.replica
    deployed.trainer.publish()
    node.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(rowdelta.StreamError, match="maxmemory"):
            deployed.follower.sync()
        assert replica.sync() == 3 and deployed.serves(3)
    finally:
        node.client.config_set("maxmemory", 0)
    deployed.follower.sync()
    assert deployed.follower.position.seq == replica.sync() == 3 and deployed.serves(3)


def test_a_full_store_loses_its_old_generations_first(deployed):
    (node,) = deployed.store.all
    assert deployed.serves(2)
    deployed.trainer.publish(snapshot=True)
    deployed.follower.sync()
    assert len(generations_in(deployed.store)) == 2
    expire_leases(deployed.store)
    deployed.trainer.publish(snapshot=True)
    node.client.config_set("maxmemory", 1)
    try:
        for _ in range(3):
            with pytest.raises(rowdelta.StreamError, match="maxmemory"):
                deployed.follower.sync()
    finally:
        node.client.config_set("maxmemory", 0)
    assert len(deployed.store.keys("*:0")) == 1 and len(generations_in(deployed.store)) <= 2


@pytest.mark.parametrize("fate", ["deleted", "stalled"])
def test_a_replica_leaves_a_generation_that_no_follower_keeps(deployed, fate, monkeypatch):
    (old,), replica = generations_in(deployed.store), deployed.replica
    successor = follower_of(f"local://{deployed.url}", deployed.store)
    if fate == "deleted":
        deployed.store.all[0].client.delete(*deployed.store.keys(f"rowdelta:{old.decode()}:*"))
    else:
        monkeypatch.setattr("rowdelta.replica.remote.served_model._STALL_SECONDS", -1)
        deployed.trainer.publish()
    successor.sync()
    seq = replica.sync()
    assert deployed.serves(seq) and replica.metrics().row_store.position.seq == seq
    assert deployed.serves(seq, replica_of(deployed.url, deployed.store))


def test_a_request_does_not_queue_behind_a_sync_that_waits(deployed, monkeypatch):
    monkeypatch.setattr("rowdelta.replica.remote.syncer._MAX_WAIT_SECONDS", 300)
    replica = deployed.replica
    deployed.trainer.publish(snapshot=True)
    evict(deployed.store, BLOCKS)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(replica.sync)
        wait_until(lambda: replica._syncer._is_waiting)
        with pytest.raises(rowdelta.StreamError, match="has lost rows"):
            replica(every_row())
        deployed.follower.sync()
        assert syncing.result() == 3 and deployed.serves(3)


def test_a_partition_can_move_to_another_node(tmp_path, valkey_cluster):
    valkey_cluster.flush()
    each = Deployment(tmp_path, valkey_cluster)
    assert each.serves(2)
    marker, home = min(valkey_cluster.keys("*:marker").items())
    away, slot = (
        next(n for n in valkey_cluster.all if n is not home),
        home.cluster("KEYSLOT", marker),
    )
    for source, target in [(home, away), (away, home)]:
        target.cluster("SETSLOT", slot, "IMPORTING", source.cluster("MYID"))
        source.cluster("SETSLOT", slot, "MIGRATING", target.cluster("MYID"))
        source.client.migrate(
            "127.0.0.1", target.port, source.cluster("GETKEYSINSLOT", slot, 999), 0, 60_000
        )
        for node in [target, *valkey_cluster.all]:
            node.cluster("SETSLOT", slot, "NODE", target.cluster("MYID"))
        seq = each.trainer.publish()
        each.follower.sync()
        assert each.replica.sync() == seq and each.serves(seq)


@pytest.mark.parametrize("place", ["row", "stamp", "cache", "pinned"])
def test_an_audit_finds_a_wrong_row_anywhere(deployed, place):
    deployed.trainer.publish()
    replica = deployed.replica
    assert deployed.serves(3) and replica.audit() == []
    reader = replica._served.reader
    if place in ("row", "stamp"):
        for key, node in deployed.store.keys(BLOCKS).items():
            node.client.setrange(key, 9 if place == "row" else 2, b"wrong")
    elif place == "cache":
        next(iter(reader._caches.values()))._rows[:, 0] += 1
    else:
        next(iter(reader.pinned.runs.values()))[0].rows[0, 0] += 1
    differing = replica.audit()
    assert differing and set(differing) <= {USER, ITEM} and replica.metrics().is_failing
    deployed.follower.sync()
    assert replica.sync() == 3 and replica.audit() == [] and deployed.serves(3)


def test_a_damaged_delta_is_passed_by_way_of_a_checkpoint(tmp_path, store):
    each = Deployment(tmp_path, store, snapshot_every=4)
    replica = each.replica
    each.trainer.publish(4)
    each.trainer.publisher.close()
    (damaged,) = [path for path in files(tmp_path / "data") if path.name.startswith(f"{4:020d}")][
        :1
    ]
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    with pytest.raises(rowdelta.FormatError, match="checksum"):
        each.follower.sync()
    assert each.follower.position.seq == 3 and each.serves(3)
    each.follower.sync()
    assert replica.sync() == each.follower.position.seq >= 6 and each.serves(6)


def test_a_follower_carries_on_by_deltas_past_a_checkpoint(tmp_path, store):
    each = Deployment(tmp_path, store, snapshot_every=12)
    before = generations_in(store)
    each.trainer.publish(13)
    each.trainer.publisher.close()
    follower_of(tmp_path, store).sync()
    assert generations_in(store) == before and each.serves(15)


def test_the_store_stays_behind_by_the_delay(deployed, monkeypatch):
    follower, now = follower_of(deployed.url, deployed.store, delay=1), [0]
    monkeypatch.setattr("rowdelta.row_store.follower.monotonic", lambda: now[0])
    reached = []
    for now[0] in (0, 0.6, 1.2, 1.8):
        deployed.trainer.publish()
        follower.sync()
        reached.append(follower.position.seq)
    assert reached == [2, 2, 3, 4]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_events_gives_a_wrong_answer(tmp_path, any_store, seed, is_thorough):
    """Between any two scripts of a follower, anything else may happen: also another follower."""
    each, rng, saved = Deployment(tmp_path, any_store), random.Random(seed), [save(any_store)]
    replicas, answers = [each.replica, replica_of(tmp_path, any_store)], []
    expected = {}

    def request():
        replica = rng.choice(replicas)
        answer, seq = replica(every_row()), replica.position.seq
        if seq not in expected:
            expected[seq] = each.expected(seq)
        torch.testing.assert_close(answer, expected[seq])
        answers.append(seq)

    def follow(depth):
        follower = follower_of(tmp_path, any_store)
        run = follower._client.run

        def run_one_by_one(calls):
            replies = []
            for call in calls:
                if rng.random() < 0.06 and depth < 2:
                    event(depth + 1)
                if rng.random() < 0.004:
                    raise Killed
                replies += run([call])
            return replies

        follower._client.run = run_one_by_one
        with contextlib.suppress(Killed):
            follower.sync()

    def event(depth):
        weights = {
            request: 8,
            lambda: follow(depth): 6 if depth == 0 else 1,
            each.trainer.publish: 4,
            rng.choice(replicas).sync: 3,
            lambda: saved.append(save(any_store)): 1,
            lambda: go_back(rng.choice(any_store.all), saved[-1]): 0.7,
            lambda: evict(any_store, "*", rng): 0.7,
            lambda: expire_leases(any_store): 0.3,
            lambda: each.trainer.publish(snapshot=True): 0.3,
        }
        with contextlib.suppress(rowdelta.StreamError):
            rng.choices(list(weights), list(weights.values()))[0]()

    for _ in range(1000 if is_thorough else 30):
        event(0)
    seq = each.trainer.publish()
    each.follower.sync()
    assert all(replica.sync() == seq and each.serves(seq, replica) for replica in replicas)
    assert each.replica.audit() == [] and len(set(answers)) > 1
