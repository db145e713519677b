"""A dict that is fed from a log's commits, as Parquet, holds just what the model serves."""

import random

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.cli import main
from rowdelta.log.log import Log
from rowdelta.log.owners import Owners
from rowdelta.log.plan import Planner
from tests.support.batches import DIM
from tests.support.collisions import (
    AWKWARD,
    TABLE,
    Managed,
    feed,
    hand_over,
    hashed,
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
    known = Owners.at(log, Planner(log, log.listing()), 1)
    for raw_ids in ([20, 10], [20, 21]):
        known.begin(log.record(2))
        rows = rowdelta.TableRows(torch.tensor([0, 1]), torch.zeros(2, DIM), torch.tensor(raw_ids))
        known.note(TABLE, rows)
    evicted = known.finish()[TABLE]
    assert (evicted.raw_ids.tolist(), evicted.rows.tolist()) == ([10], [0])
