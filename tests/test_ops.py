import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.ops import capture, cpu, geometry, lookup, raw_ids, rowset


def random_case(seed):
    rng = random.Random(seed)
    rows = [rng.choice([1, 7, 512, 513, 40_000]) for _ in range(rng.randint(1, 4))]
    bases, size = geometry.allocate(rows)
    num_keys, batch = rng.randint(1, 4), rng.choice([1, 3, 700])
    tables = [rng.randrange(len(rows)) for _ in range(rng.randint(1, 6))]
    routes = [n for t in tables for n in (rng.randrange(-1, num_keys), bases[t], rows[t])]
    lengths = [rng.choice([0, 1, 5]) for _ in range(num_keys * batch)]
    dtype = rng.choice([torch.int32, torch.int64])
    extremes = [-1, torch.iinfo(dtype).min, torch.iinfo(dtype).max, *rows]
    count = max(1, sum(lengths) + rng.choice([0, 0, 3, -3]))  # lengths may lie
    values = [
        rng.choice([rng.randrange(rng.choice(rows)), *extremes[:count]]) for _ in range(count)
    ]
    lengths = torch.tensor(lengths, dtype=rng.choice([torch.int32, torch.int64]))
    return size, torch.tensor(values, dtype=dtype), lengths, routes, num_keys


def expected(size, values, lengths, routes, num_keys):
    marks, counts = [0] * size, []
    ends = [0, *lengths.view(num_keys, -1).sum(1).cumsum(0).tolist()]
    for key, base, rows in zip(routes[::3], routes[1::3], routes[2::3], strict=True):
        ids = values.tolist()[ends[key] : ends[key + 1]] if key >= 0 else []
        for row in (i for i in ids if 0 <= i < rows):
            marks[base + row] = marks[geometry.summary_start(size) + (base + row) // 512] = 1
        counts.append([len(ids), sum(not 0 <= i < rows for i in ids)])
    return marks[:-1], counts


def check_kernel(kernel, seed, device="cpu"):
    size, values, lengths, routes, num_keys = case = random_case(seed)
    marks = torch.zeros(size, dtype=torch.uint8, device=device)
    counts = torch.zeros(len(routes) // 3, 2, dtype=torch.int64, device=device)
    table = np.array(routes).reshape(-1, 3)
    kernel(marks, counts, values.to(device), lengths.to(device), table, num_keys)
    assert (marks[:-1].tolist(), counts.tolist()) == expected(*case), seed


@pytest.mark.parametrize("kernel", [cpu.capture, capture.reference], ids=["fused", "aten"])
def test_kernel_matches_python(kernel):
    for seed in range(60):
        check_kernel(kernel, seed)


def test_triton_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    code = (
        "import sys; sys.modules['torchrec'] = None\n"  # the ops need no TorchRec
        "import test_ops; from rowdelta.ops import cuda\n"
        "for seed in range(25): test_ops.check_kernel(cuda.capture, seed)"
    )
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), env=env, check=True)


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


def test_the_fused_kernel_is_the_default():
    assert capture.kernel_for(torch.device("cpu")) is cpu.capture


