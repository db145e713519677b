"""Random inputs for the ops, and their answers in plain Python.

Each check takes a seed and a device, and runs whichever kernels ``backend.of`` picks there.
"""

import random

import torch

from rowdelta.kernels import geometry, nonzero, transfer
from rowdelta.ops import capture, drain, raw_ids, rows

INDEX_TYPES = [torch.int32, torch.int64]


def random_case(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 7, 512, 513, 40_000]) for _ in range(rng.randint(1, 4))]
    bases, size = geometry.allocate(sizes)
    num_keys, batch = rng.randint(1, 4), rng.choice([1, 3, 700])
    tables = [rng.randrange(len(sizes)) for _ in range(rng.randint(1, 6))]
    routes = [n for t in tables for n in (rng.randrange(-1, num_keys), bases[t], sizes[t])]
    lengths = [rng.choice([0, 1, 5]) for _ in range(num_keys * batch)]
    dtype, lengths_dtype = rng.choice(INDEX_TYPES), rng.choice(INDEX_TYPES)
    extremes = [-1, torch.iinfo(dtype).min, torch.iinfo(dtype).max, *sizes]
    count = max(1, sum(lengths) + rng.choice([0, 0, 3, -3]))  # lengths may lie
    if rng.random() < 0.3:
        limits = torch.iinfo(lengths_dtype)
        lengths[rng.randrange(len(lengths))] = rng.choice([-1, -5, 10**7, limits.min, limits.max])
    values = [
        rng.choice([rng.randrange(rng.choice(sizes)), *extremes[:count]]) for _ in range(count)
    ]
    lengths = torch.tensor(lengths, dtype=lengths_dtype)
    return size, torch.tensor(values, dtype=dtype), lengths, routes, num_keys


def expected(size, values, lengths, routes, num_keys, out_of_range_marks_row_0):
    marks, counts, values = [0] * size, [], values.tolist()
    ends = [0]
    for bags in lengths.view(num_keys, -1).tolist():
        ends.append(ends[-1] + sum(max(0, length) for length in bags))
    for key, base, num_rows in zip(routes[::3], routes[1::3], routes[2::3], strict=True):
        ids = values[ends[key] : ends[key + 1]] if key >= 0 else []
        in_range = [i for i in ids if 0 <= i < num_rows]
        strays = len(ids) - len(in_range)
        for row in in_range + [0] * (out_of_range_marks_row_0 and strays > 0):
            marks[base + row] = marks[geometry.summary_start(size) + (base + row) // 512] = 1
        counts.append([len(ids), strays])
    return marks[:-1], counts


def check_capture(seed, device, counts_malformed):
    size, values, lengths, routes, num_keys = case = random_case(seed)
    out_of_range_marks_row_0 = seed % 3 == 0
    marks = torch.zeros(size, dtype=torch.uint8, device=device)
    counts = torch.zeros(len(routes) // 3, 2, dtype=torch.int64, device=device)
    # The ids lie between others, which a kernel that left them would mark.
    padded = torch.nn.functional.pad(values, (5, 5), value=0).to(device)
    batch = (padded[5:-5], lengths.to(device), routes, num_keys)
    want_marks, want_counts = expected(*case, out_of_range_marks_row_0)
    if out_of_range_marks_row_0:
        capture.run(marks, None, *batch, out_of_range_marks_row_0=True)
    else:
        capture.op(marks, counts, *batch, "")
        is_malformed = min(lengths.tolist()) < 0 or sum(lengths.tolist()) != len(values)
        extra = int(counts_malformed and is_malformed)
        assert counts.tolist() == [[seen, strays + extra] for seen, strays in want_counts], seed
    assert marks[:-1].tolist() == want_marks, seed

    marks.zero_()
    plain = [n for route in range(0, len(routes), 3) for n in (0, *routes[route + 1 : route + 3])]
    capture.run(marks, None, batch[0], None, plain, 1)
    one_bag = torch.tensor([len(values)])
    assert marks[:-1].tolist() == expected(size, values, one_bag, plain, 1, False)[0], seed


def check_drain(seed, device):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 63, 512, 513, 9000]) for _ in range(rng.randint(1, 5))]
    bases, size = geometry.allocate(sizes)
    marks = torch.zeros(size, dtype=torch.uint8, device=device)
    pending = []
    for base, num_rows in zip(bases, sizes, strict=True):
        ids = rng.sample(range(num_rows), int(num_rows * rng.choice([0, 0.002, 0.3, 1])))
        capture.run(marks, None, torch.tensor(ids).long().to(device), None, [0, base, num_rows], 1)
        pending.append(set(ids))

    total = sum(map(len, pending))
    for capacity in (0, rng.randint(0, total), total + 3, 5):
        ids = torch.full([capacity], 7, device=device)
        counts = torch.full([len(sizes) + 1], 7, device=device)
        drain.op(marks, sizes, ids, counts)
        *moved, left = counts.tolist()
        assert (sum(moved), left) == (min(capacity, total), max(0, total - capacity)), seed
        for its_ids, waiting in zip(ids[: sum(moved)].split(moved), pending, strict=True):
            assert its_ids.tolist() == sorted(waiting.intersection(its_ids.tolist())), seed
            waiting.difference_update(its_ids.tolist())
        total = left
        still_set = marks[: geometry.summary_start(size)].cpu().nonzero().view(-1).tolist()
        assert still_set == sorted(
            base + row for base, waiting in zip(bases, pending, strict=True) for row in waiting
        ), seed
    assert total == 0


