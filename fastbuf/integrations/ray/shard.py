"""One shard: a `ReplayBuffer` that takes chunks from writers and requests from the learner."""

import math
import secrets
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbuf import arrays, checkpoint
from fastbuf.arrays import Array
from fastbuf.batch import Batch
from fastbuf.errors import BufferWarning
from fastbuf.integrations.ray import chunks, columns, draws, saves
from fastbuf.integrations.ray.numbering import Numbering
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.replay import ReplayBuffer

# Numbers of rows, and either their priorities or a dict of fields.
Update = tuple[Array, Any]


class Status(NamedTuple):
    """What comes with every answer to the learner."""

    life: int  # differs after a restart
    restored: int  # the rows that this life began with
    issued: int  # above every number that this life has given out
    mass: float  # the size, if draws are uniform
    least: float  # the least positive mass if weights need it, and otherwise infinity
    largest: float  # the largest priority, seen or held
    stats: dict[str, Any]


class Shard:
    """Starts from the last save in `folder`, if there is one. So a restart needs nobody's help."""

    def __init__(self, recipe: Recipe, index: int, backend: str, folder: Path | None) -> None:
        self._recipe, self._index = recipe, index
        self._life = secrets.randbits(63)
        self._numbering, self._numbered = Numbering(), False
        self._stale_updates = 0
        self._largest_elsewhere = 0.0
        envs = len(recipe.envs_of(index))
        self._last_chunks = [(-1, -1)] * envs  # each env's latest writer, and its latest chunk
        if not self._restore(folder, backend):
            seed = int(np.random.SeedSequence([recipe.seed, index]).generate_state(1, np.uint64)[0])
            self._buffer = recipe.buffer(recipe.capacity_of(index), num_envs=envs, backend=backend, seed=seed)
        self._restored = self._held()

    def _restore(self, folder: Path | None, backend: str) -> bool:
        while save := saves.latest(folder):
            try:
                notes = saves.read_notes(save / f"{self._index}.json", "spans", "chunks", "stale_updates")
                buffer: ReplayBuffer = checkpoint.load(save / f"{self._index}.npz", backend=backend)
            except FileNotFoundError:
                if saves.latest(folder) == save:
                    raise
                continue  # a newer save has just replaced it
            self._buffer, self._numbering = buffer, Numbering(notes["spans"])
            self._last_chunks = [(writer, number) for writer, number in notes["chunks"]]
            self._stale_updates = notes["stale_updates"]
            return True
        return False

    def _held(self) -> range:
        stats = self._buffer.stats()
        return range(stats["added"] - stats["size"], stats["added"])

    def write(self, chunk: chunks.Chunk) -> None:
        """Add a writer's steps. After a restart, chunks may be missing, or come twice."""
        last = [self._last_chunks[env] for env in chunk.envs]
        if any(writer == chunk.writer and number >= chunk.number for writer, number in last):
            return
        before = (chunk.writer, chunk.number - 1)
        if gaps := [env for env, seen in zip(chunk.envs, last, strict=True) if seen != before]:
            self._buffer.end_episode(gaps)
        priorities = chunk.priorities
        if priorities is not None and (missing := np.isnan(priorities)).any():
            initial = max(columns.largest_priority(self._buffer), self._largest_elsewhere) or 1.0
            priorities = np.where(missing, initial, priorities)

        rows = slice(0, 0)
        with warnings.catch_warnings(action="ignore", category=BufferWarning):  # the writer has given them
            for env, count, ended in chunk.runs:
                rows = slice(rows.stop, rows.stop + count)
                if ended:
                    self._buffer.end_episode([env])
                steps = chunks.unpack(chunk, self._recipe.fields, self._recipe.stacks, rows)
                self._buffer.extend(
                    **steps, env_id=env, priority=None if priorities is None else priorities[rows]
                )
        for env in chunk.envs:
            self._last_chunks[env] = (chunk.writer, chunk.number)

    def ask(
        self, issued: int, largest_elsewhere: float, updates: list[Update], method: str, *arguments: Any
    ) -> tuple[Status, Any]:
        """Apply the learner's updates, then call one of the methods below."""
        if not self._numbered:  # only the learner knows which numbers earlier lives gave out
            self._numbering.begin(self._restored.stop, issued, self._restored.start)
            self._numbered = True
        self._largest_elsewhere = largest_elsewhere
        held = self._held()
        for numbers, values in updates:
            local = self._numbering.local(numbers, held)
            self._stale_updates += int(np.count_nonzero(local < 0))
            if isinstance(values, dict):
                self._buffer.update(local, **values)
            else:
                self._buffer.update_priorities(local, values)
        result = getattr(self, method)(*arguments)
        return self._status(), result

    def _status(self) -> Status:
        stats = self._buffer.stats() | {"stale_updates": self._stale_updates}
        issued = self._numbering.next_number(stats["added"])
        least, largest = math.inf, 0.0
        if self._recipe.priority:
            least, largest = columns.least_mass(self._buffer), columns.largest_priority(self._buffer)
        return Status(self._life, len(self._restored), issued, _mass(stats), least, largest, stats)

    def _ids(self, local: Any) -> Array:
        numbers = self._numbering.numbers(arrays.as_array("ids", local))
        return np.asarray(numbers * self._recipe.shards + self._index)

    def _local(self, numbers: Array) -> Array:
        local = self._numbering.local(numbers, self._held())
        if (local < 0).any():
            absent = int(numbers[local < 0][0]) * self._recipe.shards + self._index
            raise IndexError(f"id {absent} is not held: it was evicted or lost. Pass ids from buffer.ids().")
        return local

    def _buffer_priorities(self, local: Array) -> Array:
        return arrays.as_array("priorities", self._buffer.priorities(local))

    def _columns(self, batch: Batch) -> list[Array]:
        batch.ids = self._ids(batch.ids)
        return columns.of_batch(self._buffer, batch)

    def nothing(self) -> None:
        """For the sake of the updates and the status."""

    def draw(self, round_: int, rows: int, deadline: float, n_step: int, gamma: float) -> draws.Drawn | None:
        buffer = self._buffer
        random = np.random.default_rng([self._recipe.seed, self._index, round_ + 1])
        times = draws.arrivals(random, _mass(buffer.stats()), rows, deadline)
        if not len(times):
            return None
        buffer.n_step, buffer.gamma = n_step, gamma
        # A buffer reuses the memory of batches of one size, and fresh memory costs more than spare rows.
        count, step = len(times), max(16, 1 << len(times).bit_length() >> 4)
        batch = buffer.sample(-(-count // step) * step)
        priorities = self._buffer_priorities(batch.ids[:count]) if buffer.priority else None
        return draws.Drawn(times, [column[:count] for column in self._columns(batch)], priorities)

    def get(self, numbers: Array, n_step: int, gamma: float) -> list[Array]:
        self._buffer.gamma = gamma
        return self._columns(self._buffer.get(self._local(numbers), n_step=n_step))

    def priorities(self, numbers: Array) -> Array:
        return self._buffer_priorities(self._local(numbers))

    def ids(self) -> Array:
        return self._ids(self._buffer.ids())

    def clear(self) -> None:
        self._buffer.clear()

    def save(self, save: Path, compress: bool) -> None:
        if not save.is_dir():
            raise FileNotFoundError(
                f"Shard {self._index} cannot see {save.parent}. Put checkpoint_dir on a file system that "
                "all machines share."
            )
        self._buffer.save(save / f"{self._index}.npz", compress=compress)
        notes = {"spans": self._numbering.spans, "chunks": self._last_chunks}
        saves.write_notes(save / f"{self._index}.json", notes | {"stale_updates": self._stale_updates})


def _mass(stats: dict[str, Any]) -> float:
    return float(stats.get("total_mass", stats["size"]))
