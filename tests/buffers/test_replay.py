"""`ReplayBuffer`: episode ends, continuity, n-step returns and vector envs. Gamma is 0.5 throughout."""

import numpy as np
import pytest
from support import add_step, assert_same, held, host, listed, make_replay, proportional

from fastbuf import Field


def column(buffer, name, **options):
    return held(buffer, **options)[name].tolist()


def test_a_batch_has_these_fields_and_dtypes(backend):
    buffer = make_replay(backend, obs=Field((2,), "uint8"), extras={"cost": Field((), "float64")})
    buffer.add([1, 2], 3, 4, [5, 6], False, cost=0.1)
    expected = {
        "obs": np.array([[1, 2]], np.uint8),
        "action": np.array([3], np.int64),
        "reward": np.array([4], np.float32),
        "next_obs": np.array([[5, 6]], np.uint8),
        "terminated": np.array([False]),
        "truncated": np.array([False]),
        "discount": np.array([0.5], np.float32),
        "steps": np.array([1], np.int64),
        "cost": np.array([0.1], np.float64),
        "ids": np.array([0], np.int64),
        "weight": np.array([1], np.float32),
    }
    assert_same(buffer.sample(1), expected)


def test_the_final_observation_survives_the_reset(backend):
    buffer = make_replay(backend)
    add_step(buffer, 0, 1)
    add_step(buffer, 1, 2)
    add_step(buffer, 2, 99, truncated=True)
    add_step(buffer, 4, 5)
    step = host(buffer.get(2))
    assert (step["next_obs"], step["terminated"], step["truncated"]) == (99, False, True)
    assert step["discount"] == 0.5


def test_a_reset_without_a_flag_ends_the_window(backend):
    buffer = make_replay(backend, n_step=3)
    for obs, next_obs in [(0, 1), (1, 2), (50, 51)]:
        add_step(buffer, obs, next_obs)
    assert column(buffer, "next_obs") == [2, 2, 51]
    assert column(buffer, "discount") == [0.25, 0.5, 0.5]
    assert column(buffer, "terminated") == column(buffer, "truncated") == [False] * 3
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (2, 1)


@pytest.mark.parametrize("restart", [10, 99], ids=["new observation", "same observation"])
@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [(False, True, 0.25), (True, False, 0), (True, True, 0)]
)
def test_a_window_stops_at_the_end_of_its_episode(backend, terminated, truncated, discount, restart):
    buffer = make_replay(backend, n_step=3)
    add_step(buffer, 0, 1, 1)
    add_step(buffer, 1, 99, 2, terminated=terminated, truncated=truncated)
    add_step(buffer, restart, 11, 100)
    step = host(buffer.get(0))
    assert (step["reward"], step["next_obs"], step["discount"], step["steps"]) == (2, 99, discount, 2)
    assert (step["terminated"], step["truncated"]) == (terminated, truncated)


def test_a_short_window_has_its_own_discount(backend):
    buffer = make_replay(backend, n_step=3)
    buffer.extend([0, 1, 2], [0, 0, 0], [1, 2, 4], [1, 2, 3], False, [False, False, True])
    assert column(buffer, "reward") == [3, 4, 4]
    assert column(buffer, "discount") == [0.125, 0.25, 0.5]


def test_a_window_grows_as_steps_arrive(backend):
    buffer = make_replay(backend, n_step=3)
    lengths = []
    for t in range(4):
        add_step(buffer, t, t + 1)
        lengths.append(listed(buffer.get(0).steps))
    assert lengths == [1, 2, 3, 3]


def test_action_and_extras_are_the_first_steps(backend):
    buffer = make_replay(backend, n_step=2, extras={"cost": Field()})
    buffer.extend([0, 1], [7, 8], [0, 0], [1, 2], False, cost=[70, 80])
    assert (column(buffer, "action"), column(buffer, "cost")) == ([7, 8], [70, 80])


