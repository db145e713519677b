"""The CPU's lookups in packed tables, against the FBGEMM kernel that holds those tables."""

import ctypes
import mmap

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

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="FBGEMM sums in another order on this CPU",
)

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


def assert_same_bits(ours, theirs):
    assert theirs.any()
    assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32))


def check_pooled(dtype, widths, mode, id_dtype, is_weighted, row_alignment=16):
    kernel = random_kernel(dtype, widths, mode, row_alignment)
    values, lengths, offsets = random_batch(len(widths), 50, id_dtype)
    scales = torch.randn(len(values)) if is_weighted else None
    _, ours = lookup_of(kernel, mode).pooled((), [kernel.weights_host], values, lengths, scales)
    assert_same_bits(ours, kernel(values, offsets, scales))


@each_dtype
@pytest.mark.parametrize("mode", [SUM, MEAN])
def test_pooled_rows_have_the_bits_of_fbgemm(dtype, mode):
    check_pooled(dtype, [66, 128, 200], mode, torch.int64, False)


@each_dtype
def test_weighted_sums_of_int32_ids_have_the_bits_of_fbgemm(dtype):
    check_pooled(dtype, [18, 32], SUM, torch.int32, True)


@each_dtype
@pytest.mark.slow
@pytest.mark.parametrize(("mode", "is_weighted"), [(SUM, True), (MEAN, False)])
def test_every_width(dtype, mode, is_weighted):
    step = 2 if dtype == SparseType.INT4 else 1
    for widths in ([step], [*range(step, 140, step), 520, 1024]):  # a lone column is special
        check_pooled(dtype, widths, mode, torch.int64, is_weighted, row_alignment=1)


def test_int4_rows_of_one_byte():
    check_pooled(SparseType.INT4, [2], SUM, torch.int64, False)


@each_dtype
def test_unpooled_rows_have_the_bits_of_fbgemm(dtype):
    kernel = random_kernel(dtype, [72, 72], UNPOOLED)
    values, lengths, offsets = random_batch(2, 20)
    sizes = lengths.view(2, -1).sum(1).tolist()
    _, ours = lookup_of(kernel, UNPOOLED).sequences((), [kernel.weights_host], values, sizes)
    assert_same_bits(torch.cat(ours), kernel(values, offsets))


@pytest.mark.parametrize("bad_id", [-1, ROWS, 2**40])
def test_an_id_outside_its_table_gives_no_result(bad_id):
    kernel = random_kernel(SparseType.INT8, [72, 72], SUM)
    values, lengths, _ = random_batch(2, 20)
    values[3] = bad_id
    found = lookup_of(kernel, SUM).pooled((), [kernel.weights_host], values, lengths, None)
    assert found == (True, None)


@each_dtype
def test_nothing_beyond_the_last_row_is_read(dtype):
    """The table ends where a page begins that may not be read, so a stray load would crash."""
    kernel = random_kernel(dtype, [72], SUM, row_alignment=1)
    size = ROWS * kernel.split_embedding_weights()[0][0].stride(0)
    readable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, readable + mmap.PAGESIZE), dtype=torch.uint8)
    last_page = ctypes.c_void_p(memory.data_ptr() + readable)
    assert ctypes.CDLL(None).mprotect(last_page, mmap.PAGESIZE, 0) == 0
    table = memory[readable - size : readable].copy_(kernel.weights_host[:size])

    values, lengths = torch.tensor([ROWS - 1]), torch.tensor([1])
    _, ours = lookup_of(kernel, SUM).pooled((), [table], values, lengths, None)
    assert_same_bits(ours, kernel(values, torch.tensor([0, 1])))
