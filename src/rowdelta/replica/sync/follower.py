"""The thread that keeps a replica in sync."""

import logging
import threading
import time
from collections.abc import Callable

from rowdelta._utils.locks import LONGEST_TIMEOUT, Signal

logger = logging.getLogger(__name__)

_MAX_BACKOFF = 25  # after errors, it waits up to this many intervals
_PEEK_SECONDS = 0.01


class Follower:
    """Calls ``sync`` every ``interval`` seconds, and less often while it raises.

    Args:
        has_news: A cheap test that ends an interval early.
        on_stop: Called last on its thread.
    """

    def __init__(
        self,
        sync: Callable[[], object],
        interval: float,
        url: str,
        has_news: Callable[[], bool] | None,
        on_stop: Callable[[], None],
    ) -> None:
        self.interval = interval
        self._sync = sync
        self._url = url
        self._has_news = has_news
        self._on_stop = on_stop
        self.is_stopping = False
        self._changed = Signal()
        self._thread = threading.Thread(target=self._run, name="rowdelta-replica", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """Wait at most ``timeout`` seconds for a sync that is under way."""
        self.is_stopping = True
        self._changed.notify()
        if threading.current_thread() is not self._thread:  # as in on_commit
            self._thread.join(min(timeout, LONGEST_TIMEOUT))

    def _run(self) -> None:
        try:
            self._follow()
        finally:
            self._on_stop()

    def _follow(self) -> None:
        wait, last_error = 0.0, None
        while not self._rest(wait, may_end_early=last_error is None):
            try:
                self._sync()
            except Exception as error:  # the replica keeps it, for its status
                if repr(error) != last_error:
                    logger.warning("%r: cannot follow: %r", self._url, error)
                last_error = repr(error)
                wait = min(max(2 * wait, self.interval), _MAX_BACKOFF * self.interval)
                continue
            if last_error is not None:
                logger.info("%r: following again", self._url)
            wait, last_error = self.interval, None

    def _rest(self, seconds: float, may_end_early: bool) -> bool:
        """Returns whether to stop."""
        deadline = time.monotonic() + seconds
        while may_end_early and self._has_news is not None and seconds > _PEEK_SECONDS:
            if self._changed.wait(lambda: self.is_stopping, _PEEK_SECONDS) or self._has_news():
                return self.is_stopping
            seconds = max(0.0, deadline - time.monotonic())
        return self._changed.wait(lambda: self.is_stopping, seconds)
