"""Make a buffer from a checkpoint. No kernel runs on it before everything that kernels trust is checked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._core.core import Core, Place
from fastbuf._storage.schema import Records, Steps
from fastbuf.checkpoint import frames
from fastbuf.checkpoint.links import LinkChecker, require
from fastbuf.checkpoint.manifest import COUNTERS, PRIORITY_ARRAY, CheckpointSource, Manifest
from fastbuf.checkpoint.overlap import behind
from fastbuf.checkpoint.regions import POOL_POSITIONS, Region, join_marks, regions
from fastbuf.checkpoint.specs import Stored
from fastbuf.fields import parts
from fastbuf.frames import default_axis


def new_core(m: Manifest, capacity: float, place: Place, compress: Any = None) -> Core[Any]:
    """An empty one with the manifest's fields and options, unless `compress` is given."""
    fields, t = nesting.map_leaves(lambda leaf: leaf.field, m.fields), m.transitions
    schema: Any
    if m.has_steps:
        obs = m.fields["obs"]
        frame_stack = _option(obs, lambda leaf: leaf.frames if leaf.frames > 1 else None)
        frame_axis = _option(obs, _axis)
        compress = _option(obs, lambda leaf: leaf.framing.compressed) if compress is None else compress
        schema = Steps.of(fields, frame_stack, frame_axis, compress)
    elif compress is not None and compress is not False:
        raise ValueError(
            "compress is for the observations of a ReplayBuffer, and this is a Buffer. Leave it out."
        )
    else:
        schema = Records(fields["action"], linked=True) if t else Records(fields)
    priority = m.priorities.options if m.priorities else None
    core = Core(schema, capacity, t and t.num_envs, priority, place, seed=0)
    if t:
        core.n_step, core.gamma = t.n_step, t.gamma
    return core


def _axis(leaf: Stored) -> int | None:
    """The first axis is named only where it is not the default."""
    if leaf.framing.last:
        return -1
    return 0 if leaf.frames > 1 and default_axis(leaf.field.shape, leaf.frames) else None


def _option(obs: Any, value_of: Callable[[Stored], Any]) -> Any:
    """The shortest option that gives each leaf its value. None and False are the default."""
    values = set(map(value_of, nesting.leaves_of(obs)))
    if len(values) == 1:
        return values.pop()
    by_key = {key: _option(part, value_of) for key, part in parts(obs)}
    return {key: value for key, value in by_key.items() if value is not None and value is not False}


def fill(core: Core[Any], source: CheckpointSource) -> None:
    """Fill a core from `new_core` with the newest rows that fit. If this raises, drop it."""
    m, store, capacity = source.manifest, core.store, core.layout.capacity
    kept = m.held[-capacity:]
    dropped = len(m.held) - len(kept)

    def memory(table: str) -> list[Region]:
        return regions(table, m, core.layout, store)

    # Dropped rows are read like the others, because a checksum covers a whole array.
    links = LinkChecker(m) if m.transitions else None
    pool = range(m.transitions.pooled if m.transitions else 0)
    (ring,), placeholders = memory("rows"), 0
    with behind() as start:
        for chunk in source.chunks("rows"):
            rows, arrays = chunk
            first, skip = m.held.start + rows.start, max(dropped - rows.start, 0)
            if links:
                arrays[POOL_POSITIONS] = links.check_rows(chunk)
                placeholders += join_marks(arrays) if m.marks_placeholders else 0
                if dropped in rows:
                    pool = pool[arrays[POOL_POSITIONS][dropped - rows.start] :]
                frames.to_store("rows", m, core.layout, store, chunk, first, skip)
            block = ring.packed(len(rows), arrays, skip)
            # Half of a load is the system's supply of fresh pages, which the other thread waits for.
            start(block.nbytes if core.place.backend == "numba" else 0, ring.put, first + skip, block)

    if links:
        links.check_end_of_rows()
        if pool:
            entries = core.layout.page_entries
            store.reserve_pages(pool[-1] // entries - pool[0] // entries + 1)
        (pages,) = memory("pool")
        for chunk in source.chunks("pool"):
            rows, arrays = chunk
            frames.to_store("pool", m, core.layout, store, chunk, rows.start, max(pool.start - rows.start, 0))
            pages.write(rows.start, len(rows), arrays, max(pool.start - rows.start, 0))
        heads = memory("heads")
        for chunk in source.chunks("heads"):
            links.check_heads(chunk)
            frames.to_store("heads", m, core.layout, store, chunk, chunk.rows.start, 0)
            for region in heads:
                region.write(chunk.rows.start, len(chunk.rows), chunk.arrays)

    s = store.state()
    for name, member in COUNTERS.items():
        setattr(s, member, m.counters[name])
    s.key, s.oldest, s.origin = m.key, kept.start, kept.start - kept.start % capacity
    s.pool.start, s.pool.end, s.placeholders = pool.start, pool.stop, placeholders
    if m.priorities:
        s.max_priority, s.beta = m.priorities.max_priority, m.priorities.beta
    store.restore(s)
    core.seeding.restored(not m.unseeded, s.key)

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
