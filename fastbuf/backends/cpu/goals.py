"""Give each draw a goal: its own observation, a later one of its episode, or any."""

import math

from fastbuf._storage.layout import FIRST_GOAL, GOAL_IDS, GOAL_STEPS
from fastbuf.backends.cpu.gather import copy_obs
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.lowering.intrinsics import as_ints, multiply_high, part, prefetch
from fastbuf.backends.cpu.outputs import aim, copied_ids, extra, outputs_at
from fastbuf.backends.cpu.rows import HEADER_SIZE, id_of, prefetch_row, row_of, state_at
from fastbuf.backends.cpu.sampling import random_bits, random_fraction
from fastbuf.backends.cpu.tracks import hop, likely_row, steps_after

# Each stage asks for what the next will read, for this many draws.
_ABREAST = 32


def put_goals(
    state: int,
    outputs: int,
    arrays: int,
    tracks: int,
    group: int,
    current: float,
    future: float,
    discount: float,
) -> bool:
    """For ids that were placed, before their draws are counted. See `GoalRule`."""
    s, out, index = state_at(state), outputs_at(outputs), index_at(tracks)
    aim(out, arrays)
    ids, goals, steps = copied_ids(out), as_ints(extra(out, GOAL_IDS)), as_ints(extra(out, GOAL_STEPS))
    rate, obs_end = math.log(discount) if discount > 0.0 else -math.inf, HEADER_SIZE
    for k in range(len(s.obs)):
        obs_end = max(obs_end, s.obs[k].offset + s.obs[k].frame)

    for stage in range(-3 * _ABREAST, len(ids), _ABREAST):
        for i in range(max(stage + 3 * _ABREAST, 0), min(stage + 4 * _ABREAST, len(ids))):
            prefetch(index.tracks, row_of(s, ids[i]))
        for i in range(max(stage + 2 * _ABREAST, 0), min(stage + 3 * _ABREAST, len(ids))):
            number = i + (2 * (i // group) + 1) * group if group < len(ids) else i + group
            kind, row = random_fraction(s, number), row_of(s, ids[i])
            steps[i] = 0
            if kind >= future:
                steps[i] = -1
                row = row_of(s, s.oldest + multiply_high(random_bits(s, number + group), s.count - s.oldest))
            elif kind >= current:
                later = steps_after(index, row)
                if discount < 0.0:
                    steps[i] = 1 + multiply_high(random_bits(s, number + group), later + 1)
                else:
                    steps[i] = 1 + int(min(math.log(1.0 - random_fraction(s, number + group)) / rate, later))
                prefetch(index.tracks, likely_row(s, index, row, steps[i] - 1))
            goals[i] = row
        for i in range(max(stage + _ABREAST, 0), min(stage + 2 * _ABREAST, len(ids))):
            if steps[i] > 0:
                goals[i] = hop(s, index, goals[i], steps[i] - 1)
                prefetch_row(s, goals[i], HEADER_SIZE)
            prefetch_row(s, likely_row(s, index, goals[i], steps[i] > 0), obs_end)
        for i in range(max(stage, 0), min(stage + _ABREAST, len(ids))):
            for k in range(len(s.obs)):
                leaf = s.obs[k]
                copy_obs(
                    s,
                    leaf,
                    goals[i],
                    steps[i] > 0,
                    part(extra(out, FIRST_GOAL + k), i * leaf.size, leaf.size),
                )
            goals[i] = id_of(s, goals[i])
    return True
