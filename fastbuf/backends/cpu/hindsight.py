"""Choose new goals for a batch, and put in the rewards that they earn."""

from fastbuf._storage.derived import RELABELED
from fastbuf._storage.layout import DISCOUNT, IDS, REWARD, STEPS, TERMINATED, TRUNCATED
from fastbuf.backends.cpu.gather import copy_obs
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes, tuple_items
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_flags,
    as_float32s,
    as_ints,
    multiply_high,
    part,
    prefetch,
)
from fastbuf.backends.cpu.lowering.jit import Object
from fastbuf.backends.cpu.outputs import extra, outputs_at, point_columns
from fastbuf.backends.cpu.rows import (
    following,
    has_next,
    header_of,
    is_truncated,
    prefetch_row,
    row_after,
    row_of,
    state_at,
)
from fastbuf.backends.cpu.sampling import random_bits, random_fraction
from fastbuf.backends.cpu.tracks import ends_on_placeholder, hop, likely_row, steps_after

# The arrays in the tuple of a relabeling: a row for each draw, or for each step of its n-step window.
STARTS, CHANGED, GOAL_ROWS, ACHIEVED, DESIRED, REWARDS, ENDINGS = range(7)


def choose_goals(
    state: int, work: Object, tracks: int, group: int, leaf: int, ratio: float, final: bool
) -> bool:
    """Choose the goals of some ids, and copy out what the caller's functions need."""
    s, index, arrays, goal = state_at(state), index_at(tracks), tuple_items(work), state_at(state).obs[leaf]
    ids, goals = as_ints(array_bytes(arrays[STARTS], 8)), as_ints(array_bytes(arrays[GOAL_ROWS], 8))
    achieved, desired = array_bytes(arrays[ACHIEVED], 1), array_bytes(arrays[DESIRED], 1)
    # Each loop asks for what the next will read.
    for i in range(len(ids)):
        prefetch(index.tracks, row_of(s, ids[i]))
    for i in range(len(ids)):
        number, row = i + (2 * (i // group) + 1) * group, row_of(s, ids[i])
        later = steps_after(index, row) - ends_on_placeholder(s, index, row)
        as_flags(array_bytes(arrays[CHANGED], 1))[i] = random_fraction(s, number) < ratio and later >= 0
        goals[i] = max(later, 0) if final else multiply_high(random_bits(s, number + group), later + 1)
        prefetch(index.tracks, likely_row(s, index, row, goals[i]))
    for i in range(len(ids)):
        goals[i] = hop(s, index, row_of(s, ids[i]), goals[i])
        for row in (row_of(s, ids[i]), goals[i]):
            prefetch_row(s, row, 1)
            prefetch_row(s, likely_row(s, index, row, 1), goal.offset + goal.frame)
    n_step = len(achieved) // (len(ids) * goal.size)
    for i in range(len(ids)):
        row = row_of(s, ids[i])
        for at in range(i * n_step * goal.size, (i + 1) * n_step * goal.size, goal.size):
            copy_obs(s, goal, row, True, part(achieved, at, goal.size))
            copy_obs(s, goal, goals[i], True, part(desired, at, goal.size))
            later = following(s, row, False)
            if later >= 0 and has_next(header_of(s, later)):  # a short window repeats its last step
                row = later
    return True


def relabel(
    state: int, address: int, arrays: Object, work: Object, achieved: int, desired: int, gamma: float
) -> bool:
    """Change the relabeled rows of a gathered batch."""
    s, out = state_at(state), outputs_at(address)
    point_columns(out, arrays)
    outputs, ids, relabeled = out.columns, as_ints(out.columns[IDS]), as_flags(extra(out, RELABELED))
    goals = as_ints(array_bytes(tuple_items(work)[GOAL_ROWS], 8))
    rewards = as_float32s(array_bytes(tuple_items(work)[REWARDS], 4))
    endings = as_flags(array_bytes(tuple_items(work)[ENDINGS], 1))  # empty if the stored flags stand
    n_step, goal = len(rewards) // len(ids), s.obs[desired]
    for i in range(len(ids)):
        relabeled[i] = as_flags(array_bytes(tuple_items(work)[CHANGED], 1))[i]
        if not relabeled[i]:
            continue
        row, first, stored_steps = row_of(s, ids[i]), i * n_step, as_ints(outputs[STEPS])[i]
        reward, discount, steps = rewards[first], gamma, 1
        while steps < stored_steps and not (len(endings) and endings[first + steps - 1]):
            later = row_after(s, row, header_of(s, row).next)
            if not has_next(header_of(s, later)):  # so what it achieved is not known
                break
            row = later
            reward += discount * rewards[first + steps]
            discount *= gamma
            steps += 1
        terminated = endings[first + steps - 1] if len(endings) else header_of(s, row).terminated
        as_float32s(outputs[REWARD])[i] = reward
        as_float32s(outputs[DISCOUNT])[i] = 0.0 if terminated else discount
        as_ints(outputs[STEPS])[i] = steps
        as_flags(outputs[TERMINATED])[i] = terminated
        as_flags(outputs[TRUNCATED])[i] = is_truncated(header_of(s, row))
        if len(outputs[s.has_next]):
            outputs[s.has_next][i] = True
        for k in range(len(s.obs) if steps < stored_steps else 0):
            leaf = s.obs[k]
            if len(outputs[leaf.next_column]):
                copy_obs(s, leaf, row, True, part(outputs[leaf.next_column], i * leaf.size, leaf.size))
        for column in (goal.column, goal.next_column):
            if len(outputs[column]):
                copy_obs(s, s.obs[achieved], goals[i], True, part(outputs[column], i * goal.size, goal.size))
    return True
