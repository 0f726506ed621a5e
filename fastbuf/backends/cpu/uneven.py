"""Gather an entry at a time: for windows whose columns differ in length, and for large rows with padding."""

from fastbuf._storage.layout import DISCOUNT, REWARD, STEPS, TERMINATED, TRUNCATED, VALID, WEIGHT
from fastbuf._storage.structs import Bytes, Leaf, State
from fastbuf.backends.cpu.gather import HELP, bytes_of, copy_obs, n_step_return
from fastbuf.backends.cpu.jobs import JOB_WORDS, claim, open_job, wait_for
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_flags,
    as_float32s,
    as_ints,
    block_of_ints,
    copy,
    ints_at,
    part,
    release_gil,
    restore_gil,
    zero,
)
from fastbuf.backends.cpu.lowering.jit import kernel
from fastbuf.backends.cpu.outputs import Outputs, aim, copied_ids, entry_in, extra, outputs_at
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import header_of, prefetch_row, row_bytes, row_of, state_at
from fastbuf.backends.cpu.sampling import count_draws

_AHEAD = 8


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
    """As `gather.fill`, for ids that were placed. Padding gets its zeros here."""
    s, out, job, size = state_at(state), outputs_at(outputs), ints_at(job_address, JOB_WORDS), LONG_CALL_BYTES
    if task != HELP:
        aim(out, arrays)
        if group:
            count_draws(s, len(as_float32s(out.columns[WEIGHT])), group, out.grid.numbers)
        if job_address == 0:
            job = part(block_of_ints(), 0, JOB_WORDS)
            for word in range(JOB_WORDS):
                job[word] = 0
        size = bytes_of(out)
        open_job(job, len(copied_ids(out)), size)
    token = release_gil(size >= LONG_CALL_BYTES)
    first, stop = claim(job, 0)
    while first < stop:
        ids = copied_ids(out)
        for entry in range(first, stop):
            prefetch_row(s, row_of(s, ids[min(entry + _AHEAD, stop - 1)]), s.row_size)
            _copy_entry(s, out, entry, row_of(s, ids[entry]), n_step, gamma)
        first, stop = claim(job, stop - first)
    if task != HELP:
        wait_for(job)
    restore_gil(token)
    return True


@kernel
def _target(out: Outputs, column: int, entry: int, size: int) -> Bytes:
    """An entry's bytes in a column. Empty if it has none there."""
    at = entry_in(out, column, entry) if out.grid.positions[column] else -1
    return part(out.columns[column], max(at, 0) * size, size if at >= 0 else 0)


@kernel
def _copy_entry(s: State, out: Outputs, entry: int, row: int, n_step: int, gamma: float) -> None:
    shown = out.grid.edge or as_flags(extra(out, VALID))[entry]
    for k in range(len(s.plain)):
        target = _target(out, s.plain[k].column, entry, s.plain[k].size)
        if shown:
            copy(target, part(row_bytes(s, row), s.plain[k].offset, len(target)))
        else:
            zero(target)
    if len(s.obs) == 0:
        return
    last, reward, discount, steps = n_step_return(s.rows, s.row_size, s.capacity, row, n_step, gamma)
    _put_float(_target(out, REWARD, entry, 4), reward if shown else 0.0)
    _put_float(_target(out, DISCOUNT, entry, 4), discount if shown else 0.0)
    _put_flag(_target(out, TERMINATED, entry, 1), shown and header_of(s, last).terminated)
    _put_flag(_target(out, TRUNCATED, entry, 1), shown and header_of(s, last).truncated)
    counts = as_ints(_target(out, STEPS, entry, 8))
    if len(counts):
        counts[0] = steps if shown else 0
    for k in range(len(s.obs)):
        leaf = s.obs[k]
        if out.grid.last_obs:
            _copy_with_last_obs(s, out, leaf, entry, row)
        else:
            _put_obs(s, leaf, row, False, shown, _target(out, leaf.column, entry, leaf.size))
            _put_obs(s, leaf, last, True, shown, _target(out, leaf.next_column, entry, leaf.size))


@kernel
def _put_float(target: Bytes, number: float) -> None:
    if len(target):
        as_float32s(target)[0] = number


@kernel
def _put_flag(target: Bytes, flag: bool) -> None:
    if len(target):
        as_flags(target)[0] = flag


@kernel
def _copy_with_last_obs(s: State, out: Outputs, leaf: Leaf, entry: int, row: int) -> None:
    """Past a window's last step comes that step's next_obs: once, or for good with edge padding."""
    grid, valid = out.grid, as_flags(extra(out, VALID))
    t = entry // out.inner % grid.width
    past = t > grid.before and not valid[entry]
    shown = grid.edge or valid[entry - out.inner if past else entry]
    _put_obs(s, leaf, row, past, shown, _target(out, leaf.column, entry, leaf.size))
    if t == grid.width - 1 and grid.positions[leaf.column] > grid.width:
        at = entry_in(out, leaf.column, entry) + out.inner
        target = part(out.columns[leaf.column], at * leaf.size, leaf.size)
        _put_obs(s, leaf, row, True, grid.edge or valid[entry], target)


@kernel
def _put_obs(s: State, leaf: Leaf, row: int, after: bool, shown: bool, target: Bytes) -> None:
    if shown and len(target):
        copy_obs(s, leaf, row, after, target)
    else:
        zero(target)
