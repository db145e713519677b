"""A dict that is fed from a log's commits, as Parquet, holds just what the model serves."""

import random

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.cli import main
from rowdelta.log.read.owners import RowOwners
from rowdelta.log.read.plan import Planner
from rowdelta.log.storage.log import Log
from tests.support.models.batches import DIM
from tests.support.models.collisions import (
    AWKWARD,
    TABLE,
    Managed,
    features,
    feed,
    hand_over,
    hashed,
    mch,
    parquet_rows,
    served,
    shuffle_owners,
    take_file,
)

pytest.importorskip("pyarrow")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize(("make_map", "awkward"), AWKWARD)
def test_ids_that_move_leave_and_return(make_map, awkward, tmp_path, file):
    model, log = Managed(make_map()).eval(), tmp_path / "log"
    rng, store, states, tombstones = random.Random(0), {}, {}, 0
    with rowdelta.Publisher(rowdelta.track(model), log, file_bytes=400) as publisher:
        for _ in range(6):
            shuffle_owners(model, rng, awkward)
            states[publisher.publish()] = served(model)
    states[rowdelta.rollback(log, 2)] = states[2]
    for seq, state in states.items():
        tombstones += feed(store, log, file, seq)
        assert store == state
        with_tombstones = parquet_rows(file)
        rowdelta.to_parquet(log, file, seq)
        assert parquet_rows(file) == [row for row in with_tombstones if row["embedding"]]
    assert tombstones > 4 and states[6].keys() - states[2].keys()
    assert any(awkward in state for state in states.values())


def shuffled_log(log, make_map, awkward):
    """Snapshots at seqs 1 and 4, and a rollback at 7. Returns what is served at each seq."""
    model, rng, states = Managed(make_map()).eval(), random.Random(0), {}
    with rowdelta.Publisher(rowdelta.track(model), log, file_bytes=400) as publisher:
        for seq in range(1, 7):
            shuffle_owners(model, rng, awkward)
            states[publisher.publish(snapshot=seq == 4)] = served(model)
    states[rowdelta.rollback(log, 2)] = states[2]
    return states


@pytest.mark.parametrize("since", [0, 1, 3, 6])
@pytest.mark.parametrize(("make_map", "awkward"), AWKWARD)
def test_read_log_says_what_it_evicts(make_map, awkward, since, tmp_path, file):
    states = shuffled_log(tmp_path, make_map, awkward)
    store, tombstones = dict(states.get(since, {})), 0
    for delta in rowdelta.read_log(tmp_path, since, evictions=since > 0):
        tombstones += feed(store, delta, file)
        assert not delta.is_last or store == states[delta.position.seq]
    assert tombstones and delta.position.seq == 7


def test_read_log_downloads_earlier_owners_only_if_asked(tmp_path, file):
    shuffled_log(tmp_path, mch, -1)
    deltas = [delta for delta in rowdelta.read_log(tmp_path, 2) if delta.is_last]
    assert [delta.position.seq for delta in deltas if delta.evictions is None] == [3, 4]
    with pytest.raises(rowdelta.DeltaError, match="read_log"):
        rowdelta.to_parquet(deltas[0], file, evictions=True)
    rowdelta.compact(tmp_path)
    assert list(rowdelta.read_log(tmp_path, 2, evictions=True))[-1].evictions is None


def test_on_commit_says_what_it_evicts_across_failures_leaps_and_a_new_replica(tmp_path, file):
    states, store, failures = shuffled_log(tmp_path, mch, -1), {}, {2, 4}

    def on_commit(delta):
        if delta.is_last and delta.position.seq in failures:
            failures.remove(delta.position.seq)
            raise OSError("the store is down")
        assert all(fqn.startswith("0.") for fqn in delta.evictions)
        feed(store, delta, file)

    target = nn.Sequential(Managed(mch())).eval()
    replica = rowdelta.Replica(target, tmp_path, rename={"": "0."}, on_commit=on_commit)
    for seq in (1, 2, 4, 6, 3):
        if seq in failures:
            with pytest.raises(OSError, match="is down"):
                replica.sync(to=seq)
        assert replica.sync(to=seq) == seq and store == states[seq]
    rowdelta.Replica(target, tmp_path, rename={"": "0."}, on_commit=on_commit).sync()
    assert store == states[7] != states[3]


def test_an_opened_replica_takes_a_map_that_comes_in_several_files(tmp_path):
    model = Managed().eval()
    hand_over(model, {row: 1000 - 7 * row for row in range(20)})
    program = rowdelta.export(model, (features([1000, 5]),))
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, program=program, file_bytes=200) as p:
        p.publish()
    request = features(range(860, 1001))
    assert len(Log.at(tmp_path).record(1).files) > 2
    assert torch.equal(rowdelta.Replica.open(tmp_path)(request), model(request))


def test_the_command_across_restarts_and_compaction(tmp_path, file, capsys):
    log, store = tmp_path / "log", {}
    command = ["parquet", str(log), str(file), "--evictions"]
    for model, raw_ids in [(Managed(), [1, 2]), (Managed(hashed()), [2, 3])]:
        hand_over(model, dict(enumerate(raw_ids)))
        with rowdelta.Publisher(rowdelta.track(model), log) as publisher:
            publisher.publish()
        assert main(command) == 0
        take_file(store, file)
        assert store == served(model)
    with rowdelta.Publisher(rowdelta.track(nn.Embedding(3, 2)), log) as publisher:
        publisher.publish()
    assert feed(store, log, file) == 2 and store == {}

    with rowdelta.Publisher(rowdelta.tracker_of(model), log) as publisher:
        publisher.publish(), publisher.publish()
    rowdelta.compact(log)
    assert main(command) == 2 and "the state before it" in capsys.readouterr().err
    assert main(command[:-1]) == 0 and parquet_rows(file) == []


def test_owners_outlast_an_abandoned_commit_and_spare_an_id_that_has_another_row(tmp_path):
    hand_over(model := Managed(), {0: 10, 1: 11, 2: 11})
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish(), publisher.publish()
    log = Log.at(tmp_path)
    known = RowOwners.at(log, Planner(log, log.listing()), 1)
    for raw_ids in ([20, 10], [20, 21]):
        known.begin(log.record(2))
        rows = rowdelta.TableRows(torch.tensor([0, 1]), torch.zeros(2, DIM), torch.tensor(raw_ids))
        known.add_rows(TABLE, rows)
    evicted = known.finish()[TABLE]
    assert (evicted.raw_ids.tolist(), evicted.rows.tolist()) == ([10], [0])
