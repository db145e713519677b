"""Vectors of float32 for Numba kernels, which LLVM keeps in SIMD registers.

Numba's own loops over a row's columns keep the sum in memory, and take up to twice the time.
Each ``lanes``, ``half`` and ``dtype`` must be a compile-time constant.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.types import float32, int64, void
from numba.extending import models, register_model

from rowdelta.kernels.cpu import float_math
from rowdelta.kernels.cpu.float_math import like, splat
from rowdelta.kernels.cpu.intrinsics import operation
from rowdelta.kernels.lookup_plan import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    PACKED_FLOAT16,
    PACKED_FLOAT32,
)

_FLOAT = ir.FloatType()
_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


class Vector(types.Type):
    """Numba's type for ``lanes`` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Represents a ``Vector`` as one LLVM value."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


@operation(lambda lanes, value: Vector(lanes.literal_value)(lanes, float32))
def full(builder: Any, lanes: int, value: Any) -> Any:
    """Make a vector with ``value`` in every lane."""
    first = builder.insert_element(ir.VectorType(_FLOAT, lanes)(None), value, _I32(0))
    return builder.shuffle_vector(first, first, like(first, _I32)(None))


@operation(
    lambda half, left, right, dtype: Vector(2 * half.literal_value)(half, int64, int64, dtype)
)
def load_halves(builder: Any, half: int, left: Any, right: Any, dtype: int) -> Any:
    """Load ``half`` values or codes from each of two addresses of any alignment, as float32."""
    halves = [_load(builder, half, address, dtype) for address in (left, right)]
    return builder.shuffle_vector(*halves, _lane_numbers(0, 2 * half))


@operation(lambda left, right, vector: void(int64, int64, vector))
def store_halves(builder: Any, left: Any, right: Any, vector: Any) -> None:
    """Store each half of ``vector`` at an address of its own."""
    half = vector.type.count // 2
    for address, first in ((left, 0), (right, half)):
        values = builder.shuffle_vector(vector, vector, _lane_numbers(first, half))
        builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=1)


@operation(lambda left, right, addend: left(left, right, addend))
def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute ``left * right + addend`` with one rounding."""
    return float_math.multiply_add(builder, left, right, addend)


@operation(lambda left, right: left(left, right))
def add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


@operation(lambda left, right: left(left, right))
def multiply(builder: Any, left: Any, right: Any) -> Any:
    return builder.fmul(left, right)


@operation(lambda left, right: left(left, right))
def divide(builder: Any, left: Any, right: Any) -> Any:
    return builder.fdiv(left, right)


@operation(lambda values, dtype: values(values, dtype))
def nearest(builder: Any, values: Any, dtype: int) -> Any:
    """Round a vector or one float32 to the precision of ``dtype``. Ties go to even."""
    return _rounded(builder, values, dtype, ties_to_even=True)


@operation(lambda values, dtype: values(values, dtype))
def nearest_away(builder: Any, values: Any, dtype: int) -> Any:
    """Round like ``nearest``, except that bfloat16 ties go away from zero, as in FBGEMM's sums."""
    return _rounded(builder, values, dtype, ties_to_even=False)


def _load(builder: Any, lanes: int, address: Any, dtype: int) -> Any:
    floats = ir.VectorType(_FLOAT, lanes)

    def read(element: ir.Type, count: int = lanes) -> Any:
        stored = ir.VectorType(element, count)
        return builder.load(builder.inttoptr(address, stored.as_pointer()), align=1)

    if dtype in (FLOAT32, PACKED_FLOAT32):
        return read(_FLOAT)
    if dtype in (FLOAT16, PACKED_FLOAT16):
        return float_math.widen_float16(builder, read(_I16))
    if dtype == BFLOAT16:
        bits = builder.zext(read(_I16), ir.VectorType(_I32, lanes))
        return builder.bitcast(builder.shl(bits, splat(bits, 16)), floats)
    if dtype == INT8:
        return builder.uitofp(read(_I8), floats)
    # Each byte has two codes, the first in its low half. This moves the second to the next byte.
    pairs = builder.zext(read(_I8, lanes // 2), ir.VectorType(_I16, lanes // 2))
    spread = builder.or_(pairs, builder.shl(pairs, splat(pairs, 4)))
    codes = builder.and_(spread, splat(pairs, 0x0F0F))
    return builder.uitofp(builder.bitcast(codes, ir.VectorType(_I8, lanes)), floats)


def _rounded(builder: Any, values: Any, dtype: int, ties_to_even: bool) -> Any:
    if dtype == FLOAT16:
        return float_math.round_to_float16(builder, values)
    if dtype != BFLOAT16:
        return values
    bits = builder.bitcast(values, like(values, _I32))
    kept = float_math.round_off(builder, bits, 16, ties_to_even)
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.select(is_nan, values, builder.bitcast(kept, values.type))


def _lane_numbers(first: int, count: int) -> ir.Constant:
    return ir.VectorType(_I32, count)(list(range(first, first + count)))
