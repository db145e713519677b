"""Casts that raise where torch would turn a finite number into an infinity, or wrap it around."""

import functools

import torch
from torch import Tensor

from rowdelta.errors import DeltaError
from rowdelta.types import dtype_name


@functools.cache
def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    """Tell whether ``source`` has a finite value beyond the range of ``target``."""
    (low, high), (target_low, target_high) = _range_of(source), _range_of(target)
    return low < target_low or high > target_high


def checked_cast(values: Tensor, dtype: torch.dtype, what: str) -> Tensor:
    """Cast ``values``, or raise a DeltaError that names ``what`` if a finite one does not fit.

    Values that may overflow are read, so pass those on the host to avoid a sync.
    """
    cast = values.to(dtype)
    if not values.numel() or not may_overflow(values.dtype, dtype):
        return cast
    low, high = _range_of(dtype)
    if values.is_complex():
        values = torch.view_as_real(values)
    elif values.is_floating_point() and values.element_size() == 1:  # few ops take these
        values = values.float()
    least, most = (bound.item() for bound in torch.aminmax(values))
    if low <= least and most <= high:  # false for NaN too
        return cast
    wide = values.double()
    beyond = wide[wide.isfinite() & ((wide < low) | (wide > high))]
    if len(beyond):
        raise DeltaError(f"{what} holds {beyond[0].item():g}, which overflows {dtype_name(dtype)}")
    return cast


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Compare tensors of one shape. Unlike in ``torch.equal``, NaN equals NaN."""
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
