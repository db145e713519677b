"""Two real gloo ranks, against a diff of the weights that TorchRec gathers."""

import itertools
import os
import time
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from helpers import (
    Processed,
    Small,
    bag,
    kjt,
    one,
    random_bags,
    read,
    request,
    same_state,
    sequence,
)
from sharding import CPU, gathered, run_ranks, shard
from test_apply import quantized
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig
from torchrec.distributed.types import ShardingEnv2D
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

import rowdelta
from rowdelta.stream import store
from rowdelta.stream.log import Log

ROWS, DIM = 41, 16  # an odd number of rows splits unevenly
POOLED = {
    "tw": "table_wise",
    "tw2": "table_wise",
    "rw": "row_wise",
    "cw": "column_wise_4",
    "cw_local": "column_wise_local",
    "trw": "table_row_wise",
    "dp": "data_parallel",
    "dense_cw": ("column_wise", "dense"),
    "dense_rw": ("row_wise", "dense"),
}
SEQUENCES = {"s_tw": "table_wise", "s_rw": "row_wise", "s_cw": "column_wise"}
LAYOUT = POOLED | SEQUENCES
FEATURES = [*LAYOUT, "shared"]
FUSED = [name for name, kind in LAYOUT.items() if kind != "data_parallel" and "dense" not in name]


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        extra = {"rw": ["shared"], "cw": ["shared"]}
        self.ebc = EmbeddingBagCollection(
            [bag(n, [n, *extra.get(n, [])], ROWS, DIM) for n in POOLED]
        )
        self.ec = EmbeddingCollection([sequence(n, [n], ROWS, DIM) for n in SEQUENCES])
        self.head = nn.Linear(DIM, 1)

    def forward(self, features):
        pooled, sequences = self.ebc(features), self.ec(features)
        rows = [pooled.values().view(-1, DIM), *(sequences[name].values() for name in SEQUENCES)]
        return self.head(torch.cat(rows)).sub(1).square().sum()


def fqn(name):
    return f"ec.embeddings.{name}" if name in SEQUENCES else f"ebc.embedding_bags.{name}"


def build(layout=LAYOUT, fused=RowWiseAdagrad, dense=optim.Adagrad):
    torch.manual_seed(0)
    model = Zoo()
    tables = [model.get_parameter(f"{fqn(name)}.weight") for name in FUSED]
    _apply_optimizer_in_backward(fused, tables, {"lr": 0.05})
    sharded = shard(model, layout)
    parameters = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    return sharded, dense(list(parameters.values()), lr=0.05)


def batch(seed, rank):
    return random_bags(2 * seed + rank, 2, 2, ROWS, FEATURES)


def step(model, optimizer, features):
    optimizer.zero_grad()
    model(features).backward()
    optimizer.step()


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def moved(before, after, name):
    key = f"{fqn(name)}.weight"
    return (before[key] != after[key]).any(1).nonzero().view(-1).tolist()


def ids_and_deltas(rank):
    warnings.simplefilter("ignore", rowdelta.RowDeltaWarning)
    for fused, dense in [(optim.SGD, optim.Adam), (RowWiseAdagrad, optim.SGD)]:
        model, optimizer = build(fused=fused, dense=dense)
        tracker, replica = rowdelta.track(model), Zoo()
        assert tracker.fqn_to_feature_names() == rowdelta.track(Zoo()).fqn_to_feature_names()
        assert rowdelta.accessed_features(model) == rowdelta.accessed_features(replica)
        replica.load_state_dict(first := gathered(model))

        def ship(tracker=tracker, replica=replica, model=model):
            rowdelta.apply_delta(replica, rowdelta.Delta.merge(everyone(tracker.get_delta())))
            assert same_state(replica, gathered(model))

        for seed in range(3):
            optimizer.zero_grad()
            loss = model(kjt(batch(seed, rank)))
            by_rank = everyone(read(tracker, peek=True))
            for table, names in tracker.fqn_to_feature_names().items():
                asked = {i for r in (0, 1) for n in names for ids in batch(seed, r)[n] for i in ids}
                assert set(by_rank[0][table] + by_rank[1][table]) == asked, table
            ship()  # between forward and backward
            loss.backward()
            optimizer.step()
            ship()
        before = gathered(model)
        assert all(moved(first, before, name) for name in LAYOUT)

        bags = {name: [[]] for name in FEATURES} | {"tw": [[ROWS + 5]]}
        step(model, optimizer, kjt(bags | {name: [[1]] for name in SEQUENCES}))
        assert moved(before, gathered(model), "tw") == [0]  # FBGEMM's stand-in
        ship()
        torch.manual_seed(5)
        model.load_state_dict(Zoo().state_dict())
        ship()


def test_ids_and_deltas_of_every_layout(tmp_path):
    run_ranks(ids_and_deltas, tmp_path)


def accumulators(model):
    """This rank's row-wise state, from TorchRec's fused optimizer: {fqn: {row: value}}."""
    found = {}
    for key, entry in model.fused_optimizer.state_dict()["state"].items():
        (value,) = [v for name, v in entry.items() if name.endswith("momentum1")]
        for piece in value.local_shards():
            for row, x in enumerate(piece.tensor.tolist(), piece.metadata.shard_offsets[0]):
                found.setdefault(key.removesuffix(".weight"), {}).setdefault(row % ROWS, []).append(
                    x
                )
    return {key: {row: sum(x) / len(x) for row, x in rows.items()} for key, rows in found.items()}


