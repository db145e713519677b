"""A delta holds what has changed, and a publish costs the same however long the log is."""

import collections
import enum
import math

import numpy as np
import pytest
import torch
from torch import nn

import rowdelta
from rowdelta.log.format import records
from rowdelta.log.storage.log import Log
from rowdelta.log.storage.store import open_store
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.models.trainer import Trainer, files, shipped, synced
from tests.support.oracles import difference, same_state
from tests.support.stores import CALLS, intercept, leave_failures_in_doubt, refuse


def test_a_delta_is_the_difference_of_the_weights(tmp_path):
    trainer = Trainer(tmp_path, file_bytes=500)
    trainer.model.head.weight.requires_grad_(False)
    trainer.publish()
    for seq in (2, 3):
        trainer.tracker.mark(ITEM)
        trainer.tracker.mark(USER)
        trainer.publish()
        expected = difference(trainer.states[seq - 1], trainer.states[seq], [ITEM, USER])
        assert shipped(tmp_path, seq) == expected and expected[1] == {"head.bias"}

    trainer.tracker.mark(ITEM)
    trainer.publish_as_is()
    nothing = Log.at(tmp_path).record(4)
    assert nothing.files == [] and nothing.digests == records.Digests({}, {})
    assert len(trainer.tracker.get_delta().tables[ITEM].ids) == 50
    trainer.model.head.weight.data[0, 0] += 1
    trainer.publish_as_is()
    assert shipped(tmp_path, 5) == ({}, {"head.weight"})
    replica = synced(tmp_path)
    assert trainer.is_served_by(replica) and replica.audit() == []
    assert not rowdelta.verify(tmp_path).problems


def test_one_row_beside_many_tables_and_frozen_state(tmp_path):
    model = nn.ModuleList(nn.Embedding(4, 8) for _ in range(60))
    model.frozen = nn.Parameter(torch.rand(100_000), requires_grad=False)
    tracker = rowdelta.track(model, "embedding")
    with rowdelta.Publisher(tracker, tmp_path, max_bytes=40_000) as publisher:
        publisher.publish()
        publisher.flush()
        before = set(files(tmp_path))
        model[7].weight.data[2] += 1
        tracker.mark("7", [2])
        publisher.publish()
    assert shipped(tmp_path, 2) == ({"7": [2]}, set())
    assert sum(path.stat().st_size for path in set(files(tmp_path)) - before) < 2000
    model.frozen.requires_grad_()
    with pytest.raises(rowdelta.ArgumentError, match="no room for a row"):
        rowdelta.Publisher(tracker, tmp_path, max_bytes=40_000)


@pytest.mark.parametrize("wire", ["fp16", "int8"])
def test_a_change_that_the_wire_would_lose_waits_for_the_checkpoint(wire, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rowdelta.publisher.diff.untracked_writes._WIDE_VALUES", 0
    )  # as for a large model
    trainer = Trainer(tmp_path, wire=wire, snapshot_every=4, retries=0)
    weight = trainer.weight(ITEM)
    weight[:3] = torch.tensor([0, 1, 2, 3, 4, 5, 6, 255.0])  # which both wires keep
    trainer.publish_as_is()
    weight[1, 2] += 1e-5
    weight[2, 2] += 10.1
    for expected in ({ITEM: [2]}, {}, {}):
        trainer.tracker.mark(ITEM, [0, 1, 2, 3])
        assert shipped(tmp_path, trainer.publish_as_is()) == (expected, set())

    with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError):
        intercept(patch, tmp_path, ["create"], refuse)
        trainer.publish_as_is()
    assert shipped(tmp_path, trainer.publish_as_is()) == ({ITEM: [1, 2]}, set())
    assert Log.at(tmp_path).record(5, "checkpoints").wire == "exact"
    assert trainer.is_served_by(synced(tmp_path))


@pytest.mark.parametrize("lands", [False, True])
def test_what_a_failed_publish_held_goes_with_the_next(lands, tmp_path, monkeypatch):
    """Also a value that has changed back, which the failed one may or may not have published."""
    trainer = Trainer(tmp_path, retries=0)
    trainer.publish()
    with monkeypatch.context() as patch, pytest.raises(rowdelta.StreamError):
        intercept(patch, tmp_path, ["create"], lambda create, *_: refuse(lands and create()))
        leave_failures_in_doubt(patch, tmp_path)
        trainer.publish()
    trainer.model.head.bias.data.copy_(trainer.states[1]["head.bias"])
    seq = trainer.publish_as_is()
    ids, dense = shipped(tmp_path, seq)
    assert (seq, bool(ids), dense) == (
        (3, False, {"head.bias"}) if lands else (2, True, {"head.weight"})
    )
    replica = synced(tmp_path)
    assert trainer.is_served_by(replica) and replica.audit() == []


def test_a_publish_makes_two_store_calls_beside_its_data_and_lists_nothing(url, monkeypatch):
    monkeypatch.setattr("rowdelta.log.storage.log.SHORT_LOG_SEQS", 1)
    (trainer := Trainer(url)).publish(2)
    calls = []
    for kind in CALLS:

        def note(call, name, *_, kind=kind):
            calls.append((kind, name.partition("/")[0]))
            return call()

        intercept(monkeypatch, url, [kind], note)
    trainer.publish()
    expected = [("write", "data"), ("read", "commits"), ("create", "commits")]
    assert calls == expected and open_store(url).list("checkpoints") == []


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 0


def test_metadata(tmp_path):
    class Stage(str, enum.Enum):  # noqa: UP042
        WARM = "warm"

    trainer, log = Trainer(tmp_path, snapshot_every=2), Log.at(tmp_path)
    trainer.publish()
    trainer.train()
    loop = []
    loop.append(loop)
    for bad, words in [
        ([1], "must be a dict"),
        ({1: 2}, "each key of metadata must be a string"),
        ({"loss": [0, math.nan]}, r"\['loss'\]\[1\] is nan"),
        ({"loss": -math.inf}, "-inf"),
        ({"shape": (1, 2)}, "not tuple"),
        ({"step": torch.tensor(1)}, "not Tensor"),
        ({"text": "\ud800"}, "cannot be stored as JSON"),
        ({"text": "é" * 32_763}, "at most 65536 bytes as JSON, not 65537"),
        ({"many": [[0] * 1000] * 10**5}, "at most 65536 bytes"),
        ({"loop": loop}, "nested"),
        (nested(33), "nested"),
    ]:
        with pytest.raises(rowdelta.ArgumentError, match=words):
            trainer.publisher.publish(metadata=bad)

    offsets = collections.OrderedDict({"é\n": [2**63, None, True]})
    given = {"offsets": offsets, "loss": np.float64(0.1), "stage": Stage.WARM, "deep": nested(31)}
    assert trainer.publisher.publish(metadata=given) == 2
    offsets["é\n"].clear()
    trainer.publish_as_is(metadata={"text": "a" * 65_525})
    trainer.publish_as_is()
    assert log.record(2).metadata == given | {"offsets": {"é\n": [2**63, None, True]}}
    assert log.record(3, "checkpoints").metadata == log.record(3).metadata == {"text": "a" * 65_525}
    assert log.record(4).metadata is None and shipped(tmp_path, 2)[0]
    assert same_state(synced(tmp_path, Small()).target, trainer.model)
