"""A log's history survives restarts, a wrong promotion and a store that cannot fence."""

import fsspec
import pytest

import rowdelta
from rowdelta.log.format.records import data_name, program_name
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import LocalStore
from tests.support.commands import output
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, files, synced
from tests.support.oracles import same_state
from tests.support.rollouts import Custom, Narrow, program_of

pytestmark = pytest.mark.host_only("it tests the log")


@pytest.fixture
def rolled_back(tmp_path):
    (old := Trainer(tmp_path)).publish(3)
    assert rowdelta.rollback(tmp_path, 2) == 4
    return old


@pytest.mark.parametrize("resume", [False, True])
def test_a_restart_does_not_undo_a_rollback(resume, rolled_back, tmp_path):
    before = files(tmp_path)
    new = rolled_back.restarted(tmp_path, resume=resume)
    for _ in range(2):
        with pytest.raises(rowdelta.FencedError, match=r"rolled back to seq 2.*override_rollback"):
            new.publish()
    assert files(tmp_path) == before
    synced(tmp_path, new.model)  # as the error says
    assert new.publish_as_is() == 5 and same_state(new.states[5], rolled_back.states[2])


@pytest.mark.parametrize("resume", [False, True])
def test_a_restart_may_train_from_the_rollbacks_weights(resume, rolled_back, tmp_path):
    new = rolled_back.restarted(tmp_path, seq=2, resume=resume)
    assert new.publish() == 5 and new.is_served_by(synced(tmp_path))


def test_a_restart_that_is_told_to_undoes_it(rolled_back, tmp_path):
    new = rolled_back.restarted(tmp_path, override_rollback=True)
    assert new.publish() == 5 and new.is_served_by(synced(tmp_path))


def test_a_rollback_holds_against_a_late_load_and_behind_empty_commits(rolled_back, tmp_path):
    new = rolled_back.restarted(tmp_path, seq=2)
    new.model.load_state_dict(rolled_back.states[3])
    with pytest.raises(rowdelta.FencedError, match="rolled back"):
        new.publish()
    assert rolled_back.restarted(tmp_path, seq=2).publish_as_is() == 5
    assert rowdelta.compact(tmp_path) == 5
    with pytest.raises(rowdelta.FencedError, match="rolled back"):
        rolled_back.restarted(tmp_path).publish()


@pytest.mark.parametrize(("trained", "crashing", "keep"), [(5, 1, 3), (5, 3, 1), (1, 1, 3)])
def test_a_crash_loop_keeps_the_trained_model_in_a_log_that_does_not_grow(
    trained, crashing, keep, tmp_path
):
    seq = (first := Trainer(tmp_path)).publish(trained)
    sizes = []
    for _ in range(10):
        Trainer(tmp_path, keep_snapshots=keep).publish(crashing)
        sizes.append(len(files(tmp_path)))
    replica = rowdelta.Replica(Small(), tmp_path)
    assert replica.sync(to=seq) == seq and first.is_served_by(replica)
    assert sizes[-1] == sizes[-4] and not rowdelta.verify(tmp_path).problems
    with pytest.raises(rowdelta.FencedError):
        first.publish()

    Trainer(tmp_path, snapshot_every=2, keep_snapshots=keep).publish(2 * keep + 1)
    assert len({commit["run_id"] for commit in rowdelta.inspect(tmp_path)["commits"]}) == 1


def test_a_run_of_one_snapshot_is_fenced_though_the_commit_after_it_is_gone(tmp_path):
    Trainer(tmp_path).publish(20)
    (zombie := Trainer(tmp_path)).publish()
    for count in (1, 2, 2):
        Trainer(tmp_path, keep_snapshots=1).publish(count)
    seqs = Log.at(tmp_path).listing().commits
    assert 21 in seqs and 22 not in seqs
    with pytest.raises(rowdelta.FencedError):
        zombie.publish()


