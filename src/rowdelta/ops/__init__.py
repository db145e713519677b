"""The definitions of ``torch.ops.rowdelta.*``, which ir/ops.md specifies. They need no TorchRec."""

from rowdelta.ops import (
    capture,
    drain,
    lookup,
    raw_ids,
    rows,
    strides,
    tracked_lookup,
    unflattening,
)

__all__ = [
    "capture",
    "drain",
    "lookup",
    "raw_ids",
    "rows",
    "strides",
    "tracked_lookup",
    "unflattening",
]
