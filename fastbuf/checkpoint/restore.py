"""Make a buffer from a checkpoint. No kernel runs on it before everything that kernels trust is checked."""

from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._core.core import Core, Place
from fastbuf._storage.schema import Records, Steps
from fastbuf.checkpoint.links import Links, require
from fastbuf.checkpoint.manifest import COUNTERS, PRIORITY_ARRAY, Manifest, Source
from fastbuf.checkpoint.regions import POOL_POSITIONS, Region, regions
from fastbuf.fields import parts
from fastbuf.nesting import leaves_of


def new_core(m: Manifest, capacity: float, place: Place) -> Core[Any]:
    """An empty one with the manifest's fields and options."""
    fields, t = nesting.map_leaves(lambda leaf: leaf.field, m.fields), m.transitions
    schema: Any
    if m.has_steps:
        schema = Steps.of(fields, _frame_stack(m.fields["obs"]))
    else:
        schema = Records(fields["action"], linked=True) if t else Records(fields)
    priority = m.priorities.options if m.priorities else None
    core = Core(schema, capacity, t and t.num_envs, priority, place, seed=0)
    if t:
        core.n_step, core.gamma = t.n_step, t.gamma
    return core


def _frame_stack(obs: Any) -> Any:
    """The shortest option that gives each leaf its frames."""
    depths = {leaf.frames for leaf in leaves_of(obs)}
    if len(depths) == 1:
        return None if depths == {1} else depths.pop()
    return {key: stack for key, part in parts(obs) if (stack := _frame_stack(part))}


def fill(core: Core[Any], source: Source) -> None:
    """Fill a core from `new_core` with the newest rows that fit. If this raises, drop it."""
    m, store, capacity = source.manifest, core.store, core.layout.capacity
    kept = m.held[-capacity:]
    dropped = len(m.held) - len(kept)

    def memory(table: str) -> list[Region]:
        return regions(table, m, core.layout, store)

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
            entries = core.layout.page_entries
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

    if not (p := m.priorities):
        return
    # The tree depends only on its leaves, so it comes out as it was.
    largest = p.options.limit if p.max_assigned else p.max_priority
    for rows, arrays in source.chunks("priorities"):
        priorities = arrays[PRIORITY_ARRAY]
        require((priorities >= 0) & (priorities <= largest), "a priority is out of range")
        ids = m.held.start + np.arange(max(rows.start, dropped), rows.stop, dtype=np.int64)
        if len(ids):
            store.update_priorities(ids, priorities[-len(ids) :])
    if p.max_assigned:
        core.set_max_priority(p.max_priority)
