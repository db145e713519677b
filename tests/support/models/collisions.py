"""A model with managed collision, and raw ids for it."""

import random

import pytest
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

import rowdelta
from tests.support.models.batches import kjt
from tests.support.models.recommenders import bag, sequence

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


def parquet_rows(path):
    return pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()


def take_file(store, path):
    """Update a dict of embeddings by raw id. Returns the number of tombstones."""
    rows = [row for row in parquet_rows(path) if row["raw_id"] is not None]
    assert len({row["raw_id"] for row in rows}) == len(rows)
    for row in rows:
        if row["embedding"] is None:
            del store[row["raw_id"]]
        else:
            store[row["raw_id"]] = row["embedding"]
    return sum(row["embedding"] is None for row in rows)


def feed(store, source, path, seq=None):
    pytest.importorskip("pyarrow")
    assert rowdelta.to_parquet(source, path, seq, evictions=True) == len(parquet_rows(path))
    return take_file(store, path)


def owners(model):
    """The row of each raw id."""
    module = model.get_submodule(MAP)
    if hasattr(module, "_hash_zch_identities"):
        raw_ids, rows, unowned = module._hash_zch_identities[:, 0].tolist(), range(ROWS), -1
    else:
        raw_ids, unowned = module._mch_sorted_raw_ids.tolist(), UNOWNED
        rows = module._mch_remapped_ids_mapping.tolist()
    return {raw: row for raw, row in zip(raw_ids, rows, strict=True) if raw != unowned}


def served(model):
    weight = model.get_parameter(f"{TABLE}.weight")
    return {raw: weight[row].tolist() for raw, row in owners(model).items()}


def hand_over(model, raw_ids):
    """Give rows to these raw ids, or to nobody for None."""
    module = model.get_submodule(MAP)
    if hasattr(module, "_hash_zch_identities"):
        for row, raw in raw_ids.items():
            module._hash_zch_identities.data[row] = -1 if raw is None else raw
        return
    by_row = {row: raw for raw, row in owners(model).items()} | raw_ids
    column = [UNOWNED if by_row.get(row) is None else by_row[row] for row in range(ROWS)]
    ascending, rows = torch.tensor(column).sort(stable=True)
    module._mch_sorted_raw_ids.copy_(ascending)
    module._mch_remapped_ids_mapping.copy_(rows)


# Each kind of map, and the raw id that stands for no owner in the other.
AWKWARD = [(mch, -1), (hashed, UNOWNED)]


def shuffle_owners(model, rng, awkward):
    hand_over(model, dict(enumerate(rng.sample([awkward, 0, 5, 6, 7, 8, None, None], 5))))
