"""Converts a batch with or without per-feature batch sizes to the form that its reader takes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import inverse_indices, jagged, malformed
from rowdelta.ir.inputs.jagged import JaggedBatch
from rowdelta.kernels import transfer
from rowdelta.model.adapters.configs import table_configs
from rowdelta.model.storage.scratch import scratch_child
from rowdelta.ops import strides
from rowdelta.tracking.pending.marks import Marks


def with_strides(batch: JaggedBatch, num_ranks: int | None) -> JaggedBatch:
    """Give the batch strides on the host, for ``num_ranks`` ranks. None allows any number."""
    given = batch.strides
    if given is None:
        size = batch.lengths.shape[0] // batch.num_keys
        given = torch.full([batch.num_keys, 1], size, dtype=torch.int32, device=transfer.HOST)
    if num_ranks is not None and given.shape[1] != num_ranks:
        # A model that is not sharded reads only each key's total.
        given = torch.nn.functional.pad(given.sum(1, keepdim=True), (0, num_ranks - 1))
    return replace(batch, strides=given)


def with_inverse(
    batch: JaggedBatch, keys: Sequence[str], read: Sequence[int], name: str
) -> JaggedBatch:
    """Give the batch a row of inverse indices for each key, safe to use for those at ``read``."""
    if batch.inverse is None:
        own_bags = torch.arange(_batch_size(batch, read, name), device=batch.lengths.device)
        return replace(batch, inverse=(keys, own_bags.repeat(len(keys), 1)))

    keys_read = [keys[position] for position in read]
    numbers = inverse_indices.row_numbers(batch.inverse, keys_read)
    if missing := [key for key, number in zip(keys_read, numbers, strict=True) if number is None]:
        raise ArgumentError(
            f"{name}.inverse_indices() lacks the features {missing}; "
            f"it has {list(batch.inverse[0])}"
        )
    rows, flag = inverse_indices.take_rows(batch.inverse[1], numbers), batch.malformed
    if not torch.compiler.is_compiling():
        given, sizes = rows, batch.bags_per_key()
        rows = strides.safe_indices(given, [sizes[position] for position in read], keys_read, name)
        if flag is not None:
            flag = flag | (rows != given).any()
    row_of_key = {position: row for row, position in enumerate(read)}
    rows = inverse_indices.take_rows(rows, [row_of_key.get(at) for at in range(len(keys))])
    return replace(batch, inverse=(keys, rows), malformed=flag)


def _batch_size(batch: JaggedBatch, read: Sequence[int], name: str) -> int:
    """Return the size of a batch without inverse indices, whose bag ``i`` is example ``i``'s."""
    if batch.strides is None:
        return batch.lengths.shape[0] // batch.num_keys
    if not read:
        return functools.reduce(torch.sym_max, batch.bags_per_key())
    if torch.compiler.is_compiling():
        own_bags = strides.example_op(
            batch.lengths, batch.strides, None, list(read), batch.num_keys
        )
        return own_bags.shape[0]
    sizes = batch.bags_per_key()
    return strides.common_size([sizes[position] for position in read], name)


def fit_batch_sizes(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Check and convert per-feature batch sizes, in a rebuilt EmbeddingBagCollection's pre-hook."""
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
    batch = with_inverse(batch, keys, read, name)
    marks = scratch_child(module)
    if batch.malformed is not None:
        malformed.report(batch.malformed, marks.counts if isinstance(marks, Marks) else None)
    if isinstance(module, EmbeddingBagCollection):
        return _as_features(batch, keys, read)
    return _expanded(batch, keys, read)  # a quantized collection ignores the batch sizes


def _as_features(batch: JaggedBatch, keys: Sequence[str], read: Sequence[int]) -> KeyedJaggedTensor:
    """Convert a result of ``with_inverse`` to what TorchRec's float collections take."""
    assert batch.inverse is not None
    rows: dict[str, Tensor] = {}
    for position in read:
        name, row = inverse_indices.name_of_row(keys[position]), batch.inverse[1][position]
        # Features that share a row may have been clamped differently.
        rows[name] = torch.minimum(rows[name], row) if name in rows else row
    return KeyedJaggedTensor(
        list(keys),
        batch.values,
        batch.weights,
        batch.lengths,
        stride_per_key_per_rank=batch.strides,
        length_per_key=batch.sizes if batch.malformed is None else None,
        inverse_indices=(list(rows), torch.stack(list(rows.values()))),
    )


def _expanded(batch: JaggedBatch, keys: Sequence[str], read: Sequence[int]) -> KeyedJaggedTensor:
    """Apply the inverse indices of the keys at ``read``, so that each example has its own bag."""
    assert batch.inverse is not None
    by_key = batch.lengths_by_key()
    starts = _starts(by_key.flatten()).view_as(by_key)
    positions = transfer.integers(read, by_key.device)
    chosen = positions.unsqueeze(1), batch.inverse[1][positions]
    lengths = by_key[chosen].flatten()
    shifts = (starts[chosen].flatten() - _starts(lengths)).repeat_interleave(lengths.long())
    sources = torch.arange(len(shifts), device=shifts.device) + shifts
    weights = None if batch.weights is None else batch.weights[sources]
    names = [keys[position] for position in read]
    return KeyedJaggedTensor(names, batch.values[sources], weights, lengths)


def _starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths
