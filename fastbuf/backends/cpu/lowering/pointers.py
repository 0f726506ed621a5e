"""Teach Numba the shared structs and spans, so that kernels read `s.heads[env].open` and not offsets.

Numbers are widened to int64 or float64 when read and narrowed when written. Neither a struct nor a span
owns or counts references to its memory.
"""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from types import GenericAlias, NoneType
from typing import Any, Generic, ParamSpec, TypeVar, get_args, get_origin

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import AttributeTemplate, Signature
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

P = ParamSpec("P")
R = TypeVar("R")

I64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()
_ONE = I64(1)

# For each C type: how it is stored, and how kernels see it.
_NUMBERS = {
    ctypes.c_bool: (types.uint8, types.boolean),
    ctypes.c_uint8: (types.uint8, types.int64),
    ctypes.c_int32: (types.int32, types.int64),
    ctypes.c_int64: (types.int64, types.int64),
    ctypes.c_float: (types.float32, types.float64),
    ctypes.c_double: (types.float64, types.float64),
}
_SCALARS: dict[object, types.Type] = {
    int: types.int64,
    float: types.float64,
    bool: types.boolean,
    NoneType: types.none,
}


def _name(hint: object) -> str:
    return f"Span_{_name(get_args(hint)[0])}" if get_origin(hint) is Span else str(ctype_of(hint).__name__)


class StructType(types.Type):  # type: ignore[misc]
    """A pointer to a struct."""

    def __init__(self, cls: type[Struct]) -> None:
        self.cls = cls
        super().__init__(f"{cls.__module__}.{cls.__name__}")


class SpanType(types.Type):  # type: ignore[misc]
    """A pointer and a count."""

    def __init__(self, item: object) -> None:
        self.item = item
        self.item_size = ctypes.sizeof(ctype_of(item))
        super().__init__(f"Span_{_name(item)}")


register_model(StructType)(models.OpaqueModel)


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: object, span_type: SpanType) -> None:
        super().__init__(manager, span_type, [("address", types.voidptr), ("count", types.int64)])


def numba_type(hint: Any) -> types.Type:
    """The type that kernels see for a member with this annotation."""
    if get_origin(hint) is Span:
        return SpanType(get_args(hint)[0])
    return _NUMBERS[ctype_of(hint)][1] if ctype_of(hint) in _NUMBERS else StructType(hint)


def _load(context: BaseContext, builder: IRBuilder, hint: object, pointer: Value) -> Value:
    seen = numba_type(hint)
    if isinstance(seen, StructType):
        return pointer
    stored = seen if isinstance(seen, SpanType) else _NUMBERS[ctype_of(hint)][0]
    value = builder.load(builder.bitcast(pointer, context.get_value_type(stored).as_pointer()), align=1)
    return context.cast(builder, value, stored, seen)


def _store(
    context: BaseContext, builder: IRBuilder, hint: object, pointer: Value, value: Value, given: types.Type
) -> None:
    seen = numba_type(hint)
    stored = seen if isinstance(seen, SpanType) else _NUMBERS[ctype_of(hint)][0]
    value = context.cast(builder, context.cast(builder, value, given, seen), seen, stored)
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


@infer_getattr
class _Members(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> types.Type:
        return numba_type(struct.cls.members[name]) if name in struct.cls.members else None


def _member(builder: IRBuilder, struct: StructType, pointer: Value, name: str) -> Value:
    return builder.gep(pointer, [I64(getattr(struct.cls, name).offset)])


@lower_getattr_generic(StructType)  # type: ignore[untyped-decorator]
def _get_member(
    context: BaseContext, builder: IRBuilder, struct: StructType, pointer: Value, name: str
) -> Value:
    return _load(context, builder, struct.cls.members[name], _member(builder, struct, pointer, name))


@lower_setattr_generic(StructType)  # type: ignore[untyped-decorator]
def _set_member(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value], name: str
) -> None:
    struct, given = signature.args
    _store(
        context, builder, struct.cls.members[name], _member(builder, struct, args[0], name), args[1], given
    )


