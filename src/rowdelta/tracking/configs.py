"""The table configs of a TorchRec collection, pooled or not."""

from typing import Any

from torch import nn


def is_pooled(collection: Any) -> bool:
    return hasattr(collection, "embedding_bags")


def container_name(collection: Any) -> str:
    """The name of the child that holds the tables."""
    return "embedding_bags" if is_pooled(collection) else "embeddings"


def table_configs(collection: Any) -> list[Any]:
    if is_pooled(collection):
        return collection.embedding_bag_configs()
    return collection.embedding_configs()


def altered_table(collection: Any) -> str | None:
    """The name of a table that would compute something else if built anew from its config."""
    pooled, tables = is_pooled(collection), getattr(collection, container_name(collection))
    for config in table_configs(collection):
        table = tables[config.name]
        if (
            type(table) not in (nn.Embedding, nn.EmbeddingBag)
            or (table.padding_idx, table.max_norm, table.scale_grad_by_freq) != (None, None, False)
            or (
                pooled
                and (table.mode != config.pooling.name.lower() or not table.include_last_offset)
            )
        ):
            return config.name
    return None
