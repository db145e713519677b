"""The private parts of TorchRec's modules. All of them hold from TorchRec 1.6 to 1.9."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding_types import ShardedEmbeddingTable
from torchrec.distributed.mc_embedding_modules import BaseShardedManagedCollisionEmbeddingCollection
from torchrec.distributed.types import ShardingEnv
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.hash_mc_evictions import HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import ManagedCollisionModule, MCHManagedCollisionModule
from torchrec.modules.object_pool_lookups import KeyedJaggedTensorPoolLookup, TensorPoolLookup
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.quant import embedding_modules as quant

from rowdelta._compat import assign, require, torch_nn

PoolLookup: TypeAlias = KeyedJaggedTensorPoolLookup | TensorPoolLookup

# Children of TorchRec's wrappers. They are part of state_dict keys, and so of fqns.
MC_TABLES = "_embedding_module"
MC_COLLECTION = "_managed_collision_collection"
MC_MODULES = "_managed_collision_modules"
MC_RESET = "_evict"  # the method of a sharded wrapper that resets the rows of evicted ids
MCH_UPDATE = "_update_and_evict"  # the method of an MCH that admits some of the ids it is given
FP_TABLES = "_embedding_bag_collection"
FP_PROCESSORS = "_feature_processors"

KERNEL_LOOKUP = "_forward_impl"  # the method of an inference kernel that its forward calls

# The state of managed-collision modules. A loaded program keeps it in plain nn.Modules.
_MCH_RAW_IDS = "_mch_sorted_raw_ids"
_MCH_ROWS = "_mch_remapped_ids_mapping"
_MCH_STATISTICS = ("_mch_counts", "_mch_last_access_iter")
_MCH_COUNTERS = (  # plain attributes, which no state_dict has
    "_current_iter",
    "_last_eviction_iter",
    "_input_history_buffer_size",
    "_current_history_buffer_offset",
    "_evicted",
)
_HASH_IDENTITIES = "_hash_zch_identities"


def setting(owner: object, name: str) -> Any:
    """Return the constructor argument ``name``, which TorchRec keeps under a leading underscore."""
    return require(owner, f"_{name}")


def takes_argument(cls: type, name: str) -> bool:
    """Whether the installed TorchRec's constructor of ``cls`` has this argument."""
    return name in inspect.signature(cls).parameters


def output_names(collection: EmbeddingBagCollection) -> list[str]:
    """Return the keys of the collection's output."""
    return require(collection, "_embedding_names")


def sharding_env(sharded: nn.Module) -> ShardingEnv:
    return require(sharded, "_env")


def sharded_configs(sharded: nn.Module) -> list[BaseEmbeddingConfig]:
    return list(require(sharded, "_table_name_to_config").values())


def sharded_kernels(sharded: nn.Module) -> Iterator[tuple[nn.Module, list[ShardedEmbeddingTable]]]:
    """Yield this rank's FBGEMM kernels, each with the configs of the shards that it holds."""
    for lookup in require(sharded, "_lookups"):
        while isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for group in require(lookup, "_emb_modules"):
            yield group.emb_module, group.config.embedding_tables


def fused_kernels(fused: nn.Module) -> Iterator[tuple[Any, list[BaseEmbeddingConfig]]]:
    """Yield the FBGEMM kernels of an unsharded fused collection, with their tables' configs."""
    for lookup in require(fused, "_emb_modules"):
        yield require(lookup, "_emb_module"), require(lookup, "_embedding_tables")


def num_tower_hosts(towers: nn.Module) -> int:
    """Return the number of hosts that TorchRec could have put a sharded tower on."""
    return dist.get_world_size(require(towers, "_cross_pg"))


def pool_lookup(pool: nn.Module) -> PoolLookup:
    return require(pool, "_lookup")


def is_jagged_pool(module: nn.Module) -> bool:
    """Whether the module is a KeyedJaggedTensorPool, or what an export has left of one."""
    lookup = torch_nn.children(module).get("_lookup")
    return isinstance(lookup, KeyedJaggedTensorPoolLookup) or hasattr(lookup, "_jagged_offsets")


