"""Put chosen ids into a batch, and follow their links if it is one of windows."""

from fastbuf._storage.layout import IDS, IS_FIRST, LENGTHS, VALID, WEIGHT
from fastbuf._storage.structs import Index, Span, State
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.intrinsics import as_flags, as_float32s, as_ints, copy, part, prefetch
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.outputs import Outputs, aim, copied_ids, extra, outputs_at
from fastbuf.backends.cpu.rows import following, header_of, id_of, row_of, state_at
from fastbuf.backends.cpu.tracks import hop, steps_before

# In place of the draw whose id cannot be read.
ACCEPTED = -1
# This many windows take a step before any takes the next, so that their cache misses overlap.
_ABREAST = 32


def check(state: int, outputs: int, array: int) -> int:
    """Whether a batch can be read at these ids."""
    s, grid, ids = state_at(state), outputs_at(outputs).grid, as_ints(array_bytes(array, 8))
    for i in range(len(ids)):
        if not s.oldest <= ids[i] < s.count and (ids[i] != -1 or grid.windows or not grid.padded):
            return i
    for i in range(len(ids) if grid.whole else 0):
        row = row_of(s, ids[i])
        for _ in range(grid.width - grid.before - 1):
            row = following(s, row, grid.across)
            if row < 0:
                return i
    return ACCEPTED


def place(state: int, outputs: int, arrays: int, chosen: int, weights: int, tracks: int, inner: int) -> bool:
    """`chosen` and `weights` are arrays, or 0 for weights of 1. `tracks` is needed for earlier steps."""
    s, out, starts = state_at(state), outputs_at(outputs), as_ints(array_bytes(chosen, 8))
    aim(out, arrays)
    out.inner = inner
    if weights:
        copy(out.columns[WEIGHT], array_bytes(weights, 4))
    else:
        for i in range(len(starts)):
            as_float32s(out.columns[WEIGHT])[i] = 1.0
    if out.grid.windows:
        for first in range(0, len(starts), _ABREAST):
            some = part(starts, first, min(_ABREAST, len(starts) - first))
            _walk_on(s, out, some, first)
            if out.grid.before:
                _walk_back(s, out, index_at(tracks), first, first + len(some))
        return True
    ids = as_ints(out.columns[IDS])
    for i in range(len(starts)):
        ids[i] = starts[i]
    for i in range(len(ids) if out.grid.padded else 0):
        as_flags(extra(out, VALID))[i] = ids[i] >= 0
        copied_ids(out)[i] = max(ids[i], s.oldest)
    return True


@kernel
def _start_of(out: Outputs, window: int) -> int:
    """The entry of a window's drawn step."""
    if out.inner == 1:
        return window * out.grid.width + out.grid.before
    return (window // out.inner * out.grid.width + out.grid.before) * out.inner + window % out.inner


@kernel
def _walk_on(s: State, out: Outputs, starts: Span[int], first: int) -> None:
    ids, copied, inner = as_ints(out.columns[IDS]), copied_ids(out), out.inner
    is_first, valid = as_flags(extra(out, IS_FIRST)), as_flags(extra(out, VALID))
    lengths, length, across = as_ints(extra(out, LENGTHS)), out.grid.width - out.grid.before, out.grid.across
    for w in range(len(starts)):
        ids[_start_of(out, first + w)] = starts[w]
        prefetch(s.rows, row_of(s, starts[w]) * s.row_size)
    for t in range(length):
        for w in range(first, first + len(starts)):
            at = _start_of(out, w) + t * inner
            id_, ahead, begins = ids[at], -1, False
            if id_ >= 0:
                header = header_of(s, row_of(s, id_))
                if header.step == 0 and t and not across:
                    ids[at] = id_ = -1
                else:
                    begins = header.step == 0
                    if header.next:
                        ahead = id_ + header.next
                        prefetch(s.rows, row_of(s, ahead) * s.row_size)
                    if len(lengths):
                        lengths[w] = t + 1
            valid[at], is_first[at] = id_ >= 0, begins
            copied[at] = id_ if id_ >= 0 else copied[at - inner]
            if t + 1 < length:
                ids[at + inner] = ahead


@kernel
def _walk_back(s: State, out: Outputs, tracks: Index, first: int, stop: int) -> None:
    ids, copied = as_ints(out.columns[IDS]), copied_ids(out)
    is_first, valid = as_flags(extra(out, IS_FIRST)), as_flags(extra(out, VALID))
    for back in range(1, out.grid.before + 1):
        for w in range(first, stop):
            at = _start_of(out, w) - back * out.inner
            copied[at] = copied[at + out.inner]
            row = row_of(s, copied[at])
            valid[at] = steps_before(tracks, row) > 0 and (out.grid.across or header_of(s, row).step > 0)
            ids[at], is_first[at] = -1, False
            if valid[at]:
                row = hop(s, tracks, row, -1)
                ids[at] = copied[at] = id_of(s, row)
                is_first[at] = header_of(s, row).step == 0
