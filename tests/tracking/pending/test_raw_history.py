"""What a consumer has yet to read of a table's raw ids."""

import random

import numpy as np
import pytest

from rowdelta.kernels.sorted_pairs import Pairs
from rowdelta.tracking.pending import pair_runs
from rowdelta.tracking.pending.raw_history import RawIdEvents

pytestmark = pytest.mark.host_only("it has no tensor on a device")


def as_pairs(pairs):
    return Pairs(*np.array(pairs, np.int64).reshape(-1, 2).T)


def listed(raw_ids, rows):
    return list(zip(raw_ids.tolist(), rows.tolist(), strict=True))


def test_events_hold_what_a_set_and_a_list_would(monkeypatch):
    monkeypatch.setattr(pair_runs, "_SMALL", 0)
    rng, events = random.Random(0), RawIdEvents(400)
    seen, evicted, dropped = set(), [], 0
    for _ in range(120):
        batch = [(rng.randint(-90, 90) << 56, rng.randrange(4)) for _ in range(rng.randrange(20))]
        later = RawIdEvents(400).with_lookups(as_pairs(batch).distinct(), 1)
        events = events.followed_by(later.with_evictions(as_pairs(batch)))
        new, room = sorted(set(batch) - seen), 400 - len(seen)
        seen.update(new[:room])
        evicted += batch
        dropped += 1 + len(new[room:])
        raw = events.raw_ids()
        assert listed(raw.raw_ids, raw.rows) == sorted(seen)
        assert listed(raw.evicted_raw_ids, raw.evicted_rows) == evicted[:400]
        assert raw.dropped == dropped + len(evicted[400:])
        for vector in raw[:4]:  # they are the caller's
            vector.zero_()
    assert len(seen) == 400 and events.nbytes == 2 * 400 * 16


def test_no_addition_copies_more_than_a_part_of_what_is_unread(monkeypatch):
    monkeypatch.setattr(pair_runs, "_SMALL", 0)
    rng, events, copied = np.random.default_rng(0), RawIdEvents(8000), []
    for _ in range(400):
        batch = Pairs(*rng.integers(2**60, size=(2, 20))).distinct()
        before, events = events, events.with_lookups(batch, 0).with_evictions(batch)
        for old, new in [(before.seen, events.seen), (before.evictions, events.evictions)]:
            kept = set(map(id, old.runs))
            copied.append(sum(run.size for run in new.runs if id(run) not in kept))
            assert len(new.runs) <= 20
    assert events.seen.size == 8000 and max(copied) <= 1000 and np.mean(copied) < 10 * 20
