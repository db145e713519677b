"""The benchmark's DLRM under NVIDIA's Triton, served by a ``Replica``. It runs in Triton's own
environment: as a script under PyTriton, or as the ``model.py`` of Triton's Python backend.

A request has ``dense`` as [batch, 13] and ``ids`` as [batch, 26], which Triton's batcher can join.
"""

import os
import sys

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

import rowdelta

MAX_BATCH = 256


class Ranker:
    def __init__(self) -> None:
        log, shared = os.environ["BENCH_LOG"], os.environ.get("BENCH_SHARED")
        self.replica = rowdelta.Replica.open(log, shared=shared, channel="stable").follow()
        self.keys = [f"f{i}" for i in range(26)]

    @torch.inference_mode()
    def __call__(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        values = torch.from_numpy(ids.T.flatten())
        lengths = torch.ones(len(values), dtype=torch.int32)
        features = KeyedJaggedTensor(self.keys, values, lengths=lengths)
        return self.replica(torch.from_numpy(dense.copy()), features).numpy()


class TritonPythonModel:
    def initialize(self, _: dict) -> None:
        import triton_python_backend_utils

        self.backend, self.ranker = triton_python_backend_utils, Ranker()

    def execute(self, requests: list) -> list:
        backend = self.backend
        dense, ids = (
            [backend.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in ("dense", "ids")
        )
        scores, replies, start = self.ranker(np.concatenate(dense), np.concatenate(ids)), [], 0
        for part in dense:
            output = backend.Tensor("output", scores[start : start + len(part)])
            replies.append(backend.InferenceResponse([output]))
            start += len(part)
        return replies


def serve_with_pytriton(port: int) -> None:
    from pytriton.decorators import batch
    from pytriton.model_config import ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    ranker = Ranker()

    @batch
    def infer(dense: np.ndarray, ids: np.ndarray) -> list[np.ndarray]:
        return [ranker(dense, ids)]

    config = TritonConfig(
        http_address="127.0.0.1", http_port=port, allow_grpc=False, allow_metrics=False
    )
    with Triton(config=config) as triton:
        inputs = [Tensor((13,), np.float32, "dense"), Tensor((26,), np.int64, "ids")]
        outputs = [Tensor((1,), np.float32, "output")]
        triton.bind("model", infer, inputs, outputs, config=ModelConfig(max_batch_size=MAX_BATCH))
        triton.serve()


if __name__ == "__main__":
    serve_with_pytriton(int(sys.argv[1]))
