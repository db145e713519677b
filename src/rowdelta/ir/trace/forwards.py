"""What some modules compute under ``rowdelta.export``: the same values, from a smaller graph."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.regroup import KTRegroupAsDict

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.kernels.lookup_plan import MEAN, SUM
from rowdelta.model.adapters.configs import FloatCollection, altered_table
from rowdelta.model.storage.tables import attribute
from rowdelta.ops import lookup, strides
from rowdelta.specs import CollectionSpec, FeatureType
from rowdelta.tracking.pending.marks import bag_lengths


def can_bypass_tables(module: nn.Module, spec: CollectionSpec) -> bool:
    """Whether nothing is lost by reading a collection's weights without calling its tables."""
    if not isinstance(module, FloatCollection) or altered_table(module) is not None:
        return False
    tables = [module.get_submodule(table.key) for table in spec.tables]
    return not any(table.sparse or torch_nn.forward_hooks(table) for table in tables)


class _Lookup(NamedTuple):
    """One feature of one table: the feature's position in the batch, and the table's index."""

    key: int
    table: int


def collection_forward(
    module: FloatCollection, spec: CollectionSpec, features: KeyedJaggedTensor
) -> KeyedTensor | dict[str, JaggedTensor]:
    position = {key: index for index, key in enumerate(features.keys())}
    lookups = []
    for index, table in enumerate(spec.tables):
        missing = [name for name in table.features if name not in position]
        if missing:
            raise ExportError(f"the example lacks {missing}, which table {table.name!r} reads")
        lookups += [_Lookup(position[name], index) for name in table.features]
    weights = [attribute(module, table.tensor_name)() for table in spec.tables]
    if isinstance(module, EmbeddingBagCollection):
        return _pooled(module, spec, weights, lookups, features)
    return _sequences(module, weights, lookups, features)


def _pooled(
    module: EmbeddingBagCollection,
    spec: CollectionSpec,
    weights: list[Tensor],
    lookups: list[_Lookup],
    features: KeyedJaggedTensor,
) -> KeyedTensor:
    triples = []
    for key, table in lookups:
        mode = MEAN if spec.tables[table].pooling == "mean" else SUM
        triples += [key, table, mode]
    values, lengths, num_keys = features.values(), bag_lengths(features), len(features.keys())
    scales = features.weights() if spec.feature_type == FeatureType.WEIGHTED_ID_LIST else None
    widths = [spec.tables[table].dim for _, table in lookups]
    pooled = lookup.op(weights, values, lengths, scales, triples, num_keys)
    if jagged.has_batch_sizes(features):
        pooled = _by_example(pooled, [key for key, _ in lookups], widths, features)
    return KeyedTensor(torchrec_modules.output_names(module), widths, pooled)


def _by_example(
    pooled: Tensor, keys: list[int], widths: list[int], features: KeyedJaggedTensor
) -> Tensor:
    """``pooled`` has a row for each bag. Give each example the bag that each key has for it.

    The blocks are cut into pieces of one width, so that one ``index_select`` moves them all.
    """
    batch, piece = jagged.unchecked(features), math.gcd(*widths)
    key_of_piece = []
    for key, width in zip(keys, widths, strict=True):
        key_of_piece += [key] * (width // piece)
    inverse = None
    if batch.inverse is not None:
        inverse = inverse_indices.rows_for(batch.inverse, features.keys())
    bags = strides.example_op(batch.lengths, batch.strides, inverse, key_of_piece, batch.num_keys)
    sources = bags * len(key_of_piece) + torch.arange(len(key_of_piece), device=bags.device)
    pieces = pooled.view(pooled.shape[0] * len(key_of_piece), piece)
    return pieces.index_select(0, sources.view(-1)).view(bags.shape[0], sum(widths))


def _sequences(
    module: EmbeddingCollection,
    weights: list[Tensor],
    lookups: list[_Lookup],
    features: KeyedJaggedTensor,
) -> dict[str, JaggedTensor]:
    """Each sequence has a data-dependent size of its own, so these lookups stay plain aten."""
    batch = jagged.unchecked(features)
    by_key = batch.lengths_by_key()
    ids = batch.values.split(lookup.ids_per_key(by_key))
    lengths = by_key if batch.strides is None else batch.lengths_of_each_key()
    names = [name for of_table in module.embedding_names_by_table() for name in of_table]
    return {
        name: JaggedTensor(
            values=torch.embedding(weights[table], ids[key]).float(),
            lengths=lengths[key],
            weights=ids[key] if module.need_indices() else None,
        )
        for name, (key, table) in zip(names, lookups, strict=True)
    }


def regroup_forward(module: KTRegroupAsDict, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
    """In plain aten. The module's own forward would cache traced tensors in the model."""
    keys = torchrec_modules.setting(module, "keys")
    groups = torchrec_modules.setting(module, "groups")
    data_type = torchrec_modules.setting(module, "emb_dtype")
    blocks: dict[str, Tensor] = {}
    for keyed in keyed_tensors:
        blocks |= keyed.to_dict()
    dim = keyed_tensors[0].key_dim()
    regrouped = {
        key: torch.cat([blocks[name] for name in names], dim)
        for key, names in zip(keys, groups, strict=True)
    }
    if data_type is None:
        return regrouped
    return {key: tensor.to(data_type_to_dtype(data_type)) for key, tensor in regrouped.items()}
