"""Sharded towers keep their unsharded names, also where only some ranks hold a tower."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel, comm
from torchrec.distributed import embedding_tower_sharding as sharding
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection

import rowdelta
from tests.support.models.batches import DIM, kjt, random_bags
from tests.support.models.recommenders import bag, sequence
from tests.support.oracles import looked_up, read, same_state
from tests.support.processes import run_ranks
from tests.support.sharding import CPU, everyone

TABLES = {
    "many.towers.0.embedding.embedding_bags.user": ["user"],
    "many.towers.1.embedding.embedding_bags.item": ["item"],
    "many.towers.2.embedding.embedding_bags.scored": ["scored"],
    "one.embedding.embeddings.history": ["history"],
}


class Head(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.values())


class SequenceHead(nn.Linear):
    def forward(self, sequences):
        return super().forward(sequences["history"].values())


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        towers = []
        for name in ("user", "item", "scored"):
            tables = EmbeddingBagCollection([bag(name, [name])], is_weighted=name == "scored")
            towers.append(EmbeddingTower(tables, Head(DIM, 2)))
        self.many = EmbeddingTowerCollection(towers)
        history = EmbeddingCollection([sequence("history", ["history"])])
        self.one = EmbeddingTower(history, SequenceHead(DIM, 2))
        self.top = nn.Linear(8, 1)

    def forward(self, features, scored):
        return self.top(torch.cat([self.many(features, scored), self.one(features)], dim=1))


def request(seed):
    bags = random_bags(seed, features=["item", "user", "scored"])
    scored = {"scored": bags.pop("scored")}
    bags["history"] = [[seed], [seed + 1], [40], [seed]]  # one row for each example
    return (kjt(bags), kjt(scored, weighted=True)), bags | scored


def sharded(model, hosts):
    """Towers 1 and 2, and the lone tower, go to the last host."""
    ranks = dist.get_world_size()
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks // hosts)

    def plan(tower, host):
        (name,) = sharding.EmbeddingTowerSharder().shardable_parameters(tower)
        _apply_optimizer_in_backward(torch.optim.SGD, tower.embedding.parameters(), {"lr": 0.1})
        size = ranks // hosts
        its_plan = plans.construct_module_sharding_plan(
            tower.embedding,
            {name: plans.row_wise()},
            local_size=size,
            world_size=size,
            device_type="cpu",
        )[name]
        its_plan.compute_kernel, its_plan.sharding_type = "fused", "table_row_wise"
        its_plan.ranks = [host * size + rank for rank in range(size)]
        for rank, shard in zip(its_plan.ranks, its_plan.sharding_spec.shards, strict=True):
            shard.placement = torch.distributed._remote_device(f"rank:{rank}/cpu")
        return {name: its_plan}

    first, second, third = model.many.towers
    many = plan(first, 0) | plan(second, hosts - 1) | plan(third, hosts - 1)
    by_path = {"many": many, "one": plan(model.one, hosts - 1)}
    whole = ShardingPlan({path: EmbeddingModuleShardingPlan(p) for path, p in by_path.items()})
    sharders = [sharding.EmbeddingTowerSharder(), sharding.EmbeddingTowerCollectionSharder()]

    def on_the_cpu(device_ids, **options):  # TorchRec's device_ids only suit a GPU
        return DistributedDataParallel(**options)

    with mock.patch.object(sharding, "DistributedDataParallel", on_the_cpu):
        return DistributedModelParallel(model, device=CPU, plan=whole, sharders=sharders)


def train_and_serve(rank, url, hosts):
    ranks = dist.get_world_size()
    model = sharded(Towers(), hosts)
    tracker = rowdelta.track(model, mode="embedding", consumers=["default", "deltas"])
    assert tracker.fqn_to_feature_names() == TABLES
    dense = [p for name, p in model.named_parameters() if "embedding" not in name]
    optimizer = torch.optim.SGD(dense, 0.1)
    whole, by_deltas, twin = Towers(), Towers(), sharded(Towers(), hosts)
    followers = [rowdelta.Replica(whole, url), rowdelta.Replica(twin, url)]
    probe, answers = request(30 + rank)[0], []

    with rowdelta.Publisher(tracker, url, top_percentage=0.5) as publisher:
        for step in range(3):
            requests = [request(ranks * step + other) for other in range(ranks)]
            optimizer.zero_grad()
            model(*requests[rank][0]).square().sum().backward()
            optimizer.step()
            by_rank = everyone(read(tracker))
            seen = {fqn: sorted(i for ids in by_rank for i in ids[fqn]) for fqn in TABLES}
            assert seen == looked_up(TABLES, *(bags for _, bags in requests))
            publisher.publish()
            publisher.publish(full=True)
            publisher.flush()
            with tracker.paused(), torch.no_grad():
                answers.append(model(*probe))
                for follower in followers:
                    follower.sync()
                    torch.testing.assert_close(follower(*probe), answers[-1])
        assert not publisher.audit()
    assert not torch.equal(answers[0], answers[-1])
    assert [follower.audit() for follower in followers] == [[], []]

    for fqn in TABLES:
        tracker.mark(fqn)
    rowdelta.apply_delta(by_deltas, rowdelta.Delta.merge(everyone(tracker.get_delta("deltas"))))
    assert same_state(by_deltas, whole)


@pytest.mark.host_only("it shards a model")
def test_towers_on_one_rank(one_rank, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    for name in ("_INTRA_PG", "_CROSS_PG"):  # TorchRec keeps these for the life of the process
        monkeypatch.setattr(comm, name, None)
    train_and_serve(0, tmp_path, hosts=1)


def test_towers_that_only_one_of_two_ranks_holds(tmp_path):
    run_ranks(train_and_serve, tmp_path, tmp_path / "log", 2)


@pytest.mark.parametrize("rebuild", [False, True])
def test_unsharded_towers_export(rebuild):
    model = Towers()
    program = rowdelta.load(rowdelta.export(model, request(0)[0]), rebuild=rebuild)
    inputs, bags = request(1)
    torch.testing.assert_close(program(*inputs), model(*inputs))
    assert read(program.tracker) == looked_up(TABLES, bags)
