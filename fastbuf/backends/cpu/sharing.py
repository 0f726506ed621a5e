"""`ring.add` for a step of very many envs, which helper threads share in three stages.

The caller alone decides whether the rows fit, and links them. It waits for each stage, as for any job.
"""

from fastbuf._storage.layout import PRIORITY
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._storage.structs import Span, State
from fastbuf.backends.cpu.intake import HostInput, array_bytes, intake_at, read_inputs
from fastbuf.backends.cpu.jobs import JOB_WORDS, claim, is_open, open_job, wait_for
from fastbuf.backends.cpu.lowering.intrinsics import (
    address_of,
    as_ints,
    atomic_add,
    ints_at,
    part,
    release_gil,
    restore_gil,
    yield_core,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.ring import DECLINED, NEEDS_PAGES, check_rows, make_room, plan_rows
from fastbuf.backends.cpu.rows import bytes_from, row_of, state_at
from fastbuf.backends.cpu.writing import (
    INPUTS_AHEAD,
    RUN_ROWS,
    as_plans,
    copy_fields,
    link_run,
    renew_heads,
    write_priorities,
)

_PLANNING, _FIELDS, _HEADS = range(3)
# After the stages' jobs come the address of the plans, their pool entries, and whether the call is over.
_PLANS, _ENTRIES, _OVER, WORDS = range(3 * JOB_WORDS, 3 * JOB_WORDS + 4)


def add(
    address: int, state: int, intake: int, inputs: Object, ids_array: Object, rows: int, described: bool
) -> int:
    """Add a step of every env, all of which stay held. Without `inputs`, help the thread that does."""
    s, sources, words = state_at(state), intake_at(intake).sources, ints_at(address, WORDS)
    if not inputs:
        token = release_gil(True)
        for stage in range(3 if is_open(_job(words, _PLANNING)) else 0):
            while not (is_open(_job(words, stage)) or atomic_add(words, _OVER, 0)):
                yield_core()
            _take_part(s, sources, words, stage, rows, True)
        restore_gil(token)
        return 0
    ids = as_ints(array_bytes(ids_array, 8))
    plans, words[_PLANS] = as_plans(ids), address_of(ids)
    if (
        not read_inputs(intake_at(intake), inputs, rows, False, described)
        or check_rows(s, sources, plans, EACH_ENV) < 0
    ):
        return DECLINED
    nbytes, oldest, fits = rows * s.row_size, max(s.oldest, s.count + rows - s.capacity), True
    open_job(_job(words, _PLANNING), rows, 2 * rows * s.obs_size)
    token = release_gil(True)
    for stage in range(3):
        if stage == _FIELDS:
            fits = make_room(s, words[_ENTRIES], oldest)
            if not fits:
                break
            open_job(_job(words, stage), rows, nbytes)
            if s.prioritized:
                write_priorities(s, sources[PRIORITY], plans)
            first = 0
            while first < rows:
                row = row_of(s, s.count + first)
                run = part(plans, first, min(rows - first, s.capacity - row))
                link_run(s, sources, run, first, s.count + first, row, False)
                first += len(run)
            open_job(_job(words, _HEADS), rows, 2 * rows * s.obs_size)  # the pool has the old ones now
        _take_part(s, sources, words, stage, rows, False)
        wait_for(_job(words, stage))
    atomic_add(words, _OVER, 1)
    restore_gil(token)
    if not fits:
        return NEEDS_PAGES
    for i in range(rows):
        ids[i] = s.count + i
    first_id: int = s.count
    s.count += rows
    return first_id


@kernel
def _job(words: Span[int], stage: int) -> Span[int]:
    return part(words, stage * JOB_WORDS, JOB_WORDS)


@kernel
def _take_part(
    s: State, sources: Span[HostInput], words: Span[int], stage: int, rows: int, helps: bool
) -> None:
    plans = as_plans(ints_at(words[_PLANS], rows))
    first, stop = claim(_job(words, stage), 0, helps)
    while first < stop:
        if stage == _PLANNING:
            oldest = max(s.oldest, s.count + rows - s.capacity)
            atomic_add(words, _ENTRIES, plan_rows(s, sources, part(plans, 0, stop), first, oldest, False))
        elif stage == _HEADS:
            renew_heads(s, sources, part(plans, 0, stop), first, False)
        i = first if stage == _FIELDS else stop
        while i < stop:
            row = row_of(s, s.count + i)
            count = min(RUN_ROWS // 4, stop - i, s.capacity - row)
            copy_fields(s, sources, bytes_from(s.rows, row * s.row_size), i, count, INPUTS_AHEAD)
            i += count
        first, stop = claim(_job(words, stage), stop - first, helps)