def refresh_jagged_pool(pool: nn.Module) -> None:
    """Recompute a jagged pool's lengths and offsets, which its ``state_dict`` lacks."""
    lookup = require(pool, "_lookup")
    if isinstance(lookup, KeyedJaggedTensorPoolLookup):
        lengths, offsets = require(lookup, "_infer_jagged_lengths_inclusive_offsets")()
        assign(lookup, "_jagged_lengths", lengths)
        assign(lookup, "_jagged_offsets", offsets)
        return
    used = require(pool, "key_lengths").sum(dim=1)
    lengths = require(lookup, "_jagged_lengths")
    lengths[0::2] = used
    lengths[1::2] = require(pool, "values").shape[1] - used
    require(lookup, "_jagged_offsets").copy_(lengths.cumsum(0))


def check_collision_wrapper(module: nn.Module) -> None:
    """Raise unless a managed-collision wrapper has the children by which its id maps are found.

    Without the maps, rows would be published without their raw ids.
    """
    wrappers = (
        BaseManagedCollisionEmbeddingCollection,
        BaseShardedManagedCollisionEmbeddingCollection,
    )
    if isinstance(module, wrappers):
        require(module, MC_TABLES)
    if isinstance(module, wrappers) or is_quantized_with_collisions(module):
        require(require(module, MC_COLLECTION), MC_MODULES)


def is_quantized_with_collisions(module: nn.Module) -> bool:
    return isinstance(
        module,
        quant.QuantManagedCollisionEmbeddingCollection
        | quant.QuantManagedCollisionEmbeddingBagCollection,
    )


def is_mch(module: nn.Module) -> bool:
    """Whether the module is an MCH, or keeps its ids as one does."""
    return isinstance(module, MCHManagedCollisionModule) or hasattr(module, _MCH_RAW_IDS)


def is_hash_zch(module: nn.Module) -> bool:
    """Whether the module is a HashZch, or keeps its ids as one does."""
    return isinstance(module, HashZchManagedCollisionModule) or hasattr(module, _HASH_IDENTITIES)


def mch_entries(module: nn.Module) -> tuple[Tensor, Tensor]:
    """Return an MCH map's sorted raw ids, and the row of each."""
    return require(module, _MCH_RAW_IDS), require(module, _MCH_ROWS)


def has_stock_update(module: nn.Module) -> bool:
    """Whether the module is an MCH whose class admits ids, and sorts them, as TorchRec's does."""
    return isinstance(module, MCHManagedCollisionModule) and all(
        getattr(type(module), name) is require(MCHManagedCollisionModule, name)
        for name in (MCH_UPDATE, "_sort_mch_buffers")
    )


def mch_statistics(module: nn.Module) -> list[Tensor]:
    """Return the eviction policy's buffers, which are in the order of the sorted raw ids."""
    if not isinstance(module, MCHManagedCollisionModule):  # it has no policy to ask
        return [tensor for name, tensor in module.named_buffers() if name in _MCH_STATISTICS]
    return [require(module, f"_mch_{name}") for name in require(module, "_mch_metadata")]


def mch_policy(module: nn.Module) -> str:
    """Describe how an MCH evicts."""
    policy = type(setting(module, "eviction_policy")).__name__
    return f"{policy} every {setting(module, 'eviction_interval')} steps"


def mch_history(module: nn.Module) -> dict[str, Any]:
    """Return an MCH's counters, the ids that it has yet to admit, and the rows to reset."""
    counters = {name.removeprefix("_"): require(module, name) for name in _MCH_COUNTERS}
    buffers = {}
    if counters["input_history_buffer_size"] != -1:  # the first batch makes the buffers
        buffers = {"accumulator": require(module, "_history_accumulator")}
        buffers |= require(module, "_history_metadata")
    used = counters["current_history_buffer_offset"]
    return {
        "counters": counters,
        "buffers": {name: buffer[:used] for name, buffer in buffers.items()},
        "evicted": require(module, "_evicted_emb_indices") if counters["evicted"] else None,
    }


def load_mch_history(module: nn.Module, saved: Mapping[str, Any]) -> None:
    for name in _MCH_COUNTERS:
        assign(module, name, saved["counters"][name.removeprefix("_")])
    raw_ids, _ = mch_entries(module)
    if saved["evicted"] is not None:
        assign(module, "_evicted_emb_indices", saved["evicted"].to(raw_ids.device))
    for name, used in saved["buffers"].items():
        buffer = raw_ids.new_zeros(setting(module, "input_history_buffer_size"))
        buffer[: len(used)] = used
        if name == "accumulator":
            module._history_accumulator = buffer
        else:
            module.register_buffer(f"_history_{name}", buffer, persistent=False)
            require(module, "_history_metadata")[name] = buffer


