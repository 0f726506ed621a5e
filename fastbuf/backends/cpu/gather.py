"""Copy the rows of a batch out of the ring, following links for n-step returns, next_obs and frames."""

from fastbuf._storage.layout import (
    CACHE_LINE,
    DISCOUNT,
    IS_PLACEHOLDER,
    IS_TRUNCATED,
    REWARD,
    STEPS,
    TERMINATED,
    TRUNCATED,
    WEIGHT,
)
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
    prefetch,
    prefetch_to_write,
    release_gil,
    restore_gil,
    stay_scalar,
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

    Memory is what a gather waits for. So with each block the rows of a later one are asked for, and for some
    in between the next links are followed, from rows that have had time to arrive.
    """
    stay_scalar()
    # Kept in locals, since the compiler must assume that any store changes a struct.
    ring, row_size, linked, outputs = s.rows, s.row_size, len(s.obs) > 0, out.columns
    furthest = as_ints(outputs[STEPS])  # until a draw is copied: the last row that was asked for
    entries, starts, next_starts = block_of_ints(), block_of_ints(), block_of_ints()
    lasts = starts if n_step == 1 else block_of_ints()
    own_end, obs_end = _wanted_ends(s, outputs)
    hops, between = min(n_step, _MAX_HOPS) if linked else 0, HEADER_SIZE
    if s.history and obs_end > HEADER_SIZE:  # each later row of a history has a part of it
        hops, between = min(n_step + s.history - 1, _MAX_HISTORY_HOPS), obs_end
    size, lead = _pace(own_end + obs_end + between * max(hops - 1, 0))
    if max(own_end, obs_end) > _LARGE_ROW_BYTES:  # the hardware follows on by itself
        size, lead, between = 1, 1, HEADER_SIZE
        own_end, obs_end = min(own_end, PREFETCHED_BYTES), min(obs_end, PREFETCHED_BYTES)
    # A single env's steps lie side by side, so no link needs to be followed to find them.
    beside = hops if len(s.heads) == 1 else 0
    hops -= beside

    for start in range(first - (hops + 1) * lead, stop, size):
        for hop in range(hops + 1):
            ahead = start + (hops + 1 - hop) * lead
            if not first <= ahead < stop:
                continue
            some = part(starts, 0, min(size, stop - ahead))
            _find_rows(s, out, part(ids, ahead, len(some)), ahead, entries, some)
            for j in range(len(some) if hop else 0):
                some[j] = _linked(ring, row_size, furthest[entries[j]])
            for j in range(len(some) if hop < hops else 0):
                furthest[entries[j]] = some[j]
            _ask_for(ring, some, 0, own_end if hop == 0 else obs_end if hop == hops else between, row_size)
            for step in range(1, beside + 1):
                _ask_for(ring, some, step * row_size, obs_end if step == beside else between, row_size)
        if start >= first:
            some = part(starts, 0, min(size, stop - start))
            _find_rows(s, out, part(ids, start, len(some)), start, entries, some)
            irregular = linked and _put_returns(s, outputs, entries, some, next_starts, lasts, n_step, gamma)
            _copy_block(s, outputs, entries, some, part(next_starts, 0, len(some)), lasts, irregular)


@kernel
def _pace(nbytes: int) -> tuple[int, int]:
    """For draws that read so much: those in a block, and those that are copied while a row arrives.

    A core can wait for only so many cache lines, and a request beyond those stalls it.
    """
    if nbytes <= 256:
        return BLOCK, 2 * BLOCK
    return (8, 32) if nbytes <= 1024 else (4, 8)


@kernel
def _find_rows(
    s: State, out: Outputs, ids: Span[int], first: int, entries: Span[int], starts: Span[int]
) -> None:
    """For the draws from `first` on: their entries in the batch, and where their rows start in the ring."""
    stay_scalar()
    origin, capacity, row_size, places = s.origin, s.capacity, s.row_size, out.places
    for j in range(len(ids)):
        row = ids[j] - origin
        starts[j] = (row - capacity * (row >= capacity)) * row_size
        entries[j] = places[first + j] if len(places) else first + j


@kernel
def _linked(ring: Bytes, row_size: int, start: int) -> int:
    """Where the same env's next row starts, or this one if there is none."""
    start += header_at(ring, start).next * row_size
    return start - len(ring) * (start >= len(ring))


