"""The serializers of TorchRec's own modules. They build tables on the meta device."""

from collections.abc import Mapping
from typing import Any

import torch
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.regroup import KTRegroupAsDict

from rowdelta.errors import ExportError
from rowdelta.ir.registry import register_serializer
from rowdelta.tracking import torchrec_internals as internals
from rowdelta.tracking.configs import altered_table, is_pooled, table_configs
from rowdelta.tracking.torchrec_internals import attribute

Settings = dict[str, Any]
Children = Mapping[str, Any]

_META, _CPU = torch.device("meta"), torch.device("cpu")
_TABLE_FIELDS = (
    "name",
    "num_embeddings",
    "embedding_dim",
    "feature_names",
    "weight_init_min",
    "weight_init_max",
    "need_pos",
)
_EVICTION_POLICIES = {
    "lfu": mc_modules.LFU_EvictionPolicy,
    "lru": mc_modules.LRU_EvictionPolicy,
    "distance_lfu": mc_modules.DistanceLFU_EvictionPolicy,
}


def _arguments(module: Any, *names: str) -> Settings:
    """Constructor arguments that the module kept, leaving out those that this TorchRec lacks."""
    return {name: value for name in names if (value := attribute(module, name)) is not None}


def _dump_tables(configs: list[Any]) -> list[Settings]:
    return [
        {name: getattr(config, name) for name in _TABLE_FIELDS}
        | {"data_type": config.data_type.name}
        | ({"pooling": config.pooling.name} if hasattr(config, "pooling") else {})
        for config in configs
    ]


def _load_tables(tables: list[Settings]) -> list[Any]:
    configs = []
    for table in tables:
        fields = table | {"data_type": DataType[table["data_type"]]}
        if "pooling" in table:
            configs.append(
                EmbeddingBagConfig(**fields | {"pooling": PoolingType[table["pooling"]]})
            )
        else:
            configs.append(EmbeddingConfig(**fields))
    return configs


def _below(children: Children, name: str) -> dict[str, Any]:
    """The members of the ModuleDict ``name``."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): m for key, m in children.items() if key.startswith(prefix)}


def _dump_collection(module: Any) -> Settings:
    if name := altered_table(module):
        raise ExportError(f"its table {name!r} no longer is what its config describes")
    tables = _dump_tables(table_configs(module))
    if is_pooled(module):
        return {"tables": tables, "is_weighted": module.is_weighted()}
    return {"tables": tables, "need_indices": module.need_indices()}


def _load_collection(cls: Any, settings: Settings, children: Children) -> Any:
    return cls(**settings | {"tables": _load_tables(settings["tables"])}, device=_META)


def _construct(cls: Any, settings: Settings, children: Children) -> Any:
    return cls(**settings)


def _load_processed(cls: Any, settings: Settings, children: Children) -> Any:
    processors = children.get(internals.FP_PROCESSORS) or _below(children, internals.FP_PROCESSORS)
    return cls(children[internals.FP_TABLES], processors)


def _dump_regroup(module: Any) -> Settings:
    dtype = attribute(module, "emb_dtype")
    return _arguments(module, "groups", "keys") | {"emb_dtype": dtype and dtype.name}


def _load_regroup(cls: Any, settings: Settings, children: Children) -> Any:
    dtype = settings["emb_dtype"]
    return cls(settings["groups"], settings["keys"], dtype and DataType[dtype])


def _load_managed(cls: Any, settings: Settings, children: Children) -> Any:
    tables, maps = children[internals.MC_TABLES], children[internals.MC_COLLECTION]
    # TorchRec wants the very same config objects.
    maps.embedding_configs()[:] = table_configs(tables)
    return cls(tables, maps, **settings)


def _load_maps(cls: Any, settings: Settings, children: Children) -> Any:
    modules = _below(children, internals.MC_MODULES)
    return cls(modules, _load_tables(settings["tables"]), settings["need_preprocess"])


def _dump_mch(module: Any) -> Settings:
    policy = attribute(module, "eviction_policy")
    names = [name for name, cls in _EVICTION_POLICIES.items() if type(policy) is cls]
    functions = attribute(module, "input_hash_func"), attribute(policy, "threshold_filtering_func")
    if not names or any(functions):
        raise ExportError("it has a custom hash function, eviction policy or threshold filter")
    fields = ("zch_size", "eviction_interval", "input_hash_size", "name", "buckets")
    policy_settings = _arguments(policy, "decay_exponent")
    return _arguments(module, *fields) | {"eviction_policy": [names[0], policy_settings]}


def _load_mch(cls: Any, settings: Settings, children: Children) -> Any:
    name, policy_settings = settings["eviction_policy"]
    policy = _EVICTION_POLICIES[name](**policy_settings)
    return cls(**settings | {"eviction_policy": policy}, device=_CPU)


def _dump_hash(module: Any) -> Settings:
    settings = _arguments(
        module,
        *("zch_size", "max_probe", "input_hash_size", "output_segments", "is_inference", "name"),
        *("opt_in_prob", "percent_reserved_slots", "disable_fallback", "track_id_freq", "no_bag"),
        *("read_only_suffix", "enable_per_feature_lookups", "write_runtime_meta_dim"),
        "persist_hash_zch_bucket",
    )
    settings["total_num_buckets"] = module.buckets()
    settings["inference_dispatch_div_train_world_size"] = attribute(
        module.input_mapper, "inference_dispatch_div_train_world_size"
    )
    if policy := attribute(module, "eviction_policy_name_copy"):
        settings["eviction_policy_name"] = policy.name
    if config := attribute(module, "eviction_config"):
        settings["eviction_config"] = dict(vars(config))
    return settings


def _load_hash(cls: Any, settings: Settings, children: Children) -> Any:
    settings = dict(settings)
    if policy := settings.get("eviction_policy_name"):
        settings["eviction_policy_name"] = HashZchEvictionPolicyName[policy]
    if config := settings.get("eviction_config"):
        settings["eviction_config"] = HashZchEvictionConfig(**config)
    module = cls(**settings, device=_CPU)
    module.reset_intrainer_bulk_eval_mode()  # read-only, as exported, but with all its buffers
    return module


def _dump_managed(module: Any) -> Settings:
    return _arguments(module, "return_remapped_features", "allow_in_place_embed_weight_update")


register_serializer(EmbeddingBagCollection, _dump_collection, _load_collection)
register_serializer(EmbeddingCollection, _dump_collection, _load_collection)
register_serializer(
    PositionWeightedModule, lambda m: {"max_feature_length": len(m.position_weight)}, _construct
)
register_serializer(
    PositionWeightedModuleCollection,
    lambda m: {"max_feature_lengths": m.max_feature_lengths},
    _construct,
)
register_serializer(FeatureProcessedEmbeddingBagCollection, lambda m: {}, _load_processed)
register_serializer(KTRegroupAsDict, _dump_regroup, _load_regroup)
register_serializer(ManagedCollisionEmbeddingBagCollection, _dump_managed, _load_managed)
register_serializer(ManagedCollisionEmbeddingCollection, _dump_managed, _load_managed)
register_serializer(
    mc_modules.ManagedCollisionCollection,
    lambda m: {"tables": _dump_tables(m.embedding_configs()), "need_preprocess": m.need_preprocess},
    _load_maps,
)
register_serializer(mc_modules.MCHManagedCollisionModule, _dump_mch, _load_mch)
register_serializer(HashZchManagedCollisionModule, _dump_hash, _load_hash)
