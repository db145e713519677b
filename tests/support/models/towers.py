"""A model with two towers, and the bytes that a reader fetches of it."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection

from tests.support.models.batches import DIM, ROWS
from tests.support.models.recommenders import bag
from tests.support.stores import intercept

QUERY, ITEMS = "query.ebc.embedding_bags.t", "item.ebc.embedding_bags.t"


class Tower(nn.Module):
    def __init__(self, feature, rows=ROWS):
        super().__init__()
        self.ebc = EmbeddingBagCollection([bag("t", [feature], rows)])
        self.proj = nn.Linear(DIM, 4)

    def forward(self, features):
        return self.proj(self.ebc(features).values())


class TwoTowers(nn.Module):
    def __init__(self, items=ROWS):
        super().__init__()
        self.query, self.item = Tower("user"), Tower("item", items)
        self.proj = nn.Linear(DIM, 4)  # a name that each tower has too

    def forward(self, features):
        return torch.linalg.vecdot(self.query(features), self.item(features))


def fetched(monkeypatch, url):
    """A list that gets the name and the size of all that is read from now on."""
    reads = []

    def note(read, name, *_):
        data = read()
        reads.append((name, len(data)))
        return data

    intercept(monkeypatch, url, ["read", "read_at"], note)
    return reads


def data_bytes(reads):
    return sum(size for name, size in reads if name.startswith("data/"))
