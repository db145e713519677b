"""Emits the LLVM code for float16 conversions and fused multiply-adds, on any CPU.

An x86 CPU may lack the instructions for these, as a virtual machine's default one does. LLVM would
then call a function for each value. Numba does not link those for float16, so the process would
die, and the C library's ``fmaf`` is very slow. Such a CPU gets other code, with the same results.

Each function takes a vector or a single value.
"""

import platform
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

_HALF, _FLOAT, _DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_I32, _I64 = ir.IntType(32), ir.IntType(64)

# Bits of a float32.
_SIGN, _INFINITY, _QUIET_NAN = -(1 << 31), 0x7F800000, 0x7FC00000
_LEAST_NORMAL_FLOAT16, _BEYOND_FLOAT16 = 0x38800000, 0x47800000  # 2**-14 and 2**16
_EXTRA_BITS = 13  # that the fraction of a float32 has over that of a float16


def lacks(feature: str) -> bool:
    """Tell whether Numba compiles for an x86 CPU without this extension of AVX."""
    _, _, listed = cpu_target.target_context.codegen().magic_tuple()
    features = listed.split(",")
    return platform.machine() == "x86_64" and (f"+{feature}" not in features or "-avx" in features)


def widen_float16(builder: Any, stored: Any) -> Any:
    """Convert float16 values, given as 16-bit integers, to float32."""
    floats = like(stored, _FLOAT)
    if not lacks("f16c"):
        return builder.fpext(builder.bitcast(stored, like(stored, _HALF)), floats)
    bits = builder.sext(stored, like(stored, _I32))
    magnitude = builder.and_(bits, splat(bits, 0x7FFF))
    shifted = builder.shl(magnitude, splat(bits, _EXTRA_BITS))
    subnormal = builder.sitofp(magnitude, floats)
    subnormal = builder.fmul(subnormal, splat(subnormal, 2.0**-24))

    result = builder.add(shifted, splat(bits, (127 - 15) << 23))  # the exponents' biases differ
    is_subnormal = builder.icmp_signed("<", magnitude, splat(bits, 0x0400))
    result = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), result)
    is_infinite = builder.icmp_signed("==", magnitude, splat(bits, 0x7C00))
    result = builder.select(is_infinite, splat(bits, _INFINITY), result)
    is_nan = builder.icmp_signed(">", magnitude, splat(bits, 0x7C00))
    result = builder.select(is_nan, builder.or_(shifted, splat(bits, _QUIET_NAN)), result)
    return _with_sign_of(builder, bits, result)


def round_to_float16(builder: Any, values: Any) -> Any:
    """Round float32 values to the nearest that float16 has. Ties go to even."""
    if not lacks("f16c"):
        return builder.fpext(builder.fptrunc(values, like(values, _HALF)), values.type)
    bits = builder.bitcast(values, like(values, _I32))
    magnitude = builder.and_(bits, splat(bits, ~_SIGN))
    # The float32 values just above 0.5 are as far apart as the subnormal float16 values.
    subnormal = builder.fadd(builder.bitcast(magnitude, values.type), splat(values, 0.5))
    subnormal = builder.fsub(subnormal, splat(values, 0.5))
    nan = builder.or_(
        builder.and_(magnitude, splat(bits, -1 << _EXTRA_BITS)), splat(bits, _QUIET_NAN)
    )

    result = round_off(builder, magnitude, _EXTRA_BITS, ties_to_even=True)
    is_subnormal = builder.icmp_signed("<", magnitude, splat(bits, _LEAST_NORMAL_FLOAT16))
    result = builder.select(is_subnormal, builder.bitcast(subnormal, bits.type), result)
    overflows = builder.icmp_signed(">=", result, splat(bits, _BEYOND_FLOAT16))
    result = builder.select(overflows, splat(bits, _INFINITY), result)
    result = builder.select(builder.fcmp_unordered("uno", values, values), nan, result)
    return _with_sign_of(builder, bits, result)


def round_off(builder: Any, bits: Any, count: int, ties_to_even: bool) -> Any:
    """Round away the lowest ``count`` bits of floats. Ties go to even, or else away from zero."""
    half_a_step = 1 << (count - 1)
    bias = splat(bits, half_a_step)
    if ties_to_even:
        is_odd = builder.and_(builder.lshr(bits, splat(bits, count)), splat(bits, 1))
        bias = builder.add(splat(bits, half_a_step - 1), is_odd)
    return builder.and_(builder.add(bits, bias), splat(bits, -1 << count))


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute ``left * right + addend`` of float32 vectors, with one rounding."""
    if not lacks("fma"):
        kind = ir.FunctionType(left.type, [left.type] * 3)
        name = f"llvm.fma.v{left.type.count}f32"
        fma = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(fma, [left, right, addend])
    floats = left.type
    left, right, addend = (builder.fpext(x, like(x, _DOUBLE)) for x in (left, right, addend))
    product = builder.fmul(left, right)  # which is exact in float64
    total = builder.fadd(product, addend)
    # Knuth's two-sum finds what that addition has lost.
    added = builder.fsub(total, product)
    lost = builder.fadd(
        builder.fsub(product, builder.fsub(total, added)), builder.fsub(addend, added)
    )
    # An inexact total becomes its neighbour with an odd last bit. That is never halfway between two
    # float32 values, so the second rounding goes the same way as a single one would.
    bits, zero = builder.bitcast(total, like(total, _I64)), splat(total, 0.0)
    is_too_large = builder.fcmp_ordered("<", builder.fmul(lost, total), zero)
    truncated = builder.sub(bits, builder.zext(is_too_large, bits.type))
    odd = builder.or_(truncated, builder.zext(builder.fcmp_ordered("!=", lost, zero), bits.type))
    return builder.fptrunc(builder.bitcast(odd, total.type), floats)


def like(values: Any, element: ir.Type) -> ir.Type:
    """Return the type that has as many of ``element`` as there are ``values``."""
    if isinstance(values.type, ir.VectorType):
        return ir.VectorType(element, values.type.count)
    return element


def splat(values: Any, value: float) -> ir.Constant:
    """Return a constant of the type of ``values``, with ``value`` in every lane."""
    if isinstance(values.type, ir.VectorType):
        return values.type([value] * values.type.count)
    return values.type(value)


def _with_sign_of(builder: Any, bits: Any, magnitude: Any) -> Any:
    signed = builder.or_(magnitude, builder.and_(bits, splat(bits, _SIGN)))
    return builder.bitcast(signed, like(bits, _FLOAT))
