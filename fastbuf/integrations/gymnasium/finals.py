"""Get the true final observations of a SAME_STEP vector env."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
)

from fastbuf.integrations.gymnasium.resets import check_mode
from fastbuf.integrations.gymnasium.values import (
    Mask,
    checked_step,
    copy_of,
    equal,
    info_column,
    is_passive,
    layers_of,
    row_of,
    set_row,
    to_numpy,
)
from fastbuf.integrations.gymnasium.workers import copy_finals_in_workers

UNCHANGED_FINAL = (
    "{} changes observations but not info['final_obs'], so a SAME_STEP episode would end on an observation "
    "of another kind. Change the final observations likewise, use AutoresetMode.NEXT_STEP, or apply the "
    "wrapper inside the env that resets"
)


class FinalObservations:
    """Steps a SAME_STEP vector env and makes sure that its `info["final_obs"]` can be trusted."""

    _kept: dict[int, Any] | None = None  # what each `_KeepFinal` has copied, if those are in use

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        *wrappers, base = layers_of(env)
        for wrapper in wrappers:
            if type(wrapper).step is VectorObservationWrapper.step:
                raise ValueError(UNCHANGED_FINAL.format(type(wrapper).__name__))
        # Whether any other wrapper that might change observations minds final_obs only shows at work.
        others = [type(wrapper).__name__ for wrapper in wrappers if not _is_trusted(wrapper)]
        self._env, self._base = env, base
        self._watch = _WrapperWatch(" or ".join(others)) if others else None
        self._is_sync = isinstance(base, SyncVectorEnv)
        self._sub_envs: list[Env[Any, Any]] = []
        self._guards: list[Any] = []
        if self._is_sync and hasattr(base, "_env_obs") and all(map(is_passive, wrappers)):
            self._kept = {}
        if isinstance(base, AsyncVectorEnv):
            copy_finals_in_workers(base)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        base = self._base
        if not self._is_sync:
            return self._watched_step(actions)
        sub_envs = base.envs
        if sub_envs != self._sub_envs:
            kept = self._kept
            self._guards = [
                _CopyFinal(env) if kept is None else _KeepFinal(base, index, kept)
                for index, env in enumerate(sub_envs)
            ]
            self._sub_envs = list(sub_envs)
        # The stand-ins last for one call, so that the caller's env stays as they built it.
        try:
            base.envs = self._guards
            return self._env.step(actions) if self._watch is None else self._watched_step(actions)
        finally:
            base.envs = sub_envs

    def _watched_step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        watch = self._watch
        if watch is None:
            return self._env.step(actions)
        inner_step = self._base.step
        with replaced(self._base, "step", lambda actions: watch.inner(inner_step(actions))):
            result = self._env.step(actions)
        watch.outer(result[0])
        return result

    def merge(self, returned: Any, finals: Any, ended: Mask) -> Any:
        """Return a copy of `returned` in which the envs that ended have their final observation."""
        merged, kept = copy_of(returned), self._kept
        for index in ended.nonzero()[0].tolist():
            if kept and index in kept:
                finals[index] = final = kept.pop(index)
            else:
                final = row_of(finals, index)
            if final is None:
                check_mode(AutoresetMode.SAME_STEP, has_final_obs=False)
            if self._watch is not None:
                self._watch.check(index, final)
            set_row(merged, index, final)
        return merged


def _is_trusted(wrapper: object) -> bool:
    known = type(wrapper).__module__.partition(".")[0] in ("gymnasium", "fastbuf")
    return known and not isinstance(wrapper, VectorObservationWrapper)


class _CopyFinal:
    """Stands in for a sub-env of SyncVectorEnv, whose reset may overwrite the final observation's memory."""

    def __init__(self, env: Env[Any, Any]) -> None:
        self.env = env

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        return (copy_of(result[0]), *result[1:]) if result[2] or result[3] else result

    def reset(self, **options: Any) -> tuple[Any, ...]:
        return self.env.reset(**options)


class _KeepFinal:
    """As `_CopyFinal`, at no cost to a step that does not end, but too late for wrappers to see the copy."""

    def __init__(self, base: Any, index: int, kept: dict[int, Any]) -> None:
        self._base, self._index, self._kept = base, index, kept
        self.env = base.envs[index]
        self.step = self.env.step

    def reset(self, **options: Any) -> Any:
        self._kept[self._index] = copy_of(self._base._env_obs[self._index])
        return self.env.reset(**options)


class _WrapperWatch:
    """Compares what a vector env returns with what comes out of the wrappers around it."""

    def __init__(self, names: str) -> None:
        self._names = names
        self._changes_obs = False
        self._obs: Any = None
        self._finals: dict[int, tuple[Any, Any]] = {}  # by env: the object, and a copy of its value

    def inner(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        obs, _, terminated, truncated, info = checked_step(result)
        self._obs = None if self._changes_obs else copy_of(obs)
        self._finals = {}
        finals = info_column(info, "final_obs")
        if finals is not None:
            for index in np.flatnonzero(np.logical_or(to_numpy(terminated), to_numpy(truncated))).tolist():
                final = row_of(finals, index)
                self._finals[index] = (final, copy_of(final))
        return result

    def outer(self, obs: Any) -> None:
        if self._obs is not None and not equal(obs, self._obs):
            self._changes_obs = True

    def check(self, index: int, final: Any) -> None:
        if not self._changes_obs or index not in self._finals:
            return
        original, value = self._finals[index]
        # Equal values alone prove nothing: a wrapper that clips leaves most of them as they are.
        arrays = isinstance(final, np.ndarray) and isinstance(original, np.ndarray)
        if (final is original or (arrays and np.may_share_memory(final, original))) and equal(final, value):
            raise ValueError(UNCHANGED_FINAL.format(self._names))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(saved)
