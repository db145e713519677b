"""The serializers of TorchRec's own modules. They build tables on the meta device."""

import inspect
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection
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

from rowdelta._compat import messages, torchrec_modules
from rowdelta._compat.torchrec_modules import setting
from rowdelta.errors import ExportError
from rowdelta.ir.serializers import request_hooks, table_settings
from rowdelta.ir.serializers.registry import register_serializer
from rowdelta.ir.serializers.table_settings import Settings
from rowdelta.model.adapters.configs import (
    FloatCollection,
    altered_table,
    container_name,
    is_pooled,
    table_configs,
)

Children = Mapping[str, nn.Module]
Managed: TypeAlias = ManagedCollisionEmbeddingBagCollection | ManagedCollisionEmbeddingCollection

_META, _CPU = torch.device("meta"), torch.device("cpu")
_EVICTION_POLICIES = {
    "lfu": mc_modules.LFU_EvictionPolicy,
    "lru": mc_modules.LRU_EvictionPolicy,
    "distance_lfu": mc_modules.DistanceLFU_EvictionPolicy,
}
# The arguments of HashZch that it keeps as they were given. Older TorchRecs lack some.
_HASH_ARGUMENTS = (
    "zch_size",
    "max_probe",
    "input_hash_size",
    "output_segments",
    "is_inference",
    "name",
    "opt_in_prob",
    "percent_reserved_slots",
    "disable_fallback",
    "track_id_freq",
    "no_bag",
    "read_only_suffix",
    "enable_per_feature_lookups",
    "write_runtime_meta_dim",
    "persist_hash_zch_bucket",
)


