"""Copy the rows of a batch out of the ring, following links for n-step returns, next_obs and frames."""

from fastbuf._storage.layout import CACHE_LINE, DISCOUNT, REWARD, STEPS, TERMINATED, TRUNCATED, WEIGHT
from fastbuf._storage.structs import Bytes, Leaf, Span, State
from fastbuf.backends.cpu.intake import intake_at
from fastbuf.backends.cpu.jobs import JOB_WORDS, claim, open_job, wait_for
from fastbuf.backends.cpu.lowering.intrinsics import (
    BLOCK,
    as_float32s,
    as_ints,
    block_of_ints,
    copy,
    copy_each,
    ints_at,
    part,
    prefetch_to_write,
    release_gil,
    restore_gil,
)
from fastbuf.backends.cpu.lowering.jit import Object, inlined, kernel
from fastbuf.backends.cpu.outputs import Outputs, copied_ids, outputs_at, point_columns
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import (
    HEADER_SIZE,
    PREFETCHED_BYTES,
    has_next,
    head_obs,
    header_at,
    header_of,
    history_of,
    is_truncated,
    pool_entry,
    prefetch_bytes,
    return_goes_on,
    row_after,
    row_bytes,
    state_at,
)
from fastbuf.backends.cpu.sampling import count_draws, draw

# What a call of `fill` does: draw ids, take those that were placed in the batch, or share another's copying.
DRAW, PLACED, HELP = range(3)

# Larger rows go one by one, so that a stack's frames are still in the cache for its next_obs.
_LARGE_ROW_BYTES = 4096
_MAX_HOPS, _MAX_HISTORY_HOPS = 5, 12
_LEAD = 24  # the draws that are copied while a row arrives


