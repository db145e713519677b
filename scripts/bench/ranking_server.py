"""``rowdelta serve`` under wrk, beside NVIDIA's Triton hosting the same replica.

It needs ``wrk``, and ``h2load`` for gRPC. Triton is left out unless ``TRITON_ENV`` names the
environment that ``scripts/install-triton.sh`` makes. The servers take turns under load.
"""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

import rowdelta
from bench.common import TABLES, Context, Result, dlrm, ms
from rowdelta.serve import Request
from rowdelta.serve.signature.datatypes import DATATYPES

SECONDS = 4
ROWS_PER_COMMIT = 10_000
NUM_REQUESTS = 200
LOADS = [(1, 1), (1, 16), (1, 64), (32, 4)]  # examples in a request, and connections
COMMIT_LOADS = [(1, 16), (32, 4)]
INFER = "/v2/models/model/infer"
HERE = Path(__file__).parent

TRITON_CONFIG = """
backend: "python"
max_batch_size: 256
input [
  {name: "dense", data_type: TYPE_FP32, dims: [13]},
  {name: "ids", data_type: TYPE_INT64, dims: [26]}
]
output [{name: "output", data_type: TYPE_FP32, dims: [1]}]
dynamic_batching {}
instance_group [{count: %d, kind: KIND_CPU}]
"""

Pack = Callable[[torch.Tensor, KeyedJaggedTensor], Request]


def _packed(dense: torch.Tensor, features: KeyedJaggedTensor) -> Request:
    inputs = {"dense_features": dense.numpy()}
    inputs["sparse_features.values"] = features.values().numpy()
    inputs["sparse_features.lengths"] = features.lengths().numpy()
    return Request(inputs, {"sparse_features.keys": json.dumps(features.keys())})


def _by_feature(dense: torch.Tensor, features: KeyedJaggedTensor) -> Request:
    inputs = {"dense_features": dense.numpy()}
    for name, feature in features.to_dict().items():
        inputs[f"{name}.values"] = feature.values().numpy()
        inputs[f"{name}.lengths"] = feature.lengths().numpy()
    return Request(inputs, {})


def _for_triton(dense: torch.Tensor, features: KeyedJaggedTensor) -> Request:
    return Request(
        {"dense": dense.numpy(), "ids": features.values().view(TABLES, -1).T.numpy()}, {}
    )


