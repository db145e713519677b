"""Managed collision: rows mean nothing without the raw ids that own them."""

import copy

import pytest
import torch
from torch import optim
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
)
from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingBagCollection

import rowdelta
from rowdelta.cli import main
from tests.support.models.batches import DIM, kjt
from tests.support.models.collisions import (
    MAP,
    ROWS,
    TABLE,
    UNOWNED,
    Managed,
    features,
    feed,
    hashed,
    mch,
    traffic,
)
from tests.support.oracles import read
from tests.support.processes import run_ranks
from tests.support.sharding import everyone, gathered, shard


def residents(state):
    pairs = zip(
        state[f"{MAP}._mch_sorted_raw_ids"], state[f"{MAP}._mch_remapped_ids_mapping"], strict=True
    )
    return {int(raw): int(row) for raw, row in pairs if raw != UNOWNED}


def learn(model, raw_ids):
    model.train().zero_grad()
    model(features(raw_ids)).sub(1).square().sum().backward()
    optim.SGD(model.parameters(), 0.05).step()
    model.eval()


def pairs(raw_ids, rows):
    return list(zip(raw_ids.tolist(), rows.tolist(), strict=True))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("form", ["eager", "loaded", "rebuilt"])
def test_a_replica_matches_after_many_evictions(form, pooled, tmp_path):
    model = Managed(pooled=pooled)
    target = Managed(pooled=pooled).eval()
    if form != "eager":
        rowdelta.save(rowdelta.export(model, (features([1, 2]),)), tmp_path / "m.pt2")
        target = rowdelta.load(tmp_path / "m.pt2", rebuild=form == "rebuilt")
    tracker, replica, seen = (
        rowdelta.track(model),
        rowdelta.Replica(target, tmp_path / "log"),
        set(),
    )
    with rowdelta.Publisher(tracker, tmp_path / "log") as publisher:
        for step in range(30):
            learn(model, traffic(step))
            seen.update(traffic(step))
            if step % 3 == 2:
                publisher.publish()
                publisher.flush()
                replica.sync()
                everything = sorted(seen | {7, UNOWNED})  # resident, evicted and unknown
                with tracker.paused():
                    assert torch.equal(replica(features(everything)), model(features(everything)))
    assert len(next(iter(tracker.get_raw_ids().values())).evicted_rows) > ROWS // 2
    rowdelta.compact(tmp_path / "log")
    (late := rowdelta.Replica(Managed(pooled=pooled), tmp_path / "log")).sync()
    assert residents(late.target.state_dict()) == residents(model.state_dict())

    if form != "eager":
        target.tracker.clear()
        owners = residents(model.state_dict())
        target(features([resident := min(owners), 7]))
        (raw,) = target.tracker.get_raw_ids().values()
        assert set(pairs(raw.raw_ids, raw.rows)) == {(resident, owners[resident]), (7, ROWS - 1)}


def test_each_consumer_gets_its_raw_ids_and_evictions():
    tracker = rowdelta.track(model := Managed(), consumers=["often", "once"])
    all_seen, all_evicted = set(), []
    for step in range(24):
        before = residents(model.state_dict())
        learn(model, traffic(step))
        after = residents(model.state_dict())
        seen = {(raw, after.get(raw, ROWS - 1)) for raw in traffic(step)}
        evicted = [(raw, row) for raw, row in before.items() if after.get(raw) != row]
        all_seen, all_evicted = all_seen | seen, all_evicted + evicted
        raw = tracker.get_raw_ids("often")[TABLE]
        assert pairs(raw.raw_ids, raw.rows) == sorted(seen)
        assert sorted(pairs(raw.evicted_raw_ids, raw.evicted_rows)) == sorted(evicted)
    raw = tracker.get_raw_ids("once")[TABLE]
    assert set(pairs(raw.raw_ids, raw.rows)) == all_seen and raw.dropped == 0
    assert sorted(pairs(raw.evicted_raw_ids, raw.evicted_rows)) == sorted(all_evicted) != []


def test_an_endless_stream_of_new_ids_is_bounded_and_counted():
    tracker, sizes = rowdelta.track(model := Managed().eval()), []
    for step in range(12):
        model(kjt({"item": [list(range(3000 * step, 3000 * step + 3000))], "history": [[]]}))
        if step % 2:
            tracker.get_unique_ids()
            sizes.append(tracker.nbytes)
    raw = tracker.get_raw_ids()[TABLE]
    assert len(set(sizes[1:])) == 1 and len(raw.raw_ids) + raw.dropped == 36_000 > raw.dropped


