"""The learner's `Core`: it checks options and delivers batches as any does, but its rows are in shards."""

import dataclasses
import math
import secrets
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastbuf._core import Core
from fastbuf._read import requests
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.layout import IDS, WEIGHT
from fastbuf._storage.protocol import OWN_BETA, Choice, GoalRule, Relabeling
from fastbuf._storage.schema import Steps
from fastbuf._util import bfloat16, options
from fastbuf.arrays import Array, Shape
from fastbuf.integrations.ray import draws
from fastbuf.integrations.ray.links import ShardLinks
from fastbuf.integrations.ray.numbering import ROOM
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.nesting import leaves_of, map_leaves

# A mix may take back a draw for each of its parts.
_UNDOABLE_DRAWS = 1024

Parts = Iterable[tuple[Array, dict[int, Array]]]  # places in a batch, and the columns for them


class ShardedCore(Core[Steps]):
    """Its own store stays empty, and keeps beta, the count of draws and the generator for samplers."""

    reads_picks = False

    def __init__(self, like: Core[Steps], recipe: Recipe, links: ShardLinks) -> None:
        super().__init__(like.schema, 1, None, like.layout.priority, like.place, recipe.seed)
        self.n_step, self.gamma = like.n_step, like.gamma
        self.set_state(beta=like.store.beta, draws=like.store.generator()[1])
        # Not a `new_lock`: it is held while shards answer, and `fork` would wait for that.
        self.lock = threading.RLock()
        self.recipe, self.links = recipe, links
        self._marks: deque[tuple[int, dict[int, tuple[int]]]] = deque(maxlen=_UNDOABLE_DRAWS)

    def sample(
        self,
        buffer: Any,
        kind: Any,
        shape: Shape,
        beta: Any = None,
        sampler: Any = None,
        n_step: Any = None,
        out: Any = None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        with self.lock:
            self.links.check_open()
            mark = self.links.rounds, {shard: (s.draws,) for shard, s in self.links.statuses.items()}
            if sampler is None:
                batch = super().sample(buffer, kind, shape, beta, None, n_step, out)
            else:
                with self.links.holding():
                    batch = super().sample(buffer, kind, shape, beta, sampler, n_step, out)
            self._marks.append(mark)
        return batch

    def take_back(self, draws: int, numbers: int, beta: float) -> None:
        super().take_back(draws, numbers, beta)
        self.links.rounds, generators = self._marks.pop()
        self.links.ask("rewind", generators)

    def gather(
        self,
        kind: Any,
        choice: Choice,
        n_step: int,
        out: Any = None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        layout, (shape, beta, ids, weights, _) = kind.batch, choice
        window = layout.window and layout.window._replace(time_major=False)
        request = draws.ReadRequest(layout.wanted, window, n_step, self.gamma)
        if shape is None or ids is not None:
            ids = inputs.read_integers("ids", ids)
            shape = ids.shape
        assert shape is not None
        memory, rows = kind.handoff.take(shape, out), math.prod(shape)
        betas = self._betas(rows // shape[-1] if choice.shape else 0)
        if ids is None:
            used = betas[:-1] if beta == OWN_BETA else [beta] * (len(betas) - 1)
            parts, weights = self._drawn(rows, request, used)
        else:
            parts = self._fetched(layout, ids.reshape(-1), request)
        _scatter(layout, shape, memory[0], parts)
        memory[0][WEIGHT][...] = 1 if weights is None else weights.reshape(shape)
        if choice.shape:
            _, numbers, sampled = self.store.generator()
            self.set_state(draws=numbers + rows, sampled=sampled + rows, beta=betas[-1])
        return kind.handoff.deliver(memory, shape, out)

    def _betas(self, calls: int) -> list[float]:
        """That of each call, and the one after."""
        betas, step = [self.store.beta], self.layout.priority.beta_increment if self.layout.priority else 0.0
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

    def _fetched(self, layout: BatchLayout, ids: Array, request: draws.ReadRequest) -> Parts:
        if layout.window or not layout.may_pad:
            return self.links.fetch("get", ids, request)
        held, padding = np.flatnonzero(ids != -1), np.flatnonzero(ids == -1)
        parts = [(held[places], columns) for places, columns in self.links.fetch("get", ids[held], request)]
        blank = {c: np.full(1, -(c == IDS), layout.fields[c].dtype) for c in leaves_of(layout.names)}
        return [*parts, (padding, blank)] if len(padding) else parts

    def read_window(self, *given: Any) -> Window:
        smallest = min(map(self.recipe.capacity_of, range(self.recipe.shards)))
        window = requests.read_window(self.recipe.capacity, *given)
        if (steps := max(window.length, window.before)) > smallest:
            raise ValueError(
                f"A window of {steps:,} steps lies in one shard, but the smallest holds {smallest:,}. Ask "
                "for shorter sequences, or raise the capacity."
            )
        return window

    def column(self, name: Any) -> Any:
        if not isinstance(name, str) or name not in self._known:
            super().column(name)  # which refuses it
        with self.lock:
            each = self.links.ask_all("column", name)
        leaves = zip(*map(leaves_of, each), strict=True)
        return map_leaves(lambda _: np.concatenate(next(leaves)), each[0])

    def seed(self, seed: Any) -> None:
        seed = secrets.randbits(128) if seed is None else options.seed(seed)
        with self.lock:
            self.links.ask_all("seed", seed)
            self.recipe, self.links.rounds = dataclasses.replace(self.recipe, seed=seed), 0
            super().seed(seed)

    def has_rows(self) -> bool:
        if not any(self.links.sizes()):
            self.links.ask_all("nothing")
        return any(self.links.sizes())

    def unissued(self, ids: Array) -> int | None:
        return self.links.unissued(ids)

    def id_bound(self) -> int:
        return (max(status.top for status in self.links.statuses.values()) + ROOM) * self.recipe.shards

    def set_alpha(self, alpha: Any) -> None:
        with self.lock:
            self.links.check_open()
            super().set_alpha(alpha)
            self.recipe = dataclasses.replace(self.recipe, priority=self.layout.priority)
            self.links.alpha = self.priority_options("alpha").alpha
            self.links.ask_all("nothing")

    def largest_priority(self) -> float:
        return float(max(self.links.ask_all("largest_priority")))

    def set_max_priority(self, priority: Any) -> None:
        priority = options.real("max_priority", priority, 0.0, self.priority_options("max_priority").limit)
        with self.lock:
            self.links.ask_all("set_max_priority", priority)


def _scatter(layout: BatchLayout, shape: Shape, arrays: Any, parts: Parts) -> None:
    """Copy the first rows of each part's columns to their places. Shards never put time first."""
    axes, turned = len(shape), bool(shape and layout.window and layout.window.time_major)
    for places, columns in parts:
        index = np.unravel_index(places, shape) if turned else places
        for number, column in columns.items():
            array, rows = arrays[number], column[: len(places)]
            if layout.narrow and layout.fields[number].bfloat16 and rows.dtype == np.float32:
                rows = bfloat16.narrowed(rows)
            if turned:
                array.swapaxes(axes - 1, axes)[index] = rows
            else:
                array.reshape(math.prod(shape), *array.shape[axes:])[index] = rows
