"""cpprb."""

import cpprb
import numpy as np
import torch

from ..data import ALPHA, BETA, history
from .base import ColumnContender


class Adapter(ColumnContender):
    def __init__(self, setup):
        super().__init__(setup)
        fields = {name: {"shape": s.shape or 1, "dtype": s.dtype} for name, s in self.spaces.items()}
        options = {}
        if setup.save_memory:
            del fields["next_obs"]
            options["next_of"] = "obs"
        if setup.frame_stack:
            fields["obs"]["shape"] = (*setup.obs_space.shape[1:], setup.frame_stack)
            options["stack_compress"] = "obs"
        if setup.prioritized:
            self.buffer = cpprb.PrioritizedReplayBuffer(setup.capacity, fields, alpha=ALPHA, **options)
        else:
            self.buffer = cpprb.ReplayBuffer(setup.capacity, fields, **options)

    def fill(self):
        if not self.setup.save_memory:
            super().fill()
            return
        # Sharing is only right when an env's steps follow each other, so add env by env.
        for _, steps in history(self.setup):
            ends = steps.terminated | steps.truncated
            for env in range(self.setup.num_envs):
                for times in np.split(np.arange(len(ends)), np.flatnonzero(ends[:-1, env]) + 1):
                    columns, _ = self.pack(steps.at((slice(times[0], times[-1] + 1), env)))
                    self.add((columns, True))

    def pack(self, step):
        columns = super().pack(step)
        if self.setup.frame_stack:  # it wants the stack on the last axis
            for name in ("obs", "next_obs"):
                columns[name] = np.moveaxis(columns[name], -3, -1)
        return columns, self.setup.save_memory and np.any(step.terminated | step.truncated)

    def add(self, packed):
        columns, ends_episode = packed
        self.buffer.add(**columns)
        if ends_episode:
            self.buffer.on_episode_end()

    extend = add

    def sample(self, size):
        return self._tensors(self.buffer.sample(size))

    def sample_prioritized(self, size):
        arrays = self.buffer.sample(size, beta=BETA)
        weight, ids = torch.from_numpy(arrays.pop("weights")), arrays.pop("indexes")
        return self._tensors(arrays), weight, ids

    def update_priorities(self, ids, error):
        self.buffer.update_priorities(ids, error.numpy())

    def _tensors(self, arrays):
        if self.setup.frame_stack:  # a view: cpprb is not charged for a second copy
            for name in ("obs", "next_obs"):
                arrays[name] = arrays[name].transpose(0, 3, 1, 2)
        return self.batch({name: torch.from_numpy(array) for name, array in arrays.items()})
