"""Choose ids uniformly for samplers: among the newest rows, from given envs, or without repeats."""

from typing import Any

import numpy as np

from fastbuf._storage.layout import FAN_BITS, FAN_OUT
from fastbuf._storage.protocol import OWN_SEED, PICK_ATTEMPTS
from fastbuf._storage.structs import Index, Span, State, Tree
from fastbuf.arrays import Array
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import Intake, array_bytes, intake_at
from fastbuf.backends.cpu.lowering.intrinsics import as_ints, multiply_high, part, prefetch
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.rows import id_of, row_of, state_at
from fastbuf.backends.cpu.sampling import random_bits, split_mix
from fastbuf.backends.cpu.tracks import hop, keeps_pace, likely_row, row_at
from fastbuf.backends.cpu.tree import descend

# In place of the draw that found nothing.
PICKED = -1
_LEAD = 32


def pick(state: int, array: Object, starts: int, tracks: int, envs: Object, newest: int, seed: int) -> int:
    """Fill an array with ids among the `newest`, or of the env that the array `envs` has for each.

    With an index of `starts`, a row that starts no window is drawn again. After a few misses, a start is
    looked up by its rank, which is slower than a hit but takes no longer where starts are rare.
    """
    s, ids = state_at(state), as_ints(array_bytes(array, 8))
    seed = seed_of(s, seed)
    env, first = -1, max(s.oldest, s.count - newest)
    count = s.count - first
    if count and not envs and not starts:
        for i in range(len(ids)):
            ids[i] = first + multiply_high(split_mix(seed, i), count)
        return PICKED
    index = index_at(tracks)
    if envs and not starts:
        return _pick_from_envs(s, index, ids, as_ints(array_bytes(envs, 8)), seed)
    for i in range(len(ids)):
        if envs:
            env = as_ints(array_bytes(envs, 8))[i]
            first, count = index.gone[env] + 1, index.seen[env] - index.gone[env]
        bits, row = split_mix(seed, i), -1
        for attempt in range(PICK_ATTEMPTS if count else 0):
            row = _row(
                s, index, env, first + multiply_high(split_mix(bits, attempt) if attempt else bits, count)
            )
            if not starts or index_at(starts).valid[row]:
                break
            row = -1
        if row < 0 and count:
            bits = split_mix(bits, PICK_ATTEMPTS)
            if env >= 0 and len(index.seen) > 1:
                row = _start_of_env(s, index_at(starts), index, env, bits)
            else:
                row = _start_among_newest(s, index_at(starts), count, bits)
        if row < 0:
            return i
        ids[i] = id_of(s, row)
    return PICKED


@kernel
def _start_among_newest(s: State, starts: Index, count: int, bits: Any) -> int:
    """The row of a uniform start among so many of the newest rows, or -1 if they have none."""
    before, found = starts_between(s, starts, s.count - count, s.count)
    return start_at_rank(starts, before + multiply_high(bits, found)) if found else -1


@kernel
def starts_between(s: State, starts: Index, first: int, stop: int) -> tuple[int, int]:
    """Of the starts in a range of held ids: the rank that the first has among all rows, and their number."""
    tree, first, last = starts.tree, row_of(s, first), row_of(s, stop - 1)
    before, wrapped = _starts_before(tree, first), int(tree.sums[0]) * (last < first)
    return before, _starts_before(tree, last) + starts.valid[last] - before + wrapped


@kernel
def start_at_rank(starts: Index, rank: int) -> int:
    """Its row. Ranks go round the ring."""
    tree, node = starts.tree, 0
    rank %= int(tree.sums[0])
    for level in range(1, len(tree.starts)):
        node *= FAN_OUT
        while rank >= tree.sums[tree.starts[level] + node]:
            rank -= int(tree.sums[tree.starts[level] + node])
            node += 1
    return node


@kernel
def _starts_before(tree: Tree, node: int) -> int:
    """How many rows below this one start a window."""
    count = 0.0
    for level in range(len(tree.starts) - 1, 0, -1):
        for elder in range(node - node % FAN_OUT, node):
            count += tree.sums[tree.starts[level] + elder]
        node >>= FAN_BITS
    return int(count)


