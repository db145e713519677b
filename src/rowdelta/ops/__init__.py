"""``torch.ops.rowdelta.*`` and the kernels behind them. Needs no TorchRec."""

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
