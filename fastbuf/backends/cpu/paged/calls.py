"""Call the codec and the shuffles from kernels."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastbuf._storage.structs import Bytes, Span
from fastbuf.backends.cpu.lowering.intrinsics import I32, bytes_at, call_c, copy, part
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.lowering.pointers import BYTE_POINTER, I64
from fastbuf.backends.cpu.paged.structs import PagedLeaf


def _address_of(context: Any, span: Any) -> Any:
    return types.int64(span), lambda c, builder, s, args: builder.ptrtoint(
        builder.extract_value(args[0], 0), I64
    )


def _call_lz4(context: Any, function: Any, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers, sizes = zip(*(cgutils.unpack_tuple(builder, span, 2) for span in args[1:]), strict=True)
        form = ir.FunctionType(I32, [BYTE_POINTER, BYTE_POINTER, I32, I32]).as_pointer()
        arguments = [*pointers, *(builder.trunc(size, I32) for size in sizes)]
        return builder.sext(builder.call(builder.inttoptr(args[0], form), arguments), I64)

    return types.int64(types.int64, source, target), emit


address_of = cast(Callable[[Span[Any]], int], intrinsic(_address_of))
# call_lz4(function, source, target): the bytes written, which is not positive if they do not fit.
call_lz4 = cast(Callable[[int, Bytes, Bytes], int], intrinsic(_call_lz4))


@kernel
def shuffle(leaf: PagedLeaf, planes: Span[int], woven: Bytes, weave: bool) -> None:
    """Weave the frames at these addresses into a channels-last stack, or take that apart into them."""
    if leaf.weave:
        call_c(leaf.weave if weave else leaf.unweave, address_of(planes), address_of(woven))
        return
    run = leaf.place.run
    for at in range(0, leaf.frame, run):
        for j in range(leaf.frames):
            own, shared = bytes_at(planes[j] + at, run), part(woven, at * leaf.frames + j * run, run)
            copy(shared if weave else own, own if weave else shared)
