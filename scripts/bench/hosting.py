"""``rowdelta serve`` under load, and what one more process costs a host."""

import contextlib
import gc
import http.client
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

import rowdelta
from bench.common import TABLES, Context, Holder, Result, collection, dlrm, ms

BATCH, CONNECTIONS, SECONDS = 32, 4, 4
ROWS_PER_COMMIT = 10_000


def _binary_request(dense: torch.Tensor, features: KeyedJaggedTensor) -> tuple[bytes, dict]:
    tensors = {"dense_features": dense}
    for name, feature in features.to_dict().items():
        tensors |= {f"{name}.values": feature.values(), f"{name}.lengths": feature.lengths()}
    datatypes = {torch.float32: "FP32", torch.int32: "INT32", torch.int64: "INT64"}
    inputs = [
        {"name": name, "datatype": datatypes[t.dtype], "shape": list(t.shape)}
        | {"parameters": {"binary_data_size": t.nbytes}}
        for name, t in tensors.items()
    ]
    header = json.dumps({"inputs": inputs}).encode()
    body = header + b"".join(tensor.numpy().tobytes() for tensor in tensors.values())
    return body, {"Inference-Header-Content-Length": len(header)}


@contextlib.contextmanager
def _command(*arguments: object) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "rowdelta", *map(str, arguments), "--channel", "stable"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


class _Load:
    """Clients of one server. Commits are made beforehand, and let through by promoting them."""

    def __init__(self, port: int, requests: list[tuple[bytes, dict]], log: Path) -> None:
        self._port, self._requests, self._log = port, requests, log
        self.seq = 1
        self.seqs_seen: set[int] = set()

    def wait_until_ready(self) -> None:
        while True:
            connection = http.client.HTTPConnection("127.0.0.1", self._port)
            connection.request("GET", "/v2/health/ready")
            if connection.getresponse().status == 200:
                return
            time.sleep(0.2)

    def run(self, rate: float | None, has_commits: bool) -> list[float]:
        """At a rate, each latency counts from when the request was due. None means flat out."""
        started = time.perf_counter()

        def client(number: int) -> list[float]:
            connection, latencies = http.client.HTTPConnection("127.0.0.1", self._port), []
            while time.perf_counter() < started + SECONDS:
                turn = number + CONNECTIONS * len(latencies)
                due = time.perf_counter() if rate is None else started + turn / rate
                time.sleep(max(0, due - time.perf_counter()))
                request = self._requests[turn % len(self._requests)]
                connection.request("POST", "/v2/models/model/infer", *request)
                reply = connection.getresponse().read()
                latencies.append(time.perf_counter() - due)
                self.seqs_seen.add(json.loads(reply)["parameters"]["seq"])
            return latencies

        def promote() -> None:
            for _ in range(SECONDS if has_commits else 0):
                self.seq = rowdelta.promote(self._log, self.seq + 1)
                time.sleep(1)

        with ThreadPoolExecutor(CONNECTIONS + 1) as threads:
            promoting = threads.submit(promote)
            latencies = [each for some in threads.map(client, range(CONNECTIONS)) for each in some]
            promoting.result()
        return latencies


def _measure(load: _Load, repeats: int) -> dict[str, float]:
    gc.freeze()  # or the clients' own pauses would count
    load.wait_until_ready()
    load.run(None, has_commits=False)
    rates: dict[bool, list[float]] = {False: [], True: []}
    latencies: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(repeats):
        for has_commits in (False, True):
            rates[has_commits].append(len(load.run(None, has_commits)) / SECONDS)
    rate = statistics.median(rates[False]) / 2
    for _ in range(repeats):
        for has_commits in (False, True):
            latencies[has_commits] += load.run(rate, has_commits)
    gc.unfreeze()
    assert len(load.seqs_seen) > 0.9 * load.seq
    figures = {}
    for has_commits, name in ((False, "quiet"), (True, "commits")):
        figures[f"{name}_rps"] = statistics.median(rates[has_commits])
        figures[f"{name}_p50"], figures[f"{name}_p99"] = np.percentile(
            latencies[has_commits], [50, 99]
        )
    return figures


