"""Train a double DQN on CartPole from a prioritized, n-step fastbuf buffer.

python examples/dqn_cartpole.py --seed 0
python examples/dqn_cartpole.py --compile
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import fastbuf

NUM_ENVS = 8
BATCH_SIZE = 128
WARMUP_STEPS = 1_000
TARGET_PERIOD = 100  # updates between copies to the target network
CHECK_PERIOD = 250  # updates between validations


def td_loss(q, target, batch):
    """Return the loss and each TD error. `torch.compile` takes the batch as it is."""
    with torch.no_grad():
        best = q(batch.next_obs).argmax(1, keepdim=True)
        # reward sums up to 10 steps; discount is gamma ** steps, or 0 after a termination.
        goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best).squeeze(1)
    td = goal - q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    return (batch.weight * td**2).mean(), td.detach()


def train(steps, seed, compiled=False):
    """Return the Q-network that validated best, and the env step and return of each training episode."""
    updates = max(1, (steps - WARMUP_STEPS) // NUM_ENVS)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", NUM_ENVS))
    priority = fastbuf.Prioritized(alpha=0.6, beta=0.4, beta_increment=0.6 / updates)
    buffer = fastbuf.ReplayBuffer.from_env(envs, 100_000, n_step=10, gamma=0.99, priority=priority, seed=seed)
    envs = fastbuf.record(envs, buffer)  # from here on, envs.step fills the buffer

    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, updates)
    loss_of = torch.compile(td_loss, fullgraph=True) if compiled else td_loss

    episodes, kept, kept_score = [], q, 0.0
    obs, _ = envs.reset(seed=seed)
    progress = tqdm(range(0, steps, NUM_ENVS), unit="step", unit_scale=NUM_ENVS)
    for step in progress:
        explore = rng.random(NUM_ENVS) < max(0.05, 1 - step / (0.2 * steps))
        action = np.where(explore, rng.integers(2, size=NUM_ENVS), greedy(q, obs))
        obs, _, terminated, truncated, info = envs.step(action)
        if "episode" in info:
            episodes += [(step, total) for total in info["episode"]["r"][terminated | truncated]]
            progress.set_postfix_str(f"return {np.mean([r for _, r in episodes[-20:]]):.0f}", refresh=False)
        if step < WARMUP_STEPS:
            continue

        batch = buffer.sample(BATCH_SIZE)  # torch tensors
        loss, td = loss_of(q, target, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        buffer.update_priorities(batch.ids, td)
        if step // NUM_ENVS % TARGET_PERIOD == 0:
            target.load_state_dict(q.state_dict())
        if step // NUM_ENVS % CHECK_PERIOD == 0:
            # DQN's policy wobbles even after it has learned, so keep the best one, not the last.
            score = evaluate(q, seed + 1_000)
            if score >= kept_score:
                kept, kept_score = copy.deepcopy(q), score
    return kept, episodes


@torch.no_grad()
def greedy(q, obs):
    return q(torch.as_tensor(obs)).argmax(-1).numpy()


def evaluate(q, seed, episodes=20):
    """Return the greedy policy's mean return over fresh episodes, one in each env."""
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(q, obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return returns.mean()


def plot(episodes, score, path):
    steps, returns = np.reshape(episodes, (-1, 2)).T
    smooth = [returns[max(0, i - 19) : i + 1].mean() for i in range(len(returns))]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, returns, ".", color="C0", alpha=0.3, label="training episode")
    axes.plot(steps, smooth, color="C0", label="mean of the last 20")
    axes.axhline(score, color="C1", linestyle="--", label=f"final evaluation: {score:.0f}")
    axes.set(title="DQN on CartPole-v1", xlabel="environment steps", ylabel="return", ylim=(0, 520))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30_000, help="environment steps, over all envs")
    parser.add_argument("--plot", default="dqn_cartpole.png", help="where to save the learning curve")
    parser.add_argument("--compile", action="store_true", help="run the loss through torch.compile")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    q, episodes = train(args.steps, args.seed, args.compile)
    score = evaluate(q, args.seed + 2_000)  # not the episodes that picked q
    plot(episodes, score, args.plot)
    print(
        f"evaluation return: {score:.1f} (mean of 20 fresh episodes; 195 counts as learned, 500 is the most)"
    )
    print(f"learning curve: {args.plot}")


if __name__ == "__main__":
    main()
