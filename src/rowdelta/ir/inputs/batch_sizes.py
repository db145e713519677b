"""Fits a batch, with or without per-feature batch sizes, to the form that its reader takes."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs import inverse_indices
from rowdelta.ir.inputs.jagged import Batch
from rowdelta.kernels import transfer
from rowdelta.ops import strides


def with_strides(batch: Batch, num_ranks: int | None) -> Batch:
    """The batch, with strides on the host for that many ranks, or for any number."""
    given = batch.strides
    if given is None:
        size = batch.lengths.shape[0] // batch.num_keys
        given = torch.full([batch.num_keys, 1], size, dtype=torch.int32, device=transfer.HOST)
    if num_ranks is not None and given.shape[1] != num_ranks:
        # A model that is not sharded reads only each key's total.
        given = torch.nn.functional.pad(given.sum(1, keepdim=True), (0, num_ranks - 1))
    return replace(batch, strides=given)


def without_strides(batch: Batch, name: str) -> Batch:
    """The batch, if its keys have one batch size all the same."""
    if torch.compiler.is_compiling() or len(set(batch.bags_per_key())) > 1:
        raise ArgumentError(
            f"{name} has per-feature batch sizes, but the program was exported without them; "
            "export it with an example that has stride_per_key_per_rank"
        )
    return replace(batch, strides=None)


def with_inverse(batch: Batch, keys: Sequence[str], read: Sequence[int], name: str) -> Batch:
    """The batch, with a row of inverse indices for each key. Those at ``read`` are safe to use."""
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
    rows, malformed = inverse_indices.take_rows(batch.inverse[1], numbers), batch.malformed
    if not torch.compiler.is_compiling():
        given, sizes = rows, batch.bags_per_key()
        rows = strides.safe_indices(given, [sizes[position] for position in read], keys_read, name)
        if malformed is not None:
            malformed = malformed | (rows != given).any()
    row_of_key = {position: row for row, position in enumerate(read)}
    rows = inverse_indices.take_rows(rows, [row_of_key.get(at) for at in range(len(keys))])
    return replace(batch, inverse=(keys, rows), malformed=malformed)


def _batch_size(batch: Batch, read: Sequence[int], name: str) -> int:
    """Of a batch without inverse indices, in which bag ``i`` of each key is example ``i``'s."""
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


def as_features(batch: Batch, keys: Sequence[str], read: Sequence[int]) -> KeyedJaggedTensor:
    """A result of ``with_inverse``, as TorchRec's float collections take it."""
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


def written_out(batch: Batch, keys: Sequence[str], read: Sequence[int]) -> KeyedJaggedTensor:
    """The keys at ``read`` of a result of ``with_inverse``, with a copy of each example's bag."""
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
