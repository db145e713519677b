"""``Replica.open(shared=)``. Two replicas of one process lock each other out, as processes do."""

import collections
import gc
import os
import shutil
import stat
import threading

import pytest
import torch

import rowdelta
from rowdelta.log.format.records import data_name
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import address_of
from rowdelta.replica.shared.control import DirectoryIdentity
from rowdelta.replica.shared.directory import SharedDirectory
from tests.support.models import collisions
from tests.support.models.batches import kjt, random_bags
from tests.support.models.recommenders import ITEM, USER, Small, quantized, tables_at
from tests.support.models.towers import data_bytes, fetched
from tests.support.models.trainer import Trainer
from tests.support.oracles import looked_up, read, same_state
from tests.support.processes import in_a_fork, wait_until
from tests.support.rollouts import Narrow, Squashed, batch, serves, trainer_of

pytestmark = pytest.mark.host_only("shared tables are in host memory")


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared [tables] é"


@pytest.fixture
def trainer(log):
    trainer = trainer_of(Small, log)
    trainer.publish(2, metadata={"step": 2})
    return trainer


def leave(log, shared):
    """Fill the directory, and have nobody present."""
    rowdelta.Replica.open(log, shared=shared)
    gc.collect()


def generation(shared):
    (folder,) = shared.glob("rowdelta-generation-*")
    return folder


def test_what_one_applies_the_other_serves(trainer, log, shared, monkeypatch):
    first = rowdelta.Replica.open(log, shared=shared)
    reads = fetched(monkeypatch, log)
    second = rowdelta.Replica.open(log, None, None, shared)
    assert not [name for name, _ in reads if name.startswith(("data/", "programs/"))]
    assert second.status.metadata == {"step": 2} and serves(second, trainer)

    for writer, reader in [(first, second), (second, first)] * 2:
        seq = trainer.publish(2, metadata={"é": trainer.steps})
        assert not serves(reader, trainer) and writer.sync() == seq
        assert reader.position.seq == seq and reader.status.metadata == {"é": seq - 2}
        assert trainer.is_served_by(reader) and serves(reader, trainer) and reader.audit() == []
    assert (first.status.position, first.status.lag) == (second.status.position, second.status.lag)

    first.target.get_parameter(f"{USER}.weight").data[0] = 7
    assert (second.target.get_parameter(f"{USER}.weight")[0] == 7).all()


def test_snapshots_programs_and_rollbacks_reach_every_process(trainer, log, shared):
    first, second = (rowdelta.Replica.open(log, shared=shared) for _ in range(2))
    trainer.publish(snapshot=True)
    first.sync()
    assert trainer.is_served_by(second)
    for kind, weights in [(Squashed, trainer.model.state_dict()), (Narrow, None), (Small, None)]:
        trainer = trainer_of(kind, log, weights, resume=True)
        seq = trainer.publish(2)
        first.sync()
        assert serves(second, trainer) and second.position.seq == seq and generation(shared)
        first, second = second, first
    rowdelta.rollback(log, seq - 1)
    first.sync()
    assert same_state(second.target, trainer.states[seq - 1])
    assert first.sync(to=seq) == second.position.seq and trainer.is_served_by(second)


def test_marks_and_counts_cover_the_host_and_outlast_a_swap(trainer, log, shared):
    replicas = [rowdelta.Replica.open(log, shared=shared) for _ in range(3)]
    requests = [random_bags(seed) for seed in range(4)]
    replicas[0](kjt(requests[0]))
    replicas[1](kjt(requests[1]))
    trainer.publish(snapshot=True)
    replicas[1].sync()
    replicas[0](kjt(requests[2]))
    latecomer = rowdelta.Replica.open(log, shared=shared)
    latecomer(kjt(requests[3]))

    seen = collections.Counter()
    for bags in requests:
        seen.update({name: sum(map(len, ids)) for name, ids in bags.items()})
    for replica in (*replicas, latecomer):
        stats = replica.target.tracker.feature_stats()
        assert {name: s.seen for t in (USER, ITEM) for name, s in stats[t].items()} == seen
        assert replica.metrics().features == stats and replica.metrics().requests.count == 4
    assert read(replicas[2].target.tracker) == looked_up(tables_at("ebc"), *requests)
    assert not any(read(replicas[0].target.tracker).values())


def test_marks_follow_their_table_into_another_model(trainer, log, shared):
    first, second = (rowdelta.Replica.open(log, shared=shared) for _ in range(2))
    second(batch())
    trainer_of(Narrow, log).publish()
    first.sync()
    assert read(first.target.tracker) == looked_up({USER: ["user"]}, random_bags(0))


@pytest.mark.parametrize("kind", ["mch", "hashed", "quantized"])
def test_every_kind_of_state_is_journalled(kind, log, shared):
    """The checksum at a restart covers each byte, so a write outside the journal would show."""
    if kind == "hashed" and torch.__version__ < "2.13":
        pytest.skip("torch 2.11 cannot trace TorchRec 1.6's HashZch")
    if kind == "quantized":
        trainer = Trainer(log, program=rowdelta.export(quantized(Small(), torch.qint8), (batch(),)))
        request, step = batch(), trainer.publish
    else:
        model = collisions.Managed(getattr(collisions, kind)()).eval()
        request = collisions.features([5, 6, 7, 8])
        with torch.no_grad():
            trainer = Trainer(log, model=model, program=rowdelta.export(model, (request,)))
        raw_ids = iter(range(20, 0, -1))

        def step():
            collisions.hand_over(model, {len(trainer.states) * 5 % 32: next(raw_ids)})
            trainer.publish_as_is()

    step()
    private, replica = rowdelta.Replica.open(log), rowdelta.Replica.open(log, shared=shared)
    for _ in range(15):
        step()
        assert private.sync() == replica.sync()
        assert torch.equal(replica(request), private(request))
    before = generation(shared)
    del replica
    gc.collect()
    replica = rowdelta.Replica.open(log, shared=shared)
    assert generation(shared) == before and torch.equal(replica(request), private(request))


def test_a_restart_fetches_only_what_is_new(trainer, log, shared, monkeypatch):
    leave(log, shared)
    before = trainer.publisher.bytes_published
    trainer.publish(2)
    reads = fetched(monkeypatch, log)
    replica = rowdelta.Replica.open(os.path.join(log, "."), shared=shared)
    assert data_bytes(reads) == trainer.publisher.bytes_published - before
    assert replica.position.seq == 4 and trainer.is_served_by(replica)
    assert replica.metrics().commits_applied == 4


def test_without_its_log_a_restart_serves_and_says_so(trainer, log, shared):
    leave(log, shared)
    shutil.rmtree(log)
    replica = rowdelta.Replica.open(log, shared=shared)
    assert serves(replica, trainer) and "vanished" in str(replica.status.last_error)


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a weight": lambda shared: flip_a_bit(generation(shared) / "weights", 300),
    "short weights": lambda shared: os.truncate(generation(shared) / "weights", 512),
    "no marks": lambda shared: (generation(shared) / "scratch").unlink(),
    "the program": lambda shared: flip_a_bit(generation(shared) / "program.pt2", 99),
    "the layout": lambda shared: flip_a_bit(generation(shared) / "layout", 5),
    "the journal": lambda shared: flip_a_bit(generation(shared) / "journal", 0),
    "no generation": lambda shared: shutil.rmtree(generation(shared)),
    "no control": lambda shared: (shared / "rowdelta.control").unlink(),
    "short control": lambda shared: os.truncate(shared / "rowdelta.control", 100),
    "the turn": lambda shared: flip_a_bit(shared / "rowdelta.control", 17),
    "noise": lambda shared: (shared / "rowdelta.control").write_bytes(b"\xff" * 2_000_000),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_directory_is_built_again(damage, trainer, log, shared):
    leave(log, shared)
    before = generation(shared)
    (shared / "notes.txt").write_text("not rowdelta's")
    DAMAGE[damage](shared)
    replica = rowdelta.Replica.open(log, shared=shared)
    assert trainer.is_served_by(replica) and replica.status.last_error is None
    assert generation(shared) != before and (shared / "notes.txt").exists()


