"""Stable-Baselines3."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers

from ..data import GAMMA, goal_reward, history, leaves, trajectory
from . import Unavailable
from .base import Contender


class Adapter(Contender):
    def __init__(self, setup):
        super().__init__(setup)
        if setup.prioritized:
            raise Unavailable("it has no prioritized buffer")
        kind, options = buffers.ReplayBuffer, {}
        if isinstance(setup.obs_space, spaces.Dict):
            kind = buffers.DictReplayBuffer
        elif setup.n_step > 1:
            kind, options = buffers.NStepReplayBuffer, {"n_steps": setup.n_step, "gamma": GAMMA}
        elif setup.save_memory:
            options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        self.buffer = kind(
            setup.capacity, setup.obs_space, setup.action_space, "cpu", n_envs=setup.num_envs, **options
        )

    def fill(self):
        # There is no bulk add, so write what `add` would have written.
        buffer = self.buffer
        for times, steps in history(self.setup):
            stores = [
                (buffer.observations, steps.obs),
                (buffer.actions, steps.action),
                (buffer.rewards, steps.reward),
                (buffer.dones, steps.terminated | steps.truncated),
            ]
            if not self.setup.save_memory:
                stores += [(buffer.next_observations, steps.next_obs), (buffer.timeouts, steps.truncated)]
            for store, values in stores:
                for array, value in zip(leaves(store), leaves(values), strict=True):
                    array[times] = value.reshape(array[times].shape)
        buffer.full = True

    def pack(self, step):
        truncated = [step.truncated] if self.setup.num_envs == 1 else step.truncated.tolist()
        infos = [{"TimeLimit.truncated": flag} for flag in truncated]
        done = step.terminated | step.truncated
        return step.obs, step.next_obs, np.asarray(step.action), step.reward, done, infos

    def pack_many(self, steps):
        raise Unavailable("it has no bulk add")

    def add(self, packed):
        self.buffer.add(*packed)

    def sample(self, size):
        batch = self.buffer.sample(size)
        discount = 1 - batch.dones.numpy()  # NumPy is quicker than torch at this size
        discount *= GAMMA if batch.discounts is None else batch.discounts.numpy()
        discount = torch.from_numpy(discount)
        return batch.observations, batch.actions, batch.rewards, batch.next_observations, discount


class HindsightAdapter(Adapter):
    def __init__(self, setup):
        self.setup = setup
        # Its defaults are the "future" strategy for four rows in five.
        self.buffer = HerReplayBuffer(
            setup.capacity, setup.obs_space, setup.action_space, _RewardEnv(), "cpu", n_envs=setup.num_envs
        )

    def fill(self):
        super().fill()
        setup, steps = self.setup, trajectory(self.setup)
        ends = (steps.terminated | steps.truncated).argmax(axis=0)
        rows = np.arange(setup.length)[:, None]
        starts = rows - (rows - setup.length - ends - 1) % setup.episode_length
        whole = (starts >= 0) & (starts + setup.episode_length <= setup.length)
        self.buffer.ep_start[:] = starts % setup.length
        self.buffer.ep_length[:] = whole * setup.episode_length

    sample_hindsight = Adapter.sample


class _RewardEnv:
    """All that the buffer uses of a `VecEnv`, without the cost of a real one."""

    def env_method(self, name, achieved_goal, desired_goal, infos, indices):
        return [goal_reward(achieved_goal, desired_goal)]
