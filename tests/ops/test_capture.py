import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.ops import capture, cpu, geometry
from tests.support.kernels import check_kernel


@pytest.mark.parametrize("kernel", [cpu.capture, capture.reference], ids=["numba", "aten"])
def test_kernel_matches_python(kernel):
    for seed in range(60):
        check_kernel(kernel, seed)


def test_triton_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    code = (
        "import sys; sys.modules['torchrec'] = None\n"  # the ops need no TorchRec
        "from tests.support.kernels import check_kernel; from rowdelta.ops import cuda\n"
        "for seed in range(25): check_kernel(cuda.capture, seed)"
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