def http_serving(context: Context) -> list[Result]:
    context = replace(context, device=torch.device("cpu"))
    rows, results = context.scaled(100_000), []
    model, batches = dlrm(rows, "cpu"), context.batches(rows, BATCH, 1, 50).fresh()
    dense = torch.rand(BATCH, 13)
    requests = [_binary_request(dense, features) for features in batches]
    program = rowdelta.export(dlrm(rows, "cpu", "meta"), (dense, batches[0]))
    tracker = rowdelta.track(model, consumers=[])
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with rowdelta.Publisher(tracker, log, program=program) as publisher:
            for _ in range(1 + 2 * SECONDS * context.repeats):
                for name, weight in model.named_parameters():
                    if "embedding_bags" not in name:
                        weight.data += 1e-3
                        continue
                    ids = torch.randperm(rows)[: ROWS_PER_COMMIT // TABLES]
                    weight.data[ids] += 1e-3
                    tracker.mark(name.removesuffix(".weight"), ids)
                publisher.publish()

        for setup, workers, has_follower in [
            ("one worker", 1, False),
            ("one worker beside `rowdelta follow`", 1, True),
            ("two workers", 2, False),
        ]:
            rowdelta.promote(log, 1)
            with contextlib.ExitStack() as stack:
                flags = ["--port", 0, "--workers", workers]
                if has_follower or workers > 1:
                    shared = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
                    flags += ["--shared", shared]
                if has_follower:
                    stack.enter_context(_command("follow", log, *flags[-2:])).stdout.readline()
                address = stack.enter_context(_command("serve", log, *flags)).stdout.readline()
                load = _Load(int(address.rpartition(":")[2]), requests, log)
                figures = _measure(load, context.repeats)
            text = (
                f"{figures['quiet_rps']:,.0f} requests/s, and {figures['commits_rps']:,.0f} with "
                f"commits. At half that load p50 is {ms(figures['quiet_p50'])}, and p99 "
                f"{ms(figures['quiet_p99'])}; with commits {ms(figures['commits_p99'])} "
                f"(**{figures['commits_p99'] / figures['quiet_p99']:.1f}x**)"
            )
            results.append(Result(f"`rowdelta serve`, {setup}", text, figures))
    return results


def _private_bytes_of_a_worker(log: Path, shared: Path, rows: int) -> int:
    """Its own memory and page tables, once it has looked up every row."""
    torch.set_num_threads(1)
    replica, keys = rowdelta.Replica.open(log, shared=shared), [f"f{i}" for i in range(TABLES)]
    lengths = torch.ones(TABLES * 100, dtype=torch.int32)
    with torch.inference_mode():
        for start in range(0, max(rows, 10_000), 100):
            ids = torch.arange(start, start + 100).remainder(rows).repeat(TABLES)
            replica(KeyedJaggedTensor(keys, ids, lengths=lengths))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * sum(int(status[key].split()[0]) for key in ("RssAnon", "VmPTE"))


def extra_worker(context: Context) -> list[Result]:
    context = replace(context, device=torch.device("cpu"))
    large, figures = context.scaled(200_000), {}
    for name, rows in (("idle", 10), ("idle", 10), ("large", large)):  # the first compiles kernels
        model, example = Holder(collection(rows, 64, "cpu")), context.batches(rows, 4, 1, 1)
        program = rowdelta.export(Holder(collection(rows, 64, "meta")), (example.fresh()[0],))
        with tempfile.TemporaryDirectory() as folder:
            log, shared = Path(folder, "log"), Path(folder, "shared")
            with rowdelta.Publisher(rowdelta.track(model), log, program=program) as publisher:
                publisher.publish()
            with (
                rowdelta.Replica.open(log, shared=shared),
                multiprocessing.get_context("spawn").Pool(1) as pool,
            ):
                figures[name] = pool.apply(_private_bytes_of_a_worker, (log, shared, rows))
    tables, more = TABLES * large * 64 * 4, figures["large"] - figures["idle"]
    text = (
        f"**{more / tables:.1%}** of the tables: {more / 1e6:.1f} MB more than the "
        f"{figures['idle'] / 1e6:.0f} MB of a worker with tables of 10 rows"
    )
    return [Result(f"One more worker on {tables / 1e9:.1f} GB of shared tables", text, figures)]


CASES = [http_serving, extra_worker]
