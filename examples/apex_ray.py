"""Train on CartPole in the style of Ape-X: Ray actors play, shards store, and one learner trains.

python examples/apex_ray.py --address local         # a new Ray instance on this machine
python tests/ray_launcher.py examples/apex_ray.py   # the same, cut off from every network
"""

import argparse
import copy
import time

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import fastbuf
from fastbuf.integrations.ray import ShardedReplayBuffer

ENVS_PER_ACTOR = 8
BATCH_SIZE = 256
GAMMA = 0.99
WARMUP_STEPS = 1_000
TARGET_PERIOD = 50  # updates between copies to the target network
ROUND = 16  # an actor takes this many steps in each env with one set of weights


def q_values(weights, obs):
    """The network in NumPy, so that actors need no torch."""
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        obs = np.maximum(obs @ weight.T + bias, 0)
    return obs @ weights[-2].T + weights[-1]


class Player:
    """Plays some envs, each with an epsilon of its own."""

    def __init__(self, writer, epsilons, seed):
        self.writer, self.epsilons, self.rng = writer, epsilons, np.random.default_rng(seed)
        self.envs = gym.make_vec("CartPole-v1", writer.num_envs)
        self.obs, _ = self.envs.reset(seed=seed)
        self.ended = np.zeros(writer.num_envs, bool)

    def play(self, weights):
        count = self.writer.num_envs
        for _ in range(ROUND):
            q = q_values(weights, self.obs)
            explore = self.rng.random(count) < self.epsilons
            action = np.where(explore, self.rng.integers(2, size=count), q.argmax(1))
            next_obs, reward, terminated, truncated, _ = self.envs.step(action)
            # The actor's own TD error is the step's first priority.
            td = reward + GAMMA * ~terminated * q_values(weights, next_obs).max(1) - q[range(count), action]
            # The step after an ending only resets its env.
            self.writer.add(
                self.obs, action, reward, next_obs, terminated, truncated, where=~self.ended, priority=td
            )
            self.obs, self.ended = next_obs, terminated | truncated

    def close(self):
        self.writer.close()


def evaluate(weights, seed, episodes=20):
    """Return the greedy policy's mean return over fresh episodes."""
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(q_values(weights, obs).argmax(1))
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def train(buffer, updates, seed):
    """Return the weights that validated best."""
    torch.manual_seed(seed)
    q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)

    def weights():
        return [parameter.detach().numpy().copy() for parameter in q.parameters()]

    epsilons = np.geomspace(0.9, 0.1, buffer.num_envs)
    players = [
        ray.remote(Player).remote(buffer.writer(envs, chunk_size=128), epsilons[envs], seed + int(envs[0]))
        for envs in np.arange(buffer.num_envs).reshape(-1, ENVS_PER_ACTOR)
    ]
    while len(buffer) < WARMUP_STEPS:
        ray.get([player.play.remote(weights()) for player in players])

    rounds, kept, kept_score = [], weights(), 0.0
    for update in range(1, updates + 1):
        if update % ROUND == 1:  # the players play a round while the learner trains on earlier ones
            ray.get(rounds)
            rounds = [player.play.remote(weights()) for player in players]
        batch = buffer.sample(BATCH_SIZE)
        with torch.no_grad():
            best = q(batch.next_obs).argmax(1, keepdim=True)
            goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best).squeeze(1)
        td = goal - q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        optimizer.zero_grad()
        (batch.weight * td**2).mean().backward()
        optimizer.step()
        schedule.step()
        buffer.update_priorities(batch.ids, td)
        if update % TARGET_PERIOD == 0:
            target.load_state_dict(q.state_dict())
        if update % 250 == 0 or update == updates:
            score = evaluate(weights(), seed + 1_000)
            print(f"update {update}: {len(buffer):,} steps stored, validation return {score:.0f}")
            if score >= kept_score:
                kept, kept_score = weights(), score
    ray.get([player.close.remote() for player in players])
    return kept


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="of a Ray cluster, or 'local' to start Ray here")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--updates", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if not ray.is_initialized():
        if args.address is None:  # starting Ray contacts the network, so it is never done unasked
            parser.error("pass --address local to start Ray on this machine, or the address of a cluster")
        ray.init(address=args.address)
    torch.set_num_threads(1)

    env, start = gym.make("CartPole-v1"), time.perf_counter()
    with ShardedReplayBuffer(
        100_000,
        env.observation_space,
        env.action_space,
        num_envs=args.actors * ENVS_PER_ACTOR,
        shards=args.shards,
        n_step=5,
        gamma=GAMMA,
        priority=fastbuf.Prioritized(beta_increment=0.6 / args.updates),
        seed=args.seed,
    ) as buffer:
        weights = train(buffer, args.updates, args.seed)
        sizes = [stats["size"] for stats in buffer.shard_stats()]
    print(f"steps in each shard: {sizes}, after {time.perf_counter() - start:.0f} s")
    print(f"evaluation return: {evaluate(weights, args.seed + 2_000):.1f} (195 counts as learned)")


if __name__ == "__main__":
    main()
