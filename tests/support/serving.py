"""The server's parts in this process: one worker on real sockets, or only its model."""

import asyncio
import contextlib
import dataclasses
import json
import socket
import threading

import numpy as np
import torch

import rowdelta
from rowdelta.replica.config import ReplicaConfig
from rowdelta.serve import launch
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.core.shared_status import SharedStatus
from rowdelta.serve.http.protocol import HttpRequest
from rowdelta.serve.server import HttpAndGrpcServer
from rowdelta.serve.settings import RequestLimits, ServerSettings
from tests.support.models.inference_requests import INFER, samples, send
from tests.support.models.trainer import Trainer
from tests.support.processes import wait_until

LIMITS = RequestLimits(
    max_body=20_000,
    max_batch=64,
    max_ids=500,
    max_pending=32,
    max_buffered=1 << 20,
    max_connections=64,
    client_timeout=600,
)


def publish(model, example, url, **options):
    with torch.no_grad():
        program = rowdelta.export(model.eval(), example, **options)
    trainer = Trainer(url, model=model, program=program)
    trainer.publish_as_is()
    return trainer


def opened(url, trusts_ids=False):
    return InferenceModel(rowdelta.Replica.open(url, device=torch.get_default_device()), trusts_ids)


def inference_model(model, example, url, trusts_ids=False):
    publish(model, example, url)
    return opened(url, trusts_ids)


def read(served, inputs, parameters=None, limits=LIMITS):
    """Decode the inputs of a JSON request."""
    text = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    request = HttpRequest(text, limits.max_body).with_body(text)
    return served.current_signature().read(request, limits)


def as_tensors(outputs):
    return {name: torch.tensor(array) for name, array in outputs.items()}


def infer(served, inputs, parameters=None):
    (outputs,), _ = served.run([read(served, inputs, parameters)])
    return as_tensors(outputs)


class Worker:
    """A running worker, and ways to watch it."""

    def __init__(self, server, port, grpc_address):
        self.server, self.service = server, server.service
        self.port, self.url, self.grpc_address = port, f"http://127.0.0.1:{port}", grpc_address

    def wait_until_at(self, seq):
        worker = self.service.worker
        wait_until(lambda: worker.model and worker.model.replica.position.seq == seq)
        return self

    def infer(self, inputs, **parameters):
        return send(self.port, INFER, {"inputs": inputs, "parameters": parameters})

    def metrics(self):
        return samples(send(self.port, "/metrics")[1])

    def connect(self, sent=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(sent)
        return connection

    def on_loop(self, action):
        async def act():
            action()

        asyncio.run_coroutine_threadsafe(act(), self.server._sweeper.get_loop()).result()

    def together(self, calls, meanwhile=lambda: None):
        """Return the results of calls that all wait in the queue before any of them runs."""
        scheduler, results = self.service.scheduler, {}
        threads = [
            threading.Thread(target=lambda i=i: results.update({i: calls[i]()}))
            for i in range(len(calls))
        ]
        free_threads, scheduler._free_threads = scheduler._free_threads, 0
        for count, thread in enumerate(threads, 1):
            thread.start()
            wait_until(lambda: len(scheduler._queue) + len(results) >= count)  # noqa: B023
        meanwhile()
        scheduler._free_threads = free_threads
        self.on_loop(scheduler._dispatch_soon)
        for thread in threads:
            thread.join()
        return [results[i] for i in range(len(calls))]


@contextlib.contextmanager
def running(log, name="model", batch=None, channel=None, has_grpc=False, replica=None, **limits):
    config = ReplicaConfig(str(log), None, None, None, channel, 60, False, False, 0.01)
    config = dataclasses.replace(config, **replica or {})
    limits = dataclasses.replace(LIMITS, **limits)
    settings = ServerSettings(config, name, "127.0.0.1", 0, None, 1, 1, batch, 60, False, limits)
    with launch.listen("127.0.0.1", 0) as listener, launch.reserve("127.0.0.1", 0) as reserved:
        grpc_address = launch.address_of(reserved) if has_grpc else None
        server = HttpAndGrpcServer(settings, SharedStatus(1), 0, grpc_address)
        thread = threading.Thread(target=server.run, args=([listener],))
        worker = Worker(server, listener.getsockname()[1], grpc_address)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield worker
        finally:
            server.should_exit = True
            thread.join()


def scores_in(reply):
    output = reply["outputs"][0]
    return torch.tensor(np.array(output["data"], np.float32)).view(output["shape"])
