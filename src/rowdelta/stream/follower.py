"""The thread that keeps a replica in sync."""

import logging
import threading
from collections.abc import Callable

from rowdelta.locks import LONGEST_TIMEOUT, Signal

logger = logging.getLogger(__name__)

_MAX_BACKOFF = 25  # after errors, it waits up to this many intervals


class Follower:
    """Calls ``sync`` every ``interval`` seconds, and less often while it raises."""

    def __init__(self, sync: Callable[[], object], interval: float, url: str) -> None:
        self.interval = interval
        self._sync = sync
        self._url = url
        self.is_stopping = False
        self._changed = Signal()
        self._thread = threading.Thread(target=self._follow, name="rowdelta-replica", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """Wait at most ``timeout`` seconds for a sync that is under way."""
        self.is_stopping = True
        self._changed.notify()
        if threading.current_thread() is not self._thread:  # as in on_commit
            self._thread.join(min(timeout, LONGEST_TIMEOUT))

    def _follow(self) -> None:
        wait, last_error = 0.0, None
        while not self._changed.wait(lambda: self.is_stopping, wait):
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
