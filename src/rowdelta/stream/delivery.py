"""The queue that runs a sink's calls in order, on a background thread."""

import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

import tenacity

from rowdelta.errors import ArgumentError, StreamError
from rowdelta.stream.host_copy import HostCopy
from rowdelta.types import TableRows

_T = TypeVar("_T")
_CALL_OVERHEAD = 1024  # bytes counted for each queued call, so that empty ones are bounded too


class Sink(Protocol):
    """Where rows go. It is called from one thread, and may also define ``flush()``."""

    def write(self, table: str, rows: TableRows) -> None:
        """Take ownership of some rows, on the CPU. After an OSError the call is repeated."""


def retrying(retries: int, backoff: float) -> tenacity.Retrying:
    """Repeats a call after an OSError, waiting ``backoff`` seconds and then twice as long."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OSError),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=tenacity.wait_exponential(multiplier=backoff, max=30),
        reraise=True,
    )


class _Queued(NamedTuple):
    """A call that has yet to run, and the bytes that it keeps alive."""

    action: Callable[[], Any]
    nbytes: int
    outcome: Future[Any]


class DeliveryQueue:
    """Runs calls one at a time, in the order they were given, and retries them after an OSError.

    It holds at most ``max_bytes``, or one larger call; a caller waits for room. Once a call has
    failed for good, no later one runs and every method raises that failure.
    """

    def __init__(self, max_bytes: int, retries: int, backoff: float) -> None:
        if max_bytes < 1 or retries < 0 or backoff < 0:
            raise ArgumentError(
                "max_queue_bytes must be positive; retries and backoff not negative"
            )
        self.nbytes = 0
        self._closed = False
        self._max_bytes = max_bytes
        self._retry = retrying(retries, backoff)
        self._queue: collections.deque[_Queued] = collections.deque()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._deliver, name="rowdelta-streamer", daemon=True)
        self._thread.start()

    def submit(self, action: Callable[[], _T], nbytes: int = 0) -> Future[_T]:
        """Queue ``action``, which keeps ``nbytes`` alive until it has run."""
        nbytes += _CALL_OVERHEAD
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._has_room(nbytes))
            return self._append(action, nbytes)

    def write(self, sink: Sink, table: str, rows: TableRows) -> None:
        """Queue ``sink.write`` of rows that the caller gives up, on whichever device they are."""
        copies = {name: HostCopy(part) for name, part in vars(rows).items() if part is not None}
        self.submit(functools.partial(_write_copied, sink, table, copies), rows.nbytes)

    def flush(self, then: Callable[[], object] | None = None, timeout: float | None = None) -> None:
        """Wait until all that is queued has run, and ``then`` after it."""
        with self._changed:
            done = self._append(then or _nothing, nbytes=0)
        try:
            done.exception(timeout)
        except TimeoutError:
            raise StreamError(f"{self.nbytes} bytes are still queued after {timeout} s") from None
        done.result()

    def close(self, then: Callable[[], object] | None = None, timeout: float | None = None) -> None:
        """Flush, and stop the thread."""
        if self._closed:
            return
        try:
            self.flush(then, timeout)
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()
        self._thread.join()

    def _has_room(self, nbytes: int) -> bool:
        return not self._queue or self.nbytes + nbytes <= self._max_bytes

    def _append(self, action: Callable[[], _T], nbytes: int) -> Future[_T]:
        """The caller holds ``_changed``."""
        if self._failure is not None:
            raise self._error()
        if self._closed:
            raise StreamError("the streamer is closed")
        outcome: Future[_T] = Future()
        self._queue.append(_Queued(action, nbytes, outcome))
        self.nbytes += nbytes
        self._changed.notify_all()
        return outcome

    def _error(self) -> StreamError:
        error = StreamError(f"the sink failed: {type(self._failure).__name__}: {self._failure}")
        error.__cause__ = self._failure
        return error

    def _deliver(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
            self._deliver_first()

    def _deliver_first(self) -> None:
        first, result = self._queue[0], None
        if self._failure is None:
            try:
                result = self._retry(first.action)
            except BaseException as error:
                self._failure = error
        with self._changed:
            self._queue.popleft()
            self.nbytes -= first.nbytes
            self._changed.notify_all()
        if self._failure is None:
            first.outcome.set_result(result)
        else:
            first.outcome.set_exception(self._error())


def _write_copied(sink: Sink, table: str, copies: dict[str, HostCopy]) -> None:
    sink.write(table, TableRows(**{name: copy.wait() for name, copy in copies.items()}))


def _nothing() -> None:
    pass
