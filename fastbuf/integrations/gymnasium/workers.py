"""Have the workers of an AsyncVectorEnv copy each final observation before their reset can overwrite it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv

_NAME = "fastbuf_copy_finals"


def copy_finals_in_workers(envs: AsyncVectorEnv) -> None:
    envs.set_attr(_NAME, _install)
    if not all(envs.call(_NAME)):
        raise ValueError(
            "record cannot reach the envs in this AsyncVectorEnv's workers, whose reset may overwrite "
            "info['final_obs']. Make it with autoreset_mode='NextStep', or with Gymnasium's own worker"
        )


def _install() -> bool:
    """Runs in a worker. `call` passes no env, so this takes the one that its caller holds."""
    frame = inspect.currentframe()
    held = list(frame.f_back.f_locals.values()) if frame and frame.f_back else []
    for env in held:
        if isinstance(env, Env) and getattr(env, _NAME, None) is _install:
            delattr(env, _NAME)
            if not isinstance(env.step, _CopyingStep):
                env.set_wrapper_attr("step", _CopyingStep(env.step))
            return True
    return False


class _CopyingStep:
    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result
