"""Reads the table configs of any TorchRec collection: pooled or not, quantized or sharded."""

from collections.abc import Sequence
from typing import TypeAlias

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)

from rowdelta._compat import torchrec_modules
from rowdelta.specs import CollectionSpec, FeatureType, TableSpec, join, qualname

FloatCollection: TypeAlias = EmbeddingBagCollection | EmbeddingCollection

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
_SHARDED_BAGS = ShardedEmbeddingBagCollection | ShardedQuantEmbeddingBagCollection


def dtype_of(data_type: str) -> str:
    """Return the dtype for a name in TorchRec's ``DataType`` or FBGEMM's ``SparseType``."""
    return _DTYPES.get(data_type, data_type.lower())


def is_pooled(collection: nn.Module) -> bool:
    return isinstance(collection, EmbeddingBagCollectionInterface | _SHARDED_BAGS)


def container_name(collection: nn.Module) -> str:
    """Return the name of the collection's child that holds the tables."""
    return "embedding_bags" if is_pooled(collection) else "embeddings"


def table_configs(
    collection: EmbeddingBagCollectionInterface | EmbeddingCollectionInterface,
) -> list[BaseEmbeddingConfig]:
    if is_pooled(collection):
        return collection.embedding_bag_configs()
    return collection.embedding_configs()


def describe(
    collection: nn.Module, configs: Sequence[BaseEmbeddingConfig], prefix: str = ""
) -> CollectionSpec:
    """Make a collection's spec from these configs. ``prefix`` goes before each table's key."""
    tables = tuple(
        TableSpec(
            name=config.name,
            key=join(prefix, container_name(collection), config.name),
            rows=config.num_embeddings,
            dim=config.embedding_dim,
            dtype=dtype_of(config.data_type.name),
            pooling=config.pooling.name.lower() if is_pooled(collection) else "none",
            features=tuple(config.feature_names),
        )
        for config in configs
    )
    return CollectionSpec(qualname(type(collection)), _feature_type(collection), tables)


def _feature_type(collection: nn.Module) -> FeatureType:
    if isinstance(collection, EmbeddingBagCollectionInterface):
        is_weighted = collection.is_weighted()
    elif isinstance(collection, _SHARDED_BAGS):
        is_weighted = torchrec_modules.setting(collection, "is_weighted")
    else:
        return FeatureType.SEQUENCE
    return FeatureType.WEIGHTED_ID_LIST if is_weighted else FeatureType.ID_LIST


def altered_table(collection: FloatCollection) -> str | None:
    """Return the name of a table that would compute something else if rebuilt from its config."""
    tables = getattr(collection, container_name(collection))
    for config in table_configs(collection):
        table = tables[config.name]
        if type(table) not in (nn.Embedding, nn.EmbeddingBag):
            return config.name
        if table.padding_idx is not None or table.max_norm is not None or table.scale_grad_by_freq:
            return config.name
        if is_pooled(collection):
            pools_as_configured = table.mode == config.pooling.name.lower()
            if not pools_as_configured or not table.include_last_offset:
                return config.name
    return None
