"""What a quantized collection computes under ``rowdelta.export``.

Its own ``forward`` permutes and splits a KeyedJaggedTensor. Traced, that refuses a batch of one
example, and a batch with no ids.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.quant import embedding_modules as quant

from rowdelta._compat import torchrec_modules
from rowdelta.errors import ExportError
from rowdelta.model.adapters.quantized import QuantizedCollection
from rowdelta.ops import lookup
from rowdelta.tracking.pending.marks import bag_lengths


def forward_of(module: QuantizedCollection) -> Callable[[KeyedJaggedTensor], Any] | None:
    """None if the module's own ``forward`` must be traced, as that of a subclass must."""
    stand_in = _STAND_INS.get(type(module).forward)
    return None if stand_in is None else functools.partial(stand_in, module)


class _Batch(NamedTuple):
    """One kernel's share of a batch."""

    kernel: nn.Module
    ids: Tensor
    lengths: Tensor  # [features, batch]
    weights: Tensor | None

    def look_up(self) -> Tensor:
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(self.lengths.view(-1))
        return self.kernel.forward(self.ids, offsets.to(self.ids.dtype), self.weights)


def _batches(
    module: QuantizedCollection, features: KeyedJaggedTensor, is_weighted: bool
) -> Iterator[_Batch]:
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
            missing = [name for name in table.feature_names if name not in keys]
            if missing:
                raise ExportError(f"the example lacks {missing}, which table {table.name!r} reads")
            positions += [keys.index(name) for name in table.feature_names]
        if positions == list(range(len(keys))):
            yield _Batch(kernel, ids, lengths, weights)
            continue
        order = torch.tensor(positions, dtype=torch.int32, device=ids.device)
        num_ids = sum(ids_per_key()[position] for position in positions)
        its_lengths, its_ids, its_weights = torch.ops.fbgemm.permute_2D_sparse_data(
            order, lengths, ids, weights, num_ids
        )
        yield _Batch(kernel, its_ids, its_lengths, its_weights)


def _pooled(module: quant.EmbeddingBagCollection, features: KeyedJaggedTensor) -> KeyedTensor:
    pooled = [batch.look_up() for batch in _batches(module, features, module.is_weighted())]
    widths = [
        table.embedding_dim
        for _, tables in torchrec_modules.quantized_kernels(module)
        for table in tables
        for _ in table.feature_names
    ]
    values = pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)
    return KeyedTensor(torchrec_modules.output_names(module), widths, values)


def _sequences(
    module: quant.EmbeddingCollection, features: KeyedJaggedTensor
) -> dict[str, JaggedTensor]:
    output = {}
    batches = _batches(module, features, is_weighted=False)
    for batch, names in zip(batches, torchrec_modules.names_by_kernel(module), strict=True):
        sizes = lookup.ids_per_key(batch.lengths)
        rows, ids = batch.look_up().split(sizes), batch.ids.split(sizes)
        for key, name in enumerate(names):
            weights = ids[key] if module.need_indices() else None
            output[name] = JaggedTensor(rows[key], weights, batch.lengths[key])
    return output


def _processed(
    module: quant.FeatureProcessedEmbeddingBagCollection, features: KeyedJaggedTensor
) -> KeyedTensor:
    return _pooled(module, module.feature_processor(features))


def _remapped(
    module: QuantizedCollection, features: KeyedJaggedTensor
) -> tuple[KeyedTensor | dict[str, JaggedTensor], KeyedJaggedTensor]:
    rows = module.get_submodule(torchrec_modules.MC_COLLECTION)(features)
    if isinstance(module, quant.EmbeddingBagCollection):
        return _pooled(module, rows), rows
    return _sequences(module, rows), rows


_STAND_INS: dict[object, Callable[[Any, KeyedJaggedTensor], Any]] = {
    quant.EmbeddingBagCollection.forward: _pooled,
    quant.EmbeddingCollection.forward: _sequences,
    quant.FeatureProcessedEmbeddingBagCollection.forward: _processed,
    quant.QuantManagedCollisionEmbeddingBagCollection.forward: _remapped,
    quant.QuantManagedCollisionEmbeddingCollection.forward: _remapped,
}
