"""A model with a table for every kind of sharding."""

import torch
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.support.models.batches import random_bags
from tests.support.models.recommenders import bag, sequence
from tests.support.sharding import shard

ROWS, DIM = 41, 16  # an odd number of rows splits unevenly
POOLED = {
    "tw": "table_wise",
    "tw2": "table_wise",
    "rw": "row_wise",
    "cw": "column_wise_4",
    "cw_local": "column_wise_local",
    "trw": "table_row_wise",
    "dp": "data_parallel",
    "dense_cw": ("column_wise", "dense"),
    "dense_rw": ("row_wise", "dense"),
}
SEQUENCES = {"s_tw": "table_wise", "s_rw": "row_wise", "s_cw": "column_wise"}
LAYOUT = POOLED | SEQUENCES
FEATURES = [*LAYOUT, "shared"]
FUSED = [name for name, kind in LAYOUT.items() if kind != "data_parallel" and "dense" not in name]


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        extra = {"rw": ["shared"], "cw": ["shared"]}
        self.ebc = EmbeddingBagCollection(
            [bag(n, [n, *extra.get(n, [])], ROWS, DIM) for n in POOLED]
        )
        self.ec = EmbeddingCollection([sequence(n, [n], ROWS, DIM) for n in SEQUENCES])
        self.head = nn.Linear(DIM, 1)

    def forward(self, features):
        pooled, sequences = self.ebc(features), self.ec(features)
        rows = [pooled.values().view(-1, DIM), *(sequences[name].values() for name in SEQUENCES)]
        return self.head(torch.cat(rows)).sub(1).square().sum()


def fqn(name):
    return f"ec.embeddings.{name}" if name in SEQUENCES else f"ebc.embedding_bags.{name}"


ZOO_TABLES = {fqn(name): [name, "shared"] if name in ("rw", "cw") else [name] for name in LAYOUT}


def build(layout=LAYOUT, fused=RowWiseAdagrad, dense=optim.Adagrad):
    torch.manual_seed(0)
    model = Zoo()
    tables = [model.get_parameter(f"{fqn(name)}.weight") for name in FUSED]
    _apply_optimizer_in_backward(fused, tables, {"lr": 0.05})
    sharded = shard(model, layout)
    parameters = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    return sharded, dense(list(parameters.values()), lr=0.05)


def batch(seed, rank):
    return random_bags(2 * seed + rank, 2, 2, ROWS, FEATURES)


def step(model, optimizer, features):
    optimizer.zero_grad()
    model(features).backward()
    optimizer.step()


def moved(before, after, name):
    key = f"{fqn(name)}.weight"
    return (before[key] != after[key]).any(1).nonzero().view(-1).tolist()
