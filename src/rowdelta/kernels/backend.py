"""Which kernels serve a device."""

import enum
import functools
import importlib.util
import warnings

import torch

from rowdelta import kernels
from rowdelta.errors import RowDeltaWarning


class Backend(enum.Enum):
    """Each op has a kernel of each kind, and all three give the same answers."""

    NUMBA = enum.auto()
    TRITON = enum.auto()
    ATEN = enum.auto()  # the reference, which runs on any device


@functools.cache
def of(device: torch.device) -> Backend:
    if device.type == "cpu":
        return Backend.NUMBA
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return Backend.ATEN
    try:
        kernels.triton.launch.try_out(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # its compilers, their headers and the driver each fail their way
        warnings.warn(
            f"Triton cannot run a kernel on {device}, so rowdelta uses slower aten ops there. "
            f"Triton needs a C compiler and Python's headers. It said: {error}",
            RowDeltaWarning,
            stacklevel=1,
        )
        return Backend.ATEN
    return Backend.TRITON
