"""Sharded trainers and replicas, on real gloo ranks."""

import itertools
import os
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

import rowdelta
from rowdelta.log.read.downloads import download
from rowdelta.log.storage import store
from rowdelta.log.storage.log import Log
from tests.support.models.batches import kjt, request
from tests.support.models.recommenders import Processed, quantized
from tests.support.models.zoo import DIM, LAYOUT, ROWS, Zoo, batch, build, fqn, moved, step
from tests.support.oracles import same_state
from tests.support.processes import run_ranks
from tests.support.sharding import CPU, gathered, shard


def publishing(rank, folder):
    model, optimizer = build()
    tracker, log = rowdelta.track(model, "embedding"), folder / "log"
    follower = rowdelta.Replica(Zoo(), log)
    options = {"top_percentage": 0.3, "file_bytes": 2000, "snapshot_every": 5}
    with rowdelta.Publisher(tracker, log, **options) as publisher:
        publisher.publish()
        publisher.flush()
        assert follower.sync() == 1 and same_state(follower.target, gathered(model))
        cells = len(LAYOUT) * ROWS * DIM
        assert (
            sum(
                t.values.numel()
                for c in next(download(Log.at(log), [Log.at(log).record(1)]))
                for t in c.tables.values()
            )
            == cells
        )

        for seed in range(3):
            before = {key: value.clone() for key, value in follower.target.state_dict().items()}
            step(model, optimizer, kjt(batch(seed, rank)))
            now = gathered(model)
            assert publisher.publish() == seed + 2
            publisher.flush()
            follower.sync()
            served = follower.target.state_dict()
            for name in LAYOUT:
                key, sent = f"{fqn(name)}.weight", moved(before, served, name)
                change = (now[key] - before[key]).norm(dim=1)
                assert sent and torch.equal(served[key][sent], now[key][sent])  # whole rows
                assert change[sent].min() >= change.topk(len(sent)).values[-1] - 1e-5
                assert len(sent) == -(-3 * int(change.count_nonzero()) // 10)
        publisher.publish(full=True)
        publisher.publish()  # nothing to send, and due a checkpoint
        step(model, optimizer, kjt(batch(9, rank)))
        assert publisher.publish(full=True) == 7
    final = gathered(model)
    assert follower.sync() == 7 and same_state(follower.target, final)

    other, _ = build(
        dict.fromkeys(LAYOUT, "row_wise") | {"rw": "column_wise", "tw": "data_parallel"}
    )
    replica = rowdelta.Replica(other, log)
    assert replica.sync() == 7 and same_state(gathered(other), final)
    assert replica.audit() == follower.audit() == []
    if rank == 0:
        torch.save(final, folder / "final")


def three_ranks(rank, folder):
    model, _ = build(dict.fromkeys(LAYOUT, "row_wise"))
    assert rowdelta.Replica(model, folder / "log").sync() == 7
    assert same_state(gathered(model), torch.load(folder / "final"))
    a_part_on_a_channel(rank, folder / "log")


def a_part_on_a_channel(rank, log):
    part = shard(nn.ModuleDict({"tower": Zoo().ebc}), dict.fromkeys(LAYOUT, "row_wise"))
    whole, fed = rowdelta.Replica(Zoo(), log), {}

    def feed(delta):
        for name, rows in delta.tables.items():
            fed.setdefault(f"{name}.weight", torch.zeros(ROWS, DIM))[rows.ids] = rows.values

    def check(seq):
        whole.sync(to=seq)
        expected = nn.ModuleDict({"tower": whole.target.ebc})
        assert same_state(gathered(part), expected) and same_state(fed, expected)

    options = {"rename": {"ebc.": "tower."}, "subset": True, "channel": "stable"}
    replica = rowdelta.Replica(part, log, on_commit=feed, **options)
    for seq in (2, 7, 3):
        if rank == 0:
            rowdelta.promote(log, seq)
        assert replica.sync() == seq and replica.audit() == []
        check(seq)
    assert replica.sync(to=1) == 1
    check(1)
    with pytest.raises(rowdelta.ArgumentError, match="beyond channel"):
        replica.sync(to=4)
    assert replica.sync() == 3
    check(3)


def test_publishing_to_replicas_of_any_layout(tmp_path):
    run_ranks(publishing, tmp_path, tmp_path)
    run_ranks(three_ranks, tmp_path, tmp_path, ranks=3)
    final, log, features = torch.load(tmp_path / "final"), tmp_path / "log", batch(3, 0)
    assert not rowdelta.verify(log).problems

    model = Zoo()  # the way from a sharded trainer to a serving file
    rowdelta.Replica(model, log).sync()
    rowdelta.save(rowdelta.export(model, (kjt(features),)), tmp_path / "model.pt2")
    assert same_state(rowdelta.load(tmp_path / "model.pt2"), final)

    fresh = quantized(model, torch.qint8)(kjt(features))
    for _ in range(2):
        loaded = rowdelta.Replica(rowdelta.load(rowdelta.export(Zoo(), (kjt(features),))), log)
        small = rowdelta.Replica(quantized(Zoo(), torch.qint8), log)
        assert loaded.sync() == small.sync() == 7
        assert same_state(loaded.target, final) and torch.equal(small(kjt(features)), fresh)
        rowdelta.compact(log)


def one_rank_fails(rank, folder):
    model, optimizer = build()
    tracker, write = rowdelta.track(model), store.LocalStore.write
    replica = rowdelta.Replica(Zoo(), folder)
    with rowdelta.Publisher(tracker, folder, retries=0, timeout=60) as publisher:
        publisher.publish()
        publisher.flush()
        step(model, optimizer, kjt(batch(0, rank)))
        if rank == 1:
            store.LocalStore.write = lambda *_: open("/dev/full/x", "wb")  # noqa: SIM115
        with pytest.raises(rowdelta.StreamError, match="/dev/full"):
            publisher.publish()
            publisher.flush()
        store.LocalStore.write = write
        assert replica.sync() == 1
        dist.barrier()
        assert publisher.publish() == 2
    assert replica.sync() == 2 and same_state(replica.target, gathered(model))


def test_a_failure_on_one_rank_leaves_every_ranks_rows_pending(tmp_path):
    run_ranks(one_rank_fails, tmp_path, tmp_path / "log")


def one_rank_dies(rank, folder, hangs):
    model, optimizer = build()
    tracker = rowdelta.track(model)
    with rowdelta.Publisher(tracker, folder.with_name("other")) as publisher:
        publisher.publish()  # compiles the kernels, which must not count against the timeout
    dist.barrier()
    publisher = rowdelta.Publisher(tracker, folder, timeout=10)
    publisher.publish()
    publisher.flush()
    published = gathered(model)
    step(model, optimizer, kjt(batch(0, rank)))
    if rank == 1:
        store.LocalStore.write = lambda *_: time.sleep(600) if hangs else os._exit(1)
        publisher.publish()
        time.sleep(600)
    with pytest.raises(rowdelta.StreamError, match="another rank has died or did not answer"):
        publisher.publish()
        publisher.flush()
    replica = rowdelta.Replica(Zoo(), folder)
    assert replica.sync() == 1 and same_state(replica.target, published)


@pytest.mark.parametrize(
    "hangs", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["dies", "hangs"]
)
def test_a_rank_is_lost_in_the_middle_of_a_publish(hangs, tmp_path):
    run_ranks(one_rank_dies, tmp_path, tmp_path / "log", hangs, survivors=1)


@dataclass
class Batch(Pipelineable):
    dense: torch.Tensor
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.fp, self.head = Processed().fp, nn.Linear(24, 1)

    def forward(self, batch):
        loss = self.head(self.fp(batch.features).values()).sub(1).square().sum()
        return loss, loss.detach()


def pipelined(rank, folder):
    model = shard(WithLoss(), {"user": "table_wise", "item": "column_wise"})
    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    pipeline = TrainPipelineSparseDist(model, optim.SGD(parameters.values(), 0.05), CPU)
    batches = (Batch(*request(2 * seed + rank)[0]) for seed in itertools.count())
    replica, before = rowdelta.Replica(WithLoss(), folder), gathered(model)
    with rowdelta.Publisher(rowdelta.track(model), folder) as publisher:
        for _ in range(4):
            pipeline.progress(batches)
            publisher.publish()
    after = gathered(model)
    assert pipeline._pipelined_modules
    assert replica.sync() == 4 and same_state(replica.target, after)
    assert not any(torch.equal(before[name], after[name]) for name in after)


def test_feature_processors_under_a_train_pipeline(tmp_path):
    run_ranks(pipelined, tmp_path, tmp_path / "log")
