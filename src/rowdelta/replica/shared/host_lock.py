"""The locks that keep a host's requests apart from its one writer, and that delay a swap."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rowdelta._utils import forks
from rowdelta._utils.locks import FIRST_PATIENCE
from rowdelta.errors import StreamError
from rowdelta.replica.shared.byte_locks import LockOwner, poll
from rowdelta.replica.shared.control import (
    BEAT,
    PREPARED,
    SIDE,
    SIDES,
    TURN,
    WRITER,
    ControlFile,
    WritePhase,
    phase_of,
)

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _ThreadState:
    """The locks that one thread holds."""

    def __init__(self, owner: LockOwner) -> None:
        self.owner = owner
        self.tokens: set[object] = set()  # one for each read that it is in
        self.is_writer = False


class HostLock:
    """A ``ReadWriteLock`` across processes, with the same fairness and safety from interrupts.

    A reader locks one of two *sides* and then reads the turn word; the writer sets the turn word
    and then looks at the sides. So at least one of them sees the other. A writer that gives way to
    slow readers sends the new ones to the other side, and so can tell when the slow ones have left.

    A phase other than ``OPEN`` while nobody holds ``WRITER`` was left by a dead writer. Whoever
    notices takes that lock, and undoes the write.

    A forked child holds nothing, even inside a block that its parent has entered.
    """

    def __init__(self, control: ControlFile, timeout: float, undo: Callable[[], None]) -> None:
        self._control = control
        self._words = control.words
        self._timeout = timeout
        self._undo = undo  # restores the weights of the current version
        self._local = threading.local()
        forks.watch(self)

    @property
    def owner(self) -> LockOwner:
        """The calling thread's lock owner."""
        return self._thread().owner

    @property
    def is_reader(self) -> bool:
        """Whether this thread is reading."""
        return bool(self._thread().tokens)

    @property
    def is_writer(self) -> bool:
        """Whether this thread is inside ``run_as_writer``."""
        return hasattr(self._local, "thread") and self._local.thread.is_writer

    @property
    def heartbeat_age(self) -> float:
        """The seconds since a writer last showed progress."""
        return (time.monotonic_ns() - self._words[BEAT]) / 1e9

    def heartbeat(self) -> None:
        self._words[BEAT] = time.monotonic_ns()

    def read(self, action: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call ``action`` while nobody writes. A reader may read again."""
        thread, token = self._thread(), object()
        try:
            self._enter(thread, token)
            result = action(*args, **kwargs)
            self._leave(thread, token)
            return result
        except BaseException:
            self._leave(thread, token)
            raise

    @contextlib.contextmanager
    def reading(self, wait: bool = True) -> Iterator[None]:
        """Hold the read lock in a block. If an interrupt skips its exit, closing it unlocks."""
        thread, token = self._thread(), object()
        try:
            self._enter(thread, token, wait)
            yield
            self._leave(thread, token)
        except BaseException:
            self._leave(thread, token)
            raise

    def run_as_writer(self, action: Callable[[], _T], on_wait: Callable[[], None]) -> _T:
        """Call ``action`` as the host's only writer, which the caller must not be already.

        It waits for another writer for as long as that one has a heartbeat.
        """
        thread = self._thread()
        try:
            self._wait_for_writer(thread.owner, on_wait)
            thread.is_writer = True
            self.heartbeat()
            self._recover()
            result = action()
            thread.is_writer = False
            thread.owner.release(WRITER)
            return result
        except BaseException:
            thread.is_writer = False
            thread.owner.release(WRITER)
            raise

    def write(self, action: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Call ``action`` while nobody reads, and commit the next version. Only the writer may.

        If ``action`` raises, the write is undone.
        """
        owner, version = self.owner, self._control.version
        try:
            self._exclude_readers(owner, version)
            self._control.set_turn(version, WritePhase.WRITING)
            _barrier(owner)
            action(*args, **kwargs)
            _barrier(owner)
            self._control.set_turn(version + 1, WritePhase.OPEN)
        except BaseException:
            self._recover()
            raise

    def after_fork(self) -> None:
        self._local = threading.local()

    def _thread(self) -> _ThreadState:
        if not hasattr(self._local, "thread"):
            self._local.thread = _ThreadState(self._control.locks.new_owner())
        return self._local.thread

    def _enter(self, thread: _ThreadState, token: object, wait: bool = True) -> None:
        is_reading_already = bool(thread.tokens)
        thread.tokens.add(token)
        if is_reading_already or self._try_to_enter(thread.owner, recovers=wait):
            return
        if not wait:
            raise BlockingIOError("a commit is being written")
        if not poll(lambda: self._try_to_enter(thread.owner), self._timeout):
            raise StreamError(f"a commit is still being written after {self._timeout:g} s")

    def _try_to_enter(self, owner: LockOwner, recovers: bool = True) -> bool:
        turn = self._words[TURN]
        if phase_of(turn) != WritePhase.OPEN:
            if recovers:
                self._recover_if_abandoned(owner)
            return False
        owner.share(SIDES + self._words[SIDE] % 2)
        if self._words[TURN] == turn:
            return True
        owner.release(SIDES, 2)
        return False

    def _leave(self, thread: _ThreadState, token: object) -> None:
        thread.tokens.discard(token)
        if not thread.tokens:
            thread.owner.release(SIDES, 2)

    def _recover_if_abandoned(self, owner: LockOwner) -> None:
        try:
            if owner.try_take(WRITER):
                self._recover()
                owner.release(WRITER)
        except BaseException:
            owner.release(WRITER)
            raise

    def _recover(self) -> None:
        """Undo an unfinished write, and let readers in. It is safe to repeat, even after a kill."""
        phase = phase_of(self._words[TURN])
        if phase == WritePhase.OPEN:
            return
        if phase == WritePhase.WRITING:
            self._undo()
            _barrier(self.owner)
        self._control.set_turn(self._control.version, WritePhase.OPEN)

    def _wait_for_writer(self, owner: LockOwner, on_wait: Callable[[], None]) -> None:
        started = time.monotonic()
        while not poll(lambda: owner.try_take(WRITER), 0.02, longest_sleep=0.005):
            if min(self.heartbeat_age, time.monotonic() - started) > self._timeout:
                raise StreamError(f"another sync has made no progress for {self._timeout:g} s")
            on_wait()

    def _exclude_readers(self, owner: LockOwner, version: int) -> None:
        deadline = time.monotonic() + self._timeout
        patience = FIRST_PATIENCE
        while True:
            self._control.set_turn(version, WritePhase.CLOSING)
            if _wait_until_free(owner, SIDES, 2, min(patience, self._timeout / 2)):
                return
            slow = self._words[SIDE] % 2
            self._words[SIDE] = 1 - slow
            self._control.set_turn(version, WritePhase.OPEN)
            _wait_until_free(owner, SIDES + slow, 1, deadline - time.monotonic())
            if time.monotonic() >= deadline:
                raise StreamError(
                    f"a request or a pinned() block has kept a commit out for {self._timeout:g} s"
                )
            patience *= 2


class PreparedLock:
    """A follower's lock on the byte of the newest generation that it has loaded.

    A writer delays a swap while any follower holds the byte of an earlier generation.
    """

    def __init__(self, owner: LockOwner) -> None:
        self.generation = 0
        self._owner = owner
        self._is_held = False  # only while this process follows

    def hold(self, generation: int) -> None:
        self._is_held = True
        self.advance(generation)

    def advance(self, generation: int) -> None:
        newest = self.generation = max(self.generation, generation)
        if self._is_held:
            self._owner.share(PREPARED + newest)
        if newest:
            self._owner.release(PREPARED, newest)

    def release(self) -> None:
        self._is_held = False
        self._owner.release(PREPARED, self.generation + 1)


def _wait_until_free(owner: LockOwner, first: int, count: int, timeout: float) -> bool:
    return poll(lambda: not owner.others_hold(first, count), timeout)


def _barrier(owner: LockOwner) -> None:
    """Order memory accesses by a call on a lock, since Python has no memory fence."""
    owner.try_take(WRITER)
