"""One adapter for each kind of embedding module: what its tables are, and where its ids pass.

Adapters are found along the module's MRO. One returns None to have the module's children looked at
instead.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv2D
from torchrec.quant import embedding_modules as quant

from rowdelta.errors import TrackingError
from rowdelta.specs import CollectionSpec, FeatureType, PackedSpec, TableSpec, join, qualname
from rowdelta.tracking import patches
from rowdelta.tracking import torchrec_internals as internals
from rowdelta.tracking.configs import container_name, is_pooled, table_configs
from rowdelta.tracking.marks import CHILD, Marks
from rowdelta.tracking.tables import QuantizedShard, Shard, dtype_name

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
_COLUMN_SPLITS = ("column_wise", "table_column_wise", "grid_shard")


@dataclass
class Site:
    """A module that ids pass through. ``shards[i]`` is what it holds of ``spec.tables[i]``."""

    module: nn.Module
    spec: CollectionSpec
    shards: list[Shard]
    patch: patches.Method | None  # None if an exported graph captures already


@dataclass
class Collection:
    """A module's tables. ``owns`` names the children and tensors that are not dense state."""

    spec: CollectionSpec
    sites: list[Site]
    owns: Sequence[str]
    can_capture: bool = True
    kernels: list[Any] = field(default_factory=list)  # those that may cache rows
    group: Any = None  # the process group, if sharded
    replicated: Sequence[str] = ()
    split_columns: Sequence[str] = ()


@functools.singledispatch
def _adapt(module: nn.Module, grandparent: nn.Module | None) -> Collection | None:
    return None


def adapt(module: nn.Module, grandparent: nn.Module | None) -> Collection | None:
    marks = module._modules.get(CHILD)
    if isinstance(marks, Marks) and marks.in_graph:
        return _exported(module, marks.spec)
    return _adapt(module, grandparent)


def _attribute(module: nn.Module, name: str) -> Callable[[], Tensor]:
    return functools.partial(operator.attrgetter(name), module)


def _weight_shards(module: nn.Module, spec: CollectionSpec) -> list[Shard]:
    return [Shard(_attribute(module, join(t.key, "weight")), t.rows, t.dim) for t in spec.tables]


def _describe(module: Any, configs: Sequence[Any], prefix: str = "") -> CollectionSpec:
    """The spec of a TorchRec collection, be it float, quantized or sharded."""
    pooled = is_pooled(module)
    tables = tuple(
        TableSpec(
            name=config.name,
            key=join(prefix, container_name(module), config.name),
            rows=config.num_embeddings,
            dim=config.embedding_dim,
            dtype=_DTYPES.get(config.data_type.name, config.data_type.name.lower()),
            pooling=config.pooling.name.lower() if pooled else "none",
            features=tuple(config.feature_names),
        )
        for config in configs
    )
    feature_type = FeatureType.ID_LIST if pooled else FeatureType.SEQUENCE
    if pooled and internals.attribute(module, "is_weighted"):
        feature_type = FeatureType.WEIGHTED_ID_LIST
    return CollectionSpec(qualname(type(module)), feature_type, tables)


def _keeps_forward(module: nn.Module, *bases: type[nn.Module]) -> bool:
    return any(type(module).forward is base.forward for base in bases)


@_adapt.register(torchrec.EmbeddingBagCollection)
@_adapt.register(torchrec.EmbeddingCollection)
def _collection(module: Any, grandparent: nn.Module | None) -> Collection | None:
    tables = getattr(module, container_name(module)).values()
    stock = all(type(t) in (nn.Embedding, nn.EmbeddingBag) and t.max_norm is None for t in tables)
    if not stock or not _keeps_forward(
        module, torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection
    ):
        return None  # its forward may transform the ids, so they are captured at each table
    spec = _describe(module, table_configs(module))
    actual = [
        replace(
            t,
            rows=len(table.weight),
            dim=table.weight.shape[1],
            dtype=dtype_name(table.weight),
            pooling=getattr(table, "mode", "none"),
        )
        for t, table in zip(spec.tables, tables, strict=True)
    ]
    spec = replace(spec, tables=tuple(actual))
    site = Site(module, spec, _weight_shards(module, spec), patches.collection_forward)
    return Collection(spec, [site], [container_name(module)])


