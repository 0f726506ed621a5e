"""The learner's `Source`: it checks options and delivers batches as any does, but its rows are in shards."""

import dataclasses
import math
import secrets
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbuf._core import seeds
from fastbuf._core.columns import for_caller
from fastbuf._core.mixing import delivering, scatter
from fastbuf._core.source import Place, Source
from fastbuf._delivery.leases import KeptMemory
from fastbuf._delivery.upload import HostHandoff, host_handoff
from fastbuf._read import undo
from fastbuf._read.picks import envs_in_blocks
from fastbuf._read.protocol import GoalStep, ReadPlan, Request
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.layout import IDS, PRIORITY, WEIGHT
from fastbuf._storage.protocol import OWN_BETA, Generator, Pick
from fastbuf._storage.schema import ONLY_FIELDS, Steps
from fastbuf._util import bfloat16
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch
from fastbuf.integrations.ray import draws, picks
from fastbuf.integrations.ray.links import ShardLinks
from fastbuf.integrations.ray.numbering import ROOM
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.nesting import find, leaves_of, map_leaves, part_at

Parts = list[tuple[Array, dict[int, Array]]]  # slots in a batch, and the columns for them


class ShardedPlan(NamedTuple):
    batch: BatchLayout
    handoff: HostHandoff


def _prepare(kept: KeptMemory, place: Place, batch: BatchLayout) -> ShardedPlan:
    return ShardedPlan(batch, host_handoff(batch, kept, place.output, place.device))


