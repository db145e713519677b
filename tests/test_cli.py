import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from helpers import ITEM, ROWS, Sequential, bag, kjt, request, run_python
from logs import Trainer, files
from torch import nn
from torchrec import EmbeddingBagCollection

import rowdelta
from rowdelta import _install
from rowdelta.cli import demo, main, ratings


def output(capsys, *args, code=0):
    assert main([str(arg) for arg in args]) == code
    captured = capsys.readouterr()
    return captured.out + captured.err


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


LINES = [["7", "31", "2.5", "300"], ["8", "10", "4", "100"], ["7", "10", "5.0", "200"]]


@pytest.mark.parametrize("separator", [",", "\t", ";", "::"])
@pytest.mark.parametrize("header", [[], [["userId", "movieId", "rating", "timestamp"]]])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_ratings_as_people_have_them(separator, header, encoding, newline, tmp_path):
    lines = ["", *(separator.join(fields) for fields in header + LINES), " ", ""]
    (tmp_path / "r").write_bytes(newline.join(lines).encode(encoding))
    columns = [column.tolist() for column in ratings.read(str(tmp_path / "r"))]
    assert columns == [[8, 7, 7], [10, 10, 31], [4, 5, 2.5]]


def test_a_header_gives_the_order_of_the_columns(tmp_path):
    (tmp_path / "r").write_text(
        'Date;Rating;"Item ID";user_id\n2020-01-02;3,5;1;2\n2020-01-01;4;5;6\n'
    )
    assert [c.tolist() for c in ratings.read(str(tmp_path / "r"))] == [[6, 2], [5, 1], [4, 3.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4\n\n1,2,3\n", "line 3: expected 4 fields, found 3"),
        ("1,x,3,4\n", "line 1: the item id 'x'"),
        ("1,2,3,4\n1,2,nan,4\n", "line 2: the rating 'nan'"),
        ("1;1.000;3;4\n", "line 1: the item id '1.000'"),
        ("1,2,3,01/02/2024\n", "line 1: the time"),
        ("movieId,title,genres\n", "line 1: .* no column named user or rating"),
        ("user,item,rating\n", "no ratings"),
    ],
)
def test_a_bad_line_is_reported_by_number(text, message, tmp_path):
    (tmp_path / "r").write_text(text)
    with pytest.raises(rowdelta.FormatError, match=message):
        ratings.read(str(tmp_path / "r"))


TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [([], []), ([], ["--managed-collision", "64"]), (TORCHRUN, ["--managed-collision", "256"])],
    ids=["plain", "evictions", "torchrun"],
)
def test_the_demo_ends_with_an_identical_replica(launcher, flags, tmp_path):
    command = [sys.executable, *launcher, "-m", "rowdelta", "demo", "--events", "6001", *flags]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = {line[:18].strip(): line[18:] for line in done.stdout.splitlines()}
    assert report["replica weights"] == "identical to the trainer's"
    fresh, frozen = (float(word) for word in report["unseen-data loss"].split() if "." in word)
    assert fresh < frozen and (not flags or report["evictions"][0] != "0")


def test_the_demo_fails_if_the_replica_differs(capsys, monkeypatch):
    monkeypatch.setattr(demo, "quiet_dependencies", lambda: None)
    monkeypatch.setattr(rowdelta.tracking.ledger.Ledger, "drain", lambda self: None)
    assert "DIFFER" in output(capsys, "demo", "--events", 600, code=1)


def test_a_broken_pairing_names_the_repair(tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    code = "try: import rowdelta\nexcept ImportError as error: print(error)"
    message = run_python(code, cwd=tmp_path)
    assert "undefined symbol" in message
    assert _install.repair_command(torch.__version__, torch.cuda.is_available()) in message
    assert _install.repair_command("2.13.0+cpu", False).endswith(
        "fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0"
    )
