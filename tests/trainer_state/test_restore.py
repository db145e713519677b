"""``restore`` and the resume after it: what they read, what they refuse, and what they protect."""

import copy
import os

import pytest
import torch
from torch import optim

import rowdelta
from rowdelta.log.storage.log import Log
from tests.support.models.recommenders import ITEM, Small
from tests.support.models.restarts import (
    Position,
    Run,
    adagrad_run,
    check_goes_on_alike,
    everything,
)
from tests.support.models.trainer import synced
from tests.support.oracles import same_state
from tests.support.stores import intercept, refuse


def data_reads(monkeypatch, url):
    """The names of the data files that are read from now on."""
    names = []

    def note(call, name, *_):
        if name.startswith("data/"):
            names.append(name.removeprefix("data/"))
        return call()

    intercept(monkeypatch, url, ["read", "read_large", "read_at"], note)
    return names


def test_an_empty_log_restores_nothing(url):
    before = everything(run := adagrad_run())
    assert run.restore(url) is None and everything(run) == before
    with pytest.raises(rowdelta.ArgumentError, match="is empty"):
        run.restore(url, seq=1)


def test_a_trainer_that_keeps_crashing_ends_like_one_that_never_stopped(url):
    torch.manual_seed(0)
    (never_stopped := adagrad_run()).train(12)
    torch.manual_seed(0)
    replica = None
    for steps in (1, 3, 0, 5, 3):
        restored = (run := adagrad_run()).restore(url)
        assert (restored.metadata["next"] if restored else 0) == run.loader.next
        run.publish_steps(url, steps, snapshot_every=4, keep_snapshots=1)
        replica = replica or rowdelta.Replica(Small(), url)
        replica.sync()
        assert same_state(replica.target, run.model)
    check_goes_on_alike(never_stopped, run)
    assert not rowdelta.verify(url).problems


@pytest.mark.parametrize("steps_before_publishing", [0, 2])
def test_a_resume_downloads_nothing_and_ships_only_new_steps(
    steps_before_publishing, tmp_path, monkeypatch
):
    adagrad_run().publish_steps(tmp_path, 3)
    (run := adagrad_run()).restore(tmp_path)
    before, reads = copy.deepcopy(run.model), data_reads(monkeypatch, tmp_path)
    with run.publisher(tmp_path) as publisher:
        run.train(steps_before_publishing)
        seq = publisher.publish()
    assert reads == []
    moved = sum(
        int((old != new).any(1).sum())
        for old, new in zip(before.ebc.parameters(), run.model.ebc.parameters(), strict=True)
    )
    commit = rowdelta.inspect(tmp_path, seq=seq)["commits"][0]
    state_rows = sum(table["rows"] for table in commit["training_state"]["tables"].values())
    assert publisher.rows_published == moved == state_rows
    assert bool(moved) == bool(steps_before_publishing) == bool(publisher.bytes_published)
    (last := adagrad_run()).restore(tmp_path)
    check_goes_on_alike(run, last)


def test_after_an_earlier_commit_a_resume_downloads_only_the_later_ones(tmp_path, monkeypatch):
    adagrad_run().publish_steps(tmp_path, 5)
    (run := adagrad_run()).restore(tmp_path, seq=4)
    reads = data_reads(monkeypatch, tmp_path)
    run.publish_steps(tmp_path, 1)
    assert {int(name[:20]) for name in reads} == {5, 6}
    (last := adagrad_run()).restore(tmp_path)
    check_goes_on_alike(run, last)
    assert not rowdelta.verify(tmp_path).problems


def test_dense_state_is_read_from_one_commit(tmp_path, monkeypatch):
    def make():
        run = adagrad_run()
        run.model.ebc.requires_grad_(False)
        return run

    make().publish_steps(tmp_path, 5)
    reads = data_reads(monkeypatch, tmp_path)
    make().restore(tmp_path)
    assert {int(name[:20]) for name in reads} == {1, 6}


def test_the_commit_of_close_is_passed_over_since_its_metadata_is_old(tmp_path):
    run = adagrad_run()
    with run.publisher(tmp_path) as publisher:
        run.train(2)
        publisher.publish(metadata={"next": 2})
        run.train(2)
    assert same_state(synced(tmp_path).target, run.model)
    rowdelta.compact(tmp_path)
    restored = (second := adagrad_run()).restore(tmp_path)
    assert (restored.position.seq, restored.metadata, second.loader.next) == (1, {"next": 2}, 2)
    second.train(2)
    assert everything(second) == everything(run)
    third = adagrad_run()
    assert third.restore(tmp_path, seq=2).metadata is None and third.loader.next == 4
    assert rowdelta.restore(Small(), tmp_path).position.seq == 2
    with pytest.raises(rowdelta.ArgumentError, match="Roll back to seq 1 instead"):
        rowdelta.rollback(tmp_path, 2)


