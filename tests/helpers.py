"""Small models, random batches, and oracles that share no code with rowdelta."""

import os
import random
import subprocess
import sys

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import rowdelta

ROWS, DIM = 50, 8
FEATURES = ["user", "item", "history"]
USER, ITEM = "ebc.embedding_bags.user", "ebc.embedding_bags.item"


def bag(name, features, rows=ROWS, dim=DIM, **kwargs):
    return EmbeddingBagConfig(rows, dim, name, feature_names=list(features), **kwargs)


def sequence(name, features, rows=ROWS, dim=DIM):
    return EmbeddingConfig(rows, dim, name, feature_names=list(features))


def collection(rows=ROWS, pooling=PoolingType.SUM, **kwargs):
    tables = [bag("user", ["user"], rows), bag("item", ["item", "history"], rows, pooling=pooling)]
    return EmbeddingBagCollection(tables, **kwargs)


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


def looked_up(tracker, *batches):
    """What a Python set says that the batches touch."""
    return {
        fqn: sorted({i for bags in batches for name in names for ids in bags[name] for i in ids})
        for fqn, names in tracker.fqn_to_feature_names().items()
    }


def read(tracker, *args, **kwargs):
    return {fqn: ids.tolist() for fqn, ids in tracker.get_unique_ids(*args, **kwargs).items()}


def state(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def same_state(a, b):
    a, b = (x if isinstance(x, dict) else x.state_dict() for x in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def train(model, optimizer, *inputs, **kwargs):
    """One step, which must move a weight."""
    before = state(model)
    optimizer.zero_grad()
    (model(*inputs, **kwargs) - 1).square().sum().backward()
    optimizer.step()
    assert not same_state(before, model)


def run_python(code, *args, **kwargs):
    """Run code in a fresh process, which cannot import the tests' models."""
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, **kwargs)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class Small(nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        self.ebc = collection(**kwargs)
        self.head = nn.Linear(3 * DIM, 1)

    def forward(self, features):
        return self.head(self.ebc(features).values())


class Sequential(nn.Module):
    """Attends over the history, and declares its dense input."""

    def __init__(self):
        super().__init__()
        self.ec = EmbeddingCollection([sequence("item", ["history", "item"])], need_indices=True)
        self.ebc = EmbeddingBagCollection([bag("item", ["user"], pooling=PoolingType.MEAN)])
        self.head = nn.Linear(2 * DIM + 2, 1)

    def get_accessed_features(self):
        return [rowdelta.AccessedFeatures("dense", ["age", "hour"])]

    def forward(self, dense, features):
        history = self.ec(features)["history"]
        rows, lengths = history.values().tanh(), history.lengths()
        owner = torch.repeat_interleave(lengths.long(), output_size=rows.shape[0])
        pooled = rows.new_zeros(lengths.shape[0], DIM).index_add(0, owner, rows)
        return self.head(torch.cat([dense, pooled, self.ebc(features).values()], dim=1))


class Processed(nn.Module):
    def __init__(self, per_feature=False):
        super().__init__()
        processors = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 9))
        if per_feature:
            processors = {name: PositionWeightedModule(9) for name in FEATURES}
        self.fp = FeatureProcessedEmbeddingBagCollection(collection(is_weighted=True), processors)
        for name, weight in self.fp.named_parameters():
            if "position_weight" in name:
                nn.init.uniform_(weight)
        self.regroup = KTRegroupAsDict([["history", "user"], ["item"]], ["who", "what"])
        self.head = nn.Linear(3 * DIM + 2, 1)

    def forward(self, dense, features):
        groups = self.regroup([self.fp(features)])
        return self.head(torch.cat([dense, groups["who"], groups["what"]], dim=1))


MODELS = {
    "dlrm": lambda: DLRM(collection(), 2, [4, DIM], [4, 1]),
    "deepfm": lambda: SimpleDeepFMNN(2, collection(), 4, 3),
    "sequence": Sequential,
    "processed": Processed,
}


def request(seed, batch=4, most=3):
    """The inputs of any of MODELS, and the bags in them."""
    bags = random_bags(seed, batch, most)
    dense = torch.rand(batch, 2, generator=torch.Generator().manual_seed(seed))
    return (dense, kjt(bags)), bags
