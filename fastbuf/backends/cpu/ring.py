"""Insert rows into the ring. An add first plans without writing, so that it can still be refused."""

from fastbuf._storage.layout import ENV_IDS, PRIORITY, REWARD, TERMINATED, TRUNCATED, WHERE
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._storage.structs import Bytes, Flag, Int32, Leaf, Span, State, Struct, struct
from fastbuf.backends.cpu.intake import (
    Source,
    array_bytes,
    flag_of,
    intake_at,
    priority_of,
    read_inputs,
    value_of,
)
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_float32s,
    as_ints,
    copy,
    part,
    release_gil,
    restore_gil,
    same,
)
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.lowering.pointers import viewer
from fastbuf.backends.cpu.rows import (
    head_obs,
    header_of,
    pool_entry,
    row_bytes,
    row_of,
    state_at,
)
from fastbuf.backends.cpu.tree import initial_priority, mass_of, masses, refresh_range

# What `add` returns in place of an id. -1 is the id of a skipped row.
DECLINED = -2
NEEDS_PAGES = -3

# Calls that move more than this let other Python threads run meanwhile.
LONG_CALL_BYTES = 1 << 19

_SKIPPED = -1


@struct
class Plan(Struct):
    """What to do with one input row. It lies where that row's id will be returned."""

    env: Int32
    matches: Flag  # obs equals the next_obs of the env's previous step
    broke: Flag
    unshifted: Flag
    padding: Flag


_as_plans = viewer(Plan)


def add(state: int, intake: int, inputs: int, ids_array: int, rows: int, env: int, described: bool) -> int:
    """Add `rows` input rows, write their ids to the array, and return the first of them."""
    s, sources = state_at(state), intake_at(intake).sources
    ids = as_ints(array_bytes(ids_array, 8))
    plans = _as_plans(ids)
    if not read_inputs(intake_at(intake), inputs, rows, False, described):
        return DECLINED
    added = _check(s, sources, plans, env)
    if added < 0:
        return DECLINED
    token = release_gil(added * s.row_size > LONG_CALL_BYTES)
    oldest = max(s.oldest, s.count + added - s.capacity)
    fits = len(s.obs) == 0 or _plan(s, sources, plans, oldest, env != EACH_ENV)
    if fits:
        s.oldest = oldest
        s.origin = oldest - oldest % s.capacity
        if s.prioritized:
            _write_priorities(s, sources[PRIORITY], plans)
        _write(s, sources, plans, ids, env != EACH_ENV)
    restore_gil(token)
    if not fits:
        return NEEDS_PAGES
    return ids[0] if rows else -1


@kernel
def _check(s: State, sources: Span[Source], plans: Span[Plan], env: int) -> int:
    """Note each row's env, and return how many rows are added, or -1 if an env or a priority is bad."""
    where, env_ids, priority = sources[WHERE], sources[ENV_IDS], sources[PRIORITY]
    if priority.given and not s.prioritized:
        return -1
    s.calls += 1
    added = 0
    for i in range(len(plans)):
        if where.given and not flag_of(where, i):
            plans[i].env = _SKIPPED
            continue
        if priority.given and not priority_of(priority, i) <= s.priority_limit:
            return -1
        row_env = i if env == EACH_ENV else env
        if env_ids.given:
            row_env = as_ints(value_of(env_ids, i, 8))[0]
            if not 0 <= row_env < len(s.heads) or s.heads[row_env].mark == s.calls:
                return -1
            s.heads[row_env].mark = s.calls
        plans[i].env = row_env
        added += 1
    return added


@kernel
def _previous_next_obs(s: State, sources: Span[Source], leaf: Leaf, i: int, env: int, chained: bool) -> Bytes:
    """One leaf of the next_obs of the step before input row i."""
    if chained:
        return value_of(sources[leaf.next_column], i - 1, leaf.size)
    return part(head_obs(s, env), leaf.obs_offset, leaf.size)


@kernel
def _plan(s: State, sources: Span[Source], plans: Span[Plan], oldest: int, one_env: bool) -> bool:
    """Decide what goes to the pool, given the `oldest` id after this call. False if it needs more pages."""
    id_, end = s.count, s.pool.end
    for i in range(len(plans)):
        plan = plans[i]
        env, chained = plan.env, one_env and i > 0
        if env == _SKIPPED:
            continue
        head = s.heads[env]
        started = chained or head.started
        matches, shifts = started, True
        for k in range(len(s.obs)):
            leaf = s.obs[k]
            obs = value_of(sources[leaf.column], i, leaf.size)
            matches = matches and same(obs, _previous_next_obs(s, sources, leaf, i, env, chained))
            if leaf.frame < leaf.size and shifts:
                newer_frames = part(obs, leaf.frame, leaf.size - leaf.frame)
                shifts = same(value_of(sources[leaf.next_column], i, leaf.size), newer_frames)
        broke = started and not matches and (id_ - 1 if chained else head.newest) >= oldest
        plan.matches, plan.broke, plan.unshifted = matches, broke, not shifts
        end += broke + (not shifts and id_ >= oldest)
        id_ += 1

    start = header_of(s, row_of(s, oldest)).pool if oldest < s.count else s.pool.end
    if end > s.pool.end:
        s.pool.pages_needed = (end - 1) // s.pool.page_entries - start // s.pool.page_entries + 1
        if s.pool.pages_needed > len(s.pool.pages):
            return False
    s.pool.start = start
    return True