@dataclass
class _Server:
    name: str
    port: int
    pack: Pack
    log: Path  # its own copy, so that no idle server applies the commits of the one under load
    seq: int = 1
    grpc_port: int | None = None

    def ask(self, request: Request) -> np.ndarray:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", INFER, *request.to_http())
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError(reply.read())
            start = int(reply.headers["Inference-Header-Content-Length"])
            return np.frombuffer(reply.read()[start:], np.float32)

    def wait_for_answer(self, call: tuple, expected: torch.Tensor) -> None:
        for _ in range(900):
            with contextlib.suppress(ConnectionError):
                if np.allclose(self.ask(self.pack(*call)), expected.view(-1), atol=1e-5):
                    return
            time.sleep(0.2)
        raise SystemExit(f"{self.name} does not give the model's answer")

    def load(self, calls: list[tuple], connections: int, has_commits: bool = False) -> dict:
        """Run wrk. Commits were made beforehand, and are let through by promoting them."""
        path = self.log.with_suffix(".requests")
        with open(path, "wb") as file:
            for call in calls:
                body, headers = self.pack(*call).to_http()
                headers |= {"Host": "localhost", "Content-Length": str(len(body))}
                lines = [f"POST {INFER} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
                request = "\r\n".join(lines).encode() + body
                file.write(b"%d\n%b" % (len(request), request))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{SECONDS}s", "--timeout", "10s"]
        command += ["-s", HERE / "requests.lua", f"http://127.0.0.1:{self.port}", "--", path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            for _ in range(SECONDS if has_commits else 0):
                time.sleep(0.3)
                self.seq = rowdelta.promote(self.log, self.seq + 1)
                time.sleep(0.7)
            figures = json.loads(wrk.communicate()[0].splitlines()[-1])
        if figures["errors"]:
            raise SystemExit(f"{self.name} has failed {figures['errors']} requests")
        return figures

    def grpc_rate(self, call: tuple, connections: int) -> float:
        """Run h2load, which repeats one message and cannot see gRPC's status. The server can."""
        from tritonclient.grpc import InferenceServerClient, service_pb2

        message = service_pb2.ModelInferRequest(model_name="model")
        for name, array in self.pack(*call).inputs.items():
            message.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
            message.raw_input_contents.append(array.tobytes())
        path, address = self.log.with_suffix(".message"), f"127.0.0.1:{self.grpc_port}"
        path.write_bytes(message.ByteSize().to_bytes(5) + message.SerializeToString())
        command = ["h2load", f"-D{SECONDS}", f"-c{connections}", "-d", path, "-H", "te: trailers"]
        command += ["-H", "content-type: application/grpc"]
        command += [f"http://{address}/inference.GRPCInferenceService/ModelInfer"]
        with InferenceServerClient(address) as client:
            before = client.get_inference_statistics().model_stats[0].inference_stats
            subprocess.run(command, check=True, capture_output=True)
            after = client.get_inference_statistics().model_stats[0].inference_stats
        return (after.success.count - before.success.count) / SECONDS


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def _running(command: list, **environment: object) -> Iterator[None]:
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in environment.items()}
    options = {"env": variables, "start_new_session": True, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.terminate()  # so that Triton frees its shared memory
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for left in Path("/dev/shm").glob(f"pytrtion{process.pid}-*"):  # PyTriton's spelling
                left.unlink()


class _Servers(contextlib.ExitStack):
    """Starts servers, each on a copy of one log."""

    def __init__(self, log: Path) -> None:
        super().__init__()
        self._log = log
        self.all: list[_Server] = []

    def _new(self, name: str, pack: Pack) -> tuple[_Server, str]:
        log = self._log.with_name(f"log-{len(self.all)}")
        shutil.copytree(self._log, log, copy_function=os.link)
        rowdelta.promote(log, 1)
        self.all.append(_Server(name, _free_port(), pack, log))
        return self.all[-1], self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))

    def rowdelta(self, name: str, pack: Pack, workers: int, *flags: str) -> None:
        server, shared = self._new(name, pack)
        command = [sys.executable, "-m", "rowdelta", "serve", server.log, "--channel", "stable"]
        command += ["--port", str(server.port), "--workers", str(workers), *flags]
        command += ["--log-level", "error"]
        if workers > 1 and shutil.which("h2load"):
            server.grpc_port = _free_port()
            command += ["--grpc-port", str(server.grpc_port)]
        self.enter_context(_running(command + (["--shared", shared] if workers > 1 else [])))

    def pytriton(self, name: str, venv: Path) -> None:
        server, _ = self._new(name, _for_triton)
        command = [venv / "bin/python", "-P", HERE / "triton_model.py", str(server.port)]
        variables = {"BENCH_LOG": server.log, "PYTRITON_HOME": server.log.with_suffix(".home")}
        self.enter_context(_running(command, **variables, **_triton_variables(venv)))

    def triton(self, name: str, venv: Path, instances: int) -> None:
        """Triton's own Python backend, which PyTriton's wheel holds, without PyTriton's proxy."""
        server, shared = self._new(name, _for_triton)
        (home,) = venv.glob("lib/*/site-packages/pytriton/tritonserver")
        model = server.log.with_suffix(".models") / "model"
        (model / "1").mkdir(parents=True)
        (model / "config.pbtxt").write_text(TRITON_CONFIG % instances)
        shutil.copy(HERE / "triton_model.py", model / "1/model.py")
        backends = shutil.copytree(home / "backends", server.log.with_suffix(".backends"))
        stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
        shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
        command = [home / "bin/tritonserver", f"--model-repository={model.parent}"]
        command += [f"--backend-directory={backends}", "--http-address=127.0.0.1"]
        command += [f"--http-port={server.port}", "--allow-grpc=false", "--allow-metrics=false"]
        command += ["--log-info=false"]
        variables = _triton_variables(venv) | {"BENCH_LOG": server.log}
        variables["LD_LIBRARY_PATH"] += f":{home.parents[1] / 'nvidia_pytriton.libs'}"
        variables["PYTHONPATH"] += f":{home.parents[1]}"
        variables |= {"BENCH_SHARED": shared} if instances > 1 else {}
        self.enter_context(_running(command, **variables))


def _triton_variables(venv: Path) -> dict:
    return {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PYTHONPATH": str(Path(rowdelta.__file__).parents[1]),  # the same code on both sides
    }


