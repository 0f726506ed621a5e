"""Copy the rows of a batch out of the ring, following links for n-step returns, next_obs and frames."""

from fastbuf._storage.layout import DISCOUNT, REWARD, STEPS, TERMINATED, TRUNCATED, WEIGHT
from fastbuf._storage.structs import Bytes, Leaf, Span, State
from fastbuf.backends.cpu.intake import intake_at
from fastbuf.backends.cpu.jobs import JOB_WORDS, claim, open_job, wait_for
from fastbuf.backends.cpu.lowering.intrinsics import (
    BLOCK,
    as_flags,
    as_float32s,
    as_ints,
    block_of_ints,
    copy,
    copy_each,
    ints_at,
    part,
    release_gil,
    restore_gil,
)
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.outputs import Outputs, aim, copied_ids, outputs_at
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import (
    HEADER_SIZE,
    head_obs,
    header_of,
    pool_entry,
    prefetch_row,
    row_after,
    row_bytes,
    row_of,
    state_at,
)
from fastbuf.backends.cpu.sampling import count_draws, draw

# What a call of `fill` does: draw ids, take those that were placed in the batch, or share another's copying.
DRAW, PLACED, HELP = range(3)

# Larger rows go one by one, so that a stack's frames are still in the cache for its next_obs.
_LARGE_ROW_BYTES = 4096
_MAX_HOPS = 5


def fill(
    state: int,
    intake: int,
    outputs: int,
    arrays: int,
    task: int,
    group: int,
    n_step: int,
    gamma: float,
    beta: float,
    job_address: int,
) -> bool:
    """Fill a tuple of arrays, and count its draws unless `group` is 0. False if there is nothing to draw."""
    s, out, job = state_at(state), outputs_at(outputs), ints_at(job_address, JOB_WORDS)
    if task != HELP:
        aim(out, arrays)
        ids, weights = copied_ids(out), as_float32s(out.columns[WEIGHT])
        if task == DRAW and not draw(s, intake_at(intake), s.tree, ids, weights, group, 1, beta):
            return False
        if group:
            count_draws(s, len(weights), group, out.grid.numbers)
        size = bytes_of(out)
        if size < LONG_CALL_BYTES or job_address == 0:
            token = release_gil(size >= LONG_CALL_BYTES)
            _gather(s, out.columns, ids, 0, len(ids), n_step, gamma)
            restore_gil(token)
            return True
        open_job(job, len(ids), size)

    token = release_gil(True)
    first, stop = claim(job, 0)
    while first < stop:
        _gather(s, out.columns, copied_ids(out), first, stop, n_step, gamma)
        first, stop = claim(job, stop - first)
    if task != HELP:
        wait_for(job)
    restore_gil(token)
    return True


@kernel
def bytes_of(out: Outputs) -> int:
    size = 0
    for column in range(len(out.columns)):
        size += len(out.columns[column])
    return size


@kernel
def _gather(
    s: State, outputs: Span[Bytes], ids: Span[int], first: int, stop: int, n_step: int, gamma: float
) -> None:
    """Copy draws `first` to `stop`, a block at a time.

    Memory is what a gather waits for. So while one block is copied, the rows of a later one are asked for,
    and for each block in between the next link is followed, from a row that has had time to arrive.
    """
    linked = len(s.obs) > 0
    scouts = as_ints(outputs[STEPS])  # until a draw is copied: the furthest row that was asked for
    hops = min(n_step, _MAX_HOPS) if linked else 0
    own_end = obs_end = HEADER_SIZE if linked else 1  # how much is wanted of a row, and of its successor
    for k in range(len(s.obs)):
        end = s.obs[k].offset + s.obs[k].frame
        own_end = max(own_end, end if len(outputs[s.obs[k].column]) else 0)
        obs_end = max(obs_end, end if len(outputs[s.obs[k].next_column]) else 0)
    for k in range(len(s.plain)):
        own_end = max(own_end, s.plain[k].offset + s.plain[k].size if len(outputs[s.plain[k].column]) else 0)
    size = 1 if max(own_end, obs_end) > _LARGE_ROW_BYTES else BLOCK

    for start in range(first - (hops + 1) * size, stop, size):
        for hop in range(hops + 1):
            ahead = start + (hops + 1 - hop) * size
            wanted = own_end if hop == 0 else obs_end if hop == hops else HEADER_SIZE
            for i in range(max(ahead, first), min(ahead + size, stop)):
                row = row_after(s, scouts[i], header_of(s, scouts[i]).next) if hop else row_of(s, ids[i])
                if linked:
                    scouts[i] = row
                prefetch_row(s, row, wanted)
        if start >= first:
            _copy_block(s, outputs, ids, start, min(size, stop - start), n_step, gamma)


