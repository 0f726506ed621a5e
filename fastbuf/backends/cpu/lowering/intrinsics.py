"""The machine operations that Python has no words for."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from fastbuf._storage.structs import Byte, Bytes, Flag, Float, Float32, Int, Int32, Span
from fastbuf.backends.cpu.lowering.jit import CHECKED
from fastbuf.backends.cpu.lowering.pointers import (
    BYTE_POINTER,
    I64,
    Intrinsic,
    SpanValue,
    define_intrinsic,
    make_span,
    viewer,
)

T = TypeVar("T")
# Emits the code for `width` bytes at an offset.
Piece = Callable[[Value, int], None]
# Emits pieces that cover a value. None for a value so large that it is left to the C library.
Cover = Callable[[Piece], None] | None

I32 = ir.IntType(32)
# Up to this size a few inline moves beat a call to the C library.
_INLINE_BYTES = 256
_WIDEST = 32
_AHEAD_BYTES = 2048
# The rows that a kernel takes through each of its stages at a time.
BLOCK = 16

as_flags = viewer(Flag)
as_int32s = viewer(Int32)
as_ints = viewer(Int)
as_float32s = viewer(Float32)
as_floats = viewer(Float)


def _call(builder: IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _span_at(builder: IRBuilder, address: Value, count: Value) -> Value:
    return make_span(builder, builder.inttoptr(address, BYTE_POINTER), count)


bytes_at = Intrinsic[[int, int], Span[Byte]]()(_span_at)
ints_at = Intrinsic[[int, int], Span[Int]]()(_span_at)


@Intrinsic[[object], int]()
def address_of(builder: IRBuilder, span: SpanValue) -> Value:
    return builder.ptrtoint(span.address, I64)


def _part(builder: IRBuilder, span: SpanValue, start: Value, count: Value) -> Value:
    """The span of `count` items from `start`."""
    return make_span(builder, span.pointer_to(start, count), count)


part: Callable[[Span[T], int, int], Span[T]] = define_intrinsic(_part, [Span, int, int], Span)


def _by_size(builder: IRBuilder, size: Value, emit: Callable[[Cover], None]) -> None:
    """Branch on `size`, and call `emit(cover)` in each branch. The last piece overlaps the one before."""

    def cover(width: int, piece: Piece) -> None:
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


def _loop_by_size(
    builder: IRBuilder, size: Value, count: Value, emit: Callable[[Value, Cover], None]
) -> None:
    """Call `emit(index, cover)` in a loop over values of one size, which is branched on outside the loop."""

    def loop_over(cover: Cover) -> None:
        with cgutils.for_range(builder, count) as loop:
            emit(loop.index, cover)

    _by_size(builder, size, loop_over)


def _wide(builder: IRBuilder, pointer: Value, offset: Value, width: int) -> Value:
    word = ir.VectorType(I64, width // 8) if width > 8 else ir.IntType(8 * width)
    return builder.bitcast(builder.gep(pointer, [offset]), word.as_pointer())


def _prefetch(builder: IRBuilder, pointer: Value, for_writing: bool) -> None:
    """It never faults, so it may lie beyond any span."""
    into_every_cache, data = I32(3), I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(for_writing)), into_every_cache, data)


def _move(
    builder: IRBuilder, target: Value, source: Value, size: Value, cover: Cover, ahead: int = 0
) -> None:
    def piece(offset: Value, width: int) -> None:
        if ahead and width >= 16:
            _prefetch(builder, builder.gep(target, [builder.add(offset, I64(ahead))]), True)
        value = builder.load(_wide(builder, source, offset, width), align=1)
        builder.store(value, _wide(builder, target, offset, width), align=1)

    if cover:
        cover(piece)
    else:
        cgutils.raw_memcpy(builder, target, source, size, 1)


@Intrinsic[[Bytes, Bytes], None]()
def copy(builder: IRBuilder, target: SpanValue, source: SpanValue) -> None:
    """Write all of `source` to the start of `target`. They do not overlap."""
    size = source.count
    _by_size(builder, size, partial(_move, builder, target.pointer_to(I64(0), size), source.address, size))


@Intrinsic[[Bytes, Span[Int], Bytes, Span[Int], int], None]()
def copy_each(
    builder: IRBuilder,
    target: SpanValue,
    entries: SpanValue,
    source: SpanValue,
    starts: SpanValue,
    size: Value,
) -> None:
    """Give each of these entries of `target` the `size` bytes of `source` from its start."""

    def copy_one(index: Value, cover: Cover) -> None:
        entry = target.pointer_to(builder.mul(entries.load(index), size), size)
        _move(builder, entry, source.pointer_to(starts.load(index), size), size, cover)

    _loop_by_size(builder, size, starts.count, copy_one)


@Intrinsic[[Bytes, Bytes], None]()
def stream(builder: IRBuilder, target: SpanValue, source: SpanValue) -> None:
    """`copy` of whole cache lines, past the cache. Other cores may see them only after a `fence`."""
    start, hint = target.pointer_to(I64(0), source.count), builder.module.add_metadata([I32(1)])
    with cgutils.for_range_slice(builder, I64(0), source.count, I64(_WIDEST)) as (offset, _):
        value = builder.load(_wide(builder, source.address, offset, _WIDEST), align=1)
        store = builder.store(value, _wide(builder, start, offset, _WIDEST), align=_WIDEST)
        store.set_metadata("nontemporal", hint)


@Intrinsic[[], None]()
def fence(builder: IRBuilder) -> None:
    builder.fence("seq_cst")


@Intrinsic[[Bytes], None]()
def zero(builder: IRBuilder, target: SpanValue) -> None:
    cgutils.memset(builder, target.address, target.count, 0)


@Intrinsic[[Bytes, int, Bytes, int, int, int, int], None]()
def copy_rows(
    builder: IRBuilder,
    target: SpanValue,
    target_stride: Value,
    source: SpanValue,
    source_stride: Value,
    size: Value,
    count: Value,
    later: Value,
) -> None:
    """Copy `count` evenly spaced values of `size` bytes.

    Unless `later` is 0, it asks for the target's next lines, and for the source so many bytes later.
    """

    def copy_one(ahead: int, index: Value, cover: Cover) -> None:
        row = target.pointer_to(builder.mul(index, target_stride), size)
        value = source.pointer_to(builder.mul(index, source_stride), size)
        if ahead:
            _prefetch(builder, builder.gep(value, [later]), False)
        _move(builder, row, value, size, cover, ahead)

    # Values with no gaps between them are copied as one.
    dense = builder.and_(*[builder.icmp_signed("==", each, size) for each in (target_stride, source_stride)])
    dense = builder.and_(dense, builder.icmp_signed(">", count, I64(1)))
    size, count = builder.select(dense, builder.mul(size, count), size), builder.select(dense, I64(1), count)
    with builder.if_else(cgutils.is_not_null(builder, later)) as branches:
        for branch, ahead in zip(branches, (_AHEAD_BYTES, 0), strict=True):
            with branch:
                _loop_by_size(builder, size, count, partial(copy_one, ahead))


@Intrinsic[[Bytes, int, Bytes, int, int, int], int]()
def differing(
    builder: IRBuilder,
    first: SpanValue,
    first_stride: Value,
    second: SpanValue,
    second_stride: Value,
    size: Value,
    count: Value,
) -> Value:
    """A bit for each of up to 63 pairs of evenly spaced values, set if they are not equal."""
    mask, differs = cgutils.alloca_once_value(builder, I64(0)), cgutils.alloca_once(builder, ir.IntType(1))

    def note(difference: Value) -> None:
        found = builder.icmp_unsigned("!=", difference, difference.type(0))
        builder.store(builder.or_(builder.load(differs), found), differs)

    def compare(index: Value, cover: Cover) -> None:
        left = first.pointer_to(builder.mul(index, first_stride), size)
        right = second.pointer_to(builder.mul(index, second_stride), size)

        def piece(offset: Value, width: int) -> None:
            a, b = (
                builder.load(_wide(builder, pointer, offset, width), align=1) for pointer in (left, right)
            )
            note(builder.bitcast(builder.xor(a, b), ir.IntType(8 * width)))

        builder.store(cgutils.false_bit, differs)
        cover(piece) if cover else note(_call(builder, "memcmp", I32, left, right, size))
        bit = builder.shl(builder.zext(builder.load(differs), I64), index)
        builder.store(builder.or_(builder.load(mask), bit), mask)

    _loop_by_size(builder, size, count, compare)
    return builder.load(mask)


def _prefetcher(for_writing: bool) -> Callable[[object, int], None]:
    @Intrinsic[[object, int], None]()
    def ask(builder: IRBuilder, span: SpanValue, index: Value) -> None:
        offset = builder.mul(index, I64(span.type.item_size))
        _prefetch(builder, builder.gep(span.address, [offset]), for_writing)

    return ask


# prefetch(span, index): start loading that item's cache line.
prefetch, prefetch_to_write = _prefetcher(False), _prefetcher(True)


@Intrinsic[[float, float], float]()
def reduced(builder: IRBuilder, value: Value, amount: Value) -> Value:
    """`value - amount`, or `value` if that is negative, without a branch. Neither is negative."""
    # As unsigned integers, negative doubles are the largest. LLVM makes a branch of any choice of doubles.
    choices = [builder.bitcast(number, I64) for number in (value, builder.fsub(value, amount))]
    return builder.bitcast(_call(builder, "llvm.umin.i64", I64, *choices), ir.DoubleType())


@Intrinsic[[int, int, int], int]()
def call_c(builder: IRBuilder, address: Value, a: Value, b: Value) -> Value:
    """Call a C function of up to two pointers."""
    return builder.call(builder.inttoptr(address, ir.FunctionType(I64, [I64, I64]).as_pointer()), [a, b])


@Intrinsic[[int, Bytes, Bytes], int]()
def call_lz4(builder: IRBuilder, function: Value, source: SpanValue, target: SpanValue) -> Value:
    """Call LZ4's encoder or decoder. Returns the bytes written, which is not positive if they do not fit."""
    pointer_type = ir.FunctionType(I32, [BYTE_POINTER, BYTE_POINTER, I32, I32]).as_pointer()
    sizes = [builder.trunc(span.count, I32) for span in (source, target)]
    written = builder.call(builder.inttoptr(function, pointer_type), [source.address, target.address, *sizes])
    return builder.sext(written, I64)


