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
from fastbuf.checkpoint.manifest import COUNTERS, Chunk, Manifest, Priorities, StoredTransitions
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
                fields = {
                    name: fields[name]
                    for name in ("obs", "action", *schema.extras, *["reward"] * self._layout.vector_reward)
                }
            pooled = s.pool.end - s.pool.start
            transitions = StoredTransitions(core.num_envs, core.n_step, core.gamma, pooled, records)
        priority = self._layout.priority
        self.manifest = Manifest(
            s.capacity,
            core.place.output,
            s.key % 2**64,
            {name: getattr(s, member) for name, member in COUNTERS.items()},
            transitions,
            Priorities(priority, s.beta, s.max_priority, core.max_assigned) if priority else None,
            specs.named(fields, iter(self._layout.framings), self._layout.vector_reward),
            unseeded=not core.seeding.given,
        )
        self._starts = {"rows": s.oldest, "priorities": s.oldest, "pool": s.pool.start, "heads": 0}
        if packed := self._measured([leaf for leaf in self.manifest.obs if leaf.framing.compressed]):
            fields = nesting.map_leaves(lambda leaf: packed.get(leaf.name, leaf), self.manifest.fields)
            self.manifest = replace(self.manifest, fields=fields)

    def _measured(self, leaves: list[specs.Stored]) -> dict[str, specs.Stored]:
        """By name, each with the bytes that its compressed frames take. One pass serves all."""
        sizes = Counter[str]()
        for table in ("rows", "pool") if leaves else ():
            for _, read in self._read(table, {f"{table}/{leaf.name}" for leaf in leaves}):
                sizes.update({name: int(refs.view(np.int64)[1::2].sum()) for name, refs in read.items()})
        return {
            leaf.name: replace(leaf, packed=(sizes[f"rows/{leaf.name}"], sizes[f"pool/{leaf.name}"]))
            for leaf in leaves
        }

    def _read(self, table: str, names: Collection[str]) -> Iterator[tuple[range, dict[str, Array]]]:
        """The bytes in the store, for each chunk."""
        memory = regions(table, self.manifest, self._layout, self._store)
        for rows in self.manifest.tables()[table].spans():
            read = (region.read(self._starts[table] + rows.start, len(rows), names) for region in memory)
            yield rows, {name: data for arrays in read for name, data in arrays.items()}

    def chunks(self, table: str) -> Iterator[Chunk]:
        layout = self.manifest.tables()[table]
        fields = layout.arrays
        if table == "defaults":
            yield Chunk(range(1), {n: np.frombuffer(f.default_bytes(), f.dtype) for n, f in fields.items()})
            return
        members, paged = layout.members(), table != "priorities" and self._layout.paged
        for rows, read in self._read(table, {*fields, *(f"{table}/{o.name}" for o in self.manifest.obs)}):
            if table == "rows" and self.manifest.marks_placeholders:
                split_marks(read)
            if paged:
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
