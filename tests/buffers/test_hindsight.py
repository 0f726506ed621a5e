"""Hindsight by example. The state machine covers how it combines with everything else."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_same, held, host, listed, make_buffer, make_replay, proportional

from fastbuf import EmptyBufferError, Field, Hindsight, Mix

GOALS = {"achieved_goal": Field(), "desired_goal": Field()}


def reached(achieved, desired):
    return host(achieved) == host(desired)


def walk(buffer, first, length, ends=False, **options):
    """Add steps that go from place `first` on, in search of place -1."""
    places, goal = np.arange(first, first + length), np.full(length, -1)
    obs, next_obs = ({"achieved_goal": places + step, "desired_goal": goal} for step in (0, 1))
    buffer.extend(obs, places, np.zeros(length), next_obs, False, (places == places[-1]) & ends, **options)
    return buffer


def pairs(batch):
    return np.stack([host(batch.obs["achieved_goal"]), host(batch.obs["desired_goal"])], axis=1)


def test_goals_of_an_open_episode_and_their_shares(backend):
    buffer = walk(make_replay(backend, obs=GOALS), 0, 2)
    before = held(buffer)
    batch = Hindsight(buffer, reached, ratio=0.75).sample(4000)
    found, counts = np.unique(pairs(batch), axis=0, return_counts=True)
    assert found.tolist() == [[0, -1], [0, 1], [0, 2], [1, -1], [1, 2]]
    np.testing.assert_allclose(counts / 4000, np.array([2, 3, 3, 2, 6]) / 16, atol=0.025)
    assert listed(batch.relabeled) == listed(batch.obs["desired_goal"] != -1)
    assert listed(batch.reward) == listed(batch.next_obs["achieved_goal"] == batch.next_obs["desired_goal"])
    assert_same(held(buffer), before)


def test_goals_are_uniform_over_a_long_episode_whose_start_is_evicted(backend):
    buffer = make_replay(backend, 1500, GOALS, num_envs=2, priority=proportional())
    hindsight = Hindsight(buffer, reached, ratio=1)
    for first in range(0, 1000, 250):  # two envs in turns, with the index catching up in between
        walk(buffer, first, 250, ends=first == 750)
        walk(buffer, 5000 + first, 250, env_id=1)
        hindsight.sample(1)
    walk(buffer, 2000, 37)
    buffer.update_priorities(buffer.ids(), host(buffer.ids()) == 550)  # the step from place 300
    goals = pairs(hindsight.sample(10_000))[:, 1]
    assert set(goals) == set(range(301, 1001))
    np.testing.assert_allclose(np.histogram(goals, 7, (301, 1001))[0] / 10_000, 1 / 7, atol=0.015)
    assert set(pairs(Hindsight(buffer, reached, strategy="final", ratio=1).sample(9))[:, 1]) == {1000}


def test_an_n_step_window_stops_at_the_step_that_reaches_the_goal(backend):
    buffer = walk(
        make_replay(backend, obs=GOALS, n_step=3, priority=proportional()), 0, 4, priority=[1, 0, 0, 0]
    )
    batch = host(
        Hindsight(buffer, lambda a, d: reached(a, d) - 1.0, terminated_fn=reached, ratio=1).sample(99)
    )
    columns = [
        batch["obs"]["desired_goal"],
        batch["next_obs"]["achieved_goal"],
        batch["reward"],
        batch["discount"],
    ]
    assert np.unique(np.stack(columns, axis=1), axis=0).tolist() == [
        [1, 1, 0, 0],
        [2, 2, -1, 0],
        [3, 3, -1.5, 0],
        [4, 3, -1.75, 0.125],
    ]


def crash(buffer):
    buffer.add(
        {"achieved_goal": 70, "desired_goal": -1}, 0, 0, {"achieved_goal": 71, "desired_goal": -1}, True
    )


def test_terminated_steps_need_a_terminated_fn(backend):
    buffer, twin = (walk(make_replay(backend, obs=GOALS), 0, 3, ends=True) for _ in range(2))
    hindsight = Hindsight(buffer, reached, ratio=1)
    assert_same(hindsight.sample(9), Hindsight(twin, reached, terminated_fn="stored", ratio=1).sample(9))
    for each in (buffer, twin):
        crash(each), walk(each, 10, 2)
    opened = pickle.loads(pickle.dumps(hindsight))
    for call in (
        lambda: hindsight.sample(1),
        lambda: hindsight.sample(1, fields=["obs"]),
        lambda: opened.sample(1),
        lambda: Mix([(buffer, 1), (hindsight, 1)]).sample(2),
        lambda: Hindsight(buffer, reached),
        lambda: Hindsight(copy.deepcopy(buffer), reached),
    ):
        with pytest.raises(ValueError, match=r'terminated_fn=reached.*terminated_fn="stored"'):
            call()
    stored = [Hindsight(each, reached, terminated_fn="stored", ratio=1) for each in (buffer, twin)]
    batch = copy.deepcopy(stored[0]).sample(50)
    assert_same(batch, stored[1].sample(50))
    assert listed(batch.terminated) == listed(batch.ids == 3) == listed(batch.discount == 0)
    walk(buffer, 20, 8)  # which evicts the terminated step
    assert not hindsight.sample(9).terminated.any()


def test_the_functions_take_and_may_return_arrays_of_the_backend(backend):
    buffer, seen = walk(make_replay(backend, obs=GOALS), 0, 3), []
    batch = Hindsight(buffer, lambda achieved, desired: seen.append(achieved) or desired, ratio=1).sample(5)
    assert type(seen[0]) is type(buffer.ids())
    assert listed(batch.reward) == listed(batch.obs["desired_goal"])


def test_a_copy_goes_on_as_the_original_does(backend):
    hindsight = Hindsight(walk(make_replay(backend, obs=GOALS), 0, 7), reached, ratio=0.5)
    hindsight.sample(3)
    assert_same(copy.deepcopy(hindsight).sample(40), hindsight.sample(40))


@pytest.mark.parametrize(
    ("functions", "error", "message"),
    [
        (
            {"reward_fn": lambda a, d: np.zeros((6, 6))},
            ValueError,
            r"reward_fn has shape \(6, 6\), but \(6,\)",
        ),
        ({"reward_fn": lambda a, d: 0.0}, ValueError, r"reward_fn has shape \(\)"),
        ({"reward_fn": lambda a, d: None}, ValueError, "returned None"),
        ({"reward_fn": lambda a, d: 1 / 0}, ZeroDivisionError, "zero"),
        ({"reward_fn": reached, "terminated_fn": lambda a, d: [0.5] * 6}, ValueError, "terminated_fn.*0.5"),
    ],
)
def test_a_bad_function_changes_nothing(backend, functions, error, message):
    buffer, twin = (
        walk(
            make_replay(backend, obs=GOALS, priority=proportional(beta_increment=0.1)),
            0,
            5,
            priority=np.arange(5),
        )
        for _ in range(2)
    )
    with pytest.raises(error, match=message):
        Hindsight(buffer, **functions).sample(6)
    assert_same(Hindsight(buffer, reached).sample(20), Hindsight(twin, reached).sample(20))


def test_a_function_that_changes_the_buffer_is_stopped(backend):
    buffer = walk(make_replay(backend, obs=GOALS), 0, 5)
    with pytest.raises(RuntimeError, match="changed the buffer"):
        Hindsight(buffer, lambda a, d: (buffer.clear(), reached(a, d))[1]).sample(4)
    with pytest.raises(EmptyBufferError):
        Hindsight(buffer, reached).sample(4)


def test_bad_construction(backend):
    for obs in (Field(), {"achieved_goal": Field(), "goal": Field()}):
        with pytest.raises(ValueError, match="'achieved_goal' and 'desired_goal', but obs is"):
            Hindsight(make_replay(backend, obs=obs), reached)
    with pytest.raises(ValueError, match=r"float32\[\] but desired_goal is float32\[2\]"):
        Hindsight(make_replay(backend, obs={**GOALS, "desired_goal": Field((2,))}), reached)
    with pytest.raises(TypeError, match="ReplayBuffer"):
        Hindsight(make_buffer(backend), reached)
    for name, value in {"ratio": 1.5, "strategy": "episode", "terminated_fn": 0, "reward_fn": None}.items():
        with pytest.raises((ValueError, TypeError), match=name):
            Hindsight(make_replay(backend, obs=GOALS), **{"reward_fn": reached, name: value})


def test_both_backends_relabel_alike(cupy):
    buffers = [walk(make_replay(backend, 64, GOALS, n_step=2), 0, 99) for backend in ("numba", "cupy")]
    assert_same(*(Hindsight(buffer, reached, terminated_fn=reached).sample(200) for buffer in buffers))


def test_terminated_fn_sees_the_true_goals_whatever_reward_fn_does_to_them():
    def destructive(achieved, desired):
        achieved -= desired
        desired[:] = 99
        return achieved

    batches = [
        Hindsight(walk(make_replay("numba", obs=GOALS), 0, 5), function, terminated_fn=np.equal).sample(40)
        for function in (destructive, np.subtract)
    ]
    assert_same(*batches)
    assert 0 < batches[0].terminated.sum() < 40
