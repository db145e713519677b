"""What ``export`` traces in place of the ``forward`` of some TorchRec modules.

Each gives the same values as the module. For a float collection, the graph is smaller. A quantized
collection's own ``forward`` permutes and splits a KeyedJaggedTensor, and a trace of that refuses a
batch of one example, and a batch with no ids.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
from torchrec.quant import embedding_modules as quant

from rowdelta._compat import torch_nn, torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.ir.inputs import inverse_indices, jagged
from rowdelta.kernels.lookup_plan import MEAN, SUM
from rowdelta.model.adapters.configs import FloatCollection, altered_table
from rowdelta.model.adapters.quantized import QuantizedCollection
from rowdelta.model.storage.tables import attribute
from rowdelta.ops import lookup, strides
from rowdelta.specs import CollectionSpec, FeatureType
from rowdelta.tracking.pending.marks import bag_lengths

# One feature of one table: the feature's position in the batch, and the table's index.
_Route = tuple[int, int]


def can_bypass(module: nn.Module, spec: CollectionSpec) -> bool:
    """Return whether ``float_collection``, which calls none of the tables, fits the module."""
    if not isinstance(module, FloatCollection) or altered_table(module) is not None:
        return False
    tables = [module.get_submodule(table.key) for table in spec.tables]
    return not any(table.sparse or torch_nn.forward_hooks(table) for table in tables)


def float_collection(
    module: FloatCollection, spec: CollectionSpec, features: KeyedJaggedTensor
) -> KeyedTensor | dict[str, JaggedTensor]:
    """Look up ``features`` straight in the weights of the collection's tables."""
    position = {key: index for index, key in enumerate(features.keys())}
    routes = []
    for index, table in enumerate(spec.tables):
        _check_present(table.name, table.features, features.keys())
        routes += [(position[name], index) for name in table.features]
    weights = [attribute(module, table.tensor_name)() for table in spec.tables]
    if isinstance(module, EmbeddingBagCollection):
        return _pooled(module, spec, weights, routes, features)
    return _sequences(module, weights, routes, features)


def _pooled(
    module: EmbeddingBagCollection,
    spec: CollectionSpec,
    weights: list[Tensor],
    routes: list[_Route],
    features: KeyedJaggedTensor,
) -> KeyedTensor:
    triples = []
    for key, table in routes:
        mode = MEAN if spec.tables[table].pooling == "mean" else SUM
        triples += [key, table, mode]
    values, lengths, num_keys = features.values(), bag_lengths(features), len(features.keys())
    scales = features.weights() if spec.feature_type == FeatureType.WEIGHTED_ID_LIST else None
    widths = [spec.tables[table].dim for _, table in routes]
    pooled = lookup.op(weights, values, lengths, scales, triples, num_keys)
    if jagged.has_batch_sizes(features):
        pooled = _by_example(pooled, [key for key, _ in routes], widths, features)
    return KeyedTensor(torchrec_modules.output_names(module), widths, pooled)


