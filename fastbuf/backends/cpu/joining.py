"""Shuffle the rows of a mix's parts into one batch.

Plain transitions are gathered straight into their places. Other batches are joined afterwards.
"""

from fastbuf._storage.layout import IDS, PART, WEIGHT
from fastbuf._storage.structs import Span
from fastbuf.backends.cpu.intake import array_address, array_bytes, intake_at, tuple_items
from fastbuf.backends.cpu.lowering.intrinsics import (
    BLOCK,
    as_float32s,
    as_ints,
    block_of_ints,
    bytes_at,
    copy_each,
    multiply_high,
    part,
    release_gil,
    restore_gil,
    zero,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.outputs import aim, extra, outputs_at
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import state_at
from fastbuf.backends.cpu.sampling import count_draws, draw

# The arrays in the tuple of a plan. ROOM has three integers for each row of one call.
COUNTS, COLUMNS, ROOM = range(3)
_ALL_MEMORY = 2**63 - 1
_BASE = 64  # all memory is counted from here, since LLVM takes nothing to lie beyond a null pointer


def shuffle(random: Object, room: Object, group: int) -> bool:
    """Give each row its place, so that each call's rows are in the order of their `random` numbers.

    `room` has four integers for each row, the first of which become the places.
    """
    keys, words = as_ints(array_bytes(random, 8)), as_ints(array_bytes(room, 8))
    order, ends = part(words, len(keys), group), part(words, 2 * len(keys), group)
    for first in range(0, len(keys), group):
        _sort(part(keys, first, group), order, ends)
        for i in range(group):
            words[first + order[i]] = first + i
    return True


def draw_part(
    state: int,
    intake: int,
    outputs: int,
    arrays: Object,
    room: Object,
    group: int,
    first: int,
    count: int,
    source: int,
    parts: int,
    beta: float,
) -> bool:
    """Draw and count the rows of part `source`, which are `count` from `first` on in each call."""
    s, out, words = state_at(state), outputs_at(outputs), as_ints(array_bytes(room, 8))
    aim(out, arrays)
    rows = len(words) // 4
    draws = rows // group * count
    out.places, out.drawn = part(words, rows, draws), part(words, 2 * rows, draws)
    weights = part(as_float32s(part(words, 3 * rows, draws)), 0, draws)
    draw(s, intake_at(intake), s.tree, out.drawn, weights, count, 1, beta)
    count_draws(s, draws, count, 1)
    places, drawn, ids, sources = out.places, out.drawn, as_ints(out.columns[IDS]), as_ints(extra(out, PART))
    for call in range(rows // group):
        for i in range(call * count, (call + 1) * count):
            at = places[i] = words[call * (group - count) + first + i]
            ids[at], sources[at] = drawn[i] * parts + source, source
            as_float32s(out.columns[WEIGHT])[at] = weights[i]
    return True


def join(outputs: int, arrays: Object, parts: Object, plan: Object, random: Object) -> bool:
    """Each call's rows are put in the order of their `random` numbers.

    `parts` has each part's tuple of arrays. COUNTS has their rows in one call. COLUMNS has, for each column
    of the result, its array in each part, or -1 for zeros, or -2 if the result has no use for the column.
    """
    out, keys = outputs_at(outputs), as_ints(array_bytes(random, 8))
    counts, columns = (
        as_ints(array_bytes(tuple_items(plan)[COUNTS], 8)),
        as_ints(array_bytes(tuple_items(plan)[COLUMNS], 8)),
    )
    room = as_ints(array_bytes(tuple_items(plan)[ROOM], 8))
    aim(out, arrays)
    group, count, sources = len(room) // 3, len(counts), as_ints(extra(out, PART))
    rows, homes, bases = part(room, 0, group), part(room, group, group), part(room, 2 * group, group)
    for call in range(len(keys) // group):
        _sort(part(keys, call * group, group), rows, homes)
        at = 0
        for number in range(count):
            for i in range(counts[number]):
                homes[at], bases[at] = number, call * counts[number] + i
                at += 1
        own = part(sources, call * group, group)
        for i in range(group):
            own[i], rows[i] = homes[rows[i]], bases[rows[i]]
        for column in range(len(out.columns)):
            size = len(out.columns[column]) // len(keys)
            if size and columns[column * count] != -2:
                target = part(out.columns[column], call * group * size, group * size)
                _copy_column(target, size, own, rows, parts, part(columns, column * count, count))

    ids = as_ints(out.columns[IDS])
    for i in range(len(keys)):
        for at in range(i * out.grid.width, (i + 1) * out.grid.width):
            ids[at] = ids[at] * count + sources[i] if ids[at] >= 0 else -1
    return True


@kernel
def _sort(keys: Span[int], order: Span[int], ends: Span[int]) -> None:
    """Argsort unsigned numbers that are uniformly random: deal them into as many buckets, then tidy up."""
    for i in range(len(keys)):
        ends[i] = 0
    for i in range(len(keys)):
        ends[multiply_high(keys[i], len(keys))] += 1
    for i in range(1, len(keys)):
        ends[i] += ends[i - 1]
    for i in range(len(keys) - 1, -1, -1):
        bucket = multiply_high(keys[i], len(keys))
        ends[bucket] -= 1
        order[ends[bucket]] = i
    for i in range(1, len(keys)):
        item, at = order[i], i
        while at and keys[order[at - 1]] ^ ~_ALL_MEMORY > keys[item] ^ ~_ALL_MEMORY:
            order[at] = order[at - 1]
            at -= 1
        order[at] = item


@kernel
def _copy_column(
    target: Span[int], size: int, sources: Span[int], rows: Span[int], parts: int, columns: Span[int]
) -> None:
    for number in range(len(columns)):
        if columns[number] == -1:  # `relabeled`, which not all parts have
            zero(target)
            for i in range(len(rows)):
                if columns[sources[i]] >= 0:
                    target[i] = bytes_at(_address(parts, sources[i], columns), rows[i] + 1)[rows[i]]
            return
    entries, starts, memory = block_of_ints(), block_of_ints(), bytes_at(_BASE, _ALL_MEMORY)
    token = release_gil(len(target) > LONG_CALL_BYTES)
    for first in range(0, len(rows), BLOCK):
        some = part(starts, 0, min(BLOCK, len(rows) - first))
        for i in range(len(some)):
            entries[i] = first + i
            some[i] = _address(parts, sources[first + i], columns) + rows[first + i] * size - _BASE
        copy_each(target, entries, memory, some, size)
    restore_gil(token)


@kernel
def _address(parts: int, number: int, columns: Span[int]) -> int:
    return array_address(tuple_items(tuple_items(parts)[number])[columns[number]])
