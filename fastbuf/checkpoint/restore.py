"""Make a buffer from a checkpoint. No kernel runs on it before everything that kernels trust is checked."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._core import restacking
from fastbuf._core.core import Core
from fastbuf._core.source import Place
from fastbuf._storage.schema import Records, Steps
from fastbuf.checkpoint import frames
from fastbuf.checkpoint.links import LinkChecker
from fastbuf.checkpoint.manifest import COUNTERS, PRIORITY_ARRAY, CheckpointSource, Chunk, Manifest, require
from fastbuf.checkpoint.overlap import background
from fastbuf.checkpoint.regions import POOL_POSITIONS, join_marks, regions
from fastbuf.checkpoint.specs import StoredField, StoredSpec
from fastbuf.fields import parts
from fastbuf.frames import default_axis


def converted(source: CheckpointSource, capacity: float, place: Place, given: dict[str, object]) -> Core[Any]:
    """A checkpoint's buffer, with these options for its frames. None stands for the saved one."""
    m = source.manifest
    given = {name: value for name, value in given.items() if value is not None}
    if not m.has_steps and (names := [name for name in given if name != "compress"]):
        raise ValueError(
            f"{names[0]} is for the observations of a ReplayBuffer, and this is a Buffer. Leave it out."
        )
    core = new_core(m, capacity, place, **given)
    # Only compression leaves the arrays of a file as they are.
    pairs = zip(core.layout.framings, m.obs, strict=True)
    if all(new._replace(compressed=old.framing.compressed) == old.framing for new, old in pairs):
        fill(core, source)
    else:
        fill(saved := new_core(m, capacity, Place(output="numpy", storage_dir=place.storage_dir)), source)
        restacking.copy_rows(saved, core)
    return core


def new_core(m: Manifest, capacity: float, place: Place, **changes: object) -> Core[Any]:
    """An empty one with the manifest's fields and options, but for `changes` to those for frames."""
    fields, t = nesting.map_leaves(lambda leaf: leaf.field, m.fields), m.transitions
    schema: Any
    if m.has_steps:
        schema = Steps.of(fields, **_frame_options(m) | changes)
    else:
        stored: Any = m.fields["action"] if t else m.fields
        compress = changes.get("compress", _option(stored, lambda leaf: leaf.framing.compressed))
        schema = Records(fields["action"] if t else fields, bool(t), compress)
    priority = m.priorities.options if m.priorities else None
    core = Core(schema, capacity, t and t.num_envs, priority, place, seed=0)
    if t:
        core.n_step, core.gamma = t.n_step, t.gamma
    return core


def _frame_options(m: Manifest) -> dict[str, object]:
    """Those that the `ReplayBuffer` had."""
    obs = m.fields["obs"]
    return {
        "frame_stack": _option(
            obs, lambda leaf: (leaf.framing.terms or leaf.frames) if leaf.frames > 1 else None
        ),
        "frame_axis": _option(obs, _axis),
        "compress": _option(obs, lambda leaf: leaf.framing.compressed),
        "store_as": _option(obs, lambda leaf: leaf.framing.store_as),
    }


def _axis(leaf: StoredField) -> int | None:
    """The first axis is named only where it is not the default."""
    if leaf.framing.last:
        return -1
    return 0 if leaf.frames > 1 and default_axis(leaf.field.shape, leaf.frames) else None


def _option(obs: StoredSpec, value_of: Callable[[StoredField], Hashable]) -> object:
    """The shortest option that gives each leaf its value. None and False are the default."""
    values = set(map(value_of, nesting.leaves_of(obs)))
    if isinstance(obs, StoredField) or len(values) == 1:
        return values.pop()
    by_key = {key: _option(part, value_of) for key, part in parts(obs)}
    return {key: value for key, value in by_key.items() if value is not None and value is not False}


def fill(core: Core[Any], source: CheckpointSource) -> None:
    """Fill a core from `new_core` with the newest rows that fit. If this raises, drop it."""
    m, store, capacity = source.manifest, core.store, core.layout.capacity
    kept = m.held[-capacity:]
    dropped = len(m.held) - len(kept)
    pool, placeholders = range(m.transitions.pooled if m.transitions else 0), 0

    def copy(table: str, first: int, skip: int, check: Callable[[Chunk], None] | None = None) -> None:
        """Copy a table whose first position is `first`. Skipped rows are read too, for the checksum."""
        memory = regions(table, m, core.layout, store)
        with background() as start:
            for chunk in source.chunks(table):
                if check:
                    check(chunk)
                position, skipped = first + chunk.rows.start, max(skip - chunk.rows.start, 0)
                frames.to_store(table, m, core.layout, store, chunk, position, skipped)
                for region in memory:
                    block = region.pack(len(chunk.rows), chunk.arrays, skipped)
                    # Half of a load is waiting for fresh pages of host memory, which the other thread does.
                    nbytes = block.nbytes if core.place.backend == "numba" else 0
                    start(nbytes, region.write, position + skipped, block)

    def check_steps(chunk: Chunk) -> None:
        nonlocal pool, placeholders
        positions = chunk.arrays[POOL_POSITIONS] = links.check_rows(chunk)
        if m.marks_placeholders:
            placeholders += join_marks(chunk.arrays)
        if dropped in chunk.rows:  # the pool begins with the entries of the first row that is kept
            pool = pool[positions[dropped - chunk.rows.start] :]

    if m.transitions:
        links = LinkChecker(m)
        copy("rows", m.held.start, dropped, check_steps)
        links.check_end_of_rows()
        if pool:
            entries = core.layout.page_entries
            store.reserve_pages(pool[-1] // entries - pool[0] // entries + 1)
        copy("pool", 0, pool.start)
        copy("heads", 0, 0, links.check_heads)
    else:
        copy("rows", m.held.start, dropped)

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
        core.max_priority = p.max_priority