@_adapt.register(nn.Embedding)
@_adapt.register(nn.EmbeddingBag)
def _plain(module: Any, grandparent: Any) -> Collection | None:
    stock = _keeps_forward(module, nn.Embedding, nn.EmbeddingBag)
    if not stock or "weight" not in module._parameters:
        return None
    pooled = isinstance(module, nn.EmbeddingBag)
    name, features = "", ()
    feature_type = FeatureType.ID_LIST if pooled else FeatureType.SEQUENCE
    if isinstance(grandparent, torchrec.EmbeddingBagCollection | torchrec.EmbeddingCollection):
        outer: Any = _describe(grandparent, table_configs(grandparent))
        for table in outer.tables:
            if grandparent.get_submodule(table.key) is module:
                name, features, feature_type = table.name, table.features, outer.feature_type
    rows, dim = module.weight.shape
    pooling = module.mode if pooled else "none"
    table = TableSpec(name, "", rows, dim, dtype_name(module.weight), pooling, features)
    spec = CollectionSpec(qualname(type(module)), feature_type, (table,), keyed=False)
    patch = patches.embedding_bag_forward if pooled else patches.embedding_forward
    return Collection(spec, [Site(module, spec, _weight_shards(module, spec), patch)], ["weight"])


def _packed_shard(buffer: Callable[[], Tensor], table: TableSpec) -> Shard:
    packed = table.packed
    assert packed is not None

    def weight() -> Tensor:
        size = table.rows * packed.row_bytes
        return buffer()[packed.offset : packed.offset + size].view(table.rows, -1)

    return QuantizedShard(weight, table.rows, table.dim, dtype=table.dtype)


def quantized_buffer_name(kernel: Any) -> str:
    return "weights_host" if kernel.weights_host.numel() else "weights_dev"


def packed_name(number: int) -> str:
    """What an exported program calls the byte buffer of a collection's n-th kernel."""
    return f"_packed_{number}"


@_adapt.register(quant.EmbeddingBagCollection)
@_adapt.register(quant.EmbeddingCollection)
def _quantized(module: Any, grandparent: nn.Module | None) -> Collection | None:
    prefix, renamed = "", {}
    if isinstance(module, quant.FeatureProcessedEmbeddingBagCollection):
        prefix, renamed = internals.FP_TABLES, {"feature_processor": internals.FP_PROCESSORS}
    elif hasattr(module, internals.MC_COLLECTION):
        prefix = internals.MC_TABLES
    tables, shards = [], []
    for number, (kernel, configs) in enumerate(internals.quantized_kernels(module)):
        buffer = _attribute(kernel, quantized_buffer_name(kernel))
        views = kernel.split_embedding_weights(split_scale_shifts=False)
        for table, (view, _) in zip(_describe(module, configs, prefix).tables, views, strict=True):
            offset = view.storage_offset() - buffer().storage_offset()
            packed = PackedSpec(packed_name(number), offset, view.shape[1])
            tables.append(replace(table, rows=len(view), packed=packed))
            shards.append(_packed_shard(buffer, tables[-1]))
    spec = replace(_describe(module, []), tables=tuple(tables), renamed=renamed)
    site = Site(module, spec, shards, patches.collection_forward)
    # With managed collision, forward receives raw ids and no module sees the rows.
    return Collection(spec, [site], [container_name(module), "tbes"], prefix != internals.MC_TABLES)


def _exported(module: nn.Module, spec: CollectionSpec) -> Collection:
    shards = [
        _packed_shard(_attribute(module, table.packed.buffer), table) if table.packed else shard
        for table, shard in zip(spec.tables, _weight_shards(module, spec), strict=True)
    ]
    owns = [
        table.packed.buffer if table.packed else join(table.key, "weight") for table in spec.tables
    ]
    return Collection(spec, [Site(module, spec, shards, None)], owns)


