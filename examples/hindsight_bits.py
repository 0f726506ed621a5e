"""Learn to flip bits into a goal pattern from a sparse reward, with hindsight relabelling.

python examples/hindsight_bits.py --seed 0
python examples/hindsight_bits.py --seed 0 --no-hindsight
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import fastbuf

NUM_ENVS = 16
BATCH_SIZE = 256
TARGET_PERIOD = 50  # updates between copies to the target network


def reached(achieved_goal, desired_goal):
    return (achieved_goal == desired_goal).all(-1)


def reward(achieved_goal, desired_goal):
    """0 at the goal and -1 everywhere else: nothing tells the agent that it is getting closer."""
    return reached(achieved_goal, desired_goal) - 1.0


def new_tasks(rng, count, bits):
    return {key: rng.random((count, bits)) < 0.5 for key in ("achieved_goal", "desired_goal")}


def flip(obs, action):
    state = obs["achieved_goal"].copy()
    state[np.arange(len(state)), action] ^= True
    return obs | {"achieved_goal": state}


def features(obs):
    both = [torch.as_tensor(obs["achieved_goal"]), torch.as_tensor(obs["desired_goal"])]
    return torch.cat(both, -1) * 2.0 - 1.0


def train(bits, updates, hindsight, seed):
    pattern = fastbuf.Field((bits,), "bool")
    space = {"achieved_goal": pattern, "desired_goal": pattern}
    action_space = fastbuf.Field((), "int64")
    buffer = fastbuf.ReplayBuffer(100_000, space, action_space, num_envs=NUM_ENVS, gamma=0.9, seed=seed)
    # Hindsight pretends that a pattern met later in the episode was the goal, so failures teach too.
    replay = fastbuf.Hindsight(buffer, reward, terminated_fn=reached) if hindsight else buffer

    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=3e-3, foreach=True)

    obs, age = new_tasks(rng, NUM_ENVS, bits), np.zeros(NUM_ENVS, int)
    for update in range(1, updates + 1):
        explore = rng.random(NUM_ENVS) < 0.2
        action = np.where(explore, rng.integers(bits, size=NUM_ENVS), greedy(q, obs))
        next_obs, age = flip(obs, action), age + 1
        terminated, truncated = reached(**next_obs), age == bits
        buffer.add(obs, action, reward(**next_obs), next_obs, terminated, truncated)
        ended, fresh = terminated | truncated, new_tasks(rng, NUM_ENVS, bits)
        obs = {key: np.where(ended[:, None], fresh[key], next_obs[key]) for key in obs}
        age[ended] = 0

        batch = replay.sample(BATCH_SIZE)  # goals, rewards and discounts arrive relabelled
        with torch.no_grad():
            best = target(features(batch.next_obs)).amax(1).clamp(max=0)  # no return is above 0
        value = q(features(batch.obs)).gather(1, batch.action[:, None]).squeeze(1)
        optimizer.zero_grad()
        nn.functional.mse_loss(value, batch.reward + batch.discount * best).backward()
        optimizer.step()
        if update % TARGET_PERIOD == 0:
            target.load_state_dict(q.state_dict())
        if update % 1_000 == 0:
            print(f"update {update}: {evaluate(q, bits, seed + 1_000):.0%} solved")
    return q


@torch.no_grad()
def greedy(q, obs):
    return q(features(obs)).argmax(1).numpy()


def evaluate(q, bits, seed, episodes=500):
    """Return the share of fresh tasks that the greedy policy solves within `bits` flips."""
    obs, solved = new_tasks(np.random.default_rng(seed), episodes, bits), np.zeros(episodes, bool)
    for _ in range(bits):
        obs = flip(obs, greedy(q, obs))
        solved |= reached(**obs)
    return solved.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bits", type=int, default=20, help="the length of a pattern")
    parser.add_argument("--updates", type=int, default=5_000, help="each follows one step of every env")
    parser.add_argument("--no-hindsight", action="store_true", help="replay the steps as they happened")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    q = train(args.bits, args.updates, not args.no_hindsight, args.seed)
    print(f"success rate: {evaluate(q, args.bits, args.seed + 2_000):.3f} (500 fresh tasks)")


if __name__ == "__main__":
    main()
