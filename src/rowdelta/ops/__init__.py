"""``torch.ops.rowdelta.*`` and the kernels behind them. Needs no TorchRec."""

from rowdelta.ops import capture, drain, lookup, raw_ids, rows, strides

__all__ = ["capture", "drain", "lookup", "raw_ids", "rows", "strides"]
