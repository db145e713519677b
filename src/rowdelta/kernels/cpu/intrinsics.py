"""LLVM operations that Numba does not expose: prefetches, atomics and access by address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_CACHE_LINE = 64


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit ``&array[index]``, for a call whose first arguments are a contiguous array and index."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


def _prefetch(builder: Any, pointer: Any, to_write: bool = True) -> None:
    i32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, i32(int(to_write)), i32(3), i32(1)])


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading ``array[index]`` for writing. Any index is safe: prefetches never fault."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        _prefetch(builder, builder.bitcast(address, cgutils.voidptr_t))

    return types.void(array, types.int64), generate


@intrinsic
def prefetch_address(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch(builder, builder.inttoptr(args[0], cgutils.voidptr_t))

    return types.void(types.int64), generate


@intrinsic
def prefetch_row(typing_context: Any, address: Any, size: Any) -> Any:
    """Start loading ``size`` bytes for reading, which leaves them in other cores' caches too."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, size = args
        end = builder.add(address, size)
        with cgutils.for_range_slice(builder, address, end, address.type(_CACHE_LINE)) as (line, _):
            _prefetch(builder, builder.inttoptr(line, cgutils.voidptr_t), to_write=False)

    return types.void(types.int64, types.int64), generate


@intrinsic
def call_function(typing_context: Any, function: Any, argument: Any) -> Any:
    """Call the ``jit.callback`` at the address ``function`` with the address ``argument``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        pointer = builder.inttoptr(args[1], cgutils.voidptr_t)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [pointer])

    return types.void(types.int64, types.int64), generate


@intrinsic
def pointer_to(typing_context: Any, address: Any) -> Any:
    """Turn an address into the pointer that ``carray`` takes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def load_integer(typing_context: Any, address: Any, index: Any, size: Any) -> Any:
    """Load item ``index`` of the vector at ``address``, whose integers have 4 or 8 bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, index, size = args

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

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def load_float32(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.FloatType().as_pointer()))

    return types.float32(types.int64), generate


@intrinsic
def load_int64(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), generate


@intrinsic
def copy_bytes(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy ``size`` bytes between two addresses, as ``memmove`` does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memmove(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def zero_bytes(typing_context: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def store_release(typing_context: Any, array: Any, index: Any) -> Any:
    """Set ``array[index]`` to 1. Other threads see that only after this thread's earlier stores."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store_atomic(ir.IntType(8)(1), address, "release", 1)

    return types.void(array, types.int64), generate


@intrinsic
def atomic_add(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Add ``value`` to ``array[index]``, and return the previous value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.atomic_rmw("add", address, args[2], "monotonic")

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def compare_and_swap(typing_context: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Atomically set ``array.flat[index]`` if it equals ``expected``, and tell whether it did."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.extract_value(builder.cmpxchg(address, args[2], args[3], "seq_cst"), 1)

    return types.boolean(array, types.int64, types.int64, types.int64), generate


@intrinsic
def fence(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@intrinsic
def nonzero_bytes(typing_context: Any, array: Any, index: Any) -> Any:
    """Load 64 bytes, and return a word whose bit ``i`` tells if ``array[index + i]`` is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        address = builder.bitcast(_address(context, builder, signature, args), vector.as_pointer())
        flags = builder.icmp_unsigned("!=", builder.load(address, align=1), vector(None))
        return builder.bitcast(flags, ir.IntType(64))

    return types.uint64(array, types.int64), generate