def _by_example(
    pooled: Tensor, keys: list[int], widths: list[int], features: KeyedJaggedTensor
) -> Tensor:
    """Expand ``pooled``, which has a row for each bag, to a row for each example.

    The keys' columns are cut into pieces of one width, so that one ``index_select`` moves them all.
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
    routes: list[_Route],
    features: KeyedJaggedTensor,
) -> dict[str, JaggedTensor]:
    """Look up sequences with plain aten ops, since each has a data-dependent size of its own."""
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
        for name, (key, table) in zip(names, routes, strict=True)
    }


def for_quantized(module: QuantizedCollection) -> Callable[[KeyedJaggedTensor], Any] | None:
    """Return what to trace for a quantized collection, or None if its class has its own forward."""
    forward = _QUANTIZED_FORWARDS.get(type(module).forward)
    return None if forward is None else functools.partial(forward, module)


class _KernelInput(NamedTuple):
    """The features of a batch that one kernel looks up."""

    kernel: nn.Module
    ids: Tensor
    lengths: Tensor  # [features, batch]
    weights: Tensor | None

    def look_up(self) -> Tensor:
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(self.lengths.view(-1))
        return self.kernel.forward(self.ids, offsets.to(self.ids.dtype), self.weights)


def _kernel_inputs(
    module: QuantizedCollection, features: KeyedJaggedTensor, is_weighted: bool
) -> Iterator[_KernelInput]:
    if features.variable_stride_per_key():
        raise ExportError("a quantized collection does not take per-feature batch sizes")
    keys = features.keys()
    ids, weights = features.values(), features.weights() if is_weighted else None
    if not ids.is_cpu:
        ids = ids.int()  # as TorchRec passes them there
    lengths = lookup.by_key(bag_lengths(features), len(keys))
    ids_per_key = functools.cache(lambda: lookup.ids_per_key(lengths))  # it takes a sync

    for kernel, tables in torchrec_modules.quantized_kernels(module):
        positions = []
        for table in tables:
            _check_present(table.name, table.feature_names, keys)
            positions += [keys.index(name) for name in table.feature_names]
        if positions == list(range(len(keys))):
            yield _KernelInput(kernel, ids, lengths, weights)
            continue
        order = torch.tensor(positions, dtype=torch.int32, device=ids.device)
        num_ids = sum(ids_per_key()[position] for position in positions)
        its_lengths, its_ids, its_weights = torch.ops.fbgemm.permute_2D_sparse_data(
            order, lengths, ids, weights, num_ids
        )
        yield _KernelInput(kernel, its_ids, its_lengths, its_weights)


def _quantized_pooled(
    module: quant.EmbeddingBagCollection, features: KeyedJaggedTensor
) -> KeyedTensor:
    batches = _kernel_inputs(module, features, module.is_weighted())
    pooled = [batch.look_up() for batch in batches]
    widths = [
        table.embedding_dim
        for _, tables in torchrec_modules.quantized_kernels(module)
        for table in tables
        for _ in table.feature_names
    ]
    values = pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)
    return KeyedTensor(torchrec_modules.output_names(module), widths, values)


def _quantized_sequences(
    module: quant.EmbeddingCollection, features: KeyedJaggedTensor
) -> dict[str, JaggedTensor]:
    output = {}
    batches = _kernel_inputs(module, features, is_weighted=False)
    for batch, names in zip(batches, torchrec_modules.names_by_kernel(module), strict=True):
        sizes = lookup.ids_per_key(batch.lengths)
        rows, ids = batch.look_up().split(sizes), batch.ids.split(sizes)
        for key, name in enumerate(names):
            weights = ids[key] if module.need_indices() else None
            output[name] = JaggedTensor(rows[key], weights, batch.lengths[key])
    return output


def _quantized_processed(
    module: quant.FeatureProcessedEmbeddingBagCollection, features: KeyedJaggedTensor
) -> KeyedTensor:
    return _quantized_pooled(module, module.feature_processor(features))


def _quantized_remapped(
    module: QuantizedCollection, features: KeyedJaggedTensor
) -> tuple[KeyedTensor | dict[str, JaggedTensor], KeyedJaggedTensor]:
    rows = module.get_submodule(torchrec_modules.MC_COLLECTION)(features)
    if isinstance(module, quant.EmbeddingBagCollection):
        return _quantized_pooled(module, rows), rows
    return _quantized_sequences(module, rows), rows


_QUANTIZED_FORWARDS: dict[object, Callable[[Any, KeyedJaggedTensor], Any]] = {
    quant.EmbeddingBagCollection.forward: _quantized_pooled,
    quant.EmbeddingCollection.forward: _quantized_sequences,
    quant.FeatureProcessedEmbeddingBagCollection.forward: _quantized_processed,
    quant.QuantManagedCollisionEmbeddingBagCollection.forward: _quantized_remapped,
    quant.QuantManagedCollisionEmbeddingCollection.forward: _quantized_remapped,
}


def regroup(module: KTRegroupAsDict, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
    """Regroup with plain aten ops. The module's own ``forward`` would cache traced tensors."""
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


def _check_present(table: str, features: Sequence[str], keys: Sequence[str]) -> None:
    if missing := [name for name in features if name not in keys]:
        raise ExportError(f"the example lacks {missing}, which table {table!r} reads")
