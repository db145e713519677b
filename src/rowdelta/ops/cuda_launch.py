"""What the Triton kernels have in common."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any) -> None:
    """Queue ``kernel`` on the current stream of ``device``."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # -1: the interpreter
        kernel[grid](*arguments)


def word_size(sizes: Iterable[int]) -> int:
    """The bytes of the widest integer that all these addresses and sizes are multiples of."""
    return math.gcd(8, *sizes)


def word_type(size: int) -> tl.dtype:
    return _WORDS[size]


@triton.jit
def trial_kernel(flag):  # type: ignore[no-untyped-def]
    tl.store(flag, 1)


def try_out(device: torch.device) -> None:
    """Raise if Triton cannot build and launch a kernel here."""
    launch(trial_kernel, (1,), device, torch.empty(1, dtype=torch.int32, device=device))
