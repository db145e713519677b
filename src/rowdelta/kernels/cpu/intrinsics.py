"""LLVM operations that Numba does not expose: prefetches, atomics and access by address."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types import boolean, float32, int64, uint64, void, voidptr
from numba.extending import intrinsic

from rowdelta.kernels.cpu import float_math

CACHE_LINE = 64


def operation(signature_for: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits LLVM code into one that kernels call, without the ``builder``.

    The function gets each argument as an LLVM value: an array, which must be contiguous, as a
    pointer to its data. Only a literal stays a Python value.

    Args:
        signature_for: Returns Numba's signature for a call, given the types of its arguments.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def unwrap(kind: Any, value: Any) -> Any:
                if isinstance(kind, types.Array):
                    return context.make_array(kind)(context, builder, value).data
                return kind.literal_value if isinstance(kind, types.Literal) else value

            return emit(builder, *map(unwrap, signature.args, args))

        @functools.wraps(emit)  # Numba reads the parameters, and skips the first
        def define(typing_context: Any, *kinds: Any) -> Any:
            return signature_for(*kinds), generate

        return intrinsic(prefer_literal=True)(define)

    return decorate


def _prefetch(builder: Any, pointer: Any, to_write: bool = True) -> None:
    i32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, i32(int(to_write)), i32(3), i32(1)])


@operation(lambda array, index: void(array, int64))
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Start loading ``array[index]`` for writing. Any index is safe: prefetches never fault."""
    _prefetch(builder, builder.bitcast(builder.gep(array, [index]), cgutils.voidptr_t))


@operation(lambda address: void(int64))
def prefetch_address(builder: Any, address: Any) -> None:
    _prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))


@operation(lambda address, size: void(int64, int64))
def prefetch_row(builder: Any, address: Any, size: Any) -> None:
    """Start loading ``size`` bytes for reading, which leaves them in other cores' caches too."""
    end = builder.add(address, size)
    with cgutils.for_range_slice(builder, address, end, address.type(CACHE_LINE)) as (line, _):
        _prefetch(builder, builder.inttoptr(line, cgutils.voidptr_t), to_write=False)


@operation(lambda address, size: void(int64, size))
def prefetch_lines(builder: Any, address: Any, size: int) -> None:
    """Prefetch like ``prefetch_row``, without a loop. ``size`` must be a compile-time constant."""
    start = builder.inttoptr(address, cgutils.voidptr_t)
    for offset in range(0, size, CACHE_LINE):
        _prefetch(builder, builder.gep(start, [address.type(offset)]), to_write=False)


@operation(lambda function, argument: void(int64, int64))
def call_function(builder: Any, function: Any, argument: Any) -> None:
    """Call the ``jit.callback`` at the address ``function`` with the address ``argument``."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    pointer = builder.inttoptr(argument, cgutils.voidptr_t)
    builder.call(builder.inttoptr(function, kind.as_pointer()), [pointer])


@operation(lambda address: voidptr(int64))
def pointer_to(builder: Any, address: Any) -> Any:
    """Turn an address into the pointer that ``carray`` takes."""
    return builder.inttoptr(address, cgutils.voidptr_t)


@operation(lambda address, index, size: int64(int64, int64, int64))
def load_integer(builder: Any, address: Any, index: Any, size: Any) -> Any:
    """Load item ``index`` of the vector at ``address``, whose integers have 4 or 8 bytes."""

    def item(bits: int) -> Any:
        start = builder.inttoptr(address, ir.IntType(bits).as_pointer())
        return builder.load(builder.gep(start, [index]))

    result = cgutils.alloca_once(builder, address.type)
    with builder.if_else(builder.icmp_signed("==", size, size.type(4))) as (narrow, wide):
        with narrow:
            builder.store(builder.sext(item(32), address.type), result)
        with wide:
            builder.store(item(64), result)
    return builder.load(result)


@operation(lambda address: float32(int64))
def load_float32(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.FloatType().as_pointer()))


@operation(lambda address: float32(int64))
def load_float16(builder: Any, address: Any) -> Any:
    """Load a float16 from an address of any alignment, and widen it to float32."""
    value = builder.load(builder.inttoptr(address, ir.IntType(16).as_pointer()), align=1)
    return float_math.widen_float16(builder, value)


@operation(lambda address: int64(int64))
def load_int64(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.IntType(64).as_pointer()))


@operation(lambda target, source, size: void(int64, int64, int64))
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    """Copy ``size`` bytes between two addresses, as ``memmove`` does."""
    to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memmove(builder, to, start, size, 1)


@operation(lambda address, size: void(int64, int64))
def zero_bytes(builder: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), size, 0)


@operation(lambda array, index: void(array, int64))
def store_release(builder: Any, array: Any, index: Any) -> None:
    """Set ``array[index]`` to 1. Other threads see that only after this thread's earlier stores."""
    builder.store_atomic(ir.IntType(8)(1), builder.gep(array, [index]), "release", 1)


@operation(lambda array, index, value: int64(array, int64, int64))
def atomic_add(builder: Any, array: Any, index: Any, value: Any) -> Any:
    """Add ``value`` to ``array[index]``, and return the previous value."""
    return builder.atomic_rmw("add", builder.gep(array, [index]), value, "monotonic")


@operation(lambda array, index, expected, value: boolean(array, int64, int64, int64))
def compare_and_swap(builder: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Atomically set ``array.flat[index]`` if it equals ``expected``, and tell whether it did."""
    address = builder.gep(array, [index])
    return builder.extract_value(builder.cmpxchg(address, expected, value, "seq_cst"), 1)


@operation(void)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@operation(lambda word: int64(uint64))
def trailing_zeros(builder: Any, word: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""
    return builder.cttz(word, ir.IntType(1)(0))


@operation(lambda word: int64(uint64))
def popcount(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@operation(lambda array, index: uint64(array, int64))
def nonzero_bytes(builder: Any, array: Any, index: Any) -> Any:
    """Load 64 bytes, and return a word whose bit ``i`` tells if ``array[index + i]`` is set."""
    vector = ir.VectorType(ir.IntType(8), 64)
    address = builder.bitcast(builder.gep(array, [index]), vector.as_pointer())
    flags = builder.icmp_unsigned("!=", builder.load(address, align=1), vector(None))
    return builder.bitcast(flags, ir.IntType(64))
