"""Logs what clients can cause at will, without letting them flood the log."""

import logging
import math
import time
from collections.abc import Hashable

_INTERVAL_SECONDS = 10


class RateLimitedLog:
    """Writes at most one line in ten seconds for each kind of event, and counts the others."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last_line: dict[Hashable, float] = {}
        self._skipped: dict[Hashable, int] = {}

    def log(
        self, kind: Hashable, level: int, message: str, error: BaseException | None = None
    ) -> None:
        """Log ``message``, with the traceback of ``error`` if there is one."""
        now = time.monotonic()
        if now < self._last_line.get(kind, -math.inf) + _INTERVAL_SECONDS:
            self._skipped[kind] = self._skipped.get(kind, 0) + 1
            return
        self._last_line[kind] = now
        skipped = self._skipped.pop(kind, 0)
        more = f" (and {skipped:,} more since the last such line)" if skipped else ""
        self._logger.log(level, "%s%s", message, more, exc_info=error)
