"""Round float32 to float16 or bfloat16, and back, on any processor's integer vectors."""

from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from fastbuf._storage.structs import Bytes
from fastbuf._util import bfloat16
from fastbuf.backends.cpu.lowering.pointers import I64, Intrinsic, SpanValue

_LANES = 16
_INFINITY, _ONE_HALF = 0x7F800000, 0x3F000000  # as the bits of a float32
_HALF_INFINITY, _HALF_NAN, _HALF_NORMAL = 0x7C00, 0x7E00, 0x0400
_BIAS = (127 - 15) << 23  # between the exponents of float32 and float16


class _Words:
    """Emits arithmetic on so many 32-bit integers at a time."""

    def __init__(self, builder: IRBuilder, lanes: int) -> None:
        self.builder = builder
        items = (ir.IntType(32), ir.IntType(16), ir.FloatType())
        self.words, self.halves, self.floats = (ir.VectorType(item, lanes) for item in items)

    def __call__(self, operation: str, *operands: Value | int) -> Value:
        """One of the builder's operations, or "<"."""
        values = [self.words(each) if isinstance(each, int) else each for each in operands]
        if operation == "<":
            return self.builder.icmp_signed("<", *values)
        if operation in ("fadd", "fsub"):
            floats = [self.builder.bitcast(value, self.floats) for value in values]
            return self.builder.bitcast(getattr(self.builder, operation)(*floats), self.words)
        return getattr(self.builder, operation)(*values)

    def at(self, span: SpanValue, index: Value, vector: ir.VectorType) -> Value:
        size = vector.element.width // 8
        start = span.pointer_to(self.builder.mul(index, I64(size)), I64(size * vector.count))
        return self.builder.bitcast(start, vector.as_pointer())

    def rounded(self, bits: Value, dropped: int) -> Value:
        """Without their lowest bits, to nearest and with ties to even."""
        odd = self("and_", self("lshr", bits, dropped), 1)
        return self("lshr", self("add", self("add", bits, (1 << dropped - 1) - 1), odd), dropped)


def _each(builder: IRBuilder, count: Value, flag: Value, emit: Callable[[_Words, Value, bool], None]) -> None:
    """Call `emit(words, index, flag)` for whole vectors and then for single items, with the flag known."""
    whole = builder.and_(count, I64(-_LANES))
    with builder.if_else(flag) as branches:
        for known, branch in zip((True, False), branches, strict=True):
            with branch:
                for first, stop, lanes in ((I64(0), whole, _LANES), (whole, count, 1)):
                    with cgutils.for_range_slice(builder, first, stop, I64(lanes)) as (index, _):
                        emit(_Words(builder, lanes), index, known)


@Intrinsic[[Bytes, Bytes, bool], bool]()
def narrow(builder: IRBuilder, target: SpanValue, source: SpanValue, is_bfloat16: Value) -> Value:
    """Round every float32 of `source`. False if a finite one has become infinite."""
    kept = cgutils.alloca_once_value(builder, cgutils.true_bit)

    def emit(do: _Words, index: Value, is_bfloat16: bool) -> None:
        bits = builder.load(do.at(source, index, do.words), align=1)
        size = do("and_", bits, 0x7FFFFFFF)
        if is_bfloat16:
            half, infinity, nan = do.rounded(size, 16), _INFINITY >> 16, bfloat16.NAN
        else:
            # Adding 0.5 leaves a subnormal's digits at the end, rounded by the processor.
            subnormal = do("sub", do("fadd", size, _ONE_HALF), _ONE_HALF)
            is_subnormal = do("<", size, _BIAS + (_HALF_NORMAL << 13))
            half = do("select", is_subnormal, subnormal, do.rounded(do("sub", size, _BIAS), 13))
            infinity, nan = _HALF_INFINITY, _HALF_NAN
        fits = do("<", half, infinity)
        lost = builder.bitcast(
            do("and_", do("not_", fits), do("<", size, _INFINITY)), ir.IntType(do.words.count)
        )
        builder.store(builder.and_(builder.load(kept), cgutils.is_null(builder, lost)), kept)
        half = do("select", fits, half, do("select", do("<", _INFINITY, size), nan, infinity))
        half = do("or_", half, do("and_", do("lshr", bits, 16), 0x8000))
        builder.store(builder.trunc(half, do.halves), do.at(target, index, do.halves), align=1)

    _each(builder, builder.udiv(source.count, I64(4)), is_bfloat16, emit)
    return builder.load(kept)


@Intrinsic[[Bytes, Bytes, bool], None]()
def widen(builder: IRBuilder, target: SpanValue, source: SpanValue, is_bfloat16: Value) -> None:
    """Fill `target` with float32. It goes forwards, so `source` may be the later half of `target`."""

    def emit(do: _Words, index: Value, is_bfloat16: bool) -> None:
        half = builder.zext(builder.load(do.at(source, index, do.halves), align=1), do.words)
        bits = do("shl", half, 16)
        if not is_bfloat16:
            size = do("and_", half, 0x7FFF)
            bias = do("select", do("<", size, _HALF_INFINITY), _BIAS, 2 * _BIAS)
            subnormal = do("fsub", do("add", size, _ONE_HALF), _ONE_HALF)
            single = do(
                "select", do("<", size, _HALF_NORMAL), subnormal, do("add", do("shl", size, 13), bias)
            )
            bits = do("or_", single, do("and_", bits, -(1 << 31)))
        builder.store(bits, do.at(target, index, do.words), align=1)

    _each(builder, builder.udiv(target.count, I64(4)), is_bfloat16, emit)
