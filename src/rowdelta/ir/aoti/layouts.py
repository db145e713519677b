"""Gives compiled code its tensors in the memory layouts that it was compiled for.

The code has each stride built in, and never looks at those of the tensors that it is given.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rowdelta._compat.torch_export import InputLayout


def writable_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """Return strides that put each element where ``strides`` reads it, and no two in one place.

    An expanded dimension gets room behind the others: the code reads only its first slice. The
    result is None for any other overlap, such as ``unfold`` makes.
    """
    result, extent = list(strides), 1
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    for dim in sorted(dims, key=lambda dim: strides[dim] or math.inf):
        if strides[dim] == 0:
            result[dim] = extent
        elif strides[dim] < extent:
            return None
        extent += result[dim] * (shape[dim] - 1)
    return result


def compact(tensor: Tensor) -> Tensor:
    """Return the tensor if it fills its storage with each element once, or else a copy that does.

    Inductor stores all of a constant's storage, and elements that share memory cannot be patched.
    """
    overlaps = writable_strides(tensor.shape, tensor.stride()) != list(tensor.stride())
    if overlaps or tensor.untyped_storage().nbytes() != tensor.nbytes:
        return tensor.detach().clone()
    return tensor.detach()


def copy_with_strides(tensor: Tensor, strides: Sequence[int], device: torch.device | str) -> Tensor:
    """Copy to these strides, which may be 0 only along a dimension whose slices are equal."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    overwrite(copy, tensor)
    return copy


def overwrite(target: Tensor, values: Tensor) -> None:
    """Copy ``values`` into ``target``. Unlike ``copy_``, give an expanded one the first slice."""
    for dim, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[dim] > 1:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)


def is_contiguous(layout: InputLayout, num_dims: int) -> bool:
    """Return whether the strides that the code fixes for an input are contiguous ones."""
    for dim, stride in layout.strides.items():
        inner = [layout.sizes.get(later) for later in range(dim + 1, num_dims)]
        if layout.sizes.get(dim) == 1 or 0 in layout.sizes.values():
            continue
        if None in inner or stride != math.prod(filter(None, inner)):
            return False
    return True
