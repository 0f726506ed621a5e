"""Choose ids whose probability halves with every `half_life` rows of age. `decay.cu` does the same."""

import math
from typing import Any

from fastbuf._storage.protocol import DECAY_BANDS, PICK_ATTEMPTS
from fastbuf._storage.structs import Index, State
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.intrinsics import as_ints, multiply_high
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.picking import PICKED, seed_of, start_at_rank, starts_between
from fastbuf.backends.cpu.rows import id_of, row_of, state_at
from fastbuf.backends.cpu.sampling import fraction_of, split_mix


def pick_decayed(state: int, array: Object, starts: int, half_life: float, seed: int) -> int:
    """Ages are a geometric distribution that is cut off, so each is one logarithm.

    With an index of `starts`, ages count from the newest start, and a row that is no start is drawn again.
    """
    s, ids, index = state_at(state), as_ints(array_bytes(array, 8)), index_at(starts)
    seed, newest, rate = seed_of(s, seed), s.count - 1, math.log(2.0) / half_life
    if s.count == s.oldest or (starts and index.tree.sums[0] == 0):
        return 0
    if starts:
        before, found = starts_between(s, index, s.oldest, s.count)
        newest = id_of(s, start_at_rank(index, before + found - 1))
    span = math.expm1(-rate * (newest + 1 - s.oldest))
    for i in range(len(ids)):
        bits = split_mix(seed, i)
        for attempt in range(PICK_ATTEMPTS):
            age = -math.log1p(fraction_of(split_mix(bits, attempt)) * span) / rate
            ids[i] = newest - int(min(age, newest - s.oldest))
            if not starts or index.valid[row_of(s, ids[i])]:
                break
        else:
            ids[i] = _start_by_bands(s, index, newest, half_life, split_mix(bits, PICK_ATTEMPTS))
    return PICKED


@kernel
def _start_by_bands(s: State, starts: Index, newest: int, half_life: float, bits: Any) -> int:
    """Where starts are rare: draw a band of one half-life by its count of starts, and then one of those.

    That treats each as if it were the band's newest row, so at least half are then accepted.
    """
    width, rate = math.ceil(min(half_life, s.capacity)), math.log(2.0) / half_life
    while True:
        total, chosen, rank = 0.0, 0, 0
        for band in range(min(DECAY_BANDS, (newest - s.oldest) // width + 1)):
            top = newest - band * width
            before, found = starts_between(s, starts, max(top + 1 - width, s.oldest), top + 1)
            mass = found * math.exp(-rate * (band * width))
            total += mass
            if fraction_of(split_mix(bits, band)) * total < mass:
                chosen, rank = top, before + multiply_high(split_mix(bits, DECAY_BANDS), found)
        id_ = id_of(s, start_at_rank(starts, rank))
        if fraction_of(split_mix(bits, DECAY_BANDS + 1)) < math.exp(-rate * (chosen - id_)):
            return id_
        bits = split_mix(bits, DECAY_BANDS + 2)
