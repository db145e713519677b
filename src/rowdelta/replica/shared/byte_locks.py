"""Locks on single bytes of a file, which the kernel releases when their holder dies.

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


class Holder:
    """An open file description. Its locks conflict with those of every other, in any process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False  # other threads may be using it

    def share(self, byte: int) -> None:
        """For a byte that nobody ever takes exclusively."""
        self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte, 1)

    def try_take(self, byte: int) -> bool:
        """Take it exclusively, unless another has it."""
        try:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, byte, 1)
        except BlockingIOError:
            return False
        return True

    def release(self, first: int, count: int = 1) -> None:
        """It is safe to repeat, and does nothing in a child that was forked since."""
        if self._close.alive:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, first, count)

    def others_hold(self, first: int, count: int = 1) -> bool:
        """Whether another holder has any of these bytes."""
        kind, *_ = _FLOCK.unpack(self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first, count))
        return kind != fcntl.F_UNLCK

    def close(self) -> None:
        self._close()

    def _call(self, command: int, kind: int, first: int, count: int) -> bytes:
        request = _FLOCK.pack(kind, os.SEEK_SET, first, count, 0)
        return fcntl.fcntl(self._descriptor, command, request)


class LockFile:
    """Makes holders for an open file, which it owns from then on.

    A forked child closes all that it inherits. Otherwise it would keep a dead parent's locks.
    """

    def __init__(self, descriptor: int) -> None:
        self._anchor = Holder(descriptor)  # it takes no lock, so a child may keep it
        self._path = f"/proc/self/fd/{descriptor}"  # which outlasts a rename of the file
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._opening = threading.RLock()  # no fork comes between opening one and listing it
        forks.pause_for_forks(self)
        forks.watch(self)

    def holder(self) -> Holder:
        with self._opening:
            holder = Holder(os.open(self._path, os.O_RDWR))
            self._holders.add(holder)
        return holder

    def pause(self) -> None:
        self._opening.acquire()

    def resume(self) -> None:
        self._opening.release()

    def after_fork(self) -> None:
        for holder in list(self._holders):
            holder.close()


def poll(condition: Callable[[], object], timeout: float, longest_sleep: float = 0.0005) -> bool:
    """Whether ``condition`` came true in time."""
    deadline, sleep = time.monotonic() + timeout, _FIRST_SLEEP
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(sleep)
        sleep = min(1.5 * sleep, longest_sleep)
    return True
