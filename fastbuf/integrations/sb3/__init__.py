"""Stable-Baselines3: a `replay_buffer_class` for its off-policy algorithms, and DQN with priorities."""

try:
    # It came with the `discounts` of samples, in SB3 2.7.
    from stable_baselines3.common.buffers import NStepReplayBuffer as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fastbuf.integrations.sb3 needs Stable-Baselines3 2.7 or later. Run `pip install 'fastbuf[sb3]'`."
    ) from error

from fastbuf.integrations.sb3.buffer import ReplayBuffer, WeightedSamples
from fastbuf.integrations.sb3.dqn import PrioritizedDQN

__all__ = ["PrioritizedDQN", "ReplayBuffer", "WeightedSamples"]
