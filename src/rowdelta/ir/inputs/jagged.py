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

from rowdelta._compat import torchrec_jagged
from rowdelta.errors import ArgumentError
from rowdelta.ir.inputs.inverse_indices import Inverse
from rowdelta.ops import bags, lookup, strides

Jagged: TypeAlias = JaggedTensor | KeyedJaggedTensor


@dataclass(frozen=True)
class JaggedBatch:
    """The tensors of a KeyedJaggedTensor, or of a JaggedTensor, which counts as one key.

    Attributes:
        sizes: Each key's number of values, if the host knows it.
        malformed: Whether clamping changed the lengths. None if they were checked instead.
        strides: Each key's number of bags from each rank, if the keys do not share them evenly.
        inverse: The inverse indices: some keys, and for each the bag of every example.
    """

    values: Tensor
    weights: Tensor | None
    lengths: Tensor
    offsets: Tensor | None
    num_keys: int
    sizes: list[int] | None = None
    malformed: Tensor | None = None
    strides: Tensor | None = None
    inverse: Inverse | None = None

    def field(self, name: str) -> Tensor | None:
        """Return what TorchRec's accessor of this name would return."""
        if name == "offsets" and self.offsets is None:
            return torch.nn.functional.pad(self.lengths.cumsum(0, dtype=self.lengths.dtype), (1, 0))
        if name == "stride_per_key_per_rank":
            return self.strides
        if name == "inverse_indices":
            return None if self.inverse is None else self.inverse[1]
        return getattr(self, name)

    def bags_per_key(self) -> list[int]:
        if self.strides is None:
            return [self.lengths.shape[0] // self.num_keys] * self.num_keys
        return lookup.ids_per_key(self.strides)

    def lengths_by_key(self) -> Tensor:
        """Return the lengths as ``[keys, bags]``, padding shorter keys with empty bags."""
        if self.strides is None:
            return lookup.by_key(self.lengths, self.num_keys)
        return strides.pad_op(self.lengths, self.strides, self.num_keys)

    def lengths_of_each_key(self) -> Sequence[Tensor]:
        if self.strides is None:
            return self.lengths_by_key().unbind()
        return self.lengths.split(self.bags_per_key())


def is_jagged(value: object) -> bool:
    return isinstance(value, JaggedTensor | KeyedJaggedTensor)


def has_batch_sizes(value: object) -> bool:
    """Return whether ``value`` is a batch with per-feature batch sizes or inverse indices."""
    if not isinstance(value, KeyedJaggedTensor):
        return False
    return value.variable_stride_per_key() or value.inverse_indices_or_none() is not None


def positions_of(wanted: Sequence[str], keys: Sequence[str], name: str) -> list[int]:
    """Find each of ``wanted`` among the ``keys`` of the value called ``name``, or raise."""
    position = {key: index for index, key in enumerate(keys)}
    if missing := [key for key in wanted if key not in position]:
        raise ArgumentError(f"{name} lacks the features {missing}; it has {list(keys)}")
    return [position[key] for key in wanted]


def require_dense(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise ArgumentError(f"{name} must be a dense tensor, not a sparse or nested one")


def require_weights(values: Tensor, weights: Tensor, name: str) -> None:
    if weights.shape[:1] != values.shape[:1]:
        shape = tuple(weights.shape)
        raise ArgumentError(f"{name} has {len(values)} values, but weights of shape {shape}")


def unchecked(value: Jagged) -> JaggedBatch:
    """Return the batch of a trusted jagged tensor: one that a module made, or is being traced."""
    lengths, offsets = value.lengths_or_none(), value.offsets_or_none()
    if lengths is None:
        lengths = offsets.diff()
    tensors = value.values(), value.weights_or_none(), lengths, offsets
    if not isinstance(value, KeyedJaggedTensor):
        return JaggedBatch(*tensors, 1)
    sizes, inverse = torchrec_jagged.strides(value), value.inverse_indices_or_none()
    return JaggedBatch(*tensors, len(value.keys()), strides=sizes, inverse=inverse)


def checked(value: Jagged, name: str) -> JaggedBatch:
    """Return a batch that is safe to index with, except for the values of its inverse indices.

    Raises:
        ArgumentError: The host can see a fault. Lengths on a device are clamped instead.
    """
    _check_shapes(value, name)
    batch = unchecked(value)
    num_ids = batch.values.shape[0]
    is_keyed = isinstance(value, KeyedJaggedTensor)
    num_totals = batch.num_keys if batch.strides is None else 1
    bags.require_batch(batch.lengths.shape[0], num_totals, num_ids, name)
    if is_keyed:
        _check_keys(value.keys(), name)
        batch = _with_checked_strides(value, batch, name)
        _check_inverse(batch, name)

    if not batch.lengths.is_cpu:
        cached = cached_sizes(value, None, name) if is_keyed else None
        return _clamped(replace(batch, sizes=cached))
    if batch.offsets is not None:
        bags.check_offsets(batch.offsets, num_ids, name)
    sizes = bags.check_lengths(batch.lengths, num_totals, num_ids, name)
    has_both = batch.offsets is not None and value.lengths_or_none() is not None
    if has_both and num_ids and _offsets_disagree(batch):
        raise ArgumentError(f"{name} has lengths and offsets that disagree")
    if not is_keyed:
        return batch
    if batch.strides is not None:
        sizes = lookup.ids_per_key(batch.lengths_by_key())
    cached_sizes(value, sizes, name)
    return replace(batch, sizes=sizes)


def select_keys(batch: JaggedBatch, positions: Sequence[int]) -> JaggedBatch:
    """Keep the keys at these positions. Off the CPU, this syncs unless the batch has ``sizes``."""
    sizes = lookup.ids_per_key(batch.lengths_by_key()) if batch.sizes is None else batch.sizes

    def pick(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([parts[position] for position in positions])

    selected = JaggedBatch(
        pick(batch.values.split(sizes)),
        None if batch.weights is None else pick(batch.weights.split(sizes)),
        pick(batch.lengths_of_each_key()),
        None,
        len(positions),
        [sizes[position] for position in positions],
        batch.malformed,
        None if batch.strides is None else pick(batch.strides.split(1)),
        batch.inverse,
    )
    # Off the CPU, nothing has compared the cached sizes with the lengths, so clamp again.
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
    if weights is not None:
        require_weights(values, weights, name)
    if lengths is not None and offsets is not None and len(lengths) != max(len(offsets) - 1, 0):
        raise ArgumentError(f"{name} has {len(lengths)} lengths, but {len(offsets)} offsets")


def _check_keys(keys: Sequence[str], name: str) -> None:
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise ArgumentError(f"{name} must have a list of strings as its keys, not {keys!r}")
    if len(set(keys)) != len(keys):
        repeated = sorted({key for key in keys if keys.count(key) > 1})
        raise ArgumentError(f"{name} has the features {repeated} more than once")


def _with_checked_strides(
    features: KeyedJaggedTensor, batch: JaggedBatch, name: str
) -> JaggedBatch:
    num_bags, num_keys = batch.lengths.shape[0], batch.num_keys
    if batch.strides is None:
        given = features.stride_per_key()
        expected = [num_bags // max(num_keys, 1)] * num_keys
        if not list(given) == expected == [features.stride()] * num_keys:
            raise ArgumentError(
                f"{name} has {num_bags} bags for {num_keys} keys, which does not fit its stride "
                f"({features.stride()}; by key, {given})"
            )
        return batch
    require_dense(batch.strides, f"{name}.stride_per_key_per_rank()")
    on_host = batch.strides.cpu()
    sizes = strides.bags_per_key(on_host, num_keys, num_bags, name)
    cached = torchrec_jagged.stride_per_key_or_none(features)
    if cached is not None and list(cached) != sizes:
        raise ArgumentError(f"{name} has a wrong stride_per_key, {cached}")
    return replace(batch, strides=on_host)


def _check_inverse(batch: JaggedBatch, name: str) -> None:
    if batch.inverse is None:
        return
    label, device = f"{name}.inverse_indices()", batch.values.device
    require_inverse(batch.inverse, label)
    if batch.inverse[1].device != device:
        raise ArgumentError(f"{label} is on {batch.inverse[1].device}, but the values on {device}")


def require_inverse(inverse: object, name: str) -> None:
    """Raise unless ``inverse`` has the form of inverse indices. Their values are not read."""
    if not isinstance(inverse, tuple | list) or len(inverse) != 2:
        raise ArgumentError(f"{name} must be a pair of keys and a tensor")
    keys, indices = inverse
    _check_keys(keys, name)
    require_dense(indices, name)
    strides.require_matrix(indices, len(keys), name)


def cached_sizes(
    features: KeyedJaggedTensor, actual: list[int] | None, name: str
) -> list[int] | None:
    """Check the cached sizes and offsets by key, and return ``length_per_key`` if it is cached.

    Without the ``actual`` sizes, only their count, signs and total can be checked.
    """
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


def _offsets_disagree(batch: JaggedBatch) -> Tensor:
    assert batch.offsets is not None
    return (batch.offsets.diff() != batch.lengths).any()


def _clamped(batch: JaggedBatch) -> JaggedBatch:
    lengths, malformed = bags.clamp_and_check(batch.lengths, batch.values.shape[0])
    if batch.offsets is not None:
        malformed |= _offsets_disagree(batch) | batch.offsets[:1].any()
    if batch.malformed is not None:
        malformed |= batch.malformed
    return replace(batch, lengths=lengths, offsets=None, malformed=malformed)
