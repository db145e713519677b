"""``ReplicaStatus``: how fresh a replica is."""

import bisect
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rowdelta.log.format.records import Commit
from rowdelta.types import FeatureStats, Position


class _Fields(NamedTuple):
    """What a status unpacks to."""

    position: Position | None
    lag: int
    age: float | None
    last_error: Exception | None


class ReplicaStatus(_Fields):
    """How fresh a replica is. It is a named tuple of the first four attributes.

    Attributes:
        position: That of the served state, or None before the first commit is applied.
        lag: The commits not yet applied, up to the head or the channel, as of the last look.
        age: The seconds since the served state was committed.
        last_error: What the last sync raised, or None if it succeeded. A sync that hangs, a missing
            channel, and an audit that has found damage show here too.
        metadata: What the trainer passed to ``publish`` with the served state, or None.
    """

    metadata: dict[str, Any] | None = None

    @property
    def ready(self) -> bool:
        """Whether the target holds a state that was published."""
        return self.position is not None

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, metadata={self.metadata!r})"


# MERGED: The figures that ``Replica.metrics`` and ``Publisher.metrics`` return, and their counts.

# In seconds. Their number and order are part of the layout in ir/shared.md.
BUCKETS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, float("inf")),
)

COMMITS, ROWS, BYTES, ERRORS, FAILED_CALLS, WAIT_MICROSECONDS, CALL_MICROSECONDS = range(7)
FIRST_BUCKET = 7
NUM_COUNTERS = FIRST_BUCKET + len(BUCKETS)


@dataclass(frozen=True)
class Latency:
    """A histogram of how long calls have taken.

    Attributes:
        buckets: For each bound in seconds, how many took at most that long. The last is infinite.
        seconds: The time that all have taken together.
    """

    buckets: dict[float, int]
    seconds: float

    @property
    def count(self) -> int:
        """The number of calls."""
        return self.buckets[BUCKETS[-1]]


@dataclass(frozen=True)
class ReplicaMetrics:
    """A replica's figures. With ``shared``, they cover the host, and outlast its processes.

    Attributes:
        position: As in ``ReplicaStatus``.
        lag: As in ``ReplicaStatus``.
        age: As in ``ReplicaStatus``.
        is_failing: Whether the status has a ``last_error``.
        commits_applied: Snapshots count too.
        rows_applied: The rows of those commits.
        bytes_applied: The size of their data files.
        sync_errors: The syncs that have raised.
        request_errors: The requests and ``pinned()`` blocks that have raised.
        lock_wait_seconds: How long they have waited for commits, all together.
        requests: How long they have taken, with that wait.
        features: The ``feature_stats()`` of the target's tracker. It is empty if there is none.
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


@dataclass(frozen=True)
class PublisherMetrics:
    """A publisher's figures.

    Attributes:
        position: That of its last durable commit, or None before the first.
        lag: The publishes that are not durable yet.
        age: The seconds since that commit.
        is_failing: Whether a commit has failed, and no ``publish`` has carried on since.
        commits_published: The durable commits.
        rows_published: As on ``Publisher``.
        bytes_published: As on ``Publisher``.
        commit_errors: The commits that have failed in the background.
        publish_errors: The calls of ``publish`` that have raised.
        queued_bytes: What has been copied, and not yet written.
        publishes: How long ``publish`` has held up training.
        features: The ``feature_stats()`` of its tracker.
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

    def note_error(self) -> None:
        self.add((ERRORS,), (1,))

    def timing(self) -> "Timing":
        return Timing(self)


class Timing:
    """A block that counts as one call. It begins with a wait, which may take all of it."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._started = time.perf_counter()
        self._admitted: float | None = None

    def end_wait(self) -> None:
        self._admitted = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        now = time.perf_counter()
        seconds, waited = now - self._started, (self._admitted or now) - self._started
        bucket = FIRST_BUCKET + bisect.bisect_left(BUCKETS, seconds)
        indices = bucket, CALL_MICROSECONDS, WAIT_MICROSECONDS, FAILED_CALLS
        amounts = 1, round(seconds * 1e6), round(waited * 1e6), int(kind is not None)
        self._counters.add(indices, amounts)


def of_replica(
    status: ReplicaStatus, counters: Counters, features: dict[str, dict[str, FeatureStats]]
) -> ReplicaMetrics:
    counts = counters.read()
    return ReplicaMetrics(
        status.position,
        status.lag,
        status.age,
        is_failing=status.last_error is not None,
        commits_applied=counts[COMMITS],
        rows_applied=counts[ROWS],
        bytes_applied=counts[BYTES],
        sync_errors=counts[ERRORS],
        request_errors=counts[FAILED_CALLS],
        lock_wait_seconds=counts[WAIT_MICROSECONDS] / 1e6,
        requests=latency_in(counts),
        features=features,
    )


def latency_in(counts: Sequence[int]) -> Latency:
    at_most = itertools.accumulate(counts[FIRST_BUCKET:])
    return Latency(dict(zip(BUCKETS, at_most, strict=True)), counts[CALL_MICROSECONDS] / 1e6)