def test_a_restart_trusts_no_mark_and_no_count_that_nothing_could_have_written(
    trainer, log, shared
):
    leave(log, shared)
    scratch, control = generation(shared) / "scratch", shared / "rowdelta.control"
    scratch.write_bytes(b"\xfe" * scratch.stat().st_size)
    data = control.read_bytes()
    control.write_bytes(data[:24] + b"\xfe" * 4000 + data[4024:])
    shutil.rmtree(log)
    replica = rowdelta.Replica.open(log, shared=shared)
    assert read(replica.target.tracker) == {USER: [], ITEM: []}
    assert replica.target.tracker.feature_stats()[USER]["user"] == (0, 0)
    assert replica.metrics().commits_applied == 0 and serves(replica, trainer)


@pytest.mark.parametrize("damage", ["the program", "the layout"])
def test_a_restart_offers_no_damaged_file_to_a_host_that_does_not_check_it(
    damage, trainer, log, shared
):
    leave(log, shared)
    DAMAGE[damage](shared)
    directory = SharedDirectory(shared, DirectoryIdentity(address_of(log), None, None), timeout=30)
    assert directory.control.state() is None


def test_an_audit_by_one_is_repaired_by_another(trainer, log, shared):
    first, second = (rowdelta.Replica.open(log, shared=shared) for _ in range(2))
    weights = os.open(generation(shared) / "weights", os.O_WRONLY)
    os.pwrite(weights, b"oops", 0)
    os.close(weights)
    assert first.audit() == [ITEM] and ITEM in str(second.status.last_error)
    second.sync()
    assert trainer.is_served_by(first) and first.status.last_error is None


def test_another_logs_directory_is_refused_and_kept(trainer, log, shared, tmp_path):
    trainer_of(Small, tmp_path / "other").publish(2)
    rowdelta.promote(log, 1)
    leave(log, shared)
    before = generation(shared)
    for _ in ("with nobody present", "beside a replica"):
        with pytest.raises(rowdelta.ArgumentError, match=r"follows another log, .*/log'"):
            rowdelta.Replica.open(tmp_path / "other", shared=shared)
        with pytest.raises(rowdelta.ArgumentError, match="not channel='stable'"):
            rowdelta.Replica.open(log, shared=shared, channel="stable")
        replica = rowdelta.Replica.open(log, shared=shared)
    assert generation(shared) == before and trainer.is_served_by(replica)


@pytest.mark.parametrize("commits", [1, 2, 3])
def test_another_log_at_the_same_url_replaces_the_state(commits, trainer, log, shared):
    leave(log, shared)
    shutil.rmtree(log)
    (successor := trainer_of(Small, log)).publish(commits)
    replica = rowdelta.Replica.open(log, shared=shared)
    assert replica.position.seq == commits and successor.is_served_by(replica)


def test_it_is_private_unless_handed_to_a_group(trainer, log, shared, tmp_path):
    def modes(folder):
        return {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}

    leave(log, shared)
    assert modes(shared) == {0o700, 0o600}
    (team := tmp_path / "team").mkdir()
    team.chmod(0o2770)
    leave(log, team)
    assert modes(team) == {0o2770, 0o660}
    team.chmod(0o1777)
    with pytest.raises(rowdelta.ArgumentError, match="every user can write"):
        rowdelta.Replica.open(log, shared=team)


def test_what_cannot_be_shared_is_refused(trainer, log, shared, monkeypatch):
    with pytest.raises(rowdelta.ArgumentError, match="for tables in host memory"):
        rowdelta.Replica.open(log, device="cuda", shared=shared)
    for bad, why in [("", "empty"), (True, "a string or a path"), (__file__, "File exists")]:
        with pytest.raises(rowdelta.ArgumentError, match=why):
            rowdelta.Replica.open(log, shared=bad)
    shared.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(rowdelta.ArgumentError, match="belongs to another user"):
        rowdelta.Replica.open(log, shared=shared)


