"""When the caches of FBGEMM's training kernels are flushed, each of which writes every line."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

import rowdelta

pytestmark = pytest.mark.host_only(reason="FBGEMM's training kernels")


@pytest.mark.parametrize("mode", ["id_only", "embedding", "momentum_diff", "momentum_last"])
def test_a_step_flushes_only_the_cache_whose_weights_it_reads(mode, monkeypatch):
    tables = [(30, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)] * 2
    optimizer, flushed = EmbOptimType.EXACT_ROWWISE_ADAGRAD, []
    kernels = nn.ModuleList(
        SplitTableBatchedEmbeddingBagsCodegen(tables, optimizer=optimizer) for _ in range(3)
    )
    tracker, before = rowdelta.track(kernels, mode), kernels[1].weights_host.clone()
    monkeypatch.setattr(type(kernels[0]), "flush", lambda kernel: flushed.append(kernel))
    for _ in range(2):  # the second time, the rows have their earlier values already
        kernels[1](torch.tensor([4, 7]), torch.tensor([0, 1, 2])).sum().backward()
    assert not torch.equal(kernels[1].weights_host, before)
    assert flushed == ([kernels[1]] if mode == "embedding" else [])
    flushed.clear()
    tracker.get_delta()
    assert flushed == list(kernels)
