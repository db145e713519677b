"""Every use of a private TorchRec attribute. All of them hold from TorchRec 1.6 to 1.9."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

# Children of TorchRec's wrappers. They are part of state_dict keys, and so of fqns.
MC_TABLES = "_embedding_module"
MC_COLLECTION = "_managed_collision_collection"
MC_MODULES = "_managed_collision_modules"
FP_TABLES = "_embedding_bag_collection"
FP_PROCESSORS = "_feature_processors"

# The state of managed-collision modules.
MCH_RAW_IDS = "_mch_sorted_raw_ids"
MCH_ROWS = "_mch_remapped_ids_mapping"
HASH_IDENTITIES = "_hash_zch_identities"
# The attributes that make such a module look ids up without admitting new ones.
READ_ONLY = {"training": False, "_eviction_module": None, "_eviction_policy_name": None}


def attribute(module: nn.Module, name: str, default: Any = None) -> Any:
    """The constructor argument ``name``, which TorchRec keeps under a leading underscore."""
    return getattr(module, f"_{name}", default)


def output_names(collection: Any) -> list[str]:
    """The keys of an EmbeddingBagCollection's output."""
    return collection._embedding_names


def sharded_configs(sharded: Any) -> list[Any]:
    return list(sharded._table_name_to_config.values())


def sharded_kernels(sharded: Any) -> Iterator[tuple[Any, list[Any]]]:
    """This rank's FBGEMM kernels, each with the configs of the shards that it holds."""
    for lookup in sharded._lookups:
        while isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for kernel in lookup._emb_modules:
            yield kernel._emb_module, kernel._config.embedding_tables


def quantized_kernels(collection: Any) -> Iterator[tuple[Any, list[Any]]]:
    return zip(collection._emb_modules, collection._key_to_tables.values(), strict=True)


def mch_statistics(module: nn.Module) -> list[Tensor]:
    """The eviction policy's buffers, which are kept in the order of the sorted raw ids."""
    names = ("_mch_counts", "_mch_last_access_iter")
    return [getattr(module, name) for name in names if hasattr(module, name)]


def drops_misses(module: nn.Module) -> bool:
    """Whether ``remap`` leaves unknown ids out of its result."""
    return bool(attribute(module, "disable_fallback") and not attribute(module, "no_bag"))


def move_to(module: Any, device: torch.device) -> None:
    """Update what a module built on the meta device cached, once its tensors are replaced."""
    if "_device" in vars(module):
        module._device = device
    if hasattr(module, "position_weights_dict"):
        module.position_weights_dict.update(module.position_weights.items())
    for name in getattr(module, "_mch_metadata", ()):
        module._mch_metadata[name] = getattr(module, f"_mch_{name}")
