"""Rows as FBGEMM's inference kernels store them: ``[fp16 scale][fp16 bias][codes]``, or floats."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rowdelta._utils.casts import checked_cast
from rowdelta.errors import ArgumentError, DeltaError

SCALE_BIAS_BYTES = 4

_CODE_BITS = {"int8": 8, "int4": 4, "int2": 2}
_FLOATS = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
_ALIGNMENT = 4  # a GPU loads codes as 32-bit words

Quantize = Literal["int8", "int4", "fp16"]
_QUANTIZED_DTYPES = {"int8": "int8", "int4": "int4", "fp16": "float16"}


class RowFormat(NamedTuple):
    """How a replica or a row store holds the rows of a table, as bytes.

    Attributes:
        is_quantized: Whether ``quantize`` has chosen the dtype. Such rows are summed in float32.
    """

    dim: int
    dtype: str
    is_quantized: bool

    @staticmethod
    def of(dim: int, dtype: str, quantize: Quantize | None) -> "RowFormat":
        """Return the format for a table of floats. int4 takes only whole bytes of codes."""
        if quantize is None or (quantize == "int4" and dim % 2):
            return RowFormat(dim, dtype, is_quantized=False)
        return RowFormat(dim, _QUANTIZED_DTYPES[quantize], is_quantized=True)

    @property
    def nbytes(self) -> int:
        """The size of a row from ``pack``."""
        if self.dtype in _FLOATS:
            return self.dim * _FLOATS[self.dtype].itemsize
        return SCALE_BIAS_BYTES + self.dim * _CODE_BITS[self.dtype] // 8

    @property
    def stride(self) -> int:
        """The size of a row in a table that a kernel reads."""
        return self.nbytes if self.dtype in _FLOATS else -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


def check_quantize(quantize: object) -> None:
    if quantize is not None and quantize not in list(_QUANTIZED_DTYPES):
        raise ArgumentError(f"quantize must be 'int8', 'int4' or 'fp16', not {quantize!r}")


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
    bits, dim = _CODE_BITS[dtype], floats.shape[1]
    # The op takes only codes that fill pairs of bytes. Copies of a column change no row's range.
    padding = -dim % (16 // bits)
    padded = torch.cat([floats, floats[:, :1].expand(-1, padding)], dim=1) if padding else floats
    packed = quantize(padded, bits)
    scale_bias = packed[:, -SCALE_BIAS_BYTES:].flatten().clone().view(torch.float16).view(-1, 2)
    if floats[~scale_bias.isfinite().all(dim=1)].isfinite().all(dim=1).any():
        raise DeltaError(f"{what} has a row whose {dtype} scale or bias overflows float16")
    packed = packed.roll(SCALE_BIAS_BYTES, dims=1)  # the op puts scale and bias last
    return packed[:, : SCALE_BIAS_BYTES + -(-dim * bits // 8)].contiguous()


def unpack(packed: Tensor, row_format: RowFormat) -> Tensor:
    """Turn a matrix of rows from ``pack``, padded or not, into floats. Codes give float32."""
    dim, dtype, is_quantized = row_format
    if dtype in _FLOATS:
        values = packed.contiguous().view(-1).view(_FLOATS[dtype]).view(len(packed), dim)
        return values.float() if is_quantized else values
    header = packed[:, :SCALE_BIAS_BYTES].flatten().clone().view(torch.float16)
    scale, bias = header.view(-1, 2).float().split(1, dim=1)
    codes = packed[:, SCALE_BIAS_BYTES : row_format.nbytes]
    if dtype == "int4":
        codes = torch.stack([codes % 16, codes // 16], dim=2).flatten(1)
    return codes.float() * scale + bias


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
