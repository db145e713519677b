"""The server behind ``rowdelta serve``, a client for it, and Prometheus metrics for any server."""

from rowdelta._utils import install

install.require_extra("serve", "prometheus_client", "ml_dtypes")

from rowdelta.serve.client import Client, Reply, Request  # noqa: E402
from rowdelta.serve.collector import Collector  # noqa: E402

__all__ = ["Client", "Collector", "Reply", "Request"]
