"""The options of ``rowdelta serve``, as each of its workers gets them."""

from dataclasses import dataclass

from rowdelta.replica.config import ReplicaConfig

MAX_HEADER_BYTES = 64 << 10  # of a request's HTTP headers, or its gRPC metadata
KEEP_ALIVE_SECONDS = 75  # above the idle timeout of load balancers, so that they close first


@dataclass(frozen=True)
class RequestLimits:
    """The limits on what clients may send, and on what one worker holds for them."""

    max_body: int  # the bytes of a request: as sent, decompressed, and after broadcast
    max_batch: int  # the first free dimension of each input but a feature's values and weights
    max_ids: int  # the values of all features of a request together
    max_pending: int  # the requests being received, queued, run or answered
    max_buffered: int  # the bytes that those requests and their replies hold
    max_connections: int  # the open connections that have no pending request
    client_timeout: float  # the seconds to send a request, and to read its reply


@dataclass(frozen=True)
class ServerSettings:
    """The values of the command's flags."""

    replica: ReplicaConfig
    name: str
    host: str
    port: int
    grpc_port: int | None
    workers: int
    threads: int  # the calls that one worker runs at once
    batch: int | None  # the most examples in one merged call, or None to merge nothing
    grace: int  # the seconds that requests get to finish after SIGTERM
    trusts_ids: bool
    limits: RequestLimits
