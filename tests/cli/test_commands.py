import json
import os
import zipfile

import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from rowdelta.cli import main
from tests.support.commands import output
from tests.support.models.batches import ROWS, kjt, request
from tests.support.models.recommenders import ITEM, Sequential, bag
from tests.support.models.trainer import Trainer, files, synced


def test_inspect_reads_the_manifest_alone(tmp_path, capsys, monkeypatch):
    rowdelta.save(rowdelta.export(Sequential(), request(0)[0]), path := tmp_path / "m.pt2")
    opened, real = set(), zipfile.ZipFile.read
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda f, i: opened.add(i.filename) or real(f, i))
    monkeypatch.setattr(torch, "load", None)
    text, facts = (
        output(capsys, "inspect", path),
        json.loads(output(capsys, "inspect", path, "--json")),
    )
    assert opened == {"model/extra/rowdelta.json"}
    for words in ("format version 1", "ec.embeddings.item", "history, item", "age, hour", "1.6 kB"):
        assert words in text
    assert facts == rowdelta.inspect(path)
    assert facts["modules"]["ec"] == "torchrec.modules.embedding_modules.EmbeddingCollection"
    assert [(t["fqn"], t["bytes"]) for t in facts["tables"]] == [
        ("ec.embeddings.item", ROWS * 8 * 4),
        ("ebc.embedding_bags.item", ROWS * 8 * 4),
    ]


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    model = nn.Sequential(EmbeddingBagCollection([bag("t", ["\x1b[2Jf"])]))
    rowdelta.save(rowdelta.export(model, (kjt({"\x1b[2Jf": [[1]]}),)), tmp_path / "m.pt2")
    text = output(capsys, "inspect", tmp_path / "m.pt2")
    assert "\x1b" not in text and "\\x1b[2Jf" in text


def test_promote(tmp_path, capsys):
    Trainer(tmp_path).publish(3)
    assert "'stable' is created at seq 1" in output(capsys, "promote", tmp_path, 1)
    assert "remembers no position" in output(capsys, "promote", tmp_path, "--back", code=2)
    assert "from seq 1 to seq 2" in output(capsys, "promote", tmp_path, 2)
    assert "stays at seq 2" in output(capsys, "promote", tmp_path, 2)
    assert "from seq 2 to seq 3" in output(capsys, "promote", tmp_path, 3)
    assert "stable   3    2, 1" in output(capsys, "inspect", tmp_path)
    assert "from seq 3 to seq 2" in output(capsys, "promote", tmp_path, "--back")
    output(capsys, "promote", tmp_path, "--to", 3, "--channel", "can/ary")
    assert rowdelta.inspect(tmp_path)["channels"] == {"can/ary": 3, "stable": 2}
    assert "can/ary  3" in output(capsys, "inspect", tmp_path)
    assert "holds 1 to 3" in output(capsys, "promote", tmp_path, 4, code=2)
    assert "is deleted" in output(capsys, "promote", tmp_path, "--drop")
    assert "it has ['can/ary']" in output(capsys, "promote", tmp_path, "--drop", code=2)


def test_inspect_shows_run_ids_as_replicas_report_them(tmp_path, capsys):
    (trainer := Trainer(tmp_path)).publish()
    first = synced(tmp_path).position.run_id
    trainer.restarted(tmp_path).publish()
    second, text = synced(tmp_path).position.run_id, output(capsys, "inspect", tmp_path)
    assert first != second and first in text and second in text


def test_inspect_shows_where_the_bytes_of_a_commit_went(tmp_path, capsys):
    (trainer := Trainer(tmp_path)).publish(metadata={"note": "\x1b[2J\u202e", "step": 7})
    trainer.weight(ITEM)[:3] += 1
    trainer.tracker.mark(ITEM, [0, 1, 2])
    trainer.publisher.publish()
    trainer.publisher.flush()
    snapshot, delta = rowdelta.inspect(tmp_path)["commits"]
    assert delta["tables"] == {ITEM: {"rows": 3, "bytes": 3 * (8 + 8 * 4)}} and not delta["dense"]
    assert snapshot["dense"] == {"head.weight": {"bytes": 96}, "head.bias": {"bytes": 4}}
    assert snapshot["metadata"]["step"] == 7
    assert "head.weight" not in output(capsys, "inspect", tmp_path)
    text = output(capsys, "inspect", tmp_path, "--seq", 1)
    assert "head.weight" in text and '"step": 7' in text and text.replace("\n", "").isprintable()


def test_log_commands(tmp_path, capsys):
    Trainer(log := tmp_path / "log").publish(3)
    facts = json.loads(output(capsys, "inspect", log, "--json"))
    assert [commit["kind"] for commit in facts["commits"]] == ["snapshot", "delta", "delta"]
    assert ITEM in output(capsys, "inspect", log) and ITEM in output(
        capsys, "inspect", files(log)[-1]
    )
    assert "delta" in output(capsys, "inspect", files(log)[1])
    assert "intact: 6 files up to seq 3" in output(capsys, "verify", log)
    assert "wrote 100 rows" in output(capsys, "parquet", log, tmp_path / "rows.parquet", "--seq", 1)
    assert "seq 4 holds the state of seq 2" in output(capsys, "rollback", log, "--to", 2)
    assert "up to seq 4" in output(capsys, "compact", log) and len(files(log)) == 2
    os.truncate(files(log)[-1], 10)
    assert files(log)[-1].name in output(capsys, "verify", log, code=1)
    for command in ("verify", "compact", "inspect"):
        assert "absent" in output(capsys, command, tmp_path / "absent", code=2)
    assert not (tmp_path / "absent").exists()


def test_an_error_names_flags_and_leaves_the_users_text_alone(tmp_path, capsys):
    Trainer(tmp_path).publish()
    channel = "it's force=True"
    rowdelta.promote(tmp_path, 1, channel)
    with rowdelta.Publisher(rowdelta.track(torch.nn.Embedding(3, 2)), tmp_path) as publisher:
        publisher.publish()
    assert main(["promote", str(tmp_path), "2", "--channel", channel]) == 2
    message = capsys.readouterr().err
    assert repr(channel) in message and message.endswith("pass --force.\n")
