"""Digests, interrupts and slow ranks, on real gloo ranks."""

import itertools
import time
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan

import rowdelta
from rowdelta._utils import ranks
from rowdelta.log.storage import store
from tests.support.interrupts import interrupted
from tests.support.models.batches import kjt
from tests.support.models.recommenders import bag
from tests.support.models.trainer import synced
from tests.support.models.zoo import LAYOUT, Zoo, batch, build, fqn, step
from tests.support.oracles import same_state
from tests.support.processes import run_ranks
from tests.support.sharding import CPU, everyone, gathered, shard


def local_parts(model, name):
    value = model.state_dict()[f"{name}.weight"]
    if hasattr(value, "local_shards"):
        return [part.tensor.data for part in value.local_shards()]
    return [value.data]


def unseen_writes(rank, log):
    model, optimizer = build()
    options = {"snapshot_every": 6, "file_bytes": 700, "wire": "int8"}
    follower = rowdelta.Replica(Zoo(), log)

    def write_unseen(row):
        """To one column shard on the last rank that has any, or to every copy of a table."""
        for name in LAYOUT:
            parts = local_parts(model, fqn(name))
            last = max(r for r, count in enumerate(everyone(len(parts))) if count)
            if rank == last or name == "dp":
                parts[-1][row, 1] += 5

    def publish_and_compare():
        publisher.publish()
        publisher.flush()
        follower.sync()
        dist.barrier()
        torch.testing.assert_close(follower.target.state_dict(), gathered(model), atol=0.05, rtol=0)
        assert follower.audit() == []

    with rowdelta.Publisher(rowdelta.track(model), log, **options) as publisher:
        publisher.publish()
        step(model, optimizer, kjt(batch(0, rank)))
        assert publisher.audit() == {}
        publish_and_compare()
        write_unseen(3)
        assert publisher.audit() == {fqn(name): 1 for name in LAYOUT}
        publish_and_compare()
        write_unseen(5)
        publish_and_compare()
        for _ in range(2):
            publisher.publish()
        write_unseen(7)
        publish_and_compare()
    assert same_state(follower.target, gathered(model)) and not rowdelta.verify(log).problems

    other, _ = build(
        dict.fromkeys(LAYOUT, "row_wise") | {"rw": "column_wise", "tw": "data_parallel"}
    )
    replica = synced(log, other)
    assert replica.audit() == []
    if rank == 1:
        for name in ("rw", "tw", "cw"):
            local_parts(other, fqn(name))[0][0, 0] += 1
    assert replica.audit() == sorted(map(fqn, ("rw", "tw", "cw")))
    replica.sync()
    assert replica.audit() == [] and same_state(gathered(other), gathered(model))


def test_unseen_writes_and_audits_under_every_sharding(tmp_path):
    run_ranks(unseen_writes, tmp_path, tmp_path / "log")


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.ebc = EmbeddingBagCollection([bag("t", ["t"], 6, 8)])

    def forward(self, features):
        return self.ebc(features).values().sum()


def split_by_columns():
    model = Split()
    _apply_optimizer_in_backward(optim.SGD, model.parameters(), {"lr": 0.1})
    return shard(model, "column_wise")


def train(model, seed):
    before = gathered(model)
    model(kjt({"t": [[seed % 6]]})).backward()
    assert not same_state(before, gathered(model))


# A rank that is interrupted in the first lines has not joined the call, so the others wait for it.
UNDER_WAY = 60


def one_rank_interrupted(call, victim, line):
    """Whether this rank is the victim, and the call had fewer lines."""
    if dist.get_rank() == victim:
        interrupt, _ = interrupted(call, line)
        return interrupt is None
    try:
        call()
    except rowdelta.StreamError as error:
        assert f"rank {victim}" in str(error)
    return False


def interrupted_publishes(rank, log, step):
    model = split_by_columns()
    with rowdelta.Publisher(rowdelta.track(model), log, snapshot_every=None) as publisher:
        publisher.publish()
        publisher.flush()
        replica = synced(log, Split())
        for number, line in enumerate(itertools.count(UNDER_WAY, 23 * step)):
            train(model, line)
            is_through = one_rank_interrupted(publisher.publish, number % 2, line)
            seq = publisher.publish()
            publisher.flush()
            assert everyone(seq) == [seq] * 2 and replica.sync() == seq
            assert same_state(replica.target, gathered(model)), line
            if any(everyone(is_through)):
                break
    assert number * step > 50 and not rowdelta.verify(log).problems


