"""The machine operations that Python has no words for."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastbuf._storage.structs import Byte, Bytes, Flag, Float, Float32, Int, Int32, Span
from fastbuf.backends.cpu.lowering.jit import CHECKED
from fastbuf.backends.cpu.lowering.pointers import (
    BYTE_POINTER,
    I64,
    SpanType,
    make_span,
    pointer_into,
    span_at,
    viewer,
)

T = TypeVar("T")
Emit = Callable[[Any, Any, Any, Any], Any]
Cover = Callable[[Callable[[Any, int], None]], None] | None

I32 = ir.IntType(32)
# Up to this size a few inline moves beat a call to the C library.
_INLINE_BYTES = 256
_WIDEST = 32
# The rows that a gather takes through each of its stages at a time.
BLOCK = 16

bytes_at = span_at(Byte)
ints_at = span_at(Int)
as_flags = viewer(Flag)
as_int32s = viewer(Int32)
as_ints = viewer(Int)
as_float32s = viewer(Float32)
as_floats = viewer(Float)


def _operation(typer: Callable[..., Any]) -> Callable[[Emit], Any]:
    """Make a kernel function from `typer`, which maps argument types to a signature, and an LLVM emitter."""

    def define(emit: Emit) -> Any:
        by_arity = {
            0: lambda context: (typer(), emit),
            1: lambda context, a: (typer(a), emit),
            2: lambda context, a, b: (typer(a, b), emit),
            3: lambda context, a, b, c: (typer(a, b, c), emit),
            4: lambda context, a, b, c, d: (typer(a, b, c, d), emit),
            5: lambda context, a, b, c, d, e: (typer(a, b, c, d, e), emit),
            6: lambda context, a, b, c, d, e, f: (typer(a, b, c, d, e, f), emit),
        }
        return intrinsic(by_arity[typer.__code__.co_argcount])

    return define


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@_operation(lambda span, start, count: span(span, types.int64, types.int64))
def _part(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return make_span(builder, pointer_into(context, builder, signature.args[0], *args), args[2])


# part(span, start, count): the span of those items.
part = cast(Callable[[Span[T], int, int], Span[T]], _part)


def _both(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """The addresses of two spans of bytes, and the size of the second, which the first must cover."""
    second, size = cgutils.unpack_tuple(builder, args[1], 2)
    return pointer_into(context, builder, signature.args[0], args[0], I64(0), size), second, size


def _by_size(builder: Any, size: Any, emit: Callable[[Cover], None]) -> None:
    """Branch on `size`, and call `emit(cover)` in each branch.

    `cover(piece)` emits `piece(offset, width)` for moves that cover the bytes, the last of them overlapping.
    It is None for sizes that are left to the C library.
    """

    def cover(width: int, piece: Callable[[Any, int], None]) -> None:
        last = builder.sub(size, I64(width))
        if width == _WIDEST:
            with cgutils.for_range_slice(builder, I64(0), last, I64(width)) as (offset, _):
                piece(offset, width)
        else:
            piece(I64(0), width)
        piece(last, width)

    done = builder.append_basic_block()
    for least in (_INLINE_BYTES + 1, _WIDEST, 16, 8, 4, 2, 1):
        with builder.if_then(builder.icmp_signed(">=", size, I64(least))):
            emit(partial(cover, least) if least <= _WIDEST else None)
            builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)


def _wide(builder: Any, pointer: Any, offset: Any, width: int) -> Any:
    word = ir.VectorType(I64, width // 8) if width > 8 else ir.IntType(8 * width)
    return builder.bitcast(builder.gep(pointer, [offset]), word.as_pointer())


def _move(builder: Any, target: Any, source: Any, size: Any, cover: Cover) -> None:
    def piece(offset: Any, width: int) -> None:
        value = builder.load(_wide(builder, source, offset, width), align=1)
        builder.store(value, _wide(builder, target, offset, width), align=1)

    if cover:
        cover(piece)
    else:
        cgutils.raw_memcpy(builder, target, source, size, 1)


@_operation(lambda target, source: types.none(target, source))
def _copy(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    target, source, size = _both(context, builder, signature, args)
    _by_size(builder, size, partial(_move, builder, target, source, size))
    return context.get_dummy_value()


# copy(target, source): write all of source to the start of target. They do not overlap.
copy = cast(Callable[[Bytes, Bytes], None], _copy)


@_operation(
    lambda target, entries, source, starts, size: types.none(target, entries, source, starts, types.int64)
)
def _copy_each(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    size, count = args[4], builder.extract_value(args[3], 1)

    def at(number: int, index: Any, count: Any) -> Any:
        return pointer_into(context, builder, signature.args[number], args[number], index, count)

    def each_value(cover: Cover) -> None:
        with cgutils.for_range(builder, count) as loop:
            entry, start = (
                builder.load(builder.bitcast(at(k, loop.index, I64(1)), I64.as_pointer())) for k in (1, 3)
            )
            _move(builder, at(0, builder.mul(entry, size), size), at(2, start, size), size, cover)

    _by_size(builder, size, each_value)
    return context.get_dummy_value()


# copy_each(target, entries, source, starts, size): give each entry `size` bytes of source from its start.
copy_each = cast(Callable[[Bytes, Span[int], Bytes, Span[int], int], None], _copy_each)


@_operation(lambda target: types.none(target))
def _zero(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    cgutils.memset(builder, *cgutils.unpack_tuple(builder, args[0], 2), 0)
    return context.get_dummy_value()


# zero(target): fill it with zeros.
zero = cast(Callable[[Bytes], None], _zero)


def _each_pair(context: Any, builder: Any, signature: Any, args: Any, emit: Callable[..., None]) -> None:
    """Call `emit(index, first, second, cover)` in a loop over two spans' values. See `copy_rows`."""
    size, count = args[4:]

    def loop_over(cover: Cover) -> None:
        with cgutils.for_range(builder, count) as loop:
            pointers = [
                pointer_into(
                    context, builder, signature.args[k], args[k], builder.mul(loop.index, args[k + 1]), size
                )
                for k in (0, 2)
            ]
            emit(loop.index, *pointers, cover)

    _by_size(builder, size, loop_over)


