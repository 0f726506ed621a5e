"""Shuffle the rows of a mix's parts into one batch.

Plain transitions are gathered straight into their places. Other batches are joined afterwards.
"""

import numpy as np

from fastbuf._storage.layout import IDS, PART, WEIGHT
from fastbuf._storage.structs import Span
from fastbuf.arrays import Array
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
from fastbuf.backends.cpu.lowering.jit import Object, compiled, kernel
from fastbuf.backends.cpu.outputs import extra, outputs_at, point_columns
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import state_at
from fastbuf.backends.cpu.sampling import count_draws, draw, split_mix

# The arrays in the tuple of a plan. ROOM has an integer for each row of one call.
COUNTS, COLUMNS, ROOM = range(3)
_ALL_MEMORY = 2**63 - 1
_BASE = 64  # all memory is counted from here, since LLVM takes nothing to lie beyond a null pointer


def shuffled(key: int, draws: int, stride: int, rows: int, group: int) -> Array:
    """Four integers for each row of a mixed batch. The first `rows` are their places, part by part.

    The rest is room for `draw_part`. `key` and `draws` are the generator of the first part, which uses
    `stride` numbers in a call. So each call of a shaped batch is shuffled as if it were made alone.
    """
    workspace = np.empty(4 * rows, np.int64)
    compiled(shuffle)(key, draws, stride, workspace, group)
    return workspace


def shuffle(key: int, draws: int, stride: int, workspace: Object, group: int) -> bool:
    """A Fisher-Yates shuffle of each call's places."""
    places = as_ints(array_bytes(workspace, 8))
    for first in range(0, len(places) // 4, group):
        seed = split_mix(~key, draws + first // group * stride)
        for i in range(first, first + group):
            places[i] = i
        for i in range(first, first + group):
            other = i + multiply_high(split_mix(seed, i - first), first + group - i)
            places[i], places[other] = places[other], places[i]
    return True


def draw_part(
    state: int,
    intake: int,
    outputs: int,
    arrays: Object,
    workspace: Object,
    group: int,
    first: int,
    count: int,
    source: int,
    parts: int,
    beta: float,
) -> bool:
    """Draw and count the rows of part `source`, which are `count` from `first` on in each call."""
    s, out, words = state_at(state), outputs_at(outputs), as_ints(array_bytes(workspace, 8))
    point_columns(out, arrays)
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


def join(outputs: int, arrays: Object, parts: Object, plan: Object, shuffle: Object) -> bool:
    """Put each row in its place, which the array `shuffle` has.

    `parts` has each part's tuple of arrays. COUNTS has their rows in one call. COLUMNS has, for each column
    of the result, its array in each part, or -1 for zeros, or -2 if the result has no use for the column.
    """
    out, places = outputs_at(outputs), as_ints(array_bytes(shuffle, 8))
    counts, columns = (
        as_ints(array_bytes(tuple_items(plan)[COUNTS], 8)),
        as_ints(array_bytes(tuple_items(plan)[COLUMNS], 8)),
    )
    rows = as_ints(array_bytes(tuple_items(plan)[ROOM], 8))
    point_columns(out, arrays)
    group, count, sources = len(rows), len(counts), as_ints(extra(out, PART))
    for call in range(len(places) // group):
        own, at = part(sources, call * group, group), call * group
        for number in range(count):
            for i in range(counts[number]):
                place = places[at] - call * group
                own[place], rows[place] = number, call * counts[number] + i
                at += 1
        for column in range(len(out.columns)):
            size = len(out.columns[column]) // len(places)
            if size and columns[column * count] != -2:
                target = part(out.columns[column], call * group * size, group * size)
                _copy_column(target, size, own, rows, parts, part(columns, column * count, count))

    ids = as_ints(out.columns[IDS])
    for i in range(len(places)):
        for at in range(i * out.grid.width, (i + 1) * out.grid.width):
            ids[at] = ids[at] * count + sources[i] if ids[at] >= 0 else -1
    return True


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