def hash_identities(module: nn.Module) -> Tensor:
    """Return the raw id in each slot of a HashZch map, with shape ``[rows, 1]``."""
    return require(module, _HASH_IDENTITIES)


def hash_eviction_policy(module: HashZchManagedCollisionModule) -> HashZchEvictionPolicyName | None:
    """Return the eviction policy that the map was built with, which read-only mode hides."""
    return require(module, "_eviction_policy_name_copy")


def drops_misses(module: nn.Module) -> bool:
    """Whether ``remap`` leaves unknown ids out of its result."""
    if not isinstance(module, HashZchManagedCollisionModule):
        return False
    return setting(module, "disable_fallback") and not setting(module, "no_bag")


def read_only_attributes(module: nn.Module) -> dict[str, object]:
    """Return the attributes that make an id map look ids up without admitting new ones."""
    attributes: dict[str, object] = {"training": False}
    if isinstance(module, HashZchManagedCollisionModule):
        for name in ("_eviction_module", "_eviction_policy_name"):
            require(module, name)
            attributes[name] = None
    return attributes


def refresh_after_fill(module: nn.Module, device: torch.device) -> None:
    """Update what a module cached about its tensors, once they have been replaced."""
    if isinstance(module, EmbeddingBagCollection | EmbeddingCollection | ManagedCollisionModule):
        require(module, "_device")
    if "_device" in vars(module):  # users' modules follow the convention too
        assign(module, "_device", device)
    if isinstance(module, PositionWeightedModuleCollection):
        module.position_weights_dict.update(module.position_weights.items())
    if isinstance(module, MCHManagedCollisionModule):
        metadata = require(module, "_mch_metadata")
        for name in metadata:
            metadata[name] = require(module, f"_mch_{name}")


def is_multi_device(module: KTRegroupAsDict) -> bool:
    return require(require(module, "_permute_pooled_embs_impl"), "_multi_device")


def output_segments(module: MCHManagedCollisionModule) -> list[int]:
    """Return the ``output_segments`` that the map was built with, without their padding."""
    segments = require(module, "_init_output_segments_tensor")
    return [] if segments.is_meta else [start for start in segments.tolist() if start >= 0]


def replace_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Put ``hook`` in place of the one that a managed-collision module runs after loading."""
    hooks = require(module, "_load_state_dict_post_hooks")
    hooks[next(iter(hooks))] = hook  # the base class registers its own first


def make_empty(module: nn.Module, unowned: int) -> None:
    """Initialize the memory of an unsharded module that was made on the meta device."""
    if not is_mch(module):
        hash_identities(module).fill_(unowned)
        for name in ("_hash_zch_metadata", "_hash_zch_runtime_meta"):  # it need not have these
            if getattr(module, name, None) is not None:
                require(module, name).zero_()
        return
    raw_ids, rows = mch_entries(module)
    raw_ids.fill_(unowned)
    torch.arange(len(rows), out=rows, device=rows.device)
    for statistic in mch_statistics(module):
        statistic.zero_()
    require(module, "_current_iter_tensor").zero_()
    segments = require(module, "_output_segments_tensor")
    segments.fill_(-1)
    segments[0], segments[1] = 0, len(rows)


def quantized_kernels(collection: nn.Module) -> list[tuple[nn.Module, list[BaseEmbeddingConfig]]]:
    """Return a quantized collection's FBGEMM kernels, each with its tables' configs."""
    kernels = require(collection, "_emb_modules")
    configs = require(collection, "_key_to_tables").values()
    return list(zip(kernels, configs, strict=True))


def names_by_kernel(collection: nn.Module) -> list[list[str]]:
    """Return the keys of a quantized EmbeddingCollection's output, for each of its kernels."""
    return list(require(collection, "_embedding_names_by_batched_tables").values())


def before_first_batch(id_maps: nn.Module) -> dict[str, object]:
    """Return the attributes that make a ManagedCollisionCollection forget its key order."""
    attributes: dict[str, object] = {"_created_feature_order": [False], "_features_order": []}
    for name in attributes:
        require(id_maps, name)
    return attributes
