"""Two real gloo ranks, against a diff of the weights that TorchRec gathers."""

import warnings

import pytest
import torch
from torch import optim
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig
from torchrec.distributed.types import ShardingEnv2D
from torchrec.optim import RowWiseAdagrad

import rowdelta
from tests.support.models.batches import kjt, one, random_bags
from tests.support.models.recommenders import Small
from tests.support.models.zoo import (
    FEATURES,
    FUSED,
    LAYOUT,
    ROWS,
    SEQUENCES,
    ZOO_TABLES,
    Zoo,
    batch,
    build,
    moved,
    step,
)
from tests.support.oracles import read, same_state
from tests.support.processes import run_ranks
from tests.support.sharding import everyone, gathered, shard


def ids_and_deltas(rank):
    warnings.simplefilter("ignore", rowdelta.RowDeltaWarning)
    for fused, dense in [(optim.SGD, optim.Adam), (RowWiseAdagrad, optim.SGD)]:
        model, optimizer = build(fused=fused, dense=dense)
        tracker, replica = rowdelta.track(model), Zoo()
        assert tracker.fqn_to_feature_names() == ZOO_TABLES
        assert rowdelta.accessed_features(model) == rowdelta.accessed_features(replica)
        replica.load_state_dict(first := gathered(model))

        def ship(tracker=tracker, replica=replica, model=model):
            rowdelta.apply_delta(replica, rowdelta.Delta.merge(everyone(tracker.get_delta())))
            assert same_state(replica, gathered(model))

        for seed in range(3):
            optimizer.zero_grad()
            loss = model(kjt(batch(seed, rank)))
            by_rank = everyone(read(tracker, peek=True))
            for table, names in ZOO_TABLES.items():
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


def limited_deltas(rank):
    model, optimizer = build()
    tracker, replica = rowdelta.track(model, "embedding"), Zoo()
    replica.load_state_dict(gathered(model))
    step(model, optimizer, kjt(batch(0, rank)))
    for share in (0.4, 0.4, 1.0):
        # Another thread's collective on the training group would pair up with any of the read's.
        under_way = torch.ones(1)
        if rank == 0:
            work = torch.distributed.all_reduce(under_way, async_op=True)
        delta = tracker.get_delta(top_percentage=share)
        if rank == 1:
            work = torch.distributed.all_reduce(under_way, async_op=True)
        work.wait()
        assert under_way.item() == 2 and delta.num_rows
        rowdelta.apply_delta(replica, rowdelta.Delta.merge(everyone(delta)))
        assert same_state(replica, gathered(model)) == (share == 1)
    tracker.detach()


def test_ranks_agree_on_a_limited_delta_apart_from_the_training_group(tmp_path):
    run_ranks(limited_deltas, tmp_path)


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