class ShardedSource(Source[Steps]):
    """The learner keeps beta, and a generator that counts draws and seeds samplers.

    Attributes:
        links: Set once the shards are started, which is after every option has been checked.
    """

    consecutive = False
    links: ShardLinks

    def __init__(self, recipe: Recipe, place: Place) -> None:
        schema = Steps.of(recipe.fields, **recipe.frame_options)
        super().__init__(schema, recipe.capacity, recipe.num_envs, recipe.priority, place)
        # Not a `new_lock`: it is held while shards answer, and `fork` would wait for that.
        self.lock = threading.RLock()
        prepare = partial(_prepare, KeptMemory(), place)
        self._start_planning(prepare, prepare(self.batch))
        self.recipe, self.beta = recipe, recipe.priority.beta if recipe.priority else 0.0
        self._generator, self.seeding.given = Generator(seeds.key_of(recipe.seed), 0, 0), True

    def sample(
        self,
        buffer: object,
        plan: ReadPlan,
        shape: Shape,
        beta: object = None,
        sampler: object = None,
        n_step: object = None,
        step: GoalStep | None = None,
        out: Batch | None = None,
    ) -> Any:
        with self.lock:
            self.links.check_open()
            with nullcontext() if sampler is None else self.links.holding():
                return super().sample(buffer, plan, shape, beta, sampler, n_step, step, out)

    def gather(self, plan: ReadPlan, request: Request, out: Batch | None = None) -> Batch:
        assert isinstance(plan, ShardedPlan)
        batch, shape, weights = plan.batch, request.shape, request.weights
        window = batch.window and batch.window._replace(time_major=False)
        wanted = draws.ReadRequest(batch.wanted, window, request.n_step, request.gamma)
        ids = None
        if shape is None or request.ids is not None:
            ids = inputs.read_integers("ids", request.ids)
            shape = ids.shape
        memory, rows = plan.handoff.take(shape, out), math.prod(shape)
        betas = self._betas(rows // shape[-1] if request.shape else 0)
        if request.pick:
            ids = self.pick(window, shape, request.pick._replace(seed=self._next_seed()))
        if ids is None:
            used = betas[:-1] if request.beta == OWN_BETA else [request.beta] * (len(betas) - 1)
            parts, weights = self._drawn(rows, wanted, used)
        else:
            parts = self._fetched(batch, ids.reshape(-1), wanted)
        for slots, columns in parts:
            scatter(batch, shape, memory[0], slots, {c: _as_delivered(batch, c, columns[c]) for c in columns})
        memory[0][WEIGHT][...] = 1 if weights is None else weights.reshape(shape)
        if request.shape:
            _, numbers, sampled = self._generator
            self.set_state(draws=numbers + rows, sampled=sampled + rows, beta=betas[-1])
        return delivering(plan.handoff, batch).deliver(memory, shape, out)

    def _next_seed(self) -> int:
        return int(self.seeding.generator(*self._generator[:2]).bit_generator.random_raw() >> 1)

    def _betas(self, calls: int) -> list[float]:
        """That of each call, and the one after."""
        betas, step = [self.beta], self.layout.priority.beta_increment if self.layout.priority else 0.0
        for _ in range(calls):
            betas.append(min(betas[-1] + step, 1.0))
        return betas

    def _drawn(self, rows: int, request: draws.ReadRequest, betas: list[float]) -> tuple[Parts, Array | None]:
        parts, least = self.links.draw(self.recipe.seed, rows, request)
        masses = np.empty(rows)
        for places, drawn in parts:
            if drawn.masses is not None:
                masses[places] = drawn.masses[: len(places)]
        weights = draws.weights(masses, least, betas) if self.layout.priority else None
        return [(places, drawn.columns) for places, drawn in parts], weights

    def _fetched(self, batch: BatchLayout, ids: Array, request: draws.ReadRequest) -> Parts:
        if batch.window or not batch.may_pad:
            return self.links.fetch("get", ids, request)
        held, padding = np.flatnonzero(ids != -1), np.flatnonzero(ids == -1)
        parts = [(held[places], columns) for places, columns in self.links.fetch("get", ids[held], request)]
        fields = {column: batch.fields[column] for column in leaves_of(batch.names)}
        blank = {c: np.full((len(padding), *f.shape), -(c == IDS), f.dtype) for c, f in fields.items()}
        return [*parts, (padding, blank)]

    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Array:
        if how.per_env:
            how = how._replace(env_ids=envs_in_blocks(shape, self.recipe.num_envs), per_env=False)
        with self.links.holding():
            return picks.pick(self.links, self.recipe, window, shape, how)

    def read_window(self, *given: object, most: int | None = None) -> Window:
        smallest = min(map(self.recipe.capacity_of, range(self.recipe.shards)))
        window = super().read_window(*given)
        if (steps := max(window.length, window.before)) > smallest:
            raise ValueError(
                f"A window of {steps:,} steps lies in one shard, but the smallest holds {smallest:,}. Ask "
                "for shorter sequences, or raise the capacity."
            )
        return window

    def ask_all(self, method: str, *arguments: object) -> list[Any]:
        with self.lock:
            return self.links.ask_all(method, *arguments)

    def _column(self, name: str) -> Any:
        each = self.ask_all("column", name)
        leaves, batch = zip(*map(leaves_of, each), strict=True), self.plan([name], target="host").batch
        columns = part_at(batch.names, find(batch.names, name) or ())
        return map_leaves(lambda c: for_caller(batch.fields[c], np.concatenate(next(leaves))), columns)

    def starts(self, window: Window | None) -> Array:
        return np.concatenate(self.ask_all("starts", window))

    def priorities(self, ids: object) -> Array:
        ids = inputs.read_integers("ids", ids)
        priorities = np.empty(ids.size)
        with self.lock:
            for places, part in self.links.fetch("priorities", ids.reshape(-1)):
                priorities[places] = part
        return priorities.reshape(ids.shape)

    def update(self, ids: object, fields: Mapping[str, object]) -> None:
        ids, values = inputs.read_integers("ids", ids), (*ONLY_FIELDS, *self.schema.changes(fields))
        for name in (self.layout.inputs[c].name for c in self.layout.varying if values[c] is not None):
            raise ValueError(
                f"{name} varies in length, and only its shard could tell whether a new value fits, after "
                "this call has returned. Add the changed step as a new one."
            )
        columns = inputs.convert(self.layout, values, ids.shape, partial=True)
        self._update(ids, {name: map_leaves(columns.__getitem__, self.batch.names[name]) for name in fields})

    def update_priorities(self, ids: object, priorities: object) -> None:
        ids, values = inputs.read_integers("ids", ids), (*ONLY_FIELDS[:PRIORITY], priorities)
        self._update(ids, inputs.convert(self.layout, values, ids.shape)[PRIORITY])

    def _update(self, ids: Array, values: object) -> None:
        if self.links.update(ids.reshape(-1), values):
            self.ask_all("nothing")

    def clear(self) -> None:
        self.ask_all("clear")

    def generator(self) -> Generator:
        return self._generator

    def set_state(self, **members: float) -> None:
        self.beta = members.pop("beta", self.beta)
        self._generator = self._generator._replace(**{name: int(value) for name, value in members.items()})

    def take_back_on_failure(self) -> None:
        before, rounds = self._generator, self.links.rounds
        generators = {shard: (status.draws,) for shard, status in self.links.statuses.items()}

        def rewind() -> None:
            if self._generator != before:
                self.links.rounds = rounds
                self.links.ask("rewind", generators)

        super().take_back_on_failure()
        undo.on_failure(rewind)

    def seed(self, seed: int | None) -> None:
        seed = secrets.randbits(128) if seed is None else seed
        with self.lock:
            self.links.ask_all("seed", seed)
            self.recipe, self.links.rounds = dataclasses.replace(self.recipe, seed=seed), 0
            self.set_state(key=seeds.key_of(seed), draws=0)

    def has_rows(self) -> bool:
        if not any(self.links.sizes()):
            self.links.ask_all("nothing")
        return any(self.links.sizes())

    def unissued(self, ids: Array) -> int | None:
        return self.links.unissued(ids)

    def id_bound(self) -> int:
        return (max(status.top for status in self.links.statuses.values()) + ROOM) * self.recipe.shards

    def set_alpha(self, alpha: float) -> None:
        with self.lock:
            self.links.check_open()
            self.layout.priority = priority = self.with_alpha(alpha)
            self.recipe, self.links.alpha = (
                dataclasses.replace(self.recipe, priority=priority),
                priority.alpha,
            )
            self.links.ask_all("nothing")

    def largest_priority(self) -> float:
        return float(max(self.ask_all("largest_priority")))

    def shard_stats(self) -> list[dict[str, Any]]:
        with self.lock:
            self.links.ask_all("nothing")
            return [self.links.statuses[shard].stats for shard in range(self.recipe.shards)]

    @property
    def max_priority(self) -> float:
        return float(max(stats["max_priority"] for stats in self.shard_stats()))

    @max_priority.setter
    def max_priority(self, priority: float) -> None:
        self.ask_all("set_max_priority", priority)


def _as_delivered(batch: BatchLayout, column: int, rows: Array) -> Array:
    """Shards send bfloat16 as float32."""
    if rows.dtype == object:
        return rows
    if batch.narrow and batch.fields[column].bfloat16 and rows.dtype == np.float32:
        rows = bfloat16.narrowed(rows)
    return np.ascontiguousarray(rows, batch.fields[column].dtype)
