"""Vectors of float32 for Numba kernels, which LLVM keeps in SIMD registers.

Numba's own loops over a row's columns keep the sum in memory, and take up to twice the time.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from rowdelta.kernels.lookup_plan import BFLOAT16, FLOAT16

_FLOAT, _HALF, _I16, _I32 = ir.FloatType(), ir.HalfType(), ir.IntType(16), ir.IntType(32)
_HALF_A_STEP = 0x8000  # half the gap between two bfloat16 values, in the bits of a float32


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


@intrinsic(prefer_literal=True)
def full(typing_context: Any, lanes: Any, value: Any) -> Any:
    """Make a vector with ``value`` in every lane. ``lanes`` must be a compile-time constant."""
    vector = Vector(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(context.get_value_type(vector)(None), args[1], _I32(0))
        return builder.shuffle_vector(first, first, _like(first, _I32)(None))

    return vector(lanes, types.float32), generate


@intrinsic(prefer_literal=True)
def load(typing_context: Any, lanes: Any, address: Any, dtype: Any) -> Any:
    """Load values of ``dtype`` from an address of any alignment, and widen them to float32."""
    vector = Vector(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        like, (_, address, dtype) = context.get_value_type(vector)(None), args

        def read(element: ir.Type) -> Any:
            stored = _like(like, element)
            return builder.load(builder.inttoptr(address, stored.as_pointer()), align=1)

        def from_bfloat16() -> Any:
            bits = builder.zext(read(_I16), _like(like, _I32))
            return builder.bitcast(builder.shl(bits, _splat(bits, 16)), like.type)

        def from_float16() -> Any:
            return builder.fpext(read(_HALF), like.type)

        return _by_dtype(builder, dtype, lambda: read(_FLOAT), from_float16, from_bfloat16)

    return vector(lanes, types.int64, types.int64), generate


@intrinsic
def store(typing_context: Any, address: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, vector), generate


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute ``left * right + addend`` with one rounding."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type] * 3)
        name = f"llvm.fma.v{left.lanes}f32"
        fma = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(fma, args)

    return left(left, right, addend), generate


@intrinsic
def divide(typing_context: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fdiv(*args)

    return left(left, right), generate


@intrinsic
def nearest(typing_context: Any, values: Any, dtype: Any) -> Any:
    """Round a vector or one float32 to the precision of ``dtype``. Ties go to even."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _rounded(builder, args[0], args[1], ties_to_even=True)

    return values(values, types.int64), generate


@intrinsic
def nearest_away(typing_context: Any, values: Any, dtype: Any) -> Any:
    """Round like ``nearest``, except that bfloat16 ties go away from zero, as in FBGEMM's sums."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _rounded(builder, args[0], args[1], ties_to_even=False)

    return values(values, types.int64), generate


def _rounded(builder: Any, values: Any, dtype: Any, ties_to_even: bool) -> Any:
    def to_bfloat16() -> Any:
        bits = builder.bitcast(values, _like(values, _I32))
        bias = _splat(bits, _HALF_A_STEP)
        if ties_to_even:
            is_odd = builder.and_(builder.lshr(bits, _splat(bits, 16)), _splat(bits, 1))
            bias = builder.add(_splat(bits, _HALF_A_STEP - 1), is_odd)
        kept = builder.and_(builder.add(bits, bias), _splat(bits, -(1 << 16)))
        is_nan = builder.fcmp_unordered("uno", values, values)
        return builder.select(is_nan, values, builder.bitcast(kept, values.type))

    def to_float16() -> Any:
        return builder.fpext(builder.fptrunc(values, _like(values, _HALF)), values.type)

    return _by_dtype(builder, dtype, lambda: values, to_float16, to_bfloat16)


def _like(values: Any, element: ir.Type) -> ir.Type:
    if isinstance(values.type, ir.VectorType):
        return ir.VectorType(element, values.type.count)
    return element


def _splat(like: Any, value: int) -> ir.Constant:
    if isinstance(like.type, ir.VectorType):
        return like.type([value] * like.type.count)
    return like.type(value)


def _by_dtype(
    builder: Any,
    dtype: Any,
    float32: Callable[[], Any],
    float16: Callable[[], Any],
    bfloat16: Callable[[], Any],
) -> Any:
    """Emit a switch on ``dtype``. It is always predicted, and saves compiling a kernel thrice."""
    blocks = {make: builder.append_basic_block() for make in (float32, float16, bfloat16)}
    joined = builder.append_basic_block()
    switch = builder.switch(dtype, blocks[float32])
    switch.add_case(dtype.type(FLOAT16), blocks[float16])
    switch.add_case(dtype.type(BFLOAT16), blocks[bfloat16])
    results = {}
    for make, block in blocks.items():
        builder.position_at_end(block)
        results[block] = make()
        builder.branch(joined)
    builder.position_at_end(joined)
    result = builder.phi(results[blocks[float32]].type)
    for block, value in results.items():
        result.add_incoming(value, block)
    return result
