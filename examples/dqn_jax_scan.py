"""Train a prioritized DQN on CartPole, with the envs, the adds and the updates in one jitted `scan`.

python examples/dqn_jax_scan.py --seed 0
"""

import argparse
from itertools import pairwise

import jax
import jax.numpy as jnp

import fastbuf

ENVS, WARM_UP, BATCH_SIZE, TAU, RATE = 16, 64, 256, 0.01, 1e-3
TIME_LIMIT = 500


def start(key, count):
    return jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)


def cartpole(obs, action):
    """The next observations, and which have fallen. The physics are those of Barto, Sutton and Anderson."""
    _, speed, angle, spin = obs.T
    push = (20.0 * action - 10.0 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    obs = obs + 0.02 * jnp.stack([speed, push - turn * jnp.cos(angle) / 22, spin, turn], 1)
    return obs, (abs(obs[:, 0]) > 2.4) | (abs(obs[:, 2]) > jnp.radians(12))


def network(key, *sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(own, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for own, shape in zip(keys, pairwise(sizes), strict=True)
    ]


def q_values(layers, obs):
    x = obs * jnp.array([1.0, 1.0, 10.0, 1.0])  # the angle is small
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def learn(buffer, layers, old, mean, square):
    """One step of double DQN, by Adam without its correction for the first steps."""
    batch, rows = buffer.sample(BATCH_SIZE), jnp.arange(BATCH_SIZE)
    best = q_values(layers, batch.next_obs).argmax(1)
    target = batch.reward + batch.discount * q_values(old, batch.next_obs)[rows, best]

    def loss(layers):
        errors = q_values(layers, batch.obs)[rows, batch.action] - target
        return (batch.weight * errors**2).mean(), errors

    slopes, errors = jax.grad(loss, has_aux=True)(layers)
    buffer.update_priorities(batch.ids, errors)
    mean = jax.tree.map(lambda m, slope: 0.9 * m + 0.1 * slope, mean, slopes)
    square = jax.tree.map(lambda s, slope: 0.99 * s + 0.01 * slope**2, square, slopes)
    layers = jax.tree.map(lambda w, m, s: w - RATE * m / (s**0.5 + 1e-8), layers, mean, square)
    return layers, jax.tree.map(lambda o, w: o + TAU * (w - o), old, layers), mean, square


def train(steps, seed):
    buffer = fastbuf.ReplayBuffer(
        100_000,
        fastbuf.Field((4,)),
        fastbuf.Field((), "int32"),
        num_envs=ENVS,
        n_step=3,
        priority=fastbuf.Prioritized(),
        output="jax",
        seed=seed,
    )

    def step(state, t):
        agent, obs, age, key = state
        key, exploring, choosing, starting = jax.random.split(key, 4)
        explores = jax.random.uniform(exploring, (ENVS,)) < jnp.maximum(0.05, 1 - t / 1000)
        greedy = q_values(agent[0], obs).argmax(1)
        action = jnp.where(explores, jax.random.randint(choosing, (ENVS,), 0, 2), greedy)
        (next_obs, terminated), truncated = cartpole(obs, action), age + 1 >= TIME_LIMIT
        buffer.add(obs, action, jnp.full(ENVS, 0.1), next_obs, terminated, truncated)
        # `len(buffer)` cannot be traced, so the warm-up goes by the step.
        agent = jax.lax.cond(t >= WARM_UP, lambda: learn(buffer, *agent), lambda: agent)
        ended = terminated | truncated
        obs = jnp.where(ended[:, None], start(starting, ENVS), next_obs)
        return (agent, obs, jnp.where(ended, 0, age + 1), key), None

    @jax.jit
    def run(key):
        key, weighing, starting = jax.random.split(key, 3)
        layers = network(weighing, 4, 64, 64, 2)
        zeros = jax.tree.map(jnp.zeros_like, layers)
        state = ((layers, layers, zeros, zeros), start(starting, ENVS), jnp.zeros(ENVS, int), key)
        (agent, *_), _ = jax.lax.scan(step, state, jnp.arange(steps))
        return agent[0]

    return run(jax.random.key(seed))


@jax.jit
def evaluate(layers, episodes=100):
    def step(state, _):
        obs, standing = state
        obs, fallen = cartpole(obs, q_values(layers, obs).argmax(1))
        return (obs, standing & ~fallen), standing

    state = start(jax.random.key(1000), episodes), jnp.ones(episodes, bool)
    return jax.lax.scan(step, state, length=TIME_LIMIT)[1].sum(0).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000, help=f"steps of each of {ENVS} envs")
    args = parser.parse_args(argv)
    score = evaluate(train(args.steps, args.seed))
    print(f"evaluation return: {score:.0f} (mean of 100 episodes; from about 22 at random, to 500)")


if __name__ == "__main__":
    main()
