"""`ring.add` for a buffer with paged leaves. It too checks that all fits before it changes anything."""

from fastbuf._storage.layout import PRIORITY
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._storage.structs import Bytes, Span, State
from fastbuf.backends.cpu.intake import HostInput, array_bytes, intake_at, read_inputs, value_of
from fastbuf.backends.cpu.lowering.intrinsics import (
    address_of,
    as_ints,
    bytes_at,
    call_lz4,
    copy,
    differing,
    part,
    release_gil,
    restore_gil,
)
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.paged.queues import Queue, append, as_refs, encoded, note_missing
from fastbuf.backends.cpu.paged.shuffles import shuffle
from fastbuf.backends.cpu.paged.structs import Paged, PagedLeaf, paged_at
from fastbuf.backends.cpu.ring import DECLINED, LONG_CALL_BYTES, NEEDS_PAGES, check_rows, not_shifted
from fastbuf.backends.cpu.rows import head_obs, header_of, pool_entry, row_bytes, row_of, state_at
from fastbuf.backends.cpu.writing import RowPlan, as_plans, write_priorities, write_rows

# A queue grows by at least this part of itself, which is then the most that it wastes.
LEAST_GROWTH = 64
_FEW_PAGES = 2

# The passes over a call's frames: count them at their full size, count them compressed, and store them.
_WORST, _EXACT, _STORE = range(3)


def add(
    paged: int,
    state: int,
    intake: int,
    inputs: Object,
    ids_array: Object,
    rows: int,
    env: int,
    described: bool,
) -> int:
    p, s, sources = paged_at(paged), state_at(state), intake_at(intake).sources
    ids, one_env = as_ints(array_bytes(ids_array, 8)), env != EACH_ENV
    plans = as_plans(ids)
    if not read_inputs(intake_at(intake), inputs, rows, False, described):
        return DECLINED
    added = check_rows(s, sources, plans, env)
    if added < 0:
        return DECLINED
    token = release_gil(added * (s.row_size + len(p.packed)) > LONG_CALL_BYTES)
    oldest = max(s.oldest, s.count + added - s.capacity)
    start = s.pool.end
    if len(s.obs):
        start = header_of(s, row_of(s, oldest)).pool if oldest < s.count else start
        end, entries = _plan(p, s, sources, plans, oldest, one_env), s.pool.page_entries
        s.pool.pages_needed = (end - 1) // entries - start // entries + 1 if end > s.pool.end else 0
    fits = False
    for task in range(_WORST, _STORE):
        _each_frame(p, s, sources, plans, oldest, one_env, task)
        # Growing by a little is better than compressing everything twice.
        settled = _lacks_little(p, p.rows, oldest) & _lacks_little(p, p.pool, start)
        fits = p.rows.missing == 0 and p.pool.missing == 0 and s.pool.pages_needed <= len(s.pool.pages)
        if settled or p.encode == 0:
            break
    if fits:
        s.oldest, s.origin, s.pool.start = oldest, oldest - oldest % s.capacity, start
        _each_frame(p, s, sources, plans, oldest, one_env, _STORE)
        if s.prioritized:
            write_priorities(s, sources[PRIORITY], plans)
        obs, plain = s.obs, s.plain
        s.obs, s.plain = p.other_obs, p.other_plain  # so that the references stay as they are
        write_rows(s, sources, plans, ids, one_env, bytes_at(0, 0))
        s.obs, s.plain = obs, plain
    restore_gil(token)
    if not fits:
        return NEEDS_PAGES
    return ids[0] if rows else -1


@kernel
def _frames_of(p: Paged, leaf: PagedLeaf, source: HostInput, i: int, scratch: Bytes) -> Bytes:
    """An input's stack, with one frame after the other. It may be put in `scratch` for that."""
    if leaf.place.varies:
        return encoded(value_of(source, i, 8))
    value = value_of(source, i, leaf.frames * leaf.frame)
    if leaf.place.run == 0:
        return value
    for j in range(leaf.frames):
        p.planes[j] = address_of(scratch) + j * leaf.frame
    shuffle(leaf, p.planes, value, False)
    return part(scratch, 0, len(value))


@kernel
def same(first: Bytes, second: Bytes) -> bool:
    """Whether the first starts with the second."""
    return differing(first, 0, second, 0, len(second), 1) == 0


@kernel
def _head(leaf: PagedLeaf, env: int) -> Bytes:
    if leaf.place.varies:
        return encoded(part(leaf.heads, env * 8, 8))
    return part(leaf.heads, env * leaf.frames * leaf.frame, leaf.frames * leaf.frame)