def random_matrix(rng, height, width, dtype, device):
    """In one piece, a part of a wider one, or transposed."""
    layout = rng.choice(["whole", "whole", "part", "transposed"])
    if layout == "transposed":
        return torch.randint(100, (width, height)).to(device, dtype).t()
    margin = rng.choice([1, 8]) * (layout == "part")
    return torch.randint(100, (height, margin + width)).to(device, dtype)[:, margin:]


def random_tables(seed, device):
    rng, weights, ids, values = random.Random(seed), [], [], []
    dtypes = rng.sample([torch.float32, torch.float16, torch.bfloat16, torch.uint8], 1 + seed % 2)
    for _ in range(rng.randint(1, 5)):
        height, width = rng.choice([0, 1, 9, 600]), rng.choice([1, 3, 16, 130])
        dtype = rng.choice(dtypes)
        chosen = rng.sample(range(height), rng.choice([0, height // 3, height]))
        chosen += rng.sample([-1, height, 2**62, -(2**63)], rng.choice([0, 0, 2]))
        rng.shuffle(chosen)
        weights.append(random_matrix(rng, height, width, dtype, device))
        ids.append(torch.tensor(chosen, dtype=torch.int64).to(device))
        values.append(random_matrix(rng, len(chosen), width, dtype, device))
    return weights, ids, values


def check_gather(seed, device):
    weights, ids, values = random_tables(seed, device)
    rows.gather_op(weights, ids, values)
    for weight, its_ids, got in zip(weights, ids, values, strict=True):
        table, zeros = dict(enumerate(weight.tolist())), [0] * weight.shape[1]
        assert got.tolist() == [table.get(row, zeros) for row in its_ids.tolist()], seed


def check_patch(seed, device):
    weights, ids, values = random_tables(seed, device)
    before = [weight.tolist() for weight in weights]
    rows.patch_op(weights, ids, values)
    for weight, old, its_ids, new in zip(weights, before, ids, values, strict=True):
        written = dict(zip(its_ids.tolist(), new.tolist(), strict=True))
        assert weight.tolist() == [written.get(i, row) for i, row in enumerate(old)], seed


def check_nonzero_rows(seed, device):
    rng, matrices, wanted = random.Random(seed), [], []
    for _ in range(rng.randint(1, 4)):
        height, width = rng.choice([1, 70, 300]), rng.choice([1, 3, 16, 200])
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        matrix = torch.zeros(height, width, dtype=dtype)
        wanted.append(sorted(rng.sample(range(height), rng.choice([0, 1, height // 2]))))
        for row in wanted[-1]:
            matrix[row, rng.randrange(width)] = rng.choice([0.01, -3, float("nan")])
        matrices.append(matrix.to(device))
    found = [[row for row in ids.tolist() if row >= 0] for ids in nonzero.rows(matrices)]
    assert found == wanted, seed


def check_raw_ids(seed, device):
    rng = random.Random(seed)
    pairs = torch.zeros(513, 2, dtype=torch.int64, device=device)
    dropped = torch.zeros(1, dtype=torch.int64, device=device)

    def insert_and_drain(raw, its_rows):
        raw_ids.op(pairs, dropped, torch.tensor(raw).to(device), torch.tensor(its_rows).to(device))
        found, lost = transfer.run(raw_ids.drain(pairs, dropped))
        return sorted(map(tuple, found.tolist())), lost

    known = [0, -(2**63), 2**63 - 1, *(rng.randrange(-(2**62), 2**62) for _ in range(40))]
    for count in (1, 700):
        raw, its_rows = rng.choices(known, k=count), rng.choices(range(-1, 3), k=count)
        wanted = sorted({pair for pair in zip(raw, its_rows, strict=True) if pair[1] >= 0})
        assert insert_and_drain(raw, its_rows) == (wanted, 0), seed
    found, lost = insert_and_drain(list(range(1000)), [0] * 1000)
    assert 400 < len(set(found)) == len(found) <= 512 and len(found) + lost == 1000, seed


def check_all(seeds, device, counts_malformed=True):
    for seed in seeds:
        check_capture(seed, device, counts_malformed)
        for check in (check_drain, check_gather, check_patch, check_nonzero_rows, check_raw_ids):
            check(seed, device)
