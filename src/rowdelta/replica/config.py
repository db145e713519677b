"""How a long-running command opens its replica: the options, and waiting for the log."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from rowdelta._utils.redaction import redacted
from rowdelta.errors import StreamError
from rowdelta.ir.runtime.program import Program
from rowdelta.model.storage.packing import Quantize
from rowdelta.replica.opening import NoCommitError, OnWait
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
    quantize: Quantize | None = None
    row_store: str | None = field(default=None, repr=False)
    cache_bytes: int | None = None

    def open_with_retries(
        self,
        num_runners: int,
        on_wait: OnWait | None = None,
        check_program: Callable[[Program], object] | None = None,
    ) -> Replica:
        """Open the replica. Retry while the log is empty or out of reach; raise other errors."""
        options = asdict(self)
        del options["interval"]
        logged: set[str] = set()

        def report(reason: str, is_fault: bool) -> None:
            """Log each reason once. Those that differ only in their numbers count as one."""
            if (words := re.sub(r"[0-9]+", "", reason)) not in logged:
                logged.add(words)
                logger.log(logging.WARNING if is_fault else logging.INFO, "not ready: %s", reason)
            if on_wait is not None:
                on_wait(reason, is_fault)

        report(f"reading {redacted(self.url)!r}", False)
        while True:
            try:
                return Replica.open(
                    **options, num_runners=num_runners, on_wait=report, check_program=check_program
                )
            except NoCommitError:
                pass  # ``report`` has been told why
            except StreamError as error:
                report(str(error), True)
            time.sleep(_RETRY_SECONDS)


def needs_reopening(replica: Replica) -> bool:
    """Return whether the replica's follower has found its shared directory deleted."""
    return isinstance(replica.status.last_error, DeletedError)
