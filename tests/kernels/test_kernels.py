"""Each op's three kernels, against plain Python on the same random inputs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rowdelta import RowDeltaWarning, kernels
from rowdelta.kernels import backend, geometry, nonzero
from rowdelta.kernels.backend import Backend
from rowdelta.ops import capture, drain, raw_ids, rows, tracked_lookup
from tests.support.models.kernels import check_all
from tests.support.models.lookups import KINDS, Case, check_lookups


def test_the_numba_kernels():
    assert backend.of(torch.device("cpu")) is Backend.NUMBA
    check_all(range(40), "cpu", counts_malformed=False)


def test_the_aten_kernels(monkeypatch):
    monkeypatch.setattr(backend, "of", lambda device: Backend.ATEN)
    check_all(range(40), "cpu")
    check_lookups(range(12), "cpu", exact=False)


def test_the_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    code = (
        "import sys; sys.modules['torchrec'] = None\n"  # the ops need no TorchRec
        "from rowdelta.kernels import backend\n"
        "from rowdelta.kernels.triton import launch, lookup, marks\n"
        "from tests.support.models.kernels import check_all, check_capture, torch\n"
        "from tests.support.models.lookups import check_clamping, check_lookups\n"
        "backend.of = lambda device: backend.Backend.TRITON\n"
        "launch.check_usable(torch.device('cpu'))\n"
        "check_all(range(12), 'cpu')\n"
        "check_lookups(range(3), 'cpu', exact=False), check_clamping('cpu')\n"
        "marks.MAX_LENGTHS = lookup.MAX_LENGTHS = 2\n"
        "check_lookups(range(3, 4), 'cpu', exact=False)\n"
        "for seed in range(12, 24): check_capture(seed, 'cpu', counts_malformed=True)"
    )
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, check=True)


def call_each_op():
    size = geometry.allocate([9])[1]
    marks, counts = torch.zeros(size, dtype=torch.uint8), torch.zeros(2, dtype=torch.int64)
    ids, table = torch.arange(3), torch.zeros(9, 4)
    capture.op(marks, counts, ids, torch.ones(1 << 18, dtype=torch.int32), [0, 0, 9], 1, "")
    capture.run(marks, None, ids.int(), None, [0, 0, 9], 1, out_of_range_marks_row_0=True)
    drain.op(marks, [9], ids, counts)
    rows.gather_op([table], [ids], [table[:3]])
    rows.patch_op([table[:, 1:].half()], [ids], [table[:3, 1:].half()])
    nonzero.rows([table])
    raw_ids.op(torch.zeros(9, 2, dtype=torch.int64), counts[:1], ids, ids)
    kernels.triton.launch.check_usable(marks.device)
    tracked_lookup.pooling_op(*Case(1, KINDS[2]).pooling_arguments())
    tracked_lookup.sequences_op(*Case(1, KINDS[1]).sequence_arguments())


@pytest.mark.parametrize("arch", [80, 90])
def test_every_triton_kernel_compiles(arch, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    compiled = set()

    def compile_only(kernel, *arguments, **_):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = parameter.annotation_type or mangle_type(value)
        source = triton.compiler.ASTSource(kernel, signature, constants)
        target, options = GPUTarget("cuda", arch, 32), {"debug": bool(kernel.debug)}
        code = triton.compile(source, target=target, options=options).asm
        assert code["cubin"][:4] == b"\x7fELF"
        assert ("__assertfail" in code["ptx"]) == (kernel.__name__ == "lookup_kernel")
        compiled.add(kernel.__name__)

    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(backend, "of", lambda device: Backend.TRITON)
    call_each_op()
    modules = [
        getattr(kernels.triton, name) for name in kernels.triton.__all__ if name != "embedded"
    ]
    assert compiled == {name for m in modules for name in vars(m) if name.endswith("_kernel")}


def test_a_gpu_on_which_triton_fails_gets_the_aten_kernels_and_a_warning(monkeypatch):
    pytest.importorskip("triton")

    def without_compiler(device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels.triton.launch, "check_usable", without_compiler)
    with pytest.warns(RowDeltaWarning, match="needs a C compiler.*Failed to find"):
        assert backend.of.__wrapped__(torch.device("cuda", 0)) is Backend.ATEN
