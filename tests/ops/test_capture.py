import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.ops import bags, capture, cpu, geometry
from tests.support.kernels import check_kernel


@pytest.mark.parametrize("kernel", [cpu.capture, capture.reference], ids=["numba", "aten"])
def test_kernel_matches_python(kernel):
    for seed in range(60):
        check_kernel(kernel, seed)


def any_lengths(seed):
    """Six lengths for nine ids: right ones for every fourth seed."""
    rng = random.Random(seed)
    lengths = rng.sample([0, 0, 1, 2, 3, 3], 6)
    dtype = rng.choice([torch.int32, torch.int64])
    extremes = [-1, -5, 4, 10**7, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for position in rng.sample(range(6), seed % 4):
        lengths[position] = rng.choice(extremes)
    return torch.tensor(lengths, dtype=dtype), min(lengths) < 0 or sum(lengths) != 9


def check_any_lengths(kernel, seed):
    """The ids lie between others, which a kernel that left them would mark."""
    values = torch.tensor([99] * 50 + list(range(9)) + [99] * 50)[50:59]
    marks = torch.zeros(geometry.allocate([100])[1], dtype=torch.uint8)
    counts = torch.zeros(3, 2, dtype=torch.int64)
    routes = np.array([[key, 0, 100] for key in range(3)])
    kernel(marks, counts, values, any_lengths(seed)[0], routes, 3)
    assert not marks[9:512].any() and counts.min() >= 0
    assert counts.sum(0).tolist() == [marks[:9].sum(), 0]


@pytest.mark.parametrize("kernel", [cpu.capture, capture.reference], ids=["numba", "aten"])
def test_kernel_stays_inside_the_ids_for_any_lengths(kernel):
    for seed in range(200):
        check_any_lengths(kernel, seed)


def test_malformed_lengths_are_clamped_and_counted():
    marks = torch.zeros(geometry.allocate([100])[1], dtype=torch.uint8)
    for seed in range(200):
        lengths, is_malformed = any_lengths(seed)
        counts = torch.zeros(2, 2, dtype=torch.int64)
        capture.lower(marks, counts, torch.arange(9), lengths, [0, 0, 100, 2, 0, 100], 3, "")
        assert counts[:, 1].tolist() == [is_malformed] * 2
        clamped = bags.clamp_lengths(lengths, 9).tolist()
        assert min(clamped) >= 0 and sum(clamped) == 9
        assert (clamped != lengths.tolist()) == is_malformed


def test_triton_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    code = (
        "import sys; sys.modules['torchrec'] = None\n"  # the ops need no TorchRec
        "from tests.support.kernels import check_kernel; from rowdelta.ops import cuda\n"
        "for seed in range(25): check_kernel(cuda.capture, seed)\n"
        "from tests.ops.test_capture import check_any_lengths\n"
        "for seed in range(40): check_any_lengths(cuda.capture, seed)"
    )
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, check=True)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("ids", ["*i32", "*i64"])
def test_triton_kernel_compiles(arch, ids):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from rowdelta.ops import cuda

    constants = {"TILE": cuda.TILE, "BLOCK_SHIFT": geometry.BLOCK_SHIFT}
    types = ["*u8", "*i64", ids, "*i64", "*i64", "i64", "constexpr", "constexpr"]
    signature = dict(zip(cuda.capture_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(cuda.capture_kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", arch, 32)).asm["cubin"][:4] == b"\x7fELF"


def test_the_numba_kernel_is_the_default():
    assert capture.kernel_for(torch.device("cpu")) is cpu.capture


@pytest.mark.parametrize("route", [[0, 0, 513], [0, -1, 5], [1, 0, 5], [0, 0]])
def test_routes_that_leave_the_buffer_are_refused(route):
    marks = torch.zeros(geometry.allocate([5])[1], dtype=torch.uint8)
    with pytest.raises(ArgumentError, match="route"):
        capture.op(marks, torch.zeros(1, 2).long(), torch.tensor([1]), None, route, 1, "")
