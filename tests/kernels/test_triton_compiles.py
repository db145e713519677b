"""What Triton's compiler makes of each kernel, which takes no GPU to see."""

import re
import subprocess
from typing import NamedTuple

import pytest
import torch

from rowdelta import kernels
from rowdelta.kernels import backend, geometry, lookup_plan, nonzero
from rowdelta.kernels.backend import Backend
from rowdelta.kernels.lookup_plan import SUM, UNPOOLED, PackedTable
from rowdelta.ops import bags, capture, drain, raw_ids, rows
from rowdelta.ops.native_lookup import NativeLookup

triton = pytest.importorskip("triton")

MAX_REGISTERS = 128  # with more, a multiprocessor would hold fewer than 16 warps
PACKED = {"int8": lookup_plan.INT8, "int4": lookup_plan.INT4}


class Compiled(NamedTuple):
    name: str
    ptx: str
    registers: int
    stack_bytes: int  # spilled registers go there


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Have each launch only compile its kernel, and add it to the list that this returns."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    def start(arch, ones_are_constants=False):
        compiled = []

        def compile_only(kernel, *arguments, grid, warmup, **options):
            signature, constants = {}, {}
            for parameter, value in zip(kernel.params, arguments, strict=True):
                is_one = ones_are_constants and type(value) is int and value == 1
                if parameter.is_constexpr or value is None or is_one:
                    signature[parameter.name], constants[parameter.name] = "constexpr", value
                else:
                    signature[parameter.name] = parameter.annotation_type or mangle_type(value)
            source = triton.compiler.ASTSource(kernel, signature, constants)
            options["debug"] = bool(kernel.debug)
            code = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options).asm
            compiled.append(Compiled(kernel.__name__, code["ptx"], *resources(code["cubin"])))

        monkeypatch.setattr(JITFunction, "run", compile_only)
        monkeypatch.setattr(kernels.triton.launch, "_binaries", {})
        monkeypatch.setattr(backend, "of", lambda device: Backend.TRITON)
        return compiled

    def resources(cubin):
        (path := tmp_path / "kernel.cubin").write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        report = subprocess.check_output(command, text=True)
        return map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())

    return start


def look_up(dtype, width=64, mode=SUM, batch_size=2, bag=4, is_weighted=False):
    marks = torch.zeros(geometry.allocate([9])[1], dtype=torch.uint8)
    buffers = marks, torch.zeros(1, 2, dtype=torch.int64)
    if dtype in PACKED:
        table, packed = marks.new_zeros(9 * 144), [PackedTable(0, 0, PACKED[dtype], 9, width, 144)]
    else:
        table, packed = torch.zeros(9, width, dtype=getattr(torch, dtype)), []
    lookup = NativeLookup([0, 0, 9], [0, 0, mode], 1, 1, (mode,), packed)
    ids, lengths = torch.zeros(batch_size * bag).long(), torch.full([batch_size], bag).int()
    if mode == UNPOOLED:
        lookup.sequences(buffers, [table], ids, [len(ids)])
    else:
        lookup.pooled(buffers, [table], ids, lengths, ids.float() if is_weighted else None)


def call_each_op():
    size = geometry.allocate([9])[1]
    marks, counts = torch.zeros(size, dtype=torch.uint8), torch.zeros(2, dtype=torch.int64)
    ids, table = torch.arange(3), torch.zeros(9, 4)
    capture.op(marks, counts, ids, torch.ones(1 << 18, dtype=torch.int32), [0, 0, 9], 1, "")
    capture.op(marks, counts, ids, torch.ones_like(ids), [0, 0, 9], 1, "")
    capture.run(marks, None, ids.int(), None, [0, 0, 9], 1, out_of_range_marks_row_0=True)
    bags.clamp_and_check(ids, 3)
    drain.op(marks, [9], ids, counts)
    rows.gather_op([table], [ids], [table[:3]])
    rows.patch_op([table[:, 1:].half()], [ids], [table[:3, 1:].half()])
    nonzero.rows([table])
    raw_ids.op(torch.zeros(9, 2, dtype=torch.int64), counts[:1], ids, ids)
    kernels.triton.launch.check_usable(marks.device)
    look_up("bfloat16", width=7, bag=1, is_weighted=True)
    look_up("int4", mode=UNPOOLED)


def assert_lean(kernel):
    assert kernel.registers <= MAX_REGISTERS, kernel.name
    assert kernel.stack_bytes == 0, kernel.name


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles_without_spills(arch, compile_for):
    compiled = compile_for(arch)
    call_each_op()
    modules = [
        getattr(kernels.triton, name) for name in kernels.triton.__all__ if name != "embedded"
    ]
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {kernel.name for kernel in compiled} == defined
    for kernel in compiled:
        assert_lean(kernel)


def test_a_capture_compiles_as_inductor_calls_it(compile_for, monkeypatch):
    """Inductor makes a constant of each size that is 1, whatever the kernel asks for."""
    compiled = compile_for(90, ones_are_constants=True)
    monkeypatch.setattr(kernels.triton.marks, "MAX_LENGTHS", 0)
    marks, one = torch.zeros(geometry.allocate([9])[1], dtype=torch.uint8), torch.tensor([1])
    for lengths in (one, None):
        capture.op(marks, one.new_zeros(2), one, lengths, [0, 0, 9], 1, "")
    assert [kernel.name for kernel in compiled] == ["offsets_kernel", *["capture_kernel"] * 2]


@pytest.mark.parametrize(
    ("dtype", "width", "batch_size", "bag"),
    [
        ("float32", 24, 2, 20),
        ("float32", 128, 10_000, 1),
        ("float16", 64, 2, 20),
        ("int8", 64, 2, 20),
        ("int4", 64, 2, 1),
    ],
)
def test_a_lookup_moves_whole_vectors_and_asserts_once(dtype, width, batch_size, bag, compile_for):
    compiled = compile_for(90)
    look_up(dtype, width, batch_size=batch_size, bag=bag)
    kernel = compiled[-1]
    assert_lean(kernel)
    assert "st.global.v4.b32" in kernel.ptx and "st.global.b32" not in kernel.ptx
    assert not re.search(r"ld\.global\.[bu](8|16)", kernel.ptx)
    assert dtype in PACKED or "ld.global.v4.b32" in kernel.ptx
    assert kernel.ptx.count("call.uni") == 1  # that of __assertfail
