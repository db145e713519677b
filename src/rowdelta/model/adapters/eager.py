"""Adapts float tables that are ordinary parameters: TorchRec's collections and torch's modules."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from rowdelta._compat import torch_nn
from rowdelta.model.adapters import configs
from rowdelta.model.adapters.collection import Collection, LookupSite, SiteKind
from rowdelta.model.adapters.configs import FloatCollection
from rowdelta.model.adapters.wrappers import unwrap
from rowdelta.model.storage.tables import Shard, attribute
from rowdelta.specs import CollectionSpec, FeatureType, TableSpec, qualname
from rowdelta.types import dtype_name

PlainTable = nn.Embedding | nn.EmbeddingBag
# The module of each table of a TorchRec collection, and what the collection's config says of it.
ConfiguredTables = Mapping[nn.Module, tuple[TableSpec, FeatureType]]


def collection(module: FloatCollection) -> Collection | None:
    """Adapt a collection, or return None if it may transform its ids or rows.

    The walk then goes on into the collection, and adapts each table as a ``plain_table``.
    """
    if not _keeps_forward(module, EmbeddingBagCollection, EmbeddingCollection):
        return None
    container = configs.container_name(module)
    tables = list(getattr(module, container).values())
    for table in tables:
        if type(table) not in (nn.Embedding, nn.EmbeddingBag) or table.max_norm is not None:
            return None

    spec = configs.describe(module, configs.table_configs(module))
    pairs = zip(spec.tables, tables, strict=True)
    spec = replace(spec, tables=tuple(_as_built(configured, table) for configured, table in pairs))
    shards = tuple(whole_shard(module, table) for table in spec.tables)
    return Collection(spec, (LookupSite(module, SiteKind.COLLECTION, spec, shards),), (container,))


def configured_tables(module: FloatCollection) -> ConfiguredTables:
    """Return the configs of a collection whose tables are adapted one by one."""
    spec = configs.describe(module, configs.table_configs(module))
    return {
        unwrap(module.get_submodule(table.key)): (replace(table, key=""), spec.feature_type)
        for table in spec.tables
    }


def plain_table(module: PlainTable, configured: ConfiguredTables) -> Collection | None:
    """Adapt one of torch's modules. Unless it is ``configured``, the walk names its table later."""
    if not _keeps_forward(module, nn.Embedding, nn.EmbeddingBag):
        return None
    if "weight" not in torch_nn.parameters(module):  # it is computed, as by a parametrization
        return None
    if isinstance(module, nn.EmbeddingBag):
        kind, feature_type = SiteKind.EMBEDDING_BAG, FeatureType.ID_LIST
    else:
        kind, feature_type = SiteKind.EMBEDDING, FeatureType.SEQUENCE
    table = TableSpec(name="", key="", rows=0, dim=0, dtype="", pooling="", features=())
    if module in configured:
        table, feature_type = configured[module]

    table = _as_built(table, module)
    spec = CollectionSpec(qualname(type(module)), feature_type, (table,), keyed=False)
    site = LookupSite(module, kind, spec, (whole_shard(module, table),))
    return Collection(spec, (site,), ("weight",))


def whole_shard(module: nn.Module, table: TableSpec) -> Shard:
    return Shard(attribute(module, table.tensor_name), table.rows, table.dim)


def _as_built(spec: TableSpec, table: PlainTable) -> TableSpec:
    """Update a spec from its module, which may have been cast, resized or given another mode."""
    rows, dim = table.weight.shape
    pooling = table.mode if isinstance(table, nn.EmbeddingBag) else "none"
    return replace(spec, rows=rows, dim=dim, dtype=dtype_name(table.weight), pooling=pooling)


def _keeps_forward(module: nn.Module, *bases: type[nn.Module]) -> bool:
    return any(type(module).forward is base.forward for base in bases)
