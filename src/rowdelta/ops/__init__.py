"""``torch.ops.rowdelta.*`` and the kernels behind them. Needs no TorchRec."""

from rowdelta.ops import capture, lookup, raw_ids

__all__ = ["capture", "lookup", "raw_ids"]