def test_two_hosts_cannot_use_one_directory_at_once(trainer, log, shared, monkeypatch):
    replica = rowdelta.Replica.open(log, shared=shared)
    monkeypatch.setattr("rowdelta.replica.shared.directory._boot_id", lambda: 7)
    with pytest.raises(rowdelta.ArgumentError, match="another host is using"):
        rowdelta.Replica.open(log, shared=shared)
    before = generation(shared)
    del replica
    gc.collect()  # as after a reboot
    assert serves(rowdelta.Replica.open(log, shared=shared), trainer) and before.exists()


def test_a_full_disk_leaves_the_old_state_serving(trainer, log, shared, monkeypatch):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    first, second = (rowdelta.Replica.open(log, shared=shared) for _ in range(2))
    trainer.publish(snapshot=True)
    with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError, match="no room for"):
        patch.setattr(os, "posix_fallocate", no_room)
        first.sync()
    assert (second.status.position, second.status.lag) == (second.position, 1)
    assert trainer.is_served_by(second)
    assert "no room" in str(second.status.last_error) and generation(shared)
    assert second.sync() == 3 and second.metrics().sync_errors == 1


def test_a_deleted_directory_goes_on_serving_and_says_so(trainer, log, shared):
    replica = rowdelta.Replica.open(log, shared=shared)
    shutil.rmtree(shared)
    trainer.publish()
    with pytest.raises(rowdelta.StreamError, match="was deleted"):
        replica.sync()
    assert replica.position.seq == 2 and trainer.is_served_by(replica)


def test_one_follows_and_all_hear_of_it(trainer, log, shared):
    heard = [[], []]
    first, second = (rowdelta.Replica.open(log, shared=shared, on_commit=h.append) for h in heard)
    with first.follow(0.01), second.follow(0.01):
        trainer.publish(3)
        wait_until(lambda: all(each[-1].position.seq == 5 for each in heard))
        with pytest.raises(rowdelta.ArgumentError, match="would not stay at seq 3"):
            rowdelta.Replica.open(log, shared=shared).sync(to=3)
        assert first.metrics().commits_applied == 5

        first.close()
        successor = trainer_of(Narrow, log)
        seq = successor.publish(2)
        wait_until(lambda: first.position.seq == seq)
        assert serves(first, successor)
    for deltas in heard:
        assert [delta.position.seq for delta in deltas][:5] == [1, 2, 3, 4, 5]


def test_a_stuck_log_shows_in_every_process(trainer, log, shared):
    first, second = (rowdelta.Replica.open(log, shared=shared) for _ in range(2))
    os.unlink(f"{log}/{data_name(Log.at(log).record(trainer.publish()).files[0])}")
    with pytest.raises(rowdelta.FormatError) as caught:
        first.sync()
    status = second.status
    assert status.lag == 1 and str(status.last_error) == str(caught.value)


def test_a_pinned_block_keeps_commits_out_and_lets_requests_in(trainer, log, shared):
    reader = rowdelta.Replica.open(log, shared=shared)
    writer = rowdelta.Replica.open(log, shared=shared, timeout=60)
    trainer.publish()
    syncing = threading.Thread(target=writer.sync)
    with reader.pinned() as model:
        syncing.start()
        wait_until(lambda: (generation(shared) / "journal").stat().st_size > 24)
        for _ in range(20):
            writer(batch())
            reader(batch())
        assert same_state(model, trainer.states[2]) and reader.position.seq == 2
    syncing.join()
    assert reader.position.seq == 3 and trainer.is_served_by(reader)


def test_a_forked_worker_shares_the_tables(trainer, log, shared):
    replica = rowdelta.Replica.open(log, shared=shared)
    trainer.publish()

    def worker():
        assert replica.sync() == 3 and serves(replica, trainer)

    in_a_fork(worker)()
    assert replica.metrics().requests.count == 1 and trainer.is_served_by(replica)
    assert replica.position.seq == 3


def test_a_forked_worker_can_use_torchs_threads(trainer, log, shared):
    replica, large = rowdelta.Replica.open(log, shared=shared), torch.ones(1 << 20)
    torch.set_num_threads(2)
    assert large.clone().sum() == len(large)  # as filling a large table does

    def worker():
        assert large.clone().sum() == len(large) and serves(replica, trainer)

    in_a_fork(worker)()
