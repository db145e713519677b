"""The quick way in takes only what the thorough one takes, and gives the graph the same inputs."""

import random

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

import rowdelta
from rowdelta.errors import ArgumentError
from tests.support.models.batches import FEATURES, kjt, random_bags
from tests.support.models.recommenders import collection

pytestmark = pytest.mark.host_only("only requests on the CPU are plain")


class Ranker(nn.Module):
    def __init__(self, weighted):
        super().__init__()
        self.tables = collection(is_weighted=weighted)

    def forward(self, batch, scale=2):
        return torch.cat([batch["dense"], self.tables(batch["ids"]).values()], dim=1) * scale


def request(seed, weighted):
    bags = random_bags(seed, batch=seed % 3 + 2)
    return {"dense": torch.rand(seed % 3 + 2, 2), "ids": kjt(bags, weighted=weighted)}


TENSOR_CHANGES = [
    lambda t: None,
    lambda t: t.tolist(),
    lambda t: t[1:],
    lambda t: t[:0],
    lambda t: t[None],
    lambda t: t + 1,
    lambda t: -t,
    lambda t: t.flip(0),
    lambda t: t.int(),
    lambda t: t.double(),
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    lambda t: t.repeat_interleave(2, 0)[::2],
]
FIELD_CHANGES = [
    ("_keys", FEATURES[::-1]),
    ("_keys", FEATURES[:2]),
    ("_stride", 3),
    ("_stride_per_key", [3, 3, 3]),
    ("_length_per_key", [1, 1, 1]),
    ("_offset_per_key", [0, 1, 2, 3]),
    ("_stride_per_key_per_rank", torch.tensor([[1], [2], [3]])),
    ("_inverse_indices", (FEATURES, torch.zeros(3, 2, dtype=torch.int64))),
    ("_weights", torch.ones(3)),
]


def damage(batch, rng):
    features, choice = batch["ids"], rng.random()
    for fill_cache in (features.offsets, features.sync, features.stride_per_key):
        if rng.random() < 0.3:
            fill_cache()
    field = rng.choice(["_values", "_weights", "_lengths", "_offsets"])
    if choice < 0.5 and getattr(features, field) is not None:
        setattr(features, field, rng.choice(TENSOR_CHANGES)(getattr(features, field)))
    elif choice < 0.7:
        setattr(features, *rng.choice(FIELD_CHANGES))
    elif choice < 0.85:
        batch["dense"] = rng.choice(TENSOR_CHANGES)(batch["dense"])


@pytest.mark.parametrize("weighted", [False, True])
def test_both_ways_agree(weighted):
    program = rowdelta.load(
        rowdelta.export(Ranker(weighted), (request(0, weighted),), {"scale": 2})
    )
    runner, taken, refused = program._runner, 0, 0
    for seed in range(1500):
        rng, batch = random.Random(seed), request(seed, weighted)
        damage(batch, rng)
        scale = rng.choice([2] * 9 + [3])
        args, kwargs = rng.choice([((batch, scale), {}), ((), {"scale": scale, "batch": batch})])
        quick = runner.fast_path.leaves(args, kwargs)
        try:
            thorough = runner.signature.flatten(args, kwargs).leaves
        except ArgumentError:
            assert quick is None, seed
            refused += 1
            continue
        if quick is not None:
            assert list(map(id, quick)) == list(map(id, thorough)), seed
            taken += 1
    assert taken > 200 and refused > 500


def test_what_torchrec_has_cached_leaves_a_request_plain():
    program = rowdelta.load(rowdelta.export(Ranker(False), (request(0, False),)))
    batch = request(1, False)
    features: KeyedJaggedTensor = batch["ids"]
    features.to_dict(), features.offsets(), features.stride_per_key()
    assert program._runner.fast_path.leaves((batch,), {}) is not None