def test_retention_deletes_only_what_rowdelta_wrote(tmp_path):
    seq = f"{1:020d}"
    names = [
        "programs/ranker.pt2",
        f"programs/{'a' * 32}.pt2",
        f"data/{seq}.csv",
        f"data/{seq}-mine.safetensors",
    ]
    names += [f"checkpoints/{seq}.pt", f"commits/{seq}.json.bak"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("the user's")
    Trainer(tmp_path, program=program_of(Small)).publish(2)
    leftover = tmp_path / f"commits/{seq}.json.{'0' * 32}.tmp"
    leftover.touch()
    Trainer(tmp_path, keep_snapshots=1).publish(3, snapshot=True)
    rowdelta.compact(tmp_path)
    assert sorted(rowdelta.verify(tmp_path).strays) == sorted(names) and not leftover.exists()


def test_a_store_that_cannot_fence_is_refused_unless_allowed(tmp_path, monkeypatch, capsys):
    class Plain(fsspec.AbstractFileSystem):
        pass

    fsspec.register_implementation("plain", Plain, clobber=True)
    with pytest.raises(rowdelta.ArgumentError, match=r"exclusively.*allow_unfenced=True"):
        Trainer("plain://log")

    monkeypatch.setattr(LocalStore, "create", LocalStore.write)  # a server that ignores conditions
    with pytest.raises(rowdelta.ArgumentError, match="ignores conditional writes"):
        Trainer(tmp_path)
    assert files(tmp_path) == [] and Trainer(tmp_path, allow_unfenced=True).publish(2) == 2
    assert "--allow-unfenced" in output(capsys, "rollback", tmp_path, "--to", 1, code=2)
    assert "seq 3 holds" in output(capsys, "rollback", tmp_path, "--to", 1, "--allow-unfenced")


DEMANDS = {
    "no program 'default'": lambda: {},
    "it has no program": lambda: {"program": {"other": program_of(Small)}},
    "needs allow_ops": lambda: {"model": Custom(), "program": program_of(Custom)},
}


@pytest.mark.filterwarnings("ignore:.*calls custom ops")
@pytest.mark.parametrize("demand", DEMANDS)
def test_promote_refuses_what_the_channels_replicas_could_not_open(demand, tmp_path, capsys):
    Trainer(tmp_path, program=program_of(Small)).publish()
    rowdelta.promote(tmp_path, 1)
    seq = Trainer(tmp_path, **DEMANDS[demand]()).publish_as_is()
    with pytest.raises(rowdelta.ArgumentError, match=demand):
        rowdelta.promote(tmp_path, seq)
    assert "--force" in output(capsys, "promote", tmp_path, seq, code=2)
    assert rowdelta.Replica.open(tmp_path, channel="stable").position.seq == 1
    assert "to seq 2" in output(capsys, "promote", tmp_path, seq, "--force")


def test_another_model_is_promoted_only_with_a_program(tmp_path):
    for log, program in (("bare", lambda _: None), ("opened", program_of)):
        for kind in (Small, Narrow):
            Trainer(tmp_path / log, model=kind(), program=program(kind)).publish()
        rowdelta.promote(tmp_path / log, 1)
    assert rowdelta.promote(tmp_path / "opened", 2) == 2
    with pytest.raises(rowdelta.ArgumentError, match="another model"):
        rowdelta.promote(tmp_path / "bare", 2)


@pytest.mark.parametrize("victim", ["delta", "program", "checkpoint"])
def test_promote_refuses_damage_that_no_replica_gets_around(victim, tmp_path):
    Trainer(tmp_path, program=program_of(Small), snapshot_every=2).publish(4)
    rowdelta.promote(tmp_path, 1)
    log = Log.at(tmp_path)
    name = {
        "delta": data_name(log.record(4).files[0]),
        "program": program_name(log.record(4).programs["default"]),
        "checkpoint": data_name(log.record(3, "checkpoints").files[0]),
    }[victim]
    log.store.write(name, log.read(name, 1 << 30)[::-1])
    if victim == "checkpoint":
        assert rowdelta.promote(tmp_path, 4) == synced(tmp_path, channel="stable").position.seq
        return
    with pytest.raises(rowdelta.FormatError, match="fails its checksum"):
        rowdelta.promote(tmp_path, 4)
    assert synced(tmp_path, channel="stable").position.seq == 1
