"""Random inputs for the capture kernels, and their answers in plain Python."""

import random

import numpy as np
import torch

from rowdelta.ops import geometry


def random_case(seed):
    rng = random.Random(seed)
    rows = [rng.choice([1, 7, 512, 513, 40_000]) for _ in range(rng.randint(1, 4))]
    bases, size = geometry.allocate(rows)
    num_keys, batch = rng.randint(1, 4), rng.choice([1, 3, 700])
    tables = [rng.randrange(len(rows)) for _ in range(rng.randint(1, 6))]
    routes = [n for t in tables for n in (rng.randrange(-1, num_keys), bases[t], rows[t])]
    lengths = [rng.choice([0, 1, 5]) for _ in range(num_keys * batch)]
    dtype = rng.choice([torch.int32, torch.int64])
    extremes = [-1, torch.iinfo(dtype).min, torch.iinfo(dtype).max, *rows]
    count = max(1, sum(lengths) + rng.choice([0, 0, 3, -3]))  # lengths may lie
    values = [
        rng.choice([rng.randrange(rng.choice(rows)), *extremes[:count]]) for _ in range(count)
    ]
    lengths = torch.tensor(lengths, dtype=rng.choice([torch.int32, torch.int64]))
    return size, torch.tensor(values, dtype=dtype), lengths, routes, num_keys


def expected(size, values, lengths, routes, num_keys):
    marks, counts = [0] * size, []
    ends = [0, *lengths.view(num_keys, -1).sum(1).cumsum(0).tolist()]
    for key, base, rows in zip(routes[::3], routes[1::3], routes[2::3], strict=True):
        ids = values.tolist()[ends[key] : ends[key + 1]] if key >= 0 else []
        for row in (i for i in ids if 0 <= i < rows):
            marks[base + row] = marks[geometry.summary_start(size) + (base + row) // 512] = 1
        counts.append([len(ids), sum(not 0 <= i < rows for i in ids)])
    return marks[:-1], counts


def check_kernel(kernel, seed, device="cpu"):
    size, values, lengths, routes, num_keys = case = random_case(seed)
    marks = torch.zeros(size, dtype=torch.uint8, device=device)
    counts = torch.zeros(len(routes) // 3, 2, dtype=torch.int64, device=device)
    table = np.array(routes).reshape(-1, 3)
    kernel(marks, counts, values.to(device), lengths.to(device), table, num_keys)
    assert (marks[:-1].tolist(), counts.tolist()) == expected(*case), seed
