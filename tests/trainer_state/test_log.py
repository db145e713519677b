"""Training state under verify, compact, retention, rollback and inspect, and hidden from others."""

from dataclasses import replace

import pytest
import torch

import rowdelta
from rowdelta.log.format.records import encode_record
from rowdelta.log.storage.log import Log
from tests.support.commands import output
from tests.support.models import collisions
from tests.support.models.recommenders import ITEM, USER, Small
from tests.support.models.restarts import Run, adagrad_run, check_goes_on_alike
from tests.support.models.trainer import files, synced
from tests.support.oracles import same_state
from tests.support.stores import intercept

pytestmark = pytest.mark.host_only("it tests the log")


def adam_run():
    """Its tables of state begin after the log's first commit."""
    model = Small()
    return Run(model, torch.optim.Adam(model.parameters(), 0.1))


def test_compact_folds_the_state(url):
    (first := adam_run()).publish_steps(url, 5, file_bytes=500)
    for _ in range(2):
        assert rowdelta.compact(url) == 6
    report = rowdelta.verify(url)
    assert Log.at(url).listing().commits == [6] and not report.problems and not report.strays
    (second := adam_run()).restore(url)
    check_goes_on_alike(first, second)


def test_a_rollback_gives_the_trainer_that_state_and_holds(url):
    def start():
        torch.manual_seed(0)
        return adam_run()

    (good := start()).train(2)
    (bad := start()).publish_steps(url, 5)
    seq = rowdelta.rollback(url, 3)
    rowdelta.compact(url)
    with pytest.raises(rowdelta.FencedError, match=r"rolled back to seq 3.*rowdelta\.restore"):
        bad.publish_steps(url, 0)
    restored = bad.restore(url)
    assert (restored.position.seq, restored.metadata) == (seq, {"next": 2})
    with bad.publisher(url) as publisher:
        check_goes_on_alike(good, bad)
        publisher.publish()
    assert same_state(synced(url).target, good.model) and not rowdelta.verify(url).problems


def test_a_trainer_that_is_outrun_fences_the_old_one_and_keeps_the_state(tmp_path, monkeypatch):
    first, second = adagrad_run(), adagrad_run()
    with first.publisher(tmp_path) as old:
        first.train()
        old.publish()
        old.flush()
        second.restore(tmp_path)
        steps = [1]

        def publish_first(call, name, *_):
            if name.startswith("commits/") and name.endswith(".json") and steps:
                first.train(steps.pop())
                old.publish()
                old.flush()
            return call()

        with second.publisher(tmp_path) as new, monkeypatch.context() as patch:
            intercept(patch, tmp_path, ["create"], publish_first)
            assert new.publish() == 4  # after the old trainer's commit, and an empty delta
    for seq, run in [(3, first), (4, second)]:
        (restored := adagrad_run()).restore(tmp_path, seq=seq)
        check_goes_on_alike(run, restored)
    assert not rowdelta.verify(tmp_path).problems


def test_verify_finds_damage_to_the_state(tmp_path):
    adagrad_run().publish_steps(tmp_path, 2)
    commit = Log.at(tmp_path).record(2)
    state, record = commit.training_state, tmp_path / "commits" / f"{2:020d}.json"
    path = tmp_path / "data" / state.files[0].name
    intact = path.read_bytes()
    path.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
    assert "seq 2, in its training state" in rowdelta.verify(tmp_path).problems[0]
    path.write_bytes(intact)

    record.write_bytes(encode_record(replace(commit, training_state=replace(state, files=[]))))
    assert "do not match their digests" in rowdelta.verify(tmp_path).problems[0]
    before = files(tmp_path)
    with pytest.raises(rowdelta.FormatError, match="digests"):
        rowdelta.compact(tmp_path)
    with pytest.raises(rowdelta.FormatError, match="digests"):
        adagrad_run().restore(tmp_path)
    assert files(tmp_path) == before


def test_replicas_feeds_and_parquet_neither_fetch_nor_show_it(tmp_path):
    log = tmp_path / "log"
    (run := adagrad_run()).publish_steps(log, 4, snapshot_every=3)
    for seq, folder in Log.at(log).listing().records():
        for file in Log.at(log).record(seq, folder).training_state.files:
            (log / "data" / file.name).unlink()
    deltas = []
    replica = synced(log, on_commit=deltas.append)
    assert same_state(replica.target, run.model) and replica.audit() == []
    for delta in [*deltas, *rowdelta.read_log(log)]:
        assert delta.tables.keys() == delta.schema.tables.keys() == {USER, ITEM}
        assert delta.dense.keys() <= {"head.weight", "head.bias"}
    assert rowdelta.promote(log, 5) == 5
    rowdelta.to_parquet(log, tmp_path / "rows.parquet", seq=1)
    rows = collisions.parquet_rows(tmp_path / "rows.parquet")
    assert {row["table"] for row in rows} == {USER, ITEM}


def test_inspect_shows_its_share(tmp_path, capsys):
    publisher = adagrad_run().publish_steps(tmp_path, 0)
    (commit,) = rowdelta.inspect(tmp_path)["commits"]
    state, on_disk = commit["training_state"], sum(p.stat().st_size for p in files(tmp_path)[1:])
    assert commit["bytes"] + state["bytes"] == on_disk == publisher.bytes_published
    text = output(capsys, "inspect", tmp_path)
    assert f"({state['bytes'] / on_disk:.0%}); optimizer, loader" in text
    assert f"optimizer/{ITEM}/sum" in text
