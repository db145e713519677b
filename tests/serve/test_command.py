"""``rowdelta serve`` as processes."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

import rowdelta
from tests.support.commands import output
from tests.support.models.batches import kjt, random_bags
from tests.support.models.inference_requests import INFER, dense, entry, samples, send, sparse
from tests.support.models.recommenders import Small
from tests.support.models.trainer import Trainer
from tests.support.processes import wait_until
from tests.support.rollouts import trainer_of

BAGS = random_bags(5)
BODY = json.dumps({"inputs": sparse(BAGS)}).encode()


@contextlib.contextmanager
def serving(log, *flags, **options):
    command = [sys.executable, "-m", "rowdelta", "serve", log, "--port", "0", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            address = process.stdout.readline()
            assert address.startswith("listening on http://127.0.0.1:")
            yield process, int(address.rpartition(":")[2])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def next_ready_worker(process):
    line = next(line for line in process.stderr if " is ready at " in line)
    return psutil.Process(int(line.split("worker ")[1].split()[0]))


def next_child(process, besides):
    def new_workers():
        children = set(psutil.Process(process.pid).children()) - set(besides)
        return [child for child in children if "--multiprocessing-fork" in child.cmdline()]

    wait_until(new_workers)
    return new_workers()[0]


def is_refusing(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_workers_share_tables_and_metrics_survive_a_kill_and_drain(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    trainer = trainer_of(Small, tmp_path / "log")
    trainer.publish()

    def answers_as_the_trainer():
        status, reply = send(port, INFER, BODY)
        model = Small()
        model.load_state_dict(trainer.states[reply["parameters"]["seq"]])
        assert status == 200 and reply["outputs"][0]["data"] == model(kjt(BAGS)).view(-1).tolist()
        return reply["parameters"]["seq"] == max(trainer.states)

    env = os.environ | {"TMPDIR": str(temporary)}
    with serving(tmp_path / "log", "--workers", "2", env=env) as (process, port):
        workers = [next_ready_worker(process) for _ in range(2)]
        for resting in workers:  # so that each takes its share, and is scraped
            resting.suspend()
            assert all(answers_as_the_trainer() for _ in range(5))
            figures = samples(send(port, "/metrics")[1])
            resting.resume()
        assert figures["rowdelta_http_requests_total", "200"] == 10
        assert figures["rowdelta_request_latency_seconds_count",] == 10
        assert figures["rowdelta_commits_applied_total",] == 1

        workers[0].kill()
        workers[0].wait(60)
        trainer.publish()
        wait_until(answers_as_the_trainer)
        loading = next_child(process, besides=workers)
        loading.kill()  # which must not stop the supervisor from trying again
        assert next_ready_worker(process) not in (*workers, loading)

        with socket.create_connection(("127.0.0.1", port), timeout=60) as slow:
            head = f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(BODY)}\r\n"
            slow.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert slow.recv(100).startswith(b"HTTP/1.1 100")
            process.terminate()
            wait_until(lambda: is_refusing(port))
            slow.sendall(BODY)
            assert slow.recv(12) == b"HTTP/1.1 200"
        assert process.wait(60) == 0
    assert not list(temporary.glob("rowdelta-*"))


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor
    absent: torch.Tensor | None = None


torch.export.register_dataclass(Pair, serialized_type_name="unknown.to.the.server.Pair")


class Paired(torch.nn.Sequential):
    def forward(self, pair):
        left, right = self[0](pair.left), self[0](pair.right)
        return Pair(left + right, left * right)


def test_one_worker_needs_no_class_and_outlasts_its_directory(tmp_path):
    model, pair = (
        Paired(torch.nn.Embedding(10, 2)),
        Pair(torch.tensor([1, 2, 3]), torch.tensor([4, 5, 6])),
    )
    trainer = Trainer(tmp_path / "log", model=model, program=rowdelta.export(model, (pair,)))
    trainer.publish_as_is()
    body = {"inputs": [dense("pair.left", pair.left), dense("pair.right", pair.right)]}
    with serving(tmp_path / "log", "--shared", tmp_path / "shared") as (process, port):
        next_ready_worker(process)
        outputs = {each["name"]: each["data"] for each in send(port, INFER, body)[1]["outputs"]}
        assert outputs == {name: getattr(model(pair), name).view(-1).tolist() for name in outputs}
        assert list(outputs) == ["left", "right"]
        status, reply = send(
            port, INFER, {"inputs": [body["inputs"][0], entry("pair.right", [1, 2])]}
        )
        assert status == 400 and "'pair.right' [2]" in reply["error"]

        shutil.rmtree(tmp_path / "shared")
        trainer.publish_as_is()
        wait_until(lambda: send(port, INFER, body)[1]["parameters"]["seq"] == 2)
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.slow
def test_a_log_that_cannot_be_served_ends_the_server(tmp_path):
    Trainer(tmp_path).publish()
    with serving(tmp_path) as (process, _):
        assert process.wait(120) == 2
        assert "has no program" in process.stderr.read().splitlines()[-1]


def test_bad_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rowdelta.cli.serving.set_up_process", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in [
            (["--port", taken.getsockname()[1]], "cannot listen on '127.0.0.1'"),
            (["--name", "a/b"], "--name must be"),
            (["--workers", 2, "--device", "cuda"], "for tables in host memory"),
            (["--interval", 0], "--interval must be positive"),
        ]:
            assert words in output(capsys, "serve", tmp_path, *flags, code=2)
    with pytest.raises(SystemExit):
        output(capsys, "follow", tmp_path)
    assert "--shared" in capsys.readouterr().err
