"""Keeps several workers running, until a signal says to stop.

uvicorn's own supervisor pings its workers, and is deaf to all else until one answers. With the time
that importing torch needs, a worker that dies meanwhile would freeze it for minutes.
"""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK_SECONDS = 0.2


class Supervisor:
    """Starts workers, and replaces those that exit. Creating it installs its signal handlers.

    Args:
        work: What each worker runs, in a new interpreter. It ends after SIGTERM.
    """

    def __init__(self, work: Callable[[], None], num_workers: int) -> None:
        self._work = work
        self._num_workers = num_workers
        self._workers: list[BaseProcess] = []
        self._is_stopping = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)

    def run(self) -> None:
        """Keep the workers running, and return at the first stop signal."""
        while not self._is_stopping:
            while len(self._workers) < self._num_workers:
                self._workers.append(self._start())
            connection.wait([worker.sentinel for worker in self._workers], _TICK_SECONDS)
            for worker in [worker for worker in self._workers if not worker.is_alive()]:
                self._workers.remove(worker)
                if not self._is_stopping:
                    logger.error("worker %s has exited with %s", worker.pid, worker.exitcode)
                worker.close()

    def stop(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
            worker.join()

    def _start(self) -> BaseProcess:
        """Start a worker with SIGINT blocked, so that Ctrl-C stops it only through ``stop``."""
        worker = multiprocessing.get_context("spawn").Process(target=self._work)
        resource_tracker.ensure_running()  # or starting it later would unblock SIGINT
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            worker.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return worker

    def _note_signal(self, *_: object) -> None:
        self._is_stopping = True
