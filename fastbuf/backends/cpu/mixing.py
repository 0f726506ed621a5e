"""Shuffle the slots of a mixed batch, and put rows into them."""

import math

import numpy as np

from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.derived import PART
from fastbuf._storage.layout import IDS, WEIGHT
from fastbuf._storage.protocol import Columns
from fastbuf.arrays import Array, Shape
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
)
from fastbuf.backends.cpu.lowering.jit import Object, compiled
from fastbuf.backends.cpu.outputs import extra, outputs_at, point_columns
from fastbuf.backends.cpu.paged.collating import references
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import state_at
from fastbuf.backends.cpu.sampling import count_draws, draw, split_mix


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
    source: int,
    first: int,
    count: int,
    parts: int,
    beta: float,
) -> int:
    """Draw, count and place the rows of a `Share`, and return how many they are."""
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
    return draws


def scatter(batch: BatchLayout, shape: Shape, arrays: Columns, slots: Array, rows: dict[int, Array]) -> None:
    """Copy the first rows of some columns, which never have time first, to these slots of a batch.

    Values of varying length are only referred to, so they must live until the batch is delivered.
    """
    inner = shape[-1] if shape and batch.window and batch.window.time_major else 1
    table: list[int] = []
    for column in rows:
        steps = batch.positions[column] if inner > 1 and batch.has_positions(column) else 1
        table += column, batch.fields[column].nbytes // steps, steps
    sources = tuple([references(column) if column.dtype == object else column for column in rows.values()])
    compiled(scatter_columns)(arrays, sources, np.array(table, np.int64), slots, math.prod(shape), inner)


def scatter_columns(
    arrays: Object, sources: Object, table: Object, places: Object, draws: int, inner: int
) -> bool:
    """For each source, `table` has its column, the bytes of one of its steps, and a row's steps."""
    words, slots = as_ints(array_bytes(table, 8)), as_ints(array_bytes(places, 8))
    entries, starts = block_of_ints(), block_of_ints()
    for k in range(len(words) // 3):
        size, steps = words[3 * k + 1], words[3 * k + 2]
        target = bytes_at(array_address(tuple_items(arrays)[words[3 * k]]), draws * steps * size)
        source = bytes_at(array_address(tuple_items(sources)[k]), len(slots) * steps * size)
        token = release_gil(len(source) > LONG_CALL_BYTES)
        for first in range(0, len(slots) if size else 0, BLOCK):
            some = part(starts, 0, min(BLOCK, len(slots) - first))
            for t in range(steps):
                for i in range(len(some)):
                    slot = slots[first + i]
                    entries[i] = slot if steps == 1 else (slot // inner * steps + t) * inner + slot % inner
                    some[i] = ((first + i) * steps + t) * size
                copy_each(target, entries, source, some, size)
        restore_gil(token)
    return True
