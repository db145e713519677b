"""A trainer and its replicas, while nothing goes wrong."""

import threading
import time

import pytest
import torch

import rowdelta
from rowdelta.log.read import staging
from rowdelta.log.storage.log import Log
from tests.support.models.batches import one
from tests.support.models.recommenders import USER, Small
from tests.support.models.trainer import Trainer, files
from tests.support.oracles import read, same_state
from tests.support.processes import on_this_device, wait_until


def test_a_replica_follows_the_trainer(url):
    replica, trainer = rowdelta.Replica(Small(), url), Trainer(url, file_bytes=500)
    assert replica.sync() == 0 and replica.position is None
    for seq in (1, 3, 5):
        assert trainer.publish(min(seq, 2)) == replica.sync() == seq
        assert trainer.is_served_by(replica)
    assert torch.equal(replica(one([1])), trainer.model(one([1])))
    assert read(trainer.tracker)[USER]  # the publisher has a consumer of its own
    snapshot, delta = Log.at(url).record(1), Log.at(url).record(2)
    assert (snapshot.kind, delta.kind) == ("snapshot", "delta") and len(snapshot.files) > 5
    assert 0 < sum(file.rows for file in delta.files) < 40
    assert not rowdelta.verify(url).problems


def test_a_restart_and_a_second_live_writer(url):
    first, replica = Trainer(url), rowdelta.Replica(Small(), url)
    first.publish(3)
    replica.sync()
    second = Trainer(url)
    assert second.publish(2) == 5
    for _ in range(2):
        with pytest.raises(rowdelta.FencedError, match="another writer"):
            first.publish()
    assert second.publish() == replica.sync() == 6 and second.is_served_by(replica)


def test_a_large_commit_waits_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "IN_MEMORY_BYTES", 1000)
    (trainer := Trainer(tmp_path / "log", file_bytes=500)).publish(2)
    with pytest.raises(rowdelta.StreamError, match="staging_dir"):
        rowdelta.Replica(Small(), tmp_path / "log", staging_dir=tmp_path / "absent").sync()
    replica = rowdelta.Replica(Small(), tmp_path / "log", staging_dir=tmp_path)
    assert replica.sync() == 2 and trainer.is_served_by(replica)


def test_skipped_tables_travel_in_snapshots_only(tmp_path):
    model, replica = Small(), rowdelta.Replica(Small(), tmp_path)
    with rowdelta.Publisher(rowdelta.track(model, skip=["user"]), tmp_path) as publisher:
        publisher.publish()
        model.load_state_dict(Small().state_dict())
        publisher.publish()
    replica.sync()
    served, trained = replica.target.state_dict(), model.state_dict()
    assert [name for name in served if not torch.equal(served[name], trained[name])] == [
        f"{USER}.weight"
    ]


@pytest.mark.parametrize(("wire", "tolerance"), [("fp16", 1e-3), ("int8", 5e-3)])
def test_lossy_wires(tmp_path, wire, tolerance):
    trainer, replica = Trainer(tmp_path, wire=wire), rowdelta.Replica(Small(), tmp_path)
    trainer.publish(4)
    replica.sync()
    assert not trainer.is_served_by(replica)
    torch.testing.assert_close(
        replica.target.state_dict(), trainer.states[4], atol=tolerance, rtol=0
    )
    assert trainer.publish(snapshot=True) == replica.sync() and trainer.is_served_by(replica)


@pytest.mark.parametrize("limit", [{"top_percentage": 0.1}, {"max_bytes": 1900}])
def test_limited_deltas_and_a_final_full_publish(tmp_path, limit):
    trainer, replica = Trainer(tmp_path, "embedding", **limit), rowdelta.Replica(Small(), tmp_path)
    trainer.publish(6)
    for seq in range(2, 7):
        (file,) = Log.at(tmp_path).record(seq).files
        assert 0 < file.rows < 12 and file.size <= 1900
    assert replica.sync() == 6 and not trainer.is_served_by(replica)
    assert trainer.publish(full=True) == replica.sync() and trainer.is_served_by(replica)