def test_opcheck():
    size, values, lengths, routes, num_keys = random_case(3)
    marks = torch.zeros(size, dtype=torch.uint8)
    counts = torch.zeros(len(routes) // 3, 2, dtype=torch.int64)
    torch.library.opcheck(capture.op, (marks, counts, values, lengths, routes, num_keys, "{}"))

    weights = [torch.randn(9, 4, requires_grad=True), torch.randn(9, 2, requires_grad=True)]
    ids, bags = torch.tensor([1, 2, 3, 3, 8]), torch.tensor([2, 0, 1, 2])
    torch.library.opcheck(lookup.op, (weights, ids, bags, None, [0, 0, 1, 1, 1, 0, 1, 0, 0], 2))
    scales = torch.rand(5, requires_grad=True)
    torch.library.opcheck(lookup.op, (weights, ids, bags, scales, [0, 0, 0, 1, 1, 0], 2))

    pairs = torch.zeros(65, 2, dtype=torch.int64)
    torch.library.opcheck(raw_ids.op, (pairs, torch.zeros(1, dtype=torch.int64), ids, ids))


@pytest.mark.parametrize("weighted", [False, True])
def test_lookup_gradients_match_autograd(weighted):
    weights = [torch.randn(9, 4, requires_grad=True), torch.randn(9, 2, requires_grad=True)]
    scales = torch.rand(5, requires_grad=True) if weighted else None
    routes = [0, 0, 0 if weighted else lookup.MEAN, 1, 1, 0, 1, 0, 0]
    args = (weights, torch.tensor([1, 2, 3, 3, 8]), torch.tensor([2, 0, 1, 2]), scales, routes, 2)
    inputs, seed = [*weights, *([scales] if weighted else [])], torch.randn(2, 10)
    torch.testing.assert_close(
        torch.autograd.grad(lookup.op(*args), inputs, seed),
        torch.autograd.grad(lookup.lower(*args), inputs, seed),
    )


@pytest.mark.parametrize("route", [[0, 0, 513], [0, -1, 5], [1, 0, 5], [0, 0]])
def test_routes_that_leave_the_buffer_are_refused(route):
    marks = torch.zeros(geometry.allocate([5])[1], dtype=torch.uint8)
    with pytest.raises(ArgumentError, match="route"):
        capture.op(marks, torch.zeros(1, 2).long(), torch.tensor([1]), None, route, 1, "")


@pytest.mark.parametrize("drain", [rowset.drain, rowset.drain_reference])
def test_drain_loses_nothing_beside_capturing_threads(drain):
    rows = 300_000
    (_, base), size = geometry.allocate([5, rows])
    marks, counts = torch.zeros(size, dtype=torch.uint8), torch.zeros(1, 2, dtype=torch.int64)
    ids = torch.randperm(rows)[: rows - 1000]

    def serve(part):
        for batch in part.split(100):
            capture.op(marks, counts, batch, None, [0, base, rows], 1, "")

    threads = [threading.Thread(target=serve, args=(part,)) for part in ids.chunk(2)]
    for thread in threads:
        thread.start()
    found = rowset.RowSet(rows)
    while any(thread.is_alive() for thread in threads):
        drain(marks, base, rows, [found])
    drain(marks, base, rows, [found])
    assert found.ids(clear=True).tolist() == sorted(ids.tolist())
    assert counts.tolist() == [[len(ids), 0]]
    assert not marks[: base + rows].any() and not len(found.ids())


@pytest.mark.parametrize("rows", [0, 1, 63, 64, 65, 4096, 4097, 70_001])
def test_a_row_set_agrees_with_a_python_set(rows):
    rng = random.Random(rows)
    (_, base), size = geometry.allocate([5, rows])
    marks, counts = torch.zeros(size, dtype=torch.uint8), torch.zeros(1, 2, dtype=torch.int64)
    found, expected = rowset.RowSet(rows), set()
    for _ in range(40):
        count = int(rows * rng.choice([0, 0.001, 0.05, 0.5])) + bool(rows)
        ids = rng.choices(range(rows), k=count) if rng.random() < 0.9 else list(range(rows))
        batch = torch.tensor(ids, dtype=torch.int64)
        if rng.random() < 0.5:
            assert sorted(found.add(batch.numpy()).tolist()) == sorted(set(ids) - expected)
        else:
            capture.op(marks, counts, batch, None, [0, base, rows], 1, "")
            rowset.drain(marks, base, rows, [found])
            assert not marks.any()
        expected |= set(ids)
        clear = rng.random() < 0.6
        assert found.ids(clear).tolist() == sorted(expected)
        expected = set() if clear else expected


@pytest.mark.parametrize("rows", [1, 513, 4097])
def test_a_row_set_has_room_for_the_whole_blocks_that_a_drain_reads(rows):
    padded = geometry.num_blocks(rows) * geometry.BLOCK
    assert rowset.RowSet(rows).nbytes == rowset.RowSet(padded).nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [1, 3, 16, 200])
def test_nonzero_rows(dtype, dim):
    matrix, rows = torch.zeros(1001, dim, dtype=dtype), [0, 17, 18, 999, 1000]
    for row in rows:
        matrix[row, row % dim] = float("nan") if row == 17 else 0.01
    assert rowset.nonzero_rows(matrix).tolist() == rows


@pytest.mark.parametrize("insert", [raw_ids.op, raw_ids.lower], ids=["fused", "aten"])
def test_raw_id_set_keeps_pairs_and_counts_overflow(insert):
    pairs, dropped = torch.zeros(4097, 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    raw = torch.cat(
        [torch.randint(-(2**62), 2**62, (900,)), torch.tensor([0, -(2**63), 2**63 - 1])]
    )
    raw, rows = raw.repeat(2), torch.randint(3, (2 * len(raw),))
    insert(pairs, dropped, raw, rows)
    found, lost = raw_ids.drain(pairs, dropped)
    assert sorted(map(tuple, found.tolist())) == sorted(
        set(zip(raw.tolist(), rows.tolist(), strict=True))
    )
    assert lost == 0

    insert(pairs, dropped, torch.arange(10_000), torch.zeros(10_000).long())
    found, lost = raw_ids.drain(pairs, dropped)
    assert len(found) <= 4096 and len(found) + lost == 10_000