@Intrinsic[[], None]()
def stay_scalar(builder: IRBuilder) -> None:
    """Keep LLVM from vectorizing a kernel's short loops, after which reads would wait for masked stores."""
    builder.function.attributes.add("noimplicitfloat")


@Intrinsic[[], Span[Int]]()
def block_of_ints(builder: IRBuilder) -> Value:
    """Space for BLOCK integers on the stack."""
    block = cgutils.alloca_once(builder, ir.ArrayType(I64, BLOCK))
    return make_span(builder, builder.bitcast(block, BYTE_POINTER), I64(BLOCK))


@Intrinsic[[int, int], int]()
def multiply_high(builder: IRBuilder, a: Value, b: Value) -> Value:
    """The upper half of the unsigned 128-bit product."""
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@Intrinsic[[Span[Int], int, int], int]()
def atomic_add(builder: IRBuilder, span: SpanValue, index: Value, amount: Value) -> Value:
    """Returns the value before."""
    pointer = builder.bitcast(span.pointer_to(index), I64.as_pointer())
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


@Intrinsic[[], None]()
def yield_core(builder: IRBuilder) -> None:
    """Let another thread run here."""
    _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@Intrinsic[[bool], int]()
def release_gil(builder: IRBuilder, wanted: Value) -> Value:
    """Returns a token for `restore_gil`. Short calls keep the GIL: getting it back can take milliseconds."""
    token = cgutils.alloca_once_value(builder, BYTE_POINTER(None))
    if not CHECKED:  # a failed check raises, and that needs the GIL
        with builder.if_then(wanted):
            builder.store(_call(builder, "PyEval_SaveThread", BYTE_POINTER), token)
    return builder.ptrtoint(builder.load(token), I64)


@Intrinsic[[int], None]()
def restore_gil(builder: IRBuilder, token: Value) -> None:
    with builder.if_then(cgutils.is_not_null(builder, token)):
        _call(builder, "PyEval_RestoreThread", ir.VoidType(), builder.inttoptr(token, BYTE_POINTER))


@Intrinsic[[int], float]()
def python_int(builder: IRBuilder, address: Value) -> Value:
    """The value of the Python int there as a float, infinite if it exceeds 64 bits."""
    overflow = cgutils.alloca_once(builder, I32)
    pointer = builder.inttoptr(address, BYTE_POINTER)
    value = _call(builder, "PyLong_AsLongLongAndOverflow", I64, pointer, overflow)
    fits = builder.icmp_signed("==", builder.load(overflow), I32(0))
    return builder.select(fits, builder.sitofp(value, ir.DoubleType()), ir.DoubleType()(float("inf")))
