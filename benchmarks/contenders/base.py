"""What an adapter provides."""

import numpy as np
from gymnasium import spaces

from ..data import GAMMA, history
from ..loops import Recorder


class Contender:
    """A replay buffer behind the calls that the jobs make.

    pack(step), pack_many(steps)   put one step, or (time, env, ...) steps, in the library's own container
    add(packed), extend(packed)    store them
    sample(size)                   (obs, action, reward, next_obs, discount) as torch tensors
    sample_prioritized(size)       (that tuple, importance weights, ids)
    update_priorities(ids, error)  `error` is a torch tensor
    sample_hindsight(size)         as `sample`, with goals and rewards relabelled
    sequence_sampler(size, length, static)
                                   a function that returns `sample`'s tuple as (size, length, ...);
                                   `static` promises that nothing is added between its calls
    """

    takes_tensors = False

    def __init__(self, setup):
        self.setup = setup

    def fill(self):
        for _, steps in history(self.setup):
            self.extend(self.pack_many(steps))

    def record(self, env):
        return Recorder(env, self)

    @property
    def sample_again(self):
        """`sample` into the previous batch, for a library that can."""
        return self.sample


class ColumnContender(Contender):
    """A buffer of freely named arrays. It stores the discount, so that sampling need not compute it."""

    def __init__(self, setup):
        super().__init__(setup)
        self.keys = list(setup.obs_space) if isinstance(setup.obs_space, spaces.Dict) else None
        scalar = spaces.Box(-np.inf, np.inf, ())
        self.spaces = self._name(setup.obs_space, setup.action_space, scalar, setup.obs_space, scalar)

    def empty_arrays(self):
        return {name: np.empty((self.setup.capacity, *s.shape), s.dtype) for name, s in self.spaces.items()}

    def pack(self, step):
        discount = GAMMA * (step.terminated == 0)
        return self._name(step.obs, step.action, step.reward, step.next_obs, discount)

    def pack_many(self, steps):
        return self.pack(steps.merge_axes())

    def batch(self, columns):
        if self.keys:
            obs = {key: columns[f"obs_{key}"] for key in self.keys}
            next_obs = {key: columns[f"next_obs_{key}"] for key in self.keys}
        else:
            obs, next_obs = columns["obs"], columns["next_obs"]
        return obs, columns["action"], columns["reward"], next_obs, columns["discount"]

    def _name(self, obs, action, reward, next_obs, discount):
        columns = {"action": action, "reward": reward, "discount": discount}
        for name, value in (("obs", obs), ("next_obs", next_obs)):
            if self.keys:
                columns.update({f"{name}_{key}": value[key] for key in self.keys})
            else:
                columns[name] = value
        return columns
