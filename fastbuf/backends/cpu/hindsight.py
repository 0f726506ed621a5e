"""Choose new goals for a batch, and put in the rewards that they earn."""

from fastbuf._storage.layout import DISCOUNT, IDS, REWARD, STEPS, TERMINATED, TRUNCATED, WEIGHT
from fastbuf._storage.structs import Jump, Span, State
from fastbuf.backends.cpu.gather import copy_obs
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import array_bytes, intake_at, read_outputs, tuple_items
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_flags,
    as_float32s,
    as_ints,
    copy,
    multiply_high,
    part,
    prefetch,
)
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.rows import header_of, prefetch_row, row_after, row_of, state_at
from fastbuf.backends.cpu.sampling import count_draws, draw, random_bits, random_fraction

# The arrays in the tuple of a relabeling: a row for each draw, or for each step of its n-step window.
GOAL_ROWS, ACHIEVED, DESIRED, REWARDS, ENDINGS = range(5)
_NO_LIMIT = 2**62


def choose_goals(
    state: int,
    intake: int,
    arrays: int,
    work: int,
    address: int,
    leaf: int,
    ratio: float,
    final: bool,
    beta: float,
) -> bool:
    """Draw a batch's ids and goals, and copy out what the caller's functions need. Counts no draw yet."""
    s, outputs, jumps = state_at(state), intake_at(intake).outputs, index_at(address).jumps
    read_outputs(intake_at(intake), arrays)
    ids, limits = as_ints(outputs[IDS]), as_ints(outputs[STEPS])
    if not draw(s, intake_at(intake), s.tree, ids, as_float32s(outputs[WEIGHT]), beta):
        return False
    relabeled = as_flags(array_bytes(tuple_items(arrays)[len(outputs)], 1))
    goals = as_ints(array_bytes(tuple_items(work)[GOAL_ROWS], 8))
    for i in range(len(ids)):
        relabeled[i] = random_fraction(s, len(ids) + i) < ratio
        goals[i] = row_of(s, ids[i])
        limits[i] = _NO_LIMIT
    _advance(s, jumps, goals, limits)
    if not final:
        for i in range(len(ids)):
            goals[i] = row_of(s, ids[i])
            limits[i] = multiply_high(random_bits(s, 2 * len(ids) + i), _NO_LIMIT - limits[i] + 1)
        _advance(s, jumps, goals, limits)

    goal = s.obs[leaf]
    achieved, desired = (
        array_bytes(tuple_items(work)[ACHIEVED], 1),
        array_bytes(tuple_items(work)[DESIRED], 1),
    )
    n_step = len(achieved) // (len(ids) * goal.size)
    for ahead in range(2):  # each row, then the one with its next_obs
        for i in range(len(ids)):
            for row in (row_of(s, ids[i]), goals[i]):
                prefetch_row(s, row_after(s, row, jumps[row].near * ahead), goal.offset + goal.frame)
    for i in range(len(ids)):
        row = row_of(s, ids[i])
        for at in range(i * n_step * goal.size, (i + 1) * n_step * goal.size, goal.size):
            copy_obs(s, goal, row, True, part(achieved, at, goal.size))
            copy_obs(s, goal, goals[i], True, part(desired, at, goal.size))
            row = row_after(s, row, jumps[row].near)  # a short window repeats its last step
    return True


@kernel
def _advance(s: State, jumps: Span[Jump], rows: Span[int], limits: Span[int]) -> None:
    """Move each row on by its limit, or to its episode's last step, and take the steps off the limit.

    All take a jump before any takes the next, so that their cache misses overlap.
    """
    moved = 1
    while moved:
        moved = 0
        for i in range(len(rows)):
            jump = jumps[rows[i]]
            # By arithmetic, since no branch here could be predicted.
            far = (jump.far != 0) & (jump.steps <= limits[i])
            near = (not far) & (jump.near != 0) & (limits[i] > 0)
            rows[i] = row_after(s, rows[i], far * jump.far + near * jump.near)
            limits[i] -= far * jump.steps + near
            moved |= far | near
            prefetch(jumps, rows[i])


def relabel(
    state: int, intake: int, arrays: int, work: int, achieved: int, desired: int, gamma: float
) -> bool:
    """Change the relabeled rows of a gathered batch, and count its draws."""
    s, outputs = state_at(state), intake_at(intake).outputs
    read_outputs(intake_at(intake), arrays)
    ids, relabeled = as_ints(outputs[IDS]), as_flags(array_bytes(tuple_items(arrays)[len(outputs)], 1))
    goals = as_ints(array_bytes(tuple_items(work)[GOAL_ROWS], 8))
    rewards = as_float32s(array_bytes(tuple_items(work)[REWARDS], 4))
    endings = as_flags(array_bytes(tuple_items(work)[ENDINGS], 1))  # empty if the stored flags stand
    n_step, goal = len(rewards) // len(ids), s.obs[desired]
    for i in range(len(ids)):
        if not relabeled[i]:
            continue
        row, first, stored_steps = row_of(s, ids[i]), i * n_step, as_ints(outputs[STEPS])[i]
        reward, discount, steps = rewards[first], gamma, 1
        while steps < stored_steps and not (len(endings) and endings[first + steps - 1]):
            row = row_after(s, row, header_of(s, row).next)
            reward += discount * rewards[first + steps]
            discount *= gamma
            steps += 1
        terminated = endings[first + steps - 1] if len(endings) else header_of(s, row).terminated
        as_float32s(outputs[REWARD])[i] = reward
        as_float32s(outputs[DISCOUNT])[i] = 0.0 if terminated else discount
        as_ints(outputs[STEPS])[i] = steps
        as_flags(outputs[TERMINATED])[i] = terminated
        as_flags(outputs[TRUNCATED])[i] = header_of(s, row).truncated
        for k in range(len(s.obs) if steps < stored_steps else 0):
            leaf = s.obs[k]
            copy_obs(s, leaf, row, True, part(outputs[leaf.next_column], i * leaf.size, leaf.size))
        target = part(outputs[goal.column], i * goal.size, goal.size)
        copy_obs(s, s.obs[achieved], goals[i], True, target)
        copy(part(outputs[goal.next_column], i * goal.size, goal.size), target)
    count_draws(s, len(ids), 3 * len(ids))
    return True
