"""The status and metrics of replicas and publishers, and the counters behind them."""

import bisect
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from rowdelta.errors import RetryRequestError
from rowdelta.log.format.records import Commit
from rowdelta.types import FeatureStats, Position

# The bounds of the latency histogram, in seconds. ir/shared.md fixes their number and order.
BUCKETS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, float("inf")),
)

# The indices of ``Counters``.
COMMITS, ROWS, BYTES, ERRORS, FAILED_CALLS, WAIT_MICROSECONDS, CALL_MICROSECONDS = range(7)
FIRST_BUCKET = 7
NUM_COUNTERS = FIRST_BUCKET + len(BUCKETS)


@dataclass(frozen=True)
class ReplicaStatus:
    """How fresh a replica is.

    Attributes:
        position: The position of the served state, or None before the first commit is applied.
        lag: The commits not yet applied, up to the head or the channel, as of the last poll.
        age: The seconds since the served state was committed, or None if that is not known.
        last_error: What the last sync raised, or None if it succeeded. A sync that hangs, a missing
            channel, and an audit that has found damage show here too.
        metadata: What the trainer passed to ``publish`` with the served state, or None.
    """

    position: Position | None
    lag: int
    age: float | None
    last_error: Exception | None
    metadata: dict[str, Any] | None = None

    @property
    def ready(self) -> bool:
        """Whether the target holds a state that was published."""
        return self.position is not None


@dataclass(frozen=True)
class Latency:
    """A histogram of how long calls have taken.

    Attributes:
        buckets: For each bound in seconds, the calls that took at most that long. The last bound is
            infinite.
        seconds: The total time of all calls.
    """

    buckets: dict[float, int]
    seconds: float

    @property
    def count(self) -> int:
        """The number of calls."""
        return self.buckets[BUCKETS[-1]]


@dataclass(frozen=True)
class RowStoreMetrics:
    """What a replica has needed of its row store.

    Attributes:
        position: The commit up to which the store was complete, as of the last poll.
        cache_hits: The distinct rows of requests that were cached or pinned.
        cache_misses: The ones that were fetched.
        fetches: The latency of the round trips that fetched them.
        fetch_errors: The round trips that have failed.
        retries: The requests that were run again, after the replica had caught up with the store.
        pinned_rows: The rows that the replica holds because the store may still lack them.
        pinned_bytes: Their size.
    """

    position: Position | None
    cache_hits: int
    cache_misses: int
    fetches: Latency
    fetch_errors: int
    retries: int
    pinned_rows: int
    pinned_bytes: int

    @property
    def hit_rate(self) -> float:
        """The share of rows that needed no fetch, since the replica was opened."""
        return self.cache_hits / max(1, self.cache_hits + self.cache_misses)


@dataclass(frozen=True)
class ReplicaMetrics:
    """A replica's metrics. With ``shared``, they cover the host, and outlast its processes.

    Attributes:
        position: The position of the served state, or None before the first commit is applied.
        lag: The commits not yet applied, as of the last poll.
        age: The seconds since the served state was committed.
        is_failing: Whether the status has a ``last_error``.
        commits_applied: The deltas and snapshots that have been applied.
        rows_applied: The rows of those commits.
        bytes_applied: The size of those commits' data files.
        sync_errors: The syncs that have raised.
        request_errors: The requests and ``pinned()`` blocks that have raised.
        lock_wait_seconds: The total time that requests have waited for commits to be written.
        requests: The latency of requests and ``pinned()`` blocks, including that wait.
        features: The ``feature_stats()`` of the target's tracker. It is empty if there is none.
        channel: The channel that the replica follows, if any.
        program: The name of the program, if ``Replica.open`` was given one.
        program_checksum: That of the served program's file, for a replica from ``Replica.open``.
        metadata: What the trainer passed to ``publish`` with the served state, or None.
        row_store: The metrics of the row store, if the replica has one.
    """

    position: Position | None
    lag: int
    age: float | None
    is_failing: bool
    commits_applied: int
    rows_applied: int
    bytes_applied: int
    sync_errors: int
    request_errors: int
    lock_wait_seconds: float
    requests: Latency
    features: dict[str, dict[str, FeatureStats]]
    channel: str | None = None
    program: str | None = None
    program_checksum: str | None = None
    metadata: dict[str, Any] | None = None
    row_store: RowStoreMetrics | None = None


@dataclass(frozen=True)
class PublisherMetrics:
    """A publisher's metrics.

    Attributes:
        position: The position of the last durable commit, or None before the first.
        lag: The publishes that are not durable yet.
        age: The seconds since the last durable commit.
        is_failing: Whether a commit has failed, and no ``publish`` has carried on since.
        commits_published: The durable commits.
        rows_published: The rows of durable commits and checkpoints.
        bytes_published: The size of durable commits and checkpoints.
        commit_errors: The commits that have failed in the background.
        publish_errors: The calls of ``publish`` that have raised.
        queued_bytes: The bytes that have been copied from the model, and not yet written.
        publishes: How long each ``publish`` has held up training.
        features: The ``feature_stats()`` of the publisher's tracker.
    """

    position: Position | None
    lag: int
    age: float | None
    is_failing: bool
    commits_published: int
    rows_published: int
    bytes_published: int
    commit_errors: int
    publish_errors: int
    queued_bytes: int
    publishes: Latency
    features: dict[str, dict[str, FeatureStats]]


class Counters:
    """Counters that only grow. Any thread may add to them."""

    def __init__(self) -> None:
        self._counters = [0] * NUM_COUNTERS

    def read(self) -> list[int]:
        return list(self._counters)

    def add(self, indices: tuple[int, ...], amounts: tuple[int, ...]) -> None:
        for index, amount in zip(indices, amounts, strict=True):
            self._counters[index] += amount

    def note_commits(self, commits: Sequence[Commit]) -> None:
        rows = sum(commit.rows for commit in commits)
        nbytes = sum(commit.size for commit in commits)
        self.add((COMMITS, ROWS, BYTES), (len(commits), rows, nbytes))

    def time_call(self) -> "CallTimer":
        return CallTimer(self)


class CallTimer:
    """A context manager that counts one call, its latency, and its wait until ``end_wait``."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._started = time.perf_counter()
        self._admitted: float | None = None

    def end_wait(self) -> None:
        self._admitted = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is RetryRequestError or kind is BlockingIOError:
            return  # the caller will try again
        now = time.perf_counter()
        seconds, waited = now - self._started, (self._admitted or now) - self._started
        bucket = FIRST_BUCKET + bisect.bisect_left(BUCKETS, seconds)
        indices = bucket, CALL_MICROSECONDS, WAIT_MICROSECONDS, FAILED_CALLS
        amounts = 1, round(seconds * 1e6), round(waited * 1e6), int(kind is not None)
        self._counters.add(indices, amounts)


def latency_in(counts: Sequence[int]) -> Latency:
    at_most = itertools.accumulate(counts[FIRST_BUCKET:])
    return Latency(dict(zip(BUCKETS, at_most, strict=True)), counts[CALL_MICROSECONDS] / 1e6)
