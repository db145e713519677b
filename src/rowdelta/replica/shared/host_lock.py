"""The lock between the requests of all processes on a host, and the one that writes."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rowdelta._utils import forks
from rowdelta._utils.locks import FIRST_PATIENCE
from rowdelta.errors import StreamError
from rowdelta.replica.shared.byte_locks import Holder, poll
from rowdelta.replica.shared.control import (
    BEAT,
    SIDE,
    SIDES,
    TURN,
    WRITER,
    Control,
    Phase,
    phase_of,
)

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Thread:
    """What one thread holds."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.tickets: set[object] = set()  # one for each read that it is in
        self.is_writer = False


class HostLock:
    """As ``ReadWriteLock``, with the same patience, and safe from interrupts in the same way.

    A reader locks one of two *sides* and then looks at the turn; the writer sets the turn and then
    looks at the sides. So at least one of them sees the other. A writer that gives way to slow
    readers sends the new ones to the other side, and so can tell when the slow ones have left.

    A turn that is not open while nobody holds ``WRITER`` was left by a dead writer. Whoever notices
    takes that lock, and undoes the write.

    A forked child holds nothing, even inside a block that its parent has entered.

    Args:
        undo: Restores the state of the present version.
    """

    def __init__(self, control: Control, timeout: float, undo: Callable[[], None]) -> None:
        self._control = control
        self._words = control.words
        self._timeout = timeout
        self._undo = undo
        self._local = threading.local()
        forks.watch(self)

    @property
    def holder(self) -> Holder:
        """This thread's."""
        return self._thread().holder

    @property
    def is_reader(self) -> bool:
        """Whether this thread is reading."""
        return bool(self._thread().tickets)

    @property
    def is_writer(self) -> bool:
        """Whether this thread is inside ``as_writer``."""
        return hasattr(self._local, "thread") and self._local.thread.is_writer

    @property
    def silence(self) -> float:
        """The seconds since a writer last showed that it is at work."""
        return (time.monotonic_ns() - self._words[BEAT]) / 1e9

    def beat(self) -> None:
        self._words[BEAT] = time.monotonic_ns()

    def read(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call ``action`` while nobody writes. A reader may read again."""
        thread, ticket = self._thread(), object()
        try:
            self._enter(thread, ticket)
            result = action(*args, **kwargs)
            self._leave(thread, ticket)
            return result
        except BaseException:
            self._leave(thread, ticket)
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """``read`` as a block. If an interrupt skips its exit, closing the generator releases."""
        thread, ticket = self._thread(), object()
        try:
            self._enter(thread, ticket)
            yield
            self._leave(thread, ticket)
        except BaseException:
            self._leave(thread, ticket)
            raise

    def as_writer(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        """Call ``action`` as the host's only writer. It waits for as long as another is at work.

        The caller must not be the writer already.
        """
        thread = self._thread()
        try:
            self._wait_for_writer(thread.holder, on_wait)
            thread.is_writer = True
            self.beat()
            self._recover()
            result = action()
            thread.is_writer = False
            thread.holder.release(WRITER)
            return result
        except BaseException:
            thread.is_writer = False
            thread.holder.release(WRITER)
            raise

    def write(self, action: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """For the writer: call ``action`` while nobody reads, and begin the next version.

        If it raises, the write is undone.
        """
        holder, version = self.holder, self._control.version
        try:
            self._exclude_readers(holder, version)
            self._control.set_turn(version, Phase.WRITING)
            _barrier(holder)
            action(*args, **kwargs)
            _barrier(holder)
            self._control.set_turn(version + 1, Phase.OPEN)
        except BaseException:
            self._recover()
            raise

    def after_fork(self) -> None:
        self._local = threading.local()

    def _thread(self) -> _Thread:
        if not hasattr(self._local, "thread"):
            self._local.thread = _Thread(self._control.locks.holder())
        return self._local.thread

    def _enter(self, thread: _Thread, ticket: object) -> None:
        is_reading_already = bool(thread.tickets)
        thread.tickets.add(ticket)
        if is_reading_already or self._try_to_enter(thread.holder):
            return
        if not poll(lambda: self._try_to_enter(thread.holder), self._timeout):
            raise StreamError(f"a commit is still being written after {self._timeout:g} s")

    def _try_to_enter(self, holder: Holder) -> bool:
        turn = self._words[TURN]
        if phase_of(turn) != Phase.OPEN:
            self._recover_if_abandoned(holder)
            return False
        holder.share(SIDES + self._words[SIDE] % 2)
        if self._words[TURN] == turn:
            return True
        holder.release(SIDES, 2)
        return False

    def _leave(self, thread: _Thread, ticket: object) -> None:
        thread.tickets.discard(ticket)
        if not thread.tickets:
            thread.holder.release(SIDES, 2)

    def _recover_if_abandoned(self, holder: Holder) -> None:
        try:
            if holder.try_take(WRITER):
                self._recover()
                holder.release(WRITER)
        except BaseException:
            holder.release(WRITER)
            raise

    def _recover(self) -> None:
        """It is safe to repeat, also after it was killed itself."""
        phase = phase_of(self._words[TURN])
        if phase == Phase.OPEN:
            return
        if phase == Phase.WRITING:
            self._undo()
            _barrier(self.holder)
        self._control.set_turn(self._control.version, Phase.OPEN)

    def _wait_for_writer(self, holder: Holder, on_wait: Callable[[], None]) -> None:
        started = time.monotonic()
        while not poll(lambda: holder.try_take(WRITER), 0.02, longest_sleep=0.005):
            if min(self.silence, time.monotonic() - started) > self._timeout:
                raise StreamError(f"another sync has made no progress for {self._timeout:g} s")
            on_wait()

    def _exclude_readers(self, holder: Holder, version: int) -> None:
        deadline = time.monotonic() + self._timeout
        patience = FIRST_PATIENCE
        while True:
            self._control.set_turn(version, Phase.CLOSING)
            if _wait_until_free(holder, SIDES, 2, min(patience, self._timeout / 2)):
                return
            slow = self._words[SIDE] % 2
            self._words[SIDE] = 1 - slow
            self._control.set_turn(version, Phase.OPEN)
            _wait_until_free(holder, SIDES + slow, 1, deadline - time.monotonic())
            if time.monotonic() >= deadline:
                raise StreamError(
                    f"a request or a pinned() block has kept a commit out for {self._timeout:g} s"
                )
            patience *= 2


def _wait_until_free(holder: Holder, first: int, count: int, timeout: float) -> bool:
    return poll(lambda: not holder.others_hold(first, count), timeout)


def _barrier(holder: Holder) -> None:
    """Python has no fence. A call on a lock is one, for processors that reorder their stores."""
    holder.try_take(WRITER)