def fill(
    state: int,
    intake: int,
    outputs: int,
    arrays: Object,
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
        point_columns(out, arrays)
        ids, weights = copied_ids(out), as_float32s(out.columns[WEIGHT])
        if task == DRAW and not draw(s, intake_at(intake), s.tree, ids, weights, group, 1, beta):
            return False
        if group:
            count_draws(s, len(weights), group, out.grid.numbers)
        size = bytes_of(out)
        if size < LONG_CALL_BYTES or job_address == 0:
            token = release_gil(size >= LONG_CALL_BYTES)
            _gather(s, out, ids, 0, len(ids), n_step, gamma)
            restore_gil(token)
            return True
        open_job(job, len(ids), size)

    token = release_gil(True)
    first, stop = claim(job, 0)
    while first < stop:
        _gather(s, out, copied_ids(out), first, stop, n_step, gamma)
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
def _gather(s: State, out: Outputs, ids: Span[int], first: int, stop: int, n_step: int, gamma: float) -> None:
    """Copy draws `first` to `stop`, a block at a time and in it a leaf at a time, so that loops are short.

    Memory is what a gather waits for. So with each draw the row of a later one is asked for, and for some in
    between the next link is followed, from a row that has had time to arrive.
    """
    # Kept in locals, since the compiler must assume that any store changes a struct.
    ring, row_size, capacity, origin, linked = s.rows, s.row_size, s.capacity, s.origin, len(s.obs) > 0
    outputs, places = out.columns, out.places
    rewards, discounts = as_float32s(outputs[REWARD]), as_float32s(outputs[DISCOUNT])
    ends, limits = outputs[TERMINATED * linked], outputs[TRUNCATED * linked]
    steps = as_ints(outputs[STEPS])  # until a draw is copied: the furthest row that was asked for
    entries, starts, next_starts, lasts = block_of_ints(), block_of_ints(), block_of_ints(), block_of_ints()
    own_end, obs_end = _wanted_ends(s, outputs)
    size, lead = (1, 1) if max(own_end, obs_end) > _LARGE_ROW_BYTES else (BLOCK, _LEAD)
    most = _LARGE_ROW_BYTES if s.history else PREFETCHED_BYTES  # the hardware does not foresee terms
    own_end, obs_end = min(own_end, most), min(obs_end, most)
    hops, between = min(n_step, _MAX_HOPS) if linked else 0, HEADER_SIZE
    if s.history and obs_end > HEADER_SIZE:  # each later row of a history has a part of it
        size, lead, hops, between = 1, 1, min(n_step + s.history - 1, _MAX_HISTORY_HOPS), obs_end
    # A single env's steps lie side by side, so no link needs to be followed to find them.
    beside = hops if len(s.heads) == 1 else 0
    hops -= beside

    for start in range(first - -(-(hops + 1) * lead // size) * size, stop, size):
        count, irregular = min(size, stop - start), False  # whether a next_obs is in a head or the pool
        for i in range(start, start + count):
            ahead = i + (hops + 1) * lead
            if first <= ahead < stop:
                row = ids[ahead] - origin
                row -= capacity * (row >= capacity)
                prefetch_bytes(ring, row * row_size, own_end)
                for hop in range(1, min(beside + 1, capacity - row)):
                    prefetch_bytes(ring, (row + hop) * row_size, obs_end if hop == beside else between)
                if hops:
                    steps[places[ahead] if len(places) else ahead] = row
            for hop in range(1, hops + 1):
                ahead -= lead
                if first <= ahead < stop:
                    at = places[ahead] if len(places) else ahead
                    row = steps[at] + header_at(ring, steps[at] * row_size).next
                    steps[at] = row = row - capacity * (row >= capacity)
                    prefetch_bytes(ring, row * row_size, obs_end if hop == hops else between)
            if i < first:
                continue
            row = ids[i] - origin
            row -= capacity * (row >= capacity)
            at = entries[i - start] = places[i] if len(places) else i
            starts[i - start] = row * row_size
            if linked:
                row, rewards[at], discounts[at], steps[at] = n_step_return(
                    ring, row_size, capacity, row, n_step, gamma
                )
                header = header_at(ring, row * row_size)
                ends[at], limits[at], after = header.terminated, is_truncated(header), row + header.next
                after -= capacity * (after >= capacity)
                lasts[i - start], next_starts[i - start] = row, after * row_size
                irregular |= (after == row) | header_at(ring, after * row_size).broke
        if start >= first:
            _copy_block(
                s, outputs, entries, part(starts, 0, count), part(next_starts, 0, count), lasts, irregular
            )


@kernel
def _wanted_ends(s: State, outputs: Span[Bytes]) -> tuple[int, int]:
    """How many bytes are wanted of a drawn row, and of the row that has its next_obs."""
    own_end = obs_end = HEADER_SIZE if len(s.obs) else 1
    for k in range(len(s.obs)):
        end = s.obs[k].offset + s.obs[k].frame
        own_end = max(own_end, end if len(outputs[s.obs[k].column]) else 0)
        obs_end = max(obs_end, end if len(outputs[s.obs[k].next_column]) else 0)
    for k in range(len(s.plain)):
        own_end = max(own_end, s.plain[k].offset + s.plain[k].size if len(outputs[s.plain[k].column]) else 0)
    return own_end, obs_end


@inlined
def _copy_block(
    s: State,
    outputs: Span[Bytes],
    entries: Span[int],
    starts: Span[int],
    next_starts: Span[int],
    lasts: Span[int],
    irregular: bool,
) -> None:
    for j in range(len(starts) if s.has_next and len(outputs[s.has_next]) else 0):
        outputs[s.has_next][entries[j]] = has_next(header_of(s, lasts[j]))
    for k in range(len(s.plain)):
        _copy_leaf(s, s.plain[k], outputs[s.plain[k].column], entries, starts)
    for k in range(len(s.obs)):
        leaf = s.obs[k]
        for after in (False, True):
            output = outputs[leaf.next_column if after else leaf.column]
            if not (s.stacked or (irregular and after)):
                _copy_leaf(s, leaf, output, entries, next_starts if after else starts)
            elif len(output):
                for j in range(len(starts)):
                    row = lasts[j] if after else starts[j] // s.row_size
                    if len(leaf.terms):
                        _prefetch_entry(output, entries[j] + 1, leaf.size)
                    copy_obs(s, leaf, row, after, part(output, entries[j] * leaf.size, leaf.size))


@kernel
def _prefetch_entry(output: Bytes, entry: int, size: int) -> None:
    for at in range(entry * size, min(entry * size + min(size, _LARGE_ROW_BYTES), len(output)), CACHE_LINE):
        prefetch_to_write(output, at)


@kernel
def _copy_leaf(s: State, leaf: Leaf, output: Bytes, entries: Span[int], starts: Span[int]) -> None:
    if len(output):  # or the caller does not want it
        source = part(s.rows, leaf.offset, len(s.rows) - leaf.offset)
        copy_each(output, entries, source, starts, leaf.size)


@kernel
def n_step_return(
    ring: Bytes, row_size: int, capacity: int, row: int, n_step: int, gamma: float
) -> tuple[int, float, float, int]:
    """Sum up to `n_step` steps that continue each other: the last one's row, reward, discount and steps."""
    header = header_at(ring, row * row_size)
    reward, discount, steps = header.reward, gamma, 1
    while steps < n_step and header.next:
        following = row + header.next
        following -= capacity * (following >= capacity)
        if not return_goes_on(header, header_at(ring, following * row_size)):
            break
        row, header = following, header_at(ring, following * row_size)
        reward += discount * header.reward
        discount *= gamma
        steps += 1
    return row, reward, 0.0 if header.terminated or not has_next(header) else discount, steps


@kernel
def copy_obs(s: State, leaf: Leaf, row: int, after: bool, target: Bytes) -> None:
    """Copy a leaf of a row's obs, or of the observation `after` it.

    A stack is the row's own frame followed by the first frames of its next_obs. So the walk takes a frame
    from each row until it has them all, or meets a whole observation in a head or in the pool.
    """
    header, done, starts = header_of(s, row), 0, block_of_ints()
    whole = part(s.rows, 0, 0)
    while done < leaf.frames:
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
        if len(leaf.terms):
            starts[done % BLOCK] = row * s.row_size + leaf.offset
            if done % BLOCK == BLOCK - 1:
                _copy_readings(s, leaf, target, done + 1 - BLOCK, starts)
        else:
            copy(
                part(target, done * leaf.frame, leaf.frame), part(row_bytes(s, row), leaf.offset, leaf.frame)
            )
        done, after = done + 1, True
    if len(leaf.terms):
        _copy_readings(s, leaf, target, done - done % BLOCK, part(starts, 0, done % BLOCK))
    for k in range(max(len(leaf.terms), 1) if len(whole) else 0):
        start, width, steps = history_of(leaf, k)
        if done < steps:
            rest = (steps - done) * width
            copy(part(target, start + done * width, rest), part(whole, leaf.obs_offset + start, rest))


@kernel
def _copy_readings(s: State, leaf: Leaf, target: Bytes, first: int, starts: Span[int]) -> None:
    """Each term's readings from number `first` on, out of the frames at these bytes of the ring."""
    entries = block_of_ints()
    for j in range(len(starts)):
        entries[j] = first + j
    for k in range(len(leaf.terms)):
        term = leaf.terms[k]
        history, ring = (
            part(target, term.start, term.steps * term.width),
            part(s.rows, term.offset, len(s.rows) - term.offset),
        )
        copy_each(
            history, entries, ring, part(starts, 0, max(min(len(starts), term.steps - first), 0)), term.width
        )
