"""Get the true final observations of Gymnasium's own SAME_STEP vector envs.

Such an env resets a sub-env as soon as it ends, and that reset may overwrite the final observation's memory.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper

from fastbuf.integrations.gymnasium.resets import MISSING_FINAL
from fastbuf.integrations.gymnasium.values import Mask, StepResult, copy_of, layers_of, row_of, set_row
from fastbuf.integrations.gymnasium.watch import UNCHANGED_FINAL, watch_for

_INSTALLER = "fastbuf_copy_finals"  # the attribute under which a worker's env briefly holds `_install`


class FinalObservations:
    """Steps a SAME_STEP vector env and makes sure that its `info["final_obs"]` can be trusted."""

    def __init__(self, env: VectorEnv) -> None:
        *wrappers, base = layers_of(env)
        for wrapper in wrappers:
            if type(wrapper).step is VectorObservationWrapper.step:
                raise ValueError(UNCHANGED_FINAL.format(type(wrapper).__name__))
        self._env, self._base = env, base
        # Whether any other wrapper forgets final_obs shows only when it runs.
        self._watch = watch_for(env, is_trusted)
        self._is_sync = isinstance(base, SyncVectorEnv)
        self._sub_envs: list[Env] = []
        self._guards: list[_CopyFinal] = []
        if isinstance(base, AsyncVectorEnv):
            _copy_finals_in_workers(base)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _sub_envs=[])  # so that the next step makes new guards
        if isinstance(self._watch, SimpleNamespace):
            self._watch = watch_for(self._env, is_trusted)

    def step(self, actions: object) -> StepResult:
        stepper = self._watch or self._env
        if not self._is_sync:
            return stepper.step(actions)
        sub_envs = self._base.envs
        if sub_envs != self._sub_envs:
            self._guards = [_CopyFinal(env) for env in sub_envs]
            self._sub_envs = list(sub_envs)
        # The guards stand in for one call, so that the caller's env stays as they built it.
        try:
            self._base.envs = self._guards
            return stepper.step(actions)
        finally:
            self._base.envs = sub_envs

    def merge(self, returned: object, finals: object, ended: Mask) -> object:
        """Return a copy of `returned` in which the envs that ended have their final observation."""
        if self._watch is not None and self._watch.forgot(finals):
            raise ValueError(self._watch.message)
        merged = copy_of(returned)
        for index in ended.nonzero()[0].tolist():
            final = None if finals is None else row_of(finals, index)
            if final is None:
                raise ValueError(MISSING_FINAL)
            set_row(merged, index, final)
        return merged


def is_trusted(wrapper: object) -> bool:
    known = type(wrapper).__module__.partition(".")[0] in ("gymnasium", "fastbuf")
    return known and not isinstance(wrapper, VectorObservationWrapper)


class _CopyFinal:
    """Stands in for a sub-env, and copies the observation of each step that ends an episode."""

    def __init__(self, env: Env) -> None:
        self._step, self.reset = env.step, env.reset

    def step(self, action: object) -> tuple[object, ...]:
        result = self._step(action)
        return (copy_of(result[0]), *result[1:]) if result[2] or result[3] else result


def _copy_finals_in_workers(envs: AsyncVectorEnv) -> None:
    envs.set_attr(_INSTALLER, _install)
    if not all(envs.call(_INSTALLER)):
        raise ValueError(
            "record cannot reach the envs in this AsyncVectorEnv's workers, whose reset may overwrite "
            "info['final_obs']. Make it with autoreset_mode='NextStep', or with Gymnasium's own worker"
        )


def _install() -> bool:
    """Runs in a worker. Gymnasium has no call that passes the env, so this finds it in the caller's frame."""
    for env in list(sys._getframe(1).f_locals.values()):
        if isinstance(env, Env) and getattr(env, _INSTALLER, None) is _install:
            delattr(env, _INSTALLER)
            if not isinstance(getattr(env.step, "__self__", None), _CopyFinal):
                env.set_wrapper_attr("step", _CopyFinal(env).step)
            return True
    return False
