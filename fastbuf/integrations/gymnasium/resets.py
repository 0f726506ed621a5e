"""Find out when an env resets itself."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from fastbuf._util.options import brief
from fastbuf.integrations.gymnasium.values import Mask, info_column, to_numpy


def parse_mode(mode: object) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or (isinstance(mode, str) and mode.replace("_", "").lower() == known.value.lower()):
            return known
    raise ValueError(
        f"autoreset_mode: got {brief(mode)}, expected an AutoresetMode, 'NextStep', 'SameStep' or 'Disabled'"
    )


def declared_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    # ALE writes its own mode into the dict that every env without metadata inherits.
    if mode is None and env.metadata is not VectorEnv.metadata:
        mode = env.metadata.get("autoreset_mode")
    return AutoresetMode.NEXT_STEP if mode is None else parse_mode(mode)


def check_mode(mode: AutoresetMode, has_final_obs: bool) -> None:
    """Refuse an ending that contradicts `mode`: only SAME_STEP envs report a final observation."""
    if has_final_obs and mode is not AutoresetMode.SAME_STEP:
        raise ValueError(
            f"autoreset_mode is {mode.name}, but an episode ended with info['final_obs'], as in SAME_STEP. "
            "Pass record(env, buffer, autoreset_mode='SameStep')"
        )
    if not has_final_obs and mode is AutoresetMode.SAME_STEP:
        raise ValueError(
            "autoreset_mode is SAME_STEP, but an episode ended without info['final_obs']. Keep that key in "
            "every wrapper, or pass the env's real mode as record(env, buffer, autoreset_mode=...)"
        )


def is_atari(base: object) -> bool:
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(base, module.AtariVectorEnv)


class AtariResets:
    """Reads from its frame counters which games ALE's vector env has really reset."""

    def __init__(self, base: Any) -> None:
        if base.batch_size != base.num_envs:
            raise ValueError(
                f"ALE's async mode (batch_size={base.batch_size} of {base.num_envs} envs) answers for other "
                "envs than it was given actions for. Leave batch_size out, or call "
                "buffer.add(..., env_ids=info['env_id']) yourself"
            )
        self._first_frames: Any = None

    def since_last(self, info: Any) -> Mask:
        """Return which envs have started an episode since the last call."""
        total, in_episode = info_column(info, "frame_number"), info_column(info, "episode_frame_number")
        if total is None or in_episode is None:
            raise ValueError(
                "record needs ALE's info['frame_number'] and info['episode_frame_number'] to tell a lost "
                "life from a reset. Keep those keys in every wrapper"
            )
        before, self._first_frames = self._first_frames, to_numpy(total) - to_numpy(in_episode)
        return np.asarray(self._first_frames != before)
