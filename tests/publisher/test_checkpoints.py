"""Checkpoints are folded from the log, beside the commits that follow them."""

import threading
import time
import types

import pytest
import torch

import rowdelta
from rowdelta.log.admin import retention
from rowdelta.log.format.records import data_name
from rowdelta.log.read import staging
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import open_store
from rowdelta.model.storage import access
from tests.support.models.batches import ROWS
from tests.support.models.recommenders import ITEM, USER
from tests.support.models.trainer import Trainer, shipped, synced, treat_as_large
from tests.support.oracles import state
from tests.support.processes import wait_until
from tests.support.stores import intercept


@pytest.fixture
def held_folds(tmp_path, monkeypatch):
    """A fold waits at its first data file until ``go`` is set."""
    folds = types.SimpleNamespace(waits=threading.Event(), go=threading.Event())

    def hold(read, name, _):
        if name.startswith("data/") and not folds.waits.is_set():
            folds.waits.set()
            assert folds.go.wait(60)
        return read()

    intercept(monkeypatch, tmp_path, ["read"], hold)
    yield folds
    folds.go.set()


def publish_without_waiting(trainer, times):
    for _ in range(times):
        trainer.train()
        seq = trainer.publisher.publish()
        trainer.states[seq] = state(trainer.model)
    wait_until(lambda: trainer.publisher._committer.durable.seq == seq)


def test_commits_go_on_while_a_checkpoint_is_folded(held_folds, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "IN_MEMORY_BYTES", 500)
    trainer, log = Trainer(tmp_path, snapshot_every=3, keep_snapshots=2), Log.at(tmp_path)
    trainer.publish()
    publish_without_waiting(trainer, 7)
    assert log.listing() == ([*range(1, 9)], [])
    with pytest.raises(rowdelta.StreamError, match="upkeep"):
        trainer.publisher.flush(0.01)
    held_folds.go.set()
    trainer.publisher.close()
    assert log.listing() == ([*range(4, 9)], [4, 7]) and trainer.is_served_by(synced(tmp_path))
    report = rowdelta.verify(tmp_path)
    assert not report.problems and not report.strays


def test_folds_that_cannot_keep_up_are_left_out(held_folds, tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.publisher.commit.checkpointer._MAX_WAITING_VALUES", 0)
    trainer = Trainer(tmp_path, snapshot_every=1, keep_snapshots=None)
    trainer.publish()
    publish_without_waiting(trainer, 1)
    assert held_folds.waits.wait(60)
    publish_without_waiting(trainer, 3)
    held_folds.go.set()
    trainer.publisher.close()
    assert Log.at(tmp_path).listing().checkpoints == [2, 5]


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("rival", ["compact", "restart"])
def test_a_fold_whose_history_is_deleted_meanwhile(rival, held_folds, tmp_path):
    trainer = Trainer(tmp_path, snapshot_every=3)
    trainer.publish(3)
    publish_without_waiting(trainer, 2)
    assert held_folds.waits.wait(60)
    if rival == "compact":
        rowdelta.compact(tmp_path)
    else:
        Trainer(tmp_path, keep_snapshots=1).publish()
    held_folds.go.set()
    trainer.publisher.flush()
    report = rowdelta.verify(tmp_path)
    assert not report.problems and not report.strays
    if rival == "compact":
        assert Log.at(tmp_path).record(trainer.publish()).kind == "delta"


def test_a_large_model_is_not_read_for_a_checkpoint(tmp_path, monkeypatch):
    treat_as_large(monkeypatch)
    monkeypatch.setattr("rowdelta.publisher.diff.untracked_writes._WIDE_VALUES", 0)
    options = {"top_percentage": 0.3, "skip": ["user"], "snapshot_every": 10, "wire": "int8"}
    trainer, read, counts = Trainer(tmp_path, "embedding", **options), access.read_rows, []
    trainer.publish(3)
    for _ in range(7):
        trainer.publish_as_is()

    def count_and_read(wanted, *args):
        counts.extend(len(ids) for table, ids in wanted if table.fqn == ITEM)
        return read(wanted, *args)

    with monkeypatch.context() as patch:
        patch.setattr(access, "read_rows", count_and_read)
        assert trainer.publish() == 11
    assert sum(counts) < ROWS and shipped(tmp_path, 11)[0].keys() == {ITEM, USER}
    assert Log.at(tmp_path).listing().checkpoints == [11] and trainer.is_served_by(synced(tmp_path))


@pytest.mark.parametrize("damage", ["file", "record"])
def test_history_that_cannot_be_folded_is_followed_by_a_snapshot(damage, url):
    trainer, log = Trainer(url, snapshot_every=3, file_bytes=2000), Log.at(url)
    trainer.publish(3)
    name = data_name(log.record(1).files[-1]) if damage == "file" else f"commits/{2:020d}.json"
    open_store(url).write(name, b"damaged")
    trainer.publish(5)
    kinds = [log.record(seq).kind for seq in range(4, 9)]
    assert kinds == ["delta", "snapshot", "delta", "delta", "delta"]
    assert log.listing().checkpoints == [8] and trainer.is_served_by(synced(url))
    assert not rowdelta.verify(url).strays or damage == "record"


def test_a_fold_that_misses_the_digests_is_not_added(tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.log.read.overlay.RowOverlay.overwrite", lambda _, fqn, rows: rows)
    (trainer := Trainer(tmp_path, snapshot_every=2)).publish(4)
    assert Log.at(tmp_path).listing().checkpoints == [] and trainer.is_served_by(synced(tmp_path))
    assert Log.at(tmp_path).record(4).kind == "snapshot" and not rowdelta.verify(tmp_path).strays


@pytest.mark.slow_on_sim
@pytest.mark.parametrize(("keep_snapshots", "first"), [(None, 5), (1, 5), (3, 3)])
def test_keep_seconds(keep_snapshots, first, tmp_path, monkeypatch):
    options = {"snapshot_every": 2, "keep_snapshots": keep_snapshots, "keep_seconds": 1e6}
    trainer, log, now = Trainer(tmp_path, **options), Log.at(tmp_path), [time.time()]
    monkeypatch.setattr(retention, "time", types.SimpleNamespace(time=lambda: now[0]))
    trainer.publish(6)
    assert log.listing().commits[0] == 1
    now[0] = (log.record(5).time + log.record(6).time) / 2 + 1e6  # seq 5 was the head that long ago
    trainer.publish()
    assert log.listing().commits[0] == first and trainer.is_served_by(synced(tmp_path))
    for bad in (-1, "1", torch.nan):
        with pytest.raises(rowdelta.ArgumentError, match="keep_seconds"):
            Trainer(tmp_path, keep_seconds=bad)
