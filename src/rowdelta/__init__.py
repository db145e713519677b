"""Track the embedding rows that a TorchRec model touches, and ship only those to serving."""

from typing import TYPE_CHECKING, Any

from rowdelta._utils import install

if not install.is_installed("torch"):
    raise install.missing("torch")

from rowdelta import _moved, ops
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
from rowdelta.log.admin.maintenance import compact, rollback
from rowdelta.log.admin.parquet import to_parquet
from rowdelta.log.admin.promotion import promote
from rowdelta.log.admin.verify import verify
from rowdelta.log.read.channels import drop_channel
from rowdelta.log.read.history import read_log
from rowdelta.publisher.streamer import RawEmbeddingStreamer, Sink
from rowdelta.specs import AccessedFeatures, AccessedInputs, FeatureType
from rowdelta.types import Delta, Evictions, FeatureStats, Position, RawIds, TableRows, UniqueRows

# TorchRec is imported now, not at first use: torch.export.load cannot read a program that takes a
# KeyedJaggedTensor until TorchRec has registered that type.
if TYPE_CHECKING or install.is_installed("torchrec"):
    install.import_torchrec()

    from rowdelta.delta.apply import apply_delta
    from rowdelta.ir.aot_compile import aot_compile
    from rowdelta.ir.aot_load import aot_load
    from rowdelta.ir.export import export
    from rowdelta.ir.features import accessed_features, accessed_inputs
    from rowdelta.ir.load import load
    from rowdelta.ir.runtime.program import Program
    from rowdelta.ir.save import save
    from rowdelta.ir.serializers.registry import register_serializer
    from rowdelta.metrics import Latency, PublisherMetrics, ReplicaMetrics, ReplicaStatus
    from rowdelta.publisher.publisher import Publisher
    from rowdelta.replica.replica import Replica
    from rowdelta.tracking.tracker import Tracker, track, tracker_of
else:  # all that is imported above works without it

    def __getattr__(name: str) -> Any:
        if name in __all__:
            raise install.missing("torchrec")
        raise AttributeError(f"module 'rowdelta' has no attribute {name!r}")


_moved.register()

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
