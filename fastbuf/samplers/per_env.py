"""`PerEnv`: draw equally from every env."""

from typing import Any

import numpy as np


class PerEnv:
    """Splits a minibatch into equal consecutive blocks, and draws block e uniformly from env e alone."""

    def __call__(self, buffer: Any, shape: tuple[int, ...], random: np.random.Generator) -> Any:
        envs = buffer.num_envs or 1
        if shape[-1] % envs:
            raise ValueError(
                f"PerEnv cannot split {shape[-1]:,} draws equally among {envs:,} envs. Ask for a multiple of "
                "num_envs."
            )
        return buffer.choices().draw(shape, random, env_ids=np.arange(envs).repeat(shape[-1] // envs))

    def __repr__(self) -> str:
        return "PerEnv()"
