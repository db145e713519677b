"""Locks on single bytes of a file, which the kernel releases when their owner dies.

They are Linux's open file description locks. ``flock`` has only one lock for each file, and POSIX
locks belong to a process, which loses them all when any thread closes the file. A mutex in shared
memory cannot be held by several readers and still survive the death of one.

Nothing here blocks, so that every wait has a timeout.
"""

import fcntl
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable

from rowdelta._utils import forks

IS_SUPPORTED = hasattr(fcntl, "F_OFD_SETLK")

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_FIRST_SLEEP = 0.00005


class LockOwner:
    """An open file description, whose locks conflict with those of every other, in any process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False  # other threads may be using it

    def share(self, byte: int) -> None:
        """Take a shared lock. It cannot fail, so use it only on a byte that is never exclusive."""
        self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte, 1)

    def try_take(self, byte: int) -> bool:
        """Take an exclusive lock, and return False if another owner holds the byte."""
        try:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, byte, 1)
        except BlockingIOError:
            return False
        return True

    def release(self, first: int, count: int = 1) -> None:
        """Unlock these bytes. It is safe to repeat, and does nothing in a child forked since."""
        if self._close.alive:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, first, count)

    def others_hold(self, first: int, count: int = 1) -> bool:
        """Return whether another owner holds any of these bytes."""
        kind, *_ = _FLOCK.unpack(self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first, count))
        return kind != fcntl.F_UNLCK

    def close(self) -> None:
        self._close()

    def _call(self, command: int, kind: int, first: int, count: int) -> bytes:
        request = _FLOCK.pack(kind, os.SEEK_SET, first, count, 0)
        return fcntl.fcntl(self._descriptor, command, request)


class LockFile:
    """Makes lock owners for an open file, whose descriptor it takes over.

    A forked child closes the owners that it inherits, or it would keep a dead parent's locks.
    """

    def __init__(self, descriptor: int) -> None:
        self._anchor = LockOwner(descriptor)  # it takes no lock, so a child may keep it
        self._path = f"/proc/self/fd/{descriptor}"  # valid even if the file is renamed
        self._owners: weakref.WeakSet[LockOwner] = weakref.WeakSet()
        self._opening = threading.RLock()  # no fork may come between opening and registering
        forks.pause_for_forks(self)
        forks.watch(self)

    def new_owner(self) -> LockOwner:
        with self._opening:
            owner = LockOwner(os.open(self._path, os.O_RDWR))
            self._owners.add(owner)
        return owner

    def pause(self) -> None:
        self._opening.acquire()

    def resume(self) -> None:
        self._opening.release()

    def after_fork(self) -> None:
        for owner in list(self._owners):
            owner.close()


def poll(condition: Callable[[], object], timeout: float, longest_sleep: float = 0.0005) -> bool:
    """Sleep until ``condition`` is true, and return False if ``timeout`` passes first."""
    deadline, sleep = time.monotonic() + timeout, _FIRST_SLEEP
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(sleep)
        sleep = min(1.5 * sleep, longest_sleep)
    return True
