"""The options of ``rowdelta serve``, as each of its workers gets them."""

from dataclasses import dataclass

from rowdelta.replica.config import ReplicaConfig


@dataclass(frozen=True)
class RequestLimits:
    """The limits on what clients may send."""

    max_body: int  # the bytes of a request, both as sent and decompressed
    max_batch: int  # the first free dimension of each input but a feature's values and weights
    max_ids: int  # the values of all features of a request together
    max_pending: int  # the requests that one worker is receiving, queueing or running


@dataclass(frozen=True)
class ServerSettings:
    """The values of the command's flags."""

    replica: ReplicaConfig
    name: str
    host: str
    port: int
    workers: int
    threads: int  # the requests that one worker runs at once
    grace: int  # the seconds that requests get to finish after SIGTERM
    trusts_ids: bool
    limits: RequestLimits