@kernel
def _ask_for(ring: Bytes, starts: Span[int], offset: int, size: int, row_size: int) -> None:
    """So many bytes from an offset in each row. All rows get as many requests, so no branch is missed."""
    for j in range(len(starts)):
        at, last = starts[j] + offset, starts[j] + offset + size - 1
        while at < last:
            prefetch(ring, at)
            at += CACHE_LINE
        if row_size % CACHE_LINE:
            prefetch(ring, last)


@inlined
def _put_returns(
    s: State,
    outputs: Span[Bytes],
    entries: Span[int],
    starts: Span[int],
    next_starts: Span[int],
    lasts: Span[int],
    n_step: int,
    gamma: float,
) -> bool:
    """Also note where each one's last row and its successor start. True if a next_obs lies elsewhere."""
    ring, row_size, irregular = s.rows, s.row_size, False
    rewards, discounts = as_float32s(outputs[REWARD]), as_float32s(outputs[DISCOUNT])
    steps, ends, limits = as_ints(outputs[STEPS]), outputs[TERMINATED], outputs[TRUNCATED]
    for j in range(len(starts) if n_step == 1 else 0):  # the usual case, in half the instructions
        at, header, after = entries[j], header_at(ring, starts[j]), _linked(ring, row_size, starts[j])
        terminated, marks = header.terminated, header.marks
        irregular |= (header.next == 0) | header_at(ring, after).broke
        rewards[at], discounts[at] = header.reward, 0.0 if terminated | marks & IS_PLACEHOLDER else gamma
        steps[at], ends[at], limits[at], next_starts[j] = 1, terminated, marks & IS_TRUNCATED, after
    for j in range(len(starts) if n_step > 1 else 0):
        at = entries[j]
        last, rewards[at], discounts[at], steps[at] = n_step_return(ring, row_size, starts[j], n_step, gamma)
        header, after = header_at(ring, last), _linked(ring, row_size, last)
        ends[at], limits[at], lasts[j], next_starts[j] = header.terminated, is_truncated(header), last, after
        irregular |= (after == last) | header_at(ring, after).broke
    return irregular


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
        outputs[s.has_next][entries[j]] = has_next(header_at(s.rows, lasts[j]))
    for k in range(len(s.plain)):
        _copy_leaf(s, s.plain[k], outputs[s.plain[k].column], entries, starts)
    for k in range(len(s.obs)):
        leaf = s.obs[k]
        for after in (False, True):
            output = outputs[leaf.next_column if after else leaf.column]
            if not s.stacked:
                _copy_leaf(s, leaf, output, entries, next_starts if after else starts)
            for j in range(len(starts) if len(output) and (s.stacked or (irregular and after)) else 0):
                if s.stacked or next_starts[j] == lasts[j] or header_at(s.rows, next_starts[j]).broke:
                    row = (lasts[j] if after else starts[j]) // s.row_size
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


@inlined
def n_step_return(
    ring: Bytes, row_size: int, start: int, n_step: int, gamma: float
) -> tuple[int, float, float, int]:
    """Sum up to `n_step` steps that continue each other: the last one's start, reward, discount and steps."""
    header = header_at(ring, start)
    reward, discount, steps = header.reward, gamma, 1
    while steps < n_step and header.next:
        following = _linked(ring, row_size, start)
        if not return_goes_on(header, header_at(ring, following)):
            break
        start, header = following, header_at(ring, following)
        reward += discount * header.reward
        discount *= gamma
        steps += 1
    return start, reward, 0.0 if header.terminated or not has_next(header) else discount, steps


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
