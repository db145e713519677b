import random

import numpy as np
import pytest

from rowdelta.kernels import geometry
from rowdelta.kernels.rowset import RowSet


@pytest.mark.parametrize("rows", [0, 1, 63, 64, 65, 4096, 4097, 70_001])
def test_a_row_set_agrees_with_a_python_set(rows):
    rng = random.Random(rows)
    found, expected = RowSet(rows), set()
    for _ in range(60):
        count = int(rows * rng.choice([0, 0.001, 0.05, 0.5])) + bool(rows)
        ids = rng.choices(range(rows), k=count) if rng.random() < 0.9 else list(range(rows))
        batch, method = np.array(ids, np.int64), rng.choice(["add", "add_new", "adopt"])
        if method == "add_new":
            assert sorted(found.add_new(batch).tolist()) == sorted(set(ids) - expected)
        elif method == "adopt":
            found.adopt(np.unique(batch))
        else:
            found.add(batch)
        expected |= set(ids)
        assert found.ids().tolist() == sorted(expected)
        if rng.random() < 0.6:
            found.clear()
            expected.clear()


@pytest.mark.parametrize("rows", [1, 513, 4097])
def test_a_row_set_has_room_for_the_whole_blocks_that_a_drain_reads(rows):
    padded = geometry.num_blocks(rows) * geometry.BLOCK
    assert RowSet(rows).nbytes == RowSet(padded).nbytes
