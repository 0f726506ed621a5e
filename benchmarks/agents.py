"""The batches of real agents: from fastbuf, and by the indexing that such an agent does for itself.

Each function turns a set-up into a `Job`. Hand-written versions get their arrays in the layout that suits
them best, check nothing, and copy only what the agent uses.
"""

from itertools import cycle, repeat

import numpy as np
import torch

import fastbuf
from fastbuf.samplers import PerEnv

from .check import check_batch
from .contenders import Unavailable, full_buffer
from .contenders.fastbuf import five_fields
from .data import GAMMA, single_steps, trajectory
from .jobs import touch
from .timing import Job

UTD, HALF = 20, 128  # RLPD's minibatches for each step, and the rows of each from one buffer


def job(draw, check=lambda: None):
    return Job(lambda _: draw(), repeat(None), check)


def of_transitions(setup, draw, size):
    """A job whose five fields are compared with the data afterwards."""

    def check():
        batch = [torch.from_dlpack(array) for array in draw()]
        axes = batch[2].ndim
        check_batch(setup, [tensor.flatten(0, axes - 1) for tensor in batch], size)

    return job(draw, check)


def stored(setup, name):
    """One of a trajectory's arrays, repeated to a buffer's length, as (time, env, ...)."""
    array = getattr(trajectory(setup), name)
    return np.concatenate([array] * -(-setup.length // len(array)))


def tensors(*arrays):
    return touch([torch.from_numpy(array) for array in arrays])


def with_adds(make):
    """From a function that gives a full buffer's `draw`, to a job that adds a step before each draw."""

    def adding(buffer):
        draw = make(buffer.buffer)
        return Job(lambda step: (buffer.add(step), draw()), cycle(single_steps(buffer.setup)))

    return adding


# Two buffers in equal shares


def _ready(output):
    if output == "torch":
        return touch, torch.from_numpy
    import jax

    return jax.block_until_ready, jax.numpy.asarray


def _two_buffers(setup, output):
    return [full_buffer("fastbuf", setup, output=output).buffer for _ in range(2)]


def mix(setup, shape=2 * HALF, output="torch"):
    mixed, (ready, _) = fastbuf.Mix([(buffer, 1) for buffer in _two_buffers(setup, output)]), _ready(output)
    return of_transitions(setup, lambda: ready(five_fields(mixed.sample(shape))), int(np.prod(shape)))


def mix_of_two_batches(setup, output="torch"):
    """fastbuf's own batches, joined by the caller and not shuffled."""
    buffers, (ready, hand_over) = _two_buffers(setup, "numpy"), _ready(output)

    def draw():
        halves = [five_fields(buffer.sample(HALF)) for buffer in buffers]
        return ready([hand_over(np.concatenate(pair)) for pair in zip(*halves, strict=True)])

    return of_transitions(setup, draw, 2 * HALF)


def mix_by_hand(setup, calls=(), output="torch"):
    buffers, (ready, hand_over) = [full_buffer("NumPy", setup) for _ in range(2)], _ready(output)

    def draw():
        halves = [
            (buffer.arrays, buffer.rng.integers(setup.capacity, size=(*calls, HALF))) for buffer in buffers
        ]
        joined = [
            np.concatenate([arrays[name].take(rows, 0) for arrays, rows in halves], len(calls))
            for name in ("obs", "action", "reward", "next_obs", "discount")
        ]
        return ready([hand_over(array) for array in joined])

    return of_transitions(setup, draw, 2 * HALF * int(np.prod(calls)))


# n-step returns


def fast_td3(setup, size):
    buffer, sampler = full_buffer("fastbuf", setup).buffer, PerEnv()
    return of_transitions(setup, lambda: touch(five_fields(buffer.sample(size, sampler=sampler))), size)


def drq(setup, size):
    buffer = full_buffer("fastbuf", setup).buffer
    return of_transitions(setup, lambda: touch(five_fields(buffer.sample(size))), size)


def n_step_by_hand(setup, size, library):
    """Arrays of (time, env) rows, with an equal share of the batch from each env."""
    envs, rng = setup.num_envs, np.random.default_rng(0)
    obs, action, reward, next_obs, terminated, truncated = (
        library.asarray(array.reshape(-1, *array.shape[2:]))
        for array in (stored(setup, name) for name in trajectory(setup)._fields)
    )
    ends, own = terminated | truncated, np.arange(envs).repeat(size // envs)
    take = (
        (lambda array, rows: array.index_select(0, rows))
        if library is torch
        else lambda a, rows: a.take(rows, 0)
    )

    def draw():
        first = last = library.asarray(rng.integers(setup.length - setup.n_step, size=size) * envs + own)
        total, discount = take(reward, first), GAMMA
        for _ in range(setup.n_step - 1):
            going = ~take(ends, last)
            last = last + going * envs
            total = total + going * discount * take(reward, last)
            discount = discount * (1 + going * (GAMMA - 1))
        batch = (
            take(obs, first),
            take(action, first),
            total,
            take(next_obs, last),
            discount * ~take(terminated, last),
        )
        return touch([torch.as_tensor(array) for array in batch])

    return of_transitions(setup, draw, size)


# Windows and episodes


def _shaped(draw, *shapes):
    def check():
        assert [tuple(tensor.shape[:2]) for tensor in draw()] == list(shapes)

    return job(draw, check)


def horizon(buffer, size=256, length=3):
    """TD-MPC2's batch."""

    def draw():
        batch = buffer.sample_sequences(size, length, last_obs=True, fields=["obs", "action", "reward"])
        return touch([batch.obs, batch.action, batch.reward])

    return draw


def td_mpc(setup):
    return _shaped(horizon(full_buffer("fastbuf", setup).buffer), (256, 4), (256, 3), (256, 3))


def td_mpc_in_torchrl(setup):
    """As TD-MPC2 does: it stores each observation once, and takes slices of one more step."""
    try:
        from tensordict import TensorDict
        from torchrl import data
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from error
    columns = {name: torch.from_numpy(stored(setup, name)[:, 0]) for name in ("obs", "action", "reward")}
    ends = torch.from_numpy((stored(setup, "terminated") | stored(setup, "truncated"))[:, 0])
    steps = TensorDict(columns, batch_size=[len(ends)])
    sampler = data.SliceSampler(slice_len=4, ends=ends, cache_values=True, truncated_key=None, init_key=None)
    buffer = data.ReplayBuffer(storage=data.TensorStorage(steps), sampler=sampler)

    def draw():
        batch = buffer.sample(256 * 4).view(256, 4)
        return touch([batch["obs"], batch["action"][:, :3], batch["reward"][:, :3]])

    return _shaped(draw, (256, 4), (256, 3), (256, 3))


def chunks(buffer):
    """Diffusion Policy's batch."""

    def draw():
        batch = buffer.sample_sequences(64, 15, before=1, boundary="edge", fields={"obs": 2, "action": 16})
        return touch([batch.obs, batch.action])

    return draw


def diffusion(setup):
    return _shaped(chunks(full_buffer("fastbuf", setup).buffer), (64, 2), (64, 16))


def _episode_bounds(setup):
    firsts = np.arange(setup.length) // setup.episode_length * setup.episode_length
    return firsts, firsts + setup.episode_length - 1


def diffusion_by_hand(setup):
    obs, action, rng = stored(setup, "obs")[:, 0], stored(setup, "action")[:, 0], np.random.default_rng(0)
    (firsts, lasts), steps = _episode_bounds(setup), np.arange(-1, 15)

    def draw():
        starts = rng.integers(setup.length, size=(64, 1))
        rows = np.minimum(np.maximum(starts + steps, firsts[starts]), lasts[starts])
        return tensors(obs.take(rows[:, :2], 0), action.take(rows, 0))

    return _shaped(draw, (64, 2), (64, 16))


def whole_episodes(buffer, count=32, max_length=None):
    """QMIX's batch."""

    def draw():
        fields = ["obs", "action", "reward", "terminated"]
        batch = buffer.sample_episodes(count, max_length=max_length, last_obs=True, fields=fields)
        return touch([batch.obs, batch.action, batch.reward, batch.terminated, batch.valid])

    return draw


def qmix(setup):
    steps = setup.episode_length
    return _shaped(whole_episodes(full_buffer("fastbuf", setup).buffer), (32, steps + 1), *[(32, steps)] * 4)


def qmix_by_hand(setup):
    """An array of padded episodes, as PyMARL's."""
    steps, rng = setup.episode_length, np.random.default_rng(0)
    obs, *rest = (
        array.reshape(-1, steps, *array.shape[2:])
        for array in (stored(setup, name) for name in ("obs", "action", "reward", "terminated"))
    )
    obs, lengths = np.concatenate([obs, obs[:, :1]], 1), np.full(len(obs), steps)
    rest.append(np.ones((len(obs), steps), bool))

    def draw():
        rows = rng.choice(len(obs), 32, replace=False)
        longest = lengths[rows].max()
        return tensors(
            obs.take(rows, 0)[:, : longest + 1], *[array.take(rows, 0)[:, :longest] for array in rest]
        )

    return _shaped(draw, (32, steps + 1), *[(32, steps)] * 4)


def with_goals(buffer, size=1024):
    """OGBench's batch for a value function."""
    goals = fastbuf.Goals(buffer, current=0.2, future=0.5, random=0.3, discount=GAMMA)

    def draw():
        batch = goals.sample(size)
        return touch([batch.obs, batch.action, batch.next_obs, batch.goal])

    return draw


def ogbench(setup):
    return _shaped(
        with_goals(full_buffer("fastbuf", setup).buffer), (1024, 17), (1024, 6), (1024, 17), (1024, 17)
    )


def ogbench_by_hand(setup):
    obs, action, next_obs = (stored(setup, name)[:, 0] for name in ("obs", "action", "next_obs"))
    lasts, rng = _episode_bounds(setup)[1], np.random.default_rng(0)

    def draw():
        rows, others = rng.integers(setup.length, size=(2, 1024))
        kinds, later = rng.random(1024), np.minimum(rows + rng.geometric(1 - GAMMA, 1024), lasts[rows])
        goals = np.where(kinds < 0.2, rows, np.where(kinds < 0.7, later, others))
        return tensors(obs.take(rows, 0), action.take(rows, 0), next_obs.take(rows, 0), obs.take(goals, 0))

    return _shaped(draw, (1024, 17), (1024, 6), (1024, 17), (1024, 17))
