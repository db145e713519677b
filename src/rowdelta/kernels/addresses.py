"""Checks that a tensor has its memory, before a kernel is given its address.

Offloading frees a tensor's storage and keeps its shape. torch's own ops raise for such a tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowdelta.errors import ArgumentError


def span_of(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if not tensor.numel():
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return (last + 1) * tensor.element_size()


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage reaches to its last element."""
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
    """Gives the addresses of the same tensors call after call, and checks them when one moves."""

    def __init__(self) -> None:
        self._checked: list[int] = []

    def of(self, tensors: Sequence[Tensor]) -> list[int]:
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._checked:
            for tensor in tensors:
                require_memory(tensor)
            self._checked = addresses
        return addresses


class Job(NamedTuple):
    """One table's share of a call, which the kernels read by position.

    The first five are in bytes: addresses, the distances between rows, and the width of a row.
    """

    weight: int
    weight_stride: int
    rows: int
    rows_stride: int
    width: int
    ids: int
    num_ids: int
    table_rows: int
