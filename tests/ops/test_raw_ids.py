import pytest
import torch

from rowdelta.ops import raw_ids


@pytest.mark.parametrize("insert", [raw_ids.op, raw_ids.lower], ids=["numba", "aten"])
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
