"""Checks that a tensor still has its storage, before a kernel is given its address.

Offloading frees a tensor's storage and keeps its shape. torch's own ops raise for such a tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowdelta.errors import ArgumentError


def span_of(tensor: Tensor) -> int:
    """Return the number of bytes from the tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.element_size()


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors overlap, counting the gaps between the elements of each."""
    if first.device != second.device or not first.numel() or not second.numel():
        return False
    start, other_start = first.data_ptr(), second.data_ptr()
    return start < other_start + span_of(second) and other_start < start + span_of(first)


def has_memory(tensor: Tensor) -> bool:
    """Tell whether the tensor's storage is large enough to hold its last element."""
    if not tensor.numel() or tensor.layout != torch.strided:
        return True
    start = tensor.storage_offset() * tensor.element_size()
    return bool(tensor.untyped_storage().nbytes() >= start + span_of(tensor))


def require_memory(tensor: Tensor, name: str = "a table") -> None:
    if not has_memory(tensor):
        raise ArgumentError(
            f"{name} of shape {tuple(tensor.shape)} has no storage: it was freed or offloaded"
        )


class CheckedAddresses:
    """Returns the addresses of the same tensors on each call, and checks storage if one moves."""

    def __init__(self) -> None:
        self._checked: list[int] = []

    def of(self, tensors: Sequence[Tensor]) -> list[int]:
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._checked:
            for tensor in tensors:
                require_memory(tensor)
            self._checked = addresses
        return addresses


class CopyJob(NamedTuple):
    """One table's part of a ``gather`` or ``patch``. The kernels read its fields by position.

    ``weight``, ``rows`` and ``ids`` are addresses. The strides and ``width`` are in bytes.
    """

    weight: int
    weight_stride: int
    rows: int
    rows_stride: int
    width: int
    ids: int
    num_ids: int
    table_rows: int
