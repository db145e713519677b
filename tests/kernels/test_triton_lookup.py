"""The Triton lookup on a device, with the aligned tables for which it has its vector loads."""

import os

import pytest
import torch

from rowdelta import kernels
from rowdelta.kernels import backend, geometry
from rowdelta.kernels.backend import Backend
from rowdelta.kernels.lookup_plan import MEAN, SUM, UNPOOLED
from rowdelta.ops import bags
from rowdelta.ops.native_lookup import NativeLookup
from tests.support.models.kernels import expected
from tests.support.models.packed_tables import (
    ROWS,
    each_dtype,
    lookup_of,
    random_batch,
    random_kernel,
)

pytestmark = pytest.mark.device_only


@pytest.fixture(autouse=True)
def with_triton(device, monkeypatch):
    if device.type != "cuda" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs TRITON_INTERPRET=1")
    monkeypatch.setattr(backend, "of", lambda it: Backend.TRITON)


def assert_same(ours, theirs):
    """Triton's interpreter rounds a multiply-add twice, and a GPU once."""
    assert theirs.any()
    tolerance = 0 if ours.is_cuda else 1e-5 * theirs.abs().max().item()
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=tolerance)


@each_dtype
@pytest.mark.parametrize(("mode", "is_weighted"), [(SUM, False), (SUM, True), (MEAN, False)])
def test_pooled_packed_rows_have_the_bits_of_fbgemm_on_a_cpu(dtype, mode, is_weighted, device):
    kernel = random_kernel(dtype, [24, 200], mode)
    values, lengths, offsets = random_batch(2, 5)
    values[[0, 3, -1]] = torch.tensor([-1, ROWS, -7])
    scales = torch.randn(len(values)) if is_weighted else None
    batch = [None if part is None else part.to(device) for part in (values, lengths, scales)]
    _, ours = lookup_of(kernel, mode).pooled((), [kernel.weights_host.to(device)], *batch)
    assert_same(ours, kernel(values, offsets, scales))


@each_dtype
def test_unpooled_packed_rows_have_the_bits_of_fbgemm_on_a_cpu(dtype, device):
    kernel = random_kernel(dtype, [72, 72], UNPOOLED)
    values, lengths, offsets = random_batch(2, 3)
    values[1] = ROWS
    weights, sizes = [kernel.weights_host.to(device)], lengths.view(2, -1).sum(1).tolist()
    _, ours = lookup_of(kernel, UNPOOLED).sequences((), weights, values.to(device), sizes)
    assert_same(torch.cat(ours), kernel(values, offsets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_large", [False, True])
def test_plain_tables_have_the_bits_of_torch(dtype, is_large, device, monkeypatch):
    if device.type != "cuda":
        if dtype != torch.float32:
            pytest.skip("the simulated device rounds 16-bit sums as a CPU does")
        monkeypatch.setattr(kernels.triton.offsets, "MAX_LENGTHS", 0 if is_large else 1000)
    widths, modes = [4, 64, 136], [SUM, MEAN, SUM]
    weights = [torch.randn(ROWS, width).to(device, dtype) for width in widths]
    values, lengths, offsets = random_batch(3, 50_001 if is_large and weights[0].is_cuda else 9)
    bases, size = geometry.allocate([ROWS] * 3)
    routes = [n for key, base in enumerate(bases) for n in (key, base, ROWS)]
    lookups = [n for key, mode in enumerate(modes) for n in (key, key, mode)]
    marks = torch.zeros(size, dtype=torch.uint8, device=device)
    counts = torch.zeros(3, 2, dtype=torch.int64, device=device)

    batch = (values.to(device), lengths.to(device), None)
    _, ours = NativeLookup(routes, lookups, 3, 3).pooled((marks, counts), weights, *batch)

    theirs, all_ids = [], values.split(lengths.view(3, -1).sum(1).tolist())
    for weight, mode, ids, starts in zip(
        weights, modes, all_ids, offsets[:-1].view(3, -1), strict=True
    ):
        its_batch = (ids.to(device), (starts - starts[0]).to(device))
        theirs.append(torch.embedding_bag(weight, *its_batch, mode=mode)[0].float())
    assert_same(ours, torch.cat(theirs, dim=1))
    captured = marks[:-1].tolist(), counts.tolist()
    assert captured == expected(size, values, lengths, routes, 3, False)


def test_a_route_that_no_lookup_reads_is_captured_too(device):
    bases, size = geometry.allocate([ROWS] * 2)
    routes, (values, lengths, _) = [0, bases[0], ROWS, 1, bases[1], ROWS], random_batch(2, 3)
    marks = torch.zeros(size, dtype=torch.uint8, device=device)
    counts = torch.zeros(2, 2, dtype=torch.int64, device=device)
    tensors = [torch.randn(ROWS, 4, device=device)], values.to(device), lengths.to(device), None
    NativeLookup(routes, [1, 0, SUM], 2, 1).pooled((marks, counts), *tensors)
    captured = marks[:-1].tolist(), counts.tolist()
    assert captured == expected(size, values, lengths, routes, 2, False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("num_bags", [0, 1, 512, 700])
def test_lengths_are_clamped_as_in_aten(num_bags, dtype, device, monkeypatch):
    monkeypatch.setattr(kernels.triton.offsets, "MAX_LENGTHS", 512)
    valid = torch.randint(4, (num_bags,), dtype=dtype)
    num_ids, limits = int(valid.sum()), torch.iinfo(dtype)
    middle = torch.arange(num_bags) == num_bags // 2
    cases = [valid, valid + middle, valid.masked_fill(middle, limits.max)]
    if num_bags <= 512 or device.type == "cuda":  # the interpreter is slow for a large batch
        cases += [valid // 2, valid.masked_fill(middle, -1), valid.masked_fill(middle, limits.min)]
    for lengths in cases:
        clamped, flag = bags.clamp_and_check(lengths.to(device), num_ids)
        assert clamped.tolist() == bags.clamp_lengths(lengths, num_ids).tolist()
        assert flag.item() == (min([0, *lengths]) < 0 or sum(lengths.tolist()) != num_ids)
