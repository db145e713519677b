"""What a collection computes under ``rowdelta.export``: the same values from a smaller graph."""

from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor

from rowdelta.errors import ExportError
from rowdelta.ops import lookup
from rowdelta.specs import CollectionSpec, FeatureType
from rowdelta.tracking import torchrec_internals
from rowdelta.tracking.configs import altered_table
from rowdelta.tracking.marks import bag_lengths


def can_fuse(module: nn.Module, spec: CollectionSpec) -> bool:
    """Whether nothing is lost by bypassing the collection's table modules."""
    if not spec.keyed or any(table.packed for table in spec.tables) or altered_table(module):
        return False
    tables = [module.get_submodule(table.key) for table in spec.tables]
    return not any(t.sparse or t._forward_hooks or t._forward_pre_hooks for t in tables)


def forward(module: Any, spec: CollectionSpec, features: KeyedJaggedTensor) -> Any:
    position = {key: index for index, key in enumerate(features.keys())}
    for table in spec.tables:
        if missing := [name for name in table.features if name not in position]:
            raise ExportError(f"the example lacks {missing}, which table {table.name!r} reads")
    lookups = [
        (position[name], index) for index, t in enumerate(spec.tables) for name in t.features
    ]
    weights = [module.get_submodule(table.key).weight for table in spec.tables]
    values, lengths, num_keys = features.values(), bag_lengths(features), len(features.keys())

    if isinstance(module, EmbeddingBagCollection):
        modes = [lookup.MEAN if t.pooling == "mean" else lookup.SUM for t in spec.tables]
        routes = [n for key, table in lookups for n in (key, table, modes[table])]
        scales = features.weights() if spec.feature_type == FeatureType.WEIGHTED_ID_LIST else None
        return KeyedTensor(
            keys=torchrec_internals.output_names(module),
            length_per_key=[spec.tables[table].dim for _, table in lookups],
            values=lookup.op(weights, values, lengths, scales, routes, num_keys),
        )

    # Each sequence has a data-dependent size of its own, so these lookups stay plain aten.
    lengths = lookup.by_key(lengths, num_keys)
    ids = values.split(lookup.ids_per_key(lengths))
    names = [name for names in module.embedding_names_by_table() for name in names]
    return {
        name: JaggedTensor(
            values=torch.embedding(weights[table], ids[key]).float(),
            lengths=lengths[key],
            weights=ids[key] if module.need_indices() else None,
        )
        for name, (key, table) in zip(names, lookups, strict=True)
    }
