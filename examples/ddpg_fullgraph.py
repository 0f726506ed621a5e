"""Train prioritized DDPG on Pendulum, with the draw, the update and the new priorities in one compiled graph.

python examples/ddpg_fullgraph.py --seed 0
"""

import argparse
from itertools import pairwise

import gymnasium as gym
import torch
from torch.func import grad

import fastbuf

WARM_UP, BATCH_SIZE, TAU, RATE = 1000, 128, 0.01, 1e-3
MOST_TORQUE = 2.0


def network(*sizes):
    layers = [torch.nn.Linear(*pair) for pair in pairwise(sizes)]
    return [parameter.detach() for layer in layers for parameter in (layer.weight, layer.bias)]


def forward(weights, x):
    for layer in range(0, len(weights), 2):
        x = torch.nn.functional.linear(x.relu() if layer else x, weights[layer], weights[layer + 1])
    return x


def act(actor, obs):
    return MOST_TORQUE * forward(actor, obs).tanh()


def value(critic, obs, action):
    return forward(critic, torch.cat([obs, action], 1))[:, 0]


class Agent:
    """Its weights are plain tensors, for `torch.func.grad`. `backward()` would break the graph."""

    def __init__(self):
        self.actor, self.critic = network(3, 64, 64, 1), network(4, 64, 64, 1)
        self.old_actor, self.old_critic = ([w.clone() for w in each] for each in (self.actor, self.critic))
        self.moments = [torch.zeros(2, *weight.shape) for weight in self.actor + self.critic]
        self.steps = torch.zeros(())

    def update(self, buffer):
        batch = buffer.sample(BATCH_SIZE)
        next_value = value(self.old_critic, batch.next_obs, act(self.old_actor, batch.next_obs))
        target = batch.reward + batch.discount * next_value

        def critic_loss(critic):
            errors = value(critic, batch.obs, batch.action) - target
            return (batch.weight * errors**2).mean(), errors

        def actor_loss(actor):
            return -value(self.critic, batch.obs, act(actor, batch.obs)).mean()

        critic_slopes, errors = grad(critic_loss, has_aux=True)(self.critic)
        buffer.update_priorities(batch.ids, errors)
        self.adam(self.actor + self.critic, grad(actor_loss)(self.actor) + critic_slopes)
        for old, new in zip(self.old_actor + self.old_critic, self.actor + self.critic, strict=True):
            old.lerp_(new, TAU)

    def adam(self, weights, slopes):
        self.steps += 1
        for weight, slope, moments in zip(weights, slopes, self.moments, strict=True):
            mean, square = moments[0].lerp(slope, 0.1), moments[1].lerp(slope**2, 0.001)
            moments.copy_(torch.stack([mean, square]))
            weight -= RATE * mean / (1 - 0.9**self.steps) / ((square / (1 - 0.999**self.steps)).sqrt() + 1e-8)


def train(steps, seed):
    torch.manual_seed(seed)
    env, agent = gym.make("Pendulum-v1"), Agent()
    buffer = fastbuf.ReplayBuffer.from_env(
        env, 100_000, gamma=0.98, priority=fastbuf.Prioritized(), seed=seed
    )
    update = torch.compile(agent.update, fullgraph=True)
    obs, _ = env.reset(seed=seed)
    for step in range(steps):
        noise = (0.2 if step >= WARM_UP else 2.0) * torch.randn(1)
        action = (act(agent.actor, torch.from_numpy(obs)) + noise).clamp(-MOST_TORQUE, MOST_TORQUE).numpy()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step >= WARM_UP:
            update(buffer)
    return agent


def evaluate(actor, episodes=10):
    env, total = gym.make("Pendulum-v1"), 0.0
    for episode in range(episodes):
        (obs, _), over = env.reset(seed=1000 + episode), False
        while not over:
            obs, reward, _, over, _ = env.step(act(actor, torch.from_numpy(obs)).numpy())
            total += reward
    return total / episodes


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    score = evaluate(train(args.steps, args.seed).actor)
    print(f"evaluation return: {score:.0f} (mean of 10 episodes; random actions get about -1200)")


if __name__ == "__main__":
    main()
