"""Exports the metrics of a Replica or a Publisher to Prometheus."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from rowdelta._utils.arguments import check_type
from rowdelta.metrics import PublisherMetrics, ReplicaMetrics, RowStoreMetrics
from rowdelta.publisher.publisher import Publisher
from rowdelta.replica.replica import Replica
from rowdelta.types import FeatureStats

_MAX_NUMBERS = 100  # of the trainer's metadata: each is a time series


class Collector(registry.Collector):
    """A Prometheus collector that reads ``source.metrics()`` at each scrape.

    Register it with a prometheus-client registry. With ``shared``, a replica's metrics cover the
    host, so whichever worker is scraped gives the same ones.

    Args:
        source: A ``Replica``, whose metrics begin with ``rowdelta_``, or a ``Publisher``, whose
            metrics begin with ``rowdelta_publisher_``.
    """

    def __init__(self, source: Replica | Publisher) -> None:
        check_type("source", source, Replica | Publisher, "a Replica or a Publisher")
        self._source = source

    def collect(self) -> list[Metric]:
        """Return the current metrics."""
        metrics = self._source.metrics()
        if isinstance(metrics, ReplicaMetrics):
            health = health_metrics(metrics.position is not None, metrics.is_failing)
            return [*health, *replica_metrics(metrics)]
        return list(_publisher_metrics(metrics))


def health_metrics(is_ready: bool, is_failing: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily("rowdelta_ready", "1 while it can serve", int(is_ready))
    yield _failing("rowdelta_", is_failing)


def replica_metrics(metrics: ReplicaMetrics) -> Iterator[Metric]:
    """Yield all of a replica's metrics but those of ``health_metrics``."""
    yield from _common_metrics("rowdelta_", metrics)
    labels = {
        "channel": metrics.channel,
        "program": metrics.program,
        "checksum": metrics.program_checksum,
    }
    info = GaugeMetricFamily("rowdelta_program_info", "What it serves", labels=list(labels))
    info.add_metric([label or "" for label in labels.values()], 1)
    yield info
    meaning = "The numbers that the trainer has published with the served commit"
    numbers = GaugeMetricFamily("rowdelta_trainer_metadata", meaning, labels=["key"])
    by_key = dict(_numbers_in(metrics.metadata or {}))
    for key, number in itertools.islice(by_key.items(), _MAX_NUMBERS):
        numbers.add_metric([key], number)
    yield numbers
    for name, meaning, value in [
        ("commits_applied", "Commits applied", metrics.commits_applied),
        ("rows_applied", "Rows of the commits applied", metrics.rows_applied),
        ("bytes_applied", "Size of the commits applied", metrics.bytes_applied),
        ("lock_wait_seconds", "Time that requests waited for commits", metrics.lock_wait_seconds),
    ]:
        yield CounterMetricFamily(f"rowdelta_{name}", meaning, value)
    yield _errors("rowdelta_", {"sync": metrics.sync_errors, "request": metrics.request_errors})
    meaning = "Time of a request in the replica, with its wait for the lock"
    latency = metrics.requests
    yield histogram("rowdelta_request_latency_seconds", meaning, latency.buckets, latency.seconds)
    if metrics.row_store is not None:
        yield from _row_store_metrics(metrics.row_store)


def _row_store_metrics(store: RowStoreMetrics) -> Iterator[Metric]:
    prefix = "rowdelta_row_store_"
    for name, meaning, value in [
        ("position", "The seq that it has in full", store.position.seq if store.position else 0),
        ("pinned_rows", "Rows held here until the store has them", store.pinned_rows),
        ("pinned_bytes", "Size of the pinned rows", store.pinned_bytes),
    ]:
        yield GaugeMetricFamily(prefix + name, meaning, value)
    for name, meaning, value in [
        ("cache_hits", "Rows of requests that were cached or pinned", store.cache_hits),
        ("cache_misses", "Rows of requests that were fetched", store.cache_misses),
        ("fetch_errors", "Fetches that have failed", store.fetch_errors),
        ("retries", "Requests run again after catching up with the store", store.retries),
    ]:
        yield CounterMetricFamily(prefix + name, meaning, value)
    fetches = store.fetches
    yield histogram(f"{prefix}fetch_seconds", "Time of a fetch", fetches.buckets, fetches.seconds)


