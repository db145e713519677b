"""The HTTP server behind ``rowdelta serve``, and Prometheus metrics for any server."""

from rowdelta._utils import install

install.require_extra("serve", "prometheus_client")

from rowdelta.serve.core.collector import Collector  # noqa: E402

__all__ = ["Collector"]