@kernel
def _write_priorities(s: State, source: Source, plans: Span[Plan]) -> None:
    priority = initial_priority(s)
    mass = 0.0 if source.given else mass_of(s, priority)
    id_ = s.count
    for i in range(len(plans)):
        if plans[i].env == _SKIPPED:
            continue
        if source.given:
            priority = priority_of(source, i)
            mass = mass_of(s, priority)
            s.max_priority = max(s.max_priority, priority)
        if id_ >= s.oldest:
            s.tree.priorities[row_of(s, id_)] = priority
            masses(s.tree)[row_of(s, id_)] = mass
        id_ += 1
    if id_ > s.count:
        first, last = row_of(s, max(s.count, s.oldest)), row_of(s, id_ - 1)
        if first > last:
            refresh_range(s.tree, first, s.capacity - 1)
            first = 0
        refresh_range(s.tree, first, last)


@kernel
def _write(s: State, sources: Span[Source], plans: Span[Plan], ids: Span[int], one_env: bool) -> None:
    """Carry the plans out. Rows that this same call evicts are counted, but not written."""
    id_ = s.count
    for i in range(len(plans)):
        if plans[i].env == _SKIPPED:
            ids[i] = -1
            continue
        if id_ >= s.oldest:
            row = row_bytes(s, row_of(s, id_))
            for k in range(len(s.plain)):
                leaf = s.plain[k]
                copy(part(row, leaf.offset, leaf.size), value_of(sources[leaf.column], i, leaf.size))
        if len(s.obs):
            _write_step(s, sources, plans[i], i, id_, one_env and i > 0, one_env and i + 1 < len(plans))
        ids[i] = id_
        id_ += 1
    s.count = id_


@inlined
def _write_step(
    s: State, sources: Span[Source], plan: Plan, i: int, id_: int, chained: bool, followed: bool
) -> None:
    """Write what a transition has beyond a record: its header and obs, the link to it, and the head."""
    env, broke, unshifted = plan.env, plan.broke, plan.unshifted
    head = s.heads[env]
    terminated, truncated = flag_of(sources[TERMINATED], i), flag_of(sources[TRUNCATED], i)
    step = head.steps if head.open and plan.matches else 0
    if step == 0:
        s.episodes += 1
        s.breaks += head.open
    if truncated:
        s.truncations += 1
        s.double_endings += terminated

    if id_ >= s.oldest:
        row = row_of(s, id_)
        header = header_of(s, row)
        header.pool = s.pool.end
        header.step = step
        header.next = 0
        header.env = env
        header.reward = as_float32s(value_of(sources[REWARD], i, 4))[0]
        header.terminated = terminated
        header.truncated = truncated
        header.broke = broke
        header.unshifted = unshifted
        for k in range(len(s.obs)):
            leaf = s.obs[k]
            copy(
                part(row_bytes(s, row), leaf.offset, leaf.frame),
                value_of(sources[leaf.column], i, leaf.frame),
            )
        if head.started and head.newest >= s.oldest:
            header_of(s, row_of(s, head.newest)).next = id_ - head.newest
        if broke or unshifted:
            _write_pool(s, sources, plan, i, chained)
    s.unshifted += unshifted

    head.newest = id_
    head.steps = step + 1
    head.started = True
    head.open = not (terminated or truncated)
    if not followed:
        for k in range(len(s.obs)):
            leaf = s.obs[k]
            copy(
                part(head_obs(s, env), leaf.obs_offset, leaf.size),
                value_of(sources[leaf.next_column], i, leaf.size),
            )


@kernel
def _write_pool(s: State, sources: Span[Source], plan: Plan, i: int, chained: bool) -> None:
    for entry in range(plan.broke + plan.unshifted):
        target = pool_entry(s, s.pool.end)
        s.pool.end += 1
        for k in range(len(s.obs)):
            leaf = s.obs[k]
            if entry == 0 and plan.broke:
                value = _previous_next_obs(s, sources, leaf, i, plan.env, chained)
            else:
                value = value_of(sources[leaf.column], i, leaf.size)
            copy(part(target, leaf.obs_offset, leaf.size), value)
