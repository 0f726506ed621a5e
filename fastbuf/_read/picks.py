"""The built-in samplers are descriptions that a backend reads, so that it can draw without the host."""

import math
from typing import Any, TypeGuard

import numpy as np

from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Pick
from fastbuf._util import options
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape
from fastbuf.priority import Prioritized


class Uniform:
    """A built-in sampler. None of them looks at priorities."""

    _options: tuple[str, ...] = ()  # its other attributes that can be assigned, as its constructor takes them
    _ignore_priorities = False  # also of a pickle from before the option

    def __init__(self, *, ignore_priorities: bool = False) -> None:
        self.ignore_priorities = ignore_priorities

    @property
    def ignore_priorities(self) -> bool:
        """Whether it may draw from a prioritized buffer, where it gives weights of 1. It can be assigned."""
        return self._ignore_priorities

    @ignore_priorities.setter
    def ignore_priorities(self, ignore: bool) -> None:
        self._ignore_priorities = options.flag("ignore_priorities", ignore)

    def __repr__(self) -> str:
        return self._written(self._ignore_priorities)

    def _values(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._options}

    def _written(self, ignore_priorities: bool) -> str:
        arguments = [*map(str, self._values().values()), *["ignore_priorities=True"] * ignore_priorities]
        return f"{type(self).__name__}({', '.join(arguments)})"


def options_of(sampler: Uniform) -> dict[str, object]:
    return sampler._values() | {"ignore_priorities": sampler.ignore_priorities}


def check_priorities(sampler: Uniform, priority: Prioritized | None) -> None:
    """Refuse to pass over a buffer's priorities unasked."""
    if priority is not None and not sampler.ignore_priorities:
        raise ValueError(
            f"{sampler._written(False)} would ignore the priorities of this buffer, and give weights of 1. "
            f"If that is meant, pass {sampler._written(True)}. To draw by priority, leave the sampler out."
        )


class Described(Uniform):
    """A sampler that is a `Pick`. Only the user's own code calls it."""

    @property
    def _pick(self) -> Pick:
        raise NotImplementedError

    def __call__(self, buffer: Any, shape: Shape, random: np.random.Generator) -> Any:
        check_priorities(self, buffer.priority)
        pick = self._pick
        envs = envs_in_blocks(shape, buffer.num_envs or 1) if pick.per_env else None
        return buffer.choices().draw(
            shape,
            random,
            newest=pick.newest or None,
            env_ids=envs,
            distinct=pick.distinct,
            half_life=pick.half_life or None,
        )


def is_described(sampler: object) -> TypeGuard[Described]:
    """Not so for a subclass that draws in its own way."""
    return isinstance(sampler, Described) and type(sampler).__call__ is Described.__call__


def pick_of(sampler: object, layout: Layout, shape: Shape) -> Pick | None:
    """As a backend takes it, or None for a sampler that has to be called."""
    if not is_described(sampler):
        return None
    check_priorities(sampler, layout.priority)
    pick = sampler._pick
    check(pick, layout, shape)
    return pick._replace(newest=layout.capacity) if pick.newest > layout.capacity else pick


def check(pick: Pick, layout: Layout, shape: Shape) -> None:
    check_fits("A draw of so many ids", 80 * math.prod(shape), "Ask for fewer at a time.")
    if not layout.envs and (pick.per_env or pick.env_ids is not None):
        raise ValueError("This Buffer has no envs to draw from. Make it with num_envs=...")
    if pick.per_env:
        _block_length(shape, layout.envs)


def read_half_life(half_life: object) -> float:
    return options.real("half_life", half_life, 1e-9, 1e18)


def envs_in_blocks(shape: Shape, envs: int) -> Array:
    """The env of each draw of `PerEnv`."""
    return np.tile(np.arange(envs).repeat(_block_length(shape, envs)), (*shape[:-1], 1))


def _block_length(shape: Shape, envs: int) -> int:
    if shape[-1] % envs:
        raise ValueError(
            f"PerEnv cannot split {shape[-1]:,} draws equally among {envs:,} envs. Ask for a multiple of "
            "num_envs."
        )
    return shape[-1] // envs
