"""Rows as FBGEMM's inference kernels store them: ``[fp16 scale][fp16 bias][codes]``, or floats."""

import torch
from torch import Tensor

from rowdelta._utils.casts import checked_cast
from rowdelta.errors import DeltaError

SCALE_BIAS_BYTES = 4

_CODE_BITS = {"int8": 8, "int4": 4, "int2": 2}
_FLOATS = {"float16": torch.float16, "float32": torch.float32}


def can_pack(dtype: str) -> bool:
    """Return whether ``pack`` supports the dtype. FP8's name omits the size of its exponent."""
    return dtype in _CODE_BITS or dtype in _FLOATS


def pack(values: Tensor, dtype: str, what: str) -> Tensor:
    """Convert whole rows to unpadded bytes on the host. On overflow, DeltaError names ``what``."""
    values = values.cpu().contiguous()
    if dtype in _FLOATS:
        return checked_cast(values, _FLOATS[dtype], what).view(torch.uint8)
    floats = checked_cast(values, torch.float32, what)
    quantize = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf
    packed = quantize(floats, _CODE_BITS[dtype])
    scale_bias = packed[:, -SCALE_BIAS_BYTES:].flatten().clone().view(torch.float16).view(-1, 2)
    if floats[~scale_bias.isfinite().all(dim=1)].isfinite().all(dim=1).any():
        raise DeltaError(f"{what} has a row whose {dtype} scale or bias overflows float16")
    return packed.roll(SCALE_BIAS_BYTES, dims=1)  # the op puts scale and bias last


def columns(packed: Tensor, dtype: str, start: int, count: int) -> Tensor:
    """Select columns of packed rows, keeping the scale and bias of the whole row.

    That is how TorchRec loads a quantized table into column shards, so outputs do not depend on
    how a table is sharded.
    """
    if dtype in _FLOATS:
        size = _FLOATS[dtype].itemsize
        return packed[:, start * size : (start + count) * size]
    codes_per_byte = 8 // _CODE_BITS[dtype]
    scale_bias, codes = packed[:, :SCALE_BIAS_BYTES], packed[:, SCALE_BIAS_BYTES:]
    codes = codes[:, start // codes_per_byte : (start + count) // codes_per_byte]
    return torch.cat([scale_bias, codes], dim=1)
