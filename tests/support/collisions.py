"""A model with managed collision, and raw ids for it."""

import random

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

from tests.support.batches import kjt
from tests.support.models import bag, sequence

ROWS, UNOWNED = 32, 2**63 - 1
TABLE = "mc._embedding_module.embedding_bags.t"
MAP = "mc._managed_collision_collection._managed_collision_modules.t"


def mch(**kwargs):
    device, policy = torch.get_default_device(), mc_modules.DistanceLFU_EvictionPolicy()
    return mc_modules.MCHManagedCollisionModule(ROWS, device, policy, eviction_interval=2, **kwargs)


def hashed(device=None, evicts=False, **kwargs):
    device = device or torch.get_default_device()
    if evicts:
        kwargs["eviction_policy_name"] = HashZchEvictionPolicyName.LRU_EVICTION
        kwargs["eviction_config"] = HashZchEvictionConfig(features=[], single_ttl=-1)
    return HashZchManagedCollisionModule(ROWS, device, total_num_buckets=2, **kwargs)


class Managed(nn.Module):
    def __init__(self, module=None, pooled=True):
        super().__init__()
        tables = [(bag if pooled else sequence)("t", ["item", "history"], ROWS)]
        maps = mc_modules.ManagedCollisionCollection({"t": module or mch()}, tables)
        if pooled:
            self.mc = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(tables), maps)
        else:
            self.mc = ManagedCollisionEmbeddingCollection(EmbeddingCollection(tables), maps)
        self.pooled = pooled

    def forward(self, features):
        output = self.mc(features)[0]
        if self.pooled:
            return output.values()
        return torch.cat([output["item"].values(), output["history"].values()], dim=1)


def features(raw_ids):
    return kjt({name: [[raw] for raw in raw_ids] for name in ("item", "history")})


def traffic(step, rank=0):
    """Ids from all over int64, whose popularity drifts."""
    rng = random.Random(2 * step + rank)
    return [
        random.Random(3 * step + rng.randrange(12)).randint(-(2**63), 2**63 - 2) for _ in range(8)
    ]