class SpanValue:
    """A span in the code that is being emitted."""

    def __init__(self, context: BaseContext, builder: IRBuilder, span_type: SpanType, span: Value) -> None:
        self._context, self._builder, self.type = context, builder, span_type
        self.address, self.count = cgutils.unpack_tuple(builder, span, 2)

    def pointer_to(self, start: Value, count: Value = _ONE) -> Value:
        """The address of `count` items from `start`. Every access passes through here, and so is checked."""
        builder = self._builder
        # Loops over spans are short or wait on memory. Unrolling gains nothing, and doubles compile time.
        builder.function.attributes.add("optsize")
        if CHECKED:
            negative = builder.icmp_signed("<", builder.or_(start, count), I64(0))
            beyond = builder.icmp_signed(">", builder.add(start, count), self.count)
            with cgutils.if_unlikely(builder, builder.or_(negative, beyond)):
                message = f"a kernel overran a {self.type}"
                self._context.call_conv.return_user_exc(builder, IndexError, (message,))
        return builder.gep(self.address, [builder.mul(start, I64(self.type.item_size))])

    def load(self, index: Value) -> Value:
        return _load(self._context, self._builder, self.type.item, self.pointer_to(index))


def make_span(builder: IRBuilder, pointer: Value, count: Value) -> Value:
    return cgutils.make_anonymous_struct(builder, [pointer, count])


@type_callable(len)  # type: ignore[untyped-decorator]
def _type_len(context: object) -> Callable[..., Signature]:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@lower_builtin(len, SpanType)  # type: ignore[untyped-decorator]
def _len(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> Value:
    return builder.extract_value(args[0], 1)


@type_callable(operator.getitem)  # type: ignore[untyped-decorator]
def _type_getitem(context: object) -> Callable[..., Signature]:
    return lambda span, index: (
        numba_type(span.item)(span, types.int64) if isinstance(span, SpanType) else None
    )


@lower_builtin(operator.getitem, SpanType, types.int64)  # type: ignore[untyped-decorator]
def _getitem(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> Value:
    return SpanValue(context, builder, signature.args[0], args[0]).load(args[1])


@type_callable(operator.setitem)  # type: ignore[untyped-decorator]
def _type_setitem(context: object) -> Callable[..., Signature]:
    def typer(span: types.Type, index: types.Type, value: types.Type) -> Signature:
        return types.none(span, types.int64, numba_type(span.item)) if isinstance(span, SpanType) else None

    return typer


@lower_builtin(operator.setitem, SpanType, types.int64, types.Any)  # type: ignore[untyped-decorator]
def _setitem(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> Value:
    span = SpanValue(context, builder, signature.args[0], args[0])
    _store(context, builder, span.type.item, span.pointer_to(args[1]), args[2], signature.args[2])
    return context.get_dummy_value()


def define_intrinsic(
    emit: Callable[..., Value], parameters: Sequence[object], result: object
) -> Callable[..., Any]:
    """A kernel function with these annotations, whose code `emit(builder, *arguments)` writes in place.

    A parameter that is no number takes any span. A `result` of plain `Span` is of the first argument's type.
    """

    def lower(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> Value:
        arguments = [
            SpanValue(context, builder, given, value) if isinstance(given, SpanType) else value
            for given, value in zip(signature.args, args, strict=True)
        ]
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result is NoneType else value

    @functools.wraps(emit)  # Numba counts the parameters
    def typer(context: object, *given: types.Type) -> tuple[Signature, Callable[..., Value]]:
        returns = given[0] if result is Span else _SCALARS.get(result) or numba_type(result)
        return returns(*map(_SCALARS.get, parameters, given)), lower

    return intrinsic(typer)  # type: ignore[no-any-return]


class Intrinsic(Generic[P, R]):
    """`define_intrinsic` as a decorator. Numba and mypy both read `@Intrinsic[[int, int], float]()`."""

    __orig_class__: object

    def __call__(self, emit: Callable[..., Value]) -> Callable[P, R]:
        return define_intrinsic(emit, *get_args(self.__orig_class__))


def struct_at(cls: type[Struct]) -> Callable[[int], Any]:
    """A kernel function from an address to the struct there."""
    return define_intrinsic(lambda builder, address: builder.inttoptr(address, BYTE_POINTER), [int], cls)


def viewer(item: object) -> Callable[[Span[Any]], Span[Any]]:
    """A kernel function that views the bytes of a span as a span of `item`."""

    def view(builder: IRBuilder, span: SpanValue) -> Value:
        nbytes = builder.mul(span.count, I64(span.type.item_size))
        return make_span(builder, span.address, builder.udiv(nbytes, I64(SpanType(item).item_size)))

    return define_intrinsic(view, [Span], GenericAlias(Span, item))
