"""Make a buffer from a checkpoint. No kernel runs on it before everything that kernels trust is checked."""

from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf.base import BaseBuffer
from fastbuf.buffer import Buffer
from fastbuf.checkpoint.links import Links, require
from fastbuf.checkpoint.manifest import COUNTERS, PRIORITY_ARRAY, Manifest, Source
from fastbuf.checkpoint.regions import POOL_POSITIONS, Region, regions
from fastbuf.checkpoint.specs import stored_leaves
from fastbuf.fields import parts
from fastbuf.replay import ReplayBuffer


def new_buffer(m: Manifest, cls: type[Any] | None, capacity: float, **options: Any) -> Any:
    """An empty buffer with the manifest's fields and options. A subclass's own constructor is not run."""
    base: type[Any] = ReplayBuffer if m.transitions else Buffer
    buffer = object.__new__(cls or base)
    fields = nesting.map_leaves(lambda leaf: leaf.field, m.fields)
    if m.priorities:
        options["priority"] = m.priorities.options
    if t := m.transitions:
        obs, action = fields.pop("obs"), fields.pop("action")
        options |= {"num_envs": t.num_envs, "n_step": t.n_step, "gamma": t.gamma}
        options |= {"extras": fields, "frame_stack": _frame_stack(m.fields["obs"])}
        base.__init__(buffer, capacity, obs, action, **options)
    else:
        base.__init__(buffer, capacity, fields, **options)
    return buffer


def _frame_stack(obs: Any) -> Any:
    """The shortest option that gives each leaf its frames."""
    depths = {leaf.frames for leaf in stored_leaves(obs)}
    if len(depths) == 1:
        return None if depths == {1} else depths.pop()
    return {key: stack for key, part in parts(obs) if (stack := _frame_stack(part))}


def fill(buffer: BaseBuffer, source: Source) -> None:
    """Fill a buffer from `new_buffer` with the newest rows that fit. If this raises, drop the buffer."""
    m, store, capacity = source.manifest, buffer._store, buffer._layout.capacity
    kept = m.held[-capacity:]
    dropped = len(m.held) - len(kept)

    def memory(table: str) -> list[Region]:
        return regions(table, m, buffer._layout, store)

    # Dropped rows are read like the others, because a checksum covers a whole array.
    links = Links(m) if m.transitions else None
    pool = range(m.transitions.pooled if m.transitions else 0)
    (ring,) = memory("rows")
    for chunk in source.chunks("rows"):
        rows, arrays = chunk
        if links:
            arrays[POOL_POSITIONS] = links.check_rows(chunk)
            if dropped in rows:
                pool = pool[arrays[POOL_POSITIONS][dropped - rows.start] :]
        ring.write(m.held.start + rows.start, len(rows), arrays, max(dropped - rows.start, 0))

    if links:
        links.check_end_of_rows()
        if pool:
            entries = buffer._layout.page_entries
            store.reserve_pages(pool[-1] // entries - pool[0] // entries + 1)
        (pages,) = memory("pool")
        for rows, arrays in source.chunks("pool"):
            pages.write(rows.start, len(rows), arrays, max(pool.start - rows.start, 0))
        heads = memory("heads")
        for chunk in source.chunks("heads"):
            links.check_heads(chunk)
            for region in heads:
                region.write(chunk.rows.start, len(chunk.rows), chunk.arrays)

    s = store.state()
    for name, member in COUNTERS.items():
        setattr(s, member, m.counters[name])
    s.key, s.oldest, s.origin = m.key, kept.start, kept.start - kept.start % capacity
    s.pool.start, s.pool.end = pool.start, pool.stop
    if m.priorities:
        s.max_priority, s.beta = m.priorities.max_priority, m.priorities.beta
    store.restore(s)

    # The tree depends only on its leaves, so it comes out as it was. No priority tops the largest seen.
    for rows, arrays in source.chunks("priorities") if m.priorities else ():
        priorities = arrays[PRIORITY_ARRAY]
        require((priorities >= 0) & (priorities <= s.max_priority), "a priority is out of range")
        ids = m.held.start + np.arange(max(rows.start, dropped), rows.stop, dtype=np.int64)
        if len(ids):
            store.update_priorities(ids, priorities[-len(ids) :])
