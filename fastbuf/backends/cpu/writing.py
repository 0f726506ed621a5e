"""Carry out the plans of an add, a run of rows at a time. Nothing here can refuse."""

from fastbuf._storage.layout import (
    CACHE_LINE,
    ENV_IDS,
    IS_PLACEHOLDER,
    IS_TRUNCATED,
    REWARD,
    TERMINATED,
    TRUNCATED,
    WHERE,
)
from fastbuf._storage.structs import Bytes, Flag, Header, Int32, Leaf, Span, State, Struct, offset_of, struct
from fastbuf.backends.cpu.intake import (
    HostInput,
    flag_of,
    priority_of,
    value_of,
)
from fastbuf.backends.cpu.lowering.intrinsics import (
    address_of,
    as_float32s,
    as_ints,
    block_of_ints,
    bytes_at,
    copy,
    copy_rows,
    fence,
    part,
    prefetch_to_write,
    stay_scalar,
    stream,
)
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.lowering.pointers import viewer
from fastbuf.backends.cpu.rows import (
    HEADER_SIZE,
    bytes_from,
    head_obs,
    header_at,
    header_of,
    pool_entry,
    row_of,
)
from fastbuf.backends.cpu.tree import initial_priority, mass_of, masses, refresh_range

SKIPPED = -1
_LINK = offset_of(Header, "next")
# So many bytes for so large a ring go past the cache, which spares reading the lines that they replace.
_STREAMED_BYTES, _UNCACHED_BYTES = 1 << 13, 1 << 24
# How far ahead to prefetch: in rows, and in bytes.
_LINKS_AHEAD, INPUTS_AHEAD = 16, 2560
# Few enough to stay in the first-level cache, and for the reads of several leaves to overlap.
RUN_ROWS, _RUN_BYTES = 32, 1536


@struct
class RowPlan(Struct):
    """What to do with one input row. It lies where that row's id will be returned."""

    env: Int32
    matches: Flag  # obs equals the next_obs of the env's previous step
    broke: Flag
    unshifted: Flag
    padding: Flag


as_plans = viewer(RowPlan)
USUAL = int.from_bytes(bytes(RowPlan(matches=True)), "little")  # with its env added, a whole plan


@kernel
def _previous_next_obs(
    s: State, sources: Span[HostInput], leaf: Leaf, i: int, env: int, chained: bool
) -> Bytes:
    """One leaf of the next_obs of the step before input row i."""
    if chained:
        return value_of(sources[leaf.next_column], i - 1, leaf.size)
    return part(head_obs(s, env), leaf.obs_offset, leaf.size)


@kernel
def run_length(sources: Span[HostInput], plans: Span[RowPlan], first: int, most: int, one_env: bool) -> int:
    """How many input rows make a run with the `first`, which is not skipped."""
    count, env, step = 1, plans[first].env, 0 if one_env else 1
    most = min(most, len(plans) - first)
    if not (sources[WHERE].given or sources[ENV_IDS].given):
        return most
    while count < most and plans[first + count].env == env + count * step:
        count += 1
    return count


