"""The soak's server: merged HTTP and gRPC requests, through commits, rollouts, rollbacks and kills.

Each answer is compared with that of the trainer's eager model, at the position that it reports.
"""

import contextlib
import http.client
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from tritonclient import grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import rowdelta
from rowdelta.serve import Client

ROWS, DIM, KEYS = 300, 8, ["user", "item"]
CLIENTS = 8
EVENTS = (
    *("right over HTTP", "right over gRPC", "bad id refused", "unanswered", "wrong"),
    *("merged request", "rollout", "rollback", "killed worker"),
)


class Ranker(nn.Module):
    """Each ``kind`` is another program. The last mixes its examples, so it must not be merged."""

    def __init__(self, kind: int) -> None:
        super().__init__()
        self.kind = kind
        self.tables = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, DIM, key) for key in KEYS])
        self.head = nn.Linear(2 * DIM + 2, 1)

    def forward(self, dense: Tensor, features: KeyedJaggedTensor) -> Tensor:
        scores = self.head(torch.cat([dense, self.tables(features).values()], dim=1))
        return [scores, scores.tanh(), scores - scores.mean()][self.kind]


def features_of(bags: list[list[list[int]]]) -> KeyedJaggedTensor:
    """From the ids of each key and example. The keys may have different batch sizes."""
    values = torch.tensor([row for key in bags for bag in key for row in bag], dtype=torch.int64)
    lengths = torch.tensor([len(bag) for key in bags for bag in key])
    strides = None if len(set(map(len, bags))) == 1 else [[len(key)] for key in bags]
    return KeyedJaggedTensor(KEYS, values, lengths=lengths, stride_per_key_per_rank=strides)


def draw_bags(rng: random.Random, size: int) -> list[list[list[int]]]:
    return [[rng.sample(range(ROWS), rng.randint(0, 3)) for _ in range(size)] for _ in KEYS]


