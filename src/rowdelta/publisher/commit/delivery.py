"""The queue that runs the writes of a Publisher or a streamer in order, on a background thread."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import tenacity

from rowdelta._utils.arguments import check_seconds, check_size, checked_count
from rowdelta._utils.locks import Mutex
from rowdelta._utils.worker import Progress, Worker
from rowdelta.errors import StreamError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_CALL_OVERHEAD = 1024  # bytes counted for each queued call, so that empty ones are bounded too


def retrying(retries: int, backoff: float) -> tenacity.Retrying:
    """Return a caller that retries after an OSError, waiting ``backoff`` seconds and doubling."""
    retries = checked_count("retries", retries, least=0)
    check_seconds("backoff", backoff, allow_zero=True)

    def log_retry(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        logger.warning("retry %d of %d after %r", state.attempt_number, retries, error)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OSError),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=tenacity.wait_exponential(multiplier=backoff, max=30),
        before_sleep=log_retry,
        reraise=True,
    )


class DeliveryQueue:
    """Runs calls one at a time, in the order they were given, and retries them after an OSError.

    It holds at most ``max_bytes``, or one larger call; a caller waits for room. Once a call has
    failed for good, no later one runs and every method raises that failure, until ``restart``.
    Every wait raises if ``progress`` stalls.
    """

    def __init__(self, max_bytes: int, retry: tenacity.Retrying, progress: Progress) -> None:
        check_size("max_queue_bytes", max_bytes)
        self.max_bytes = max_bytes
        self._retry = retry
        # Running totals, each changed by one side alone. If an interrupt leaves a call out of the
        # first, the two agree again once the queue has run dry.
        self._bytes_in = 0
        self._bytes_out = 0
        self.is_closed = False
        self._failure: BaseException | None = None
        self._submitting = Mutex("the queue of rows", StreamError, 2 * progress.timeout)
        self._worker = Worker("rowdelta-streamer", "writing rows", progress)

    @property
    def nbytes(self) -> int:
        return max(0, self._bytes_in - self._bytes_out)

    def submit(self, action: Callable[[], _T], nbytes: int = 0) -> Future[_T]:
        """Queue ``action``, which keeps ``nbytes`` alive until it has run."""
        attempt = functools.partial(self._attempt, action)
        return self._submitting.run(self._append, attempt, nbytes + _CALL_OVERHEAD)

    def submit_steps(self, step: Callable[[], bool], nbytes: int) -> None:
        """Queue calls of ``step`` until one returns False. Each call has retries of its own."""

        def attempt_all() -> None:
            while self._attempt(step):
                pass

        self._submitting.run(self._append, attempt_all, nbytes + _CALL_OVERHEAD)

    def wait_until_below(self, nbytes: int) -> None:
        self._worker.wait_until(lambda: self.nbytes < nbytes)

    def result(self, outcome: Future[_T]) -> _T:
        """Wait for a call. Not for the main thread: an interrupt can leave a Future locked."""
        self._worker.wait_until(outcome.done)
        return outcome.result()

    def flush(self, then: Callable[[], object] | None = None, timeout: float | None = None) -> None:
        """Wait until all that is queued has run, and ``then`` after it."""
        self._check_usable()
        if then is not None:
            self._worker.submit(lambda: self._attempt(then))
        if not self._worker.drain(timeout):
            raise StreamError(f"{self.nbytes} bytes are still queued after {timeout} s")
        if self._failure is not None:
            raise self._error()

    def restart(self) -> None:
        """Wait until the queue is empty, and clear any failure."""
        self._worker.drain()
        self._failure = None

    def close(self) -> None:
        """Take no more calls, and end the thread after those that are queued."""
        self.is_closed = True
        self._worker.stop()

    def _check_usable(self) -> None:
        if self._failure is not None:
            raise self._error()
        if self.is_closed:
            raise StreamError("the streamer is closed")

    def _append(self, attempt: Callable[[], object], nbytes: int) -> Future[Any]:
        self._worker.wait_until(lambda: not self.nbytes or self.nbytes + nbytes <= self.max_bytes)
        self._check_usable()
        outcome: Future[Any] = Future()
        total = max(self._bytes_in, self._bytes_out) + nbytes
        self._worker.submit(functools.partial(self._deliver, attempt, outcome, total))
        self._bytes_in = total
        return outcome

    def _deliver(self, attempt: Callable[[], object], outcome: Future[Any], total: int) -> None:
        result = attempt()
        self._bytes_out = total
        if self._failure is None:
            outcome.set_result(result)
        else:
            outcome.set_exception(self._error())

    def _attempt(self, action: Callable[[], _T]) -> _T | None:
        if self._failure is None:
            try:
                return self._retry(action)
            except BaseException as error:
                self._failure = error
        return None

    def _error(self) -> StreamError:
        error = StreamError(f"the sink failed: {type(self._failure).__name__}: {self._failure}")
        error.__cause__ = self._failure
        return error
