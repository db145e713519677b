"""The figures of a Replica or a Publisher, as Prometheus metrics."""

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
    """Reads ``source.metrics()`` at each scrape. Register it with a prometheus-client registry.

    With ``shared``, the figures cover the host, so whichever worker is scraped gives the same ones.

    Args:
        source: A ``Replica``, whose metrics begin with ``rowdelta_``, or a ``Publisher``, whose
            metrics begin with ``rowdelta_publisher_``.
    """

    def __init__(self, source: Replica | Publisher) -> None:
        check_type("source", source, Replica | Publisher, "a Replica or a Publisher")
        self._source = source

    def collect(self) -> list[Metric]:
        """The metrics, as of now."""
        figures = self._source.metrics()
        if isinstance(figures, ReplicaMetrics):
            return list(_of_replica(figures))
        return list(_of_publisher(figures))


def readiness(is_ready: bool) -> Metric:
    return GaugeMetricFamily("rowdelta_ready", "1 once a commit is applied", int(is_ready))


def _of_replica(figures: ReplicaMetrics) -> Iterator[Metric]:
    yield readiness(figures.position is not None)
    yield from _of_either("rowdelta_", figures)
    for name, meaning, value in [
        ("commits_applied", "Commits applied", figures.commits_applied),
        ("rows_applied", "Rows of the commits applied", figures.rows_applied),
        ("bytes_applied", "Size of the commits applied", figures.bytes_applied),
        ("lock_wait_seconds", "Time that requests waited for commits", figures.lock_wait_seconds),
    ]:
        yield CounterMetricFamily(f"rowdelta_{name}", meaning, value)
    yield _errors("rowdelta_", {"sync": figures.sync_errors, "request": figures.request_errors})
    meaning = "Time of a request in the replica, with its wait for the lock"
    yield _histogram("rowdelta_request_latency_seconds", meaning, figures.requests)


def _of_publisher(figures: PublisherMetrics) -> Iterator[Metric]:
    prefix = "rowdelta_publisher_"
    yield from _of_either(prefix, figures)
    for name, meaning, value in [
        ("commits", "Durable commits", figures.commits_published),
        ("rows", "Rows of durable commits and checkpoints", figures.rows_published),
        ("bytes", "Size of durable commits and checkpoints", figures.bytes_published),
    ]:
        yield CounterMetricFamily(f"{prefix}{name}", meaning, value)
    yield GaugeMetricFamily(f"{prefix}queued_bytes", "Not yet written", figures.queued_bytes)
    yield _errors(prefix, {"commit": figures.commit_errors, "publish": figures.publish_errors})
    yield _histogram(f"{prefix}stall_seconds", "Time inside publish", figures.publishes)


def _of_either(prefix: str, figures: ReplicaMetrics | PublisherMetrics) -> Iterator[Metric]:
    position = figures.position
    yield GaugeMetricFamily(f"{prefix}position", "Its seq", position.seq if position else 0)
    if position is not None:
        run = GaugeMetricFamily(f"{prefix}run_info", "The run of its position", labels=["run_id"])
        run.add_metric([position.run_id], 1)
        yield run
    yield GaugeMetricFamily(f"{prefix}lag_commits", "Commits that it is behind", figures.lag)
    if figures.age is not None:
        yield GaugeMetricFamily(f"{prefix}age_seconds", "Since its commit was made", figures.age)
    yield GaugeMetricFamily(f"{prefix}failing", "1 while it has an error", int(figures.is_failing))
    yield from _of_features(prefix, figures.features)


def _of_features(prefix: str, tables: Mapping[str, Mapping[str, FeatureStats]]) -> list[Metric]:
    labels = ["table", "feature"]
    seen = CounterMetricFamily(f"{prefix}ids_seen", "Ids looked up", labels=labels)
    strays = CounterMetricFamily(f"{prefix}ids_out_of_range", "Ids with no row", labels=labels)
    for table, features in tables.items():
        for feature, stats in features.items():
            seen.add_metric([table, feature], stats.seen)
            strays.add_metric([table, feature], stats.out_of_range)
    return [seen, strays]


def _errors(prefix: str, by_kind: Mapping[str, int]) -> Metric:
    errors = CounterMetricFamily(f"{prefix}errors", "Calls that have failed", labels=["kind"])
    for kind, count in by_kind.items():
        errors.add_metric([kind], count)
    return errors


def _histogram(name: str, meaning: str, latency: Latency) -> Metric:
    buckets = [(floatToGoString(bound), count) for bound, count in latency.buckets.items()]
    return HistogramMetricFamily(name, meaning, buckets, latency.seconds)
