"""Train a graph network by DQN to walk to a marked node, on random graphs of 6 to 20 nodes.

python examples/graph_walk.py --seed 0
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Graph, GraphInstance
from torch import nn

import fastbuf

MOST_NODES, TIME_LIMIT, WIDTH, ROUNDS = 20, 5, 32, 4


class GraphWalk(gym.Env):
    """A node's features say whether it has the walker, and whether it is the goal. An action is a node."""

    observation_space, action_space = Graph(Box(0, 1, (2,)), Discrete(1)), Discrete(MOST_NODES)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.size = self.np_random.integers(6, MOST_NODES + 1)
        children = np.arange(1, self.size)
        tree = np.stack([children, self.np_random.integers(children)], axis=1)
        self.links = np.concatenate([tree, tree[:, ::-1]])
        self.here, self.goal = self.np_random.choice(self.size, 2, replace=False)
        return self.observe(), {}

    def step(self, action):
        self.here = action
        done = bool(self.here == self.goal)
        return self.observe(), float(done), done, False, {}

    def observe(self):
        nodes = (np.arange(self.size)[:, None] == [self.here, self.goal]).astype(np.float32)
        return GraphInstance(nodes, np.zeros(len(self.links), np.int64), self.links)


class GraphNetwork(nn.Module):
    """The value of stepping to each node, which is -inf unless it is next to the walker."""

    def __init__(self):
        super().__init__()
        self.embed, self.value = nn.Linear(2, WIDTH), nn.Linear(WIDTH, 1)
        self.rounds = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(ROUNDS))

    def forward(self, nodes, edge_index):
        sender, receiver = edge_index
        state = self.embed(nodes).relu()
        for layer in self.rounds:
            index = receiver[:, None].expand(-1, WIDTH)
            heard = torch.zeros_like(state).scatter_reduce(0, index, state[sender], "amax")
            state = state + layer(torch.cat([state, heard], 1)).relu()
        reachable = torch.zeros(len(nodes)).index_add(0, receiver, nodes[sender, 0]) > 0
        return self.value(state)[:, 0].where(reachable, -torch.inf)


@torch.no_grad()
def act(q, obs, rng, epsilon):
    values = q(torch.from_numpy(obs.nodes), torch.from_numpy(obs.edge_links.T)).numpy()
    return rng.choice(np.flatnonzero(values > -np.inf)) if rng.random() < epsilon else values.argmax()


def td_loss(q, target, batch):
    obs, after = batch.obs, batch.next_obs  # each is 64 graphs joined into one
    with torch.no_grad():
        values = target(after.nodes, after.edge_index)
        best = torch.zeros(len(batch)).scatter_reduce(0, after.batch, values, "amax", include_self=False)
    taken = q(obs.nodes, obs.edge_index)[obs.ptr[:-1] + batch.action]
    return (batch.reward + batch.discount * best - taken).square().mean()


def train(steps, seed):
    env = gym.wrappers.TimeLimit(GraphWalk(), TIME_LIMIT)
    buffer = fastbuf.ReplayBuffer.from_env(env, 10_000, gamma=0.7, seed=seed)
    env, rng, q = fastbuf.record(env, buffer), np.random.default_rng(seed), GraphNetwork()
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=2e-3)
    obs, _ = env.reset(seed=seed)
    for step in range(steps):
        obs, _, terminated, truncated, _ = env.step(act(q, obs, rng, max(0.2, 1 - 2 * step / steps)))
        if terminated or truncated:
            obs, _ = env.reset()
        if step >= 100 and step % 2:
            optimizer.zero_grad()
            td_loss(q, target, buffer.sample(64)).backward()
            optimizer.step()
        if step % 100 == 0:
            target.load_state_dict(q.state_dict())
    return q


def evaluate(q, seed, episodes=200):
    """The share of fresh graphs on which the greedy walker arrives in time."""
    env, rng, arrived = GraphWalk(), np.random.default_rng(seed), 0
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed + episode)
        for _ in range(TIME_LIMIT):
            obs, _, done, _, _ = env.step(act(q, obs, rng, 0))
            if done:
                arrived += 1
                break
    return arrived / episodes


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2_000)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    torch.manual_seed(args.seed)
    print(f"share of walks that arrive: {evaluate(train(args.steps, args.seed), args.seed + 1_000):.2f}")


if __name__ == "__main__":
    main()
