"""A quick check that a contender delivers the batch it is timed for."""

import numpy as np
import torch

from .data import GAMMA, leaves, trajectory

# Peers that share observations between steps return other data at the ends of an episode.
CORRECT_SHARE = 0.9


def check_batch(setup, batch, size, share=CORRECT_SHARE):
    """Assert that `batch` holds `size` transitions of the trajectory, as torch tensors."""
    steps = trajectory(setup).merge_axes()
    rows = rows_of(setup, batch[0])
    assert len(rows) == size

    correct = np.ones(size, bool)
    names = ("obs", "action", "reward", "next_obs", "discount")
    for name, values, expected in zip(names, batch, _transitions(setup, steps, rows), strict=True):
        for tensor, array in zip(leaves(values), leaves(expected), strict=True):
            assert isinstance(tensor, torch.Tensor), name
            assert tensor.squeeze().shape == array.shape, name
            got = tensor.squeeze().numpy()
            same = np.isclose(got, array) if name in ("reward", "discount") else got == array
            correct &= same.reshape(size, -1).all(axis=1)
        assert correct.mean() >= share, f"only {correct.sum()} of {size} rows are right at {name}"


def rows_of(setup, obs):
    """Where in the trajectory each observation comes from, as time * num_envs + env."""
    row_of = {mark: row for row, mark in enumerate(_marks(trajectory(setup).merge_axes().obs))}
    return np.array([row_of.get(mark, 0) for mark in _marks(obs)])


def _marks(obs):
    """Observations are random, so their last few values tell which step they belong to."""
    array = np.asarray(leaves(obs)[0])
    return [row.tobytes() for row in array.reshape(len(array), -1)[:, -8:]]


def _transitions(setup, steps, rows):
    reward, discount, last = np.zeros(len(rows)), np.ones(len(rows)), rows
    going = np.ones(len(rows), bool)
    for ahead in range(setup.n_step):
        last = np.where(going, (rows + ahead * setup.num_envs) % len(steps.reward), last)
        reward += going * discount * steps.reward[last]
        discount *= np.where(going, GAMMA * ~steps.terminated[last], 1)
        going &= ~(steps.terminated[last] | steps.truncated[last])
    first = steps.at(rows)
    return first.obs, first.action, reward, steps.at(last).next_obs, discount
