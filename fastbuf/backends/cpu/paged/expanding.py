"""Turn gathered references into observations. Neighbouring stacks share frames, and each is decoded once."""

import ctypes

from fastbuf._storage.structs import Bytes, FrameRef, Int, Span, Struct, struct
from fastbuf.backends.cpu.intake import array_address, array_bytes, tuple_items
from fastbuf.backends.cpu.jobs import JOB_WORDS, claim, open_job, wait_for
from fastbuf.backends.cpu.lowering.intrinsics import (
    address_of,
    as_ints,
    bytes_at,
    call_lz4,
    copy,
    ints_at,
    part,
    prefetch,
    release_gil,
    restore_gil,
    zero,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.lowering.pointers import viewer
from fastbuf.backends.cpu.paged.queues import as_refs
from fastbuf.backends.cpu.paged.shuffles import shuffle
from fastbuf.backends.cpu.paged.structs import Paged, PagedLeaf, paged_at
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES

_PREFETCHED_BYTES = 512
# Windows are shared out in longer chunks, since each chunk begins by decoding a whole stack.
_LONGER = 4


@struct
class DecodedFrame(Struct):
    """A frame that this thread has decoded."""

    source: Int
    pixels: Int
    age: Int


_RECENT_SIZE = ctypes.sizeof(DecodedFrame)
_as_recent = viewer(DecodedFrame)


def scratch_bytes(leaf: PagedLeaf) -> int:
    """What each thread needs: the addresses of a stack, and twice as many recent frames with pixels."""
    pixels = leaf.frame if leaf.compressed and leaf.place.run else 0
    return leaf.frames * (8 + 2 * (_RECENT_SIZE + pixels))


def expand(
    paged: int,
    number: int,
    columns: Object,
    draws: int,
    inner: int,
    scratch: Object,
    job_address: int,
    helps: bool,
) -> bool:
    """Fill the arrays of one paged leaf. `columns` is a tuple: references, their target, references, ...

    For `inner`, see `Outputs`.
    """
    p, job, arrays = paged_at(paged), ints_at(job_address, JOB_WORDS), tuple_items(columns)
    leaf, memory = p.leaves[number], array_bytes(scratch, 1)
    size, width, total = leaf.frames * leaf.frame, 0, 0
    planes = as_ints(part(memory, 0, 8 * leaf.frames))
    recent = _as_recent(part(memory, 8 * leaf.frames, 2 * leaf.frames * _RECENT_SIZE))
    spare = address_of(memory) + leaf.frames * (8 + 2 * _RECENT_SIZE)
    for slot in range(len(recent)):
        recent[slot].source = recent[slot].age = 0
        recent[slot].pixels = spare + slot * leaf.frame
    for column in range(0, len(arrays), 2):
        entries = len(array_bytes(arrays[column], 1)) // leaf.place.size
        width, total = max(width, entries // draws), total + entries * size
    if not helps:
        open_job(job, draws * width, total // _LONGER if width > 1 else total)
    token, age = release_gil(helps or total >= LONG_CALL_BYTES), 0
    first, stop = claim(job, 0, helps)
    while first < stop:
        for entry in range(first, stop):
            draw, t = entry // width, entry % width
            for column in range(0, len(arrays), 2):
                refs = array_bytes(arrays[column], 1)
                positions = len(refs) // (draws * leaf.place.size)
                if t < positions:
                    at, age = (draw // inner * positions + t) * inner + draw % inner, age + 1
                    stack = as_refs(part(refs, at * leaf.place.size, leaf.place.size))
                    target = bytes_at(array_address(arrays[column + 1]) + at * size, size)
                    _fill(p, leaf, stack, target, planes, recent, age)
        first, stop = claim(job, stop - first, helps)
    if not helps:
        wait_for(job)
    restore_gil(token)
    return True


@kernel
def _fill(
    p: Paged,
    leaf: PagedLeaf,
    stack: Span[FrameRef],
    target: Bytes,
    planes: Span[int],
    recent: Span[DecodedFrame],
    age: int,
) -> None:
    if stack[0].address == 0:  # padding
        zero(target)
        return
    for j in range(leaf.frames):
        source = bytes_at(stack[j].address, stack[j].size)
        for offset in range(0, min(len(source), _PREFETCHED_BYTES), 64):
            prefetch(source, offset)
    for j in range(leaf.frames):
        own, pixels = part(target, j * leaf.frame, leaf.frame), stack[j].address
        if stack[j].size < leaf.frame:
            slot = recent[0]
            for k in range(len(recent)):
                if slot.source != pixels and (recent[k].source == pixels or recent[k].age < slot.age):
                    slot = recent[k]
            if slot.source != pixels:
                slot.source = pixels
                if leaf.place.run == 0:
                    slot.pixels = address_of(own)
                call_lz4(p.decode, bytes_at(pixels, stack[j].size), bytes_at(slot.pixels, leaf.frame))
            slot.age, pixels = age, slot.pixels
        planes[j] = pixels
        if leaf.place.run == 0 and pixels != address_of(own):
            copy(own, bytes_at(pixels, leaf.frame))
    if leaf.place.run:
        shuffle(leaf, planes, target, True)
