"""Random collections and batches for the lookup kernels, checked against torch's own modules."""

import random
from typing import NamedTuple

import torch
from torch.nn import functional

from rowdelta.kernels import geometry
from rowdelta.kernels.lookup_plan import MEAN, SUM
from rowdelta.ops import lookup, tracked_lookup
from tests.support.models.kernels import expected

EVERY_WIDTH = (1, 3, 4, 7, 8, 12, 16, 20, 32, 48, 64, 100, 128, 200)


class Kind(NamedTuple):
    """A CPU compiles its loop again for each of these, so tests keep to a few."""

    widths: tuple = (20,)
    dtypes: tuple = (torch.float32,)
    id_dtype: torch.dtype = torch.int64
    weighted: bool = False


ALL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
KINDS = [Kind(EVERY_WIDTH), Kind(dtypes=ALL_DTYPES), Kind((20,), ALL_DTYPES, torch.int32, True)]


class Case:
    """Tables that share keys, keys that share tables, and a key that nothing reads."""

    def __init__(self, seed, kind, device="cpu", batch=None, one_width=False):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.device, self.num_keys = device, rng.randint(1, 4)
        rows = [rng.choice([9, 513, 2000]) for _ in range(rng.randint(1, 4))]
        widths = [rng.choice(kind.widths) for _ in rows]
        if one_width:
            widths = widths[:1] * len(rows)
        self.weights = []
        for height, width in zip(rows, widths, strict=True):  # at odd addresses, with gaps
            wide = torch.randn(height, width + 3, generator=generator).to(rng.choice(kind.dtypes))
            wide[0] = -0.0
            self.weights.append(wide.to(device)[:, 1 : width + 1])

        bases, size = geometry.allocate(rows)
        self.lookups, self.routes = [], []
        for _ in range(rng.randint(1, 5)):
            key, table = rng.randrange(self.num_keys), rng.randrange(len(rows))
            self.lookups += [key, table, SUM if kind.weighted else rng.choice([SUM, MEAN])]
            if rng.random() < 0.9:  # or else it is not tracked
                self.routes += [key, bases[table], rows[table]]
        self.marks = torch.zeros(size, dtype=torch.uint8, device=device)
        self.counts = torch.zeros(len(self.routes) // 3, 2, dtype=torch.int64, device=device)

        batch = batch or rng.choice([1, 3, 19])
        lengths = [rng.choice([0, 1, 1, 2, 7]) for _ in range(self.num_keys * batch)]
        values = torch.randint(min(rows), (sum(lengths),), generator=generator)
        self.values = values.to(kind.id_dtype).to(device)
        self.lengths = torch.tensor(lengths, dtype=rng.choice([torch.int32, torch.int64])).to(
            device
        )
        self.scales = None
        if kind.weighted:
            self.scales = torch.randn(len(values), generator=generator).to(device)

    def sizes(self):
        return self.lengths.view(self.num_keys, -1).sum(1).tolist()

    def pooling_arguments(self):
        batch = (self.values, self.lengths, self.scales, self.routes, self.lookups, self.num_keys)
        return self.marks, self.counts, self.weights, *batch

    def sequence_arguments(self):
        pairs = [n for at, n in enumerate(self.lookups) if at % 3 < 2]
        return self.marks, self.counts, self.weights, self.values, self.sizes(), self.routes, pairs

    def pooled_by_torch(self):
        ids, blocks = self.values.split(self.sizes()), []
        for key, table, mode in lookup.triples(self.lookups):
            weight, lengths = self.weights[table].contiguous(), self.lengths.view(self.num_keys, -1)
            scales = None
            if self.scales is not None:
                scales = self.scales.split(self.sizes())[key].to(weight.dtype)
            offsets = (lengths[key].cumsum(0) - lengths[key]).to(self.values.dtype)
            name = "mean" if mode == MEAN else "sum"
            blocks.append(
                functional.embedding_bag(
                    ids[key], weight, offsets, mode=name, per_sample_weights=scales
                )
            )
        return torch.cat([block.float() for block in blocks], dim=1)

    def check_captured(self):
        """Exactly once. It then starts afresh."""
        batch = (self.values, self.lengths, self.routes, self.num_keys)
        marks, counts = expected(len(self.marks), *batch, False)
        assert self.marks[:-1].tolist() == marks and self.counts.tolist() == counts
        self.marks.zero_(), self.counts.zero_()


def same_bits(left, right):
    return torch.equal(left.view(torch.int32), right.view(torch.int32))


def check_pooling(case, exact):
    """Triton rounds as CUDA does, which is not as the CPU under its interpreter does."""
    _, _, weights, values, lengths, scales, _, lookups, num_keys = case.pooling_arguments()
    alone = lookup.op(weights, values, lengths, scales, lookups, num_keys)
    pooled, wanted = tracked_lookup.pooling_op(*case.pooling_arguments()), case.pooled_by_torch()
    case.check_captured()
    assert same_bits(pooled, alone)
    if exact:
        assert same_bits(pooled, wanted)
    else:
        step = max(torch.finfo(weight.dtype).eps for weight in weights)
        torch.testing.assert_close(pooled, wanted, rtol=2 * step, atol=16 * step)


def check_sequences(case):
    found, ids = (
        tracked_lookup.sequences_op(*case.sequence_arguments()),
        case.values.split(case.sizes()),
    )
    case.check_captured()
    wanted = [case.weights[table][ids[key]] for key, table, _ in lookup.triples(case.lookups)]
    assert same_bits(found, torch.cat([rows.float().flatten() for rows in wanted]))


def check_lookups(seeds, device, exact):
    for seed in seeds:
        kind = KINDS[seed % len(KINDS)]
        check_pooling(Case(seed, kind, device), exact)
        if not kind.weighted:
            check_sequences(Case(seed, kind, device, one_width=True))


def check_clamping(device):
    """Off the CPU, malformed lengths are counted, and captured as the capture op does."""
    for seed, change in enumerate([-9, -1, 2**31 - 9]):
        case = Case(seed, Kind(), device, batch=19)
        case.lengths[case.lengths.argmax()] += change
        pooled = tracked_lookup.pooling_op(*case.pooling_arguments())
        case.counts[:, 1] -= 1
        case.check_captured()
        assert pooled.is_cpu or pooled.isnan().all()  # a CPU only stands in for a device here
