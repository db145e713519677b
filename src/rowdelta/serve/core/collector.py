"""Exports the metrics of a Replica or a Publisher to Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from rowdelta._utils.arguments import check_type
from rowdelta.metrics import Latency, PublisherMetrics, ReplicaMetrics
from rowdelta.publisher.publisher import Publisher
from rowdelta.replica.replica import Replica
from rowdelta.types import FeatureStats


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
            return list(_replica_metrics(metrics))
        return list(_publisher_metrics(metrics))


def readiness(is_ready: bool) -> Metric:
    return GaugeMetricFamily("rowdelta_ready", "1 once a commit is applied", int(is_ready))


def _replica_metrics(metrics: ReplicaMetrics) -> Iterator[Metric]:
    yield readiness(metrics.position is not None)
    yield from _common_metrics("rowdelta_", metrics)
    for name, meaning, value in [
        ("commits_applied", "Commits applied", metrics.commits_applied),
        ("rows_applied", "Rows of the commits applied", metrics.rows_applied),
        ("bytes_applied", "Size of the commits applied", metrics.bytes_applied),
        ("lock_wait_seconds", "Time that requests waited for commits", metrics.lock_wait_seconds),
    ]:
        yield CounterMetricFamily(f"rowdelta_{name}", meaning, value)
    yield _errors("rowdelta_", {"sync": metrics.sync_errors, "request": metrics.request_errors})
    meaning = "Time of a request in the replica, with its wait for the lock"
    yield _histogram("rowdelta_request_latency_seconds", meaning, metrics.requests)


def _publisher_metrics(metrics: PublisherMetrics) -> Iterator[Metric]:
    prefix = "rowdelta_publisher_"
    yield from _common_metrics(prefix, metrics)
    for name, meaning, value in [
        ("commits", "Durable commits", metrics.commits_published),
        ("rows", "Rows of durable commits and checkpoints", metrics.rows_published),
        ("bytes", "Size of durable commits and checkpoints", metrics.bytes_published),
    ]:
        yield CounterMetricFamily(f"{prefix}{name}", meaning, value)
    yield GaugeMetricFamily(f"{prefix}queued_bytes", "Not yet written", metrics.queued_bytes)
    yield _errors(prefix, {"commit": metrics.commit_errors, "publish": metrics.publish_errors})
    yield _histogram(f"{prefix}stall_seconds", "Time inside publish", metrics.publishes)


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
    yield GaugeMetricFamily(f"{prefix}failing", "1 while it has an error", int(metrics.is_failing))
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


def _histogram(name: str, meaning: str, latency: Latency) -> Metric:
    buckets = [(floatToGoString(bound), count) for bound, count in latency.buckets.items()]
    return HistogramMetricFamily(name, meaning, buckets, latency.seconds)
