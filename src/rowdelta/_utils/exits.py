"""Lets background writes finish while the interpreter exits."""

import asyncio
import atexit
import functools
import multiprocessing.util
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def call_at_exit(action: Callable[[], None]) -> Callable[[], None]:
    """Call ``action`` when the process ends normally, and return a function that cancels that."""
    atexit.register(action)
    finalizer = multiprocessing.util.Finalize(None, action, exitpriority=0)  # a child skips atexit

    def cancel() -> None:
        atexit.unregister(action)
        finalizer.cancel()

    return cancel


@functools.cache
def keep_usable(loop: asyncio.AbstractEventLoop) -> None:
    """Let an event loop, such as fsspec's, open connections while exit handlers run.

    A loop resolves host names in its default executor, and Python shuts all executors down before
    it calls the first exit handler.
    """
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))


class _LastingExecutor(ThreadPoolExecutor):
    """A thread pool that runs a call on the caller's thread once the interpreter is exiting."""

    def submit(
        self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Future[_T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:  # it has been shut down
            future: Future[_T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
