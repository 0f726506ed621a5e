"""A buffer, seen as a checkpoint."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from fastbuf import nesting
from fastbuf._core import Core
from fastbuf._storage.schema import Records
from fastbuf._storage.structs import FrameRef
from fastbuf.arrays import Array
from fastbuf.checkpoint import frames, specs
from fastbuf.checkpoint.manifest import COUNTERS, Chunk, Manifest, StoredPriorities, StoredTransitions
from fastbuf.checkpoint.regions import regions, split_marks
from fastbuf.fields import Field
from fastbuf.frames import Framing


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
        others = (Framing(compressed=self._layout.inputs[x.column].compressed) for x in self._layout.plain)
        self.manifest = Manifest(
            s.capacity,
            core.place.output,
            s.key % 2**64,
            {name: getattr(s, member) for name, member in COUNTERS.items()},
            transitions,
            StoredPriorities(priority, s.beta, s.max_priority, core.max_assigned) if priority else None,
            specs.stored_fields(fields, chain(self._layout.framings, others), self._layout.vector_reward),
            unseeded=not core.seeding.given,
        )
        self._starts = {"rows": s.oldest, "priorities": s.oldest, "pool": s.pool.start, "heads": 0}
        if self._layout.compressed or self._layout.varying:
            self.manifest = self._with_stream_bytes()

    def _with_stream_bytes(self) -> Manifest:
        """The manifest comes first in a file, so the sizes of its streams take a pass of their own."""
        m, sizes = self.manifest, Counter[str]()
        for table in filter(m.tables.__contains__, specs.STREAM_TABLES):
            names = {f"{table}/{leaf.name}" for leaf in m.leaves_in(table) if leaf.has_stream(table)}
            for _, read in self._read(table, names):
                sizes.update({n: int(x.view(FrameRef)["size"].sum(dtype=np.int64)) for n, x in read.items()})

        def measured(leaf: specs.StoredField) -> specs.StoredField:
            return replace(leaf, stream_bytes=tuple(sizes[f"{t}/{leaf.name}"] for t in specs.STREAM_TABLES))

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
        names = {*fields, *(f"{table}/{leaf.name}" for leaf in self.manifest.leaves_in(table))}
        varying = [f"{table}/{leaf.name}" for leaf in self.manifest.leaves_in(table) if leaf.field.varies]
        for rows, read in self._read(table, names):
            if table == "rows" and self.manifest.marks_placeholders:
                split_marks(read)
            sizes = [read[name].view(FrameRef)["size"] for name in varying if name in read]
            for some, arrays in Chunk(rows, read).cut(sizes):
                if table != "priorities":
                    frames.to_file(table, self.manifest, self._layout, self._store, arrays)
                yield Chunk(some, {name: data.view(members[name][1].dtype) for name, data in arrays.items()})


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
