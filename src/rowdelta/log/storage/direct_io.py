"""Writes and reads large local files with ``O_DIRECT``, which bypasses the page cache.

A data file is written once, synced at once, and read about once. Through the page cache, that costs
new pages and a copy on the CPU before the disk can start. Where direct I/O is unavailable or does
not pay, these functions use the page cache. Neither way makes a file durable: that takes an fsync.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

from rowdelta.log.format.buffers import LARGE_BYTES, PAGE_BYTES, Buffer, is_aligned, new_buffer

# A slower disk would keep a reader on the same host waiting for what the page cache has at once.
_MIN_BYTES_PER_SECOND = 1e9
_TRIAL_WRITES = 3  # a disk may be busy for a moment, so it gets this many tries


class FileWriter:
    """Writes files to one disk: large ones directly, unless the disk has turned out to be slow."""

    def __init__(self) -> None:
        self._num_direct = 0
        self._best_bytes_per_second = 0.0

    def write(self, path: Path, data: Buffer) -> None:
        """Make the file ``path``. Only a buffer from ``new_buffer`` can be written directly."""
        is_fast = self._best_bytes_per_second >= _MIN_BYTES_PER_SECOND
        may_pay = len(data) >= LARGE_BYTES and (is_fast or self._num_direct < _TRIAL_WRITES)
        rest = memoryview(data)
        with open(path, "wb", buffering=0) as file:
            if may_pay and is_aligned(rest):
                started = time.perf_counter()
                written = _directly(file.fileno(), file.write, rest)
                speed = written / (time.perf_counter() - started)
                self._best_bytes_per_second = max(self._best_bytes_per_second, speed)
                self._num_direct += 1
                rest = rest[written:]
            while rest:
                rest = rest[file.write(rest) :]


def read(path: str, limit: int) -> memoryview:
    """Read a file's first ``limit`` bytes into a new buffer: directly, unless they are cached."""
    with open(path, "rb", buffering=0) as file:
        size = min(limit, os.fstat(file.fileno()).st_size)
        buffer, end = new_buffer(size), 0
        if size >= LARGE_BYTES and not _is_cached(file.fileno(), size // 2):
            end = _directly(file.fileno(), file.readinto, buffer)
        while end < size and (count := file.readinto(buffer[end:])):
            end += count
    return buffer[:end]


def _directly(descriptor: int, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
    """Transfer the buffer's whole pages with ``O_DIRECT``, and return how many bytes that moved."""
    # A network file system has no device. Without the page cache it might not overlap its requests.
    if not hasattr(os, "O_DIRECT") or not os.major(os.fstat(descriptor).st_dev):
        return 0
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return transfer(buffer[: len(buffer) - len(buffer) % PAGE_BYTES])
    except OSError as error:
        if error.errno != errno.EINVAL:  # the file system lacks direct I/O, or has larger blocks
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _is_cached(descriptor: int, offset: int) -> bool:
    """Tell whether the page cache has this byte of a file. If that is unknown, assume so."""
    if not hasattr(os, "RWF_NOWAIT"):
        return True
    try:
        return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except OSError as error:
        return error.errno != errno.EAGAIN
