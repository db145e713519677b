"""A dict that is fed from ``get_delta``, as Parquet, holds just what the model serves."""

import copy
import pickle
import random

import pytest
import torch

import rowdelta
from rowdelta.model.storage import access
from tests.support.models.batches import DIM
from tests.support.models.collisions import (
    AWKWARD,
    ROWS,
    Managed,
    features,
    feed,
    hand_over,
    parquet_rows,
    served,
    shuffle_owners,
    traffic,
)
from tests.support.oracles import train

pytest.importorskip("pyarrow")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.parquet"


def test_deltas_of_a_model_that_trains(file):
    model = Managed()
    tracker = rowdelta.track(model, "embedding", ["often", "seldom", "top"])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    stores, tombstones = {name: {} for name in tracker.consumers}, 0
    for step in range(36):
        train(model, optimizer, features(traffic(step % 24)))
        tracker.get_unique_ids("seldom", peek=True), tracker.get_raw_ids("seldom")
        if step == 20:
            model, tracker = copy.deepcopy((model, tracker))
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for name, period in [("often", 3), ("seldom", 18)]:
            if step % period == period - 1:
                delta = pickle.loads(pickle.dumps(tracker.get_delta(name)))
                tombstones += feed(stores[name], delta, file)
                assert stores[name] == served(model)
        if step % 9 == 8:
            feed(stores["top"], tracker.get_delta("top", 0.01), file)
            assert stores["top"].keys() == served(model).keys()
    raw_ids = list(stores["often"])
    assert tombstones > ROWS // 2
    assert model.eval()(features(raw_ids))[:, :DIM].tolist() == list(stores["often"].values())


@pytest.mark.parametrize(("make_map", "awkward"), AWKWARD)
def test_ids_that_move_leave_and_return(make_map, awkward, file):
    tracker = rowdelta.track(model := Managed(make_map()).eval())
    rng, store, ever, tombstones = random.Random(0), {}, set(), 0
    for _ in range(8):
        for _ in range(rng.randint(1, 3)):
            shuffle_owners(model, rng, awkward)
            tracker.get_raw_ids()
        tombstones += feed(store, tracker.get_delta(), file)
        assert store == served(model)
        ever.update(store)
    assert tombstones > 4 and awkward in ever


def test_a_cleared_consumer_and_a_map_that_changes_during_a_read(file, monkeypatch):
    tracker = rowdelta.track(model := Managed().eval())
    hand_over(model, {0: 10})
    tracker.clear()
    store, read_rows = served(model), access.read_rows
    hand_over(model, {0: 11})
    with monkeypatch.context() as patch:
        patch.setattr(access, "read_rows", lambda *a: hand_over(model, {0: 12}) or read_rows(*a))
        assert feed(store, tracker.get_delta(), file) == 1
    hand_over(model, {0: 13})
    assert feed(store, tracker.get_delta(), file) == 1 and store == served(model)
    assert [(row["row_id"], row["raw_id"]) for row in parquet_rows(file)] == [(0, 11), (0, 13)]


def test_a_delta_that_an_earlier_release_pickled(file):
    tracker = rowdelta.track(model := Managed().eval())
    hand_over(model, {0: -1})
    model(features([3]))
    delta = tracker.get_delta()
    del vars(delta)["evictions"]
    delta = pickle.loads(pickle.dumps(delta))
    rowdelta.to_parquet(delta, file)
    with pytest.raises(rowdelta.DeltaError, match="which raw ids it evicts"):
        rowdelta.to_parquet(delta, file, evictions=True)
    assert [row["raw_id"] for row in parquet_rows(file)] == [-1, None]
    assert rowdelta.Delta.merge([delta]).evictions is None
