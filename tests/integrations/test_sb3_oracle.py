"""n-step returns agree with an independent implementation, Stable-Baselines3's `NStepReplayBuffer`."""

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same, host, make_replay

pytestmark = pytest.mark.with_torch

ROWS, GAMMA = 40, 0.9


@pytest.mark.parametrize("steps", [25, 107], ids=["filling", "wrapped"])
@pytest.mark.parametrize(("num_envs", "n_step"), [(1, 1), (1, 3), (3, 5)])
def test_n_step_returns_match(backend, num_envs, n_step, steps):
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    obs_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, np.inf, (1,))
    theirs = buffers.NStepReplayBuffer(
        ROWS * num_envs, obs_space, action_space, "cpu", n_envs=num_envs, n_steps=n_step, gamma=GAMMA
    )
    ours = make_replay(
        backend, ROWS * num_envs, obs_space, action_space, num_envs=num_envs, n_step=n_step, gamma=GAMMA
    )
    rng = np.random.default_rng(steps)
    obs = rng.normal(size=(num_envs, 2))
    for t in range(steps):
        # SB3 does not say which rows it drew, so the action carries the id.
        action = t * num_envs + np.arange(num_envs)[:, None]
        reward, next_obs = rng.normal(size=num_envs), rng.normal(size=(num_envs, 2))
        ending = (t + 4 * np.arange(num_envs)) % 13
        terminated, truncated = np.isin(ending, [6, 7]), ending == 10
        done = terminated | truncated
        theirs.add(obs, next_obs, action, reward, done, [{"TimeLimit.truncated": flag} for flag in truncated])
        ours.add(obs, action, reward, next_obs, terminated, truncated)
        obs = np.where(done[:, None], rng.normal(size=(num_envs, 2)), next_obs)

    np.random.seed(0)  # noqa: NPY002 (SB3 draws from the global generator)
    expected = theirs.sample(20 * len(ours))
    ids = host(expected.actions)[:, 0].astype(np.int64)
    assert_same(np.unique(ids), ours.ids())
    batch = host(ours.get(ids))
    assert_same(batch["obs"], expected.observations)
    assert_same(batch["next_obs"], expected.next_observations)
    assert_same(batch["terminated"], host(expected.dones)[:, 0] == 1)
    # SB3 sums in float32, and leaves it to the learner to zero the discount of a terminal step.
    np.testing.assert_allclose(batch["reward"], host(expected.rewards)[:, 0], atol=1e-5)
    np.testing.assert_allclose(batch["discount"], host(expected.discounts * (1 - expected.dones))[:, 0], 1e-6)
