"""``on_commit`` and ``read_log``: a mirror that is fed by either holds each published state."""

import shutil

import pytest
import torch

import rowdelta
from rowdelta.log.format.records import data_name
from rowdelta.log.storage.log import Log
from tests.support.interrupts import in_another_thread
from tests.support.models.batches import one
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.models.towers import QUERY, Tower, TwoTowers, data_bytes, fetched
from tests.support.models.trainer import Trainer, synced
from tests.support.oracles import same_state
from tests.support.processes import on_this_device


class Mirror:
    """Keeps a state dict by plain indexing, and remembers each state that it has reached."""

    def __init__(self, model=None):
        self.state = {
            key: torch.zeros_like(t) for key, t in (model or Small()).state_dict().items()
        }
        self.reached, self.deltas = {}, []

    def __call__(self, delta):
        self.deltas.append(delta)
        for fqn, rows in delta.tables.items():
            table = self.state[f"{fqn}.weight"]
            table[rows.ids.to(table.device)] = rows.values.to(table.device)
        for name, tensor in delta.dense.items():
            self.state[name].copy_(tensor)
        if delta.is_last:
            self.reached[delta.position.seq] = {key: t.clone() for key, t in self.state.items()}

    def has(self, states, seqs):
        return list(self.reached) == seqs and all(
            same_state(self.reached[s], states[s]) for s in seqs
        )


def fed(deltas):
    mirror = Mirror()
    for delta in deltas:
        mirror(delta)
    return mirror


def test_read_log_gives_every_commit_in_order(url):
    (first := Trainer(url, file_bytes=1000, snapshot_every=2)).publish(4, metadata={"é": [1]})
    (second := Trainer(url)).publish(2)
    states = first.states | second.states
    mirror = fed(rowdelta.read_log(url))
    assert mirror.has(states, [1, 2, 3, 4, 5, 6])
    chunks = [delta for delta in mirror.deltas if delta.position.seq == 1]
    assert [delta.chunk for delta in chunks] == list(range(len(chunks))) and len(chunks) > 3
    assert all(delta.is_snapshot and delta.metadata == {"é": [1]} for delta in chunks)
    later = list(rowdelta.read_log(url, since=2))
    assert [(d.position.seq, d.is_snapshot) for d in later] == [(3, 0), (4, 0), (5, 1), (6, 0)]
    assert not list(rowdelta.read_log(url, since=6))

    model = Small()
    for delta in mirror.deltas:
        rowdelta.apply_delta(model, delta)
        assert not delta.is_last or same_state(model, states[delta.position.seq])
    rowdelta.apply_delta(model, chunks[0])
    for out_of_turn in (chunks[2], later[0]):
        with pytest.raises(rowdelta.PositionError):
            rowdelta.apply_delta(model, out_of_turn)
    assert not rowdelta.Replica(model, url).status.ready


def test_a_snapshot_stands_in_for_what_is_gone(tmp_path):
    (trainer := Trainer(tmp_path, snapshot_every=3, keep_snapshots=None)).publish(6)
    log = Log.at(tmp_path)
    (tmp_path / data_name(log.record(3).files[0])).write_bytes(b"damaged")
    assert fed(rowdelta.read_log(tmp_path)).has(trainer.states, [1, 2, 4, 5, 6])
    rowdelta.compact(tmp_path, keep_snapshots=2)
    assert fed(rowdelta.read_log(tmp_path, since=1)).has(trainer.states, [4, 5, 6])

    trainer.publish()
    trainer.publish()
    (tmp_path / data_name(log.record(8).files[0])).unlink()
    deltas = rowdelta.read_log(tmp_path, since=6)
    position = next(deltas).position
    with pytest.raises(rowdelta.FormatError, match="is missing"):
        next(deltas)

    shutil.rmtree(tmp_path)
    (trainer := Trainer(tmp_path)).publish(2)
    assert fed(rowdelta.read_log(tmp_path, since=position)).has(trainer.states, [1, 2])
    for options, words in [
        ({"since": 7}, "ends at seq 2"),
        ({"since": -1}, "since"),
        ({"tables": ITEM}, "a list of fqns"),
        ({"tables": ["item"]}, "has no table 'item'; it has"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=words):
            list(rowdelta.read_log(tmp_path, **options))


def test_read_log_fetches_only_the_tables_that_it_is_asked_for(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path, model=TwoTowers(5000))).publish(3)
    reads, mirror = fetched(monkeypatch, tmp_path), Mirror(trainer.model)
    for delta in rowdelta.read_log(tmp_path, tables=[QUERY]):
        assert list(delta.tables) == [QUERY] and not delta.dense
        mirror(delta)
    assert torch.equal(mirror.state[f"{QUERY}.weight"], trainer.weight(QUERY))
    assert data_bytes(reads) < 20_000


def test_on_commit_comes_once_a_commit_is_visible_and_holds_up_no_request(url):
    (trainer := Trainer(url, file_bytes=1000)).publish(2, metadata={"step": 1})
    mirror = Mirror()

    def listen(delta):
        assert replica.position == delta.position and trainer.is_served_by(replica)
        assert replica.status.metadata == delta.metadata
        in_another_thread(on_this_device(lambda: replica(one([1]))))
        with pytest.raises(rowdelta.ArgumentError, match="inside on_commit"):
            replica.sync()
        mirror(delta)

    replica = rowdelta.Replica(Small(), url, on_commit=listen)
    replica.sync()
    trainer.publish(2)
    replica.sync()
    assert mirror.has(trainer.states, [1, 2, 3, 4]) and replica.status.metadata is None
    assert all(delta.tables.keys() == {USER, ITEM} for delta in mirror.deltas)


def test_on_commit_has_the_names_of_the_target(tmp_path):
    (trainer := Trainer(tmp_path, model=TwoTowers())).publish(3)
    mirror = Mirror(Tower("item"))
    synced(tmp_path, Tower("item"), rename={"item.": ""}, subset=True, on_commit=mirror)
    assert same_state(mirror.state, trainer.model.item)


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("first_failure", [2, 7])  # inside the snapshot, and after it
def test_a_callback_that_fails_misses_nothing_and_stops_no_commit(first_failure, tmp_path):
    trainer, mirror, calls = Trainer(tmp_path, file_bytes=1000), Mirror(), []

    def listen(delta):
        calls.append(delta)
        if first_failure <= len(calls) < first_failure + 2:
            raise OSError("the index is down")
        mirror(delta)

    replica = rowdelta.Replica(Small(), tmp_path, on_commit=listen)
    for times in (4, 1):
        seq = trainer.publish(times)
        with pytest.raises(OSError, match="the index is down"):
            replica.sync()
        assert replica.position.seq == seq and "index" in str(replica.status.last_error)
    assert replica.sync() == 5 and replica.status.last_error is None
    assert mirror.has(trainer.states, [1, 2, 3, 4, 5])
