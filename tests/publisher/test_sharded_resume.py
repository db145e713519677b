"""Restarts on other numbers of ranks, and what ranks must agree on."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import rowdelta
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import LocalStore
from tests.support.models.batches import kjt
from tests.support.models.trainer import shipped, synced
from tests.support.models.zoo import LAYOUT, ZOO_TABLES, Zoo, batch, build, fqn, step
from tests.support.oracles import difference, same_state, state
from tests.support.processes import run_ranks
from tests.support.sharding import gathered

OPTIONS = {"resume": True, "snapshot_every": 3, "file_bytes": 700}


def first_start(rank, log):
    model, optimizer = build()
    tracker, states = rowdelta.track(model), []
    with pytest.raises(rowdelta.ArgumentError, match="must be an ExportedProgram"):
        rowdelta.Publisher(tracker, log, program=Zoo() if rank == 0 else None)
    with rowdelta.Publisher(tracker, log, **OPTIONS) as publisher:
        for seed in range(2):
            step(model, optimizer, kjt(batch(seed, rank)))
            with pytest.raises(rowdelta.ArgumentError, match="is nan"):
                publisher.publish(metadata={"loss": torch.nan if rank == seed else 0})
            for name in LAYOUT:
                tracker.mark(fqn(name))
            publisher.publish(metadata={"rank": rank})
            states.append(gathered(model))
    assert shipped(log, 2) == difference(*states, ZOO_TABLES)
    assert Log.at(log).record(2).metadata == {"rank": 0}


def last_start(rank, log):
    layout = dict.fromkeys(LAYOUT, "row_wise") | {"rw": "column_wise_4", "tw": "data_parallel"}
    model, optimizer = build(layout)
    synced(log, model).close()
    before, follower = gathered(model), synced(log, Zoo())
    if rank == 1:  # one column shard of one row
        model.state_dict()[f"{fqn('rw')}.weight"].local_shards()[0].tensor.data[9] += 1
    tracker = rowdelta.track(model)
    old = rowdelta.Publisher(tracker, log, **OPTIONS)
    assert old.publish() == 5 and shipped(log, 5) == ({fqn("rw"): [9]}, set())
    assert shipped(log, 5) == difference(before, gathered(model), ZOO_TABLES)
    old.close()

    if rank == 0:  # the old run goes on, at the last moment
        create, head = LocalStore.create, Log.at(log).record(5)

        def outrun(store, name, data):
            if name.endswith(".probe"):
                return create(store, name, data)
            LocalStore.create = create
            Log.at(log).append(replace(head, seq=6, files=[], resumes=None))
            create(store, name, data)

        LocalStore.create = outrun
    step(model, optimizer, kjt(batch(5, rank)))
    with rowdelta.Publisher(tracker, log, **OPTIONS) as publisher:
        assert publisher.publish() == 8
    dist.barrier()
    assert Log.at(log).listing().checkpoints == [4, 8] and follower.sync() == 8
    for replica in (follower, synced(log, Zoo())):
        assert same_state(replica.target, gathered(model)) and replica.audit() == []


def test_two_ranks_then_one_then_two(tmp_path):
    log = tmp_path / "log"
    run_ranks(first_start, tmp_path, log)
    model = synced(log, Zoo()).target
    for seq, changes in [(3, []), (4, ["cw", "rw"])]:
        before = state(model)
        for name in changes:
            model.get_parameter(f"{fqn(name)}.weight").data[[0, 40], 5] += 1
        tracker = rowdelta.track(model)
        with rowdelta.Publisher(tracker, log, **OPTIONS) as publisher:
            assert publisher.publish() == seq
        tracker.detach()
        assert shipped(log, seq) == difference(before, state(model), ZOO_TABLES)
    run_ranks(last_start, tmp_path, log)
    report = rowdelta.verify(log)
    assert not report.problems and not report.strays