def test_rewards_are_summed_in_float64(backend):
    buffer = make_replay(backend, n_step=3, gamma=1.0)
    buffer.extend([0, 1, 2], [0, 0, 0], [1e8, 1, -1e8], [1, 2, 3], False)
    assert column(buffer, "reward")[0] == 1


def test_a_single_steps_reward_is_exact(backend):
    rewards = np.array([-0.0, np.nan, -np.inf, 1e-45, 0.7], np.float32)
    buffer = make_replay(backend)
    buffer.extend(np.arange(5), np.zeros(5), rewards, np.arange(1, 6), False)
    assert_same(held(buffer)["reward"], rewards)


def test_n_step_and_gamma_can_be_reassigned(backend):
    buffer = make_replay(backend)
    buffer.extend([0, 1, 2], [0, 0, 0], [1, 2, 4], [1, 2, 3], False)
    buffer.n_step, buffer.gamma = 2, 0.25
    assert (buffer.n_step, buffer.gamma) == (2, 0.25)
    assert column(buffer, "reward") == [1.5, 3, 4]
    assert column(buffer, "reward", n_step=1) == [1, 2, 4]


def test_update_writes_one_steps_reward_into_every_window(backend):
    buffer = make_replay(backend, n_step=3)
    buffer.extend([0, 1, 2], [0, 0, 0], [0, 0, 0], [1, 2, 3], False)
    buffer.update([2], reward=[8])
    assert column(buffer, "reward") == [2, 4, 8]


@pytest.mark.parametrize(("next_obs", "obs", "steps"), [(np.nan, np.nan, 2), (0.0, -0.0, 1)])
def test_continuity_compares_bytes_not_values(backend, next_obs, obs, steps):
    buffer = make_replay(backend, n_step=2)
    add_step(buffer, 5, next_obs)
    add_step(buffer, obs, 6)
    assert column(buffer, "steps") == [steps, 1]
    assert_same(held(buffer, n_step=1)["next_obs"], np.array([next_obs, 6], np.float32))
    assert_same(held(buffer)["obs"], np.array([5, obs], np.float32))


def test_continuity_is_judged_after_the_cast(backend):
    buffer = make_replay(backend, n_step=2)
    add_step(buffer, 0, 0.1)
    add_step(buffer, np.float32(0.1), 2)
    assert column(buffer, "steps") == [2, 1]


def test_end_episode_separates_equal_observations_and_rewrites_no_flag(backend):
    buffer = make_replay(backend, num_envs=2, n_step=3)
    buffer.add([0, 10], [0, 0], [0, 0], [1, 11], False)
    buffer.end_episode([1])
    buffer.add([1, 11], [0, 0], [0, 0], [2, 12], False)
    buffer.end_episode()
    buffer.add([2, 12], [0, 0], [0, 0], [3, 13], False)
    assert column(buffer, "steps") == [2, 1, 1, 1, 1, 1]
    assert column(buffer, "terminated") == column(buffer, "truncated") == [False] * 6
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (5, 0)


def test_envs_are_not_summed_together(backend):
    buffer = make_replay(backend, 9, num_envs=2, n_step=3)
    for t in range(7):  # both envs see the same observations, so only the env tells them apart
        buffer.add([t, t], [0, 0], [1, 100], [t + 1, t + 1], False)
    batch = held(buffer)
    assert batch["reward"][batch["steps"] == 3].tolist() == [175, 1.75, 175, 1.75, 175]


def test_rows_get_ids_in_the_order_of_env_ids(backend):
    buffer = make_replay(backend, num_envs=3, n_step=2)
    assert listed(buffer.add([20, 0], [0, 0], [0, 0], [21, 1], False, env_ids=[2, 0])) == [0, 1]
    assert listed(buffer.add([1, 10, 21], [0, 0, 0], [0, 0, 0], [2, 11, 22], False)) == [2, 3, 4]
    assert column(buffer, "next_obs") == [22, 2, 2, 11, 22]


