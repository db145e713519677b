"""The counters of the server itself, for Prometheus and for Triton's statistics route.

Each worker adds to its own row of shared memory, and a reader sums the rows. prometheus-client's
mode for several processes would need files that stay in place, and a lock for each update.
"""

import bisect
import itertools
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any, Literal, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from rowdelta.metrics import BUCKETS
from rowdelta.serve.collector import histogram

Transport = Literal["http", "grpc"]

# The statuses that a request can end with, and the name of the gRPC code for each.
GRPC_CODES = {
    HTTPStatus.OK: "OK",
    HTTPStatus.BAD_REQUEST: "INVALID_ARGUMENT",
    HTTPStatus.NOT_FOUND: "NOT_FOUND",
    HTTPStatus.REQUEST_TIMEOUT: "DEADLINE_EXCEEDED",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "RESOURCE_EXHAUSTED",
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE: "UNIMPLEMENTED",
    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE: "OUT_OF_RANGE",
    HTTPStatus.INTERNAL_SERVER_ERROR: "INTERNAL",
    HTTPStatus.SERVICE_UNAVAILABLE: "UNAVAILABLE",
}
_SIZE_BUCKETS = (*(2**power for power in range(14)), float("inf"))
_indices = itertools.count()


class _Histogram(NamedTuple):
    """The place of a histogram in a row: the index of its sum, which its buckets follow."""

    name: str
    meaning: str
    bounds: Sequence[float]
    start: int

    @staticmethod
    def allocate(name: str, meaning: str, bounds: Sequence[float]) -> "_Histogram":
        first, *_ = itertools.islice(_indices, 1 + len(bounds))
        return _Histogram(f"rowdelta_{name}", meaning, bounds, first)

    def observe(self, row: "memoryview[float]", value: float) -> None:
        row[self.start] += value
        row[self.start + 1 + bisect.bisect_left(self.bounds, value)] += 1

    def buckets(self, row: Sequence[float]) -> dict[float, float]:
        counts = itertools.accumulate(row[self.start + 1 : self.start + 1 + len(self.bounds)])
        return dict(zip(self.bounds, counts, strict=True))

    def count_in(self, row: Sequence[float]) -> int:
        return int(self.buckets(row)[self.bounds[-1]])


_TRANSPORTS: tuple[Transport, ...] = ("http", "grpc")
_REPLIES = {name: {status: next(_indices) for status in GRPC_CODES} for name in _TRANSPORTS}
_UNTIL_THE_REPLY = "Time from the headers of an infer request to its reply"
_LATENCY = {
    "http": _Histogram.allocate("http_request_seconds", _UNTIL_THE_REPLY, BUCKETS),
    "grpc": _Histogram.allocate("grpc_request_seconds", _UNTIL_THE_REPLY, BUCKETS),
}
_QUEUE = _Histogram.allocate("queue_seconds", "Time that a request waited for the model", BUCKETS)
_EXAMPLES = _Histogram.allocate("batch_examples", "Examples in one call", _SIZE_BUCKETS)
_REQUESTS = _Histogram.allocate("batch_requests", "Requests merged into one call", _SIZE_BUCKETS)
_NON_FINITE, _SUCCESS_SECONDS, _COMPUTE_SECONDS, _LAST_CALL = itertools.islice(_indices, 4)
NUM_COUNTERS = next(_indices)


class ServerMetrics:
    """Writes the counters of one worker, from its event loop, and reads those of all workers."""

    def __init__(self, rows: Sequence[Any], worker: int) -> None:
        self._rows = rows
        self._row = memoryview(rows[worker]).cast("B").cast("d")

    def note_reply(self, transport: Transport, status: HTTPStatus, seconds: float) -> None:
        self._row[_REPLIES[transport][status]] += 1
        _LATENCY[transport].observe(self._row, seconds)
        if status is HTTPStatus.OK:
            self._row[_SUCCESS_SECONDS] += seconds

    def note_call(self, num_examples: int, waits: Sequence[float], seconds: float) -> None:
        """Count a call of the program. ``waits`` has the time in the queue of each request."""
        row = self._row
        _EXAMPLES.observe(row, num_examples)
        _REQUESTS.observe(row, len(waits))
        for wait in waits:
            _QUEUE.observe(row, wait)
        row[_COMPUTE_SECONDS] += seconds * len(waits)
        row[_LAST_CALL] = time.time()

    def note_non_finite(self) -> None:
        self._row[_NON_FINITE] += 1

    def collect(self) -> Iterator[Metric]:
        totals = self._totals()
        for transport, replies in _REPLIES.items():
            name = "rowdelta_http_requests" if transport == "http" else "rowdelta_grpc_requests"
            family = CounterMetricFamily(name, "Replies to infer, by status", labels=["code"])
            for status, index in replies.items():
                if totals[index] or status is HTTPStatus.OK:
                    code = str(status.value) if transport == "http" else GRPC_CODES[status]
                    family.add_metric([code], totals[index])
            yield family
        for each in (*_LATENCY.values(), _QUEUE, _EXAMPLES, _REQUESTS):
            yield histogram(each.name, each.meaning, each.buckets(totals), totals[each.start])
        meaning = "Outputs that were sent with NaN or an infinity"
        yield CounterMetricFamily("rowdelta_non_finite_outputs", meaning, totals[_NON_FINITE])

    def statistics(self) -> dict[str, Any]:
        """Return a model's entry for Triton's statistics extension, without its name."""
        totals = self._totals()

        def duration(count: float, seconds: float) -> dict[str, int]:
            return {"count": int(count), "ns": max(0, round(seconds * 1e9))}

        successes = sum(totals[replies[HTTPStatus.OK]] for replies in _REPLIES.values())
        replies = sum(latency.count_in(totals) for latency in _LATENCY.values())
        seconds = sum(totals[latency.start] for latency in _LATENCY.values())
        num_run = _QUEUE.count_in(totals)
        return {
            "last_inference": round(max(row[_LAST_CALL] for row in self._rows) * 1e3),
            "inference_count": int(totals[_EXAMPLES.start]),
            "execution_count": _EXAMPLES.count_in(totals),
            "inference_stats": {
                "success": duration(successes, totals[_SUCCESS_SECONDS]),
                "fail": duration(replies - successes, seconds - totals[_SUCCESS_SECONDS]),
                "queue": duration(num_run, totals[_QUEUE.start]),
                "compute_input": duration(num_run, 0),
                "compute_infer": duration(num_run, totals[_COMPUTE_SECONDS]),
                "compute_output": duration(num_run, 0),
                "cache_hit": duration(0, 0),
                "cache_miss": duration(0, 0),
            },
            "batch_stats": [],
        }

    def _totals(self) -> list[float]:
        return [sum(column) for column in zip(*self._rows, strict=True)]
