"""Envs that behave as Isaac Lab's, ManiSkill's and EnvPool's do, and a log of what really happened."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

N = 3
LIMITS = (2, 3, 5)
FALLS = (0, 0, 4)  # the step on which an env terminates in its even episodes


class Physics(gym.Env):
    """Env i shows 1000 i + 10 episode + time. It computes on the host, and `send` makes its results.

    Nothing in it resets by itself. `log` has each env's steps as (obs, next_obs, terminated, truncated).
    """

    single_observation_space = spaces.Dict(policy=spaces.Box(0, 1e4, (2,)), critic=spaces.Box(0, 1e4, ()))
    single_action_space = spaces.Box(-1e4, 1e4, (1,))

    def __init__(self, send, count=N, limits=LIMITS, falls=FALLS):
        self.send, self.num_envs = send, count
        self.limits, self.falls = np.array(limits[:count]), np.array(falls[:count])
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.episode, self.time = np.full(count, -1), np.zeros(count, int)
        self.log, self.memory = [[] for _ in range(count)], {}

    def state(self):
        return 1000 * np.arange(self.num_envs) + 10 * self.episode + self.time

    def reused(self, name, value):
        """The same array in every call, with new values."""
        value = self.send(value)
        self.memory.setdefault(name, value)[...] = value
        return self.memory[name]

    def observe(self, reuse=True):
        state = self.state().astype(np.float32)
        obs = {"policy": np.stack([state, -state], 1), "critic": state}
        return {key: self.reused(key, part) if reuse else self.send(part) for key, part in obs.items()}

    def restart(self, envs):
        self.episode[envs] += 1
        self.time[envs] = 0

    def move(self, action, moving=True):
        """Step the envs, and return the mask of those that end, the reward and the flags."""
        action[...] = -1
        before = self.state()
        self.time += moving
        terminated = moving & (self.time == self.falls) & (self.episode % 2 == 0)
        truncated = moving & (self.time >= self.limits)
        for i in np.flatnonzero(np.broadcast_to(moving, self.num_envs)):
            self.log[i].append((before[i], self.state()[i], terminated[i], truncated[i]))
        results = {"reward": np.float32(moving * self.time), "terminated": terminated, "truncated": truncated}
        return terminated | truncated, *(self.reused(*item) for item in results.items())

    def reset(self, *, seed=None, options=None):
        self.restart(slice(None))
        return self.observe(), {}


def on_host(indices):
    return np.array(indices.tolist() if torch.is_tensor(indices) else indices, int)


class Eager(Physics):
    """Resets inside `step`, and returns one `extras` for ever, in which `final_obs` has no mask and stays."""

    def __init__(self, send, finals="copied", **options):
        super().__init__(send, **options)
        self.finals, self.extras = finals, {}
        self.observation_space = self.observation_space["policy"]  # as in DirectRLEnv, which returns the dict

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(slice(None) if env_ids is None else on_host(env_ids))
        return self.observe(), self.extras

    def step(self, action):
        ended, *results = self.move(action)
        if ended.any() and self.finals:
            self.extras["final_obs"] = self.observe(reuse=self.finals == "overwritten")
        self.restart(ended)
        return self.observe(), *results, self.extras


class Isaac(Eager):
    __module__ = "isaaclab.envs.manager_based_rl_env"
    is_vector_env = True


class Task(Physics):
    """ManiSkill's own env, which is reset only by its caller."""

    __module__ = "mani_skill.envs.sapien_env"

    def reset(self, seed=None, options=None):
        self.restart(on_host(options["env_idx"]) if "env_idx" in (options or {}) else slice(None))
        return self.observe(), {}

    def step(self, action):
        self.ended, *results = self.move(action)
        return self.observe(), *results, {}


class Late(Physics):
    """Takes a step to reset an env."""

    ended = False

    def reset(self, *, seed=None, options=None):
        self.ended = np.zeros(self.num_envs, bool)
        return super().reset()

    def step(self, action):
        waiting = self.ended
        self.ended, *results = self.move(action, ~waiting)
        self.restart(waiting)
        return self.observe(), *results, {}


class OldPool(gym.Env):
    """EnvPool up to 1.2.0, which has one env's spaces, a length, and neither `num_envs` nor a mode."""

    __module__ = "envpool.python.gymnasium_envpool"
    observation_space, action_space = Physics.single_observation_space, Physics.single_action_space

    def __init__(self, batch_size=N, max_num_players=1):
        self.inner, self.is_async = Late(np.array), batch_size != N
        self.log, self.config = self.inner.log, {"max_num_players": max_num_players}

    def __len__(self):
        return N

    def reset(self, env_id=None):
        if env_id is None:
            return self.inner.reset()[0], {"env_id": np.arange(N)}
        self.inner.restart(env_id)
        self.inner.ended[env_id] = False
        return {key: part[env_id] for key, part in self.inner.observe().items()}, {"env_id": env_id}

    def step(self, action):
        return self.inner.step(action)


class Pool(OldPool, VectorEnv):
    """EnvPool after 1.2.0, which answers a `reset_mask` with only the reset rows."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    num_envs, is_vector_env = N, True
    single_observation_space, single_action_space = OldPool.observation_space, OldPool.action_space

    def reset(self, *, seed=None, options=None):
        return super().reset(np.flatnonzero(options["reset_mask"]) if options else None)


class Vector(VectorEnv):
    """A vector env that declares no mode, and does what the env within does."""

    def __init__(self, env):
        self.inner, self.log, self.send, self.num_envs = env, env.log, env.send, env.num_envs
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(env, name))

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed, options=options)

    def step(self, actions):
        return self.inner.step(actions)


class Resetting(Vector):
    """Resets a `Task` in the same step, and gives a dense `final_observation` with its mask."""

    auto_reset = True
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def step(self, actions):
        obs, *results, info = self.inner.step(actions)
        if self.auto_reset and (ended := self.inner.ended).any():
            final = self.inner.observe(reuse=False)
            obs, info = self.reset(options={"env_idx": np.flatnonzero(ended)})
            info |= {"final_observation": final, "_final_observation": self.send(ended)}
        return obs, *results, info


class ManiSkillVector(Resetting):
    @property
    def unwrapped(self):
        return self.inner


class WithHistory(Isaac):
    """Each group is terms whose histories a reset fills with one reading. It has no final observations."""

    def __init__(self, send, terms):
        self.terms = terms
        sizes = {group: int(np.dot(each.widths, each.steps)) for group, each in terms.items()}
        self.single_observation_space = spaces.Dict({g: spaces.Box(0, 1e4, (n,)) for g, n in sizes.items()})
        super().__init__(send, finals=None, limits=(9, 12, 14), falls=(0, 7, 4))

    def observe(self, reuse=True):
        def history(width, steps):
            ago = np.minimum(self.time[:, None], np.arange(steps)[::-1])
            return ((self.state()[:, None] - ago)[..., None] + np.arange(width) / 7).reshape(
                self.num_envs, -1
            )

        groups = {group: map(history, each.widths, each.steps) for group, each in self.terms.items()}
        return {group: self.send(np.hstack(list(each), dtype="f4")) for group, each in groups.items()}
