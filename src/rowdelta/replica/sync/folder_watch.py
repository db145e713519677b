"""Waits for a new file in a local folder, with Linux's inotify."""

import ctypes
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
        self._descriptor = -1
        self._poll = select.poll()

    def start(self) -> bool:
        """Watch the folder that has the path now, and return whether that is possible."""
        if self._descriptor < 0 and hasattr(_libc, "inotify_init1"):
            self._descriptor = _libc.inotify_init1(os.O_CLOEXEC)
        if self._descriptor < 0:
            return False
        self._poll.register(self._descriptor, select.POLLIN)
        return bool(_libc.inotify_add_watch(self._descriptor, self._folder, _IN_CREATE) >= 0)

    def wait(self, seconds: float) -> bool:
        """Wait for a file that has appeared since the last wait, and return whether one has."""
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0 and self._poll.poll(1000 * remaining):
            if self._name_end in os.read(self._descriptor, _EVENT_BYTES):
                return True
        return False

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
