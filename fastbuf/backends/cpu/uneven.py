"""Gather a window at a time: for long ones, uneven columns, and large rows with padding.

A window's rows are mostly evenly spaced, so each column is copied in runs. If positions were listed,
a run is one step.
"""

from typing import Any, TypeAlias

from fastbuf._storage.derived import VALID
from fastbuf._storage.layout import DISCOUNT, IS_TRUNCATED, REWARD, STEPS, TERMINATED, TRUNCATED, WEIGHT
from fastbuf._storage.structs import Bytes, Header, Span, State, offset_of
from fastbuf.backends.cpu.gather import HELP, bytes_of, copy_obs, n_step_return
from fastbuf.backends.cpu.jobs import JOB_WORDS, claim, open_job, wait_for
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_flags,
    as_float32s,
    as_ints,
    block_of_ints,
    copy_rows,
    ints_at,
    part,
    release_gil,
    restore_gil,
    zero,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.outputs import (
    Outputs,
    copied_ids,
    extra,
    first_entry,
    outputs_at,
    point_columns,
    slot_of,
)
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import (
    bytes_from,
    has_next,
    header_of,
    is_truncated,
    prefetch_row,
    row_of,
    state_at,
)
from fastbuf.backends.cpu.sampling import count_draws

_REWARD, _TERMINATED, _MARKS = (offset_of(Header, name) for name in ("reward", "terminated", "marks"))
_PREFETCHED_STEPS = 8

# Evenly spaced steps: their window, their first place in it, their count, their first row, the rows from one
# to the next, and the bytes from their window to the next, which is asked for while they are copied.
Run: TypeAlias = tuple[int, int, int, int, int, int]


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
    """As `gather.fill`, for ids that were placed. Padding gets its zeros here."""
    s, out, job, size = state_at(state), outputs_at(outputs), ints_at(job_address, JOB_WORDS), LONG_CALL_BYTES
    if task != HELP:
        point_columns(out, arrays)
        draws, size = len(as_float32s(out.columns[WEIGHT])), bytes_of(out)
        if group:
            count_draws(s, draws, group, out.grid.numbers)
        if job_address == 0:
            job = part(block_of_ints(), 0, JOB_WORDS)
            for word in range(JOB_WORDS):
                job[word] = 0
        open_job(job, draws, size)
    token = release_gil(size >= LONG_CALL_BYTES)
    first, stop = claim(job, 0, task == HELP)
    while first < stop:
        for window in range(first, stop):
            later = first_entry(out, min(window + 2, stop - 1), out.grid.width)
            for t in range(min(out.grid.width, _PREFETCHED_STEPS)):
                prefetch_row(s, row_of(s, copied_ids(out)[later + t * out.inner]), s.row_size)
            _copy_window(s, out, window, min(window + 1, stop - 1), n_step, gamma)
        first, stop = claim(job, stop - first, task == HELP)
    if task != HELP:
        wait_for(job)
    restore_gil(token)
    return True


@kernel
def _slots(out: Outputs, column: int, window: int, size: int, t: int, count: int) -> tuple[Bytes, int]:
    """A column's bytes from a window's place t on, and how many of `count` positions it has there."""
    positions, data, t = out.grid.positions[column], out.columns[column], slot_of(out, column, t)
    if t < 0:
        return part(data, 0, 0), 0
    at = (first_entry(out, window, positions) + t * out.inner) * size
    return bytes_from(data, at), min(count, positions - t)


@kernel
def _reach(out: Outputs, column: int, t: int) -> int:
    """Where the places end that a column wants of a run from t on."""
    return (t + 1) * (slot_of(out, column, t) >= 0) if len(out.grid.lists) else out.grid.positions[column]


