"""What the workers and the supervisor of one server tell each other.

It lies in shared memory that has no name, so that no cleaner of temporary files can take it away.
There are no locks, since a worker may be killed at any moment.
"""

import multiprocessing
import os
import signal
import time
from typing import Any

from rowdelta.serve.core.metrics import NUM_COUNTERS

_MAX_TEXT_BYTES = 4096


class SharedStatus:
    """The state of a whole server. Pass it to a worker process as that is started.

    Attributes:
        counters: For each worker, the counters of its ``ServerMetrics``. A replacement carries on
            with them.
        restarts: The number of workers that have been replaced.
    """

    def __init__(self, num_workers: int) -> None:
        self.counters = [multiprocessing.RawArray("d", NUM_COUNTERS) for _ in range(num_workers)]
        self.restarts: Any = multiprocessing.RawValue("q")
        self._supervisor_pid = os.getpid()
        self._ready_at = multiprocessing.RawArray("d", num_workers)
        self._is_faulty: Any = multiprocessing.RawValue("b")
        self._waiting = multiprocessing.RawArray("c", _MAX_TEXT_BYTES)
        self._failure = multiprocessing.RawArray("c", _MAX_TEXT_BYTES)

    @property
    def has_been_ready(self) -> bool:
        return any(self._ready_at)

    def ready_at(self, worker: int) -> float:
        """Return the ``time.monotonic()`` at which this worker last got ready, or 0."""
        return self._ready_at[worker]

    def note_ready(self, worker: int) -> None:
        self._ready_at[worker] = time.monotonic()

    @property
    def waiting(self) -> tuple[str, bool]:
        """What any worker last said that it is waiting for, and whether that is a fault."""
        return _read(self._waiting), bool(self._is_faulty.value)

    def note_waiting(self, reason: str, is_fault: bool) -> None:
        _write(self._waiting, reason)
        self._is_faulty.value = is_fault

    @property
    def failure(self) -> str | None:
        return _read(self._failure) or None

    def give_up(self, reason: str) -> None:
        """Stop the whole server, and leave ``reason`` for the supervisor to report."""
        _write(self._failure, reason)
        os.kill(self._supervisor_pid, signal.SIGTERM)


def _write(buffer: Any, text: str) -> None:
    buffer.value = text.encode(errors="backslashreplace")[: _MAX_TEXT_BYTES - 1]


def _read(buffer: Any) -> str:
    return buffer.value.decode(errors="ignore")
