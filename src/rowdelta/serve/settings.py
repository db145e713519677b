"""What ``rowdelta serve`` was asked for, as each of its workers gets it."""

from dataclasses import dataclass

from rowdelta.serve.limits import Limits
from rowdelta.stream.subscription import Subscription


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
