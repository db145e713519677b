import contextlib
import math
import random
import tempfile

import pytest
import torch

import rowdelta
from rowdelta.log.read.overlay import RowOverlay


@pytest.mark.parametrize("max_bytes", [0, 3000, math.inf])
@pytest.mark.parametrize("seed", range(4))
def test_the_newest_value_of_each_row_wins(seed, max_bytes):
    rng = random.Random(seed)

    def rows(ids):
        dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
        ids = torch.tensor(ids, dtype=torch.int64)
        return rowdelta.TableRows(
            ids, torch.randn(len(ids), 3).to(dtype), torch.randint_like(ids, 99)
        )

    def as_dict(fqn, rows):
        values = zip(rows.values.tolist(), rows.raw_ids.tolist(), strict=True)
        return {(fqn, i): value for i, value in zip(rows.ids.tolist(), values, strict=True)}

    order = rng.sample(range(40), 40) if seed % 2 else list(range(40))
    snapshot = [(fqn, rows(order[i : i + 15])) for fqn in "abc" for i in (0, 15, 30)]
    deltas = [(rng.choice("ab"), rows(rng.sample(range(40), rng.randrange(9)))) for _ in range(12)]
    expected, found = {}, {}
    for fqn, chunk in snapshot + deltas:
        expected |= as_dict(fqn, chunk)
    with contextlib.closing(RowOverlay(max_bytes)) as overlay:
        for fqn, chunk in reversed(deltas):
            overlay.add_older(fqn, chunk)
        for fqn, chunk in snapshot:
            found |= as_dict(fqn, overlay.overwrite(fqn, chunk))
    assert found == expected


def test_only_rows_beyond_the_limit_need_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    overlay, rows = RowOverlay(2000), rowdelta.TableRows(torch.arange(5), torch.ones(5, 2))
    for _ in range(3):
        overlay.add_older("a", rows)
    with pytest.raises(rowdelta.StreamError, match="TMPDIR"):
        overlay.add_older("b", rows)
