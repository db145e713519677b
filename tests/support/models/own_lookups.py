"""Tables whose own code decides which rows are read, and the rows that each reads for some ids."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import embedding as gather
from torch.nn.utils import parametrizations

ROWS, DIM = 50, 4


def matrix(rows=ROWS):
    return nn.Parameter(torch.randn(rows, DIM))


class Shifted(nn.Embedding):
    def forward(self, ids, shift=2):
        return super().forward(ids + shift) * 4.0


class TwiceHashed(nn.EmbeddingBag):
    def forward(self, ids):
        return super().forward(torch.stack([ids * 7 % ROWS, ids * 3 % ROWS], 1))


class Indexed(nn.Embedding):
    def forward(self, ids):
        return self.weight[-ids - 1] + self.weight.index_select(0, ids)


class QuotientRemainder(nn.Module):
    """Has two tables, and a matrix that is none."""

    def __init__(self, max_norm=None):
        super().__init__()
        self.quotients, self.remainders, self.mix = matrix(13), matrix(4), matrix(DIM)
        self.max_norm, self.collisions, self.scale = max_norm, np.int64(4), np.float32(1)

    def forward(self, ids):
        coarse = F.embedding_bag(
            ids[:, None] // int(self.collisions), self.quotients, None, self.max_norm
        )
        fine = torch.nn.functional.embedding_bag(
            ids[:, None] % 4,
            weight=self.remainders,
        )
        return (coarse * fine) @ self.mix


def _look_up(ids, table):
    return gather(ids, table)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ParameterList([matrix(), matrix(60)])

    @torch.autocast("cpu", enabled=False)
    def forward(self, ids):
        return sum(self.one(table, ids + shift) for shift, table in enumerate(self.tables))

    @staticmethod
    def one(table, ids):
        return _look_up(ids, table)


class Nested(nn.Module):
    """Looks up a matrix that it computes, in a second method, and holds a table as large."""

    def __init__(self):
        super().__init__()
        self.weight, self.embedding = matrix(), nn.Embedding(ROWS, DIM)

    def forward(self, ids):
        return self.encode(ids) + self.embedding(ids + 1)

    def encode(self, ids):
        return F.embedding(ids, self.weight * 2)


class Kind(NamedTuple):
    build: Any
    rows_of: dict  # for each table's fqn in the module, a function from an id to the rows it reads

    def expected(self, ids, path=""):
        return {
            ".".join(filter(None, [path, fqn])): sorted({r for i in ids.tolist() for r in rows(i)})
            for fqn, rows in self.rows_of.items()
        }


def same(id):
    return [id]


KINDS = {
    "shifted": Kind(lambda: Shifted(ROWS, DIM), {"": lambda i: [i + 2]}),
    "hashed": Kind(lambda: TwiceHashed(ROWS, DIM), {"": lambda i: [i * 7 % ROWS, i * 3 % ROWS]}),
    "indexed": Kind(lambda: Indexed(ROWS, DIM), {"": lambda i: [i, ROWS - 1 - i]}),
    "quotients": Kind(
        QuotientRemainder, {"quotients": lambda i: [i // 4], "remainders": lambda i: [i % 4]}
    ),
    "listed": Kind(Listed, {"tables.0": same, "tables.1": lambda i: [i + 1]}),
    "nested": Kind(Nested, {"": same, "embedding": lambda i: [i + 1]}),
    "weight_norm": Kind(
        lambda: parametrizations.weight_norm(nn.Embedding(ROWS, DIM)),
        {"parametrizations.weight.original0": same, "parametrizations.weight.original1": same},
    ),
}
