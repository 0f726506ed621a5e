"""Put chosen ids into a batch, and follow their links if it is one of windows."""

from fastbuf._storage.derived import IS_FIRST, LENGTHS, VALID
from fastbuf._storage.layout import IDS, WEIGHT
from fastbuf._storage.structs import Grid, Index, Span, State
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.intrinsics import (
    BLOCK,
    as_flags,
    as_float32s,
    as_ints,
    block_of_ints,
    copy,
    part,
    prefetch,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.outputs import Outputs, copied_ids, extra, first_entry, outputs_at, point_columns
from fastbuf.backends.cpu.rows import (
    HEADER_SIZE,
    following,
    header_at,
    header_of,
    id_of,
    prefetch_bytes,
    prefetch_row,
    row_of,
    state_at,
)
from fastbuf.backends.cpu.tracks import hop, steps_before

# In place of the draw whose id cannot be read.
ACCEPTED = -1
# This many windows take a step before any takes the next, so that their cache misses overlap.
_ABREAST = BLOCK
_SMALL_ROW_BYTES = 256


def check(state: int, outputs: int, array: Object) -> int:
    """Whether a batch can be read at these ids."""
    s, grid, ids = state_at(state), outputs_at(outputs).grid, as_ints(array_bytes(array, 8))
    for i in range(len(ids)):
        if not s.oldest <= ids[i] < s.count and (ids[i] != -1 or grid.windows or not grid.padded):
            return i
    for i in range(len(ids) if grid.steps > 1 or grid.stride > 1 else 0):
        if not _is_start(s, grid, row_of(s, ids[i])):
            return i
    return ACCEPTED


@kernel
def _is_start(s: State, grid: Grid, row: int) -> bool:
    if header_of(s, row).step % grid.stride:
        return False
    for _ in range(grid.steps - 1):
        later = following(s, row, grid.across)
        if later < 0:
            return grid.absorbs and header_of(s, row).terminated
        row = later
    return True


def place_rows(state: int, outputs: int, arrays: Object, chosen: Object) -> bool:
    """`check` and `place` for plain rows with weights of 1. False if an id is not held."""
    s, out, given = state_at(state), outputs_at(outputs), as_ints(array_bytes(chosen, 8))
    for i in range(len(given)):
        if not s.oldest <= given[i] < s.count:
            return False
    point_columns(out, arrays)
    ids, weights = as_ints(out.columns[IDS]), as_float32s(out.columns[WEIGHT])
    for i in range(len(given)):
        ids[i], weights[i] = given[i], 1.0
    return True


def place(
    state: int, outputs: int, arrays: Object, chosen: Object, weights: Object, tracks: int, inner: int
) -> bool:
    """`chosen` and `weights` are arrays, or None for weights of 1. `tracks` is needed for earlier steps."""
    s, out, starts = state_at(state), outputs_at(outputs), as_ints(array_bytes(chosen, 8))
    point_columns(out, arrays)
    out.inner = inner
    if weights:
        copy(out.columns[WEIGHT], array_bytes(weights, 4))
    else:
        for i in range(len(starts)):
            as_float32s(out.columns[WEIGHT])[i] = 1.0
    if out.grid.windows:
        for first in range(0, len(starts), _ABREAST):
            some = part(starts, first, min(_ABREAST, len(starts) - first))
            if len(s.heads) == 1 and not out.grid.across:
                _count_on(s, out, some, first)
            else:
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
    return first_entry(out, window, out.grid.width) + out.grid.before * out.inner


@kernel
def _count_on(s: State, out: Outputs, starts: Span[int], first: int) -> None:
    """`_walk_on` within the episodes of a single env, whose steps lie side by side and need no walk."""
    ids, copied, inner = as_ints(out.columns[IDS]), copied_ids(out), out.inner
    is_first, valid = as_flags(extra(out, IS_FIRST)), as_flags(extra(out, VALID))
    length, lengths = out.grid.width - out.grid.before, as_ints(extra(out, LENGTHS))
    for w in range(len(starts)):
        prefetch_row(s, row_of(s, starts[w]), HEADER_SIZE)
        prefetch_row(s, row_of(s, min(starts[w] + length, s.count) - 1), HEADER_SIZE)
    for w in range(len(starts)):
        start, entry = starts[w], _start_of(out, first + w)
        last = min(start + length, s.count) - 1
        while header_of(s, row_of(s, last)).step < last - start:  # it is in a later episode
            last -= header_of(s, row_of(s, last)).step + 1
        for t in range(length):
            at, inside = entry + t * inner, start + t <= last
            ids[at], valid[at], is_first[at] = start + t if inside else -1, inside, False
            copied[at] = min(start + t, last)
        is_first[entry] = header_of(s, row_of(s, start)).step == 0
        if len(lengths):
            lengths[first + w] = last + 1 - start


@kernel
def _walk_on(s: State, out: Outputs, starts: Span[int], first: int) -> None:
    ring, row_size, capacity, origin = s.rows, s.row_size, s.capacity, s.origin
    ids, copied, inner = as_ints(out.columns[IDS]), copied_ids(out), out.inner
    is_first, valid = as_flags(extra(out, IS_FIRST)), as_flags(extra(out, VALID))
    length, across = out.grid.width - out.grid.before, out.grid.across
    wanted = row_size if row_size <= _SMALL_ROW_BYTES else 1  # the gather will want the rest
    entries, coming, counts = block_of_ints(), block_of_ints(), block_of_ints()
    for w in range(len(starts)):
        entries[w], coming[w], counts[w] = _start_of(out, first + w), starts[w], 0
        prefetch(ring, row_of(s, starts[w]) * row_size)
    for t in range(length):
        for w in range(len(starts)):
            at, id_, begins = entries[w] + t * inner, coming[w], False
            if id_ >= 0:
                row = id_ - origin
                row -= capacity * (row >= capacity)
                header = header_at(ring, row * row_size)
                begins, distance = header.step == 0, header.next
                if begins and t and not across:
                    id_, begins, distance = -1, False, 0
                coming[w] = id_ + distance if distance else -1
                if t + 1 < length:  # the links are mostly evenly spaced
                    prefetch(ring, (row + distance) * row_size)
                    prefetch_bytes(ring, (row + min(2, length - 1 - t) * distance) * row_size, wanted)
            ids[at], valid[at], is_first[at] = id_, id_ >= 0, begins
            copied[at] = id_ if id_ >= 0 else copied[at - inner]
            counts[w] += id_ >= 0
    lengths = as_ints(extra(out, LENGTHS))
    for w in range(len(starts) if len(lengths) else 0):
        lengths[first + w] = counts[w]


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
