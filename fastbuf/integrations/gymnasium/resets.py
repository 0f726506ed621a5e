"""Find out when an env resets itself."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from fastbuf._util.options import brief
from fastbuf.arrays import Array, is_tensor
from fastbuf.envs import comes_from
from fastbuf.integrations.gymnasium import values
from fastbuf.integrations.gymnasium.values import Info, Mask, SomeEnv, info_column, to_numpy

OLD_KEY = "final_observation"  # before Gymnasium 1.0, and in ManiSkill

RESET_NEEDED = (
    "record does not know the env's current observation: call reset(), with no reset_mask, on the wrapped "
    "env before the first step and after an error inside the env"
)
ENDED = (
    "step() on {} after its episode ended: call {} first. If the env resets itself, say how with "
    "record(env, buffer, autoreset_mode='NextStep' or 'SameStep')"
)
MISSING_FINAL = (
    "autoreset_mode is SAME_STEP, but an episode ended without info['final_obs']. Keep that key in "
    "every wrapper, or pass the env's real mode as record(env, buffer, autoreset_mode=...)"
)
UNEXPECTED_FINAL = (
    "autoreset_mode is {.name}, but an episode ended with info[{!r}], as in SAME_STEP. "
    "Pass record(env, buffer, autoreset_mode='SameStep')"
)
IGNORED_MASK = (
    "{} changed {}, which the mask leaves out, so record cannot tell which envs were reset. "
    "Call reset() with no reset_mask or env_idx"
)
NO_MODE = (
    "{}, and a wrong one would store resets as steps. Write record({}, autoreset_mode='SameStep') if the "
    "step that ends an episode returns the next one's first observation, 'NextStep' if the step after it "
    "does, or 'Disabled' if you reset the envs yourself"
)


def parse_mode(mode: object) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or (isinstance(mode, str) and mode.replace("_", "").lower() == known.value.lower()):
            return known
    raise ValueError(
        f"autoreset_mode: got {brief(mode)}, expected an AutoresetMode, 'NextStep', 'SameStep' or 'Disabled'"
    )


def find_mode(env: SomeEnv, given: object) -> AutoresetMode:
    """The mode of a vector env or a batched env. It must be declared, since steps cannot prove it."""
    mode = declared_mode(env) if given is None else parse_mode(given)
    if mode is None:
        problem = f"{type(env.unwrapped).__name__} declares no autoreset mode"
        raise ValueError(NO_MODE.format(problem, "env, buffer"))
    return mode


def declared_mode(env: SomeEnv) -> AutoresetMode | None:
    """The mode that an env declares or that its class is known for, if any."""
    *_, base = values.layers_of(env)
    # ManiSkill's vector wrapper hard-codes its mode, if it has one, in metadata that the env within shares.
    if comes_from(env.unwrapped, "mani_skill"):
        if isinstance(resets := getattr(base, "auto_reset", None), bool) and isinstance(base, VectorEnv):
            return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
        if base is env.unwrapped:
            return AutoresetMode.DISABLED
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    # Vector envs, ALE's among them, write their own mode into the dicts that envs without metadata inherit.
    if mode is None and env.metadata is not VectorEnv.metadata and env.metadata is not Env.metadata:
        mode = env.metadata.get("autoreset_mode")
    if mode is not None:
        return parse_mode(mode)
    if comes_from(base, "isaaclab", "omni.isaac.lab"):  # which declares it only from 3.0
        return AutoresetMode.SAME_STEP
    return AutoresetMode.NEXT_STEP if comes_from(base, "envpool") else None  # and this only after 1.2.0


def resets_like_isaac(base: SomeEnv) -> bool:
    """Whether this has Isaac Lab's `is_vector_env`. Other libraries set that too, so it implies no mode."""
    return isinstance(base, Env) and getattr(base, "is_vector_env", False) is True


def find_finals(info: Info) -> tuple[str, Any]:
    """The key under which `info` has final observations, and those, or None."""
    finals = info_column(info, "final_obs")
    return ("final_obs", finals) if finals is not None else (OLD_KEY, info_column(info, OLD_KEY))


def is_overwritten(finals: object, obs: object) -> bool:
    """Whether an env kept a batch of final observations in the memory that its reset then wrote to."""
    if finals is None or values.is_list(finals):
        return False
    return any(map(values.same_memory, values.arrays_in(finals), values.arrays_in(obs)))


def read_reset_mask(mask: Any, count: int) -> Any:
    """Check `options["reset_mask"]`, and return it as a NumPy array unless it is a tensor."""
    mask = mask if is_tensor(mask) else to_numpy(mask)
    if str(mask.dtype) not in ("bool", "torch.bool") or mask.shape != (count,):
        raise ValueError(
            f"reset_mask: got {mask.dtype} of shape {tuple(mask.shape)}, expected one bool for each of "
            f"{count} envs, such as terminated | truncated"
        )
    return mask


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
        self._first_frames: Array | None = None

    def since_last(self, info: Info) -> Mask:
        """Return which envs have started an episode since the last call."""
        total, in_episode = info_column(info, "frame_number"), info_column(info, "episode_frame_number")
        if total is None or in_episode is None:
            raise ValueError(
                "record needs ALE's info['frame_number'] and info['episode_frame_number'] to tell a lost "
                "life from a reset. Keep those keys in every wrapper"
            )
        before, self._first_frames = self._first_frames, to_numpy(total) - to_numpy(in_episode)
        return np.asarray(self._first_frames != before)