def _publish(
    log: Path, rows: int, example: tuple, commits: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Write the log, and return the example's scores at its first and its last commit."""
    model = dlrm(rows, "cpu")
    program = rowdelta.export(dlrm(rows, "cpu", "meta"), example)
    first, tracker = model(*example).detach(), rowdelta.track(model, consumers=[])
    with rowdelta.Publisher(tracker, log, program=program) as publisher:
        publisher.publish()
        for _ in range(commits):
            for name, weight in model.named_parameters():
                if "embedding_bags" not in name:
                    weight.data += 1e-5
                    continue
                ids = torch.randperm(rows)[: ROWS_PER_COMMIT // TABLES]
                weight.data[ids] += 1e-3
                tracker.mark(name.removesuffix(".weight"), ids)
            publisher.publish()
    return first, model(*example).detach()


def _start(servers: _Servers) -> None:
    servers.rowdelta("`--batch 256 --workers 2`", _packed, 2, "--batch", "256")
    servers.rowdelta("`--batch 256`", _packed, 1, "--batch", "256")
    servers.rowdelta("`--batch 256`, 53 inputs", _by_feature, 1, "--batch", "256")
    servers.rowdelta("No merging", _packed, 1)
    if venv := os.environ.get("TRITON_ENV"):
        servers.pytriton("PyTriton", Path(venv))
        servers.triton("Triton's Python backend", Path(venv), 1)
        servers.triton("Triton's Python backend, two instances", Path(venv), 2)


def _result(name: str, runs: dict[tuple, list[dict]]) -> Result:
    def median(key: tuple, figure: str) -> float:
        return statistics.median(run[figure] for run in runs[key])

    figures = {"p50 1x1": median((1, 1, False), "p50")}
    figures |= {f"rate {n}x{c}": median((n, c, False), "rate") for n, c in LOADS}
    parts = [f"p50 {ms(figures['p50 1x1'])} at 1 x 1"]
    parts += [f"{figures[f'rate {n}x{c}']:,.0f}/s at {n} x {c}" for n, c in LOADS[1:]]
    for n, c in COMMIT_LOADS:
        quiet, busy = (median((n, c, has_commits), "p99") for has_commits in (False, True))
        figures |= {f"p99 {n}x{c}": quiet, f"p99 {n}x{c} with commits": busy}
        parts.append(f"p99 at {n} x {c} {ms(quiet)}, with commits {ms(busy)} ({busy / quiet:.1f}x)")
    return Result(f"Ranking server: {name}", "; ".join(parts), figures)


def ranking_server(context: Context) -> list[Result]:
    if shutil.which("wrk") is None:
        return [Result("Ranking server", "skipped: wrk is not installed")]
    context = replace(context, device=torch.device("cpu"))
    rows = context.scaled(100_000)
    calls = {
        size: [
            (torch.rand(size, 13), f) for f in context.batches(rows, size, 1, NUM_REQUESTS).fresh()
        ]
        for size, _ in LOADS
    }
    example = calls[32][0]
    settings = [(*load, False) for load in LOADS] + [(*load, True) for load in COMMIT_LOADS]
    with tempfile.TemporaryDirectory() as folder, _Servers(Path(folder, "log")) as servers:
        commits = SECONDS * len(COMMIT_LOADS) * context.repeats
        first, last = _publish(Path(folder, "log"), rows, example, commits)
        _start(servers)
        for server in servers.all:
            server.wait_for_answer(example, first)
        for server in servers.all:
            server.load(calls[1], 64)
        runs: dict[str, dict[tuple, list[dict]]] = {server.name: {} for server in servers.all}
        first_server, over_grpc = servers.all[0], {load: [] for load in LOADS}
        for _ in range(context.repeats):
            for size, connections in LOADS if first_server.grpc_port else ():
                rate = first_server.grpc_rate(calls[size][0], connections)
                over_grpc[size, connections].append(rate)
            for size, connections, has_commits in sorted(settings):
                for server in servers.all:
                    run = server.load(calls[size], connections, has_commits)
                    runs[server.name].setdefault((size, connections, has_commits), []).append(run)
        for server in servers.all:
            server.wait_for_answer(example, last)
    results = [_result(name, its_runs) for name, its_runs in runs.items()]
    if first_server.grpc_port:
        rates = {f"{n} x {c}": statistics.median(each) for (n, c), each in over_grpc.items()}
        text = "; ".join(f"{rate:,.0f}/s at {load}" for load, rate in rates.items())
        results.append(Result(f"Ranking server: {first_server.name}, over gRPC", text, rates))
    return results


CASES = [ranking_server]
