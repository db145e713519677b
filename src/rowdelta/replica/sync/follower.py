"""The thread that keeps a replica in sync, and the election of the follower that polls the log."""

import logging
import threading
import time
from collections.abc import Callable

from rowdelta._utils.locks import LONGEST_TIMEOUT, Signal

logger = logging.getLogger(__name__)

Action = Callable[[], object]
Condition = Callable[[], bool]

_MAX_BACKOFF = 25  # the longest wait after errors, in intervals
_WAKE_CHECK_SECONDS = 0.01


class LeaderElection:
    """Picks the one process, of those that serve the same tables, that syncs with the log.

    A process with tables of its own uses this class as it is, and always leads.
    """

    def run_round(self, interval: float, sync: Action, stand_by: Action) -> None:
        """Call ``sync`` if this process leads now, and otherwise ``stand_by``."""
        sync()

    def wake_condition(self, has_new_commit: Condition | None) -> Condition | None:
        """Return the test that ends a follower's interval early, given the log's own test."""
        return has_new_commit

    def leave(self) -> None:
        """Stop taking part. A follower's thread calls this last."""


class Follower:
    """A thread that calls ``step`` every ``interval`` seconds, and backs off after errors.

    Args:
        is_due: A cheap test that ends an interval early.
        on_exit: Called last, on the thread.
    """

    def __init__(
        self, step: Action, interval: float, url: str, is_due: Condition | None, on_exit: Action
    ) -> None:
        self.interval = interval
        self.is_stopping = False
        self._step = step
        self._url = url
        self._is_due = is_due
        self._on_exit = on_exit
        self._changed = Signal()
        self._thread = threading.Thread(target=self._run, name="rowdelta-replica", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """Stop the thread, and wait at most ``timeout`` seconds for a sync that is under way."""
        self.is_stopping = True
        self._changed.notify()
        if threading.current_thread() is not self._thread:  # on_commit runs on that thread
            self._thread.join(min(timeout, LONGEST_TIMEOUT))

    def _run(self) -> None:
        try:
            self._follow()
        finally:
            self._on_exit()

    def _follow(self) -> None:
        wait, last_error = 0.0, None
        while not self._sleep(wait, may_wake_early=last_error is None):
            try:
                self._step()
            except Exception as error:  # the replica keeps it, for its status
                if repr(error) != last_error:
                    logger.warning("%r: cannot follow: %r", self._url, error)
                last_error = repr(error)
                wait = min(max(2 * wait, self.interval), _MAX_BACKOFF * self.interval)
                continue
            if last_error is not None:
                logger.info("%r: following again", self._url)
            wait, last_error = self.interval, None

    def _sleep(self, seconds: float, may_wake_early: bool) -> bool:
        """Wait until the next sync is due, and return whether to stop instead."""
        deadline, is_due = time.monotonic() + seconds, self._is_due
        while may_wake_early and is_due is not None and seconds > _WAKE_CHECK_SECONDS:
            if self._changed.wait(lambda: self.is_stopping, _WAKE_CHECK_SECONDS) or is_due():
                return self.is_stopping
            seconds = max(0.0, deadline - time.monotonic())
        return self._changed.wait(lambda: self.is_stopping, seconds)
