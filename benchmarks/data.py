"""What the buffers hold: the set-up of a buffer, and the trajectories that fill it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import fastbuf

GAMMA = 0.99
ALPHA = 0.6
BETA = 0.4


@dataclass(frozen=True)
class Setup:
    """One buffer, described in terms that every contender can build."""

    obs_space: Any  # a Box or a Dict of them, or a Field where there may be no Gymnasium
    action_space: Any  # a Box, a Discrete or a Field
    capacity: int
    num_envs: int = 1
    episode_length: int = 1000
    frame_stack: Any = None  # a count, or for the GPU's works a dict of Terms
    store_as: str | None = None
    n_step: int = 1
    prioritized: bool = False
    save_memory: bool = False  # turns on each peer's own option for sharing observations
    sampling: str = "transitions"  # or "sequences" or "hindsight", for which peers need other buffers

    def __hash__(self):
        return hash(repr(self))  # spaces can be compared but not hashed

    @property
    def length(self):
        """Steps held for each env."""
        return self.capacity // self.num_envs

    def but(self, **changes):
        return replace(self, **changes)

    def scaled(self, scale):
        """This set-up at `scale` times the capacity, with equal room for each env, enough for any work."""
        least = min(-(-5000 // self.num_envs), self.length) if scale else 0
        length = max(round(self.length * scale), self.episode_length, least)
        return self.but(capacity=length * self.num_envs)


def humanoid_terms():
    """A function, so that `compare` can import this module for a commit without `Terms`."""
    widths = [3, 3, 3, 29, 29, 29]
    return {"actor": fastbuf.Terms(widths, 5), "critic": fastbuf.Terms([3, *widths], 5)}


def goal_reward(achieved_goal, desired_goal):
    """The sparse reward of the Fetch tasks, which every contender gets for hindsight."""
    return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)


def map_leaves(function, value):
    if isinstance(value, Mapping):
        return {key: function(leaf) for key, leaf in value.items()}
    return function(value)


def leaves(value):
    return [value[key] for key in sorted(value)] if isinstance(value, dict) else [value]


class Steps(NamedTuple):
    """The values of one step, or of many along leading axes. Observations may be dicts."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any

    def map(self, function):
        return Steps(*(map_leaves(function, value) for value in self))

    def at(self, index):
        return self.map(lambda array: array[index])

    def merge_axes(self):
        """(time, env, ...) as (time * env, ...)."""
        return self.map(lambda array: array.reshape(-1, *array.shape[2:]))


@lru_cache(maxsize=1)
def trajectory(setup):
    """One episode of each env as (time, env, ...), with the ends staggered. Repeating it continues it."""
    rng = np.random.default_rng(0)
    shape = (setup.episode_length, setup.num_envs)
    env = np.arange(setup.num_envs)
    step = (np.arange(shape[0])[:, None] + env * shape[0] // shape[1]) % shape[0]
    ends = step == shape[0] - 1

    if isinstance(setup.frame_stack, dict):
        states = {name: _term_states(rng, terms, setup) for name, terms in setup.frame_stack.items()}
    else:
        states = map_leaves(lambda space: _states(rng, space, setup), setup.obs_space)
    if hasattr(setup.action_space, "n"):
        action = rng.integers(setup.action_space.n, size=shape)
    else:
        action = rng.random(shape + setup.action_space.shape, np.float32)
    return Steps(
        obs=map_leaves(lambda array: array[step, env], states),
        action=action,
        reward=rng.random(shape, np.float32),
        next_obs=map_leaves(lambda array: array[step + 1, env], states),
        terminated=ends & (env % 2 == 0),
        truncated=ends & (env % 2 == 1),
    )


def _states(rng, space, setup):
    shape = (setup.episode_length + 1, setup.num_envs)
    if not setup.frame_stack and space.dtype == np.uint8:
        return rng.integers(256, size=shape + space.shape, dtype=np.uint8)
    if not setup.frame_stack:
        return rng.random(shape + space.shape, np.float32)
    frame = (space.shape[0] // setup.frame_stack, *space.shape[1:])
    frames = rng.integers(256, size=shape + frame, dtype=np.uint8)
    # The first frame pads the first stacks, as in Gymnasium's FrameStackObservation.
    window = np.maximum(np.arange(shape[0])[:, None] + np.arange(1 - setup.frame_stack, 1), 0)
    return frames[window[:, None], np.arange(setup.num_envs)[:, None]].reshape(shape + space.shape)


def _term_states(rng, terms, setup):
    """Their values survive float16, so that every contender's batches can be checked alike."""
    readings = rng.random((setup.episode_length + 1, setup.num_envs, sum(terms.widths)), np.float32)
    window = np.maximum(np.arange(len(readings))[:, None] + np.arange(1 - terms.steps[0], 1), 0)
    return histories(terms, readings.astype(np.float16).astype(np.float32), window)


def histories(terms, readings, window):
    """Flat observations as (time, env, ...). `window` has the times of each one's readings."""
    by_term = np.split(readings[window].swapaxes(1, 2), np.cumsum(terms.widths)[:-1], axis=-1)
    return np.concatenate([term.reshape(*term.shape[:2], -1) for term in by_term], axis=-1)


def single_steps(setup):
    """The trajectory as an env hands it over: step by step, with an env axis only if there are several."""
    steps = trajectory(setup)
    return [steps.at((t, 0) if setup.num_envs == 1 else t) for t in range(setup.episode_length)]


def history(setup):
    """Yield (time slice, steps) that fill a buffer and end where the trajectory starts again."""
    steps = trajectory(setup)
    if sum(leaf.nbytes for leaf in leaves(steps.obs)) < 200_000:  # fewer, larger pieces fill sooner
        steps = steps.map(lambda array: np.concatenate([array] * 50))
    period = len(steps.reward)
    rest = setup.length % period
    if rest:
        yield slice(0, rest), steps.at(slice(-rest, None))
    for start in range(rest, setup.length, period):
        yield slice(start, start + period), steps