def interrupted_syncs(rank, log, step):
    model, target = split_by_columns(), split_by_columns()
    with rowdelta.Publisher(rowdelta.track(model), log, snapshot_every=None) as publisher:
        publisher.publish()
        publisher.flush()
        replica, refusals = synced(log, target), 0
        for number, line in enumerate(itertools.count(UNDER_WAY, 17 * step)):
            states = [gathered(model)]
            train(model, line)
            states.append(gathered(model))
            publisher.publish()
            publisher.flush()
            is_through = one_rank_interrupted(replica.sync, number % 2, line)
            try:
                with replica.pinned():
                    serves = True
            except rowdelta.StreamError:
                serves = False
            served = gathered(target)
            refusals += not serves
            assert not serves or any(same_state(served, state) for state in states), line
            replica.sync()
            with replica.pinned():
                assert same_state(gathered(target), states[1]), line
            if any(everyone(is_through)):
                break
    assert number * step > 50 and refusals


@pytest.mark.parametrize("scenario", [interrupted_publishes, interrupted_syncs])
def test_one_rank_is_interrupted(scenario, tmp_path, is_thorough):
    run_ranks(scenario, tmp_path, tmp_path / "log", 1 if is_thorough else 2)


def slow_by_a_fake_clock(rank, log):
    """Each file takes rank 1 a whole timeout. Each report of progress restarts rank 0's wait."""
    now, reports = [0.0], []
    send = ranks.BackgroundRanks._round

    def slow(method):
        def call(*args):
            now[0] += 1000
            return method(*args)

        return call

    def recording(self, message):
        received = send(self, message)
        reports.extend(each for each in received if each.is_busy)
        return received

    ranks.time = types.SimpleNamespace(monotonic=lambda: now[0])
    ranks.BackgroundRanks._round = recording
    if rank == 1:
        store.LocalStore.write = slow(store.LocalStore.write)
        store.LocalStore.read = slow(store.LocalStore.read)
    model, target = split_by_columns(), split_by_columns()
    replica = rowdelta.Replica(target, log, timeout=1000)
    options = {"timeout": 1000, "file_bytes": 1, "max_queue_bytes": 3000}
    with rowdelta.Publisher(rowdelta.track(model), log, **options) as publisher:
        publisher.publish()
    while_publishing = len(reports)
    assert replica.sync() == 1 and same_state(gathered(target), gathered(model))
    assert while_publishing > 0 and len(reports) > while_publishing, reports


def test_a_slow_rank_reports_its_progress_to_the_others(tmp_path):
    run_ranks(slow_by_a_fake_clock, tmp_path, tmp_path / "log")


def slow_but_healthy(rank, log):
    model, target = split_by_columns(), split_by_columns()
    tracker = rowdelta.track(model)
    with rowdelta.Publisher(tracker, log.with_name("other")) as publisher:
        publisher.publish()  # compiles the kernels, which must not count against the timeout
    dist.barrier()
    replica = rowdelta.Replica(target, log, timeout=6)
    publisher = rowdelta.Publisher(tracker, log, timeout=6, file_bytes=1, max_queue_bytes=3000)
    if rank == 1:  # six files take longer than the timeout, and each far less
        write, read = store.LocalStore.write, store.LocalStore.read
        store.LocalStore.write = lambda *args: time.sleep(1.2) or write(*args)
        store.LocalStore.read = lambda *args: time.sleep(0.6) or read(*args)
    with publisher:
        publisher.publish()
    assert replica.sync() == 1 and same_state(gathered(target), gathered(model))


@pytest.mark.slow
def test_a_slow_rank_does_not_time_the_others_out(tmp_path):
    run_ranks(slow_but_healthy, tmp_path, tmp_path / "log")


def on_a_subset(rank, log):
    group = dist.new_group([0, 1])
    dist.new_group([1, 2])  # so that the ranks belong to different numbers of groups
    if rank == 2:
        return
    model = Split()
    choice = {"t": plans.row_wise()}
    plan = plans.construct_module_sharding_plan(model.ebc, choice, None, 2, 2, "cpu")
    env = ShardingEnv.from_process_group(group)
    sharded = DistributedModelParallel(model, env, CPU, ShardingPlan({"ebc": plan}))
    tracker = rowdelta.track(sharded)
    for seq in (1, 2, 3):
        with rowdelta.Publisher(tracker, log, timeout=60) as publisher:
            assert publisher.publish() == seq
        assert synced(log, sharded).audit() == []


def test_a_publisher_can_be_made_again_on_a_subset_of_ranks(tmp_path):
    run_ranks(on_a_subset, tmp_path, tmp_path / "log", ranks=3)
