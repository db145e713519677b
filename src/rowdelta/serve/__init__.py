"""The HTTP server behind ``rowdelta serve``, and Prometheus metrics for any server."""

from rowdelta import _install

_install.require_extra("serve", "prometheus_client")

from rowdelta.serve.collector import Collector  # noqa: E402

__all__ = ["Collector"]