def test_top_k_still_ships_every_change_of_owner_and_no_more(tmp_path):
    replica, tracker = copy.deepcopy(model := Managed()), rowdelta.track(model, "embedding")
    for step in range(20):
        before = residents(model.state_dict())
        learn(model, traffic(step))
        delta, after = tracker.get_delta(top_percentage=0.01), residents(model.state_dict())
        rowdelta.apply_delta(replica, delta)
        new = sorted(set(after.values()) - {row for raw, row in before.items() if raw in after})
        assert residents(replica.state_dict()) == after and not delta.dense
        assert len(delta.tables[TABLE].ids) <= len(new) + 1
        weights = [m.get_parameter(f"{TABLE}.weight")[new] for m in (replica, model)]
        assert torch.equal(*weights)
    parquet = pytest.importorskip("pyarrow.parquet")
    rowdelta.to_parquet(delta, tmp_path / "rows.parquet")
    rows = parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    assert new and all(after.get(row["raw_id"], ROWS - 1) == row["row_id"] for row in rows)


def test_record_ids_takes_raw_ids():
    tracker = rowdelta.track(model := Managed())
    for _ in range(2):
        learn(model, [7, 100])
    tracker.clear()
    tracker.record_ids(features([7, 8]))
    assert read(tracker)[TABLE] == [residents(model.state_dict())[7]]


def test_a_replica_admits_no_raw_id_of_its_own(tmp_path):
    learn(model := Managed(), [7, 100])
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
    (replica := rowdelta.Replica(Managed().train(), tmp_path)).sync()
    for _ in range(3):
        replica(features([55, 56]))
    assert residents(replica.target.state_dict()) == residents(model.state_dict())


def test_a_quantized_replica():
    def quantize(model):
        mapping = {
            ManagedCollisionEmbeddingBagCollection: QuantManagedCollisionEmbeddingBagCollection
        }
        return quantize_embeddings(model, torch.qint8, False, list(mapping), mapping).eval()

    target, tracker = quantize(model := Managed()), rowdelta.track(model)
    for step in range(12):
        learn(model, traffic(step))
    rowdelta.apply_delta(target, tracker.get_delta())
    tracker.detach()
    raw_ids = list(residents(model.state_dict()))
    assert torch.equal(target(features(raw_ids)), quantize(model)(features(raw_ids)))


def test_metadata_and_a_custom_hash_function(tmp_path, capsys):
    model = Managed(mch(input_hash_func=lambda ids, size: ids % 1000))
    rowdelta.save(rowdelta.export(model, (features([1, 2]),)), tmp_path / "m.pt2")
    assert model.training and list(rowdelta.accessed_features(tmp_path / "m.pt2")) == [TABLE]
    assert main(["inspect", str(tmp_path / "m.pt2")]) == 0
    assert "mc_modules.MCHManagedCollisionModule" in capsys.readouterr().out
    assert rowdelta.load(tmp_path / "m.pt2")(features([3])).shape == (1, 2 * DIM)
    with pytest.raises(rowdelta.ExportError, match="custom hash function"):
        rowdelta.load(tmp_path / "m.pt2", rebuild=True)


def seed_identities(model, raw_ids):
    """Put each id where a lookup in an empty table falls back to, which is its first probe."""
    module, placed = model.get_submodule(MAP), {}
    empty = hashed().eval()
    jagged = kjt({"t": [raw_ids]})["t"]
    for raw, row in zip(raw_ids, empty.remap({"t": jagged})["t"].values().tolist(), strict=True):
        placed[row] = raw
    for row, raw in placed.items():
        module._hash_zch_identities.data[row] = raw
    return {raw: row for row, raw in placed.items()}


