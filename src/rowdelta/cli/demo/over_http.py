"""``rowdelta serve`` as the demo's serving process, with a client that keeps it busy."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

import rowdelta
from rowdelta._utils import install
from rowdelta.cli.demo import traffic
from rowdelta.cli.demo.server import digest

_INFER = "/v2/models/model/infer"
_TRAFFIC_BATCH = 32
_TIMEOUT = 120.0


class HttpServer:
    """Runs ``rowdelta serve``, and has the same methods as ``PipeServer``.

    This process holds the frozen copy, and maps the served tables for the final check.
    """

    def __init__(self, log: Path) -> None:
        install.require_server()
        self._log = log
        self._shared = tempfile.TemporaryDirectory(prefix="rowdelta-")
        self._stderr = tempfile.TemporaryFile("w+")  # noqa: SIM115  (its log would fill a pipe)
        command = [sys.executable, "-P", "-m", "rowdelta", "serve", str(log), "--port", "0"]
        command += ["--shared", self._shared.name]
        for limit in ("--max-body", "--max-batch", "--max-ids"):  # whatever --batch-size is
            command += [limit, str(1 << 30)]
        self._process = subprocess.Popen(
            command,
            env=os.environ | {"OMP_NUM_THREADS": "1"},  # the trainer has the other core
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
        )
        self._port: int | None = None
        self._frozen: rowdelta.Replica | None = None
        self._client: subprocess.Popen[str] | None = None

    def ask(self, features: KeyedJaggedTensor, seq: int, final: bool = False) -> dict[str, Any]:
        """Return the scores once the server is at ``seq``. The first call starts the client."""
        answer: dict[str, Any] = {"replica": self._scores_at(seq, _request_of(features))}
        if self._frozen is None:
            self._frozen = rowdelta.Replica.open(self._log)
            self._start_client(features)
        with torch.inference_mode():
            answer["frozen"] = self._frozen(features).tolist()
        if final:
            served = rowdelta.Replica.open(self._log, shared=self._shared.name).target
            answer["weights"] = {name: digest(p) for name, p in served.named_parameters()}
        return answer

    def report(self) -> dict[str, str]:
        """Stop the client, and return the report's lines about its requests."""
        assert self._client is not None
        output, _ = self._client.communicate()
        if self._client.returncode:
            raise rowdelta.StreamError(f"the client exited with {self._client.returncode}")
        seen = json.loads(output)
        median, p99 = 1000 * np.percentile(seen["latencies"] or [np.nan], [50, 99])
        return {
            "requests served": f"{len(seen['latencies']):,} over HTTP during training, from "
            f"{seen['positions']} positions; {seen['failures']} failed",
            "request latency": f"p50 {median:.1f} ms, p99 {p99:.1f} ms",
        }

    def close(self) -> None:
        if self._client is not None and self._client.poll() is None:
            self._client.kill()
            self._client.communicate()
        self._process.terminate()
        self._process.communicate()
        self._stderr.close()
        self._shared.cleanup()

    def _scores_at(self, seq: int, request: str) -> list[float]:
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            reply = self._post(request)
            if "error" not in reply and reply["parameters"]["seq"] == seq:
                return reply["outputs"][0]["data"]
            time.sleep(0.005)
        raise rowdelta.StreamError(f"the server has not reached seq {seq}: {reply.get('error')}")

    def _post(self, request: str) -> dict[str, Any]:
        assert self._process.stdout is not None
        if self._port is None:
            self._port = int(self._process.stdout.readline().rpartition(":")[2] or 0)
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT)
        try:
            if not self._port:
                raise ConnectionError("it has not begun to listen")
            connection.request("POST", _INFER, request.encode())
            return json.load(connection.getresponse())
        except OSError as error:
            self._stderr.seek(0)
            raise rowdelta.StreamError(
                f"the server does not answer ({error}): {self._stderr.read()[-500:]}"
            ) from error
        finally:
            connection.close()

    def _start_client(self, features: KeyedJaggedTensor) -> None:
        command = [sys.executable, "-P", traffic.__file__, str(self._port), _INFER]
        self._client = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        print(_request_of(features, _TRAFFIC_BATCH), file=self._client.stdin, flush=True)


def _request_of(features: KeyedJaggedTensor, max_batch: int | None = None) -> str:
    inputs = []
    for name, feature in features.to_dict().items():
        lengths = feature.lengths()[:max_batch].tolist()
        values = feature.values()[: sum(lengths)].tolist()
        for part, data in (("values", values), ("lengths", lengths)):
            about = {"name": f"{name}.{part}", "datatype": "INT64", "shape": [len(data)]}
            inputs.append(about | {"data": data})
    return json.dumps({"inputs": inputs})
