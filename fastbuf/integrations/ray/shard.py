"""One shard: a `ReplayBuffer` that takes chunks from writers and requests from the learner."""

import secrets
from collections import deque
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbuf import arrays, checkpoint
from fastbuf._core import core_of, totals
from fastbuf._core.columns import stored_on_host
from fastbuf._read.protocol import ReadPlan
from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.blocks import as_runs
from fastbuf._storage.layout import ENV_IDS, IDS, WEIGHT
from fastbuf._storage.protocol import EACH_ENV, Columns, Pick
from fastbuf._storage.schema import STEP_FIELDS
from fastbuf.arrays import Array, Shape
from fastbuf.errors import EmptyBufferError
from fastbuf.integrations.ray import chunks, draws, saves
from fastbuf.integrations.ray.numbering import Numbering
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.parallel.refusals import left_out
from fastbuf.priority import masses_of
from fastbuf.replay import ReplayBuffer

# Numbers of rows, and either their priorities or a dict of fields.
Update = tuple[Array, Any]

# A chunk is unpacked so much at a time.
_BLOCK_BYTES = 1 << 21
# With more chunks than this put off, writers are told to wait.
_MOST_DEFERRED = 64
# Beyond one for each env, the writers that a shard remembers, in case Ray repeats a call of theirs.
_FORMER_WRITERS = 4096


class LearnerState(NamedTuple):
    """What comes with every call from the learner. A shard that has just restarted needs it too."""

    issued: int  # above every number that the learner has seen
    largest_elsewhere: float
    alpha: float | None
    cleared: int  # names the learner's latest `clear`, unless 0
    hold: int  # unless 0, it names a sampler's call, until whose end no row may come or go
    updates: list[Update]


class Status(NamedTuple):
    """What comes with every answer to the learner."""

    run: int  # differs after a restart
    restored: int  # the rows that this run began with
    issued: int  # above every number that this run has given out
    mass: float  # the size, if draws are uniform
    top: int  # above the number of every row held, whichever run gave it out
    draws: int  # where its generator stands
    largest: float  # the largest priority, seen or held
    stats: dict[str, Any]