@pytest.mark.parametrize("form", ["eager", "loaded", "rebuilt"])
def test_hash_zch_with_seeded_identities(form, tmp_path):
    if form != "eager" and torch.__version__ < "2.13":
        pytest.skip("torch 2.11 cannot trace TorchRec 1.6's HashZch")
    target = copy.deepcopy(model := Managed(hashed(evicts=form != "eager")).eval())
    if form == "eager":
        target_tracker = rowdelta.track(target)
    else:
        rowdelta.save(rowdelta.export(model, (features([1, 2]),)), tmp_path / "m.pt2")
        target = rowdelta.load(tmp_path / "m.pt2", rebuild=form == "rebuilt")
        target_tracker = target.tracker
    model.get_submodule(MAP).reset_intrainer_bulk_eval_mode()  # a CPU can only look ids up
    tracker = rowdelta.track(model)
    for step in (0, 50):
        owners = seed_identities(model, [abs(raw) for raw in traffic(step)])
        delta = tracker.get_delta()
        assert set(pairs(delta.tables[TABLE].raw_ids, delta.tables[TABLE].ids)) == set(
            owners.items()
        )
        rowdelta.apply_delta(target, delta)
        target_tracker.clear()
        with tracker.paused():
            assert torch.equal(target(features(owners)), model(features(owners)))
        raw = target_tracker.get_raw_ids()[TABLE]
        assert pairs(raw.raw_ids, raw.rows) == sorted(owners.items())
        assert read(target_tracker)[TABLE] == sorted(owners.values())
    identities = [m.state_dict()[f"{MAP}._hash_zch_identities"] for m in (target, model)]
    assert torch.equal(*identities)


def test_hash_zch_that_drops_unknown_ids():
    tracker = rowdelta.track(model := Managed(hashed(disable_fallback=True)).eval())
    owners = seed_identities(model, [11, 12])
    model(features([11, 999]))
    raw = tracker.get_raw_ids()[TABLE]
    assert pairs(raw.raw_ids, raw.rows) == [(11, owners[11])]


def sharded_collisions(rank, folder):
    for pooled in (True, False):
        log, model = folder / str(pooled), shard(Managed(pooled=pooled), "row_wise")
        tracker, first = rowdelta.track(model, "embedding"), gathered(model)
        table = TABLE if pooled else "mc._embedding_module.embeddings.t"
        tracker.add_consumer("store")
        store, tombstones = {}, 0
        with rowdelta.Publisher(tracker, log, top_percentage=0.2) as publisher:
            for step in range(24):
                ids = [abs(raw) for raw in traffic(step, rank)]
                model(features(ids)).sub(1).square().sum().backward()
                publisher.publish(full=step == 23)
                if step % 8 == 7:
                    delta = rowdelta.Delta.merge(everyone(tracker.get_delta("store")))
                    tombstones += feed(store, delta, folder / f"{rank}.parquet")
        state, raw = gathered(model), tracker.get_raw_ids()[table]
        owners = residents(state)
        weights = state[f"{table}.weight"]
        assert tombstones and store == {raw: weights[row].tolist() for raw, row in owners.items()}
        assert not torch.equal(first[f"{table}.weight"], state[f"{table}.weight"])
        assert len(raw.evicted_rows) and all(row // 16 == rank for row in raw.rows.tolist())
        assert {row for row in owners.values() if row // 16 == rank} <= set(read(tracker)[table])

        unsharded = rowdelta.Replica(Managed(pooled=pooled).eval(), log)
        same_layout = rowdelta.Replica(shard(Managed(pooled=pooled), "row_wise").eval(), log)
        assert unsharded.sync() == same_layout.sync() == 24
        weight = unsharded.target.state_dict()[f"{table}.weight"]
        assert residents(unsharded.target.state_dict()) == owners
        assert torch.equal(weight, state[f"{table}.weight"])
        gone = [raw for raw in raw.evicted_raw_ids.tolist() if raw not in owners][:1]
        with torch.no_grad():
            assert torch.equal(unsharded(features(owners)), model.eval()(features(owners)))
            assert torch.equal(unsharded(features(gone))[0, :DIM], weight[ROWS - 1])
            assert torch.equal(
                same_layout(features([*owners, 6, 7])), model(features([*owners, 6, 7]))
            )

    model = shard(Managed(hashed()), "row_wise").eval()
    tracker = rowdelta.track(model)
    model.module.get_submodule(MAP)._hash_zch_identities.data[3] = 77 + rank
    rows = tracker.get_delta().tables[TABLE]
    assert pairs(rows.raw_ids, rows.ids) == [(77 + rank, 16 * rank + 3)]
    with torch.no_grad():
        model(features([5, 6, 8, 9]))
    raw = tracker.get_raw_ids()[TABLE]
    assert set().union(*everyone(set(raw.raw_ids.tolist()))) == {5, 6, 8, 9}
    assert read(tracker)[TABLE] == sorted(set(raw.rows.tolist()))


def test_sharded(tmp_path):
    run_ranks(sharded_collisions, tmp_path, tmp_path)
