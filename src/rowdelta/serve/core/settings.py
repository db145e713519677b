"""The options of ``rowdelta serve``, as each of its workers gets them."""

from dataclasses import dataclass

from rowdelta.replica.config import ReplicaConfig


@dataclass(frozen=True)
class RequestLimits:
    """The limits on what clients may send.

    Attributes:
        max_body: The bytes of a request, both as sent and decompressed.
        max_batch: The first free dimension of each input that is not a feature's values or weights.
        max_ids: The values of all features of a request together.
        max_pending: The requests that one worker is receiving, queueing or running.
    """

    max_body: int
    max_batch: int
    max_ids: int
    max_pending: int


@dataclass(frozen=True)
class ServerSettings:
    """The values of the command's flags.

    Attributes:
        threads: The requests that one worker runs at once.
        grace: The seconds that requests get to finish after SIGTERM.
    """

    replica: ReplicaConfig
    name: str
    host: str
    port: int
    workers: int
    threads: int
    grace: int
    trusts_ids: bool
    limits: RequestLimits