def test_extend_continues_the_env_that_it_names(backend):
    buffer = make_replay(backend, num_envs=2, n_step=3)
    buffer.add([0, 0], [0, 0], [0, 0], [1, 1], False)
    buffer.extend([1, 2], [0, 0], [0, 0], [2, 3], False, env_id=1)
    assert column(buffer, "steps") == [1, 3, 2, 1]


def test_a_call_without_rows_adds_nothing_and_ends_nothing(backend):
    buffer = make_replay(backend, num_envs=2, n_step=2)
    buffer.add([0, 10], [0, 0], [0, 0], [1, 11], False)
    assert listed(buffer.extend([], [], [], [], [])) == []
    assert listed(buffer.add([], [], [], [], [], env_ids=[])) == []
    assert listed(buffer.add([7, 7], [0, 0], [0, 0], [8, 8], True, where=False)) == [-1, -1]
    buffer.add([1, 11], [0, 0], [0, 0], [2, 12], False)
    assert column(buffer, "steps") == [2, 2, 1, 1]


def test_a_skipped_row_is_not_checked_and_leaves_its_episode_open(backend):
    buffer = make_replay(backend, num_envs=2, n_step=2, priority=proportional())
    buffer.add([0, 10], [0, 0], [0, 0], [1, 11], False)
    ids = buffer.add([-5, 11], [np.nan, 0], [0, 0], [-6, 12], [0.5, 0], where=[0, 1], priority=[np.nan, 2])
    assert listed(ids) == [-1, 2]
    buffer.add([1], [0], [0], [2], False, env_ids=[0])
    assert column(buffer, "next_obs") == [2, 12, 12, 2]
    assert listed(buffer.priorities(buffer.ids())) == [1, 1, 2, 2]


def test_an_idle_env_does_not_write_to_a_row_that_it_has_lost(backend):
    buffer = make_replay(backend, 3, num_envs=2, n_step=2)
    buffer.add([100], [0], [0], [101], False, env_ids=[1])
    buffer.extend(np.arange(4), np.zeros(4), np.zeros(4), np.arange(1, 5), False)
    buffer.add([101], [0], [0], [102], False, env_ids=[1])
    assert (column(buffer, "obs"), column(buffer, "next_obs")) == ([2, 3, 101], [4, 4, 102])


def test_more_envs_than_rows(backend):
    buffer = make_replay(backend, 2, num_envs=5, n_step=2)
    for t in range(2):
        obs = 10 * np.arange(5) + t
        assert listed(buffer.add(obs, np.zeros(5), np.zeros(5), obs + 1, False))[-1] == 5 * t + 4
    assert (column(buffer, "obs"), column(buffer, "next_obs")) == ([31, 41], [32, 42])


def test_one_step_episodes_fill_the_whole_capacity(backend):
    buffer = make_replay(backend, 5)
    buffer.extend(np.arange(12), np.zeros(12), np.zeros(12), 100 + np.arange(12), True)
    batch = buffer.sample(128)
    pairs = set(zip(listed(batch.obs), listed(batch.next_obs), strict=True))
    assert pairs == {(t, 100 + t) for t in range(7, 12)}


def test_scalar_observations_and_matrix_actions_keep_their_shapes(backend):
    buffer = make_replay(backend, action=Field((2, 2)), num_envs=3)
    actions = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    buffer.add([0, 1, 2], actions, [0, 0, 0], [3, 4, 5], False)
    batch = host(buffer.sample(5))
    assert (batch["obs"].shape, batch["action"].shape) == ((5,), (5, 2, 2))
    assert_same(batch["action"], actions[batch["ids"]])


def test_the_first_reward_does_not_set_the_dtype(backend):
    buffer = make_replay(backend)
    add_step(buffer, 0, 1, 0)
    add_step(buffer, 1, 2, 0.7)
    assert_same(held(buffer)["reward"], np.array([0.0, 0.7], np.float32))
