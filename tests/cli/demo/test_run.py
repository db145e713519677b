import os
import subprocess
import sys

import pytest

from tests.support.commands import output

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [
        pytest.param([], ["--serve"], marks=pytest.mark.slow),
        pytest.param([], ["--managed-collision", "64"], marks=pytest.mark.slow),
        (TORCHRUN, ["--managed-collision", "256"]),
    ],
    ids=["http", "evictions", "torchrun"],
)
def test_the_demo_ends_with_an_identical_replica(launcher, flags, tmp_path):
    command = [sys.executable, *launcher, "-m", "rowdelta", "demo", "--events", "6001", *flags]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    if launcher:
        env["OMP_NUM_THREADS"] = "1"  # or torchrun says on stderr that it sets this
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    ours = [line for line in done.stderr.splitlines() if "torch/distributed/run.py" not in line]
    assert ours == []
    report = {line[:18].strip(): line[18:] for line in done.stdout.splitlines()}
    assert report["replica weights"] == "identical to the trainer's"
    assert report["recovery"] == "killed after step 12, and restored from the log"
    fresh, frozen = (float(word) for word in report["unseen-data loss"].split() if "." in word)
    assert fresh < frozen
    if "--serve" in flags:
        assert (
            report["requests served"].endswith("; 0 failed") and "p99" in report["request latency"]
        )
    else:
        assert report["evictions"][0] != "0"


@pytest.mark.filterwarnings("ignore:.*tracking cannot see")
@pytest.mark.slow
def test_the_demo_fails_if_the_replica_differs(capsys, monkeypatch):
    monkeypatch.setattr(
        "rowdelta.publisher.commit_builder.CommitBuilder.select_rows", lambda *_: {}
    )
    assert "DIFFER" in output(capsys, "demo", "--events", 600, code=1)
