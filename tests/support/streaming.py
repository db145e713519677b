"""Checks of the streamer and of a bare FBGEMM kernel, for any device."""

import threading

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import rowdelta


class Recorder:
    def __init__(self, failures=()):
        self.calls, self.failures = [], list(failures)
        self.gate = threading.Event()
        self.gate.set()

    def write(self, table, rows):
        self.gate.wait()
        if self.failures:
            raise self.failures.pop(0)
        self.calls.append((table, rows))


def streamer(sink, **options):
    return rowdelta.RawEmbeddingStreamer(["b", "a"], [20, 0], [5, 10], sink, backoff=0, **options)


def check_split(device):
    sink, weights = Recorder(), torch.arange(10.0, device=device).view(5, 2)
    indices = torch.tensor([24, 3, 20, 0, 99], device=device)
    sink.gate.clear()
    with streamer(sink, table_dims=[1, 2]) as stream:
        stream.stream(
            indices, weights, -indices.view(-1, 1), count=torch.tensor([4], device=device)
        )
        weights.zero_()  # the rows were copied
        stream.stream(indices[:1], weights[:1])
        sink.gate.set()
    assert [(t, r.ids.tolist(), r.values.tolist()) for t, r in sink.calls] == [
        ("a", [3, 0], [[2, 3], [6, 7]]),
        ("b", [4, 0], [[0], [4]]),
        ("b", [4], [[0]]),
    ]
    assert sink.calls[1][1].raw_ids.tolist() == [-24, -20] and sink.calls[2][1].raw_ids is None


def check_bare_kernel(location, tmp_path):
    on_cpu = location == EmbeddingLocation.HOST
    device = ComputeDevice.CPU if on_cpu else ComputeDevice.CUDA
    kernel, twin = (
        SplitTableBatchedEmbeddingBagsCodegen(
            [(30, 8, location, device), (20, 4, location, device)],
            feature_table_map=[0, 1, 1],
            table_names=["a", "b"],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.5,
        )
        for _ in range(2)
    )

    def weights(module):
        module.flush()
        return [weight.cpu().clone() for weight in module.split_embedding_weights()]

    tracker, before = rowdelta.track(kernel, "embedding"), weights(kernel)
    with rowdelta.Publisher(tracker, tmp_path) as publisher:
        publisher.publish()
        ids = torch.tensor([4, 29, 7, 25], device=kernel.current_device)  # 25 is out of range
        output = kernel(ids, ids.new_tensor([0, 2, 3, 4]))
        tracker.clear()
        publisher.publish()
        output.sum().backward()
        publisher.publish()
    after = weights(kernel)
    moved = [
        (a != b).any(1).nonzero().view(-1).tolist() for a, b in zip(after, before, strict=True)
    ]
    assert moved == [[4, 29], [0, 7]]
    assert torch.equal(tracker.get_unique(peek=True)["b"].states.cpu(), before[1][[0, 7]])
    assert tracker.feature_stats()["b"] == {"feature_1": (1, 0), "feature_2": (1, 1)}

    with rowdelta.RawEmbeddingStreamer(["a", "b"], [0, 30], [30, 20], sink := Recorder()) as stream:
        for table, rows in tracker.get_delta().tables.items():
            stream.put(table, rows)
    for (_, rows), ids, weight in zip(sink.calls, moved, after, strict=True):
        assert rows.ids.tolist() == ids and torch.equal(rows.values, weight[ids])
    assert rowdelta.Replica(twin, tmp_path).sync() == 3
    assert all(map(torch.equal, weights(twin), after))
