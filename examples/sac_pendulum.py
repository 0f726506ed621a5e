"""Train a soft actor-critic on Pendulum from an n-step fastbuf buffer.

python examples/sac_pendulum.py --seed 0
python examples/sac_pendulum.py --compile
"""

import argparse
import copy
import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import fastbuf

NUM_ENVS = 2
BATCH_SIZE = 128
WARMUP_STEPS = 1_000
WIDTH = 64
TAU = 0.02  # how far the target critics move towards the critics in an update
OBS_SIZE, ACTION_SIZE = 3, 1


def make_envs(count):
    """Pendulums whose actions run from -1 to 1, as the policy's do."""
    return gym.wrappers.vector.RescaleAction(
        gym.make_vec("Pendulum-v1", count), np.float32(-1), np.float32(1)
    )


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def draw_action(actor, obs):
    """Draw from a Gaussian that tanh squashes, and return the action and its log-probability."""
    mean, log_std = actor(obs).chunk(2, -1)
    log_std, noise = log_std.clamp(-10, 2), torch.randn_like(mean)
    action = torch.tanh(mean + log_std.exp() * noise)
    log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std - torch.log(1 - action**2 + 1e-6)
    return action, log_prob.sum(-1)


def values(critics, obs, action):
    """Each critic's estimates, as (B, 2)."""
    pair = torch.cat([obs, action], -1)
    return torch.cat([critic(pair) for critic in critics], -1)


def critic_loss(actor, critics, targets, log_temperature, batch):
    """`torch.compile` takes the batch as it is, here and in `actor_loss`."""
    with torch.no_grad():
        action, log_prob = draw_action(actor, batch.next_obs)
        soft_value = values(targets, batch.next_obs, action).amin(1) - log_temperature.exp() * log_prob
        # Pendulum's episodes only run out of time. There the discount is not 0, so the value goes on.
        goal = batch.reward + batch.discount * soft_value
    return (values(critics, batch.obs, batch.action) - goal[:, None]).square().mean()


def actor_loss(actor, critics, log_temperature, batch):
    action, log_prob = draw_action(actor, batch.obs)
    policy_loss = log_temperature.detach().exp() * log_prob - values(critics, batch.obs, action).amin(1)
    temperature_loss = log_temperature * (ACTION_SIZE - log_prob.detach())  # seeks an entropy of -1
    return (policy_loss + temperature_loss).mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def train(steps, seed, compiled=False):
    envs = make_envs(NUM_ENVS)
    buffer = fastbuf.ReplayBuffer.from_env(envs, 100_000, n_step=3, gamma=0.98, seed=seed)
    envs = fastbuf.record(envs, buffer)  # from here on, envs.step fills the buffer

    torch.manual_seed(seed)
    envs.action_space.seed(seed)
    actor = network(OBS_SIZE, 2 * ACTION_SIZE)
    critics = nn.ModuleList(network(OBS_SIZE + ACTION_SIZE, 1) for _ in range(2))
    targets = copy.deepcopy(critics)
    log_temperature = torch.zeros((), requires_grad=True)
    actor_optimizer = torch.optim.Adam([*actor.parameters(), log_temperature], lr=3e-3, foreach=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), lr=3e-3, foreach=True)
    critic_loss_of, actor_loss_of = (
        torch.compile(loss, fullgraph=True) if compiled else loss for loss in (critic_loss, actor_loss)
    )

    obs, _ = envs.reset(seed=seed)
    for step in range(NUM_ENVS, steps + 1, NUM_ENVS):
        if step <= WARMUP_STEPS:
            obs, *_ = envs.step(envs.action_space.sample())
            continue
        with torch.no_grad():
            obs, *_ = envs.step(draw_action(actor, torch.as_tensor(obs))[0].numpy())

        batch = buffer.sample(BATCH_SIZE)  # torch tensors
        descend(critic_optimizer, critic_loss_of(actor, critics, targets, log_temperature, batch))
        descend(actor_optimizer, actor_loss_of(actor, critics, log_temperature, batch))
        for target, critic in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.lerp_(critic.data, TAU)
        if step % 2_000 == 0:
            print(f"step {step}: return {evaluate(actor, seed + 1_000):.0f}")
    return actor


@torch.no_grad()
def evaluate(actor, seed, episodes=20):
    """Return the mean return of the policy's mean action over fresh episodes, one in each env."""
    envs = make_envs(episodes)
    obs, _ = envs.reset(seed=seed)
    returns, truncated = np.zeros(episodes), np.zeros(episodes, bool)
    while not truncated.all():  # all end together
        action = actor(torch.as_tensor(obs))[:, :ACTION_SIZE].tanh()
        obs, reward, _, truncated, _ = envs.step(action.numpy())
        returns += reward
    return returns.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=8_000, help="environment steps, over all envs")
    parser.add_argument("--compile", action="store_true", help="run the losses through torch.compile")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    score = evaluate(train(args.steps, args.seed, args.compile), args.seed + 2_000)
    print(f"evaluation return: {score:.1f} (mean of 20 fresh episodes; random play gets about -1200)")


if __name__ == "__main__":
    main()
