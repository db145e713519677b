"""What holds on any store. The S3 cases run where ROWDELTA_TEST_S3 names a server's endpoint."""

import os
import threading
import time
import uuid

import fsspec
import pytest
import torch
from helpers import ITEM, USER, Small, kjt, one, random_bags, read, same_state
from logs import Trainer, files

import rowdelta
from rowdelta.stream import maintenance, staging
from rowdelta.stream.log import Log


@pytest.fixture(params=["local", "s3"])
def url(request, tmp_path, monkeypatch):
    if request.param == "local":
        return str(tmp_path / "my [log]::*")
    if not (endpoint := os.environ.get("ROWDELTA_TEST_S3")):
        pytest.skip("no S3 server")
    options = {"endpoint_url": endpoint, "key": "rowdelta", "secret": "rowdelta"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.filesystem("s3").makedirs("rowdelta-tests", exist_ok=True)
    return f"s3://rowdelta-tests/{uuid.uuid4().hex}"


def test_a_replica_follows_the_trainer(url):
    replica, trainer = rowdelta.Replica(Small(), url), Trainer(url, file_bytes=500)
    assert replica.sync() == 0 and replica.position is None
    for seq in (1, 3, 5):
        assert trainer.publish(min(seq, 2)) == replica.sync() == seq
        assert trainer.is_served_by(replica)
    assert torch.equal(replica(one([1])), trainer.model(one([1])))
    assert read(trainer.tracker)[USER]  # the publisher has a consumer of its own
    snapshot, delta = Log(url).record(1), Log(url).record(2)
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


def test_a_commit_is_exclusive_even_when_the_listing_is_stale(url):
    Trainer(url).publish()
    with pytest.raises(FileExistsError):
        Log(url).store.write(f"commits/{1:020d}.json", b"{}", exclusive=True)
    assert Log(url).record(1).seq == 1


def test_retention_late_joiners_and_stragglers(url):
    trainer = Trainer(url, snapshot_every=3, keep_snapshots=2)
    straggler, follower = rowdelta.Replica(Small(), url), rowdelta.Replica(Small(), url)
    trainer.publish(2)
    straggler.sync()
    for _ in range(9):
        assert trainer.publish() == follower.sync() and trainer.is_served_by(follower)
    assert Log(url).listing() == ([7, 8, 9, 10, 11], [7, 10])
    for replica in (straggler, rowdelta.Replica(Small(), url)):
        assert replica.sync() == 11 and trainer.is_served_by(replica)
    report = rowdelta.verify(url)
    assert not report.problems and not report.strays


def test_compact_and_rollback(url):
    trainer, replica = Trainer(url, file_bytes=500), rowdelta.Replica(Small(), url)
    trainer.publish(4)
    assert rowdelta.compact(url) == 4 and Log(url).listing() == ([4], [4])
    assert replica.sync() == 4 and trainer.is_served_by(replica)
    assert trainer.publish(3) == replica.sync() == 7 and trainer.is_served_by(replica)

    assert rowdelta.rollback(url, 5) == replica.sync() == 8
    assert same_state(replica.target, trainer.states[5])
    with pytest.raises(rowdelta.FencedError):
        trainer.publish()
    with pytest.raises(rowdelta.ArgumentError, match="holds 4 to 8"):
        rowdelta.rollback(url, 2)
    assert not rowdelta.verify(url).problems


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
        (file,) = Log(tmp_path).record(seq).files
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


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_requests_see_all_of_a_delta_or_none_and_never_starve_the_writer(tmp_path):
    class Probe(Small):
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
        threads = [threading.Thread(target=serve, daemon=True) for _ in range(3)]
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


def test_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    trainer = Trainer(tmp_path / "log")
    trainer.publish()
    trainer.tracker.clear()
    trainer.publish()
    bags = random_bags(2)
    trainer.model(kjt(bags))
    expected = [
        (fqn, row, None, trainer.states[2][f"{fqn}.weight"][row].tolist())
        for fqn, names in ((USER, ["user"]), (ITEM, ["item", "history"]))
        for row in sorted({i for name in names for ids in bags[name] for i in ids})
    ]
    for source in (tmp_path / "log", trainer.tracker.get_delta()):
        assert rowdelta.to_parquet(source, tmp_path / "rows.parquet") == len(expected)
        rows = parquet.read_table(tmp_path / "rows.parquet").to_pylist()
        assert [(r["table"], r["row_id"], r["raw_id"], r["embedding"]) for r in rows] == expected


def test_retention_spares_a_rollback_that_raced_a_live_trainer(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish(3)
    fold = maintenance._fold
    monkeypatch.setattr(maintenance, "_fold", lambda *args: (fold(*args), trainer.publish(2))[0])
    assert rowdelta.rollback(tmp_path, 2) == rowdelta.compact(tmp_path) == 6
    replica = rowdelta.Replica(Small(), tmp_path)
    assert replica.sync() == 6 and same_state(replica.target, trainer.states[2])
