"""Locks, and all-or-nothing steps, that stay correct when an interrupt or a fork cuts in.

A signal handler can raise between any two lines, also inside ``threading.Condition`` or just before
a ``finally`` block releases a lock. So these locks take the work as a function, release on both
ways out with a call that is safe to repeat, and change their state only in single steps of C code.
Every wait has a timeout.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rowdelta._utils import forks
from rowdelta.errors import RowDeltaError, StreamError

_P = ParamSpec("_P")
_T = TypeVar("_T")

DEFAULT_TIMEOUT = 300.0
LONGEST_TIMEOUT = 1e6  # the cap on a timeout, since native waits overflow on longer ones
FIRST_PATIENCE = 0.1  # how long a writer blocks new readers at its first attempt, in seconds

_RECHECK_SECONDS = 0.5  # how long a waiter can be delayed by a notify that was interrupted


class Signal:
    """A condition variable without a lock, so that an interrupt cannot leave one held."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait for ``condition`` to come true, and tell whether it did within ``timeout``."""
        deadline = time.monotonic() + timeout
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            self._waiters.add(waiter)  # before the test, so that no notify is missed
            is_met = bool(condition())
            remaining = deadline - time.monotonic()
            if is_met or remaining <= 0:
                self._waiters.discard(waiter)
                return is_met
            with contextlib.suppress(queue.Empty):
                waiter.get(timeout=min(remaining, _RECHECK_SECONDS))

    def notify(self) -> None:
        """Wake all waiters. Call this after changing the state that they wait for."""
        for waiter in list(self._waiters):
            self._waiters.discard(waiter)
            waiter.put(None)


class Mutex:
    """A reentrant lock with a timeout.

    Args:
        name: What the lock guards, for the error after a timeout.
        error: The class of that error.
    """

    def __init__(
        self, name: str, error: type[RowDeltaError], timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._name = name
        self._error = error
        self._timeout = timeout
        self._lock = threading.RLock()  # never nested; an RLock lets only its owner release it
        self._holder: int | None = None
        forks.watch(self)

    def run(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call ``action`` while holding the lock."""
        thread = threading.get_ident()
        if self._holder == thread:
            return action(*args, **kwargs)
        try:
            if not self._lock.acquire(timeout=min(self._timeout, LONGEST_TIMEOUT)):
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


class ReadWriteLock:
    """A lock for any number of readers, or one writer. The caller must keep writers apart.

    A waiting writer blocks new readers, but only briefly. Then it lets them in, waits for the slow
    ones to leave, and tries again for twice as long. So one long reader delays the others little,
    and a stream of long readers does not starve the writer.

    A fork waits for the writer, so that a child never sees half of its work.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._readers: dict[object, int] = {}  # a token for each read -> its thread
        self._blocks_readers = False
        self._changed = Signal()
        forks.pause_for_forks(self)
        forks.watch(self)

    @property
    def is_reader(self) -> bool:
        """Whether this thread is reading."""
        return threading.get_ident() in list(self._readers.values())

    def read(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call ``action`` while nobody writes. Reads may be nested."""
        token = object()
        try:
            self._enter(token)
            result = action(*args, **kwargs)
            self._leave(token)
            return result
        except BaseException:
            self._leave(token)
            raise

    @contextlib.contextmanager
    def reading(self, wait: bool = True) -> Iterator[None]:
        """Hold a read lock in a block. If an interrupt skips the exit, finalization releases it.

        Without ``wait``, raise BlockingIOError if a writer is in the way.
        """
        token = object()
        try:
            self._enter(token, wait)
            yield
            self._leave(token)
        except BaseException:
            self._leave(token)
            raise

    def write(self, action: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Call ``action`` while nobody reads."""
        try:
            self._exclude_readers()
            action(*args, **kwargs)
            self._admit_readers()
        except BaseException:
            self._admit_readers()
            raise

    def pause(self) -> None:
        self._enter(("fork", threading.get_ident()))

    def resume(self) -> None:
        self._leave(("fork", threading.get_ident()))

    def after_fork(self) -> None:
        here = threading.get_ident()
        self._readers = {token: here for token, thread in self._readers.items() if thread == here}
        self._blocks_readers = False

    def _enter(self, token: object, wait: bool = True) -> None:
        # A reader registers and then tests ``_blocks_readers``; the writer sets that flag and then
        # tests for readers. So at least one of them sees the other.
        thread = threading.get_ident()
        while True:
            self._readers[token] = thread
            if not self._blocks_readers:
                return
            is_reading_already = list(self._readers.values()).count(thread) > 1
            if is_reading_already:
                return
            self._leave(token)
            if not wait:
                raise BlockingIOError("a commit is being written")
            if not self._changed.wait(lambda: not self._blocks_readers, self._timeout):
                raise StreamError(f"a commit is still being written after {self._timeout:g} s")

    def _leave(self, token: object) -> None:
        self._readers.pop(token, None)
        self._changed.notify()

    def _exclude_readers(self) -> None:
        deadline = time.monotonic() + self._timeout
        patience = FIRST_PATIENCE
        while True:
            self._blocks_readers = True
            if self._changed.wait(lambda: not self._readers, min(patience, self._timeout / 2)):
                return
            slow = set(self._readers)
            self._admit_readers()
            self._wait_until_gone(slow, deadline - time.monotonic())
            if time.monotonic() >= deadline:
                raise StreamError(
                    f"a request or a pinned() block has kept a commit out for {self._timeout:g} s"
                )
            patience *= 2

    def _wait_until_gone(self, tokens: set[object], timeout: float) -> None:
        self._changed.wait(lambda: tokens.isdisjoint(list(self._readers)), timeout)

    def _admit_readers(self) -> None:
        self._blocks_readers = False
        self._changed.notify()


def complete(action: Callable[[], None]) -> None:
    """Call ``action``, and once more if an exception cuts it short. It must be safe to repeat."""
    try:
        action()
    except BaseException:
        action()
        raise
