"""What the Triton kernels have in common."""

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
    with _current(device):
        kernel[grid](*arguments)


def unspecialized(function: Callable[..., None], debug: bool | None = None) -> Any:
    """``triton.jit``, with one binary for all values and alignments of the same types."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names, debug=debug)


def launch_often(kernel: Any, grid: tuple[int, int], device: torch.device, *arguments: Any) -> None:
    """``launch`` in about half the time, by keeping the binaries that Triton has chosen.

    The kernel must be ``unspecialized``.
    """
    key = (kernel.fn, device, *map(_kind, arguments))
    binary = _binaries.get(key)
    with _current(device):
        if binary is None:
            _binaries[key] = kernel[grid](*arguments)  # the interpreter has none
        else:
            binary[(*grid, 1)](*arguments)


def _kind(argument: Any) -> Hashable:
    if type(argument) is int:
        return "int32" if argument < 2**31 else "int64"
    return argument.dtype if isinstance(argument, Tensor) else argument


def _current(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)  # -1: the interpreter


@triton.jit
def trial_kernel(flag):  # type: ignore[no-untyped-def]
    tl.store(flag, 1)


def try_out(device: torch.device) -> None:
    """Raise if Triton cannot build and launch a kernel here."""
    launch(trial_kernel, (1,), device, torch.empty(1, dtype=torch.int32, device=device))
