"""A buffer, seen as a checkpoint."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._core import Core
from fastbuf._storage.schema import Records
from fastbuf.arrays import Array
from fastbuf.checkpoint import frames, specs
from fastbuf.checkpoint.manifest import COUNTERS, Chunk, Manifest, StoredPriorities, StoredTransitions
from fastbuf.checkpoint.regions import regions, split_marks
from fastbuf.fields import Field


class Snapshot:
    """A `CheckpointSource` that reads a buffer's own memory. Get one from `frozen`."""

    def __init__(self, core: Core[Any]) -> None:
        self._layout, self._store, schema = core.layout, core.store, core.schema
        s, fields, transitions = self._store.state(), schema.fields, None
        if self._layout.envs:
            if records := isinstance(schema, Records):
                fields = {"obs": Field((0,)), "action": fields}
            else:
                reward = ["reward"] if self._layout.vector_reward else []
                fields = {name: fields[name] for name in ("obs", "action", *schema.extras, *reward)}
            pooled = s.pool.end - s.pool.start
            transitions = StoredTransitions(core.num_envs, core.n_step, core.gamma, pooled, records)
        priority = self._layout.priority
        self.manifest = Manifest(
            s.capacity,
            core.place.output,
            s.key % 2**64,
            {name: getattr(s, member) for name, member in COUNTERS.items()},
            transitions,
            StoredPriorities(priority, s.beta, s.max_priority, core.max_assigned) if priority else None,
            specs.stored_fields(fields, iter(self._layout.framings), self._layout.vector_reward),
            unseeded=not core.seeding.given,
        )
        self._starts = {"rows": s.oldest, "priorities": s.oldest, "pool": s.pool.start, "heads": 0}
        if any(framing.compressed for framing in self._layout.framings):
            self.manifest = self._with_lz4_bytes()

    def _with_lz4_bytes(self) -> Manifest:
        """The manifest comes first in a file, so the sizes of compressed frames take a pass of their own."""
        names = [leaf.name for leaf in self.manifest.obs if leaf.framing.compressed]
        sizes = Counter[str]()
        for table in ("rows", "pool"):
            for _, read in self._read(table, {f"{table}/{name}" for name in names}):
                sizes.update({name: int(refs.view(np.int64)[1::2].sum()) for name, refs in read.items()})

        def measured(leaf: specs.StoredField) -> specs.StoredField:
            return replace(leaf, lz4_bytes=(sizes[f"rows/{leaf.name}"], sizes[f"pool/{leaf.name}"]))

        return replace(self.manifest, fields=nesting.map_leaves(measured, self.manifest.fields))

    def _read(self, table: str, names: Collection[str]) -> Iterator[tuple[range, dict[str, Array]]]:
        """The bytes in the store, for each chunk."""
        memory = regions(table, self.manifest, self._layout, self._store)
        for rows in self.manifest.tables[table].spans():
            read = (region.read(self._starts[table] + rows.start, len(rows), names) for region in memory)
            yield rows, {name: data for arrays in read for name, data in arrays.items()}

    def chunks(self, table: str) -> Iterator[Chunk]:
        fields = self.manifest.tables[table].arrays
        if table == "defaults":
            yield Chunk(range(1), {n: np.frombuffer(f.default_bytes(), f.dtype) for n, f in fields.items()})
            return
        members = self.manifest.tables[table].members()
        for rows, read in self._read(table, {*fields, *(f"{table}/{o.name}" for o in self.manifest.obs)}):
            if table == "rows" and self.manifest.marks_placeholders:
                split_marks(read)
            if table != "priorities":
                frames.to_file(table, self.manifest, self._layout, self._store, read)
            yield Chunk(rows, {name: data.view(members[name][1].dtype) for name, data in read.items()})


@contextlib.contextmanager
def frozen(core: Core[Any]) -> Iterator[Snapshot]:
    """Keep other threads out of a buffer while it is read."""
    with core.lock:
        core.store.check()
        core.seeding.saved(core.generator()[0])  # the key that this process draws with
        snapshot = Snapshot(core)
        yield snapshot
        if core.store.held() != snapshot.manifest.held:  # the lock lets this thread's signal handlers in
            raise RuntimeError(
                "Rows were added or cleared while the buffer was being saved or copied, probably by a signal "
                "handler. Let the handler set a flag, and act on it afterwards."
            )
