"""Batches of ids, as plain lists and as TorchRec takes them."""

import random

import torch
from torchrec import (
    KeyedJaggedTensor,
)

ROWS, DIM = 50, 8
FEATURES = ["user", "item", "history"]


def kjt(bags, dtype=torch.int64, weighted=False, offsets=False):
    """From {feature: [[ids of one example], ...]}."""
    values = torch.tensor([i for f in bags.values() for ids in f for i in ids], dtype=dtype)
    lengths = torch.tensor([len(ids) for f in bags.values() for ids in f], dtype=dtype)
    weights = 1 + values.float() / 10 if weighted else None
    if offsets:
        bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0).to(dtype)])
        return KeyedJaggedTensor(list(bags), values, weights, offsets=bounds)
    return KeyedJaggedTensor(list(bags), values, weights, lengths)


def one(user=(), item=(), history=()):
    """A batch of one example."""
    return kjt({"user": [user], "item": [item], "history": [history]})


def random_bags(seed, batch=4, most=3, rows=ROWS, features=FEATURES):
    rng = random.Random(seed)
    return {
        name: [[rng.randrange(rows) for _ in range(rng.randint(0, most))] for _ in range(batch)]
        for name in features
    }


def request(seed, batch=4, most=3):
    """The inputs of any of MODELS, and the bags in them."""
    bags = random_bags(seed, batch, most)
    dense = torch.rand(batch, 2, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (dense.to(torch.get_default_device()), kjt(bags)), bags
