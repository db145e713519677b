"""One position is one state, both ends can prove it, and a write that nobody saw is found."""

import contextlib
import copy
import shutil
import tracemalloc

import pytest
import torch
from torch import nn
from torchrec import PoolingType

import rowdelta
from rowdelta.delta import fetch
from rowdelta.log.storage.log import Log
from rowdelta.publisher import copier
from tests.support.golden import RELEASES
from tests.support.models import collisions
from tests.support.models.batches import ROWS, one
from tests.support.models.recommenders import ITEM, USER, Small, quantized
from tests.support.models.trainer import Trainer, synced, treat_as_large
from tests.support.oracles import same_state, state
from tests.support.stores import intercept


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wire", ["exact", "fp16", "int8"])
@pytest.mark.parametrize("options", [{}, {"top_percentage": 0.3}, {"skip": ["user"]}], ids=str)
def test_one_position_is_one_state(options, wire, dtype, tmp_path):
    def new(dtype):
        model = Small()
        model.ebc.to(dtype)
        return model

    log, folded, options = tmp_path / "log", tmp_path / "folded", dict(options)
    trainer = Trainer(log, "embedding", new(dtype), wire=wire, snapshot_every=4, **options)
    follower = rowdelta.Replica(new(dtype), log)
    for seq in range(1, 11):
        if seq == 3:
            trainer.weight(ITEM).mul_(1.5)
        assert trainer.publish() == follower.sync() == seq
        shutil.copytree(log, folded, dirs_exist_ok=True)
        rowdelta.compact(folded)
        for other in (synced(log, new(dtype)), synced(folded, new(torch.float64))):
            served = {name: t.to(dtype) for name, t in other.target.ebc.state_dict().items()}
            assert same_state(served, follower.target.ebc) and other.audit() == []
        assert follower.audit() == []
        if seq % 4 == 1:
            assert trainer.is_served_by(follower)
    assert not rowdelta.verify(log).problems and not rowdelta.verify(folded).problems


@pytest.mark.parametrize("wire", ["exact", "fp16", "int8"])
def test_a_fold_says_what_it_has_lost(wire, tmp_path):
    trainer = Trainer(tmp_path, wire=wire)
    for _ in range(2):
        trainer.publish(2)
        rowdelta.rollback(tmp_path, rowdelta.compact(tmp_path))
        rowdelta.compact(tmp_path)
        (commit,) = rowdelta.inspect(tmp_path)["commits"]
        (file,) = (tmp_path / "data").iterdir()
        assert commit["wire"] == rowdelta.inspect(file)["wire"] == wire
        trainer = Trainer(tmp_path, wire=wire, override_rollback=True)


@pytest.mark.parametrize("wire", ["exact", "int8"])
@pytest.mark.parametrize("row", [0, 17, ROWS - 1])
@pytest.mark.parametrize("fqn", [USER, ITEM])
def test_an_unseen_write_is_found_by_the_slices_alone(fqn, row, wire, tmp_path, monkeypatch):
    monkeypatch.setattr("rowdelta.publisher.publisher._SCAN_PERIOD", 7)
    treat_as_large(monkeypatch)
    trainer = Trainer(tmp_path, "embedding", snapshot_every=None, top_percentage=0.5, wire=wire)
    trainer.publish(3, full=True)
    trainer.weight(fqn)[row] = 3
    with pytest.warns(rowdelta.RowDeltaWarning, match=fqn) as caught:
        for _ in range(7):
            trainer.publish_as_is()
    replica = synced(tmp_path)
    assert len(caught) == 1 and replica.target.get_parameter(f"{fqn}.weight")[row].eq(3).all()
    assert sum(commit["rows"] for commit in rowdelta.inspect(tmp_path)["commits"][3:]) == 1


