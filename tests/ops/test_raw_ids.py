"""A drain that follows the log of inserts finds what a scan of the set would."""

import random

import pytest
import torch

from rowdelta.kernels import nonzero, transfer
from rowdelta.ops import raw_ids


@pytest.mark.parametrize("seed", range(4))
def test_a_logged_drain_empties_the_set(seed, monkeypatch):
    scans, positions = [], nonzero.positions
    monkeypatch.setattr(nonzero, "positions", lambda mask: scans.append(1) or positions(mask))
    monkeypatch.setattr(raw_ids, "_SLOTS_PER_INSERT", 3)  # so that pairs collide
    rng, unread = random.Random(seed), set()
    known = [-(2**63), 2**63 - 1, *(rng.randrange(-(2**63), 2**63) for _ in range(100))]
    pairs, dropped = torch.zeros(257, 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)

    def insert(count, op=raw_ids.op):
        new = [(rng.choice(known), rng.randrange(-1, 2)) for _ in range(count)]
        op(pairs, dropped, *torch.tensor(new).T)
        unread.update(pair for pair in new if pair[1] >= 0)

    def insert_meanwhile():
        yield []
        insert(20)

    def drain(*beside):
        task = raw_ids.drain(pairs, dropped, logs_inserts=True)
        *_, (found, lost) = transfer.run(transfer.together([*beside, task]))
        assert not lost
        return set(map(tuple, found.tolist()))

    for _ in range(60):
        insert(rng.choice([1, 30, 70, 100]))
        if rng.random() < 0.2:
            insert(5, raw_ids.lower)
        found = drain(insert_meanwhile()) if rng.random() < 0.2 else set()
        assert found | drain() == unread
        assert not pairs[:-1, 1].any()
        unread.clear()
    assert 10 < len(scans) < 55
