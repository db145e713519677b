"""Real kills: the guide's example under torchrun, and a trainer that dies at each of its writes."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from rowdelta.log.storage.store import open_store
from tests.support.models.restarts import adagrad_run, check_goes_on_alike
from tests.support.stores import contents, intercept, restore

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.host_only("it tests the log, and other processes")


def test_the_log_restores_a_trainer_after_each_of_its_writes(tmp_path, monkeypatch):
    """A kill leaves the files that have been written and deleted so far."""
    store, moments = open_store(tmp_path / "log"), []

    def start():
        torch.manual_seed(0)
        return adagrad_run()

    def note(call, *_):
        with lock:
            call()
            moments.append(contents(store))

    lock = threading.Lock()
    with monkeypatch.context() as patch:
        intercept(patch, tmp_path, ["write", "create", "remove"], note)
        start().publish_steps(tmp_path / "log", 4, snapshot_every=2, keep_snapshots=1)
    steps = set()
    for files in moments:
        restore(store, files)
        restored = (run := start()).restore(tmp_path / "log")
        steps.add(step := restored.metadata["next"] if restored else None)
        (never_stopped := start()).train(step or 0)
        check_goes_on_alike(never_stopped, run, steps=1)
    assert steps >= {None, 4} and len(moments) > 20


def test_the_guide_quotes_the_example():
    page = (ROOT / "docs" / "guide" / "recover.md").read_text()
    excerpt = page.partition("```py\n")[2].partition("```")[0]
    assert "restore(" in excerpt and excerpt in (ROOT / "examples" / "recover.py").read_text()


@pytest.mark.slow
def test_the_example_ends_alike_under_torchrun(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **os.environ}
    printed = []
    for restarts in ("0", "3"):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", f"--max-restarts={restarts}"]
        command += [ROOT / "examples" / "recover.py", tmp_path / restarts]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-3000:]
        printed.append(done.stdout.split("; "))
    (unbroken_start, unbroken_loss), (start, loss) = printed
    assert unbroken_start.endswith("step 0") and not start.endswith("step 0")
    assert loss == unbroken_loss