def test_after_a_failed_publish_the_commit_of_close_names_the_one_before(tmp_path, monkeypatch):
    with (run := adagrad_run()).publisher(tmp_path, retries=0) as publisher:
        publisher.publish(metadata={"next": 0})
        publisher.flush()
        run.train()
        with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError):
            intercept(patch, tmp_path, ["create"], refuse)
            publisher.publish(metadata={"next": 1})
            publisher.flush()
        run.train()
    restored = (second := adagrad_run()).restore(tmp_path)
    assert restored.metadata == {"next": second.loader.next} == {"next": 0}


def test_a_finished_job_can_be_run_again_and_again(tmp_path):
    for _ in range(5):
        restored = (run := adagrad_run()).restore(tmp_path)
        with run.publisher(tmp_path, snapshot_every=2, keep_snapshots=1) as publisher:
            for step in range(restored.metadata["step"] + 1 if restored else 0, 5):
                run.train()
                if step == 2:
                    publisher.publish(metadata={"step": step})
            run.model.head.bias.data.normal_()
        assert run.loader.next == 5
        rowdelta.compact(tmp_path)


def test_a_module_that_refuses_its_extra_state_leaves_all_as_it_was(tmp_path):
    class Versioned(Small):
        version = 1

        def get_extra_state(self):
            return self.version

        def set_extra_state(self, version):
            assert version == self.version

    adagrad_run(Versioned()).publish_steps(tmp_path, 1)
    (run := adagrad_run(Versioned())).model.version = 2
    before = everything(run)
    with pytest.raises(rowdelta.DeltaError, match="extra state does not fit: AssertionError"):
        run.restore(tmp_path)
    assert everything(run) == before


def test_without_metadata_close_saves_even_a_change_of_the_state_alone(tmp_path):
    run = adagrad_run()
    with run.publisher(tmp_path) as publisher:
        publisher.publish()
        run.loader.next = 7
    assert (second := adagrad_run()).restore(tmp_path).position.seq == 2
    assert second.loader.next == 7


class Picky(Position):
    def load_state_dict(self, saved):
        if saved["next"] < 0:
            raise ValueError("no such place")
        super().load_state_dict(saved)


def with_optimizer(make_optimizer, model=None):
    model = model or Small()
    return Run(model, make_optimizer(model), other=Position())


def renamed(run):
    run.objects["another"] = run.objects.pop("other")
    return run


def without_other(run):
    del run.objects["other"]
    return run


def adagrad(model):
    return optim.Adagrad(model.parameters(), 0.1)


MISMATCHES = {
    r"is \(50, 8\), but \(51, 8\)": lambda: with_optimizer(adagrad, Small(rows=51)),
    "is bfloat16, which cannot hold": lambda: with_optimizer(adagrad, Small().bfloat16()),
    "was float32, and now is float64": lambda: with_optimizer(adagrad, Small().double()),
    "by Adagrad, and now is by Adam": lambda: with_optimizer(lambda m: optim.Adam(m.parameters())),
    "has the training state .*head": lambda: with_optimizer(lambda m: adagrad(m.ebc)),
    "no training state 'another'": lambda: renamed(with_optimizer(adagrad)),
    r"skip=\['other'\]": lambda: without_other(with_optimizer(adagrad)),
    "'other' does not fit: ValueError: no such place": lambda: adagrad_run(other=Picky()),
}


@pytest.mark.parametrize("words", MISMATCHES)
def test_a_mismatch_raises_before_anything_is_changed(words, tmp_path):
    adagrad_run(other=Position(-1)).publish_steps(tmp_path, 2)
    before = everything(run := MISMATCHES[words]())
    with pytest.raises(rowdelta.DeltaError, match=words):
        run.restore(tmp_path)
    assert everything(run) == before


def test_objects_can_be_skipped_and_the_model_restored_alone(tmp_path):
    (first := adagrad_run(old=Position(5))).publish_steps(tmp_path, 2)
    second = adagrad_run(new=Position(9))
    second.restore(tmp_path, skip=["old", "new", "loader"])
    assert (second.loader.next, second.extras["new"].next) == (0, 9)
    second.loader.next = first.loader.next
    assert rowdelta.restore(model := Small(), tmp_path).metadata == {"next": 2}
    assert same_state(model, first.model)
    check_goes_on_alike(first, second)


def test_a_log_without_training_state_says_so_and_gains_it_with_a_delta(tmp_path):
    (first := adagrad_run()).publish_steps(tmp_path, 2, training_state=None)
    with pytest.raises(rowdelta.DeltaError, match="has no training state"):
        adagrad_run().restore(tmp_path)
    assert first.publish_steps(tmp_path, 0).rows_published == 0
    (second := adagrad_run()).restore(tmp_path)
    check_goes_on_alike(first, second)
    versions = [commit["format_version"] for commit in rowdelta.inspect(tmp_path)["commits"]]
    assert versions == [2, 2, 2, 3] and not rowdelta.verify(tmp_path).problems


