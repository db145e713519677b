"""Track the embedding rows that a TorchRec model touches, and ship only those to serving."""

from typing import TYPE_CHECKING, Any

from rowdelta import _install

if not _install.is_installed("torch"):
    raise _install.missing("torch")

from rowdelta import ops
from rowdelta.errors import (
    ArgumentError,
    AuditError,
    DeltaError,
    ExportError,
    FencedError,
    FormatError,
    InstallError,
    PositionError,
    RowDeltaError,
    RowDeltaWarning,
    StreamError,
    TrackingError,
    VersionError,
)
from rowdelta.inspection import inspect as inspect
from rowdelta.log.channels import drop_channel
from rowdelta.log.history import read_log
from rowdelta.log.parquet import to_parquet
from rowdelta.log.promotion import promote
from rowdelta.log.upkeep import compact, rollback
from rowdelta.log.verify import verify
from rowdelta.specs import AccessedFeatures, AccessedInputs, FeatureType
from rowdelta.stream.delivery import Sink
from rowdelta.stream.streamer import RawEmbeddingStreamer
from rowdelta.types import Delta, Evictions, FeatureStats, Position, RawIds, TableRows, UniqueRows

# TorchRec is imported now, not at first use: torch.export.load cannot read a program that takes a
# KeyedJaggedTensor until TorchRec has registered that type.
if TYPE_CHECKING or _install.is_installed("torchrec"):
    _install.import_torchrec()

    from rowdelta.ir.aot import aot_compile
    from rowdelta.ir.exporter import export
    from rowdelta.ir.features import accessed_features, accessed_inputs
    from rowdelta.ir.files import load
    from rowdelta.ir.loader import aot_load
    from rowdelta.ir.program import Program
    from rowdelta.ir.registry import register_serializer
    from rowdelta.ir.saving import save
    from rowdelta.stream.apply import apply_delta
    from rowdelta.stream.metrics import Latency, PublisherMetrics, ReplicaMetrics
    from rowdelta.stream.publisher import Publisher
    from rowdelta.stream.replica import Replica
    from rowdelta.stream.status import ReplicaStatus
    from rowdelta.tracking.tracker import Tracker, track, tracker_of
else:  # all that is imported above works without it

    def __getattr__(name: str) -> Any:
        if name in __all__:
            raise _install.missing("torchrec")
        raise AttributeError(f"module 'rowdelta' has no attribute {name!r}")


__version__ = "0.1.0"

# `inspect` is public too. A star import must not hide the standard library's module behind it.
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
    "RowDeltaError",
    "RowDeltaWarning",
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
    "rollback",
    "save",
    "to_parquet",
    "track",
    "tracker_of",
    "verify",
]
