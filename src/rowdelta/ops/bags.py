"""Checks that a batch's lengths and offsets match its ids.

torch's and FBGEMM's kernels index with both unchecked. On a CPU, a malformed batch raises. On
another device, reading it would take a sync, so there it is clamped and counted, and its result is
NaN.
"""

import numpy as np
import torch
from torch import Tensor

from rowdelta import kernels
from rowdelta._compat.torch_guards import are_ops_traced, is_dynamo_active
from rowdelta.errors import ArgumentError
from rowdelta.kernels import backend
from rowdelta.kernels.backend import Backend

_INDEX_TYPES = (torch.int64, torch.int32)


def require_indices(tensor: Tensor, name: str) -> None:
    """Raise unless ``tensor`` is a vector of int32 or int64, or an empty one of any dtype."""
    if tensor.dim() != 1:
        raise ArgumentError(f"{name} must have 1 dimension, not {tensor.dim()}")
    if tensor.dtype not in _INDEX_TYPES and tensor.numel():
        raise ArgumentError(f"{name} must be int32 or int64, not {tensor.dtype}")


def require_batch(num_bags: int, num_keys: int, num_ids: int, name: str) -> None:
    """Raise unless the bags divide evenly among the keys, and any ids have a bag to be in."""
    if num_bags != num_bags // max(num_keys, 1) * num_keys:
        raise ArgumentError(f"{name} has {num_bags} bags, which {num_keys} keys cannot share")
    if num_bags == 0 and num_ids != 0:
        raise ArgumentError(f"{name} has no bag for its {num_ids} values")


def check_lengths(lengths: Tensor, num_keys: int, num_ids: int, name: str) -> list[int]:
    """Check CPU lengths that have passed ``require_batch``, and return each key's number of ids."""
    if not lengths.numel():
        return [0] * num_keys
    array = lengths.contiguous().numpy()
    totals = np.empty(num_keys, np.int64)
    if kernels.cpu.bags.sum_by_key(array, num_ids, totals):
        return totals.tolist()
    if array.min() < 0:
        raise ArgumentError(f"{name} has a negative length, {array.min()} at {array.argmin()}")
    raise ArgumentError(f"{name} has {num_ids} values, but lengths for {sum(array.tolist())}")


def add_up_to(lengths: Tensor, num_ids: int) -> bool:
    """Tell quickly whether int32 or int64 lengths are not empty, and pass ``check_lengths``."""
    lengths, sum_lengths = lengths.contiguous(), kernels.cpu.bags.sum_lengths_from_python()
    address = lengths.data_ptr()
    if not address:  # it is empty, or a tracer's
        return False
    return sum_lengths(address, lengths.element_size(), 0, lengths.numel(), num_ids) == num_ids


def check_offsets(offsets: Tensor, num_ids: int, name: str, *, closed: bool = True) -> None:
    """Check offsets on the CPU. If ``closed``, the last one is the end of the last bag."""
    if not offsets.numel():
        return
    array = offsets.contiguous().numpy()
    if array[0] != 0:
        raise ArgumentError(f"{name} has offsets that start at {array[0]}, not at 0")
    if not kernels.cpu.bags.is_sorted(array):
        raise ArgumentError(f"{name} has offsets that decrease")
    if array[-1] > num_ids or (closed and array[-1] != num_ids):
        raise ArgumentError(f"{name} has {num_ids} values, but offsets up to {array[-1]}")


def are_offsets_of(offsets: Tensor, lengths: Tensor) -> bool:
    """Tell whether ``offsets`` is the running sum of ``lengths``. Both are CPU integer vectors."""
    if offsets.numel() != lengths.numel() + 1:
        return False
    arrays = offsets.contiguous().numpy(), lengths.contiguous().numpy()
    return kernels.cpu.bags.are_offsets_of(*arrays)


def clamp_lengths(lengths: Tensor, num_ids: int) -> Tensor:
    """Return lengths of 0 or more that add up to ``num_ids``. Valid lengths stay the same."""
    ends = lengths.long().clamp(0, num_ids).cumsum(0).clamp(max=num_ids)
    position = torch.arange(ends.shape[0], device=ends.device)  # Inductor fails on ends[-1:]
    ends = torch.where(position == ends.shape[0] - 1, num_ids, ends)
    return ends.diff(prepend=ends.new_zeros(1)).to(lengths.dtype)


def clamp_and_check(lengths: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
    """Return ``clamp_lengths`` and ``is_malformed``. Triton spares a request a dozen launches."""
    if _can_use_triton(lengths):
        return kernels.triton.offsets.clamp_and_check(lengths.contiguous(), num_ids)
    clamped = clamp_lengths(lengths, num_ids)
    return clamped, (clamped != lengths).any()


def _can_use_triton(lengths: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_dynamo_active() or are_ops_traced():
        return False
    is_plain = type(lengths) is Tensor and lengths.dtype in _INDEX_TYPES
    return is_plain and backend.of(lengths.device) is Backend.TRITON


def clamp_offsets(offsets: Tensor, num_ids: int, *, closed: bool) -> Tensor:
    """Return offsets that would pass ``check_offsets``. Valid offsets stay the same."""
    position = torch.arange(offsets.shape[0], device=offsets.device)
    clamped = offsets.long().clamp(0, num_ids) * (position > 0)
    if closed:
        clamped = clamped.clamp(min=(position == offsets.shape[0] - 1) * num_ids)
    return clamped.cummax(0).values.to(offsets.dtype)


def is_malformed(lengths: Tensor, num_ids: int) -> Tensor:
    """Return a flag, on the lengths' device, that is set if ``check_lengths`` would raise."""
    lengths = lengths.long()
    return (lengths.clamp(0, num_ids) != lengths).any() | (lengths.sum() != num_ids)


def nan_if_malformed(pooled: Tensor, lengths: Tensor, num_ids: int) -> Tensor:
    """Fill ``pooled`` with NaN if its lengths were clamped. On a CPU, bad lengths raise instead."""
    if lengths.is_cpu:
        return pooled
    _, malformed = clamp_and_check(lengths, num_ids)
    return pooled.masked_fill_(malformed, torch.nan)


def count_malformed(counts: Tensor, malformed: Tensor) -> None:
    """Add a flag to the capture op's ``counts``, as one id out of range for each feature."""
    counts.view(-1, 2)[:, 1].add_(malformed.to(counts.device))
