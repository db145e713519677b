"""Adapts FBGEMM's training kernels: on their own, in a fused collection, or in a sharded one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, UntypedStorage
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv2D
from torchrec.modules.fused_embedding_modules import (
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
)

from rowdelta._compat import torchrec_modules
from rowdelta.errors import TrackingError
from rowdelta.model.adapters import configs
from rowdelta.model.adapters.collection import Collection, LookupSite, Sharding, SiteKind
from rowdelta.model.storage.caches import RowCache
from rowdelta.model.storage.tables import FusedOptimizer, Shard, attribute
from rowdelta.specs import CollectionSpec, FeatureType, TableSpec, qualname
from rowdelta.types import dtype_name

Kernel: TypeAlias = SplitTableBatchedEmbeddingBagsCodegen | DenseTableBatchedEmbeddingBagsCodegen
FusedCollection: TypeAlias = FusedEmbeddingBagCollection | FusedEmbeddingCollection

_COLUMN_SPLITS = ("column_wise", "table_column_wise", "grid_shard")
_STATELESS = ("SGD", "EXACT_SGD")
_OUTSIDE_BACKWARD = ("NONE", "ENSEMBLE_ROWWISE_ADAGRAD", "EMAINPLACE_ROWWISE_ADAGRAD")


def standalone_kernel(kernel: SplitTableBatchedEmbeddingBagsCodegen) -> Collection:
    weights = kernel.split_embedding_weights()
    names = kernel.table_names or [f"table_{index}" for index in range(len(weights))]
    pooling = kernel.pooling_mode.name.lower()
    tables = []
    for index, (name, weight) in enumerate(zip(names, weights, strict=True)):
        readers = [key for key, table in enumerate(kernel.feature_table_map) if table == index]
        features = tuple(f"feature_{key}" for key in readers)
        rows, dim = weight.shape
        tables.append(TableSpec(name, name, rows, dim, dtype_name(weight), pooling, features))
    feature_type = FeatureType.SEQUENCE if pooling == "none" else FeatureType.ID_LIST
    spec = CollectionSpec(qualname(type(kernel)), feature_type, tuple(tables))
    site = _kernel_site(kernel, spec, [(0, 0)] * len(tables))
    return Collection(spec, (site,), table_state=None, caches=_caches([site]))


def fused_collection(module: FusedCollection) -> Collection:
    """Adapt a fused collection. Its tables have a plain one's fqns, but lie in its kernels."""
    sites = []
    for kernel, kernel_configs in torchrec_modules.fused_kernels(module):
        spec = configs.describe(module, kernel_configs)
        dtype = dtype_name(kernel.split_embedding_weights()[0])  # it ignores the configs' data_type
        spec = replace(spec, tables=tuple(replace(table, dtype=dtype) for table in spec.tables))
        sites.append(_kernel_site(kernel, spec, [(0, 0)] * len(kernel_configs)))
    by_name = {table.name: table for site in sites for table in site.spec.tables}
    tables = tuple(by_name[config.name] for config in configs.table_configs(module))
    spec = replace(configs.describe(module, []), tables=tables)
    return Collection(spec, tuple(sites), (configs.container_name(module),), _caches(sites))


def retie_parameters(module: FusedCollection) -> None:
    """Make the parameters views of the kernels' rows again, which a deep copy's are not."""
    tables = module.get_submodule(configs.container_name(module))
    for kernel, kernel_configs in torchrec_modules.fused_kernels(module):
        for config, rows in zip(kernel_configs, kernel.split_embedding_weights(), strict=True):
            weight = attribute(tables, f"{config.name}.weight")()
            if weight.device == rows.device and weight.data_ptr() != rows.data_ptr():
                weight.data = rows


def mislabels_outputs(module: FusedCollection) -> bool:
    """Return whether outputs get wrong keys: TorchRec joins them by kernel, but names by table."""
    kernels = torchrec_modules.fused_kernels(module)
    by_kernel = [config.name for _, kernel_configs in kernels for config in kernel_configs]
    listed = [config.name for config in configs.table_configs(module)]
    return configs.is_pooled(module) and by_kernel != listed


def sharded_collection(
    module: ShardedEmbeddingBagCollection | ShardedEmbeddingCollection,
) -> Collection:
    sharding = _sharding(module)
    spec = configs.describe(module, torchrec_modules.sharded_configs(module))
    by_name = {table.name: table for table in spec.tables}
    sites = []
    for kernel, shards in torchrec_modules.sharded_kernels(module):
        tables, offsets = [], []
        for shard in shards:
            tables.append(replace(by_name[shard.name], rows=shard.local_rows, dim=shard.local_cols))
            offsets.append(shard.local_metadata.shard_offsets if shard.local_metadata else (0, 0))
        sites.append(_kernel_site(kernel, replace(spec, tables=tuple(tables)), offsets))
    return Collection(
        spec, tuple(sites), table_state=None, caches=_caches(sites), sharding=sharding
    )