def _arguments(module: object, *names: str) -> Settings:
    """Return the constructor arguments that the module kept, leaving out those that are None."""
    values = {name: setting(module, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _changed_arguments(module: object, cls: type, *names: str) -> Settings:
    """Return those of these arguments that ``cls`` has, and that are not at their defaults.

    Leaving the others out lets a TorchRec that lacks them rebuild the module.
    """
    parameters = inspect.signature(cls).parameters
    values = _arguments(module, *(name for name in names if name in parameters))
    return {name: value for name, value in values.items() if value != parameters[name].default}


def _members(children: Children, name: str) -> dict[str, nn.Module]:
    """Return the members of the ModuleDict ``name``."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): m for key, m in children.items() if key.startswith(prefix)}


def _construct(cls: type, settings: Settings, children: Children) -> nn.Module:
    return cls(**settings)


def _dump_collection(module: FloatCollection) -> Settings:
    if name := altered_table(module):
        raise ExportError(f"its table {name!r} no longer is what its config describes")
    settings: Settings = {"tables": list(map(table_settings.dump, table_configs(module)))}
    tables = getattr(module, container_name(module))
    if sparse := [name for name, table in tables.items() if table.sparse]:
        settings["sparse"] = sparse
    if is_pooled(module):
        return settings | {"is_weighted": module.is_weighted()}
    gathering = "use_gather_select", "use_gather_select_per_sharding"
    settings |= _changed_arguments(module, EmbeddingCollection, *gathering)
    return settings | {"need_indices": module.need_indices()}


def _load_collection(cls: type, settings: Settings, children: Children) -> nn.Module:
    settings = settings | {"tables": list(map(table_settings.load, settings["tables"]))}
    sparse = settings.pop("sparse", [])
    module = cls(**settings, device=_META)
    for name in sparse:
        getattr(module, container_name(module))[name].sparse = True
    return module


def _load_processed(cls: type, settings: Settings, children: Children) -> nn.Module:
    tables, processors = children[torchrec_modules.FP_TABLES], torchrec_modules.FP_PROCESSORS
    if processors in children:  # one module for all features
        return cls(tables, children[processors])
    return cls(tables, _members(children, processors))


def _dump_regroup(module: KTRegroupAsDict) -> Settings:
    data_type = setting(module, "emb_dtype")
    name = None if data_type is None else data_type.name
    settings = _arguments(module, "groups", "keys") | {"emb_dtype": name}
    if torchrec_modules.is_multi_device(module):
        settings["multi_device"] = True
    return settings


def _load_regroup(cls: type, settings: Settings, children: Children) -> nn.Module:
    name = settings["emb_dtype"]
    arguments = settings["groups"], settings["keys"], None if name is None else DataType[name]
    if settings.get("multi_device"):
        return cls(*arguments, multi_device=True)
    return cls(*arguments)


def _dump_managed(module: Managed) -> Settings:
    return _arguments(module, "return_remapped_features", "allow_in_place_embed_weight_update")


def _load_managed(cls: type, settings: Settings, children: Children) -> nn.Module:
    tables = children[torchrec_modules.MC_TABLES]
    maps: mc_modules.ManagedCollisionCollection = children[torchrec_modules.MC_COLLECTION]
    # TorchRec requires both modules to hold the same config objects.
    maps.embedding_configs()[:] = table_configs(tables)
    return cls(tables, maps, **settings)


def _dump_maps(module: mc_modules.ManagedCollisionCollection) -> Settings:
    tables = list(map(table_settings.dump, module.embedding_configs()))
    return {"tables": tables, "need_preprocess": module.need_preprocess}


def _load_maps(cls: type, settings: Settings, children: Children) -> nn.Module:
    modules = _members(children, torchrec_modules.MC_MODULES)
    tables = list(map(table_settings.load, settings["tables"]))
    return cls(modules, tables, settings["need_preprocess"])


def _dump_mch(module: mc_modules.MCHManagedCollisionModule) -> Settings:
    policy = setting(module, "eviction_policy")
    names = {cls: name for name, cls in _EVICTION_POLICIES.items()}
    if (
        type(policy) not in names
        or setting(module, "input_hash_func") is not None
        or setting(policy, "threshold_filtering_func") is not None
    ):
        raise ExportError("it has a custom hash function, eviction policy or threshold filter")
    policy_settings = {}
    if torchrec_modules.takes_argument(type(policy), "decay_exponent"):
        policy_settings = _arguments(policy, "decay_exponent")
    settings = _arguments(module, "zch_size", "eviction_interval", "input_hash_size", "name")
    cls = mc_modules.MCHManagedCollisionModule
    settings |= _changed_arguments(module, cls, "output_global_offset")
    start = settings.get("output_global_offset", 0)
    segments = torchrec_modules.output_segments(module)
    if segments and segments != [start, start + settings["zch_size"]]:
        settings["output_segments"] = segments
    settings["buckets"] = module.buckets()
    settings["eviction_policy"] = [names[type(policy)], policy_settings]
    return settings


def _load_mch(cls: type, settings: Settings, children: Children) -> nn.Module:
    name, policy_settings = settings["eviction_policy"]
    settings = settings | {"eviction_policy": _EVICTION_POLICIES[name](**policy_settings)}
    module = cls(**settings, device=_CPU)
    torchrec_modules.replace_load_hook(module, request_hooks.validate_loaded_state)
    return module


def _dump_hash(module: HashZchManagedCollisionModule) -> Settings:
    cls = HashZchManagedCollisionModule
    names = [name for name in _HASH_ARGUMENTS if torchrec_modules.takes_argument(cls, name)]
    settings = _arguments(module, *names)
    settings |= _changed_arguments(module, cls, "tb_logging_frequency", "start_bucket")
    if setting(module, "end_bucket") != module.buckets():
        settings["end_bucket"] = setting(module, "end_bucket")
    settings["total_num_buckets"] = module.buckets()
    settings["inference_dispatch_div_train_world_size"] = setting(
        module.input_mapper, "inference_dispatch_div_train_world_size"
    )
    policy = torchrec_modules.hash_eviction_policy(module)
    if policy is not None:
        settings["eviction_policy_name"] = policy.name
    config = setting(module, "eviction_config")
    if config is not None:
        settings["eviction_config"] = dict(vars(config))
    return settings


def _load_hash(cls: type, settings: Settings, children: Children) -> nn.Module:
    settings = dict(settings)
    if policy := settings.get("eviction_policy_name"):
        settings["eviction_policy_name"] = HashZchEvictionPolicyName[policy]
    if config := settings.get("eviction_config"):
        settings["eviction_config"] = HashZchEvictionConfig(**config)
    with messages.hidden(*messages.BUILDING_HASH_ZCH):
        module = cls(**settings, device=_CPU)
    module.reset_intrainer_bulk_eval_mode()  # read-only, as exported, but with all its buffers
    return module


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
register_serializer(mc_modules.ManagedCollisionCollection, _dump_maps, _load_maps)
register_serializer(mc_modules.MCHManagedCollisionModule, _dump_mch, _load_mch)
register_serializer(HashZchManagedCollisionModule, _dump_hash, _load_hash)
