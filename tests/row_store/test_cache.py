"""The cache and the pinned rows, against a dict. They need no server."""

import numpy as np
import pytest

from rowdelta import Position
from rowdelta.model.storage.packing import RowFormat
from rowdelta.row_store.cache import RowCache
from rowdelta.row_store.pinned import PinnedRows

SIZES = [300, -1, 41]
FORMAT = RowFormat(2, "float32", False)


def as_rows(values):
    return np.asarray(values, np.int64).view(np.uint8).reshape(-1, 8)


def serve(cache, truth, tables, ids):
    """Look rows up and fetch the rest. Return their values, and the number fetched."""
    places = ids.copy()
    rows, count, missing = cache.look_up(tables, places)
    is_own = np.isin(tables, [0, 2])
    assert count == len(set(zip(tables[is_own], ids[is_own], strict=True)))
    assert (places[~is_own] == ids[~is_own]).all()
    rows[missing[:, 0]] = fetched = as_rows([truth[table, row] for _, table, row in missing])
    cache.insert(cache.keys_of(missing[:, 1], missing[:, 2]), fetched)
    return rows[places[is_own]].view(np.int64).ravel().tolist(), len(missing)


@pytest.mark.parametrize("nbytes", [1, 1000, 10**6])
def test_a_cache_has_the_newest_value_of_what_it_holds(nbytes):
    rng, cache, misses = np.random.default_rng(0), RowCache(SIZES, 8, nbytes), 0
    truth = {(table, row): 1000 * table + row for table in (0, 2) for row in range(SIZES[table])}
    for step in range(60):
        tables = rng.integers(-1, 3, rng.integers(600))
        ids = rng.integers(300, size=len(tables)) % np.where(tables == 2, 41, 300)
        values, fetched = serve(cache, truth, tables, ids)
        assert values == [truth[key] for key in zip(tables, ids, strict=True) if key in truth]
        misses += fetched
        changed = rng.permutation(300)[:50]
        truth |= {(0, row): -step * row for row in changed}
        cache.overwrite(cache.keys_of(0, changed), as_rows(-step * changed))
    assert (misses == len(truth)) == (nbytes == 10**6)  # then each row is fetched once


def test_rows_in_demand_outlast_a_scan():
    cache, truth = RowCache([10_000], 8, 200 * 17), {(0, row): row for row in range(10_000)}
    hot, fetched = np.arange(0, 10_000, 200), []
    for start in range(0, 10_000, 100):
        fetched.append(serve(cache, truth, np.zeros(50, np.int64), hot)[1])
        serve(cache, truth, np.zeros(100, np.int64), np.arange(start, start + 100))
    assert fetched[0] == 50 and sum(fetched[50:]) < 50


def test_pinned_rows_are_those_changed_since_the_floor():
    rng, pins, truth, floor = np.random.default_rng(0), PinnedRows((Position("a", 1),)), {}, 1
    everything = np.arange(500)
    for seq in range(2, 300):
        pins = pins.at(Position("a", seq))
        for keys in np.split(rng.permutation(500)[: 2 * rng.integers(20)], 2):
            pins = pins.with_rows(FORMAT, keys, as_rows(1000 * seq + keys))
            truth |= dict.fromkeys(keys.tolist(), seq)
        floor = rng.integers(floor, seq + 1) if rng.random() < 0.05 else floor
        pins, matrix = pins.since(floor), np.zeros((500, 8), np.uint8)
        is_pinned = pins.copy_to(FORMAT, everything, matrix, everything)
        found = {key: matrix.view(np.int64)[key, 0] for key in everything[is_pinned]}
        assert found == {key: 1000 * at + key for key, at in truth.items() if at > floor}
        assert pins.num_rows <= 2 * len(found) and len(pins.runs.get(FORMAT, ())) < 8
