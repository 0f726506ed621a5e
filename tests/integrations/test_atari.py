"""`record` and `from_env` on real Atari games."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList
from support import held, listed

import fastbuf
from fastbuf import Field

gym.register_envs(pytest.importorskip("ale_py"))
pytestmark = pytest.mark.with_torch

N = 2
FIRE = 1  # serves the ball and leaves the paddle where it is, which loses a life every 25 steps or so


@pytest.fixture(autouse=True)
def own_metadata(monkeypatch):
    """ALE writes its mode into the metadata of the base class. Keep that from other tests."""
    monkeypatch.setattr(VectorEnv, "metadata", {})


def breakout(num_envs=N, **options):
    return gym.make_vec("ALE/Breakout-v5", num_envs, repeat_action_probability=0.0, num_threads=1, **options)


def make_buffer(env, backend, **options):
    return fastbuf.ReplayBuffer.from_env(env, 400, frame_stack=4, backend=backend, output="numpy", **options)


def record_numbered(envs, backend, steps):
    """Play, and return the buffer and each call's results. The extra `call` ties the two together."""
    buffer = make_buffer(envs, backend, extras={"call": Field((2,), "int64")}, n_step=2)
    envs = fastbuf.record(envs, buffer)
    results = [(envs.reset(seed=0)[0].copy(),)]
    for step in range(1, steps + 1):
        obs, *rest = envs.step(np.full(envs.num_envs, FIRE), call=[[step, i] for i in range(envs.num_envs)])
        results.append((obs.copy(), *rest))
    return buffer, results


def is_first(stack):
    """ALE pads an episode's first stack with zeros. No real frame of Breakout is all black."""
    return not stack[:3].any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("options", "num_envs", "steps", "wrapper"),
    [
        ({"episodic_life": True}, 1, 50, VectorWrapper),
        ({"life_loss_info": True}, N, 130, DictInfoToList),
        ({"max_num_frames_per_episode": 40}, 1, 25, VectorWrapper),
    ],
    ids=["episodic_life", "life_loss_info", "truncation"],
)
def test_vector_env(backend, mode, options, num_envs, steps, wrapper):
    envs = wrapper(breakout(num_envs, autoreset_mode=mode, **options))
    buffer, results = record_numbered(envs, backend, steps)
    stored = held(buffer, n_step=1)

    # The pixels tell resets from real steps, independently of the flags and counters that record reads.
    calls = [[step, env] for step in range(1, steps + 1) for env in range(num_envs)]
    resets = [[step, env] for step, env in calls if is_first(results[step][0][env])]
    assert listed(stored["call"]) == [call for call in calls if mode == "SameStep" or call not in resets]
    for row, (step, env) in enumerate(listed(stored["call"])):
        returned, reward, terminated, truncated, info = results[step]
        expected = returned[env]
        if [step, env] in resets:
            expected = info[env]["final_obs"] if isinstance(info, list) else info["final_obs"][env]
        assert np.array_equal(stored["obs"][row], results[step - 1][0][env])
        assert np.array_equal(stored["next_obs"][row], expected)
        assert stored["reward"][row] == reward[env]
        assert (stored["terminated"][row], stored["truncated"][row]) == (terminated[env], truncated[env])
    assert np.array_equal(stored["next_obs"][:, :3], stored["obs"][:, 1:])

    ended = stored["terminated"] | stored["truncated"]
    newest = stored["call"][:, 0] == steps
    assert listed(held(buffer)["steps"]) == listed(np.where(ended | newest, 1, 2))
    assert len(resets) >= 2
    if "life_loss_info" in options:
        assert ended.sum() >= 5 * len(resets)


def test_partial_reset_of_the_vector_env(backend):
    base = breakout(max_num_frames_per_episode=12)
    buffer = make_buffer(base, backend)
    envs = fastbuf.record(base, buffer)
    envs.reset()
    for _ in range(3):
        truncated = envs.step(np.full(N, FIRE))[3]
    assert truncated.all()
    first, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    obs = envs.step(np.full(N, FIRE))[0]
    assert [is_first(stack) for stack in obs] == [False, True]
    stored = held(buffer)
    assert len(buffer) == 3 * N + 1
    assert np.array_equal(stored["obs"][-1], first[0])
    assert np.array_equal(stored["next_obs"][-1], obs[0])


def test_async_mode_is_refused(backend):
    envs = breakout(batch_size=1)
    with pytest.raises(ValueError, match=r"async mode \(batch_size=1 of 2 envs\).*env_ids"):
        fastbuf.record(envs, make_buffer(envs, backend))


def test_wrappers_that_hide_what_record_needs_are_refused(backend):
    class Halve(VectorWrapper):
        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return obs // 2, *rest

    class NoInfo(VectorWrapper):
        def reset(self, **kwargs):
            return self.env.reset()[0], {}

    base = breakout(1, autoreset_mode="SameStep", max_num_frames_per_episode=12)
    with pytest.raises(ValueError, match="needs ALE's info"):
        record_numbered(NoInfo(base), backend, 0)
    with pytest.raises(ValueError, match="Halve changes observations but not"):
        record_numbered(Halve(base), backend, 3)


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_stacks_of_gymnasiums_wrapper(backend, padding):
    game = TimeLimit(gym.make("ALE/Pong-v5", obs_type="grayscale"), 12)
    stacked = FrameStackObservation(game, 4, padding_type=padding)
    buffer = make_buffer(stacked, backend)
    env = fastbuf.record(stacked, buffer)
    seen = []
    for length in (12, 2, 12):
        obs, _ = env.reset()
        for step in range(length):
            next_obs = env.step(2 + step % 2)[0]
            seen.append((obs.copy(), next_obs.copy()))
            obs = next_obs
    stored = held(buffer)
    assert stored["obs"].dtype == np.uint8
    assert np.array_equal(np.stack([stored["obs"], stored["next_obs"]], axis=1), seen)
    assert np.flatnonzero(stored["truncated"]).tolist() == [11, 25]
    assert stored["obs"][0, 0].any() == (padding == "reset")
    # The usual layout takes 8 frames a step.
    assert buffer.nbytes < 1.5 * buffer.capacity * obs[0].nbytes


def test_stacks_in_a_same_step_gymnasium_vector_env(backend):
    def make_env():
        return FrameStackObservation(TimeLimit(gym.make("ALE/Pong-v5", obs_type="grayscale"), 6), 4)

    buffer, results = record_numbered(SyncVectorEnv([make_env], autoreset_mode="SameStep"), backend, 14)
    stored = held(buffer, n_step=1)
    finals = [info["final_obs"][0] if "final_obs" in info else obs[0] for obs, *_, info in results[1:]]
    assert np.array_equal(stored["obs"], [result[0][0] for result in results[:-1]])
    assert np.array_equal(stored["next_obs"], finals)
    assert not np.array_equal(stored["next_obs"][5], stored["obs"][6])
