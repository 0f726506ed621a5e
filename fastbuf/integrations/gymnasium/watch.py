"""Compare what a simulator returns with what comes out of the wrappers around it."""

from __future__ import annotations

from typing import Any

from fastbuf.integrations.gymnasium.finals import UNCHANGED_FINAL, replaced
from fastbuf.integrations.gymnasium.masks import differ, mask_of
from fastbuf.integrations.gymnasium.resets import find_finals, is_overwritten
from fastbuf.integrations.gymnasium.values import (
    arrays_in,
    checked_step,
    copy_of,
    is_passive,
    layers_of,
    same_memory,
)


def watch_for(env: Any, count: int) -> Watch | None:
    """A watch on the wrappers of `env`, if any of them might change a step."""
    *wrappers, base = layers_of(env)
    names = [type(wrapper).__name__ for wrapper in wrappers if not is_passive(wrapper)]
    return Watch(env, base, count, " or ".join(names)) if names else None


class Watch:
    """Steps an env, and keeps what the simulator within returned, before its wrappers could change it.

    Attributes:
        ended: The mask of the envs for which the simulator set a flag.
        gave_finals: Whether it gave final observations.
        overwritten: Whether its final observations lie in the memory of those that it returned.
    """

    def __init__(self, env: Any, base: Any, count: int, names: str) -> None:
        self.message = UNCHANGED_FINAL.format(names)
        self.ended: Any = None
        self.overwritten = self.gave_finals = False
        self._env, self._base, self._count = env, base, count
        self._changes_obs: Any = False  # a bool, or a scalar on the GPU
        self._obs: list[Any] | None = None
        self._finals: list[tuple[Any, Any]] = []  # each array, and a copy of its value

    def step(self, actions: Any, gpu: Any) -> tuple[Any, ...]:
        inner_step = self._base.step
        with replaced(
            self._base, "step", lambda *args, **kwargs: self._keep(inner_step(*args, **kwargs), gpu)
        ):
            result: tuple[Any, ...] = self._env.step(actions)
        if self._obs is not None:
            self._changes_obs = self._changes_obs | _any_differs(arrays_in(result[0]), self._obs, gpu)
            self._obs = None
        return result

    def _keep(self, result: tuple[Any, ...], gpu: Any) -> tuple[Any, ...]:
        obs, _, terminated, truncated, info = checked_step(result)
        self.ended = mask_of(terminated, self._count, gpu) | mask_of(truncated, self._count, gpu)
        self._obs = None if self._changes_obs is True else copy_of(arrays_in(obs))
        finals = find_finals(info)[1]
        self._finals = [(array, copy_of(array)) for array in arrays_in(finals)]
        self.gave_finals, self.overwritten = finals is not None, is_overwritten(finals, obs)
        return result

    def forgot(self, finals: Any, gpu: Any) -> Any:
        """Whether the wrappers change observations and left `finals` alone: a bool, or a GPU scalar."""
        arrays = arrays_in(finals)
        if self._changes_obs is False or not arrays or len(arrays) != len(self._finals):
            return False
        originals, values = zip(*self._finals, strict=True)
        # Equal values alone prove nothing: a wrapper that clips leaves most of them as they are.
        if not all(a is b or same_memory(a, b) for a, b in zip(arrays, originals, strict=True)):
            return False
        return self._changes_obs & (_any_differs(arrays, list(values), gpu) ^ True)


def _any_differs(ours: list[Any], theirs: list[Any], gpu: Any) -> Any:
    found: Any = len(ours) != len(theirs)
    for a, b in zip(ours, theirs, strict=False):
        if found is not True:
            found = found | differ(a, b, gpu)
    return found
