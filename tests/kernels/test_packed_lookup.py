"""The CPU's lookups in packed tables, against the FBGEMM kernel that holds those tables."""

import ctypes
import mmap

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType

from rowdelta.kernels.lookup_plan import MEAN, SUM, UNPOOLED
from tests.support.models.packed_tables import (
    ROWS,
    each_dtype,
    lookup_of,
    random_batch,
    random_kernel,
)

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="FBGEMM sums in another order on this CPU",
)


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
