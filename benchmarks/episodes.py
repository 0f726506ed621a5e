"""The calls that need whole episodes, sequences and hindsight, and the checks of what they return."""

from itertools import cycle, repeat

import numpy as np

from .check import check_batch, rows_of
from .data import goal_reward, single_steps, trajectory
from .jobs import touch, touch_nested
from .timing import Job


def sequences(buffer, size, length, adding=False):
    """Sample windows that lie inside an episode. With `adding`, one step is added before each batch."""
    draw = buffer.sequence_sampler(size, length, static=not adding)

    def check():
        check_sequences(buffer.setup, draw(), size, length)

    if not adding:
        return Job(lambda _: touch(draw()), repeat(None), check)

    def add_and_draw(packed):
        buffer.add(packed)
        return touch(draw())

    return Job(add_and_draw, cycle([buffer.pack(step) for step in single_steps(buffer.setup)]), check)


def hindsight(buffer, size):
    """Sample a batch in which four rows in five get a goal from later in their episode."""

    def call(size):
        return touch_nested(buffer.sample_hindsight(size))

    return Job(call, repeat(size), lambda: check_hindsight(buffer.setup, call(size), size))


def check_sequences(setup, batch, size, length):
    assert all(tensor.shape[:2] == (size, length) for tensor in batch)
    flat = [tensor.flatten(0, 1) for tensor in batch]
    check_batch(setup, flat, size * length)
    times = rows_of(setup, flat[0]).reshape(size, length) // setup.num_envs
    assert (np.diff(times) % setup.episode_length == 1).all(), "a window's steps are not consecutive"


def check_hindsight(setup, batch, size):
    obs, _, reward, next_obs, _ = batch
    rows = rows_of(setup, obs)
    steps = trajectory(setup).merge_axes()
    goal, reached = obs["desired_goal"].numpy(), next_obs["achieved_goal"].numpy()
    assert len(rows) == size
    assert (reached == steps.next_obs["achieved_goal"][rows]).all()

    relabeled = (goal != steps.obs["desired_goal"][rows]).any(axis=1)
    assert 0.6 < relabeled.mean() < 0.95
    assert (next_obs["desired_goal"].numpy() == goal)[relabeled].all()
    assert (reward.numpy().ravel() == goal_reward(reached, goal))[relabeled].all()

    # Each new goal must have been reached by the same env, with no episode's end on the way there.
    row_of = {value.tobytes(): row for row, value in enumerate(steps.next_obs["achieved_goal"])}
    sources = np.array([row_of[value.tobytes()] for value in goal[relabeled]])
    time, env = np.divmod(rows[relabeled], setup.num_envs)
    end = (steps.terminated | steps.truncated).reshape(-1, setup.num_envs).argmax(axis=0)[env]
    assert (sources % setup.num_envs == env).all()
    ahead = (sources // setup.num_envs - time) % setup.episode_length
    assert (ahead <= (end - time) % setup.episode_length).all()