@kernel
def _plan(
    p: Paged, s: State, sources: Span[HostInput], plans: Span[RowPlan], oldest: int, one_env: bool
) -> int:
    """As in `ring`. Returns where the pool will end."""
    id_, end = s.count, s.pool.end
    for i in range(len(plans)):
        plan = plans[i]
        env, chained = plan.env, one_env and i > 0
        if env < 0:
            continue
        started = chained or s.heads[env].started
        matches, shifts, number = started, True, 0
        for k in range(len(s.obs)):
            column, after = sources[s.obs[k].column], sources[s.obs[k].next_column]
            size = s.obs[k].size
            if s.obs[k].varies:
                leaf, number = p.leaves[number], number + 1
                obs = encoded(value_of(column, i, 8))
                before = encoded(value_of(after, i - 1, 8)) if chained else _head(leaf, env)
                matches = matches and len(obs) == len(before) and same(obs, before)
                continue
            if p.other_obs[k].size == size:
                obs = value_of(column, i, size)
                before = part(head_obs(s, env), s.obs[k].obs_offset, size)
                shifts = shifts and not not_shifted(s.obs[k], column, after, i, 1)
            else:
                leaf, number = p.leaves[number], number + 1
                size, frame = leaf.frames * leaf.frame, leaf.frame
                obs = _frames_of(p, leaf, column, i, p.first)
                next_obs = _frames_of(p, leaf, after, i, p.second)
                before = _head(leaf, env)
                shifts = shifts and same(next_obs, part(obs, frame, size - frame))
            if chained:
                matches = matches and same(value_of(column, i, size), value_of(after, i - 1, size))
            else:
                matches = matches and same(obs, before)
        broke = started and not matches and (id_ - 1 if chained else s.heads[env].newest) >= oldest
        plan.matches, plan.broke, plan.unshifted = matches, broke, not shifts
        end += broke + (not shifts and id_ >= oldest)
        id_ += 1
    return end


@kernel
def _each_frame(
    p: Paged, s: State, sources: Span[HostInput], plans: Span[RowPlan], oldest: int, one_env: bool, task: int
) -> None:
    """Count or store the frames that the rows and their pool entries need. Storing also renews the heads."""
    p.rows.wanted = p.pool.wanted = 0
    id_, position = s.count, s.pool.end
    for i in range(len(plans)):
        plan = plans[i]
        if plan.env < 0:
            continue
        # The parts of a step: its own frame, the predecessor's next_obs if it broke, its obs if unshifted.
        for piece in range(3 if id_ >= oldest else 0):
            if (piece == 1 and not plan.broke) or (piece == 2 and not plan.unshifted):
                continue
            queue, owner = (p.pool, position) if piece else (p.rows, id_)
            for k in range(p.in_obs if piece else len(p.leaves)):
                leaf, place = p.leaves[k], p.leaves[k].place
                if task == _WORST and not place.varies:
                    frames = bytes_at(0, leaf.frames * leaf.frame)  # only their size counts
                elif piece == 1 and not (one_env and i > 0):
                    frames = _head(leaf, plan.env)
                else:
                    column = place.next_column if piece == 1 else place.column
                    frames = _frames_of(p, leaf, sources[column], i - (piece == 1), p.first)
                size = len(frames) if place.varies else leaf.frame
                if piece == 0 and plan.unshifted and k < p.in_obs:
                    size = 0  # a row refers to no frame of its own if the pool has them all
                for j in range(leaf.frames if piece else 1):
                    frame = part(frames, j * size, size)
                    if task != _WORST and leaf.compressed and size:
                        packed = call_lz4(p.encode, frame, part(p.packed, 0, size - 1))
                        frame = part(p.packed, 0, packed) if packed > 0 else frame
                    if task != _STORE:
                        queue.wanted += len(frame)
                    elif piece:
                        refs = part(pool_entry(s, position), place.obs_offset, place.size)
                        append(queue, frame, owner, as_refs(refs)[j])
                    else:
                        refs = part(row_bytes(s, row_of(s, id_)), place.offset, place.frame)
                        append(queue, frame, owner, as_refs(refs)[0])
            position += piece > 0
        for k in range(p.in_obs if task == _STORE and not (one_env and i + 1 < len(plans)) else 0):
            _renew_head(p, s, p.leaves[k], sources[p.leaves[k].place.next_column], i, plan.env)
        id_ += 1


@kernel
def _renew_head(p: Paged, s: State, leaf: PagedLeaf, source: HostInput, i: int, env: int) -> None:
    newest = _frames_of(p, leaf, source, i, _head(leaf, env))
    if leaf.place.varies:
        # The head and the input swap their objects, so the old one is freed with the call's array.
        heads, item = as_ints(leaf.heads), as_ints(value_of(source, i, 8))
        heads[env], item[0] = item[0], heads[env]
        ref = as_refs(part(head_obs(s, env), leaf.place.obs_offset, leaf.place.size))[0]
        ref.address, ref.size = address_of(newest), len(newest)
    elif leaf.place.run == 0:
        copy(_head(leaf, env), newest)


@kernel
def _lacks_little(p: Paged, queue: Queue, oldest: int) -> bool:
    note_missing(queue, oldest)
    return queue.missing <= max(_FEW_PAGES * p.least_page, queue.capacity // LEAST_GROWTH)