class ServerSoak:
    """Runs in a process of its own, since gRPC's threads would not survive the soak's forks."""

    faults: ClassVar = {"none": 200, "rollout": 8, "rollback": 4, "killed worker": 1}  # by weight
    server_flags: Sequence[str] = ()

    def __init__(self, folder: Path, seed: int, events: Any) -> None:
        self.log, self.rng, self.events = folder / "served-log", random.Random(seed), events
        self.counting = threading.Lock()
        self.models: dict[int, Ranker] = {}  # by seq
        example = torch.rand(4, 2), features_of(draw_bags(self.rng, 4))
        self.programs = [rowdelta.export(Ranker(kind), example) for kind in range(3)]
        self.start()

    def start(self) -> None:
        self.start_trainer()
        self.start_server()

    def count(self, event: str, times: int = 1) -> None:
        with self.counting:
            self.events[EVENTS.index(event)] += times

    def start_trainer(self) -> None:
        self.model = Ranker(self.rng.choice([0, 0, 1, 1, 2]))
        options = {"program": self.programs[self.model.kind], "override_rollback": True}
        self.publisher = rowdelta.Publisher(rowdelta.track(self.model), self.log, **options)
        self.publish()

    def publish(self) -> None:
        optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        optimizer.zero_grad()
        scores = self.model(torch.rand(64, 2), features_of(draw_bags(self.rng, 64)))
        (scores - torch.rand(64, 1)).abs().sum().backward()
        optimizer.step()
        published = Ranker(self.model.kind)
        published.load_state_dict(self.model.state_dict())
        self.seq = self.publisher.publish()
        self.publisher.flush()
        self.models[self.seq] = published

    def start_server(self) -> None:
        command = [sys.executable, "-m", "rowdelta", "serve", self.log, "--workers", "2"]
        command += ["--port", "0", "--grpc-port", "0", "--batch", "32", "--interval", "0.02"]
        command += self.server_flags
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        self.server = subprocess.Popen(command, **pipes)
        self.http_address, self.grpc_address = (
            self.server.stdout.readline().strip().partition("://")[2] for _ in range(2)
        )
        with triton.InferenceServerClient(self.grpc_address) as client:
            while self.server.poll() is None:
                with contextlib.suppress(InferenceServerException):
                    if client.is_server_ready():
                        return
                time.sleep(0.2)

    def stop_server(self) -> None:
        with contextlib.suppress(OSError):
            connection = http.client.HTTPConnection(self.http_address, timeout=60)
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            figures = {(s.name, s.labels.get("le")): s.value for f in families for s in f.samples}
            alone = figures["rowdelta_batch_requests_bucket", "1.0"]
            self.count("merged request", int(figures["rowdelta_batch_requests_sum", None] - alone))
        self.server.terminate()
        self.server.communicate()

    def round(self) -> None:
        """Send requests for a second or so, while the log and the workers change."""
        stop, rng = threading.Event(), self.rng
        clients = [
            threading.Thread(target=self.send_until, args=(stop, random.Random(rng.random())))
            for _ in range(CLIENTS)
        ]
        for client in clients:
            client.start()
        for _ in range(10):
            self.publish()
            time.sleep(0.05)
            fault = rng.choices(list(self.faults), list(self.faults.values()))[0]
            if fault != "none":
                self.inject(fault)
        stop.set()
        for client in clients:
            client.join()
        if self.server.poll() is not None:  # its workers have been killed too often
            self.start_server()

    def inject(self, fault: str) -> None:
        self.count(fault)
        if fault == "killed worker":
            with contextlib.suppress(psutil.Error, IndexError):
                children = psutil.Process(self.server.pid).children()
                workers = [each for each in children if "--multiprocessing-fork" in each.cmdline()]
                self.rng.choice(workers).kill()
            return
        self.publisher.close(publish=False)
        if fault == "rollback":
            earlier = self.seq - 1
            self.models[rowdelta.rollback(self.log, earlier)] = self.models[earlier]
            time.sleep(0.2)
        self.start_trainer()

    def send_until(self, stop: threading.Event, rng: random.Random) -> None:
        with (
            Client(f"http://{self.http_address}", broadcast=True) as client,
            triton.InferenceServerClient(self.grpc_address) as grpc_client,
        ):

            def over_http(*call: Any) -> tuple[Tensor, int]:
                reply = client(*call)
                return reply.outputs["output"], reply.position.seq

            def over_grpc(*call: Any) -> tuple[Tensor, int]:
                arrays, parameters = client.request(*call)
                inputs = [
                    triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
                    for name, array in arrays.items()
                ]
                for given in inputs:
                    given.set_data_from_numpy(arrays[given.name()])
                result = grpc_client.infer("model", inputs, parameters=parameters)
                seq = result.get_response().parameters["seq"].int64_param
                return torch.tensor(result.as_numpy("output")), seq

            while not stop.is_set():
                name, ask = rng.choice([("HTTP", over_http), ("gRPC", over_grpc)])
                self.count(self.check(name, ask, rng))

    def check(self, transport: str, ask: Callable[..., Any], rng: random.Random) -> str:
        """Send one request, and return which of the events came of it."""
        size = rng.choice([1, 1, 2, 7])
        dense, (users, items) = torch.rand(size, 2), draw_bags(rng, size)
        has_bad_id, has_one_user = rng.random() < 0.03, rng.random() < 0.3
        if has_bad_id:
            items[-1].append(ROWS)
        try:
            scores, seq = ask(dense, features_of([users[:1] if has_one_user else users, items]))
        except (rowdelta.RowDeltaError, InferenceServerException) as error:
            if isinstance(error, rowdelta.StreamError) or "UNAVAILABLE" in str(error):
                time.sleep(0.1)
                return "unanswered"
            return "bad id refused" if has_bad_id and "out of range" in str(error) else "wrong"
        while seq not in self.models:  # the server may be ahead of the trainer's notes
            time.sleep(0.01)
        if has_bad_id:
            return "wrong"
        features = features_of([users[:1] * size if has_one_user else users, items])
        is_right = torch.allclose(scores, self.models[seq](dense, features), atol=1e-4)
        return f"right over {transport}" if is_right else "wrong"


def soak_server(
    folder: Path, seed: int, events: Any, stop: Any, set_up: Callable[[], None]
) -> None:
    """Run rounds until ``stop`` is set, with pauses that leave the cores to the other rounds."""
    set_up()
    soak = ServerSoak(folder, seed, events)
    try:
        while not stop.wait(1):
            soak.round()
    finally:
        soak.stop_server()
