import threading

import pytest
import torch

from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend, geometry
from rowdelta.kernels.backend import Backend
from rowdelta.ops import capture, drain


@pytest.mark.parametrize("kind", [Backend.NUMBA, Backend.ATEN])
def test_drain_loses_nothing_beside_capturing_threads(kind, monkeypatch):
    drainer = threading.get_ident()
    monkeypatch.setattr(
        backend, "of", lambda _: kind if threading.get_ident() == drainer else Backend.NUMBA
    )
    rows = 300_000
    (_, base), size = geometry.allocate([5, rows])
    marks, counts = torch.zeros(size, dtype=torch.uint8), torch.zeros(1, 2, dtype=torch.int64)
    ids, found = torch.randperm(rows)[: rows - 1000], []

    def serve(part):
        for batch in part.split(100):
            capture.op(marks, counts, batch, None, [0, base, rows], 1, "")

    def take(room):
        taken, moved = torch.empty(room, dtype=torch.int64), torch.empty(3, dtype=torch.int64)
        drain.op(marks, [5, rows], taken, moved)
        found.extend(taken[: moved[1]].tolist())

    threads = [threading.Thread(target=serve, args=(part,)) for part in ids.chunk(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        take(500)
    take(rows)
    assert sorted(found) == sorted(ids.tolist())
    assert counts.tolist() == [[len(ids), 0]] and not marks[: base + rows].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [5, 513]}, "do not have 1027 bytes"),
        ({"rows": [-1, 1024]}, "do not have 1027 bytes"),
        ({"marks": torch.zeros(1027)}, "uint8"),
        ({"ids": torch.zeros(4, dtype=torch.int32)}, "ids must be contiguous int64"),
        ({"ids": torch.zeros(8, dtype=torch.int64)[::2]}, "ids must be contiguous int64"),
        ({"counts": torch.zeros(2, dtype=torch.int64)}, "3 entries"),
    ],
)
def test_buffers_that_do_not_fit_are_refused(change, message):
    arguments = {
        "marks": torch.zeros(1027, dtype=torch.uint8),
        "rows": [5, 512],
        "ids": torch.zeros(4, dtype=torch.int64),
        "counts": torch.zeros(3, dtype=torch.int64),
    }
    with pytest.raises(ArgumentError, match=message):
        drain.op(**arguments | change)
