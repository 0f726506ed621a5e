"""Train a FastTD3-style agent on thousands of torch envs, with each update and its draws in one CUDA graph.

python examples/fasttd3_cuda_graph.py --seed 0    # without a GPU, the same calls run one by one on the CPU
"""

import argparse
import copy
import math

import torch
from torch import nn

import fastbuf
from fastbuf.samplers import PerEnv

DRAWS_AN_ENV = 2
CRITIC_STEPS = 2  # for each step of the actor
GAMMA, TAU = 0.9, 0.1
ATOMS = 31  # a critic gives the chances of so many returns, from 0 to the most there can be
TIME_LIMIT = 40
OBS_SIZE, ACTION_SIZE = 6, 2


class Arms:
    """Turn the two joints of an arm so that its tip reaches a target."""

    def __init__(self, count, device):
        self.age = torch.randint(TIME_LIMIT, (count,), device=device)  # so that they do not all end at once
        self.angles, self.target = self.starts()

    def starts(self):
        angles, posed = 2 * math.pi * torch.rand(2, len(self.age), 2, device=self.age.device)
        return angles, tip(posed)

    def observe(self):
        links = self.angles.cumsum(1)
        return torch.cat([links.cos(), links.sin(), self.target - tip(self.angles)], 1)

    def step(self, action):
        """Return where each action led, and then start a new episode wherever one has ended."""
        self.angles, self.age = self.angles + 0.3 * action, self.age + 1
        next_obs, truncated = self.observe(), self.age >= TIME_LIMIT
        # Masks, since picking out the envs that ended would wait for the GPU.
        angles, target = self.starts()
        self.angles = torch.where(truncated[:, None], angles, self.angles)
        self.target = torch.where(truncated[:, None], target, self.target)
        self.age = self.age * ~truncated
        return 1 - next_obs[:, 4:].norm(dim=1) / 2, next_obs, False, truncated


def tip(angles):
    links = angles.cumsum(1)
    return torch.stack([links.cos().mean(1), links.sin().mean(1)], 1)


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, outputs)
    )


class Agent:
    """An actor, and two distributional critics of which the more pessimistic counts."""

    def __init__(self, device):
        self.actor = nn.Sequential(network(OBS_SIZE, ACTION_SIZE), nn.Tanh()).to(device)
        self.critics = nn.ModuleList(network(OBS_SIZE + ACTION_SIZE, ATOMS) for _ in range(2)).to(device)
        self.targets = copy.deepcopy(self.critics)
        self.returns = torch.linspace(0, 1 / (1 - GAMMA), ATOMS, device=device)
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(part.parameters(), lr=3e-3, foreach=True, capturable=device == "cuda")
            for part in (self.actor, self.critics)
        )

    def logits(self, critics, obs, action):
        inputs = torch.cat([obs, action], 1)
        return torch.stack([critic(inputs) for critic in critics])

    @torch.no_grad()
    def wanted_chances(self, batch):
        """Those of `reward + discount * return`, with each value shared between its two nearest atoms."""
        noise = (0.1 * torch.randn_like(batch.action)).clamp(-0.3, 0.3)
        action = (self.actor(batch.next_obs) + noise).clamp(-1, 1)
        both = self.logits(self.targets, batch.next_obs, action).softmax(2)
        values = both @ self.returns
        chances = torch.where((values[0] < values[1])[:, None], both[0], both[1])
        moved = (batch.reward[:, None] + batch.discount[:, None] * self.returns).clamp(0, 1 / (1 - GAMMA))
        nearness = (1 - (moved[:, :, None] - self.returns).abs() / self.returns[1]).clamp(min=0)
        return (chances[:, :, None] * nearness).sum(1)

    def train_critics(self, batch):
        logs = self.logits(self.critics, batch.obs, batch.action).log_softmax(2)
        descend(self.critic_optimizer, -(self.wanted_chances(batch) * logs).sum(2).mean())
        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)

    def train_actor(self, obs):
        values = self.logits(self.critics, obs, self.actor(obs)).softmax(2) @ self.returns
        descend(self.actor_optimizer, -values.amin(0).mean())


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(steps, num_envs, device, seed):
    on_gpu = device == "cuda"
    buffer = fastbuf.ReplayBuffer(
        num_envs * 256,
        fastbuf.Field((OBS_SIZE,)),
        fastbuf.Field((ACTION_SIZE,)),
        num_envs=num_envs,
        n_step=3,
        gamma=GAMMA,
        backend="cupy" if on_gpu else "numba",
        seed=seed,
    )
    torch.manual_seed(seed)
    envs, agent = Arms(num_envs, device), Agent(device)
    # Each env explores in its own way.
    noise_scales = torch.linspace(0.05, 0.8, num_envs, device=device)[:, None]

    def update():
        for _ in range(CRITIC_STEPS):  # each replay draws anew, from all that has been added by then
            batch = buffer.sample(DRAWS_AN_ENV * num_envs, sampler=PerEnv())
            agent.train_critics(batch)
        agent.train_actor(batch.obs)

    graph = None
    for step in range(steps):  # nothing in this loop reads a value back from the GPU
        obs = envs.observe()
        with torch.no_grad():
            action = agent.actor(obs)
        action = (action + noise_scales * torch.randn_like(action)).clamp(-1, 1)
        buffer.add(obs, action, *envs.step(action))
        # The first calls set things up, such as Adam's state and the buffer's index of each env's steps.
        if on_gpu and step == 3:
            buffer.prepare_capture()  # which takes no memory, as the graph does not add
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                update()
        if graph:
            graph.replay()
        else:
            update()
    buffer.check()  # what went wrong in a replay is raised here at the latest
    return agent


@torch.no_grad()
def evaluate(actor, device, episodes=500):
    """Return the mean distance from the target at the end of fresh episodes, one in each env."""
    envs = Arms(episodes, device)
    envs.age.zero_()
    for _ in range(TIME_LIMIT):
        next_obs = envs.step(actor(envs.observe()))[1]
    return next_obs[:, 4:].norm(dim=1).mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1000, help="steps of each env")
    parser.add_argument("--envs", type=int, help="by default, 4,096 on a GPU and 128 on the CPU")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default, cuda if there is a GPU")
    args = parser.parse_args(argv)
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)  # more threads only slow down a network this small
    agent = train(args.steps, args.envs or (4096 if device == "cuda" else 128), device, args.seed)
    distance = evaluate(agent.actor, device)
    print(
        f"final distance: {distance:.3f} (mean of 500 fresh episodes; an arm that stands still has about 0.9)"
    )


if __name__ == "__main__":
    main()
