"""A buffer, seen as a checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbuf._core import Core
from fastbuf._storage.schema import Records
from fastbuf.checkpoint import specs
from fastbuf.checkpoint.manifest import COUNTERS, Chunk, Manifest, Priorities, Transitions
from fastbuf.checkpoint.regions import regions
from fastbuf.fields import Field


class Snapshot:
    """A `Source` that reads a buffer's own memory. Get one from `frozen`."""

    def __init__(self, core: Core[Any]) -> None:
        self._layout, self._store, schema = core.layout, core.store, core.schema
        s, fields, transitions = self._store.state(), schema.fields, None
        if self._layout.envs:
            if records := isinstance(schema, Records):
                fields = {"obs": Field((0,)), "action": fields}
            else:
                fields = {name: fields[name] for name in ("obs", "action", *schema.extras)}
            pooled = s.pool.end - s.pool.start
            transitions = Transitions(core.num_envs, core.n_step, core.gamma, pooled, records)
        priority = self._layout.priority
        self.manifest = Manifest(
            s.capacity,
            core.place.output,
            s.key % 2**64,
            {name: getattr(s, member) for name, member in COUNTERS.items()},
            transitions,
            Priorities(priority, s.beta, s.max_priority, core.max_assigned) if priority else None,
            specs.named(fields, iter(self._layout.stacks)),
        )
        self._starts = {"rows": s.oldest, "priorities": s.oldest, "pool": s.pool.start, "heads": 0}

    def chunks(self, table: str) -> Iterator[Chunk]:
        layout = self.manifest.tables()[table]
        fields = layout.arrays
        if table == "defaults":
            yield Chunk(range(1), {n: np.frombuffer(f.default_bytes(), f.dtype) for n, f in fields.items()})
            return
        memory = regions(table, self.manifest, self._layout, self._store)
        for rows in layout.spans():
            arrays = {
                name: data.view(fields[name].dtype)
                for region in memory
                for name, data in region.read(self._starts[table] + rows.start, len(rows), fields).items()
            }
            yield Chunk(rows, arrays)


@contextlib.contextmanager
def frozen(core: Core[Any]) -> Iterator[Snapshot]:
    """Keep other threads out of a buffer while it is read."""
    with core.lock:
        core.store.check()
        snapshot = Snapshot(core)
        yield snapshot
        if core.store.held() != snapshot.manifest.held:  # the lock lets this thread's signal handlers in
            raise RuntimeError(
                "Rows were added or cleared while the buffer was being saved or copied, probably by a signal "
                "handler. Let the handler set a flag, and act on it afterwards."
            )
