"""What ``rowdelta serve`` was asked for, as each of its workers gets it."""

from dataclasses import dataclass

from rowdelta.replica.subscription import Subscription
from rowdelta.serve.core.limits import Limits


@dataclass(frozen=True)
class Settings:
    """The flags of the same names.

    Attributes:
        threads: The requests that one worker runs at once.
        grace: The seconds that requests get to finish after SIGTERM.
    """

    subscription: Subscription
    name: str
    host: str
    port: int
    workers: int
    threads: int
    grace: int
    trusts_ids: bool
    limits: Limits
