"""Chooses the kernels for a device: Numba, Triton or aten."""

import enum
import functools
import importlib.util
import warnings

import torch

from rowdelta import kernels
from rowdelta.errors import RowDeltaWarning


class Backend(enum.Enum):
    """A family of kernels. Each op has a kernel in all three, and they give the same results."""

    NUMBA = enum.auto()
    TRITON = enum.auto()
    ATEN = enum.auto()  # the reference, which runs on any device


@functools.cache
def of(device: torch.device) -> Backend:
    """Return the backend for ``device``. A GPU on which Triton fails gets aten, with a warning."""
    if device.type == "cpu":
        return Backend.NUMBA
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return Backend.ATEN
    try:
        kernels.triton.launch.check_usable(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compilers, their headers and the driver raise many types
        warnings.warn(
            f"Triton cannot run a kernel on {device}, so rowdelta uses slower aten ops there. "
            f"Triton needs a C compiler and Python's headers. It said: {error}",
            RowDeltaWarning,
            stacklevel=1,
        )
        return Backend.ATEN
    return Backend.TRITON
