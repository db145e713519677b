"""Imports every public name. That also registers the ops, and makes the lasting patches."""

# ruff: noqa: F401

from typing import TYPE_CHECKING

from rowdelta import _moved, ops
from rowdelta._compat import messages, patches
from rowdelta._utils import install
from rowdelta.errors import (
    ArgumentError,
    AuditError,
    DeltaError,
    ExportError,
    FencedError,
    FormatError,
    InstallError,
    PositionError,
    RetryRequestError,
    RowDeltaError,
    RowDeltaWarning,
    StreamError,
    TrackingError,
    VersionError,
)
from rowdelta.inspection import inspect
from rowdelta.log.admin.maintenance import compact, rollback
from rowdelta.log.admin.parquet import to_parquet
from rowdelta.log.admin.promotion import promote
from rowdelta.log.admin.verify import verify
from rowdelta.log.read.channels import drop_channel
from rowdelta.log.read.history import read_log
from rowdelta.publisher.streamer import RawEmbeddingStreamer, Sink
from rowdelta.specs import AccessedFeatures, AccessedInputs, FeatureType, Position
from rowdelta.types import Delta, Evictions, FeatureStats, RawIds, TableRows, UniqueRows

# TorchRec is imported now, not at first use: torch.export.load cannot read a program that takes a
# KeyedJaggedTensor until TorchRec has registered that type. All that is imported above works
# without it.
if TYPE_CHECKING or install.is_installed("torchrec"):
    with messages.hidden(*messages.IMPORTING):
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
        from rowdelta.metrics import (
            Latency,
            PublisherMetrics,
            ReplicaMetrics,
            ReplicaStatus,
            RowStoreMetrics,
        )
        from rowdelta.publisher.publisher import Publisher
        from rowdelta.replica.replica import Replica
        from rowdelta.tracking.tracker import Tracker, track, tracker_of
        from rowdelta.trainer_state.restore import Restored, restore

_moved.register()
patches.skip_fx_tracing_notice()
patches.share_leaf_specs()
