"""Cuts storages down to what their tensors show, since a ``.pt2`` holds each storage whole."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rowdelta._compat import torch_export
from rowdelta.ir.pt2 import constants
from rowdelta.kernels.addresses import require_memory, span_of
from rowdelta.model import attributes


def trimmed(values: Mapping[str, Any]) -> dict[str, Any]:
    """``values``, with each tensor on a storage that holds only elements of these tensors.

    Tensors that overlap go on sharing their memory. Only one with gaps, such as a column of a
    matrix that is not among ``values``, is copied.
    """
    by_storage: dict[Hashable, dict[str, Tensor]] = {}
    for name, value in values.items():
        if isinstance(value, Tensor) and attributes.has_values(value):
            require_memory(value, f"tensor {name!r}")
            key = torch_export.storage_identity(value), value.dtype
            by_storage.setdefault(key, {})[name] = value
    result = dict(values)
    with torch.inference_mode(False):
        for tensors in by_storage.values():
            result |= _trimmed_storage(tensors)
    return result


def _trimmed_storage(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For tensors of one dtype that lie in one storage."""
    storage = next(iter(tensors.values())).untyped_storage()
    stretches = _merged([_bytes_of(tensor) for tensor in tensors.values() if _has_no_gaps(tensor)])
    if stretches == [range(storage.nbytes())]:
        return {}
    parts = {stretch: storage[stretch.start : stretch.stop] for stretch in stretches}
    by_identity: dict[Hashable, Tensor] = {}
    for tensor in tensors.values():
        own = _bytes_of(tensor)
        around = next((s for s in stretches if s.start <= own.start and own.stop <= s.stop), None)
        if around is None or tensor.is_conj() or tensor.is_neg():
            moved = tensor.detach().clone()
        else:
            offset = (own.start - around.start) // tensor.element_size()
            moved = tensor.detach().new_empty(0)
            moved.set_(parts[around], offset, tensor.shape, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            moved = nn.Parameter(moved, tensor.requires_grad)
        by_identity[constants.identity(tensor)] = moved
    return {name: by_identity[constants.identity(tensor)] for name, tensor in tensors.items()}


def _bytes_of(tensor: Tensor) -> range:
    """From its first element to its last, within its storage."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + span_of(tensor))


def _has_no_gaps(tensor: Tensor) -> bool:
    """Whether it shows every element from its first to its last. It may show some twice."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride > covered:
            return False
        covered += stride * (size - 1)
    return tensor.numel() > 0


def _merged(ranges: list[range]) -> list[range]:
    """The same positions, as ranges that neither overlap nor touch, in order."""
    merged: list[range] = []
    for some in sorted(ranges, key=lambda some: some.start):
        if merged and some.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, some.stop))
        else:
            merged.append(some)
    return merged
