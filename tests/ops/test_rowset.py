import random
import threading

import pytest
import torch

from rowdelta.ops import capture, geometry, rowset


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
    assert found.ids().tolist() == sorted(ids.tolist())
    found.clear()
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
        assert found.ids().tolist() == sorted(expected)
        if rng.random() < 0.6:
            found.clear()
            expected.clear()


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
