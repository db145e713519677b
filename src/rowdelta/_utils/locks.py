"""Locks that have a timeout, and that neither an interrupt nor a fork leaves held.

A signal handler can raise between any two lines, also inside ``threading.Condition`` or just before
a ``finally`` block releases a lock. So these take the work as a function, release on both ways out
with a call that is safe to repeat, and change their state only in single steps of C code.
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
LONGEST_TIMEOUT = 1e6  # stands in for a longer one, which native waits would overflow on
FIRST_PATIENCE = 0.1  # how long a writer holds new readers back at its first attempt

_RECHECK_SECONDS = 0.5  # how long a waiter can be delayed by a notify that was interrupted


class Signal:
    """Wakes the threads that wait for some state to change. It has no lock to leave held."""

    def __init__(self) -> None:
        self._bells: set[queue.SimpleQueue[None]] = set()

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Whether ``condition`` came true in time."""
        deadline = time.monotonic() + timeout
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            self._bells.add(bell)  # before looking, so that no change goes unheard
            is_met = bool(condition())
            remaining = deadline - time.monotonic()
            if is_met or remaining <= 0:
                self._bells.discard(bell)
                return is_met
            with contextlib.suppress(queue.Empty):
                bell.get(timeout=min(remaining, _RECHECK_SECONDS))

    def notify(self) -> None:
        """Call it after the change."""
        for bell in list(self._bells):
            self._bells.discard(bell)
            bell.put(None)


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
    """For any number of readers, or one writer. Writers take turns by some other means.

    A waiting writer holds new readers back, but only for a moment. Then it lets them in, waits for
    the slow ones to leave, and tries again with twice the patience. So one long reader costs the
    others little, and a stream of long readers does not starve the writer.

    A fork waits for the writer, so that a child never sees half of its work.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._readers: dict[object, int] = {}  # a ticket for each read, and its thread
        self._is_closed = False  # to new readers
        self._changed = Signal()
        forks.pause_for_forks(self)
        forks.watch(self)

    @property
    def is_reader(self) -> bool:
        """Whether this thread is reading."""
        return threading.get_ident() in list(self._readers.values())

    def read(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call ``action`` while nobody writes. A reader may read again."""
        ticket = object()
        try:
            self._enter(ticket)
            result = action(*args, **kwargs)
            self._leave(ticket)
            return result
        except BaseException:
            self._leave(ticket)
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """``read`` as a block. If an interrupt skips its exit, closing the generator releases."""
        ticket = object()
        try:
            self._enter(ticket)
            yield
            self._leave(ticket)
        except BaseException:
            self._leave(ticket)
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
        self._readers = {ticket: here for ticket, thread in self._readers.items() if thread == here}
        self._is_closed = False

    def _enter(self, ticket: object) -> None:
        # A reader signs in and then looks at the door; the writer closes it and then looks at the
        # readers. So at least one of them sees the other.
        thread = threading.get_ident()
        while True:
            self._readers[ticket] = thread
            if not self._is_closed:
                return
            is_reading_already = list(self._readers.values()).count(thread) > 1
            if is_reading_already:
                return
            self._leave(ticket)
            if not self._changed.wait(lambda: not self._is_closed, self._timeout):
                raise StreamError(f"a commit is still being written after {self._timeout:g} s")

    def _leave(self, ticket: object) -> None:
        self._readers.pop(ticket, None)
        self._changed.notify()

    def _exclude_readers(self) -> None:
        deadline = time.monotonic() + self._timeout
        patience = FIRST_PATIENCE
        while True:
            self._is_closed = True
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

    def _wait_until_gone(self, tickets: set[object], timeout: float) -> None:
        self._changed.wait(lambda: tickets.isdisjoint(list(self._readers)), timeout)

    def _admit_readers(self) -> None:
        self._is_closed = False
        self._changed.notify()


# MERGED: Makes a change of several steps all or nothing, when a signal handler can raise
# MERGED: between them.


def complete(action: Callable[[], None]) -> None:
    """Call ``action``, and once more if it is cut short. It must be safe to repeat."""
    try:
        action()
    except BaseException:
        action()
        raise
