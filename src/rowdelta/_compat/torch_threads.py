"""The OpenMP runtime that torch runs its CPU kernels on."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from rowdelta._utils.locks import DEFAULT_TIMEOUT
from rowdelta._utils.worker import run_with_timeout
from rowdelta.errors import RowDeltaError

_SOFT_PAUSE = 1


def release_pool() -> None:
    """End this thread's OpenMP threads. The next parallel op starts new ones.

    GNU's runtime does not know of forks: a child would wait for its parent's threads for ever.
    """
    pause = _function("omp_pause_resource_all")
    if pause is not None:
        pause(_SOFT_PAUSE)


def prepare_for_threads() -> None:
    """Call this before starting several threads that run torch's ops.

    After a fork, the first new thread to run an op replaces one of torch's pools, without a lock.
    A second thread that does so meanwhile fails with "Invalid thread pool". So let one go first.
    """
    _run_first_thread(os.getpid())


@functools.lru_cache(maxsize=1)
def _run_first_thread(pid: int) -> None:
    error = RowDeltaError("a new thread does not get through torch's set-up")
    run_with_timeout(DEFAULT_TIMEOUT, torch.get_num_threads, error)


def run_on_each(threads: int, function: Callable[[Any], None], argument: object) -> None:
    """Call a C function of one pointer on up to that many of torch's threads, without the GIL."""
    parallel = _function("GOMP_parallel")  # LLVM's and Intel's runtimes have it too
    if parallel is None:
        function(argument)
    else:
        parallel(function, argument, threads, 0)


@functools.cache
def _function(name: str) -> Callable[..., int] | None:
    """Find a function of the OpenMP runtime that torch links. Returns None without OpenMP."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)
