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
    bytes_from,
    has_next,
    head_obs,
    header_at,
    header_of,
    history_of,
    pool_entry,
    return_goes_on,
    row_after,
    row_bytes,
    state_at,
)
from fastbuf.backends.cpu.sampling import count_draws, draw

# What a call of `fill` does: draw ids, take those that were placed in the batch, or share another's copying.
DRAW, PLACED, HELP = range(3)

# A row has arrived by the time that so many draws, or so many bytes, are copied.
_LEAD, _LEAD_BYTES = 12, 8192
_PAGE_BYTES = 4096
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
    first, stop = claim(job, 0, task == HELP)
    while first < stop:
        _gather(s, out, copied_ids(out), first, stop, n_step, gamma)
        first, stop = claim(job, stop - first, task == HELP)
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
    """Copy draws `first` to `stop`.

    Memory is what a gather waits for. So with each draw the row of a later one is asked for, and for some in
    between the next link is followed, from a row that has had time to arrive. The requests come evenly,
    because a core drops those that it has no room for.
    """
    stay_scalar()
    # Kept in locals, since the compiler must assume that any store changes a struct.
    ring, row_size, origin, linked, stacked = s.rows, s.row_size, s.origin, len(s.obs) > 0, s.stacked
    outputs, places, moves = out.columns, out.places, out.moves
    rewards, discounts = as_float32s(outputs[REWARD]), as_float32s(outputs[DISCOUNT])
    ends, limits = outputs[TERMINATED if linked else 0], outputs[TRUNCATED if linked else 0]
    nexts = outputs[s.has_next] if s.has_next else part(ring, 0, 0)
    steps = as_ints(outputs[STEPS])  # until a draw is copied: where the last row that was asked for starts
    hops, lead, own_bytes, between, last_bytes = _requests(s, out, n_step)

    for i in range(first - (hops + 1) * lead, stop):
        ahead = i + (hops + 1) * lead
        if ahead < stop:
            start = _wrapped(ring, (ids[ahead] - origin) * row_size)
            _ask_for(ring, start, own_bytes)
            if hops:
                steps[places[ahead] if len(places) else ahead] = start
        for hop in range(hops):
            ahead -= lead
            if first <= ahead < stop:
                at = places[ahead] if len(places) else ahead
                steps[at] = start = _linked(ring, row_size, steps[at])
                _ask_for(ring, start, last_bytes if hop == hops - 1 else between)
        if i < first:
            continue

        at, scattered = places[i] if len(places) else i, False
        start = last = after = _wrapped(ring, (ids[i] - origin) * row_size)
        if linked:
            if n_step == 1:  # the usual case, in half the instructions
                header = header_at(ring, start)
                rewards[at], steps[at] = header.reward, 1
                discounts[at] = 0.0 if header.terminated | header.marks & IS_PLACEHOLDER else gamma
            else:
                summed = n_step_return(ring, row_size, start, n_step, gamma)
                last, rewards[at], discounts[at], steps[at] = summed
                header = header_at(ring, last)
            after = _linked(ring, row_size, last)
            ends[at], limits[at] = header.terminated, header.marks & IS_TRUNCATED
            scattered = stacked | (after == last) | header_at(ring, after).broke
            if len(nexts):
                nexts[at] = has_next(header)
        for k in range(len(moves)):
            move, size = moves[k], moves[k].size
            source = part(ring, (after if move.after else start) + move.offset, size)
            copy(part(outputs[move.column], at * size, size), source)
        if scattered:
            _collect_obs(s, outputs, at, start // row_size, last // row_size)


@kernel
def _requests(s: State, out: Outputs, n_step: int) -> tuple[int, int, int, int, int]:
    """The links to follow ahead and the draws between two; the bytes of the first, middle and last rows."""
    own, between, last = out.own_bytes, HEADER_SIZE, out.next_bytes
    hops, most = min(n_step, _MAX_HOPS) if len(s.obs) else 0, PREFETCHED_BYTES
    if s.history and last > HEADER_SIZE:  # each later row of a history has a part of it
        hops, between, most = min(n_step + s.history - 1, _MAX_HISTORY_HOPS), last, _PAGE_BYTES
    lead = max(1, min(_LEAD, _LEAD_BYTES // (own + last + between * max(hops - 1, 0))))
    # One env's steps lie side by side. Ask for them in one piece, unless it has lines that nothing reads.
    dense = hops < 2 or s.row_size < between + CACHE_LINE
    if len(s.heads) == 1 and dense and hops * s.row_size + last <= 2 * most:
        hops, own, most = 0, hops * s.row_size + last, 2 * most
    return hops, lead, min(own, most), min(between, most), min(last, most)


@kernel
def _wrapped(ring: Bytes, start: int) -> int:
    return start - len(ring) * (start >= len(ring))


@kernel
def _linked(ring: Bytes, row_size: int, start: int) -> int:
    """Where the same env's next row starts, or this one if there is none."""
    return _wrapped(ring, start + header_at(ring, start).next * row_size)


@kernel
def _ask_for(ring: Bytes, at: int, size: int) -> None:
    """All rows get as many requests, wherever in a cache line they start, so that no branch is missed."""
    last = at + size - 1
    while at < last:
        prefetch(ring, at)
        at += CACHE_LINE
    prefetch(ring, last)


@kernel
def _collect_obs(s: State, outputs: Span[Bytes], at: int, row: int, last: int) -> None:
    """Copy the observations that no row holds whole: stacks, and a next_obs in a head or in the pool."""
    for k in range(len(s.obs)):
        leaf = s.obs[k]
        for after in (False, True):
            output = outputs[leaf.next_column if after else leaf.column]
            if len(output) and (after or s.stacked):
                if len(leaf.terms):
                    _prefetch_entry(output, at + 1, leaf.size)
                copy_obs(s, leaf, last if after else row, after, part(output, at * leaf.size, leaf.size))


@kernel
def _prefetch_entry(output: Bytes, entry: int, size: int) -> None:
    for at in range(entry * size, min(entry * size + min(size, _PAGE_BYTES), len(output)), CACHE_LINE):
        prefetch_to_write(output, at)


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
            bytes_from(s.rows, term.offset),
        )
        copy_each(
            history, entries, ring, part(starts, 0, max(min(len(starts), term.steps - first), 0)), term.width
        )
