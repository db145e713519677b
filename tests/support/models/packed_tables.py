"""FBGEMM inference kernels with random rows, and the lookups that read their packed tables."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

from rowdelta.kernels import lookup_plan
from rowdelta.kernels.lookup_plan import MEAN, SUM, UNPOOLED, PackedTable
from rowdelta.ops.native_lookup import NativeLookup

ROWS = 50
CODES = {
    SparseType.FP32: lookup_plan.PACKED_FLOAT32,
    SparseType.FP16: lookup_plan.PACKED_FLOAT16,
    SparseType.INT8: lookup_plan.INT8,
    SparseType.INT4: lookup_plan.INT4,
}
POOLING = {SUM: PoolingMode.SUM, MEAN: PoolingMode.MEAN, UNPOOLED: PoolingMode.NONE}
each_dtype = pytest.mark.parametrize("dtype", CODES, ids=lambda dtype: dtype.value)


def random_kernel(dtype, widths, mode, row_alignment=16):
    kernel = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", ROWS, width, dtype, EmbeddingLocation.HOST) for width in widths],
        device="cpu",
        pooling_mode=POOLING[mode],
        output_dtype=SparseType.FP32,
        row_alignment=row_alignment,
    )
    kernel.initialize_weights()
    for (rows, scale_and_bias), width in zip(kernel.split_embedding_weights(), widths, strict=True):
        if scale_and_bias is None:
            values = torch.randn(ROWS, width).to(dtype.as_dtype())
            values[0] = -0.0
            rows.copy_(values.view(torch.uint8))
        else:
            rows.random_(256)
            scale_and_bias.copy_(torch.randn(ROWS, 2).half().view(torch.uint8))
    return kernel


def lookup_of(kernel, mode):
    tables, lookups = [], []
    for number, (_, rows, width, dtype, _) in enumerate(kernel.embedding_specs):
        stride = kernel.split_embedding_weights()[number][0].stride(0)
        offset = int(kernel.weights_offsets[number])
        tables.append(PackedTable(0, offset, CODES[dtype], rows, width, stride))
        lookups += [number, number, mode]
    return NativeLookup((), lookups, len(tables), 1, (mode,), tables)


def random_batch(num_keys, batch_size, id_dtype=torch.int64):
    lengths = torch.randint(12, (num_keys * batch_size,), dtype=id_dtype)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=id_dtype)])
    return torch.randint(ROWS, (int(offsets[-1]),), dtype=id_dtype), lengths, offsets