def _of_rows(result: Any) -> Callable[..., Any]:
    return lambda first, a, second, b, size, count: result(first, types.int64, second, *[types.int64] * 3)


@_operation(_of_rows(types.none))
def _copy_rows(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    _each_pair(
        context,
        builder,
        signature,
        args,
        lambda _, to, start, cover: _move(builder, to, start, args[4], cover),
    )
    return context.get_dummy_value()


# copy_rows(target, stride, source, stride, size, count): copy `count` evenly spaced values of `size` bytes.
copy_rows = cast(Callable[[Bytes, int, Bytes, int, int, int], None], _copy_rows)


@_operation(_of_rows(types.int64))
def _differing(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    mask, differs = cgutils.alloca_once_value(builder, I64(0)), cgutils.alloca_once(builder, ir.IntType(1))

    def note(difference: Any) -> None:
        found = builder.icmp_unsigned("!=", difference, difference.type(0))
        builder.store(builder.or_(builder.load(differs), found), differs)

    def compare(index: Any, first: Any, second: Any, cover: Cover) -> None:
        def piece(offset: Any, width: int) -> None:
            a, b = (
                builder.load(_wide(builder, pointer, offset, width), align=1) for pointer in (first, second)
            )
            note(builder.bitcast(builder.xor(a, b), ir.IntType(8 * width)))

        builder.store(cgutils.false_bit, differs)
        cover(piece) if cover else note(_call(builder, "memcmp", I32, first, second, args[4]))
        bit = builder.shl(builder.zext(builder.load(differs), I64), index)
        builder.store(builder.or_(builder.load(mask), bit), mask)

    _each_pair(context, builder, signature, args, compare)
    return builder.load(mask)


# differing(first, stride, second, stride, size, count): a bit for each of up to 63 pairs that are not equal.
differing = cast(Callable[[Bytes, int, Bytes, int, int, int], int], _differing)


def _prefetcher(for_writing: bool) -> Callable[[Span[Any], int], None]:
    @_operation(lambda span, index: types.none(span, types.int64))
    def ask(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = pointer_into(context, builder, signature.args[0], args[0], args[1], I64(1))
        into_every_cache, data = I32(3), I32(1)
        _call(
            builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(for_writing)), into_every_cache, data
        )
        return context.get_dummy_value()

    return cast(Callable[[Span[Any], int], None], ask)


# prefetch(span, index): start loading that item's cache line.
prefetch, prefetch_to_write = _prefetcher(False), _prefetcher(True)


@_operation(lambda value, amount: types.float64(types.float64, types.float64))
def _reduced(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    # As unsigned integers, negative doubles are the largest. LLVM makes a branch of any choice of doubles.
    choices = [builder.bitcast(number, I64) for number in (args[0], builder.fsub(*args))]
    return builder.bitcast(_call(builder, "llvm.umin.i64", I64, *choices), ir.DoubleType())


# reduced(value, amount): value - amount, or value if that is negative, without a branch. Neither is negative.
reduced = cast(Callable[[float, float], float], _reduced)


@_operation(lambda function, a, b: types.int64(types.int64, types.int64, types.int64))
def _call_c(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.call(builder.inttoptr(args[0], ir.FunctionType(I64, [I64, I64]).as_pointer()), args[1:])


# call_c(address, a, b): call a C function of up to two pointers.
call_c = cast(Callable[[int, int, int], int], _call_c)


@_operation(lambda: SpanType(Int)())
def _block_of_ints(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    room = cgutils.alloca_once(builder, ir.ArrayType(I64, BLOCK))
    return make_span(builder, builder.bitcast(room, BYTE_POINTER), I64(BLOCK))


# block_of_ints(): room for BLOCK integers on the stack.
block_of_ints = cast(Callable[[], Span[int]], _block_of_ints)


@_operation(lambda a, b: types.int64(types.uint64, types.uint64))
def _multiply_high(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


# multiply_high(a, b): the upper half of the unsigned 128-bit product.
multiply_high = cast(Callable[[Any, int], int], _multiply_high)


@_operation(lambda span, index, amount: types.int64(span, types.int64, types.int64))
def _atomic_add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer = pointer_into(context, builder, signature.args[0], args[0], args[1], I64(1))
    return builder.atomic_rmw("add", builder.bitcast(pointer, I64.as_pointer()), args[2], "seq_cst")


# atomic_add(span, index, amount): returns the value before.
atomic_add = cast(Callable[[Span[int], int, int], int], _atomic_add)


@_operation(lambda: types.none())
def _yield_core(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
    return context.get_dummy_value()


# yield_core(): let another thread run here.
yield_core = cast(Callable[[], None], _yield_core)


@_operation(lambda wanted: types.voidptr(types.boolean))
def _release_gil(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    token = cgutils.alloca_once_value(builder, BYTE_POINTER(None))
    if not CHECKED:  # a failed check raises, and that needs the GIL
        with builder.if_then(args[0]):
            builder.store(_call(builder, "PyEval_SaveThread", BYTE_POINTER), token)
    return builder.load(token)


@_operation(lambda token: types.none(token))
def _restore_gil(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    with builder.if_then(cgutils.is_not_null(builder, args[0])):
        _call(builder, "PyEval_RestoreThread", ir.VoidType(), args[0])
    return context.get_dummy_value()


# token = release_gil(wanted) ... restore_gil(token). Short calls keep the GIL: getting it back from a busy
# thread takes milliseconds.
release_gil = cast(Callable[[bool], Any], _release_gil)
restore_gil = cast(Callable[[Any], None], _restore_gil)


@_operation(lambda address: types.float64(types.int64))
def _python_int(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    overflow = cgutils.alloca_once(builder, I32)
    pointer = builder.inttoptr(args[0], BYTE_POINTER)
    value = _call(builder, "PyLong_AsLongLongAndOverflow", I64, pointer, overflow)
    fits = builder.icmp_signed("==", builder.load(overflow), I32(0))
    return builder.select(fits, builder.sitofp(value, ir.DoubleType()), ir.DoubleType()(float("inf")))


# python_int(address): the value of the Python int there as a float, infinite if it exceeds 64 bits.
python_int = cast(Callable[[int], float], _python_int)