def test_bad_options(tmp_path):
    for mode, options, message in [
        ("id_only", {"max_bytes": 10**6}, "cannot rank"),
        ("embedding", {"max_bytes": 100}, "no room for a row"),
        ("id_only", {"wire": "int4"}, "wire"),
        ("id_only", {"keep_snapshots": 0}, "keep_snapshots"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=message):
            Trainer(tmp_path, mode, **options)
    with pytest.raises(rowdelta.ArgumentError, match="nosuch://"):
        rowdelta.Replica(Small(), "nosuch://log")
    assert not files(tmp_path)


def test_requests_see_all_of_a_delta_or_none_and_never_starve_the_writer(tmp_path):
    class Probe(Small):
        @torch.no_grad()  # or the threads can deadlock on the simulated device
        def forward(self, barrier=None):
            first = self.ebc.embedding_bags["user"].weight[0, 0].item()
            barrier.wait(60) if barrier else time.sleep(0.002)
            return {
                first,
                self.ebc.embedding_bags["item"].weight[-1, 0].item(),
                self.head.bias.item(),
            }

    def fill(value):
        model.load_state_dict({k: torch.full_like(t, value) for k, t in model.state_dict().items()})
        return publisher.publish()

    model, answers, done = Probe(), [], threading.Event()
    side_by_side = threading.Barrier(3)

    def serve():
        answers.append(replica(side_by_side))
        while not done.is_set():
            answers.append(replica())

    with (
        rowdelta.Publisher(rowdelta.track(model), tmp_path, file_bytes=500) as publisher,
        rowdelta.Replica(Probe(), tmp_path).follow(0.002) as replica,
    ):
        fill(0)
        wait_until(lambda: replica.position)
        threads = [threading.Thread(target=on_this_device(serve), daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for value in range(1, 15):
            seq = fill(value)
            wait_until(lambda seq=seq: replica.position.seq == seq)
            wait_until(lambda value=value: {value} in answers)
        done.set()
        for thread in threads:
            thread.join()
    assert all(len(answer) == 1 for answer in answers) and len(set().union(*answers)) > 2
    status = replica.status
    assert (status.position.seq, status.lag, status.last_error) == (15, 0, None) and status.age >= 0


def test_another_target_can_be_swapped_in(tmp_path):
    trainer, old, new = Trainer(tmp_path), Small(), Small()
    replica = rowdelta.Replica(old, tmp_path)
    assert trainer.publish(2) == replica.sync()
    replica.target = new
    assert replica.target is new and replica.status == rowdelta.ReplicaStatus(None, 2, None, None)
    assert trainer.publish() == replica.sync() and same_state(new, trainer.states[3])
    assert same_state(old, trainer.states[2])
    assert torch.equal(replica(one([1])), trainer.model(one([1])))

    replica.target = old  # it goes on from its own position
    assert replica.position.seq == 2 and replica.sync() == 3 and trainer.is_served_by(replica)
    with pytest.raises(rowdelta.DeltaError, match="no embedding table"):
        replica.target = torch.nn.Linear(1, 1)
    with replica.pinned(), pytest.raises(rowdelta.ArgumentError, match="pinned"):
        replica.target = new
    assert replica.target is old


def test_a_publisher_that_is_refused_or_closed_keeps_nothing(tmp_path):
    tracker = rowdelta.track(Small(), "embedding")
    before = tracker.nbytes, set(threading.enumerate())
    with pytest.raises(rowdelta.ArgumentError, match="nosuch://"):
        rowdelta.Publisher(tracker, "nosuch://log")
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
        assert tracker.nbytes > before[0] and tracker.consumers == ["default"]
    assert tracker.nbytes == before[0] and set(threading.enumerate()) <= before[1]


def test_detaching_frees_a_publishers_rows_too(tmp_path):
    trainer = Trainer(tmp_path, "embedding")
    trainer.train()
    marks = trainer.model.get_buffer("ebc._rowdelta.marks").nbytes
    trainer.tracker.detach()
    assert trainer.tracker.nbytes == marks
    with pytest.raises(rowdelta.TrackingError, match="detached"):
        trainer.publisher.publish()
    trainer.publisher.close()
