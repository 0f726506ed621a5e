"""Train a DQN on CartPole with actor processes that feed one learner through an Inbox.

python examples/actor_learner.py --actors 2
"""

import argparse
import copy
import multiprocessing
from contextlib import suppress
from itertools import pairwise

import gymnasium as gym
import numpy as np

import fastbuf
from fastbuf.parallel import Inbox, InboxClosedError, prefetch

ENVS_PER_ACTOR = 4
SIZES = (4, 128, 128, 2)
BATCH_SIZE = 128
SAMPLES_PER_INSERT = 16
TARGET_PERIOD = 100  # updates between copies to the target network
SHARE_PERIOD = 10  # updates between copies to the actors
CHECK_PERIOD = 250  # updates between validations


def greedy(weights, obs):
    """The Q-network in NumPy, from its parameters as one vector, so that actors need no torch."""
    x = obs
    for layer, (inputs, outputs) in enumerate(pairwise(SIZES)):
        matrix, bias, weights = np.split(weights, [inputs * outputs, (inputs + 1) * outputs])
        x = (np.maximum(x, 0) if layer else x) @ matrix.reshape(outputs, inputs).T + bias
    return x.argmax(-1)


def act(writer, shared, seed):
    # The weights are read while they change. A policy that is half new is still a policy.
    weights, rng = np.frombuffer(shared, np.float32), np.random.default_rng(seed)
    epsilon = np.geomspace(0.2, 0.02, ENVS_PER_ACTOR)  # as in Ape-X, each env explores at its own rate
    envs = fastbuf.record(gym.make_vec("CartPole-v1", ENVS_PER_ACTOR), writer)
    obs, _ = envs.reset(seed=seed)
    with writer, suppress(InboxClosedError):  # which is how an actor learns that training is over
        while True:
            explore = rng.random(ENVS_PER_ACTOR) < (epsilon if weights[-1] else 1)  # 0 until first shared
            obs, *_ = envs.step(np.where(explore, rng.integers(2, size=ENVS_PER_ACTOR), greedy(weights, obs)))


def learn(inbox, weights, updates, seed):
    """Return the weights that validated best."""
    import torch  # here, because every actor imports this file
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    q = nn.Sequential(*[part for sizes in pairwise(SIZES) for part in (nn.Linear(*sizes), nn.ReLU())][:-1])
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)
    buffer, kept, kept_score = inbox.buffer, weights.copy(), 0.0

    inbox.drain()  # waits for the warm-up, so that there is something to prefetch
    with prefetch(buffer, BATCH_SIZE) as batches:
        for update in range(1, updates + 1):
            inbox.drain()  # waits while the learner is ahead of the replay ratio
            if not inbox.live_writers:
                raise RuntimeError("Every actor has ended.")
            batch = next(batches)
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
            if update % SHARE_PERIOD == 0:
                weights[:] = nn.utils.parameters_to_vector(q.parameters()).detach().numpy()
            if update % CHECK_PERIOD == 0:
                score = evaluate(weights, seed + 1_000)
                print(f"{update:6,} updates, {buffer.stats()['added']:7,} steps: return {score:.0f}")
                if score >= kept_score:  # DQN's policy wobbles, so keep the best one
                    kept, kept_score = weights.copy(), score
    return kept


def evaluate(weights, seed, episodes=20):
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(weights, obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=3_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    shared = context.RawArray("f", sum((inputs + 1) * outputs for inputs, outputs in pairwise(SIZES)))
    env_ids = np.arange(args.actors * ENVS_PER_ACTOR).reshape(args.actors, -1)
    priority = fastbuf.Prioritized(beta_increment=0.6 / args.updates)
    buffer = fastbuf.ReplayBuffer.from_env(
        gym.make("CartPole-v1"), 100_000, num_envs=env_ids.size, n_step=10, priority=priority, seed=args.seed
    )
    with Inbox(buffer, samples_per_insert=SAMPLES_PER_INSERT, warmup=1_000, slack=200) as inbox:
        actors = [
            context.Process(target=act, args=(inbox.writer(ids), shared, args.seed + int(ids[0])))
            for ids in env_ids
        ]
        for actor in actors:
            actor.start()
        weights = learn(inbox, np.frombuffer(shared, np.float32), args.updates, args.seed)
    for actor in actors:
        actor.join()

    stats = buffer.stats()
    print(f"{stats['added']:,} steps from {args.actors} actors, and {stats['sampled']:,} rows sampled")
    print(f"evaluation return: {evaluate(weights, args.seed + 2_000):.1f} (195 counts as learned)")


if __name__ == "__main__":
    main()
