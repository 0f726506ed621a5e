"""Compare what an env returns with what comes out of the wrappers around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fastbuf.integrations.gymnasium import values
from fastbuf.integrations.gymnasium.masks import AnyMask, Gpu, Verdict, differ, mask_of
from fastbuf.integrations.gymnasium.resets import find_finals, is_overwritten
from fastbuf.integrations.gymnasium.values import SomeEnv, StepResult, arrays_in, copy_of

UNCHANGED_FINAL = (
    "{} changes observations but not info['final_obs'], so a SAME_STEP episode would end on an observation "
    "of another kind. Change the final observations likewise, use AutoresetMode.NEXT_STEP, or apply the "
    "wrapper inside the env that resets"
)


def watch_for(env: SomeEnv, is_trusted: Callable[[object], bool], count: int | None = None) -> Watch | None:
    """A watch on the wrappers of `env`, unless all of them are trusted."""
    *wrappers, base = values.layers_of(env)
    names = [type(wrapper).__name__ for wrapper in wrappers if not is_trusted(wrapper)]
    return Watch(env, base, count, " or ".join(names)) if names else None


class Watch:
    """Steps an env, and keeps what the innermost env returned, before its wrappers could change it.

    Attributes:
        ended: The mask of the envs for which the innermost env set a flag, if their `count` was given.
        gave_finals: Whether it gave final observations.
        overwritten: Whether its final observations lie in the memory of those that it returned.
    """

    ended: AnyMask

    def __init__(self, env: SomeEnv, base: SomeEnv, count: int | None, names: str) -> None:
        self.message = UNCHANGED_FINAL.format(names)
        self.overwritten = self.gave_finals = False
        self._env, self._base, self._count = env, base, count
        self._changes_obs: Verdict = False
        self._obs: object = None
        self._finals: dict[
            int, tuple[list[object], object]
        ] = {}  # each one's arrays, and a copy of its value

    def step(self, actions: object, gpu: Gpu = None) -> StepResult:
        inner_step = self._base.step
        with values.replaced(
            self._base, "step", lambda *args, **kwargs: self._keep(inner_step(*args, **kwargs), gpu)
        ):
            result = self._env.step(actions)
        if self._obs is not None:
            self._changes_obs = self._changes_obs | differ(result[0], self._obs, gpu)
            self._obs = None
        return result

    def _keep(self, result: StepResult, gpu: Gpu) -> StepResult:
        obs, _, terminated, truncated, info = values.checked_step(result)
        if self._count is not None:
            self.ended = mask_of(terminated, self._count, gpu) | mask_of(truncated, self._count, gpu)
        self._obs = None if self._changes_obs is True else copy_of(obs)
        _, finals = find_finals(info)
        self._finals = {index: (arrays_in(final), copy_of(final)) for index, final in _each(finals).items()}
        self.gave_finals = finals is not None
        self.overwritten = is_overwritten(finals, obs)
        return result

    def forgot(self, finals: object, gpu: Gpu = None) -> Verdict:
        """Whether the wrappers change observations, but left one of `finals` as it was."""
        if self._changes_obs is False:
            return False
        found: Verdict = False
        for index, final in _each(finals).items():
            originals, value = self._finals.get(index, ([], None))
            # Equal values alone prove nothing: a wrapper that clips leaves most of them as they are.
            if _are_same(arrays_in(final), originals):
                found = found | (differ(final, value, gpu) ^ True)
        return self._changes_obs & found


def _each(finals: Any) -> dict[int, object]:
    """The final observations of a list by env, or a whole batch of them as the only entry."""
    entries = finals if values.is_list(finals) else [finals]
    return {index: final for index, final in enumerate(entries) if final is not None}


def _are_same(arrays: list[object], originals: list[object]) -> bool:
    pairs = zip(arrays, originals, strict=False)
    return len(arrays) == len(originals) > 0 and all(a is b or values.same_memory(a, b) for a, b in pairs)
