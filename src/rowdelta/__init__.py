"""Track the embedding rows that a TorchRec model touches, and ship only those to serving."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from rowdelta._utils import install

__version__ = "0.1.0"

# `inspect` is public too. A star import must not hide the standard library's module behind it.
# ruff: noqa: F405
__all__ = [
    "AccessedFeatures",
    "AccessedInputs",
    "ArgumentError",
    "AuditError",
    "Delta",
    "DeltaError",
    "Evictions",
    "ExportError",
    "FeatureStats",
    "FeatureType",
    "FencedError",
    "FormatError",
    "InstallError",
    "Latency",
    "Position",
    "PositionError",
    "Program",
    "Publisher",
    "PublisherMetrics",
    "RawEmbeddingStreamer",
    "RawIds",
    "Replica",
    "ReplicaMetrics",
    "ReplicaStatus",
    "Restored",
    "RetryRequestError",
    "RowDeltaError",
    "RowDeltaWarning",
    "RowStoreMetrics",
    "Sink",
    "StreamError",
    "TableRows",
    "Tracker",
    "TrackingError",
    "UniqueRows",
    "VersionError",
    "accessed_features",
    "accessed_inputs",
    "aot_compile",
    "aot_load",
    "apply_delta",
    "compact",
    "drop_channel",
    "export",
    "load",
    "ops",
    "promote",
    "read_log",
    "register_serializer",
    "restore",
    "rollback",
    "save",
    "to_parquet",
    "track",
    "tracker_of",
    "verify",
]


def _is_command() -> bool:
    """Tell whether this process was started as ``rowdelta`` or as ``python -m rowdelta``.

    Python runs this file before any code of the command, so only the command line can tell.
    ``sys.orig_argv`` has the script or module just before the arguments. A worker that the command
    spawns inherits ``sys.argv``, but has a command line of its own.
    """
    if not 0 < len(sys.argv) < len(sys.orig_argv):
        return False
    started = sys.orig_argv[-len(sys.argv)]
    return sys.argv[0] in ("-m", started) and os.path.basename(started) == "rowdelta"


install.require("torch")

# `import rowdelta` must be enough for torch.export.load, so it imports torch and TorchRec, which
# takes seconds. The command imports only what it needs.
if TYPE_CHECKING or not _is_command():
    from rowdelta._api import *  # noqa: F403

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Find a public name that the command has not imported yet, or that needs TorchRec."""
        if name not in (*__all__, "inspect") or name == "ops":  # _api imports that subpackage
            raise AttributeError(f"module 'rowdelta' has no attribute {name!r}")
        api = importlib.import_module("rowdelta._api")
        if not hasattr(api, name):
            raise install.missing("torchrec")
        return getattr(api, name)
