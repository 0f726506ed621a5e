"""Where Isaac Lab and EnvPool depart from Gymnasium's rules."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from fastbuf.envs import comes_from
from fastbuf.integrations.gymnasium import values
from fastbuf.integrations.gymnasium.values import Info, ResetResult, SomeEnv, layers_of

_CHECKERS = (OrderEnforcing, PassiveEnvChecker)  # what gym.make adds; only their first reset matters


def has_history(base: SomeEnv) -> bool:
    """Whether Isaac Lab's observations have a history or a delay, which its `final_obs` fails to advance."""
    groups = getattr(getattr(base, "observation_manager", None), "cfg", None)
    if groups is None:
        groups = getattr(getattr(base, "cfg", None), "observations", None)
    for group in _settings(groups):
        shared = getattr(group, "history_length", None)  # overrides that of each term
        if shared:
            return True
        for term in _settings(group):
            if getattr(term, "delay_max_lag", 0) or (shared is None and getattr(term, "history_length", 0)):
                return True
    return False


def _settings(config: object) -> list[object]:
    return list((config if isinstance(config, Mapping) else getattr(config, "__dict__", {})).values())


def check_takes_env_ids(env: SomeEnv) -> None:
    for layer in layers_of(env):
        if type(layer) not in _CHECKERS:
            parameters = inspect.signature(layer.reset).parameters.values()
            if not any(each.name == "env_ids" or each.kind is each.VAR_KEYWORD for each in parameters):
                raise ValueError(
                    f"env_ids: {type(layer).__name__}.reset does not take it. Call reset() for all envs, "
                    "or have it pass env_ids on"
                )


def reset_past_checkers(env: SomeEnv, arguments: dict[str, Any]) -> ResetResult:
    """Reset with arguments that the wrappers of `gym.make` do not know."""
    with ExitStack() as stack:
        for layer in reversed([layer for layer in layers_of(env) if type(layer) in _CHECKERS]):
            stack.enter_context(values.replaced(layer, "reset", layer.env.reset))
        return env.reset(**arguments)


def check_pool(base: Any) -> None:
    """Refuse an EnvPool whose rows are not its envs in order."""
    if comes_from(base, "envpool") and (base.is_async or base.config.get("max_num_players", 1) != 1):
        raise ValueError(
            "EnvPool's async mode, or one with several players, returns rows for other envs than it was "
            "given actions for. Leave batch_size and max_num_players out, or call "
            "buffer.add(..., env_ids=info['env_id']) yourself"
        )


def all_rows(before: object, obs: object, info: Info, count: int) -> object:
    """Every env's observation after a `reset_mask`, to which EnvPool answers with only the reset ones."""
    if all(np.shape(leaf)[:1] == (count,) for leaf in values.arrays_in(obs)):
        return obs
    ids = values.info_column(info, "env_id")
    if ids is None:
        raise ValueError(
            "reset_mask: the env returned fewer rows than it has envs, and no info['env_id'] to say whose "
            "they are. Keep that key in every wrapper, or call reset() with no reset_mask"
        )
    merged = values.copy_of(before)
    values.set_row(merged, values.to_numpy(ids).tolist(), obs)
    return merged