@kernel
def write_priorities(s: State, source: HostInput, plans: Span[RowPlan]) -> None:
    priority = initial_priority(s)
    mass = 0.0 if source.given else mass_of(s, priority)
    id_ = s.count
    for i in range(len(plans)):
        if plans[i].env == SKIPPED:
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
def write_rows(
    s: State, sources: Span[HostInput], plans: Span[RowPlan], ids: Span[int], one_env: bool, staging: Bytes
) -> None:
    """Carry the plans out. Rows that this same call evicts are counted, but not written.

    Unless `staging` is empty, whole rows may be put together there.
    """
    stay_scalar()
    id_, i, size = s.count, 0, s.row_size
    plain = len(s.obs) > 0 and not sources[s.has_next].given
    most = min((_RUN_BYTES << one_env) // max(size, 1) + 1, RUN_ROWS) if len(plans) > 1 else 1
    while i < len(plans):
        env = plans[i].env
        if env == SKIPPED:
            i += 1
            continue
        row = row_of(s, id_) if id_ >= s.oldest else -1
        room = s.capacity - row if row >= 0 else s.oldest - id_
        quick, count = plain and row >= 0, 0
        if quick and one_env and len(plans) > 1:
            count = _go_on(s, sources, part(plans, i, min(room, len(plans) - i)), i, id_, staging)
        if count == 0:
            count = run_length(sources, plans, i, 1 if quick and one_env else min(most, room), one_env)
            if len(s.obs):
                link_run(s, sources, part(plans, i, count), i, id_, row, one_env)
            if row >= 0:
                copy_fields(s, sources, bytes_from(s.rows, row * size), i, count, INPUTS_AHEAD)
        id_ += count
        i += count
    # Of one env's steps, only the last is left in its head.
    renew_heads(s, sources, plans, max(len(plans) - 1, 0) if one_env else 0, one_env)
    id_, s.count = s.count, id_
    every = s.count - id_ == len(ids)
    for i in range(len(ids) if every else 0):
        ids[i] = id_ + i
    for i in range(0 if every else len(ids)):
        added = plans[i].env != SKIPPED
        ids[i], id_ = id_ if added else -1, id_ + added


@inlined
def link_run(
    s: State, sources: Span[HostInput], run: Span[RowPlan], first: int, id_: int, row: int, one_env: bool
) -> None:
    """`_link_step` for a run from `row` on. Where it can be `quick`, that of one env is a single step."""
    j, quick = 0, row >= 0 and not sources[s.has_next].given
    while j < len(run):
        if quick:
            j += _link_envs(s, sources, part(run, j, len(run) - j), first + j, id_ + j, row + j)
        if j < len(run):
            _link_step(s, sources, run[j], first + j, id_ + j, row + j if row >= 0 else -1, one_env)
            j += 1


@inlined
def renew_heads(s: State, sources: Span[HostInput], plans: Span[RowPlan], i: int, one_env: bool) -> None:
    """Put the next_obs of the input rows from i on in their envs' heads."""
    while i < len(plans):
        env = plans[i].env
        count = 1 if env == SKIPPED else run_length(sources, plans, i, len(plans), one_env)
        for k in range(0 if env == SKIPPED else len(s.obs)):
            leaf = s.obs[k]
            source, target = (
                sources[leaf.next_column],
                bytes_from(s.head_obs, env * s.obs_size + leaf.obs_offset),
            )
            copy_rows(
                target,
                s.obs_size,
                bytes_from(source.data, i * source.stride),
                source.stride,
                leaf.size,
                count,
                0,
            )
        i += count


@inlined
def copy_fields(s: State, sources: Span[HostInput], rows: Bytes, first: int, count: int, later: int) -> None:
    """Put so many input rows behind the headers at the start of `rows`. For `later`, see `copy_rows`."""
    stay_scalar()
    for k in range(len(s.obs) + len(s.plain)):
        leaf = s.obs[k] if k < len(s.obs) else s.plain[k - len(s.obs)]
        source, target = sources[leaf.column], bytes_from(rows, leaf.offset)
        values = bytes_from(source.data, first * source.stride)
        if len(leaf.terms):
            _copy_oldest_readings(leaf, target, s.row_size, values, source.stride, count)
        else:
            copy_rows(target, s.row_size, values, source.stride, leaf.frame, count, later)


@kernel
def _copy_oldest_readings(leaf: Leaf, rows: Bytes, size: int, values: Bytes, stride: int, count: int) -> None:
    for k in range(len(leaf.terms)):
        term = leaf.terms[k]
        copy_rows(
            bytes_from(rows, term.offset),
            size,
            bytes_from(values, term.start),
            stride,
            term.width,
            count,
            INPUTS_AHEAD,
        )


@kernel
def _go_on(
    s: State, sources: Span[HostInput], run: Span[RowPlan], first: int, id_: int, staging: Bytes
) -> int:
    """Write as many of one env's steps as just go on from the row before. Returns how many they are."""
    stay_scalar()
    size, env, head, count = s.row_size, run[0].env, s.heads[run[0].env], 0
    rewards, reward_stride = sources[REWARD].data, sources[REWARD].stride
    ends, end_stride = sources[TERMINATED].data, sources[TERMINATED].stride
    limits, limit_stride = sources[TRUNCATED].data, sources[TRUNCATED].stride
    if not (head.open and s.oldest <= head.newest == id_ - 1):
        return 0
    while count < len(run) and as_ints(run)[count] == USUAL + env:
        if ends[(first + count) * end_stride] | limits[(first + count) * limit_stride]:
            break
        count += 1
    streams = count * size >= _STREAMED_BYTES and len(s.rows) >= _UNCACHED_BYTES
    streams &= (address_of(s.rows) | size) % CACHE_LINE == 0 and size <= len(staging)
    most = len(staging) // size if streams else min(2 * _RUN_BYTES // size + 1, RUN_ROWS)
    model, step = bytes_at(address_of(block_of_ints()), HEADER_SIZE), head.steps
    _new_header(model, 0, s.pool.end, 0, env, 0.0).next = 1
    for done in range(0, count, most):
        some = min(most, count - done)
        place = part(s.rows, (row_of(s, id_) + done) * size, some * size)
        rows = part(staging, 0, some * size) if streams else place
        for j in range(some):
            copy(part(rows, j * size, HEADER_SIZE), model)
            header, at = header_at(rows, j * size), (first + done + j) * reward_stride
            header.step, header.reward = step + done + j, as_float32s(part(rewards, at, 4))[0]
        header_at(rows, (some - 1) * size).next = done + some < count
        copy_fields(s, sources, rows, first + done, some, 0 if streams else INPUTS_AHEAD)
        if streams:
            stream(place, rows)
    if streams:
        fence()
    if count:
        header_of(s, row_of(s, id_ - 1)).next = 1
        head.newest, head.steps = id_ + count - 1, step + count
    return count


@inlined
def _link_envs(s: State, sources: Span[HostInput], run: Span[RowPlan], first: int, id_: int, row: int) -> int:
    """`_link_step` for as many neighbouring envs as just go on from a held step. Returns their count."""
    stay_scalar()
    ring, size, env, heads, oldest, position = s.rows, s.row_size, run[0].env, s.heads, s.oldest, s.pool.end
    rewards, reward_stride = sources[REWARD].data, sources[REWARD].stride
    ends, end_stride = sources[TERMINATED].data, sources[TERMINATED].stride
    limits, limit_stride = sources[TRUNCATED].data, sources[TRUNCATED].stride
    for j in range(len(run)):
        i, at, head = first + j, (row + j) * size, heads[env + j]
        if ends[i * end_stride] | limits[i * limit_stride] or as_ints(run)[j] != USUAL + env + j:
            return j
        if not head.open or head.newest < oldest:
            return j
        distance = id_ + j - head.newest
        before = at - distance * size + len(ring) * (distance > row + j)
        header_at(ring, before).next = distance
        prefetch_to_write(ring, before + _LINKS_AHEAD * size + _LINK)
        prefetch_to_write(ring, at + _LINKS_AHEAD * size + _LINK)
        reward = as_float32s(part(rewards, i * reward_stride, 4))[0]
        _new_header(ring, at, position, head.steps, env + j, reward)
        head.newest, head.steps = id_ + j, head.steps + 1
    return len(run)


@kernel
def _link_step(
    s: State, sources: Span[HostInput], plan: RowPlan, i: int, id_: int, row: int, one_env: bool
) -> None:
    """Write input row i's header to `row`, unless that is -1, the link to it, and its pool entries."""
    head, has_next = s.heads[plan.env], sources[s.has_next]
    terminated, truncated = flag_of(sources[TERMINATED], i), flag_of(sources[TRUNCATED], i)
    placeholder = has_next.given and not flag_of(has_next, i)
    step = head.steps if head.open and plan.matches else 0
    s.episodes += step == 0
    s.breaks += step == 0 and head.open
    s.unshifted += plan.unshifted
    s.truncations += truncated
    s.double_endings += truncated and terminated
    s.placeholders += placeholder
    if row >= 0:
        reward = as_float32s(value_of(sources[REWARD], i, 4))[0]
        header = _new_header(s.rows, row * s.row_size, s.pool.end, step, plan.env, reward)
        header.terminated, header.marks = terminated, IS_TRUNCATED * truncated + IS_PLACEHOLDER * placeholder
        header.broke, header.unshifted = plan.broke, plan.unshifted
        if head.started and head.newest >= s.oldest:
            header_of(s, row_of(s, head.newest)).next = id_ - head.newest
        _write_pool(s, sources, plan, i, one_env and i > 0)
    head.newest, head.steps, head.started = id_, step + 1, True
    head.open = (s.flags_go_on or not (terminated or truncated)) and not placeholder


@inlined
def _new_header(ring: Bytes, at: int, pool: int, step: int, env: int, reward: float) -> Header:
    """Write a header with no flags and no link."""
    header = header_at(ring, at)
    header.pool, header.step, header.next, header.env, header.reward = pool, step, 0, env, reward
    header.terminated, header.marks, header.broke, header.unshifted = False, 0, False, False
    return header


@kernel
def _write_pool(s: State, sources: Span[HostInput], plan: RowPlan, i: int, chained: bool) -> None:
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