def test_a_publish_reads_its_rows_a_slice_and_a_sample_and_keeps_8_bytes_a_row(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("rowdelta.publisher.diff.untracked_writes._SLICE_VALUES", 1000)
    model, chunks_of, counts = nn.Embedding(400_000, 2), fetch.chunks_of, []

    def count_and_cut(wanted, *args):
        counts.extend(len(ids) for _, ids in wanted)
        return chunks_of(wanted, *args)

    with rowdelta.Publisher(rowdelta.track(model), tmp_path, snapshot_every=100) as publisher:
        publisher.audit()  # loads the kernels
        tracemalloc.start()
        publisher.publish()
        publisher.flush()
        diff_code = tracemalloc.Filter(True, "*/publisher/diff/*")
        kept = tracemalloc.take_snapshot().filter_traces([diff_code])
        tracemalloc.stop()
        assert 8 <= sum(trace.size for trace in kept.traces) / 400_000 < 8.2

        monkeypatch.setattr(fetch, "chunks_of", count_and_cut)
        model(torch.arange(10))
        publisher.publish()
        trained, sampled, sliced = sorted(counts)
    assert (trained, sliced) == (10, 4000) and 250 < sampled <= 256


def test_the_publishers_audit(tmp_path):
    trainer = Trainer(tmp_path, "embedding", top_percentage=0.1, skip=["user"], retries=0)
    publisher = trainer.publisher
    assert publisher.audit() == {}
    publisher.publish()
    trainer.weight(ITEM)[[3, 4, 5]] += 1
    trainer.weight(USER)[7] += 1
    trainer.tracker.mark(ITEM, [5])
    assert publisher.audit() == {ITEM: 2, USER: 1} and publisher.audit() == {}

    with pytest.MonkeyPatch.context() as patch, pytest.raises(rowdelta.StreamError):
        intercept(patch, tmp_path, ["create"], lambda *_: open("/dev/full/x", "wb"))  # noqa: SIM115
        publisher.publish()
        publisher.flush()
    with publisher:
        publisher.publish()
    assert same_state(synced(tmp_path).target, trainer.model)


def test_the_replicas_audit_and_repair(url):
    trainer, replica = Trainer(url, file_bytes=500), rowdelta.Replica(Small(), url)
    with pytest.raises(rowdelta.AuditError, match="before a commit"):
        replica.audit()
    trainer.publish(3)
    replica.sync()
    trainer.publish()
    assert replica.audit() == []
    for more in (0, 1):
        replica.target.get_parameter(f"{USER}.weight").data[ROWS - 1, 0] += 1e-6
        replica.target.head.bias.data += 1
        assert replica.audit() == [USER, "head.bias"] and USER in str(replica.status.last_error)
        if more:
            replica.target = copy.deepcopy(replica.target)
            trainer.publish()
        assert replica.sync() == 4 + more and trainer.is_served_by(replica)
        assert replica.audit() == [] and replica.status.last_error is None


def test_a_repair_shows_no_request_an_older_state(tmp_path, monkeypatch):
    (trainer := Trainer(tmp_path)).publish(4)
    replica, seen = synced(tmp_path), []
    replica.target.get_parameter(f"{USER}.weight").data.zero_()
    assert replica.audit() == [USER]
    intercept(
        monkeypatch, tmp_path, ["read"], lambda read, *_: seen.append(replica.position) or read()
    )
    assert replica.sync() == 4 and trainer.is_served_by(replica)
    assert {position.seq for position in seen} == {4}


def test_which_targets_can_be_audited(tmp_path):
    (trainer := Trainer(tmp_path)).publish(2)
    program = rowdelta.load(rowdelta.export(Small(), (one([1, 2]),)))
    for target in (Small().double(), program):
        replica = synced(tmp_path, target)
        assert replica.audit() == []
        assert rowdelta.Replica(copy.deepcopy(target), tmp_path).audit() == []  # with no sync
    precise = synced(tmp_path, Small().double())
    for name in (f"{ITEM}.weight", "head.weight"):
        precise.target.get_parameter(name).data[0, 0] += 1e-13
    assert precise.audit() == [ITEM, "head.weight"]

    for target in (Small().half(), quantized(trainer.model, torch.qint8)):
        replica = synced(tmp_path, target)
        assert replica.audit() == []
        replica.target.state_dict()[f"{ITEM}.weight"][ROWS - 1, 1] += 1
        replica.target.head.bias.data += 1
        assert replica.audit() == [ITEM, "head.bias"]
        assert replica.sync() == 2 and replica.audit() == []


def test_raw_ids_are_part_of_the_digest(tmp_path):
    model = collisions.Managed()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path, snapshot_every=4) as publisher:
        for step in range(7):
            model(collisions.features(collisions.traffic(step)))
            publisher.publish()
        assert publisher.audit() == {}
    replica = synced(tmp_path, collisions.Managed().eval())
    assert replica.audit() == [] and not rowdelta.verify(tmp_path).problems
    raw_ids = replica.target.get_buffer(f"{collisions.MAP}._mch_sorted_raw_ids")
    raw_ids[0] -= 1
    assert replica.audit() == [collisions.TABLE]
    replica.sync()
    assert torch.equal(raw_ids, model.get_buffer(f"{collisions.MAP}._mch_sorted_raw_ids"))


def test_a_log_of_format_1_has_no_digests_until_it_is_continued(tmp_path):
    shutil.copytree(RELEASES[0] / "log", tmp_path, dirs_exist_ok=True)
    replica = synced(tmp_path, rowdelta.load(RELEASES[0] / "model.pt2", torch.get_default_device()))
    with pytest.raises(rowdelta.AuditError, match="format 1"):
        replica.audit()
    final = state(replica.target)
    assert rowdelta.compact(tmp_path) == 4 and rowdelta.rollback(tmp_path, 4) == replica.sync()
    assert replica.audit() == [] and same_state(replica.target, final)

    trained = rowdelta.load(RELEASES[0] / "model.pt2", torch.get_default_device())
    with rowdelta.Publisher(trained.tracker, tmp_path, override_rollback=True) as publisher:
        assert publisher.publish() == replica.sync() == 6
    assert same_state(replica.target, trained) and not rowdelta.verify(tmp_path).problems


