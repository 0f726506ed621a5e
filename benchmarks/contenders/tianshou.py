"""Tianshou."""

import numpy as np
import torch
from tianshou import data

from ..data import ALPHA, BETA, GAMMA, history, single_steps
from .base import Contender


class Adapter(Contender):
    def __init__(self, setup):
        super().__init__(setup)
        options = {"ignore_obs_next": setup.save_memory}
        if setup.frame_stack:  # as in its Atari examples
            options.update(stack_num=setup.frame_stack, save_only_last_obs=True)
        if setup.prioritized:
            self.buffer = data.PrioritizedReplayBuffer(setup.capacity, ALPHA, BETA, **options)
        elif setup.num_envs > 1:
            self.buffer = data.VectorReplayBuffer(setup.capacity, setup.num_envs, **options)
        else:
            self.buffer = data.ReplayBuffer(setup.capacity, **options)

    def fill(self):
        # Its bulk add loops over rows and takes one env only, so write what `add` would have written.
        setup, buffer = self.setup, self.buffer
        last_step = self.pack(single_steps(setup)[-1])
        self.add(last_step)  # allocates
        for times, steps in history(setup):
            rows = np.arange(times.start, times.stop)[:, None] + np.arange(setup.num_envs) * setup.length
            batch = self.pack(steps.merge_axes())
            batch.done = batch.terminated | batch.truncated
            if setup.frame_stack:
                batch.obs = batch.obs[:, -1]
            if setup.save_memory:
                batch.pop("obs_next")
            buffer._meta[rows.ravel()] = batch
        for part in buffer.buffers if setup.num_envs > 1 else [buffer]:
            part._size = part._insertion_idx = setup.length - 1
        self.add(last_step)  # brings the other counters up to date
        if setup.prioritized:
            buffer.init_weight(np.arange(setup.capacity))

    def pack(self, step):
        names = ("obs", "act", "rew", "obs_next", "terminated", "truncated")
        return data.Batch(dict(zip(names, step, strict=True)))

    def pack_many(self, steps):
        obs, action, reward, next_obs, terminated, truncated = steps.merge_axes()
        done = terminated | truncated
        return data.ReplayBuffer.from_data(obs, action, reward, terminated, truncated, done, next_obs)

    def add(self, packed):
        self.buffer.add(packed)

    def extend(self, packed):
        self.buffer.update(packed)

    def sample(self, size):
        return _tensors(self.buffer.sample(size)[0])

    def sample_prioritized(self, size):
        batch, ids = self.buffer.sample(size)
        return _tensors(batch), torch.from_numpy(batch.weight), ids

    def update_priorities(self, ids, error):
        self.buffer.update_weight(ids, error)


def _tensors(batch):
    discount = np.float32(GAMMA) * ~batch.terminated
    return tuple(map(_tensor, (batch.obs, batch.act, batch.rew, batch.obs_next, discount)))


def _tensor(value):
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return {key: torch.from_numpy(array) for key, array in value.items()}
