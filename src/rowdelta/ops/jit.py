"""How the CPU kernels are compiled."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from numba import njit

from rowdelta.worker import shielded

logger = logging.getLogger(__name__)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile ``function`` at its first call, to code that releases the GIL.

    The code is cached on disk if Numba finds a folder that it can write to.
    """
    try:
        dispatcher = njit(function, nogil=True, cache=True)
    except RuntimeError as error:
        logger.info("%s; set NUMBA_CACHE_DIR to compile it only once", error)
        dispatcher = njit(function, nogil=True)
    # Ctrl-C inside the compiler can leave Numba unable to compile anything again.
    compile_now = dispatcher.compile
    dispatcher.compile = lambda types: shielded("compiling a kernel", lambda: compile_now(types))
    return dispatcher


def inlined(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A function that is compiled into the kernels that call it."""
    return njit(function, inline="always")
