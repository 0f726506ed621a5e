"""Give each draw a goal: its own observation, a later one of its episode, or any."""

import math

from fastbuf._storage.derived import FIRST_GOAL, GOAL_IDS, GOAL_STEPS
from fastbuf.backends.cpu.gather import copy_obs
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.intrinsics import (
    BLOCK,
    as_ints,
    block_of_ints,
    copy,
    multiply_high,
    part,
    prefetch,
)
from fastbuf.backends.cpu.lowering.jit import Object
from fastbuf.backends.cpu.outputs import extra, outputs_at, point_columns
from fastbuf.backends.cpu.rows import HEADER_SIZE, id_of, prefetch_row, row_bytes, row_of, state_at
from fastbuf.backends.cpu.sampling import random_bits, random_fraction
from fastbuf.backends.cpu.tracks import ends_on_placeholder, hop, keeps_pace, likely_row, steps_after

# Each of four stages asks for what the next will read, this many draws before it does.
_LEAD = BLOCK


def put_goals(
    state: int,
    outputs: int,
    arrays: Object,
    chosen: Object,
    tracks: int,
    group: int,
    current: float,
    future: float,
    discount: float,
) -> bool:
    """For an array of `chosen` ids, before their draws are counted. See `GoalRule`."""
    s, out, index = state_at(state), outputs_at(outputs), index_at(tracks)
    point_columns(out, arrays)
    ids = as_ints(array_bytes(chosen, 8))
    goals, steps = as_ints(extra(out, GOAL_IDS)), as_ints(extra(out, GOAL_STEPS))
    rate, obs_end = math.log(discount) if discount > 0.0 else -math.inf, HEADER_SIZE
    for k in range(len(s.obs)):
        obs_end = max(obs_end, s.obs[k].offset + s.obs[k].frame)

    rows, afters = block_of_ints(), block_of_ints()  # where the goals lie, in a circle of the latest draws
    for i in range(len(ids) + 3 * _LEAD):
        at = i - 3 * _LEAD
        if at >= 0:
            for k in range(len(s.obs)):
                leaf = s.obs[k]
                target = part(extra(out, FIRST_GOAL + k), at * leaf.size, leaf.size)
                row, after = rows[at & (BLOCK - 1)], afters[at & (BLOCK - 1)] != 0
                if s.stacked or after:
                    copy_obs(s, leaf, row, after, target)
                else:
                    copy(target, part(row_bytes(s, row), leaf.offset, leaf.size))
        at = i - 2 * _LEAD
        if 0 <= at < len(ids):
            row = own = goals[at]
            after = steps[at] > 0
            if after:
                row = hop(s, index, own, steps[at] - 1)
            goals[at] = id_of(s, row)
            if after and steps[at] <= steps_after(index, own):  # so it is the next step's obs
                row, after = hop(s, index, row, 1), False
            rows[at & (BLOCK - 1)], afters[at & (BLOCK - 1)] = row, after
            prefetch_row(s, row, obs_end)
        at = i - _LEAD
        if 0 <= at < len(ids):
            number = at + (2 * (at // group) + 1) * group if group < len(ids) else at + group
            kind, row = random_fraction(s, number), row_of(s, ids[at])
            steps[at] = 0
            if kind >= future:
                steps[at] = -1
                row = row_of(s, s.oldest + multiply_high(random_bits(s, number + group), s.count - s.oldest))
            elif kind >= current:
                later = steps_after(index, row) - ends_on_placeholder(s, index, row)  # -1 gives its own obs
                if discount < 0.0:
                    steps[at] = min(1 + multiply_high(random_bits(s, number + group), later + 1), later + 1)
                else:
                    steps[at] = 1 + int(min(math.log(1.0 - random_fraction(s, number + group)) / rate, later))
                for ahead in range(steps[at] - 1, steps[at] + 1 if not keeps_pace(s, index) else 0):
                    prefetch(index.tracks, likely_row(s, index, row, ahead))
            goals[at] = row
        if i < len(ids):
            prefetch(index.tracks, row_of(s, ids[i]))
    return True
