"""Checks the jagged tensors of a request, and puts their keys in order.

TorchRec's own methods trust what they are given, so none that computes is called here.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta.errors import ArgumentError
from rowdelta.ops import bags, lookup

Jagged: TypeAlias = JaggedTensor | KeyedJaggedTensor


@dataclass(frozen=True)
class Batch:
    """The tensors of a jagged tensor. A JaggedTensor has one key.

    Attributes:
        sizes: Each key's number of values, if the host knows it.
        malformed: Set where the lengths were clamped instead of checked: whether that changed them.
    """

    values: Tensor
    weights: Tensor | None
    lengths: Tensor
    offsets: Tensor | None
    num_keys: int
    sizes: list[int] | None = None
    malformed: Tensor | None = None

    def field(self, name: str) -> Tensor | None:
        """What TorchRec's accessor of this name would return."""
        if name == "offsets" and self.offsets is None:
            return torch.nn.functional.pad(self.lengths.cumsum(0, dtype=self.lengths.dtype), (1, 0))
        return getattr(self, name)


def is_jagged(value: object) -> bool:
    return isinstance(value, JaggedTensor | KeyedJaggedTensor)


def require_dense(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise ArgumentError(f"{name} must be a dense tensor, not a sparse or nested one")


def unchecked(value: Jagged) -> Batch:
    """The batch of a jagged tensor that a module made, or that is being traced."""
    lengths, offsets = value.lengths_or_none(), value.offsets_or_none()
    if lengths is None:
        lengths = offsets.diff()
    num_keys = len(value.keys()) if isinstance(value, KeyedJaggedTensor) else 1
    return Batch(value.values(), value.weights_or_none(), lengths, offsets, num_keys)


def checked(value: Jagged, name: str) -> Batch:
    """A batch that is safe to index with. Raises for any fault that the host can see."""
    _check_shapes(value, name)
    batch = unchecked(value)
    num_ids = batch.values.shape[0]
    is_keyed = isinstance(value, KeyedJaggedTensor)
    has_one_batch_size = is_keyed and not value.variable_stride_per_key()
    num_runs = batch.num_keys if has_one_batch_size else 1
    bags.require_batch(batch.lengths.shape[0], num_runs, num_ids, name)
    if is_keyed:
        _check_keys(value, batch.lengths.shape[0], name)

    if not batch.lengths.is_cpu:
        cached = _cached_sizes(value, None, name) if has_one_batch_size else None
        return _clamped(replace(batch, sizes=cached))
    if batch.offsets is not None:
        bags.check_offsets(batch.offsets, num_ids, name)
    sizes = bags.check_lengths(batch.lengths, num_runs, num_ids, name)
    has_both = batch.offsets is not None and value.lengths_or_none() is not None
    if has_both and num_ids and _offsets_disagree(batch):
        raise ArgumentError(f"{name} has lengths and offsets that disagree")
    if not has_one_batch_size:
        return batch
    _cached_sizes(value, sizes, name)
    return Batch(batch.values, batch.weights, batch.lengths, batch.offsets, batch.num_keys, sizes)


def select_keys(batch: Batch, positions: Sequence[int]) -> Batch:
    """The batch of the keys at these positions. Off the CPU, it waits unless it has ``sizes``."""
    lengths = lookup.by_key(batch.lengths, batch.num_keys)
    sizes = lookup.ids_per_key(lengths) if batch.sizes is None else batch.sizes

    def pick(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([parts[position] for position in positions])

    selected = Batch(
        pick(batch.values.split(sizes)),
        None if batch.weights is None else pick(batch.weights.split(sizes)),
        pick(lengths.unbind()),
        None,
        len(positions),
        [sizes[position] for position in positions],
        batch.malformed,
    )
    # Off the CPU, nothing has compared cached sizes with the lengths.
    return selected if batch.malformed is None else _clamped(selected)


def _check_shapes(value: Jagged, name: str) -> None:
    values, weights = value.values(), value.weights_or_none()
    lengths, offsets = value.lengths_or_none(), value.offsets_or_none()
    require_dense(values, f"{name}.values()")
    if values.dim() == 0:
        raise ArgumentError(f"{name}.values() must have a dimension")
    if lengths is None and offsets is None:
        raise ArgumentError(f"{name} has neither lengths nor offsets")
    for field, tensor in (("weights", weights), ("lengths", lengths), ("offsets", offsets)):
        if tensor is None:
            continue
        label = f"{name}.{field}()"
        require_dense(tensor, label)
        if tensor.device != values.device:
            raise ArgumentError(f"{label} is on {tensor.device}, but the values on {values.device}")
        if field != "weights":
            bags.require_indices(tensor, label)
    if weights is not None and weights.shape[:1] != values.shape[:1]:
        raise ArgumentError(
            f"{name} has {len(values)} values, but weights of shape {tuple(weights.shape)}"
        )
    if lengths is not None and offsets is not None and len(lengths) != max(len(offsets) - 1, 0):
        raise ArgumentError(f"{name} has {len(lengths)} lengths, but {len(offsets)} offsets")


def _check_keys(features: KeyedJaggedTensor, num_bags: int, name: str) -> None:
    keys = features.keys()
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f"{name} must have a list of strings as its keys, not {keys!r}")
    if len(set(keys)) != len(keys):
        repeated = sorted({key for key in keys if keys.count(key) > 1})
        raise ArgumentError(f"{name} has the features {repeated} more than once")
    strides = features.stride_per_key()
    if features.variable_stride_per_key():
        fits = len(strides) == len(keys) and min(strides, default=0) >= 0
        fits = fits and sum(strides) == num_bags
    else:
        expected = [num_bags // max(len(keys), 1)] * len(keys)
        fits = list(strides) == expected == [features.stride()] * len(keys)
    if not fits:
        raise ArgumentError(
            f"{name} has {num_bags} bags for {len(keys)} keys, which does not fit its stride "
            f"({features.stride()}; by key, {strides})"
        )


def _cached_sizes(
    features: KeyedJaggedTensor, actual: list[int] | None, name: str
) -> list[int] | None:
    """``length_per_key``, if it is cached. Raises if a cache is wrong, as far as can be told."""
    sizes, starts = features.length_per_key_or_none(), features.offset_per_key_or_none()
    if sizes is not None:
        sizes = list(sizes)
        if actual is None:
            fits = len(sizes) == len(features.keys()) and min(sizes, default=0) >= 0
            fits = fits and sum(sizes) == len(features.values())
        else:
            fits = sizes == actual
        if not fits:
            raise ArgumentError(f"{name} has a wrong length_per_key, {sizes}")
    known = sizes if actual is None else actual
    if starts is None or known is None:
        return sizes
    if list(starts) != [0, *itertools.accumulate(known)]:
        raise ArgumentError(f"{name} has a wrong offset_per_key, {starts}")
    return sizes


def _offsets_disagree(batch: Batch) -> Tensor:
    assert batch.offsets is not None
    return (batch.offsets.diff() != batch.lengths).any()


def _clamped(batch: Batch) -> Batch:
    lengths = bags.clamp_lengths(batch.lengths, batch.values.shape[0])
    malformed = (lengths != batch.lengths).any()
    if batch.offsets is not None:
        malformed |= _offsets_disagree(batch) | batch.offsets[:1].any()
    if batch.malformed is not None:
        malformed |= batch.malformed
    return replace(batch, lengths=lengths, offsets=None, malformed=malformed)
