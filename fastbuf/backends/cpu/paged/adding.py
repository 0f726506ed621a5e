"""`ring.add` for a buffer with paged leaves. It too checks that all fits before it changes anything."""

import ctypes

from fastbuf._storage.layout import PRIORITY
from fastbuf._storage.protocol import EACH_ENV
from fastbuf._storage.structs import Bytes, FrameRef, Span, State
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
from fastbuf.backends.cpu.paged.shuffles import shuffle
from fastbuf.backends.cpu.paged.structs import Page, Paged, PagedLeaf, Queue, as_refs, page_at, paged_at
from fastbuf.backends.cpu.ring import (
    DECLINED,
    LONG_CALL_BYTES,
    NEEDS_PAGES,
    RowPlan,
    as_plans,
    check_rows,
    not_shifted,
    write_priorities,
    write_rows,
)
from fastbuf.backends.cpu.rows import head_obs, header_of, pool_entry, row_bytes, row_of, state_at

PAGE_HEADER = ctypes.sizeof(Page)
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
    start = header_of(s, row_of(s, oldest)).pool if oldest < s.count else s.pool.end
    end = _plan(p, s, sources, plans, oldest, one_env)
    entries = s.pool.page_entries
    s.pool.pages_needed = (end - 1) // entries - start // entries + 1 if end > s.pool.end else 0
    fits = False
    for task in range(_WORST, _STORE):
        _each_frame(p, s, sources, plans, oldest, one_env, task)
        # Growing by a little is better than compressing everything twice.
        settled = _note_missing(p.rows, oldest) & _note_missing(p.pool, start)
        fits = p.rows.missing == 0 and p.pool.missing == 0 and s.pool.pages_needed <= len(s.pool.pages)
        if settled:
            break
    if fits:
        s.oldest, s.origin, s.pool.start = oldest, oldest - oldest % s.capacity, start
        _each_frame(p, s, sources, plans, oldest, one_env, _STORE)
        if s.prioritized:
            write_priorities(s, sources[PRIORITY], plans)
        leaves, s.obs = s.obs, p.others  # so that the references stay as they are
        write_rows(s, sources, plans, ids, one_env)
        s.obs = leaves
    restore_gil(token)
    if not fits:
        return NEEDS_PAGES
    return ids[0] if rows else -1


@kernel
def _frames_of(p: Paged, leaf: PagedLeaf, source: HostInput, i: int, scratch: Bytes) -> Bytes:
    """An input's stack, with one frame after the other. It may be put in `scratch` for that."""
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
            if p.others[k].size == size:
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
    for queue in (p.rows, p.pool):
        queue.trial_used, queue.trial_pages = queue.used, 0
    id_, position = s.count, s.pool.end
    for i in range(len(plans)):
        plan = plans[i]
        if plan.env < 0:
            continue
        # The parts of a step: its own frame, the predecessor's next_obs if it broke, its obs if unshifted.
        for piece in range(3 if id_ >= oldest else 0):
            if (piece == 1 and not plan.broke) or (piece == 2 and not plan.unshifted):
                continue
            for k in range(len(p.leaves)):
                leaf = p.leaves[k]
                frames = _head(leaf, plan.env)
                if task != _WORST and (piece != 1 or (one_env and i > 0)):
                    column = leaf.place.next_column if piece == 1 else leaf.place.column
                    frames = _frames_of(p, leaf, sources[column], i - (piece == 1), p.first)
                # A row refers to no frame of its own if the pool has them all.
                for j in range(leaf.frames if piece else not plan.unshifted):
                    frame = part(frames, j * leaf.frame, leaf.frame)
                    if task != _WORST and leaf.compressed:
                        size = call_lz4(p.encode, frame, part(p.packed, 0, leaf.frame - 1))
                        frame = part(p.packed, 0, size) if size > 0 else frame
                    if task != _STORE:
                        _count(p.pool if piece else p.rows, len(frame))
                    elif piece:
                        refs = part(pool_entry(s, position), leaf.place.obs_offset, leaf.place.size)
                        _append(p.pool, frame, position, as_refs(refs)[j])
                    else:
                        refs = part(row_bytes(s, row_of(s, id_)), leaf.place.offset, leaf.place.frame)
                        _append(p.rows, frame, id_, as_refs(refs)[0])
                if task == _STORE and piece == 0 and plan.unshifted:
                    ref = as_refs(part(row_bytes(s, row_of(s, id_)), leaf.place.offset, leaf.place.frame))[0]
                    ref.address = ref.size = 0
            position += piece > 0
        for k in range(len(p.leaves) if task == _STORE and not (one_env and i + 1 < len(plans)) else 0):
            leaf = p.leaves[k]
            newest = _frames_of(p, leaf, sources[leaf.place.next_column], i, _head(leaf, plan.env))
            if leaf.place.run == 0:
                copy(_head(leaf, plan.env), newest)
        id_ += 1


@kernel
def _count(queue: Queue, size: int) -> None:
    if queue.trial_used + size > queue.page_capacity:
        queue.trial_used, queue.trial_pages = 0, queue.trial_pages + 1
    queue.trial_used += size


@kernel
def _append(queue: Queue, frame: Bytes, owner: int, ref: FrameRef) -> None:
    if queue.used + len(frame) > queue.page_capacity:
        queue.page, queue.used = page_at(queue.page).next, 0
    ref.address, ref.size = queue.page + PAGE_HEADER + queue.used, len(frame)
    copy(bytes_at(ref.address, len(frame)), frame)
    page_at(queue.page).last = owner
    queue.used += len(frame)


@kernel
def _note_missing(queue: Queue, oldest: int) -> bool:
    """Compare the pages that were counted with those that will be free. Returns whether few are missing."""
    missing, page = queue.trial_pages, page_at(queue.page).next
    while missing and page != queue.page and page_at(page).last < oldest:
        missing, page = missing - 1, page_at(page).next
    queue.missing = missing
    return missing <= max(_FEW_PAGES, queue.count // LEAST_GROWTH)