def modes(rank):
    for mode in ("embedding", "momentum_last", "momentum_diff", "rowwise_adagrad"):
        model, optimizer = build()
        others = [name for name in LAYOUT if name not in FUSED]
        tracker = rowdelta.track(model, mode, skip=others if mode == "rowwise_adagrad" else [])
        step(model, optimizer, kjt(batch(0, rank)))
        tracker.clear()
        weights, earlier = gathered(model), accumulators(model)
        for seed in (1, 2):
            step(model, optimizer, kjt(batch(seed, rank)))
        now, rows = accumulators(model), tracker.get_unique(peek=True)
        delta = tracker.get_delta()
        assert len(now) >= 6
        for table in rows if mode == "embedding" else now:
            ids, states = rows[table]
            if mode == "embedding":
                columns = delta.tables[table].columns
                expected = weights[f"{table}.weight"][ids]
                assert torch.equal(states, expected if columns is None else expected[:, columns])
                continue
            base = earlier[table] if mode != "momentum_last" else dict.fromkeys(range(ROWS), 0)
            expected = torch.tensor([now[table][i] - base[i] for i in ids.tolist()])
            assert expected.abs().sum() > 0
            torch.testing.assert_close(states, expected)
    with pytest.raises(rowdelta.TrackingError, match="SGD keeps none"):
        rowdelta.track(build(fused=optim.SGD)[0], "momentum_last")


def test_modes_read_each_tables_own_state(tmp_path):
    run_ranks(modes, tmp_path)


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
                for c in Log(log).contents(Log(log).record(1))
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
    assert rowdelta.Replica(other, log).sync() == 7 and same_state(gathered(other), final)
    if rank == 0:
        torch.save(final, folder / "final")


def three_ranks(rank, folder):
    model, _ = build(dict.fromkeys(LAYOUT, "row_wise"))
    assert rowdelta.Replica(model, folder / "log").sync() == 7
    assert same_state(gathered(model), torch.load(folder / "final"))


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
    tracker, write = rowdelta.track(model), store._write_local
    replica = rowdelta.Replica(Zoo(), folder)
    with rowdelta.Publisher(tracker, folder, retries=0, timeout=60) as publisher:
        publisher.publish()
        publisher.flush()
        step(model, optimizer, kjt(batch(0, rank)))
        if rank == 1:
            store._write_local = lambda *_: open("/dev/full/x", "wb")  # noqa: SIM115
        with pytest.raises(rowdelta.StreamError, match="/dev/full"):
            publisher.publish()
            publisher.flush()
        store._write_local = write
        assert replica.sync() == 1
        dist.barrier()
        assert publisher.publish() == 2
    assert replica.sync() == 2 and same_state(replica.target, gathered(model))


def test_a_failure_on_one_rank_leaves_every_ranks_rows_pending(tmp_path):
    run_ranks(one_rank_fails, tmp_path, tmp_path / "log")


def one_rank_dies(rank, folder, hangs):
    model, optimizer = build()
    tracker = rowdelta.track(model)
    tracker.get_delta()  # compiles the kernels, which must not count against the timeout
    dist.barrier()
    publisher = rowdelta.Publisher(tracker, folder, timeout=10)
    publisher.publish()
    publisher.flush()
    published = gathered(model)
    step(model, optimizer, kjt(batch(0, rank)))
    if rank == 1:
        store._write_local = lambda *_: time.sleep(600) if hangs else os._exit(1)
        publisher.publish()
        time.sleep(600)
    with pytest.raises(rowdelta.StreamError, match="another rank has died or did not answer"):
        publisher.publish()
        publisher.flush()
    replica = rowdelta.Replica(Zoo(), folder)
    assert replica.sync() == 1 and same_state(replica.target, published)


@pytest.mark.parametrize("hangs", [False, True], ids=["dies", "hangs"])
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


def beside_torchrec(rank):
    model = shard(Small(), "table_wise")
    theirs = model.init_torchrec_delta_tracker(DeltaTrackerConfig())
    ours, before = rowdelta.track(model), gathered(model)
    for seed in range(3):
        model(kjt(random_bags(2 * seed + rank))).sum().backward()
    assert not same_state(before, gathered(model))
    ids = {table: rows for table, rows in read(ours).items() if rows}
    assert ids == {table: rows.tolist() for table, rows in theirs.get_unique_ids().items()}
    assert len(ids) == 2 * rank


def test_agrees_and_coexists_with_torchrecs_tracker(tmp_path):
    run_ranks(beside_torchrec, tmp_path)


def by_hand(rank):
    tracker = rowdelta.track(shard(Small(), "row_wise"))
    tracker.record_ids(one([3, 30]))
    tracker.mark("ebc.embedding_bags.item", [4, 40])
    assert list(read(tracker).values()) == [[[3], [4]], [[30], [40]]][rank]


def test_marking_by_hand_takes_global_ids(tmp_path):
    run_ranks(by_hand, tmp_path)


def test_what_is_not_supported_says_what_to_do(one_rank):
    stale = rowdelta.track(model := Small())
    sharded = shard(model, "table_wise")
    with pytest.raises(rowdelta.TrackingError, match="track on the sharded"):
        stale.get_delta()
    with pytest.raises(rowdelta.ExportError, match=r"Replica\(model, url\)\.sync\(\)"):
        rowdelta.export(sharded, (one([1]),))
    sharded.module.ebc._env = ShardingEnv2D.__new__(ShardingEnv2D)
    with pytest.raises(rowdelta.TrackingError, match="2D parallelism"):
        rowdelta.track(sharded)
