"""Train a double DQN on an Atari game from a buffer that stores each frame once.

python examples/dqn_atari.py --game Pong --seed 0
python examples/dqn_atari.py --steps 3000 --warmup 2000 --capacity 10000  # a quick look

It needs ale-py. Learning a game takes millions of steps, and so a GPU for the network. The buffer stays in
host memory, where a million steps take about 7 GB instead of 56.
"""

import argparse
import copy
from collections import deque

import ale_py
import gymnasium as gym
import numpy as np
import torch
from torch import nn

import fastbuf

NUM_ENVS = 4  # and so an update for every 4 steps
FRAMES = 4
BATCH_SIZE = 32
TARGET_PERIOD = 2_000  # updates between copies to the target network
REPORT_PERIOD = 10_000  # steps


class QNetwork(nn.Sequential):
    def __init__(self, actions):
        layers = [nn.Conv2d(FRAMES, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()]
        super().__init__(*layers, nn.Linear(512, actions))

    def forward(self, pixels):
        return super().forward(pixels / 255)  # pixels are uint8 until they reach the network's device


def train(game, steps, warmup, capacity, device, seed):
    """Return the Q-network and the buffer."""
    gym.register_envs(ale_py)
    # ALE's vector env gives stacks of grey frames, (envs, 4, 84, 84), and clips rewards to [-1, 1].
    envs = gym.make_vec(f"ALE/{game}-v5", NUM_ENVS, stack_num=FRAMES)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    priority = fastbuf.Prioritized(
        alpha=0.5, beta=0.4, beta_increment=0.6 * NUM_ENVS / max(steps - warmup, 1)
    )
    buffer = fastbuf.ReplayBuffer.from_env(
        envs, capacity, frame_stack=FRAMES, n_step=3, priority=priority, device=device, seed=seed
    )
    envs = fastbuf.record(envs, buffer)  # whole stacks go in, and the same stacks come out

    torch.manual_seed(seed)
    rng, actions = np.random.default_rng(seed), envs.single_action_space.n
    q = QNetwork(actions).to(device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=6.25e-5, eps=1.5e-4)

    returns = deque(maxlen=20)
    obs, _ = envs.reset(seed=seed)
    for step in range(NUM_ENVS, steps + 1, NUM_ENVS):
        action = rng.integers(actions, size=NUM_ENVS)
        if step > warmup:
            with torch.no_grad():
                greedy = q(torch.as_tensor(obs, device=device)).argmax(1).cpu().numpy()
            explore = rng.random(NUM_ENVS) < max(0.01, 1 - (step - warmup) / (0.1 * steps))
            action = np.where(explore, action, greedy)
        obs, _, terminated, truncated, info = envs.step(action)
        if "episode" in info:
            returns.extend(info["episode"]["r"][terminated | truncated])
        if step % REPORT_PERIOD == 0 and returns:
            print(f"step {step}: clipped return {np.mean(returns):.1f} (last {len(returns)} episodes)")
        if step <= warmup:
            continue

        batch = buffer.sample(BATCH_SIZE)  # torch tensors on the device
        with torch.no_grad():
            best = q(batch.next_obs).argmax(1, keepdim=True)
            goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best).squeeze(1)
        value = q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        optimizer.zero_grad()
        (batch.weight * nn.functional.huber_loss(value, goal, reduction="none")).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, goal - value)
        if step // NUM_ENVS % TARGET_PERIOD == 0:
            target.load_state_dict(q.state_dict())
    envs.close()
    return q, buffer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2_000_000, help="environment steps, over all envs")
    parser.add_argument("--warmup", type=int, default=20_000, help="random steps before the first update")
    parser.add_argument("--capacity", type=int, default=500_000, help="steps that the buffer holds")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    _, buffer = train(args.game, args.steps, args.warmup, args.capacity, args.device, args.seed)
    stacks = buffer.fields["obs"].nbytes + buffer.fields["next_obs"].nbytes
    print(f"bytes a step: {buffer.nbytes / buffer.capacity:,.0f} (obs and next_obs are {stacks:,})")


if __name__ == "__main__":
    main()
