"""How a long-running command opens its replica: the options, and waiting for the log."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from rowdelta._utils.redaction import redacted
from rowdelta.errors import StreamError
from rowdelta.replica.replica import Replica
from rowdelta.replica.shared.files import DeletedError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class ReplicaConfig:
    """The arguments of ``Replica.open``, and the interval of ``follow``."""

    url: str = field(repr=False)  # it may hold a password
    program: str | None
    device: str | None
    shared: str | None
    channel: str | None
    timeout: float
    allow_native: bool
    allow_pickle: bool
    interval: float
    allow_ops: tuple[str, ...] = ()

    @property
    def waiting_message(self) -> str:
        """A description of what ``open_with_retries`` is doing until it returns."""
        commit = "a commit" if self.channel is None else f"a commit on channel {self.channel!r}"
        return f"waiting for {commit} of {redacted(self.url)!r}, or applying it"

    def open_with_retries(self, num_runners: int, on_failure: Callable[[str], None]) -> Replica:
        """Open the replica. Retry while the log is empty or out of reach; raise other errors."""
        logger.info("%s", self.waiting_message)
        options = asdict(self)
        del options["interval"]
        reported = None
        while True:
            try:
                return Replica.open(**options, num_runners=num_runners)
            except StreamError as error:
                reason = str(error)
            if reason != reported:
                logger.warning("%s; trying again", reason)
            on_failure(reason)
            reported = reason
            time.sleep(_RETRY_SECONDS)


def needs_reopening(replica: Replica) -> bool:
    """Return whether the replica's follower has found its shared directory deleted."""
    return isinstance(replica.status.last_error, DeletedError)
