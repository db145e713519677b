"""The demo's serving process. It has a ``.pt2`` and a log, and none of the model's code.

It reads one JSON request from each line of standard input, and answers on standard output.
"""

import json
import logging
import sys
import warnings
from typing import Any

import torch
import xxhash
from torch import Tensor
from torchrec import KeyedJaggedTensor

import rowdelta


def digest(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.detach().contiguous().numpy().tobytes())


def quiet_dependencies() -> None:
    """torch and TorchRec comment on their own deprecations, which says nothing about the demo."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)


def serve(model_path: str, log: str) -> None:
    quiet_dependencies()
    torch.set_num_threads(1)
    frozen, replica = rowdelta.load(model_path), rowdelta.Replica(rowdelta.load(model_path), log)
    for line in sys.stdin:
        request = json.loads(line)
        answer: dict[str, Any] = {"seq": replica.sync()}
        values, lengths = (torch.tensor(request[name]) for name in ("values", "lengths"))
        features = KeyedJaggedTensor(request["keys"], values, lengths=lengths)
        with torch.inference_mode():
            answer |= {"replica": replica(features).tolist(), "frozen": frozen(features).tolist()}
        if request["final"]:
            answer["weights"] = {name: digest(p) for name, p in replica.target.named_parameters()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