def _kernel_site(kernel: Any, spec: CollectionSpec, offsets: Sequence[Sequence[int]]) -> Site:
    """``spec`` describes the kernel's tables at their local sizes."""
    if not isinstance(
        kernel, SplitTableBatchedEmbeddingBagsCodegen | DenseTableBatchedEmbeddingBagsCodegen
    ):
        raise TrackingError(
            f"table {spec.tables[0].name!r} runs on {type(kernel).__name__}, which cannot be "
            "tracked; shard it with the fused, fused_uvm, fused_uvm_caching or dense kernel"
        )
    optimizer = kernel.optimizer.name if hasattr(kernel, "optimizer") else None
    if optimizer in ("NONE", "ENSEMBLE_ROWWISE_ADAGRAD", "EMAINPLACE_ROWWISE_ADAGRAD"):
        raise TrackingError(
            f"table {spec.tables[0].name!r} has the fused optimizer {optimizer}, whose updates "
            "happen outside backward and cannot be seen; use another one"
        )

    def views(weights: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
        """FBGEMM makes the views of all its tables at once, so they are kept until it moves."""
        cached = functools.lru_cache(maxsize=1)(lambda _address: weights())
        names = ("weights_host", "weights_dev", "weights_uvm") if optimizer else ("weights",)
        return lambda: cached(tuple(getattr(kernel, name).data_ptr() for name in names))

    def item(tensors: Callable[[], Sequence[Tensor]], index: int) -> Callable[[], Tensor]:
        return lambda: tensors()[index]

    weights = views(kernel.split_embedding_weights)
    states = views(lambda: [state[0] for state in kernel.split_optimizer_states()])
    has_state = optimizer not in (None, "SGD", "EXACT_SGD")
    shards = []
    for index, (table, (row, col)) in enumerate(zip(spec.tables, offsets, strict=True)):
        state = item(states, index) if has_state else None
        shards.append(
            Shard(item(weights, index), table.rows, table.dim, row, col, optimizer, state)
        )
    if not weights()[0].is_floating_point():
        raise TrackingError(f"table {spec.tables[0].name!r} is trained in int8; use float weights")
    return Site(kernel, spec, shards, patches.kernel_forward)


@_adapt.register(SplitTableBatchedEmbeddingBagsCodegen)
def _bare_kernel(module: Any, grandparent: nn.Module | None) -> Collection | None:
    weights = module.split_embedding_weights()
    names = module.table_names or [f"table_{index}" for index in range(len(weights))]
    pooling = module.pooling_mode.name.lower()
    tables = []
    for index, (name, weight) in enumerate(zip(names, weights, strict=True)):
        features = [f"feature_{f}" for f, t in enumerate(module.feature_table_map) if t == index]
        rows, dim = weight.shape
        tables.append(TableSpec(name, name, rows, dim, dtype_name(weight), pooling, (*features,)))
    feature_type = FeatureType.SEQUENCE if pooling == "none" else FeatureType.ID_LIST
    spec = CollectionSpec(qualname(type(module)), feature_type, tuple(tables))
    site = _kernel_site(module, spec, [(0, 0)] * len(tables))
    return Collection(spec, [site], [""], kernels=[module])


@_adapt.register(ShardedEmbeddingBagCollection)
@_adapt.register(ShardedEmbeddingCollection)
def _sharded(module: Any, grandparent: nn.Module | None) -> Collection | None:
    env = internals.attribute(module, "env")
    if isinstance(env, ShardingEnv2D):
        raise TrackingError(
            "2D parallelism (DMPCollection) is not supported: its replicas average their tables "
            "outside any optimizer. Shard the model with DistributedModelParallel."
        )
    spec = _describe(module, internals.sharded_configs(module))
    by_name = {table.name: table for table in spec.tables}
    sites = []
    for kernel, configs in internals.sharded_kernels(module):
        tables = [replace(by_name[c.name], rows=c.local_rows, dim=c.local_cols) for c in configs]
        offsets = [c.local_metadata.shard_offsets if c.local_metadata else (0, 0) for c in configs]
        sites.append(_kernel_site(kernel, replace(spec, tables=tuple(tables)), offsets))
    plan = module.module_sharding_plan.items()
    return Collection(
        spec,
        sites,
        [""],
        kernels=[site.module for site in sites if site.shards[0].fused_optimizer],
        group=env.process_group,
        replicated=[name for name, p in plan if p.sharding_type == "data_parallel"],
        split_columns=[
            name for name, p in plan if p.sharding_type in _COLUMN_SPLITS and len(set(p.ranks)) > 1
        ],
    )


def is_unsupported_embedding(module: nn.Module) -> bool:
    """Whether a module that no adapter took looks like it holds embedding tables itself."""
    if isinstance(module, torchrec.EmbeddingBagCollection | torchrec.EmbeddingCollection):
        return False
    kinds = (
        nn.Embedding,
        nn.EmbeddingBag,
        torch.ao.nn.quantized.Embedding,
        torchrec.modules.embedding_modules.EmbeddingBagCollectionInterface,
        torchrec.modules.embedding_modules.EmbeddingCollectionInterface,
    )
    if isinstance(module, kinds):
        return True
    if "embedding" not in type(module).__name__.lower():
        return False
    if type(module).__module__.startswith(("fbgemm_gpu.", "torchrec.distributed.quant")):
        return "permute" not in type(module).__name__.lower()
    return any(p.dim() == 2 for p in module._parameters.values() if p is not None)