def _sharding(module: ShardedEmbeddingBagCollection | ShardedEmbeddingCollection) -> Sharding:
    env = torchrec_modules.sharding_env(module)
    if isinstance(env, ShardingEnv2D):
        raise TrackingError(
            "2D parallelism (DMPCollection) is not supported: its replicas average their tables "
            "outside any optimizer. Shard the model with DistributedModelParallel."
        )
    replicated, split_columns = set(), set()
    for name, plan in module.module_sharding_plan.items():
        if plan.sharding_type == "data_parallel":
            replicated.add(name)
        elif plan.sharding_type in _COLUMN_SPLITS and len(set(plan.ranks)) > 1:
            split_columns.add(name)
    return Sharding(env.process_group, frozenset(replicated), frozenset(split_columns))


def _kernel_site(
    kernel: Kernel, spec: CollectionSpec, offsets: Sequence[Sequence[int]]
) -> LookupSite:
    """Make a kernel's site. ``spec`` has its shards' sizes, and ``offsets`` their (row, column)."""
    first = spec.tables[0].name
    if not isinstance(kernel, Kernel):
        raise TrackingError(
            f"table {first!r} runs on {type(kernel).__name__}, which cannot be tracked; "
            "shard it with the fused, fused_uvm, fused_uvm_caching or dense kernel"
        )
    optimizers = _fused_optimizers(kernel, spec)
    weights = _TableViews(kernel, kernel.split_embedding_weights)
    if not weights.of_table(0).is_floating_point():
        raise TrackingError(f"table {first!r} is trained in int8; use float weights")
    cache = RowCache(kernel) if isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen) else None
    shards = []
    for index, (table, (row, col)) in enumerate(zip(spec.tables, offsets, strict=True)):
        weight = functools.partial(weights.of_table, index)
        shards.append(Shard(weight, table.rows, table.dim, row, col, optimizers[index], cache))
    return LookupSite(kernel, SiteKind.KERNEL, spec, tuple(shards))


def _caches(sites: Sequence[LookupSite]) -> tuple[RowCache, ...]:
    return tuple(cache for site in sites if (cache := site.shards[0].cache) is not None)


def _fused_optimizers(kernel: Kernel, spec: CollectionSpec) -> Sequence[FusedOptimizer | None]:
    """Return the fused optimizer of each table, or None for each if the kernel has none."""
    count = len(spec.tables)
    if not isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen):
        return [None] * count
    name = kernel.optimizer.name
    if name in _OUTSIDE_BACKWARD:
        raise TrackingError(
            f"table {spec.tables[0].name!r} has the fused optimizer {name}, whose updates "
            "happen outside backward and cannot be seen; use another one"
        )
    if name in _STATELESS:
        return [FusedOptimizer(name, None)] * count
    states = _TableViews(kernel, lambda: [state[0] for state in kernel.split_optimizer_states()])
    return [FusedOptimizer(name, functools.partial(states.of_table, i)) for i in range(count)]


class _TableViews:
    """Caches a kernel's view of each table until its buffers move. FBGEMM makes all at once."""

    def __init__(self, kernel: Kernel, split: Callable[[], Sequence[Tensor]]) -> None:
        self._split = split
        names = ["weights"]
        if isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen):
            names = ["weights_host", "weights_dev", "weights_uvm"]
        self._buffers = [attribute(kernel, name) for name in names]
        self._sources: list[tuple[Callable[[], Tensor], int, UntypedStorage]] = []
        self._views: Sequence[Tensor] = []

    def of_table(self, index: int) -> Tensor:
        if self._has_moved():
            buffers = [(getter, getter()) for getter in self._buffers]
            in_use = [pair for pair in buffers if pair[1].numel()] or buffers
            sources = [(getter, id(buffer), buffer.untyped_storage()) for getter, buffer in in_use]
            self._views, self._sources = self._split(), sources
        return self._views[index]

    def _has_moved(self) -> bool:
        """Check only the buffers in use, mostly one: this runs several times per table and step."""
        for getter, identity, storage in self._sources:
            buffer = getter()
            if id(buffer) != identity or buffer.untyped_storage() is not storage:
                return True
        return not self._sources
