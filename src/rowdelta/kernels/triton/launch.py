"""Launches Triton kernels on the device of their tensors."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_binaries: dict[Hashable, Any] = {}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any) -> None:
    """Queue ``kernel`` on the current stream of ``device``."""
    with _device_guard(device):
        kernel[grid](*arguments)


def unspecialized(function: Callable[..., None], debug: bool | None = None) -> Any:
    """Apply ``triton.jit`` with one binary for all values and alignments of the same types."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names, debug=debug)


def launch_cached(
    kernel: Any, grid: tuple[int, int], device: torch.device, *arguments: Any
) -> None:
    """Launch an ``unspecialized`` kernel in half the time, by caching the binary Triton chose."""
    key = (kernel.fn, device, *map(_cache_key, arguments))
    binary = _binaries.get(key)
    with _device_guard(device):
        if binary is None:
            _binaries[key] = kernel[grid](*arguments)  # None under Triton's interpreter
        else:
            binary[(*grid, 1)](*arguments)


def _cache_key(argument: Any) -> Hashable:
    if type(argument) is int:
        return "int32" if argument < 2**31 else "int64"
    return argument.dtype if isinstance(argument, Tensor) else argument


def _device_guard(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)  # -1: the interpreter


@triton.jit
def trial_kernel(flag):  # type: ignore[no-untyped-def]
    tl.store(flag, 1)


def check_usable(device: torch.device) -> None:
    """Raise if Triton cannot build and launch a kernel on ``device``."""
    launch(trial_kernel, (1,), device, torch.empty(1, dtype=torch.int32, device=device))