class Shard:
    """Starts from the last save in `folder`, if there is one. So a restart needs nobody's help.

    It runs one call at a time, and so takes no locks.
    """

    def __init__(self, recipe: Recipe, index: int, backend: str, folder: Path | None) -> None:
        self._recipe, self._index = recipe, index
        self._run = secrets.randbits(63)
        self._numbering, self._numbered = Numbering(), False
        self._stale_updates = self._cleared = 0
        self._largest_elsewhere = 0.0
        self._hold, self._deferred = 0, deque[chunks.ShardChunk]()
        envs = len(recipe.envs_of(index))
        self._last_chunks = [(-1, -1)] * envs  # each env's latest writer, and its latest chunk
        if not self._restore(folder, backend):
            seed = self._own_seed(recipe.seed)
            self._buffer = recipe.buffer(recipe.capacity_of(index), num_envs=envs, backend=backend, seed=seed)
        self._core = core_of(self._buffer)
        self._restored = self._core.held()
        # The latest chunk that each writer has handed in, the longest silent first.
        self._taken = dict(sorted(self._last_chunks))

    def _own_seed(self, seed: int) -> int:
        return int(np.random.SeedSequence([seed, self._index]).generate_state(1, np.uint64)[0])

    def _restore(self, folder: Path | None, backend: str) -> bool:
        while save := saves.latest(folder):
            try:
                names = ("spans", "chunks", "stale_updates")
                notes = saves.read_notes(save / f"{self._index}.json", *names, cleared=0)
                buffer: ReplayBuffer = checkpoint.load(save / f"{self._index}.npz", backend=backend)
            except FileNotFoundError:
                if saves.latest(folder) == save:
                    raise
                continue  # a newer save has just replaced it
            self._buffer, self._numbering = buffer, Numbering(notes["spans"])
            self._last_chunks = [(writer, number) for writer, number in notes["chunks"]]
            self._stale_updates, self._cleared = notes["stale_updates"], notes["cleared"]
            return True
        return False

    def write(self, chunk: chunks.ShardChunk, oldest: int) -> bool | None:
        """Add a writer's steps, at the latest before the next read. Returns `is_behind()`.

        Returns None for a chunk that has overtaken another: it must be sent again. `oldest` is the first
        that the writer has no answer for. Any that are missing before it were lost, and will not come.
        """
        taken = self._taken.get(chunk.writer, -1)
        if chunk.number > max(taken + 1, oldest):
            return None
        if chunk.number > taken:
            self._taken.pop(chunk.writer, None)
            self._taken[chunk.writer] = chunk.number
            if len(self._taken) > len(self._last_chunks) + _FORMER_WRITERS:
                del self._taken[next(iter(self._taken))]
            self._deferred.append(chunk)
        if not self._hold:
            self.release()
        return self.is_behind()

    def is_behind(self) -> bool:
        """Whether writers must wait before they send more."""
        return len(self._deferred) > _MOST_DEFERRED

    def release(self) -> None:
        """End a hold, and add the chunks that came during it."""
        self._hold = 0
        while self._deferred:
            self._add(self._deferred.popleft())

    def _add(self, chunk: chunks.ShardChunk) -> None:
        """After a restart, chunks may be missing."""
        before = (chunk.writer, chunk.number - 1)
        if gaps := [env for env in chunk.envs if self._last_chunks[env] != before]:
            self._buffer.end_episode(gaps)
        priorities = chunk.priorities
        if priorities is not None and (missing := np.isnan(priorities)).any():
            initial = max(totals.leading_priority(self._core), self._largest_elsewhere)
            if self._core.priority_options("priority=").initial == "held":
                initial = initial or 1.0
            priorities = np.where(missing, initial, priorities)
        # The writer has checked them against the alpha of its own day.
        priority, refused = self._buffer.priority, []
        if priority and priorities is not None:
            refused = np.flatnonzero(priorities > priority.limit).tolist()

        # Rows are stored in the order of their adds, which is the age that `Recent` and `Decay` go by.
        bad = set(np.flatnonzero(np.isin(chunk.order, refused)).tolist() if refused else ())
        blocks = range(0, len(chunk.order), max(_BLOCK_BYTES // self._core.batch.draw_size, 1))
        for first, stop in pairwise(sorted({*blocks, *bad, *(row + 1 for row in bad), len(chunk.order)})):
            rows = chunk.order[first:stop]
            if first in bad:
                self._buffer.end_episode(chunk.env_ids[rows])
            else:
                self._add_rows(chunk, rows, None if priorities is None else priorities[rows])
        for env in chunk.envs:
            self._last_chunks[env] = (chunk.writer, chunk.number)
        if refused and priority and priorities is not None:
            raise left_out(priority, priorities[refused].tolist())

    def _add_rows(self, chunk: chunks.ShardChunk, rows: Array, priorities: Array | None) -> None:
        steps = chunks.unpack(chunk, self._recipe.fields, self._recipe.framings, rows)
        envs, ended = chunk.env_ids[rows].astype(np.int64), chunk.ended[rows]
        step = [steps.pop(name) for name in STEP_FIELDS]
        has_next = steps.pop("has_next", None)
        values, any_ended = self._core.schema.values(*step, steps, priorities, has_next=has_next), ended.any()
        for run, env in as_runs(envs, ended):
            if any_ended:
                self._buffer.end_episode(envs[run][ended[run]])
            some = [None if column is None else column[run] for column in values]
            some[ENV_IDS] = envs[run] if env == EACH_ENV else None
            self._core.add_unwatched(tuple(some), run.stop - run.start, env)

    def ask(self, learner: LearnerState, method: str, *arguments: Any) -> tuple[Status, Any]:
        """Apply the learner's updates, then call one of the methods below."""
        if not self._numbered:  # only the learner knows which numbers earlier runs gave out
            self._numbering.begin(self._restored.stop, learner.issued, self._restored.start)
            self._numbered = True
            if self._restored and learner.cleared not in (0, self._cleared):  # the save is from before it
                self._buffer.clear()
                self._restored = range(0)
        self._cleared = learner.cleared
        if learner.hold != self._hold or not learner.hold:  # the learner may have been kept from releasing
            self.release()
        self._hold, self._largest_elsewhere = learner.hold, learner.largest_elsewhere
        if learner.alpha is not None and learner.alpha != self._buffer.alpha:
            self._buffer.alpha = learner.alpha
        held = self._core.held()
        for numbers, values in learner.updates:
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
        return Status(
            self._run,
            len(self._restored),
            issued,
            float(stats.get("total_mass", stats["size"])),
            max(number for _, number in self._numbering.spans) + stats["added"],
            self._core.generator().draws,
            totals.leading_priority(self._core) if self._recipe.priority else 0.0,
            stats,
        )

    def _ids(self, local: object) -> Array:
        local = arrays.as_array("ids", local)
        return np.where(local < 0, -1, self._numbering.numbers(local) * self._recipe.shards + self._index)

    def _local(self, numbers: Array) -> Array:
        local = self._numbering.local(numbers, self._core.held())
        if (local < 0).any():
            absent = int(numbers[local < 0][0]) * self._recipe.shards + self._index
            raise IndexError(f"id {absent} is not held: it was evicted or lost. Pass ids from buffer.ids().")
        return local

    def _buffer_priorities(self, local: Array) -> Array:
        return arrays.as_array("priorities", self._buffer.priorities(local))

    def _plan(self, request: draws.ReadRequest) -> ReadPlan:
        self._buffer.gamma = request.gamma
        return self._core.plan(request.fields, request.window, target="host")

    def _columns(self, plan: ReadPlan, batch: Columns, count: int) -> dict[int, Array]:
        """The first rows of the columns that the learner's caller will see, with its ids and envs."""
        names, window = plan.batch.names, plan.batch.window
        wanted = [column for column in leaves_of(names) if column != WEIGHT]
        columns = {column: batch[column][:count] for column in wanted}
        if (column := names.get("env_id")) is not None:
            copied: Any = True
            if window and window.boundary != "edge":  # padding stays 0
                copied = columns[IDS][:, plan.batch.places(column)] >= 0
            columns[column] = columns[column] + copied * self._first_env
        return columns | {IDS: self._ids(columns[IDS])}

    @property
    def _first_env(self) -> int:
        return self._recipe.envs_of(self._index).start

    def nothing(self) -> None:
        """For the sake of the updates and the status."""

    def draw(
        self, seed: int, round_: int, rows: int, deadline: float, request: draws.ReadRequest
    ) -> draws.Drawn:
        core, window = self._core, request.window
        total, random = totals.masses(core, window), np.random.default_rng([seed, self._index, round_ + 1])
        times = draws.arrivals(random, total.mass, rows, deadline)
        if not (count := len(times)):
            return draws.Drawn(total, times, {}, None)
        # A buffer reuses the memory of batches of one size, and fresh memory costs more than spare rows.
        plan, step = self._plan(request), max(2 if window else 16, 1 << count.bit_length() >> 4)
        batch = core.sample(self._buffer, plan, (-(-count // step) * step,), n_step=request.n_step)
        masses = None
        if priority := self._buffer.priority:
            ids = batch[IDS][:count]
            masses = masses_of(priority, self._buffer_priorities(ids[:, window.before] if window else ids))
        return draws.Drawn(total, times, self._columns(plan, batch, count), masses)

    def get(self, numbers: Array, request: draws.ReadRequest) -> dict[int, Array]:
        plan, local = self._plan(request), self._local(numbers)
        try:
            batch = self._core.get(plan, local, request.n_step)
        except ValueError:  # which names the id that the row has here
            if (window := request.window) and window.rule:
                ids = self._ids(local)
                if len(others := ids[~np.isin(ids, self.starts(window))]):
                    raise inputs.not_a_start(f"id {others[0]}", window) from None
            raise
        return self._columns(plan, batch, len(local))

    def column(self, name: str) -> Any:
        if self._core.plan([name], target="host").batch.varying:
            return stored_on_host(self._core, self._buffer.ids(), [name])[name]
        column = map_leaves(lambda leaf: arrays.as_array(name, leaf), self._buffer.column(name))
        return column + self._first_env if name == "env_id" else column

    def starts(self, window: Window | None) -> Array:
        return self._ids(self._core.starts(window))

    def count(self, window: Window | None, newest: int) -> int:
        return totals.count_choices(self._core, window, newest)

    def log_mass(self, window: Window | None, half_life: float) -> float:
        return totals.log_decayed_mass(self._core, window, half_life)

    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Array:
        """`how` has the envs of the whole buffer."""
        if how.env_ids is None:
            return self._picked(window, shape, how)
        try:
            return self._picked(window, shape, how._replace(env_ids=how.env_ids - self._first_env))
        except EmptyBufferError:  # which names the number that the env has here
            if len(envs := np.unique(how.env_ids)) == 1:
                raise inputs.nothing_to_pick(range(1), window, shape, how, envs[0]) from None
        for env in envs:
            self.pick(window, (1,), how._replace(env_ids=np.array([env])))
        raise inputs.nothing_to_pick(range(1), window, shape, how, None)

    def _picked(self, window: Window | None, shape: Shape, how: Pick) -> Array:
        local = self._core.pick(window, shape, how)
        self._buffer.check()
        return self._ids(local)

    def seed(self, seed: int) -> None:
        self._buffer.seed(self._own_seed(seed))

    def rewind(self, draws: int) -> None:
        self._core.set_state(draws=draws)

    def largest_priority(self) -> float:
        return self._core.largest_priority()

    def set_max_priority(self, priority: float) -> None:
        self._buffer.max_priority = priority
        self._largest_elsewhere = 0.0

    def priorities(self, numbers: Array) -> Array:
        return self._buffer_priorities(self._local(numbers))

    def clear(self) -> None:
        self._buffer.clear()

    def save(self, save: Path, compress: bool) -> None:
        if not save.is_dir():
            raise FileNotFoundError(
                f"Shard {self._index} cannot see {save.parent}. Put checkpoint_dir on a file system that "
                "all machines share."
            )
        self._buffer.save(save / f"{self._index}.npz", compress=compress)
        notes = {"spans": self._numbering.spans, "chunks": self._last_chunks, "cleared": self._cleared}
        saves.write_notes(save / f"{self._index}.json", notes | {"stale_updates": self._stale_updates})
