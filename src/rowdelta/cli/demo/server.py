"""The demo's serving process, which has the path of a log and none of the model's code.

It reads one JSON request from each line of standard input, and answers on standard output.
"""

import contextlib
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torchrec import KeyedJaggedTensor

import rowdelta


class PipeServer:
    """The demo's handle on the serving process, which it talks to through pipes."""

    def __init__(self, log: Path) -> None:
        command = [sys.executable, "-P", "-m", "rowdelta.cli.demo.server", str(log)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, features: KeyedJaggedTensor, seq: int, final: bool = False) -> dict[str, Any]:
        """Return the replica's and a frozen copy's scores, and if ``final``, weight digests."""
        ids = {"values": features.values().tolist(), "lengths": features.lengths().tolist()}
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            request = json.dumps({"keys": features.keys(), "seq": seq, "final": final, **ids})
            print(request, file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise rowdelta.StreamError(f"the serving process exited with {self._process.wait()}")
        return json.loads(line)

    def report(self) -> dict[str, str]:
        """Return this server's lines of the demo's report. Only ``HttpServer`` has any."""
        return {}

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()


def digest(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.detach().contiguous().numpy().tobytes())


def serve(log: str) -> None:
    torch.set_num_threads(1)
    first = sys.stdin.readline()  # until then, the log may end with an earlier demo's commits
    if not first:
        return
    frozen, replica = rowdelta.Replica.open(log), rowdelta.Replica.open(log)
    for line in itertools.chain([first], sys.stdin):
        request = json.loads(line)
        if replica.sync() != request["seq"]:
            raise rowdelta.StreamError(f"another trainer is writing to {log!r}")
        values, lengths = (torch.tensor(request[name]) for name in ("values", "lengths"))
        features = KeyedJaggedTensor(request["keys"], values, lengths=lengths)
        with torch.inference_mode():
            answer = {"replica": replica(features).tolist(), "frozen": frozen(features).tolist()}
        if request["final"]:
            answer["weights"] = {name: digest(p) for name, p in replica.target.named_parameters()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
