"""Decorators that compile the CPU kernels with Numba."""

import functools
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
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
    return _dispatcher(function, nogil=True)


def exclusive_kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Do as ``kernel`` does, for a short call that keeps the GIL, and so needs no lock."""
    return _dispatcher(function, nogil=False)


def _dispatcher(function: Callable[_P, _R], nogil: bool) -> Callable[_P, _R]:
    dispatcher = _cached(function, functools.partial(njit, nogil=nogil))
    # Ctrl-C inside the compiler can leave Numba unable to compile anything again.
    compile_now = dispatcher.compile
    dispatcher.compile = lambda given: shielded("compiling a kernel", lambda: compile_now(given))
    return dispatcher


def callback(function: Callable[..., Any], signature: str = "void(voidptr)") -> CFunc:
    """Compile ``function`` to a C function now, or load it from the cache.

    Its ``ctypes`` releases the GIL, and is quicker to call than a ``kernel``. Don't call this while
    a module is imported: the compiler runs on another thread, which may wait for that import.
    """
    decorator = functools.partial(cfunc, signature, error_model="numpy")
    return shielded("compiling a kernel", lambda: _cached(function, decorator))


def subroutine(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function that only kernels call. It is cached as a part of them."""
    return njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def inlined(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compile a function into each kernel that calls it."""
    return njit(function, inline="always")


def _cached(function: Callable[..., Any], decorator: Callable[..., Any]) -> Any:
    """Apply one of Numba's decorators, with a disk cache that no other version of the code shares.

    Numba notices a change only in the file that defines ``function``, but a kernel also holds
    subroutines and struct layouts from other files. It names the cache files after the function.
    """
    function.__qualname__ += f"_{_source_checksum():08x}"
    try:
        return decorator(cache=True)(function)
    except RuntimeError as error:
        logger.info("%s; set NUMBA_CACHE_DIR to compile it only once", error)
        return decorator(cache=False)(function)


@functools.cache
def _source_checksum() -> int:
    """Return a checksum of all the files that a kernel may take code or constants from."""
    folder = Path(__file__).parent
    paths = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
