"""Locks that have a timeout, and that neither an interrupt nor a fork leaves held.

A signal handler can raise between any two lines, also inside ``threading.Condition`` or just before
a ``finally`` block releases a lock. So these take the work as a function, release on both ways out
with a call that is safe to repeat, and change their state only in single steps of C code.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rowdelta import forks
from rowdelta.errors import RowDeltaError

_P = ParamSpec("_P")
_T = TypeVar("_T")

DEFAULT_TIMEOUT = 300.0


class Mutex:
    """For one thread at a time. The thread that holds it may take it again.

    Args:
        name: What it guards, for the error after a timeout.
        error: The class of that error.
    """

    def __init__(
        self, name: str, error: type[RowDeltaError], timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._name = name
        self._error = error
        self._timeout = timeout
        self._lock = threading.RLock()  # taken once at most; it knows who may release it
        self._holder: int | None = None
        forks.watch(self)

    def run(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call ``action`` while holding the lock."""
        thread = threading.get_ident()
        if self._holder == thread:
            return action(*args, **kwargs)
        try:
            if not self._lock.acquire(timeout=self._timeout):
                raise self._error(f"another thread has held {self._name} for {self._timeout:g} s")
            self._holder = thread
            result = action(*args, **kwargs)
            self._holder = None
            self._lock.release()
            return result
        except BaseException:
            if self._holder == thread:
                self._holder = None
            with contextlib.suppress(RuntimeError):  # this thread does not hold it
                self._lock.release()
            raise

    def after_fork(self) -> None:
        if self._holder != threading.get_ident():
            self._lock = threading.RLock()
            self._holder = None
