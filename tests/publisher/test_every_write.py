"""Writes that no optimizer makes, and writes after the last publish, arrive too."""

import copy

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.publisher.diff import untracked_writes
from tests.support.models.rankers import Ranker, ids, publisher_of, step
from tests.support.models.trainer import shipped, synced
from tests.support.oracles import read, same_state, state

ROWS = 20_000


@pytest.fixture
def large(monkeypatch):
    """A model of which each publish compares a thousandth, and a sample."""
    monkeypatch.setattr(untracked_writes, "_SLICE_VALUES", 1)
    return Ranker(rows=ROWS)


def head(url):
    return rowdelta.inspect(url)["head"]


BROAD = {
    "clamp": lambda weight: weight.clamp_(-2.5, 2.5),
    "one stretch": lambda weight: weight[9000:9200].zero_(),
    "every tenth row": lambda weight: weight[::10].add_(1),
}


@pytest.mark.parametrize("write", BROAD)
def test_a_broad_write_is_in_the_very_next_commit(write, large, tmp_path):
    with publisher_of(large, tmp_path) as publisher:
        publisher.publish()
        before = state(large)["items.weight"]
        BROAD[write](large.items.weight.data)
        moved = (before != large.items.weight).any(1).nonzero().view(-1).tolist()
        with pytest.warns(rowdelta.RowDeltaWarning, match=f"'items'.*All {len(moved)} such rows"):
            seq = publisher.publish()
    assert shipped(tmp_path, seq) == ({"items": moved}, set()) and head(tmp_path) == seq


@pytest.mark.filterwarnings("ignore:.*tracking cannot see")
def test_a_table_is_hashed_whole_for_as_long_as_writes_go_on(large, tmp_path):
    publisher, weight = publisher_of(large, tmp_path), large.items.weight.data
    publisher.publish()
    weight.mul_(2)
    publisher.publish()
    for row in (7777, 8888):
        weight[row] += 1
        seq = publisher.publish()
        publisher.flush()
        assert shipped(tmp_path, seq)[0] == {"items": [row]}
    publisher.publish()  # it finds none
    weight[9999] += 1
    seq = publisher.publish()
    publisher.close()
    assert shipped(tmp_path, seq)[0] == {} and shipped(tmp_path, seq + 1)[0] == {"items": [9999]}


def test_a_small_model_is_compared_whole_at_each_publish(tmp_path):
    with publisher_of(model := Ranker(rows=ROWS), tmp_path) as publisher:
        publisher.publish()
        model.items.weight.data[12_345, 3] += 1
        seq = publisher.publish()
    assert shipped(tmp_path, seq)[0] == {"items": [12_345]}


LAST_WRITES = {
    "a step": step,
    "one row": lambda model: model.items.weight.data[7777].add_(1),
    "a dense tensor": lambda model: model.head.bias.data.add_(1),
}


@pytest.mark.parametrize("write", LAST_WRITES)
def test_close_brings_the_log_level_with_the_trainer(write, large, tmp_path):
    with publisher_of(large, tmp_path) as publisher:
        publisher.publish(metadata={"step": 1})
        LAST_WRITES[write](large)
    replica = synced(tmp_path, Ranker(rows=ROWS))
    assert same_state(replica.target, large) and replica.status.metadata == {"step": 1}
    assert head(tmp_path) == 2


def test_close_publishes_steps_that_no_publish_came_before(tmp_path):
    model = Ranker()
    with publisher_of(model, tmp_path):
        step(model)
    assert same_state(state(synced(tmp_path, Ranker()).target), state(model))


def test_when_close_adds_no_commit(tmp_path):
    model = Ranker()
    tracker = rowdelta.track(model, "embedding")
    publisher_of(model, tmp_path / "never").close()
    assert not list((tmp_path / "never").glob("*/*"))

    with publisher_of(model, tmp_path / "looked up") as publisher:
        publisher.publish()
        model(ids())
    with publisher_of(model, tmp_path / "limited", top_percentage=0.5, wire="int8") as publisher:
        publisher.publish()
        step(model)
        publisher.publish()
    with pytest.raises(KeyError), publisher_of(model, tmp_path / "raised") as publisher:
        publisher.publish()
        step(model)
        raise KeyError
    (publisher := publisher_of(model, tmp_path / "told")).publish()
    step(model)
    publisher.close(publish=False)
    with publisher_of(model, tmp_path / "detached") as publisher:
        publisher.publish()
        tracker.detach()
    names = ("looked up", "limited", "raised", "told", "detached")
    assert [head(tmp_path / name) for name in names] == [1, 2, 1, 1, 1]


def test_close_raises_if_it_cannot_publish_the_rest(tmp_path):
    (publisher := publisher_of(model := Ranker(), tmp_path)).publish()
    model.items.weight.data[3] = torch.nan
    with pytest.raises(rowdelta.DeltaError, match="row 3 is NaN"):
        publisher.close()
    with pytest.raises(rowdelta.StreamError, match="closed"):
        publisher.publish()


@pytest.mark.parametrize("by", ["replica", "apply_delta"])
def test_rows_that_are_applied_to_a_model_go_on_to_its_own_readers(by, large, tmp_path):
    source, downstream = copy.deepcopy(large), copy.deepcopy(large)
    tracker = rowdelta.track(nn.ModuleDict({"inner": large}))  # it has other names for the tables
    with publisher_of(source, tmp_path / "source") as publisher:
        publisher.publish()
        relay = synced(tmp_path / "source", large)
        onward = rowdelta.Publisher(tracker, tmp_path / "relay")
        onward.publish()
        tracker.clear()
        step(source)
    if by == "replica":
        relay.sync()
    else:
        rowdelta.apply_delta(large, next(rowdelta.read_log(tmp_path / "source", since=1)))
    seq = onward.publish()
    onward.close()
    assert shipped(tmp_path / "relay", seq)[0] == {"inner.items": ids().view(-1).tolist()}
    assert read(tracker) == {"inner.items": []}  # nothing has looked them up
    rowdelta.apply_delta(nn.ModuleDict({"inner": downstream}), tracker.get_delta())
    assert same_state(downstream, source)
