"""Rearranges the batch of a ``pooled_lookup``, so that each lookup has a key of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowdelta.errors import ArgumentError
from rowdelta.ops import bags, lookup


class JaggedBatch(NamedTuple):
    """Ids, the lengths of their bags, their weights if any, and the number of ids of each key."""

    values: Tensor
    lengths: Tensor
    scales: Tensor | None
    sizes: list[int]


def select_keys(
    values: Tensor, lengths: Tensor, scales: Tensor | None, num_keys: int, keys: Sequence[int]
) -> JaggedBatch:
    """Check a batch, and return these of its keys, which may repeat. On a GPU, this syncs."""
    bags.require_indices(values, "values")
    bags.require_indices(lengths, "lengths")
    num_ids = values.shape[0]
    bags.require_batch(lengths.shape[0], num_keys, num_ids, "the batch")
    if scales is not None and scales.shape != values.shape:
        shape = tuple(scales.shape)
        raise ArgumentError(f"the batch has {num_ids} values, but weights of shape {shape}")
    sizes = bags.check_lengths(
        lengths if lengths.is_cpu else lengths.cpu(), num_keys, num_ids, "the batch"
    )
    if list(keys) == list(range(num_keys)):
        return JaggedBatch(values, lengths, scales, sizes)

    def selected(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([parts[key] for key in keys])

    return JaggedBatch(
        selected(values.split(sizes)),
        selected(lookup.by_key(lengths, num_keys).unbind()),
        None if scales is None else selected(scales.split(sizes)),
        [sizes[key] for key in keys],
    )
