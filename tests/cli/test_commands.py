import json
import os
import zipfile

import torch
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from tests.support.batches import ROWS, kjt, request
from tests.support.commands import output
from tests.support.models import ITEM, Sequential, bag
from tests.support.trainer import Trainer, files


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