def with_label(metrics: Iterable[Metric], name: str, value: str) -> Iterator[Metric]:
    for metric in metrics:
        metric.samples = [
            each._replace(labels=each.labels | {name: value}) for each in metric.samples
        ]
        yield metric


def _numbers_in(metadata: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the numbers among the trainer's metadata. Nested keys are joined with dots."""
    for key, value in metadata.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{key}.")
        elif isinstance(value, int | float) and not abs(value) > sys.float_info.max:
            yield f"{prefix}{key}", float(value)


def _publisher_metrics(metrics: PublisherMetrics) -> Iterator[Metric]:
    prefix = "rowdelta_publisher_"
    yield from _common_metrics(prefix, metrics)
    yield _failing(prefix, metrics.is_failing)
    for name, meaning, value in [
        ("commits", "Durable commits", metrics.commits_published),
        ("rows", "Rows of durable commits and checkpoints", metrics.rows_published),
        ("bytes", "Size of durable commits and checkpoints", metrics.bytes_published),
    ]:
        yield CounterMetricFamily(f"{prefix}{name}", meaning, value)
    yield GaugeMetricFamily(f"{prefix}queued_bytes", "Not yet written", metrics.queued_bytes)
    yield _errors(prefix, {"commit": metrics.commit_errors, "publish": metrics.publish_errors})
    stalls = metrics.publishes
    yield histogram(f"{prefix}stall_seconds", "Time inside publish", stalls.buckets, stalls.seconds)


def _common_metrics(prefix: str, metrics: ReplicaMetrics | PublisherMetrics) -> Iterator[Metric]:
    position = metrics.position
    yield GaugeMetricFamily(f"{prefix}position", "Its seq", position.seq if position else 0)
    if position is not None:
        run = GaugeMetricFamily(f"{prefix}run_info", "The run of its position", labels=["run_id"])
        run.add_metric([position.run_id], 1)
        yield run
    yield GaugeMetricFamily(f"{prefix}lag_commits", "Commits that it is behind", metrics.lag)
    if metrics.age is not None:
        yield GaugeMetricFamily(f"{prefix}age_seconds", "Since its commit was made", metrics.age)
    yield from _feature_metrics(prefix, metrics.features)


def _feature_metrics(prefix: str, tables: Mapping[str, Mapping[str, FeatureStats]]) -> list[Metric]:
    labels = ["table", "feature"]
    seen = CounterMetricFamily(f"{prefix}ids_seen", "Ids looked up", labels=labels)
    out_of_range = CounterMetricFamily(
        f"{prefix}ids_out_of_range", "Ids with no row", labels=labels
    )
    for table, features in tables.items():
        for feature, stats in features.items():
            seen.add_metric([table, feature], stats.seen)
            out_of_range.add_metric([table, feature], stats.out_of_range)
    return [seen, out_of_range]


def _errors(prefix: str, by_kind: Mapping[str, int]) -> Metric:
    errors = CounterMetricFamily(f"{prefix}errors", "Calls that have failed", labels=["kind"])
    for kind, count in by_kind.items():
        errors.add_metric([kind], count)
    return errors


def _failing(prefix: str, is_failing: bool) -> Metric:
    return GaugeMetricFamily(f"{prefix}failing", "1 while it has an error", int(is_failing))


def histogram(name: str, meaning: str, buckets: Mapping[float, float], total: float) -> Metric:
    """Return a histogram, from the number of values up to each bound, and their total."""
    counts = [(floatToGoString(bound), count) for bound, count in buckets.items()]
    return HistogramMetricFamily(name, meaning, counts, total)