@kernel
def _start_of_env(s: State, starts: Index, tracks: Index, env: int, bits: Any) -> int:
    """The row of a uniform start of one of several envs, or -1. It searches for the step that ends it."""
    first, high, before, found = tracks.gone[env] + 1, tracks.seen[env], 0, 0
    low = first + starts.width - 2  # only steps above this end one
    if low < high:
        before = starts.tally[_row(s, tracks, env, low + 1)] - starts.valid[_row(s, tracks, env, first)]
        found = (starts.tally[_row(s, tracks, env, high)] - before) & 0xFFFFFFFF
    # The tally leaves out the newest steps, which only a termination makes starts.
    untallied, count = range(max(first, high - starts.width + 2), high + 1), found
    for place in untallied:
        count += starts.valid[_row(s, tracks, env, place)]
    if count == 0:
        return -1
    rank = multiply_high(bits, count)
    if rank >= found:
        for place in untallied:
            found += starts.valid[_row(s, tracks, env, place)]
            if found > rank:
                return _row(s, tracks, env, place)
    while high - low > 1:
        middle = (low + high) >> 1
        if (starts.tally[_row(s, tracks, env, middle)] - before) & 0xFFFFFFFF > rank:
            high = middle
        else:
            low = middle
    return _row(s, tracks, env, high - (starts.width - 1))


@kernel
def seed_of(s: State, seed: int) -> int:
    return int(np.int64(random_bits(s, 0))) if seed == OWN_SEED else seed


@kernel
def _pick_from_envs(s: State, index: Index, ids: Span[int], envs: Span[int], seed: int) -> int:
    """Ask for where each step lies if the envs have kept pace, and look there some draws later."""
    paced = keeps_pace(s, index)
    for i in range(len(ids) + _LEAD * (not paced)):
        if i < len(ids):
            count = index.seen[envs[i]] - index.gone[envs[i]]
            if count == 0:
                return i
            ids[i] = multiply_high(split_mix(seed, i), count) + 1 - count  # steps from its newest
            if paced:
                ids[i] = s.heads[envs[i]].newest + ids[i] * len(index.seen)
                continue
            prefetch(index.tracks, likely_row(s, index, row_of(s, s.heads[envs[i]].newest), ids[i]))
        if i >= _LEAD:
            newest = row_of(s, s.heads[envs[i - _LEAD]].newest)
            ids[i - _LEAD] = id_of(s, hop(s, index, newest, ids[i - _LEAD]))
    return PICKED


@kernel
def _row(s: State, tracks: Index, env: int, place: int) -> int:
    """That of a place among an env's steps, or for env -1 that of an id."""
    return row_of(s, place) if env < 0 else row_at(s, tracks, place << tracks.env_bits | env)


def pick_ranks(
    state: int, intake: int, array: Object, starts: int, group: int, table: Object, seed: int
) -> int:
    """Fill an array with held ids, or those of `starts`. With a `table`, none comes twice in a `group`."""
    s, ids = state_at(state), as_ints(array_bytes(array, 8))
    seed = seed_of(s, seed)
    count = int(index_at(starts).tree.sums[0]) if starts else s.count - s.oldest
    if count < (group if table else 1):
        return 0
    for first in range(0, len(ids), group):
        ranks = part(ids, first, group)
        if table:
            shuffle_in(ranks, count, as_ints(array_bytes(table, 8)), split_mix(seed, first // group))
        else:
            for i in range(group):
                ranks[i] = multiply_high(split_mix(seed, first + i), count)
    if starts:
        _find_starts(s, intake_at(intake), index_at(starts), ids)
    else:
        for i in range(len(ids)):
            ids[i] += s.oldest
    return PICKED


def shuffle_table(group: int) -> Array:
    """The hash table that `shuffle_in` needs for so many ranks."""
    return np.empty(4 << (group - 1).bit_length(), np.int64)


@kernel
def shuffle_in(ranks: Span[int], count: int, table: Span[int], seed: int) -> None:
    """The first steps of a Fisher-Yates shuffle of `range(count)`. A hash table has the items that moved."""
    for slot in range(len(table)):
        table[slot] = 0
    for i in range(len(ranks)):
        other = i + multiply_high(split_mix(seed, i), count - i)
        own, slot = table[_slot(table, i)], _slot(table, other)
        ranks[i] = table[slot] & 0xFFFFFFFF if table[slot] else other
        table[slot] = (other + 1) << 32 | (own & 0xFFFFFFFF if own else i)


@kernel
def _slot(table: Span[int], place: int) -> int:
    slot = place & (len(table) - 1)
    while table[slot] and table[slot] >> 32 != place + 1:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def _find_starts(s: State, intake: Intake, index: Index, ranks: Span[int]) -> None:
    """Put ids in place of ranks among the starts, each of which has mass 1."""
    for first in range(0, len(ranks), len(intake.numbers)):
        rows = part(ranks, first, min(len(intake.numbers), len(ranks) - first))
        for i in range(len(rows)):
            intake.numbers[i] = rows[i]
        descend(index.tree, intake.numbers, rows)
        for i in range(len(rows)):
            rows[i] = id_of(s, rows[i])
