"""How the CPU kernels are compiled."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from numba import njit

logger = logging.getLogger(__name__)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile ``function`` at its first call, to code that releases the GIL.

    The code is cached on disk if Numba finds a folder that it can write to.
    """
    try:
        return njit(function, nogil=True, cache=True)
    except RuntimeError as error:
        logger.info("%s; set NUMBA_CACHE_DIR to compile it only once", error)
        return njit(function, nogil=True)


def inlined(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A function that is compiled into the kernels that call it."""
    return njit(function, inline="always")
