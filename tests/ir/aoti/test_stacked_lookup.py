"""The lookup that a package is compiled from, run as the plain aten that it is."""

import random

import pytest
import torch
from torch.nn import functional

from rowdelta.ir.aoti import stacked_lookup


def stacked_tables(shapes):
    stacks = {dim: torch.randn(100, dim) for _, dim in shapes}
    slices, used = {}, dict.fromkeys(stacks, 0)
    for rows, dim in shapes:
        table = stacks[dim][used[dim] : used[dim] + rows]
        slices[id(table)] = stacked_lookup.TableSlice(table, stacks[dim], used[dim])
        used[dim] += rows
    return [one.table for one in slices.values()], stacked_lookup.lowering(slices)


@pytest.mark.parametrize("seed", range(20))
def test_it_pools_as_a_table_by_itself_does(seed):
    rng = random.Random(seed)
    tables, pool = stacked_tables([(rng.randint(5, 20), rng.choice([3, 8])) for _ in range(4)])
    num_keys, batch, weighted = rng.randint(1, 4), rng.randint(1, 3), seed % 2
    lookups = [
        (rng.randrange(num_keys), rng.randrange(4), 0 if weighted else rng.randrange(2))
        for _ in range(rng.randint(1, 6))
    ]
    lengths = torch.randint(3, (num_keys, batch), dtype=torch.int32)
    values = torch.randint(5, (lengths.sum().item(),), dtype=torch.int32)
    scales, sizes = torch.rand(len(values)), lengths.sum(1).tolist()
    expected = [
        functional.embedding_bag(
            values.split(sizes)[key].long(),
            tables[table],
            lengths[key].cumsum(0) - lengths[key],
            mode=["sum", "mean"][mode],
            per_sample_weights=scales.split(sizes)[key] if weighted else None,
        )
        for key, table, mode in lookups
    ]
    flat = [number for lookup in lookups for number in lookup]
    pooled = pool(tables, values, lengths.view(-1), scales if weighted else None, flat, num_keys)
    torch.testing.assert_close(pooled, torch.cat(expected, dim=1))


@pytest.mark.host_only("a GPU clamps lengths, and cannot recover from a bad id")
@pytest.mark.parametrize(
    ("values", "lengths", "fault"),
    [([5, 0], [1, 1], "range"), ([0, -1], [1, 1], "range"), ([0, 0], [3, -1], "lengths")],
)
def test_no_id_reaches_a_neighbouring_table(values, lengths, fault):
    tables, pool = stacked_tables([(5, 3), (9, 3)])
    with pytest.raises(RuntimeError, match=fault):
        pool(tables, torch.tensor(values), torch.tensor(lengths), None, [0, 0, 0, 1, 1, 0], 2)