@pytest.mark.parametrize("resume", [True, False])
def test_a_trainer_that_restores_nothing_cannot_wipe_the_state_out(resume, tmp_path):
    first = adagrad_run()
    with first.publisher(tmp_path) as live:
        first.train()
        live.publish()
        live.flush()
        weights_only, whole = adagrad_run(), adagrad_run()
        rowdelta.restore(weights_only.model, tmp_path)
        whole.restore(tmp_path)
        for run, objects, words in [
            (fresh := adagrad_run(), fresh.objects, "has not restored"),
            (weights_only, weights_only.objects, "has not restored"),
            (whole, {**whole.objects, "optimizer": adagrad(whole.model)}, "has not restored"),
            (whole, None, "this Publisher has none"),
            (whole, {"loader": whole.loader}, r"lacks \['optimizer'\]"),
        ]:
            with pytest.raises(rowdelta.ArgumentError, match=words):
                run.publish_steps(tmp_path, 0, training_state=objects, resume=resume)
        assert live.publish() == 2  # it has not been fenced
    fresh.publish_steps(tmp_path, 1, overwrite_training_state=True, resume=resume)
    (last := adagrad_run()).restore(tmp_path)
    check_goes_on_alike(fresh, last)
    assert not rowdelta.verify(tmp_path).problems


def test_a_trainer_with_the_same_state_from_its_own_checkpoint_may_go_on(tmp_path):
    (first := adagrad_run()).publish_steps(tmp_path, 2)
    second = adagrad_run()
    second.model.load_state_dict(first.model.state_dict())
    for name, value in second.objects.items():
        value.load_state_dict(copy.deepcopy(first.objects[name].state_dict()))
    assert second.publish_steps(tmp_path, 0).bytes_published == 0


@pytest.mark.parametrize(
    ("options", "skip"),
    [
        ({"wire": "fp16"}, ()),
        ({"top_percentage": 0.5}, ()),
        ({"per_table_percentage": {ITEM: 0.5}}, ()),
        ({"max_bytes": 10_000}, ()),
        ({}, [ITEM]),
    ],
)
def test_what_cannot_be_exact_is_refused(options, skip, tmp_path):
    tracker = rowdelta.track((run := adagrad_run()).model, "embedding", skip=skip)
    with pytest.raises(rowdelta.ArgumentError, match="a second log"):
        rowdelta.Publisher(tracker, tmp_path, training_state=run.objects, **options)


def test_a_second_publisher_to_a_second_log_gets_the_restored_rows(tmp_path):
    (first := adagrad_run()).publish_steps(tmp_path / "restarts", 2)
    tracker = rowdelta.track((second := adagrad_run()).model)
    with rowdelta.Publisher(tracker, tmp_path / "serving") as serving:
        serving.publish()
        second.restore(tmp_path / "restarts")
        serving.publish()
        serving.flush()
        assert same_state(synced(tmp_path / "serving").target, first.model)


def test_rows_of_state_are_sent_again_after_a_failed_commit(tmp_path, monkeypatch):
    model = Small()
    first = Run(model, optim.RMSprop(model.parameters()))
    with first.publisher(tmp_path, retries=0) as publisher:
        publisher.publish()  # the optimizer has no state yet
        for _ in range(2):
            publisher.flush()
            first.train()
            with monkeypatch.context() as patch:
                intercept(patch, tmp_path, ["create"], refuse)
                with pytest.raises(rowdelta.StreamError):
                    publisher.publish()
                    publisher.flush()
            publisher.publish()
    model = Small()
    (second := Run(model, optim.RMSprop(model.parameters()))).restore(tmp_path)
    check_goes_on_alike(first, second)
    assert not rowdelta.verify(tmp_path).problems


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 20)])
def test_a_bad_file_is_avoided_if_another_way_leads_to_the_commit(harm, tmp_path):
    (first := adagrad_run()).publish_steps(tmp_path, 4, snapshot_every=3)
    log = Log.at(tmp_path)
    harm(tmp_path / "data" / log.record(4, "checkpoints").training_state.files[0].name)
    (second := adagrad_run()).restore(tmp_path)
    check_goes_on_alike(first, second)

    harm(tmp_path / "data" / log.record(2).training_state.files[0].name)
    with pytest.raises(rowdelta.FormatError, match=r"is (missing|damaged)"):
        (third := adagrad_run()).restore(tmp_path)
    with pytest.raises(rowdelta.ArgumentError, match="has not restored"):
        third.publish_steps(tmp_path, 0)
    assert third.restore(tmp_path, seq=1).position.seq == 1
