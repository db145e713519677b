"""A replica for a process that is meant to stay up, and so waits for its log."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from rowdelta.errors import StreamError
from rowdelta.stream.replica import Replica

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class Subscription:
    """The arguments of ``Replica.open``, and the interval of ``follow``."""

    url: str
    program: str | None
    device: str | None
    shared: str | None
    channel: str | None
    timeout: float
    allow_native: bool
    allow_pickle: bool
    interval: float

    def open(
        self, num_runners: int = 1, on_failure: Callable[[str], None] | None = None
    ) -> Replica:
        """It tries for as long as the log is empty or out of reach, and raises any other error."""
        reported = None
        while True:
            try:
                return Replica.open(
                    self.url,
                    self.program,
                    self.device,
                    self.shared,
                    self.channel,
                    self.timeout,
                    allow_native=self.allow_native,
                    allow_pickle=self.allow_pickle,
                    num_runners=num_runners,
                )
            except StreamError as error:
                reason = str(error)
            if reason != reported:
                logger.warning("%s; trying again", reason)
            if on_failure is not None:
                on_failure(reason)
            reported = reason
            time.sleep(_RETRY_SECONDS)