@pytest.mark.parametrize("tie", ["table", "head"])
@pytest.mark.parametrize("options", [{"wire": "int8"}, {"top_percentage": 0.2}, {"skip": ["b"]}])
def test_tied_weights_have_one_state_under_all_their_names(tie, options, tmp_path):
    def new():
        model = nn.ModuleDict({"a": nn.Embedding(20, 4), "b": nn.Embedding(20, 4)})
        if tie == "head":
            model["head"] = nn.Linear(4, 20)
            model["head"].weight = model["b"].weight
        else:
            model["b"].weight = model["a"].weight
        return model

    model, follower, options = new(), rowdelta.Replica(new(), tmp_path), dict(options)
    tracker = rowdelta.track(model, "embedding", skip=options.pop("skip", ()))
    optimizer, first = torch.optim.SGD(model.parameters(), 0.1), state(model)
    with rowdelta.Publisher(tracker, tmp_path, **options) as publisher:
        for _ in range(5):
            publisher.publish()
            publisher.flush()
            follower.sync()
            assert follower.audit() == []
            ids = torch.randint(20, (8,))
            (model["a"](ids) * model["b"](ids.flip(0))).sum().backward()
            optimizer.step()
    assert follower.sync() == rowdelta.compact(tmp_path) and follower.audit() == []
    assert same_state(synced(tmp_path, new()).target, follower.target)
    assert not same_state(follower.target, first)


def test_a_trainer_that_is_cast_on_the_way(tmp_path):
    model = nn.Embedding(10, 4).half()
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
        model.float().weight.data.add_(1e-5)
        publisher.audit()
        publisher.publish()
    rowdelta.compact(tmp_path)
    replica = synced(tmp_path, nn.Embedding(10, 4))
    assert same_state(replica.target, model) and replica.audit() == []


def test_a_write_while_a_publish_reads(tmp_path, monkeypatch):
    """Hogwild workers keep training. The log's digests must be those of what it holds."""
    trainer, digest = Trainer(tmp_path, snapshot_every=2), copier.dense_digest
    trainer.publish(2)
    follower = synced(tmp_path)

    def hash_and_write(tensor):
        result = digest(tensor)
        trainer.weight(USER).add_(1)
        trainer.model.head.bias.data.add_(1)
        return result

    monkeypatch.setattr(copier, "dense_digest", hash_and_write)
    assert trainer.publish() == follower.sync() == Log.at(tmp_path).listing().checkpoints[0] == 3
    assert same_state(synced(tmp_path).target, follower.target) and follower.audit() == []
    assert not rowdelta.verify(tmp_path).problems


@pytest.mark.slow_on_sim
@pytest.mark.parametrize("victim", ["data", "checkpoints"])
def test_a_failed_checkpoint_is_tried_again_at_once_and_then_ever_less(victim, tmp_path):
    trainer, attempts = Trainer(tmp_path, snapshot_every=10, retries=0), []
    trainer.publish(10)

    def no_room_for_a_snapshot(write, name, *parts):
        if name.startswith(victim) and (victim == "checkpoints" or sum(map(len, parts)) > 3500):
            attempts.append(int(name.partition("/")[2][:20]))
            raise OSError("no room")
        write()

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, tmp_path, ["write"], no_room_for_a_snapshot)
        while len(attempts) < 4:
            with contextlib.suppress(rowdelta.StreamError, rowdelta.RowDeltaWarning):
                trainer.publish()
    assert attempts == [11, 12, 13, 16]
    trainer.publish(8)
    assert Log.at(tmp_path).listing().checkpoints == [attempts[-1] + 7]
    assert trainer.is_served_by(synced(tmp_path)) and not rowdelta.verify(tmp_path).problems


@pytest.mark.parametrize(
    ("trained", "served", "words"),
    [
        (lambda: Small(pooling=PoolingType.MEAN), Small, f"{ITEM}.* by mean, but by sum"),
        (Small, lambda: quantized(Small(pooling=PoolingType.MEAN), torch.qint8), "by mean in"),
        (lambda: Small(is_weighted=True), Small, "by weighted sum, but by sum"),
        (lambda: nn.EmbeddingBag(5, 2, mode="max"), lambda: nn.EmbeddingBag(5, 2), "by max"),
    ],
)
def test_other_pooling_is_refused(trained, served, words, tmp_path):
    tracker, target = rowdelta.track(trained()), served()
    before = state(target)
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
    for _ in range(2):
        with pytest.raises(rowdelta.DeltaError, match=words):
            synced(tmp_path, target)
        rowdelta.rollback(tmp_path, 1)
    with pytest.raises(rowdelta.DeltaError, match=words):
        rowdelta.apply_delta(target, tracker.get_delta())
    assert same_state(target, before)


def test_a_table_that_does_not_pool_takes_any_rows(tmp_path):
    model = nn.EmbeddingBag(5, 2)
    with rowdelta.Publisher(rowdelta.track(model), tmp_path) as publisher:
        publisher.publish()
    assert same_state(synced(tmp_path, nn.Embedding(5, 2)).target, model)
