"""Insert rows into the ring. An add first plans without writing, so that it can still be refused.

Both passes take a run of rows at a time: input rows that are not skipped, and that follow each other in one
env or belong to neighbouring envs. All of a run's values are evenly spaced, so each loop is a few
instructions.
"""

from fastbuf._storage.layout import (
    ENV_IDS,
    PRIORITY,
    WHERE,
)
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._storage.structs import Leaf, Span, State
from fastbuf.backends.cpu.intake import (
    HostInput,
    array_bytes,
    flag_of,
    intake_at,
    priority_of,
    read_inputs,
    value_of,
)
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_ints,
    differing,
    release_gil,
    restore_gil,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.rows import (
    bytes_from,
    header_of,
    history_of,
    row_of,
    state_at,
)
from fastbuf.backends.cpu.writing import (
    RUN_ROWS,
    SKIPPED,
    USUAL,
    RowPlan,
    as_plans,
    run_length,
    write_priorities,
    write_rows,
)

# What `add` returns in place of an id. -1 is the id of a skipped row.
DECLINED = -2
NEEDS_PAGES = -3

# Calls that move more than this let other Python threads run meanwhile.
LONG_CALL_BYTES = 1 << 19


def add(
    state: int, intake: int, inputs: Object, ids_array: Object, rows: int, env: int, described: bool
) -> int:
    """Add `rows` input rows, write their ids to the array, and return the first of them."""
    s, sources = state_at(state), intake_at(intake).sources
    ids = as_ints(array_bytes(ids_array, 8))
    plans = as_plans(ids)
    if not read_inputs(intake_at(intake), inputs, rows, False, described):
        return DECLINED
    added = check_rows(s, sources, plans, env)
    if added < 0:
        return DECLINED
    token = release_gil(added * s.row_size > LONG_CALL_BYTES)
    oldest = max(s.oldest, s.count + added - s.capacity)
    entries = plan_rows(s, sources, plans, 0, oldest, env != EACH_ENV) if len(s.obs) else 0
    fits = make_room(s, entries, oldest)
    if fits:
        if s.prioritized:
            write_priorities(s, sources[PRIORITY], plans)
        write_rows(s, sources, plans, ids, env != EACH_ENV, intake_at(intake).staging)
    restore_gil(token)
    if not fits:
        return NEEDS_PAGES
    return ids[0] if rows else -1


@kernel
def check_rows(s: State, sources: Span[HostInput], plans: Span[RowPlan], env: int) -> int:
    """Note each row's env, and return how many rows are added, or -1 if an env or a priority is bad."""
    where, env_ids, priority = sources[WHERE], sources[ENV_IDS], sources[PRIORITY]
    if priority.given and not s.prioritized:
        return -1
    s.calls += 1
    if not (where.given or env_ids.given or priority.given):
        words, usual = as_ints(plans), USUAL + max(env, 0)
        for i in range(len(words)):
            words[i] = usual + i * (env == EACH_ENV)
        return len(plans)
    added = 0
    for i in range(len(plans)):
        if where.given and not flag_of(where, i):
            plans[i].env = SKIPPED
            continue
        if priority.given and not priority_of(priority, i) <= s.priority_limit:
            return -1
        row_env = i if env == EACH_ENV else env
        if env_ids.given:
            row_env = as_ints(value_of(env_ids, i, 8))[0]
            if not 0 <= row_env < len(s.heads) or s.heads[row_env].mark == s.calls:
                return -1
            s.heads[row_env].mark = s.calls
        as_ints(plans)[i] = USUAL + row_env
        added += 1
    return added


@kernel
def not_shifted(leaf: Leaf, obs: HostInput, after: HostInput, i: int, count: int) -> int:
    """A bit for each of `count` input rows from i on, set unless its next_obs is its obs a frame later."""
    found = 0
    for k in range(max(len(leaf.terms), 1)):
        start, width, steps = history_of(leaf, k)
        newer, older = (
            bytes_from(obs.data, i * obs.stride + start + width),
            bytes_from(after.data, i * after.stride + start),
        )
        found |= differing(newer, obs.stride, older, after.stride, (steps - 1) * width, count)
    return found


@kernel
def plan_rows(
    s: State, sources: Span[HostInput], plans: Span[RowPlan], i: int, oldest: int, one_env: bool
) -> int:
    """Decide and count the pool entries of input rows from i on, given the `oldest` id after this call."""
    id_, entries, heads = s.count + i, 0, s.heads
    while i < len(plans):
        env, chained = plans[i].env, one_env and i > 0
        if env == SKIPPED:
            i += 1
            continue
        # Only the first of one env's steps is compared with its head. Terms are short, and so are best
        # read in the order of memory.
        count = run_length(sources, plans, i, 1 if (one_env and i == 0) or s.history else RUN_ROWS, one_env)
        differ = unshifted = 0
        for k in range(len(s.obs)):
            leaf = s.obs[k]
            obs, after = sources[leaf.column], sources[leaf.next_column]
            own, stride = bytes_from(obs.data, i * obs.stride), after.stride if chained else s.obs_size
            before = (
                bytes_from(after.data, (i - 1) * stride)
                if chained
                else bytes_from(s.head_obs, env * stride + leaf.obs_offset)
            )
            dense = count > 1 and obs.stride == stride == leaf.size  # so one comparison may do for all
            if not dense or differing(own, 0, before, 0, count * leaf.size, 1):
                differ |= differing(own, obs.stride, before, stride, leaf.size, count)
            if leaf.frame < leaf.size:
                unshifted |= not_shifted(leaf, obs, after, i, count)
        for j in range(count if differ | unshifted else 0):
            plan, head = plans[i + j], heads[env if one_env else env + j]
            started = chained or head.started
            matches, shifts = started and not differ >> j & 1, not unshifted >> j & 1
            broke = started and not matches and (id_ + j - 1 if chained else head.newest) >= oldest
            plan.matches, plan.broke, plan.unshifted = matches, broke, not shifts
            entries += broke + (not shifts and id_ + j >= oldest)
        id_ += count
        i += count
    return entries


@kernel
def make_room(s: State, entries: int, oldest: int) -> bool:
    """Evict the rows before `oldest`. False, and evict none, if the pool needs more pages for its entries."""
    start = header_of(s, row_of(s, oldest)).pool if len(s.obs) and oldest < s.count else s.pool.end
    if entries:
        last = s.pool.end + entries - 1
        s.pool.pages_needed = last // s.pool.page_entries - start // s.pool.page_entries + 1
        if s.pool.pages_needed > len(s.pool.pages):
            return False
    s.pool.start, s.oldest, s.origin = start, oldest, oldest - oldest % s.capacity
    return True
