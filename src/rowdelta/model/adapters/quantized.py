"""Adapts TorchRec's quantized collections, sharded or not, whose rows lie in inference kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from torch import Tensor, nn
from torchrec.distributed.quant_embedding import ShardedQuantEmbeddingCollection
from torchrec.distributed.quant_embeddingbag import (
    ShardedQuantEmbeddingBagCollection,
    ShardedQuantFeatureProcessedEmbeddingBagCollection,
)
from torchrec.quant import embedding_modules as quant

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import TrackingError
from rowdelta.model.adapters import configs, inference
from rowdelta.model.adapters.collection import Collection, LookupSite, SiteKind
from rowdelta.model.storage.tables import Shard, attribute
from rowdelta.specs import TableSpec, join

QuantizedCollection: TypeAlias = quant.EmbeddingBagCollection | quant.EmbeddingCollection
ShardedCollection: TypeAlias = ShardedQuantEmbeddingBagCollection | ShardedQuantEmbeddingCollection

_RETURN_THEIR_ROWS = (
    quant.QuantManagedCollisionEmbeddingBagCollection.forward,
    quant.QuantManagedCollisionEmbeddingCollection.forward,
)


def adapt(module: nn.Module) -> Collection | None:
    """Adapt a quantized module, or return None for any other, or for a key-value kernel."""
    is_kernel = torch_nn.class_forward(module) is inference.InferenceKernel.forward
    if is_kernel and inference.is_plain_kernel(module):
        return inference.standalone_kernel(module)
    if isinstance(module, QuantizedCollection):
        kernels = [kernel for kernel, _ in torchrec_modules.quantized_kernels(module)]
        if all(map(inference.is_plain_kernel, kernels)):
            return collection(module)
    if isinstance(module, ShardedCollection):
        has_id_maps = hasattr(module, torchrec_modules.MC_COLLECTION)  # one for each device
        if not has_id_maps and all(map(inference.is_plain_kernel, module.tbes_configs())):
            return sharded_collection(module)
    return None


def collection(module: QuantizedCollection) -> Collection:
    """Adapt an unsharded collection. Its tables keep the fqns that they had in the float model."""
    kind, prefix, renamed, sees_rows = SiteKind.COLLECTION, "", {}, True
    if isinstance(module, quant.FeatureProcessedEmbeddingBagCollection):
        prefix = torchrec_modules.FP_TABLES
        renamed = {"feature_processor": torchrec_modules.FP_PROCESSORS}
    elif torchrec_modules.is_quantized_with_collisions(module):
        kind, prefix = SiteKind.REMAPPING_COLLECTION, torchrec_modules.MC_TABLES
        sees_rows = type(module).forward in _RETURN_THEIR_ROWS

    kernels = torchrec_modules.quantized_kernels(module)
    tables, shards = [], []
    for number, (kernel, kernel_configs) in enumerate(kernels):
        configured = configs.describe(module, kernel_configs, prefix).tables
        stored = inference.stored_tables(kernel, number)
        for table, (shard, packed) in zip(configured, stored, strict=True):
            tables.append(replace(_with_rows(table, shard.rows), packed=packed))
            shards.append(shard)

    spec = replace(configs.describe(module, []), tables=tuple(tables), renamed=renamed)
    site = LookupSite(module, kind, spec, tuple(shards))
    table_state = (configs.container_name(module), "tbes")
    return Collection(spec, (site,), table_state, sees_rows=sees_rows)


def sharded_collection(module: ShardedCollection) -> Collection:
    """Adapt a sharded collection, all of whose shards are in this process.

    The module itself is the site, since it gets global ids. Its kernels get ids that are local to
    a row shard, and repeated for each column shard.
    """
    prefix, dense = "", {}
    if isinstance(module, ShardedQuantFeatureProcessedEmbeddingBagCollection):
        prefix, dense = torchrec_modules.FP_TABLES, _processor_state(module)

    found = _shards_by_name(module)
    spec = configs.describe(module, configs.table_configs(module), prefix)
    tables, grids = [], {}
    for table in spec.tables:
        grid = sorted(found[table.name], key=lambda shard: (shard.row_offset, shard.col_offset))
        tables.append(_with_rows(table, grid[-1].row_offset + grid[-1].rows))
        _check_grid(tables[-1], grid)
        grids[table.key] = tuple(grid)

    spec = replace(spec, tables=tuple(tables))
    site = LookupSite(module, SiteKind.INPUT_DIST, spec, tuple(grid[0] for grid in grids.values()))
    caches = inference.caches_of(list(module.tbes_configs()))
    return Collection(
        spec, (site,), table_state=None, caches=caches, shard_grids=grids, dense=dense
    )


def _with_rows(configured: TableSpec, rows: int) -> TableSpec:
    if rows == configured.rows:
        return configured
    return replace(configured, rows=rows, unpruned_rows=configured.rows)


def _shards_by_name(module: ShardedCollection) -> dict[str, list[Shard]]:
    found: dict[str, list[Shard]] = {}
    for number, (kernel, group) in enumerate(module.tbes_configs().items()):
        stored = inference.stored_tables(kernel, number)
        for config, (shard, _) in zip(group.embedding_tables, stored, strict=True):
            row, col = config.local_metadata.shard_offsets
            if shard.rows:
                placed = replace(shard, row_offset=row, col_offset=col)
                found.setdefault(config.name, []).append(placed)
    return found


def _check_grid(table: TableSpec, grid: Sequence[Shard]) -> None:
    """Raise unless the shards tile the table. TorchRec may count scale and padding as columns."""
    width = max(shard.col_offset + shard.cols for shard in grid)
    cells = sum(shard.rows * shard.cols for shard in grid)
    if width != table.dim or cells != table.rows * table.dim:
        raise TrackingError(
            f"the shards of table {table.name!r} do not make up {table.rows} rows of {table.dim} "
            f"columns: they are {width} columns wide. Before quantizing, call TorchRec's "
            "quant_prep_enable_quant_state_dict_split_scale_bias_for_types."
        )


def _processor_state(
    module: ShardedQuantFeatureProcessedEmbeddingBagCollection,
) -> dict[str, list[Callable[[], Tensor]]]:
    """Return getters of the feature processor's tensors, of which each device has a copy."""
    copies = list(module.feature_processors_per_rank)
    return {
        join(torchrec_modules.FP_PROCESSORS, name): [attribute(copy, name) for copy in copies]
        for name in copies[0].state_dict()
    }
