"""With a shared directory, a process's own memory does not depend on the size of the tables."""

import resource

import psutil
import pytest
import torch
from torch import nn

import rowdelta
from tests.support.models import rankers
from tests.support.models.recommenders import Small
from tests.support.processes import in_a_fork
from tests.support.rollouts import serves, trainer_of

pytestmark = pytest.mark.host_only("shared tables are in host memory")


def test_only_a_private_replica_allocates_its_tables(tmp_path, monkeypatch):
    (trainer := trainer_of(Small, tmp_path / "log")).publish()

    def refuse(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setattr("rowdelta.ir.runtime.memory.empty_strided", refuse)
    with pytest.raises(rowdelta.RowDeltaError, match="pass quantize=, or shared= with a directory"):
        rowdelta.Replica.open(tmp_path / "log")
    assert serves(rowdelta.Replica.open(tmp_path / "log", shared=tmp_path / "tables"), trainer)


@pytest.mark.slow
def test_every_step_fits_a_limit_below_the_size_of_the_table(tmp_path):
    log, ids, rows = tmp_path / "log", rankers.ids(), 50_000_000  # 1.6 GB
    model, expected = rankers.Ranker(rows=rows), {}
    for middle in (nn.Identity(), nn.Tanh()):  # a snapshot, a delta of all rows, and a new program
        model.middle = middle
        options = {"program": rowdelta.export(model, (ids,))}
        with rankers.publisher_of(model, log, resume=True, **options) as publisher:
            expected[publisher.publish()] = model(ids).detach()
            if isinstance(middle, nn.Identity):
                with torch.no_grad():
                    model.items.weight.add_(1)
                expected[publisher.publish()] = model(ids).detach()
    rowdelta.promote(log, 1)
    rowdelta.Replica.open(log, shared=tmp_path / "warm", channel="stable").sync()

    def serve_within_the_limit():
        limit = psutil.Process().memory_info().data + (700 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        with pytest.raises(rowdelta.RowDeltaError, match="pass quantize=, or shared= with"):
            rowdelta.Replica.open(log)
        replica = rowdelta.Replica.open(log, shared=tmp_path / "tables", channel="stable")
        for seq in (1, 2, 3, 1):
            rowdelta.promote(log, seq)
            assert replica.sync() == seq and replica.audit() == []
            torch.testing.assert_close(replica(ids), expected[seq])

    in_a_fork(serve_within_the_limit)()


def test_the_journal_of_a_large_write_undoes_it(tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.replica.shared.journal._MAX_HELD_BLOCKS", 2)
    (trainer := trainer_of(Small, tmp_path / "log")).publish()
    replica = rowdelta.Replica.open(tmp_path / "log", shared=tmp_path / "tables")
    trainer.publish()

    def fail(*_):
        raise OSError("after the rows are written")

    with monkeypatch.context() as patches, pytest.raises(OSError, match="after the rows"):
        patches.setattr("rowdelta.delta.update.Update._write_dense", fail)
        replica.sync()
    assert replica.position.seq == 1 and trainer.is_served_by(replica)
    assert replica.sync() == 2 and serves(replica, trainer)
