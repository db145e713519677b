"""Fits per-feature batch sizes to what a rebuilt EmbeddingBagCollection takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from rowdelta.ir.inputs import batch_sizes, jagged, malformed
from rowdelta.model.adapters.configs import table_configs
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.tracking.pending.marks import Marks


def fit_batch_sizes(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> Any:
    """A pre-hook for a rebuilt EmbeddingBagCollection, which trusts per-feature batch sizes."""
    features = args[0] if args else (kwargs or {}).get("features")
    if torch.compiler.is_compiling() or not jagged.has_batch_sizes(features):
        return None
    fitted = _fitted(module, features, "features")
    if kwargs is None:
        return (fitted, *args[1:])
    if args:
        return (fitted, *args[1:]), kwargs
    return args, {**kwargs, "features": fitted}


def _fitted(module: nn.Module, features: KeyedJaggedTensor, name: str) -> KeyedJaggedTensor:
    batch, keys = jagged.checked(features, name), features.keys()
    wanted = [feature for config in table_configs(module) for feature in config.feature_names]
    read = sorted(set(jagged.positions_of(wanted, keys, name)))
    batch = batch_sizes.with_inverse(batch, keys, read, name)
    marks = scratch_child(module)
    if batch.malformed is not None:
        malformed.note(batch.malformed, marks.counts if isinstance(marks, Marks) else None)
    if isinstance(module, EmbeddingBagCollection):
        return batch_sizes.as_features(batch, keys, read)
    return batch_sizes.written_out(batch, keys, read)  # once quantized, it ignores the batch sizes
