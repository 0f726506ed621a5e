"""Teach Numba the shared structs and spans, so that kernels read `s.heads[env].open` and not offsets.

Numbers are widened to int64 or float64 when read and narrowed when written. Neither kind of pointer owns or
counts references to its memory.
"""

import ctypes
import operator
from collections.abc import Callable
from typing import Any, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from fastbuf._storage.structs import Span, Struct, ctype_of
from fastbuf.backends.cpu.lowering.jit import CHECKED

I64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()

# For each C type: how it is stored, and how kernels see it.
_NUMBERS = {
    ctypes.c_bool: (types.uint8, types.boolean),
    ctypes.c_uint8: (types.uint8, types.int64),
    ctypes.c_int32: (types.int32, types.int64),
    ctypes.c_int64: (types.int64, types.int64),
    ctypes.c_float: (types.float32, types.float64),
    ctypes.c_double: (types.float64, types.float64),
}


def _name(hint: Any) -> str:
    return f"Span_{_name(get_args(hint)[0])}" if get_origin(hint) is Span else str(ctype_of(hint).__name__)


class StructType(types.Type):  # type: ignore[misc]
    """A pointer to a struct."""

    def __init__(self, cls: type[Struct]) -> None:
        self.cls = cls
        super().__init__(f"{cls.__module__}.{cls.__name__}")


class SpanType(types.Type):  # type: ignore[misc]
    """A pointer and a count."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.item_size = ctypes.sizeof(ctype_of(item))
        super().__init__(f"Span_{_name(item)}")


register_model(StructType)(models.OpaqueModel)


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, span_type: SpanType) -> None:
        super().__init__(manager, span_type, [("address", types.voidptr), ("count", types.int64)])


def numba_type(hint: Any) -> Any:
    """The type that kernels see for a member with this annotation."""
    if get_origin(hint) is Span:
        return SpanType(get_args(hint)[0])
    return _NUMBERS[ctype_of(hint)][1] if ctype_of(hint) in _NUMBERS else StructType(hint)


def _load(context: Any, builder: Any, hint: Any, pointer: Any) -> Any:
    seen = numba_type(hint)
    if isinstance(seen, StructType):
        return pointer
    stored = seen if isinstance(seen, SpanType) else _NUMBERS[ctype_of(hint)][0]
    value = builder.load(builder.bitcast(pointer, context.get_value_type(stored).as_pointer()), align=1)
    return context.cast(builder, value, stored, seen)


def _store(context: Any, builder: Any, hint: Any, pointer: Any, value: Any, given: Any) -> None:
    seen = numba_type(hint)
    stored = seen if isinstance(seen, SpanType) else _NUMBERS[ctype_of(hint)][0]
    value = context.cast(builder, context.cast(builder, value, given, seen), seen, stored)
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


@infer_getattr
class _Members(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return numba_type(struct.cls.members[name]) if name in struct.cls.members else None


def _member(builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    return builder.gep(pointer, [I64(getattr(struct.cls, name).offset)])


@lower_getattr_generic(StructType)  # type: ignore[untyped-decorator]
def _get_member(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    return _load(context, builder, struct.cls.members[name], _member(builder, struct, pointer, name))


@lower_setattr_generic(StructType)  # type: ignore[untyped-decorator]
def _set_member(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct, given = signature.args
    _store(
        context, builder, struct.cls.members[name], _member(builder, struct, args[0], name), args[1], given
    )


def pointer_into(context: Any, builder: Any, span_type: SpanType, span: Any, start: Any, count: Any) -> Any:
    """The address of `count` items from `start`. Every access passes through here, and so is checked."""
    # Loops over spans are short or wait on memory. Unrolling them gains nothing, and doubles compile time.
    builder.function.attributes.add("optsize")
    address, length = cgutils.unpack_tuple(builder, span, 2)
    if CHECKED:
        negative = builder.icmp_signed("<", builder.or_(start, count), I64(0))
        beyond = builder.icmp_signed(">", builder.add(start, count), length)
        with cgutils.if_unlikely(builder, builder.or_(negative, beyond)):
            context.call_conv.return_user_exc(builder, IndexError, (f"a kernel overran a {span_type}",))
    return builder.gep(address, [builder.mul(start, I64(span_type.item_size))])


def make_span(builder: Any, pointer: Any, count: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, [pointer, count])


@type_callable(len)  # type: ignore[untyped-decorator]
def _type_len(context: Any) -> Any:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@lower_builtin(len, SpanType)  # type: ignore[untyped-decorator]
def _len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


@type_callable(operator.getitem)  # type: ignore[untyped-decorator]
def _type_getitem(context: Any) -> Any:
    return lambda span, index: (
        numba_type(span.item)(span, types.int64) if isinstance(span, SpanType) else None
    )


@lower_builtin(operator.getitem, SpanType, types.int64)  # type: ignore[untyped-decorator]
def _getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span = signature.args[0]
    return _load(context, builder, span.item, pointer_into(context, builder, span, args[0], args[1], I64(1)))


@type_callable(operator.setitem)  # type: ignore[untyped-decorator]
def _type_setitem(context: Any) -> Any:
    def typer(span: Any, index: Any, value: Any) -> Any:
        return types.none(span, types.int64, numba_type(span.item)) if isinstance(span, SpanType) else None

    return typer


@lower_builtin(operator.setitem, SpanType, types.int64, types.Any)  # type: ignore[untyped-decorator]
def _setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span = signature.args[0]
    pointer = pointer_into(context, builder, span, args[0], args[1], I64(1))
    _store(context, builder, span.item, pointer, args[2], signature.args[2])
    return context.get_dummy_value()


def struct_at(cls: Any) -> Callable[[int], Any]:
    """A kernel function from an address to the struct there."""

    def typer(context: Any, address: Any) -> Any:
        return StructType(cls)(types.int64), lambda c, builder, s, args: builder.inttoptr(
            args[0], BYTE_POINTER
        )

    return intrinsic(typer)  # type: ignore[no-any-return]


def span_at(item: Any) -> Callable[[int, int], Span[Any]]:
    """A kernel function from an address and a count to a span of `item`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return make_span(builder, builder.inttoptr(args[0], BYTE_POINTER), args[1])

    def typer(context: Any, address: Any, count: Any) -> Any:
        return SpanType(item)(types.int64, types.int64), build

    return intrinsic(typer)  # type: ignore[no-any-return]


def viewer(item: Any) -> Callable[[Span[Any]], Span[Any]]:
    """A kernel function that views the bytes of a span as a span of `item`."""
    result = SpanType(item)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, count = cgutils.unpack_tuple(builder, args[0], 2)
        nbytes = builder.mul(count, I64(signature.args[0].item_size))
        return make_span(builder, address, builder.udiv(nbytes, I64(result.item_size)))

    return intrinsic(lambda context, span: (result(span), build))  # type: ignore[no-any-return]
