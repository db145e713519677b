"""Decorators that compile the CPU kernels with Numba."""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from numba import cfunc, njit
from numba.core.ccallback import CFunc

from rowdelta._utils.worker import shielded

logger = logging.getLogger(__name__)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile ``function`` at its first call, to code that releases the GIL.

    The code is cached on disk if Numba finds a folder that it can write to.
    """
    dispatcher = _cached(lambda cache: njit(function, nogil=True, cache=cache))
    # Ctrl-C inside the compiler can leave Numba unable to compile anything again.
    compile_now = dispatcher.compile
    dispatcher.compile = lambda given: shielded("compiling a kernel", lambda: compile_now(given))
    return dispatcher


def callback(function: Callable[..., Any], signature: str = "void(voidptr)") -> CFunc:
    """Compile ``function`` to a C function now, or load it from the cache.

    Its ``ctypes`` releases the GIL, and is quicker to call than a ``kernel``. Don't call this while
    a module is imported: the compiler runs on another thread, which may wait for that import.
    """

    def build(cache: bool) -> CFunc:
        return cfunc(signature, cache=cache, error_model="numpy")(function)

    return shielded("compiling a kernel", lambda: _cached(build))


def subroutine(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function that only kernels call. It is cached as a part of them."""
    return njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def inlined(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function into each kernel that calls it."""
    return njit(function, inline="always")


def _cached(build: Callable[[bool], _R]) -> _R:
    try:
        return build(True)
    except RuntimeError as error:
        logger.info("%s; set NUMBA_CACHE_DIR to compile it only once", error)
        return build(False)
