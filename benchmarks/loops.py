"""Jobs that run a real env, with the buffer as one part of the loop."""

from copy import deepcopy
from itertools import count, cycle

import gymnasium
import numpy as np
import torch
from torch import nn

from .data import Steps, single_steps
from .timing import Job

ENV = "CartPole-v1"


def bare_env(setup):
    return _stepping(setup, _make_env(setup))


def record(buffer):
    """Step the env and store the step."""
    return _stepping(buffer.setup, buffer.record(_make_env(buffer.setup)))


def train(buffer, batch_size=256, width=256, target_period=500):
    """One step of DQN: act, step the env, store, sample and take a gradient step."""
    torch.manual_seed(0)
    env = buffer.record(_make_env(buffer.setup))
    online = nn.Sequential(
        nn.Linear(*env.observation_space.shape, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, env.action_space.n),
    )
    target = deepcopy(online).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), fused=True)
    state, _ = env.reset(seed=0)

    def call(step):
        nonlocal state
        with torch.no_grad():
            choice = online(torch.from_numpy(state)).argmax().item()
        state, _, terminated, truncated, _ = env.step(choice)
        if terminated or truncated:
            state, _ = env.reset()

        obs, action, reward, next_obs, discount = buffer.sample(batch_size)
        goal = reward.view(-1) + discount.view(-1) * target(next_obs).amax(1)
        value = online(obs).gather(1, action.view(-1, 1).long()).view(-1)
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(value, goal.float()).backward()
        optimizer.step()
        if step % target_period == 0:
            target.load_state_dict(online.state_dict())

    return Job(call, count())


def _make_env(setup):
    if setup.num_envs == 1:
        return gymnasium.make(ENV)
    # Peers need a real step from every env in every add, which only this mode gives.
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    return gymnasium.make_vec(ENV, setup.num_envs, "sync", vector_kwargs=options)


def _stepping(setup, env):
    env.reset(seed=0)
    actions = [step.action for step in single_steps(setup)]
    if setup.num_envs > 1:
        return Job(env.step, cycle(actions))

    def call(action):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()

    return Job(call, cycle(map(int, actions)))


class Recorder:
    """What a peer's user writes by hand in place of `fastbuf.record`."""

    def __init__(self, env, buffer):
        self.env, self.buffer = env, buffer
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seed=None):
        self.obs, info = self.env.reset(seed=seed)
        return self.obs, info

    def step(self, action):
        result = obs, reward, terminated, truncated, info = self.env.step(action)
        next_obs = obs
        if "final_obs" in info:
            next_obs = obs.copy()
            for env in np.flatnonzero(info["_final_obs"]):
                next_obs[env] = info["final_obs"][env]
        self.buffer.add(self.buffer.pack(Steps(self.obs, action, reward, next_obs, terminated, truncated)))
        self.obs = obs
        return result
