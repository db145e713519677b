"""Keeps the server's worker processes running, and stops them.

uvicorn's own supervisor pings its workers, and is deaf to all else until one answers. With the
time that importing torch needs, a worker that dies meanwhile would freeze it for minutes.
"""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess

from rowdelta.errors import RowDeltaError
from rowdelta.serve.core.shared_status import SharedStatus

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_MAX_DEATHS = 5  # in a row, of one worker and its replacements
_FIRST_DELAY_SECONDS = 0.5  # before a replacement; it doubles with each death in a row
_HEALTHY_SECONDS = 60  # a worker that has been ready for so long ends the row


@dataclass
class _Slot:
    """One worker and its replacements."""

    process: BaseProcess | None = None
    start_at: float = 0.0
    deaths: int = 0


class Supervisor:
    """Runs ``work(index)`` in a process for each index, and replaces those that exit."""

    def __init__(self, work: Callable[[int], None], num_workers: int, status: SharedStatus) -> None:
        self._work = work
        self._status = status
        self._slots = [_Slot() for _ in range(num_workers)]

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Keep the workers running until ``should_stop``. Raise if one of them keeps dying."""
        while not should_stop():
            for index, slot in enumerate(self._slots):
                if slot.process is None and time.monotonic() >= slot.start_at:
                    slot.start_at = time.monotonic()
                    slot.process = _start(self._work, index)
            connection.wait([process.sentinel for process in self._processes()], _TICK_SECONDS)
            for index, slot in enumerate(self._slots):
                if slot.process is not None and not slot.process.is_alive() and not should_stop():
                    self._note_death(index, slot)

    def stop(self, timeout: float) -> None:
        """Send each worker SIGTERM, and kill those that are left after ``timeout`` seconds."""
        deadline = time.monotonic() + timeout
        for process in self._processes():
            process.terminate()
        for process in self._processes():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()

    def _processes(self) -> list[BaseProcess]:
        return [slot.process for slot in self._slots if slot.process is not None]

    def _note_death(self, index: int, slot: _Slot) -> None:
        assert slot.process is not None
        process, slot.process = slot.process, None
        how, now = f"worker {process.pid} {_how_it_ended(process)}", time.monotonic()
        process.close()
        was_healthy = slot.start_at < self._status.ready_at(index) < now - _HEALTHY_SECONDS
        slot.deaths = 1 if was_healthy else slot.deaths + 1
        if slot.deaths >= _MAX_DEATHS:
            raise RowDeltaError(
                f"{how}. That is {slot.deaths} deaths in a row, so the server stops."
            )
        delay = _FIRST_DELAY_SECONDS * 2 ** (slot.deaths - 1)
        slot.start_at = now + delay
        self._status.restarts.value += 1
        logger.error("%s; another starts in %g s", how, delay)


def _how_it_ended(process: BaseProcess) -> str:
    code = process.exitcode or 0
    return (
        f"has exited with {code}"
        if code >= 0
        else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    )


def _start(work: Callable[[int], None], index: int) -> BaseProcess:
    """Start a worker with SIGINT blocked, so that Ctrl-C reaches only the supervisor."""
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(index,))
    resource_tracker.ensure_running()  # or starting it later would unblock SIGINT
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return worker
