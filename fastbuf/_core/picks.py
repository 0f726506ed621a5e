"""The built-in samplers are descriptions that a backend reads, so that it can draw without the host."""

import math
from typing import Any

import numpy as np

from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Pick
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Shape


class Described:
    """A sampler that is a `Pick`. Only a sharded buffer and the user's own code call it."""

    @property
    def _pick(self) -> Pick:
        raise NotImplementedError

    def __call__(self, buffer: Any, shape: Shape, random: np.random.Generator) -> Any:
        pick, envs = self._pick, None
        if pick.per_env:
            count = buffer.num_envs or 1
            envs = np.arange(count).repeat(_block_length(shape, count))
        options = {"newest": pick.newest or None, "env_ids": envs, "distinct": pick.distinct}
        return buffer.choices().draw(shape, random, **options)


def is_described(sampler: Any) -> bool:
    """Not so for a subclass that draws in its own way."""
    return isinstance(sampler, Described) and type(sampler).__call__ is Described.__call__


def pick_of(sampler: Described, layout: Layout, shape: Shape) -> Pick:
    """As a backend takes it."""
    pick = sampler._pick
    check(pick, layout, shape)
    return pick._replace(newest=layout.capacity) if pick.newest > layout.capacity else pick


def check(pick: Pick, layout: Layout, shape: Shape) -> None:
    check_fits("A draw of so many ids", 80 * math.prod(shape), "Ask for fewer at a time.")
    if not layout.envs and (pick.per_env or pick.env_ids is not None):
        raise ValueError("This Buffer has no envs to draw from. Make it with num_envs=...")
    if pick.per_env:
        _block_length(shape, layout.envs)


def _block_length(shape: Shape, envs: int) -> int:
    if shape[-1] % envs:
        raise ValueError(
            f"PerEnv cannot split {shape[-1]:,} draws equally among {envs:,} envs. Ask for a multiple of "
            "num_envs."
        )
    return shape[-1] // envs
