"""Call the codec and the shuffles from kernels."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from fastbuf._storage.structs import Bytes, Span
from fastbuf.backends.cpu.lowering.intrinsics import I32, bytes_at, call_c, copy, part
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.lowering.pointers import BYTE_POINTER, I64, Intrinsic, SpanValue
from fastbuf.backends.cpu.paged.structs import PagedLeaf


@Intrinsic[[object], int]()
def address_of(builder: IRBuilder, span: SpanValue) -> Value:
    return builder.ptrtoint(span.address, I64)


@Intrinsic[[int, Bytes, Bytes], int]()
def call_lz4(builder: IRBuilder, function: Value, source: SpanValue, target: SpanValue) -> Value:
    """Returns the bytes written, which is not positive if they do not fit."""
    pointer_type = ir.FunctionType(I32, [BYTE_POINTER, BYTE_POINTER, I32, I32]).as_pointer()
    sizes = [builder.trunc(span.count, I32) for span in (source, target)]
    written = builder.call(builder.inttoptr(function, pointer_type), [source.address, target.address, *sizes])
    return builder.sext(written, I64)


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