@kernel
def _copy_block(
    s: State, outputs: Span[Bytes], ids: Span[int], first: int, count: int, n_step: int, gamma: float
) -> None:
    """Copy a leaf at a time, so that each loop is a few instructions."""
    starts, next_starts, lasts = (
        part(block_of_ints(), 0, count),
        part(block_of_ints(), 0, count),
        block_of_ints(),
    )
    irregular = s.stacked  # whether an observation lies anywhere but whole in its row
    for j in range(count):
        row = row_of(s, ids[first + j])
        starts[j] = row * s.row_size
        if len(s.obs):
            lasts[j] = row = _fold_steps(s, outputs, first + j, row, n_step, gamma)
            following = row_after(s, row, header_of(s, row).next)
            next_starts[j] = following * s.row_size
            irregular |= following == row or header_of(s, following).broke

    for k in range(len(s.plain)):
        _copy_leaf(s, s.plain[k], outputs[s.plain[k].column], first, starts)
    for k in range(len(s.obs)):
        leaf = s.obs[k]
        for after in (False, True):
            output = outputs[leaf.next_column if after else leaf.column]
            if not irregular:
                _copy_leaf(s, leaf, output, first, next_starts if after else starts)
            elif len(output):
                for j in range(count):
                    row = lasts[j] if after else row_of(s, ids[first + j])
                    copy_obs(s, leaf, row, after, part(output, (first + j) * leaf.size, leaf.size))


@kernel
def _copy_leaf(s: State, leaf: Leaf, output: Bytes, first: int, starts: Span[int]) -> None:
    if len(output):  # or the caller does not want it
        source = part(s.rows, leaf.offset, len(s.rows) - leaf.offset)
        copy_each(part(output, first * leaf.size, len(starts) * leaf.size), source, starts, leaf.size)


@inlined
def _fold_steps(s: State, outputs: Span[Bytes], i: int, row: int, n_step: int, gamma: float) -> int:
    """Write the n-step return from `row`, and return the row of its last step."""
    row, reward, discount, steps = n_step_return(s, row, n_step, gamma)
    as_float32s(outputs[REWARD])[i] = reward
    as_float32s(outputs[DISCOUNT])[i] = discount
    as_ints(outputs[STEPS])[i] = steps
    as_flags(outputs[TERMINATED])[i] = header_of(s, row).terminated
    as_flags(outputs[TRUNCATED])[i] = header_of(s, row).truncated
    return row


@kernel
def n_step_return(s: State, row: int, n_step: int, gamma: float) -> tuple[int, float, float, int]:
    """Sum up to `n_step` steps that continue each other: the last one's row, reward, discount and steps."""
    header = header_of(s, row)
    reward, discount, steps = header.reward, gamma, 1
    while steps < n_step and header.next:
        following = row_after(s, row, header.next)
        if header_of(s, following).step == 0:
            break
        row, header = following, header_of(s, following)
        reward += discount * header.reward
        discount *= gamma
        steps += 1
    return row, reward, 0.0 if header.terminated else discount, steps


@kernel
def copy_obs(s: State, leaf: Leaf, row: int, after: bool, target: Bytes) -> None:
    """Copy a leaf of a row's obs, or of the observation `after` it.

    A stack is the row's own frame followed by the first frames of its next_obs. So the walk takes a frame
    from each row until it has them all, or meets a whole observation in a head or in the pool.
    """
    header, done = header_of(s, row), 0
    while True:
        if after:
            if header.next == 0:
                whole = head_obs(s, header.env)
                break
            row = row_after(s, row, header.next)
            header = header_of(s, row)
            if header.broke:
                whole = pool_entry(s, header.pool)
                break
        if header.unshifted:
            whole = pool_entry(s, header.pool + header.broke)
            break
        copy(part(target, done, leaf.frame), part(row_bytes(s, row), leaf.offset, leaf.frame))
        done += leaf.frame
        if done == leaf.size:
            return
        after = True
    copy(part(target, done, leaf.size - done), part(whole, leaf.obs_offset, leaf.size - done))
