"""A publisher stores its programs once, and each of its records names them."""

import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.log.format.records import program_name
from rowdelta.log.storage.log import Log
from tests.support.models.batches import one
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer, files, shipped
from tests.support.stores import intercept, refuse


class Doubled(Small):
    def forward(self, features):
        return 2 * super().forward(features)


@pytest.fixture(scope="module")
def exported():
    return {kind: rowdelta.export(kind(), (one([1, 2]),)) for kind in (Small, Doubled)}


def serves(trainer, url, factor=1, **options):
    with rowdelta.Replica.open(url, device=torch.get_default_device(), **options) as replica:
        return torch.equal(replica(one([3])), factor * trainer.model(one([3])))


@pytest.mark.slow_on_sim
def test_programs_across_restarts(exported, tmp_path):
    url, path = tmp_path / "log", tmp_path / "doubled.pt2"
    log, options = Log.at(url), {"snapshot_every": 2, "keep_snapshots": 1}
    (first := Trainer(url, program=exported[Small], **options)).publish(3)
    programs = log.record(3).programs
    assert list(programs) == ["default"] and log.record(3, "checkpoints").programs == programs

    (heir := first.restarted(url, inherit_programs=True)).publish_as_is()
    assert log.record(4).programs == programs
    heir.restarted(url, inherit_programs=True).publish_as_is(snapshot=True)
    assert log.record(5).programs == programs and serves(heir, url)

    rowdelta.save(exported[Doubled], path)
    changed = heir.restarted(url, program={"twice": path}, **options)
    assert shipped(url, changed.publish_as_is()) == ({}, set()) and len(log.names("programs")) == 2
    changed.publish()
    assert len(log.names("programs")) == 1 and serves(changed, url, 2, program="twice")
    assert not rowdelta.verify(url).problems

    for number, restart in enumerate([{"resume": False}, {"program": {}}]):
        other = tmp_path / str(number)
        Trainer(other, program=path).publish_as_is()
        Trainer(other, **{"resume": True} | restart).publish_as_is()
        assert Log.at(other).record(2).programs == {}


def test_a_program_is_there_before_its_record_and_after(exported, url, monkeypatch):
    trainer, log = Trainer(url, program=exported[Small], retries=0), Log.at(url)
    with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError, match="no room"):
        intercept(
            patch, url, ["write"], lambda w, name, *_: refuse() if "programs" in name else w()
        )
        trainer.publish()
    assert log.listing().head == 0

    def delete_and_create(create, name, _):
        if name.endswith(".json"):
            (stored,) = log.names("programs")
            log.store.remove(f"programs/{stored}")
        create()

    with monkeypatch.context() as patch:
        intercept(patch, url, ["create"], delete_and_create)
        trainer.publish()
    assert not rowdelta.verify(url).problems

    log.store.write(program_name(log.record(1).programs["default"]), b"damaged")
    with pytest.raises(rowdelta.FormatError, match=r"cannot inherit.*checksum.*Pass program="):
        trainer.restarted(url, inherit_programs=True).publish()
    assert log.listing().head == 1


def test_a_trainer_that_resumes_must_say_what_becomes_of_the_programs(exported, tmp_path):
    (old := Trainer(tmp_path, program=exported[Small])).publish()
    with pytest.raises(rowdelta.ArgumentError, match=r"\['default'\].*inherit_programs=True"):
        old.restarted(tmp_path).publish()
    with pytest.raises(rowdelta.ArgumentError, match=r"cannot inherit.*does not fit"):
        Trainer(tmp_path, model=Small(rows=60), inherit_programs=True).publish()
    with pytest.raises(rowdelta.ArgumentError, match="not both"):
        Trainer(tmp_path, program=exported[Small], inherit_programs=True)
    assert old.publish() == 2  # none of them has fenced it


def test_a_program_of_a_submodule(exported, tmp_path):
    tracker = rowdelta.track(nn.ModuleDict({"a": Small(), "b": Small()}))
    program = exported[Small]
    for options, words in [
        ({"program": program}, "program_prefix"),
        ({"program": {"x": program}, "program_prefix": "c"}, r"program\['x'\].*does not fit"),
        ({"program": {"x": program}, "program_prefix": {"y": "a"}}, r"names \['y'\]"),
        ({"program_prefix": "a"}, "needs a program"),
        ({"program": Small()}, "must be an ExportedProgram"),
        ({"program": {1: program}}, "must be a string"),
        ({"program": {"": program}}, "printable"),
        ({"program": {"a\n": program}}, "printable"),
        ({"program": dict.fromkeys(map(str, range(33)), program)}, "at most 32"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=words):
            rowdelta.Publisher(tracker, tmp_path, **options)
    assert not files(tmp_path)

    options = {
        "program": {"x": program, "../y": program},
        "program_prefix": {"x": "a", "../y": "b"},
    }
    with rowdelta.Publisher(tracker, tmp_path, **options) as publisher:
        publisher.publish()
    log = Log.at(tmp_path)
    assert {name: file.prefix for name, file in log.record(1).programs.items()} == {
        "x": "a.",
        "../y": "b.",
    }
    assert len(log.names("programs")) == 1
