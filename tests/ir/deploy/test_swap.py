"""One served program in place of another."""

import threading
import weakref

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from rowdelta.ir.deploy.swap import copy_state, release, transfer_tracking
from rowdelta.ir.runtime import memory
from tests.support.models import collisions
from tests.support.models.batches import one
from tests.support.models.recommenders import ITEM, USER, Small, bag
from tests.support.oracles import read, same_state
from tests.support.processes import on_this_device
from tests.support.weightless import builder, filled, weightless_program


class Squashed(Small):
    def forward(self, features):
        return super().forward(features).sigmoid()


class Reshaped(nn.Module):
    """Has lost rows of one table and a feature of the other, and has gained a table."""

    def __init__(self):
        super().__init__()
        tables = [bag("new", ["user"]), bag("item", ["item"]), bag("user", ["user"], rows=10)]
        self.ebc = EmbeddingBagCollection(tables)

    def forward(self, features):
        return self.ebc(features).values()


@pytest.fixture(scope="module")
def builders():
    models = {cls: cls() for cls in (Small, Squashed, Reshaped)}
    return {
        cls: builder(weightless_program(rowdelta.export(model, (one([1]),)), model).data)
        for cls, model in models.items()
    }


def test_state_is_copied_while_the_old_program_serves(builders):
    model, batch = Small(), one([1], [2])
    old, answers, done = filled(builders[Small].build(), model), [], threading.Event()

    def serve():
        while not done.is_set() or not answers:
            answers.append(old(batch))

    server = threading.Thread(target=on_this_device(serve))
    server.start()
    try:
        new = builders[Squashed].build()
        assert copy_state(old, new)
    finally:
        done.set()
        server.join()
    assert answers and all(torch.equal(answer, model(batch)) for answer in answers)
    assert same_state(new, model) and not any(read(new.tracker).values())
    old.load_state_dict(Small().state_dict())
    assert torch.equal(new(batch), model(batch).sigmoid())


def test_state_of_another_form_is_not_copied(builders):
    for old, cls in [
        (builders[Small].build(), Small),  # it has none
        (filled(builders[Small].build(), Small()), Reshaped),
        (filled(builders[Small].build(), Small()).half(), Small),
    ]:
        new = builders[cls].build()
        assert not copy_state(old, new)
        with pytest.raises(rowdelta.RowDeltaError, match="has not been filled"):
            new(one([1]))


def test_tracking_continues_for_what_both_have(builders):
    old = filled(builders[Small].build(), Small())
    new = filled(builders[Reshaped].build(), Reshaped())
    old(one([7]))
    old.tracker.feature_stats(reset=True)
    old.tracker.add_consumer("late")
    old(one([1, 30], [2], [3]))
    new(one([4], [5]))
    transfer_tracking(old, new)
    new(one([6]))

    assert new.tracker.consumers == ["default", "late"]
    added = {"ebc.embedding_bags.new": [4, 6], ITEM: [2, 3, 5]}
    assert read(new.tracker) == added | {USER: [1, 4, 6, 7]}
    assert read(new.tracker, "late") == added | {USER: [1, 4, 6]}
    assert new.tracker.feature_stats(reset=True) == {
        "ebc.embedding_bags.new": {"user": (2, 0)},
        ITEM: {"item": (2, 0)},
        USER: {"user": (4, 0)},
    }
    assert new.tracker.feature_stats()[USER] == {"user": (0, 0)}
    assert read(old.tracker, "late") == {USER: [1, 30], ITEM: [2, 3]}


def test_id_maps_and_raw_ids_are_passed_on():
    model = collisions.Managed()
    for step in range(4):
        model(collisions.features(collisions.traffic(step)))
    batch = collisions.features(collisions.traffic(3))
    recipe = builder(weightless_program(rowdelta.export(model.eval(), (batch,)), model).data)
    old, new = filled(recipe.build(), model), recipe.build()
    assert len(old(batch).unique(dim=0)) > 1
    assert copy_state(old, new) and not any(read(new.tracker).values())
    transfer_tracking(old, new)
    raw_ids = new.tracker.get_raw_ids()[collisions.TABLE]
    assert set(raw_ids[0].tolist()) == set(collisions.traffic(3))
    assert read(new.tracker) == read(old.tracker)
    assert torch.equal(new(batch), model(batch))


def test_a_released_program_frees_its_tables_without_a_collection(builders, monkeypatch):
    monkeypatch.setattr(memory, "MIN_MAPPED_BYTES", 64)
    model, batch = Small(), one([1], [2])
    old, new = filled(builders[Small].build(), model), builders[Small].build()
    tracker, kept = old.tracker, old.state_dict()[f"{ITEM}.weight"]
    table = weakref.ref(old.get_parameter(f"{USER}.weight").untyped_storage())
    assert copy_state(old, new) and table() is not None
    release(old)
    assert table() is None and torch.equal(kept, model.state_dict()[f"{ITEM}.weight"])
    assert torch.equal(new(batch), model(batch))
    with pytest.raises(rowdelta.RowDeltaError, match="has been replaced"):
        old(batch)
    with pytest.raises(rowdelta.TrackingError, match="detached"):
        tracker.get_unique_ids()