@kernel
def _copy_window(s: State, out: Outputs, window: int, coming: int, n_step: int, gamma: float) -> None:
    grid, inner, entry = out.grid, out.inner, first_entry(out, window, out.grid.width)
    ids, valid = copied_ids(out), as_flags(extra(out, VALID))
    gap = (row_of(s, ids[first_entry(out, coming, grid.width)]) - row_of(s, ids[entry])) * s.row_size
    first, stop = 0, grid.width  # the valid positions
    while stop and not valid[entry + (stop - 1) * inner]:
        stop -= 1
    while first < stop and not valid[entry + first * inner]:
        first += 1
    t, end = (0, grid.width) if grid.edge else (first, stop)
    if t > 0 or end < grid.width:
        _blank(out, window, t, end)
    while t < end:
        at, count = entry + t * inner, 1
        row, distance = row_of(s, ids[at]), ids[at + inner] - ids[at] if t + 1 < end else 0
        most = min(end - t, (s.capacity - 1 - row) // distance + 1) if distance else end - t
        while count < most and not len(grid.lists) and ids[at + count * inner] == ids[at] + count * distance:
            count += 1
        run = (window, t, count, row, distance, gap)
        for k in range(len(s.plain)):
            _copy_run(s, out, s.plain[k].column, s.plain[k].offset, s.plain[k].size, run)
        if len(s.obs):
            _copy_steps(s, out, run, n_step, gamma)
        t += count
    for k in range(len(s.obs) if grid.last_obs else 0):
        leaf, last = s.obs[k], row_of(s, ids[entry + (stop - 1) * inner])
        for t in range(stop, grid.width + 1 if grid.edge else stop + 1):
            target, some = _slots(out, leaf.column, window, leaf.size, t, 1)
            if some:
                copy_obs(s, leaf, last, True, part(target, 0, leaf.size))


@kernel
def _blank(out: Outputs, window: int, first: int, stop: int) -> None:
    """Zeros for the positions outside this range."""
    windows = len(out.columns[WEIGHT]) // 4
    for column in range(WEIGHT + 1, out.grid.extra):
        positions = out.grid.positions[column]
        size = len(out.columns[column]) // max(windows * positions, 1)
        for t, end in ((0, first), (stop, out.grid.width + 1)):
            while t < end:
                most = 1 if out.inner > 1 or len(out.grid.lists) else end - t
                target, count = _slots(out, column, window, size, t, most)
                zero(part(target, 0, count * size))
                t += most if positions else end


@kernel
def _copy_run(s: State, out: Outputs, column: int, offset: int, size: int, run: Run) -> None:
    """Copy the bytes at `offset` in its rows."""
    window, t, count, row, distance, gap = run
    target, count = _slots(out, column, window, size, t, count)
    values = bytes_from(s.rows, row * s.row_size + offset)
    copy_rows(target, out.inner * size, values, distance * s.row_size, size, count, gap)


@kernel
def _copy_steps(s: State, out: Outputs, run: Run, n_step: int, gamma: float) -> None:
    """What transitions have beyond records."""
    window, t, count, row, distance, gap = run
    inner, wanted = out.inner, max(_reach(out, DISCOUNT, t), _reach(out, STEPS, t))
    for k in range(len(s.obs)):
        leaf = s.obs[k]
        wanted = max(wanted, _reach(out, leaf.next_column, t))
        if not s.stacked:  # or any leaf of an unshifted row may be only in the pool
            _copy_run(s, out, leaf.column, leaf.offset, leaf.size, run)
        else:
            target, some = _slots(out, leaf.column, window, leaf.size, t, count)
            for j in range(some):
                copy_obs(s, leaf, row + j * distance, False, part(target, j * inner * leaf.size, leaf.size))
    nexts = _reach(out, s.has_next, t) if s.has_next else 0
    wanted, done = max(wanted, nexts), 0
    if n_step == 1:
        for column, offset, size in (
            (REWARD, _REWARD, 4),
            (TERMINATED, _TERMINATED, 1),
            (TRUNCATED, _MARKS, 1),
        ):
            _copy_run(s, out, column, offset, size, run)
        target, some = _slots(out, TRUNCATED, window, 1, t, count)
        for j in range(some if s.placeholders else 0):
            target[j * inner] &= IS_TRUNCATED
    else:
        wanted = max(wanted, _reach(out, REWARD, t), _reach(out, TERMINATED, t), _reach(out, TRUNCATED, t))
    # Each step goes on in the next row.
    if n_step == 1 and distance and not (s.stacked or out.grid.across or nexts):
        done = count - 1
        successors = (window, t, done, row + distance * (done > 0), distance, gap)
        for k in range(len(s.obs)):
            _copy_run(s, out, s.obs[k].next_column, s.obs[k].offset, s.obs[k].size, successors)
        target, some = _slots(out, DISCOUNT, window, 4, t, done)
        for j in range(some):
            as_float32s(target)[j * inner] = 0.0 if header_of(s, row + j * distance).terminated else gamma
        target, some = _slots(out, STEPS, window, 8, t, done)
        for j in range(some):
            as_ints(target)[j * inner] = 1
    for j in range(done, min(count, wanted - t)):
        last, reward, discount, steps = n_step_return(
            s.rows, s.row_size, (row + j * distance) * s.row_size, n_step, gamma
        )
        last //= s.row_size
        _put(as_float32s(_slots(out, REWARD, window, 4, t + j, 1)[0]), reward)
        _put(as_float32s(_slots(out, DISCOUNT, window, 4, t + j, 1)[0]), discount)
        _put(as_ints(_slots(out, STEPS, window, 8, t + j, 1)[0]), steps)
        _put(as_flags(_slots(out, TERMINATED, window, 1, t + j, 1)[0]), header_of(s, last).terminated)
        _put(as_flags(_slots(out, TRUNCATED, window, 1, t + j, 1)[0]), is_truncated(header_of(s, last)))
        if nexts:
            _put(as_flags(_slots(out, s.has_next, window, 1, t + j, 1)[0]), has_next(header_of(s, last)))
        for k in range(len(s.obs)):
            target, some = _slots(out, s.obs[k].next_column, window, s.obs[k].size, t + j, 1)
            if some:
                copy_obs(s, s.obs[k], last, True, part(target, 0, s.obs[k].size))


@kernel
def _put(target: Span[Any], value: Any) -> None:
    if len(target):
        target[0] = value
