"""Turn a batch into the samples that SB3's algorithms expect."""

from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from fastbuf.arrays import Array, as_array
from fastbuf.batch import Batch
from fastbuf.nesting import map_leaves
from fastbuf.replay import ReplayBuffer

Samples: TypeAlias = ReplayBufferSamples | DictReplayBufferSamples

_CPU = torch.device("cpu")
_on_host = partial(as_array, "a batch")


def to_samples(
    storage: ReplayBuffer, batch: Batch, env: VecNormalize | None, device: torch.device, with_discounts: bool
) -> Samples:
    """Without discounts, an algorithm uses its own gamma."""
    obs, next_obs, reward = batch.obs, batch.next_obs, batch.reward
    if env is not None:  # it takes only NumPy, and copies even what it leaves alone
        if getattr(env, "norm_obs", True):
            obs, next_obs = (env.normalize_obs(map_leaves(_on_host, each)) for each in (obs, next_obs))
        if getattr(env, "norm_reward", True):
            reward = _normalized_returns(storage, batch, env)
    if isinstance(obs, dict):
        cls = DictReplayBufferSamples
        obs, next_obs = ({key: to_tensor(each[key], device) for key in each} for each in (obs, next_obs))
    else:
        cls, obs, next_obs = ReplayBufferSamples, to_tensor(obs, device), to_tensor(next_obs, device)
    # Unlike `batch.discount`, SB3's is not 0 after a termination.
    discounts = to_column(storage.gamma**batch.steps, device) if with_discounts else None
    dones, rewards = to_column(batch.terminated, device), to_column(reward, device)
    return cls(obs, to_tensor(batch.action, device), next_obs, dones, rewards, discounts)


def to_tensor(value: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A NumPy array or a tensor as a tensor on `device`, without a copy if it is there already."""
    if not isinstance(value, np.ndarray):
        return value.to(device)
    tensor = torch.from_numpy(value)
    return tensor if device == _CPU else tensor.to(device)


def to_column(values: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """One number for each draw, as a float32 tensor of shape (B, 1)."""
    values = values.astype(np.float32, copy=False) if isinstance(values, np.ndarray) else values.float()
    return to_tensor(values[:, None], device)


def _normalized_returns(storage: ReplayBuffer, batch: Batch, env: VecNormalize) -> Array:
    """`VecNormalize` clips each reward, so the sum that the batch holds cannot simply be scaled."""
    if storage.n_step == 1:
        return np.asarray(env.normalize_reward(_on_host(batch.reward)))
    steps = _on_host(batch.steps)[:, None]
    offsets = np.arange(steps.max(initial=1))
    # Every add is a step of each env, so an env's ids lie `num_envs` apart.
    ids = _on_host(batch.ids)[:, None] + np.minimum(offsets, steps - 1) * (storage.num_envs or 1)
    rewards = env.normalize_reward(_on_host(storage.get(ids, n_step=1).reward))
    return np.asarray(np.where(offsets < steps, rewards, 0) @ storage.gamma**offsets)
