"""Waits for a new file in a local folder, with Linux's inotify."""

import ctypes
import io
import os
import select
import time

_IN_CREATE = 0x100  # a new name, also one made by a link
_EVENT_BYTES = 1 << 16

_libc = ctypes.CDLL(None)


class FolderWatch:
    """Ends a wait early when a file whose name ends in ``suffix`` appears in ``folder``.

    It is only a hint. It misses the writes of other hosts, and sees nothing where inotify is
    missing or used up. So the caller must look for the file after every wait.
    """

    def __init__(self, folder: str, suffix: str) -> None:
        self._folder = os.fsencode(folder)
        self._name_end = os.fsencode(suffix) + b"\0"
        self._events: io.FileIO | None = None
        self._poll = select.poll()

    def start(self) -> bool:
        """Watch the folder that has the path now, and return whether that is possible."""
        if self._events is None:
            if not hasattr(_libc, "inotify_init1"):
                return False
            descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if descriptor < 0:
                return False
            self._events = io.FileIO(descriptor)
            self._poll.register(descriptor, select.POLLIN)
        return bool(_libc.inotify_add_watch(self._events.fileno(), self._folder, _IN_CREATE) >= 0)

    def wait(self, seconds: float) -> bool:
        """Wait for a file that has appeared since the last wait, and return whether one has."""
        assert self._events is not None
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0 and self._poll.poll(1000 * remaining):
            if self._name_end in (self._events.read(_EVENT_BYTES) or b""):
                return True
        return False

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
