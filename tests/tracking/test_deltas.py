"""A consumer's deltas are complete, whatever else it reads and however the model is written."""

import copy
import itertools
import random
from functools import partial

import pytest
import torch
from torch import nn

import rowdelta
from tests.support.interrupts import interrupted
from tests.support.models import collisions
from tests.support.models.batches import one
from tests.support.models.rankers import Ranker, ids, step
from tests.support.models.recommenders import USER, Small
from tests.support.oracles import read, same_state, train


@pytest.mark.parametrize("mode", ["id_only", "embedding"])
def test_reads_of_ids_take_no_row_out_of_a_delta(mode):
    served, rng = copy.deepcopy(model := Ranker()), random.Random(0)
    tracker, optimizer = rowdelta.track(model, mode), torch.optim.SGD(model.parameters(), 0.01)
    unread, unshipped = set(), set()
    for _ in range(40):
        rows = rng.sample(range(1000), 3)
        train(model, optimizer, torch.tensor([rows]))
        unread.update(rows), unshipped.update(rows)
        action = rng.choice(["ids", "unique", "delta", "copy"])
        if action == "delta":
            delta = tracker.get_delta()
            assert delta.tables["items"].ids.tolist() == sorted(unshipped)
            rowdelta.apply_delta(served, delta)
            assert same_state(served, model)
            unread, unshipped = set(), set()
        elif action == "copy":
            assert copy.deepcopy(tracker).get_delta().num_rows == len(unshipped)
        else:
            got = tracker.get_unique_ids() if action == "ids" else tracker.get_unique()
            assert getattr(got["items"], "ids", got["items"]).tolist() == sorted(unread)
            unread = set()
    tracker.get_unique_ids()
    tracker.clear()
    assert tracker.get_delta().num_rows == 0


def test_a_read_of_ids_leaves_the_evictions_to_the_delta():
    model = collisions.Managed()
    for _ in range(2):
        model(collisions.features(range(100, 140)))
    tracker = rowdelta.track(model, "embedding", ["default", "untouched"])
    for _ in range(2):
        model(collisions.features([1, 2, 3] * 4))
        tracker.get_unique_ids()
    ours, theirs = (tracker.get_delta(name, top_percentage=0.01) for name in tracker.consumers)
    evicted = ours.evictions[collisions.TABLE]
    assert len(evicted.rows) and torch.equal(
        evicted.raw_ids, theirs.evictions[collisions.TABLE].raw_ids
    )
    assert set(evicted.rows.tolist()) <= set(ours.tables[collisions.TABLE].ids.tolist())


@pytest.mark.host_only("the sweep takes long")
@pytest.mark.parametrize("call", ["get_unique_ids", "get_delta"])
def test_an_interrupt_loses_no_row_of_the_next_delta(call):
    for line in itertools.count(0, 3):
        tracker = rowdelta.track(model := Ranker())
        tracker.mark("items", [1])
        tracker.get_unique_ids()
        tracker.mark("items", [2])
        model.items.weight.data.mul_(2 if call == "get_delta" and line % 2 else 1)
        interrupt, _ = interrupted(partial(getattr(tracker, call)), line, distinct=True)
        if interrupt is None:
            break
        shipped = tracker.get_delta().tables["items"].ids.tolist()
        assert shipped == (list(range(1000)) if call == "get_delta" and line % 2 else [1, 2])
        tracker.detach()
    assert line > 30


def test_a_broad_write_through_data_is_in_the_next_delta():
    served = copy.deepcopy(model := Ranker(rows=20_000))
    tracker = rowdelta.track(model)
    for limit in (2.5, None, 2.0, 1.5, None):
        step(model)
        if limit is not None:
            model.items.weight.data.clamp_(-limit, limit)
        delta = tracker.get_delta()
        rowdelta.apply_delta(served, delta)
        assert same_state(served, model) and delta.num_rows == (20_000 if limit else 6)


def test_a_shallow_copy_computes_with_its_own_settings():
    table = nn.EmbeddingBag(1000, 8, mode="mean")
    tracker = rowdelta.track(table)
    summing = copy.copy(table)
    summing.mode = "sum"
    assert summing.weight is table.weight and summing.float() is summing
    assert torch.allclose(summing(ids()), table.weight[ids()].sum(1), atol=1e-6)
    assert read(tracker) == {"": ids().view(-1).tolist()}
    assert torch.allclose(table(ids()), table.weight[ids()].mean(1), atol=1e-6)
    tracker.detach()
    assert torch.allclose(summing(ids()), table.weight[ids()].sum(1), atol=1e-6)


def test_a_table_and_its_shallow_copy_in_one_model():
    model = Small()
    model.twin = copy.copy(model.ebc)
    tracker = rowdelta.track(model)
    model.twin(one([7]))
    model.ebc(one([8]))
    assert read(tracker)[USER] == [7, 8]
