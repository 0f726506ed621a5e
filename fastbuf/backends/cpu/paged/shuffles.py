"""Machine code that weaves frames into a channels-last stack, and that takes such a stack apart.

A loop whose sizes are variables moves a byte at a time. With the sizes fixed, each block of pixels is one
vector shuffle, which LLVM maps to what the processor has. For 84 x 84 x 4 bytes, that makes `extend` 26 times
and `sample` 38 times as fast.
"""

import functools
from collections.abc import Sequence

from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

from fastbuf._storage.structs import Bytes, Span
from fastbuf.backends.cpu.lowering.intrinsics import I32, address_of, bytes_at, call_c, copy, part
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.lowering.pointers import BYTE_POINTER, I64
from fastbuf.backends.cpu.paged.structs import PagedLeaf

_BLOCK_PIXELS = 16
# LLVM makes slow code of a shuffle of wider pixels, so they get a move for each frame.
_WIDEST_SHUFFLED = 32
# Beyond these, a loop with variable sizes does as well.
_LONGEST_RUN, _MOST_FRAMES = 256, 64
_I8 = ir.IntType(8)
_engines: list[binding.ExecutionEngine] = []  # which own the code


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


@functools.cache
def shuffles(frames: int, run: int, pixels: int) -> tuple[int, int]:
    """The addresses of `weave` and `unweave`, or zeros. Each takes the frames' addresses, and the stack's."""
    if run > _LONGEST_RUN or frames > _MOST_FRAMES:
        return 0, 0
    module = ir.Module()
    for name in ("weave", "unweave"):
        function = ir.Function(module, ir.FunctionType(I64, [I64.as_pointer(), BYTE_POINTER]), name)
        _define(function, frames, run, pixels)
    with global_compiler_lock:
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(binding.get_host_cpu_name(), get_host_cpu_features(), jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("weave"), engine.get_function_address("unweave")


def _define(function: ir.Function, frames: int, run: int, pixels: int) -> None:
    builder, (table, stack) = ir.IRBuilder(function.append_basic_block()), function.args
    planes = [
        builder.inttoptr(builder.load(builder.gep(table, [I64(j)])), BYTE_POINTER) for j in range(frames)
    ]
    block = min(_BLOCK_PIXELS, pixels) if frames * run <= _WIDEST_SHUFFLED else 1
    size = block * run  # of a frame's part of a block
    # For each byte of a woven block, its place among the frames' parts, one after the other.
    places = [j * size + p * run + b for p in range(block) for j in range(frames) for b in range(run)]

    def vector(start: ir.Value, offset: ir.Value, length: int) -> ir.Value:
        return builder.bitcast(builder.gep(start, [offset]), ir.VectorType(_I8, length).as_pointer())

    def picked(first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
        return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))

    blocks = -(-pixels // block)
    with cgutils.for_range(builder, I64(blocks)) as loop:
        is_last = builder.icmp_signed("==", loop.index, I64(blocks - 1))  # which overlaps the one before
        at = builder.select(is_last, I64((pixels - block) * run), builder.mul(loop.index, I64(size)))
        woven = vector(stack, builder.mul(at, I64(frames)), frames * size)
        if block == 1:
            for j, plane in enumerate(planes):
                own = vector(plane, at, run)
                shared = vector(builder.bitcast(woven, BYTE_POINTER), I64(j * run), run)
                source, target = (own, shared) if function.name == "weave" else (shared, own)
                builder.store(builder.load(source, align=1), target, align=1)
        elif function.name == "weave":
            parts = [builder.load(vector(plane, at, size), align=1) for plane in planes]
            while len(parts) > 1:
                parts += [ir.Constant(parts[0].type, ir.Undefined)] * (len(parts) % 2)
                parts = [
                    picked(a, b, range(2 * a.type.count))
                    for a, b in zip(parts[::2], parts[1::2], strict=True)
                ]
            builder.store(picked(parts[0], parts[0], places), woven, align=1)
        else:
            whole, origins = builder.load(woven, align=1), sorted(range(len(places)), key=places.__getitem__)
            for j, plane in enumerate(planes):
                own = picked(whole, whole, origins[j * size : (j + 1) * size])
                builder.store(own, vector(plane, at, size), align=1)
    builder.ret(I64(0))
