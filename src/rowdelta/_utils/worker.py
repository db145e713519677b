"""Runs work on background threads, with waits that time out if the work hangs.

An interrupt in the calling thread cannot wedge a ``Worker``, as it can a ``ThreadPoolExecutor``: a
job is handed over in one step, and a wait holds no lock.
"""

import _thread
import collections
import importlib
import math
import queue
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

from rowdelta._utils import forks
from rowdelta._utils.locks import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, Signal
from rowdelta.errors import RowDeltaError, StreamError

_T = TypeVar("_T")

_POLL_SECONDS = 0.5  # how often a waiter asks whether the work has stalled


class Progress:
    """A watchdog timer. The work has stalled after ``timeout`` seconds without a ``note``.

    So slow work may take as long as it needs, while a wait for work that hangs still ends.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._last = time.monotonic()

    def note(self) -> None:
        self._last = time.monotonic()

    @property
    def has_stalled(self) -> bool:
        return time.monotonic() - self._last > self.timeout


class Job(Generic[_T]):
    """A call that runs on another thread, and its outcome."""

    def __init__(self, action: Callable[[], _T]) -> None:
        self.is_done = False
        self._action = action
        self._result: _T | None = None
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._result = self._action()
        except BaseException as error:
            self._error = error
        del self._action  # the closure may keep large tensors alive

    def outcome(self) -> _T:
        """Return the finished call's result, or raise its error."""
        if self._error is not None:
            raise self._error
        return cast(_T, self._result)


class Worker:
    """A thread that runs jobs one at a time, in the order they were submitted.

    Args:
        name: The thread's name.
        task: What the jobs do, for error messages.
    """

    def __init__(self, name: str, task: str, progress: Progress) -> None:
        self._task = task
        self._progress = progress
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._changed = Signal()
        self._is_working = False
        self._stop_reason: str | None = None
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()
        forks.watch(self)

    def submit(self, action: Callable[[], _T]) -> Job[_T]:
        self._check_alive()
        job = Job(action)
        self._jobs.put(job)
        return job

    def run(self, action: Callable[[], _T]) -> _T:
        """Submit ``action``, and wait for its outcome. It runs even if the wait is interrupted."""
        job = self.submit(action)
        self.wait_until(lambda: job.is_done)
        return job.outcome()

    def drain(self, timeout: float | None = None) -> bool:
        """Wait for all jobs submitted so far, and tell whether they finished in time."""
        last = self.submit(lambda: None)
        return self.wait_until(lambda: last.is_done, timeout)

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Tell whether the jobs make ``condition`` true within ``timeout``. Raise if they stall."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            seconds = min(_POLL_SECONDS, self._progress.timeout, deadline - time.monotonic())
            if self._changed.wait(condition, seconds):
                return True
            if time.monotonic() >= deadline:
                return False
            self._check_alive()
            if self._is_working and self._progress.has_stalled:
                raise StreamError(
                    f"{self._task} has made no progress for {self._progress.timeout:g} s"
                )

    def stop(self) -> None:
        """End the thread after the jobs submitted so far. Wait for that only if it is idle."""
        self._jobs.put(None)
        if self._stop_reason is None and not self._is_working:
            self._thread.join(_POLL_SECONDS)

    def after_fork(self) -> None:
        self._stop_reason = "its thread stayed in the parent when this process forked"

    def _check_alive(self) -> None:
        if self._stop_reason is not None:
            raise StreamError(f"{self._task} cannot go on: {self._stop_reason}")

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._progress.note()
            self._is_working = True
            job.run()
            self._is_working = False
            job.is_done = True
            self._changed.notify()
        self._stop_reason = "it has been closed"


def shielded(task: str, action: Callable[[], _T]) -> _T:
    """Call ``action`` where no signal handler can raise inside it. Only the wait can be cut short.

    Use this for third-party code that an exception would leave broken for good.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return action()
    return run_with_timeout(DEFAULT_TIMEOUT, action, RowDeltaError(f"{task} does not finish"))


def run_with_timeout(timeout: float, action: Callable[[], _T], timeout_error: Exception) -> _T:
    """Call ``action`` on a new thread. After ``timeout``, abandon it and raise the given error."""
    job, finished = _start(action)
    try:
        finished.get(timeout=min(timeout, LONGEST_TIMEOUT))
    except queue.Empty:
        raise timeout_error from None
    return job.outcome()


def prefetched(
    actions: Iterable[tuple[Callable[[], _T], int]], width: int, max_bytes: float = math.inf
) -> Iterator[_T]:
    """Yield each action's result in order, while the next actions already run on other threads.

    Each action comes with the size of its result. At most ``width`` results, and ``max_bytes`` (or
    one larger result), are in progress or waiting. If the caller stops early, started ones finish.
    """
    started: collections.deque[tuple[Job[_T], queue.SimpleQueue[None], int]] = collections.deque()

    def oldest() -> _T:
        job, finished, _ = started.popleft()
        finished.get()
        return job.outcome()

    for action, nbytes in actions:
        while len(started) >= width or (
            started and nbytes + sum(size for _, _, size in started) > max_bytes
        ):
            yield oldest()
        started.append((*_start(action), nbytes))
    while started:
        yield oldest()


def _start(action: Callable[[], _T]) -> tuple[Job[_T], queue.SimpleQueue[None]]:
    """Run ``action`` on a new thread. The returned queue gets an entry once the job is done."""
    job = Job(action)
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run() -> None:
        job.run()
        finished.put(None)

    _thread.start_new_thread(run, ())  # Thread.start is itself not safe to interrupt
    return job, finished


def lazy_submodules(package: str, names: Container[str]) -> Callable[[str], ModuleType]:
    """Return a ``__getattr__`` for ``package`` that imports these submodules on first use.

    The import is ``shielded``, because an interrupt inside it would leave Numba half imported.
    """

    def import_submodule(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return shielded("loading kernels", lambda: importlib.import_module(f"{package}.{name}"))

    return import_submodule
