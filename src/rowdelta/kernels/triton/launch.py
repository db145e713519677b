"""Launches Triton kernels on the device of their tensors."""

import functools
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
    return triton.jit(function, do_not_specialize=_runtime_parameters(function), debug=debug)


def launch_cached(
    kernel: Any, programs: int, device: torch.device, arguments: tuple[Any, ...], warps: int = 4
) -> None:
    """Launch an ``unspecialized`` kernel in half the time, by caching the binary Triton chose."""
    constants = len(_runtime_parameters(kernel.fn))
    key = (kernel.fn, device, warps, arguments[constants:], *map(_type_of, arguments[:constants]))
    binary = _binaries.get(key)
    with _device_guard(device):
        if binary is None:  # it stays None under Triton's interpreter
            # ``debug`` would also check each int32 operation for overflow.
            options = {"num_warps": warps, "sanitize_overflow": False}
            _binaries[key] = kernel[(programs,)](*arguments, **options)
        else:
            binary[(programs, 1, 1)](*arguments)


@functools.cache
def _runtime_parameters(function: Callable[..., None]) -> list[str]:
    """Return the parameters before the compile-time ones, which must come last."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]


def _type_of(argument: Any) -> Hashable:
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
