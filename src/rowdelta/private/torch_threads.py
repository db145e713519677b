"""The OpenMP runtime that torch runs its CPU kernels on."""

import ctypes
import functools
from collections.abc import Callable

import torch

_SOFT_PAUSE = 1


def release_pool() -> None:
    """End this thread's OpenMP threads. The next parallel op starts new ones.

    GNU's runtime does not know of forks: a child would wait for its parent's threads for ever.
    """
    pause = _pause()
    if pause is not None:
        pause(_SOFT_PAUSE)


@functools.cache
def _pause() -> Callable[[int], int] | None:
    """None if torch was built without OpenMP. A library's handle finds those that it links, too."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
