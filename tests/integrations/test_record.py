"""`fastbuf.record` on real Gymnasium envs, against logs that each env keeps of itself."""

import copy
import pickle
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import Autoreset, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList, FlattenObservation, TransformObservation
from support import assert_same, held, host, listed

import fastbuf
from fastbuf import Field

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
N = 3
N_STEP = 3
STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")

every_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
sync_and_async = pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv], ids=["sync", "async"])


class Log(gym.Wrapper):
    """The ground truth: what one env was really asked and really answered, and in which episode."""

    def __init__(self, env):
        super().__init__(env)
        self.log, self.episode = [], 0

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.obs, self.episode = copy.deepcopy(obs), self.episode + 1
        return obs, info

    def step(self, action):
        taken = copy.deepcopy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self.obs = self.obs, copy.deepcopy(obs)
        step = dict(zip(STEP_FIELDS, (before, taken, reward, self.obs, terminated, truncated), strict=True))
        self.log.append({**step, "episode": self.episode})
        return obs, reward, terminated, truncated, info


class Untidy(gym.Env):
    """Returns the same nested arrays from every call, and overwrites the action that it is given."""

    observation_space = spaces.Dict(
        position=spaces.Box(-99, 99, (2,)), parts=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(3)])
    )
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self):
        # float64, which vector envs cast in their batches but not in final_obs
        self.position, self.bits = np.zeros(2), np.zeros(3, np.int8)

    def observe(self):
        self.bits[:] = self.np_random.integers(2, size=3)
        return {"position": self.position, "parts": (self.time, self.bits)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position[:] = 0, self.np_random.normal(size=2)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.position += action
        action[:] = 0
        return self.observe(), self.time % 2, self.np_random.random() < 0.3, self.time == 4, {}


class Still(gym.Env):
    """Always shows the same observation and pays nothing, so neither gives a reset away."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if action not in (0, 1):
            raise LookupError(action)
        self.time += 1
        return np.zeros(2, np.float32), 0.0, self.time == 4, False, {}


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def tidy():
    return gym.wrappers.TransformObservation(Untidy(), copy.deepcopy, Untidy.observation_space)


def vector(make_env, mode=NEXT_STEP, kind=SyncVectorEnv, **options):
    return closing(kind([lambda: Log(make_env())] * N, autoreset_mode=mode, **options))


def make_buffer(env, backend, **options):
    """Return a buffer for `env`. For a vector env it has an extra that says which env a row came from."""
    if isinstance(env, VectorEnv):
        options.setdefault("extras", {"env": Field((), "int64")})
    return fastbuf.ReplayBuffer.from_env(env, 1000, n_step=N_STEP, backend=backend, output="numpy", **options)


def recorded(env, backend, **options):
    buffer = make_buffer(env, backend)
    env = fastbuf.record(env, buffer, **options)
    env.action_space.seed(0)
    env.reset(seed=0)
    return env, buffer


def play(envs, steps, mode=NEXT_STEP):
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample(), env=np.arange(N))
        if mode is DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def assert_column(column, rows, values):
    if isinstance(column, dict | tuple):
        for key in column if isinstance(column, dict) else range(len(column)):
            assert_column(column[key], rows, [value[key] for value in values])
    else:
        np.testing.assert_array_equal(column[rows], np.array(values, column.dtype), strict=True)


def assert_holds(buffer, logs):
    """Assert that the buffer holds the logged steps and no others, linked as their episodes link them."""
    stored, windows = held(buffer, n_step=1), held(buffer)["steps"]
    assert len(buffer) == sum(map(len, logs))
    for index, log in enumerate(logs):
        rows = stored["env"] == index if "env" in stored else slice(None)
        for name in STEP_FIELDS:
            assert_column(stored[name], rows, [step[name] for step in log])
        episodes = [step["episode"] for step in log]
        assert listed(windows[rows]) == [episodes[t : t + N_STEP].count(e) for t, e in enumerate(episodes)]


def logs_of(envs):
    return envs.unwrapped.get_attr("log")


# Vector envs


@every_mode
@sync_and_async
@pytest.mark.parametrize("copies", [True, False], ids=["copy", "no-copy"])
def test_every_real_step_is_stored(backend, mode, kind, copies):
    with vector(cartpole, mode, kind, copy=copies) as base:
        envs, buffer = recorded(base, backend)
        play(envs, 70, mode)
        assert_holds(buffer, logs_of(envs))
    stored = held(buffer, n_step=1)
    assert stored["terminated"].any()
    assert stored["truncated"].any()


@every_mode
@sync_and_async
def test_nested_observations_and_overwritten_memory(backend, mode, kind):
    with vector(Untidy, mode, kind, copy=False) as base:
        envs, buffer = recorded(base, backend)
        play(envs, 40, mode)
        assert_holds(buffer, logs_of(envs))
    stored = held(buffer, n_step=1)
    assert (stored["terminated"] & stored["truncated"]).any()


@pytest.mark.parametrize("options", [{"context": "spawn"}, {"shared_memory": False}], ids=["spawn", "pipes"])
def test_workers_copy_final_observations_before_their_reset(options):
    with vector(Untidy, SAME_STEP, AsyncVectorEnv, **options) as base:
        envs, buffer = recorded(fastbuf.record(base, make_buffer(base, "numba", extras=None)), "numba")
        play(envs, 12)
        assert_holds(buffer, logs_of(envs))


def test_workers_that_hide_their_env_are_refused():
    with vector(Untidy, SAME_STEP, AsyncVectorEnv) as base:
        call = base.call
        base.call = lambda name: [found() for found in call("get_wrapper_attr", name)]  # far from any env
        with pytest.raises(ValueError, match=r"cannot reach the envs.*autoreset_mode='NextStep'"):
            recorded(base, "numba")


@pytest.mark.parametrize(
    "make_env",
    [
        Still,
        lambda: gym.make("FrozenLake-v1", max_episode_steps=2),
        lambda: TimeLimit(CliffWalkingEnv(), 2),
    ],
)
def test_final_observations_may_equal_first_ones(backend, make_env):
    with vector(make_env, SAME_STEP, AsyncVectorEnv) as base:
        envs, buffer = recorded(base, backend)
        play(envs, 30)
        assert_holds(buffer, logs_of(envs))


@every_mode
@pytest.mark.parametrize(
    ("kind", "options"),
    [(SyncVectorEnv, {}), (AsyncVectorEnv, {}), (AsyncVectorEnv, {"shared_memory": False})],
    ids=["sync", "async", "async-pipes"],
)
def test_resets_at_any_moment(backend, mode, kind, options):
    with vector(Still, mode, kind, **options) as base:
        envs, buffer = recorded(base, backend)
        # Episodes last 4 steps, so these resets come mid-episode, right after an ending and twice in a row.
        for steps, mask in [
            (2, None),
            (4, None),
            (4, [1, 0, 0]),
            (2, [0, 1, 0]),
            (0, [0, 0, 1]),
            (3, [1, 1, 1]),
        ]:
            play(envs, steps, mode)
            envs.reset(options=mask and {"reset_mask": np.array(mask, bool)})
        play(envs, 6, mode)
        assert_holds(buffer, logs_of(envs))


@every_mode
def test_info_as_a_list(backend, mode):
    with vector(tidy, mode) as base:
        envs, buffer = recorded(DictInfoToList(base), backend)
        play(envs, 20, mode)
        assert_holds(buffer, logs_of(envs))


def test_native_vector_env(backend):
    envs, buffer = recorded(gym.make_vec("CartPole-v1", N, "vector_entry_point"), backend)
    play(envs, 80)
    stored = held(buffer, n_step=1)
    # Dummy steps would show as a reward of 0, and as a jump that breaks the cart's equation of motion.
    assert listed(stored["reward"]) == [1.0] * len(buffer)
    moved = stored["obs"][:, 0] + 0.02 * stored["obs"][:, 1]
    np.testing.assert_allclose(stored["next_obs"][:, 0], moved, atol=1e-6)
    assert len(buffer) == 80 * N - stored["terminated"].sum() + envs.unwrapped.prev_done.sum() < 80 * N


def test_the_caller_gets_the_envs_own_results_and_may_change_them(backend):
    with vector(cartpole, SAME_STEP) as base, vector(cartpole, SAME_STEP) as twin:
        sub_envs = base.envs
        envs, buffer = recorded(Clip(base, final_too=True, limit=99), backend)
        twin.reset(seed=0)
        for _ in range(30):
            action = envs.action_space.sample()
            results = envs.step(action, env=np.arange(N))
            for ours, theirs in zip(results[:4], twin.step(action), strict=False):
                np.testing.assert_array_equal(ours, theirs, strict=True)
                ours[:] = 1
        assert_holds(buffer, logs_of(envs))
        assert base.envs is sub_envs
        assert "step" not in vars(base)


@pytest.mark.with_torch
def test_tensors_in_and_out(backend):
    torch = pytest.importorskip("torch")

    class Tensors(VectorWrapper):
        def reset(self, **kwargs):
            obs, info = self.env.reset(**kwargs)
            return torch.from_numpy(obs), info

        def step(self, actions):
            *arrays, info = self.env.step(actions.detach().numpy())
            return *map(torch.from_numpy, arrays), info

    with vector(lambda: gym.make("Pendulum-v1", max_episode_steps=4), copy=False) as base:
        envs, buffer = recorded(Tensors(base), backend)
        scale = torch.ones(N, 1, requires_grad=True)
        for step in range(12):
            envs.step(scale * step / 10, env=torch.arange(N))
        assert_holds(buffer, logs_of(envs))


def test_disabled_mode_refuses_a_step_before_the_reset(backend):
    with vector(Still, DISABLED, AsyncVectorEnv) as base:
        envs, buffer = recorded(base, backend)
        play(envs, 4)
        envs.reset(options={"reset_mask": np.array([True, False, True])})
        with pytest.raises(ResetNeeded, match=r"env 1 after its episode ended.*reset_mask"):
            play(envs, 1)
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        play(envs, 2)
        assert_holds(buffer, logs_of(envs))


@pytest.mark.parametrize("mask", [np.array([1, 0, 0]), np.array([True, False])])
def test_a_bad_reset_mask_changes_nothing(backend, mask):
    with vector(Still) as base:
        envs, buffer = recorded(base, backend)
        play(envs, 1)
        with pytest.raises(ValueError, match=r"reset_mask: got .* one bool for each of 3"):
            envs.reset(options={"reset_mask": mask})
        play(envs, 2)
        assert_holds(buffer, logs_of(envs))


def test_an_env_that_ignores_reset_mask_is_refused(backend):
    envs, _ = recorded(gym.make_vec("CartPole-v1", N, "vector_entry_point"), backend)
    with pytest.raises(ValueError, match="changed env 1, which the mask leaves out"):
        envs.reset(options={"reset_mask": np.array([True, False, False])})


# Finding the mode


class Opaque(VectorEnv):
    """Another library's vector env: it hides the env that does the work, and so its mode."""

    def __init__(self, envs, metadata=None):
        self.reset, self.step, self.get_attr, self.num_envs = envs.reset, envs.step, envs.get_attr, N
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(envs, name))
        if metadata is not None:
            self.metadata = metadata


@pytest.mark.parametrize(
    ("mode", "metadata", "override"),
    [
        (NEXT_STEP, {}, NEXT_STEP),
        (NEXT_STEP, {"autoreset_mode": NEXT_STEP}, None),
        (SAME_STEP, {"autoreset_mode": SAME_STEP}, None),
        (SAME_STEP, {}, SAME_STEP),
        (SAME_STEP, {"autoreset_mode": NEXT_STEP}, "SameStep"),
        (NEXT_STEP, {"autoreset_mode": SAME_STEP}, "next_step"),
    ],
)
def test_mode_from_metadata_or_the_caller(backend, mode, metadata, override):
    with vector(cartpole, mode) as base:
        envs, buffer = recorded(Opaque(base, metadata), backend, autoreset_mode=override)
        play(envs, 20)
        assert_holds(buffer, logs_of(envs))


@every_mode
def test_a_vector_env_that_declares_no_mode_is_refused(backend, monkeypatch, mode):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", mode)  # as ALE leaves it for all others
    with vector(Still, mode) as base, pytest.raises(ValueError, match="Opaque declares no autoreset mode"):
        recorded(Opaque(base), backend)


@pytest.mark.parametrize("how", [None, "sync", "async", "vector_entry_point"])
def test_make_vec_needs_no_mode(backend, how):
    with closing(gym.make_vec("CartPole-v1", N, how, max_episode_steps=2)) as base:
        envs, buffer = recorded(base, backend)
        play(envs, 6)
    assert listed(held(buffer, n_step=1)["truncated"]) == ([False] * N + [True] * N) * 2


def test_metadata_that_another_env_overwrote_is_ignored(backend, monkeypatch):
    with vector(cartpole) as base:
        monkeypatch.setitem(base.metadata, "autoreset_mode", SAME_STEP)
        envs, buffer = recorded(base, backend)
        play(envs, 20)
        assert_holds(buffer, logs_of(envs))


@pytest.mark.parametrize(
    ("mode", "claimed", "message"),
    [(SAME_STEP, NEXT_STEP, "autoreset_mode='SameStep'"), (NEXT_STEP, SAME_STEP, "ended without")],
)
def test_a_wrong_mode_is_refused_at_the_first_ending(backend, mode, claimed, message):
    with vector(Still, mode) as base:
        envs, buffer = recorded(base, backend, autoreset_mode=claimed)
        with pytest.raises(ValueError, match=message):
            play(envs, 4)
        assert len(buffer) == 3 * N


# Wrappers that change observations


class Clip(VectorWrapper):
    """Clips observations. At the default limit CartPole's first ones stay as they are."""

    def __init__(self, env, final_too, limit=0.1, in_place=False):
        super().__init__(env)
        self.final_too, self.limit, self.in_place = final_too, limit, in_place

    def clip(self, obs):
        return np.clip(obs, -self.limit, self.limit, out=obs if self.in_place else None)

    def step(self, actions):
        obs, *rest, info = self.env.step(actions)
        if self.final_too:
            for index in np.flatnonzero(info.get("_final_obs", [])):
                info["final_obs"][index] = self.clip(info["final_obs"][index])
        return self.clip(obs), *rest, info


def clipped(logs):
    return [
        [step | {name: np.clip(step[name], -0.1, 0.1) for name in ("obs", "next_obs")} for step in log]
        for log in logs
    ]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP], ids=lambda mode: mode.name)
def test_wrapped_observations_are_stored_as_the_agent_sees_them(backend, mode, in_place):
    with vector(cartpole, mode) as base:
        envs, buffer = recorded(Clip(base, final_too=True, in_place=in_place), backend)
        play(envs, 40)
        assert_holds(buffer, clipped(logs_of(envs)))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_wrapper_that_forgets_final_obs_is_refused_before_it_is_stored(backend, in_place):
    with vector(cartpole, SAME_STEP) as base:
        envs, buffer = recorded(Clip(base, final_too=False, in_place=in_place), backend)
        with pytest.raises(ValueError, match=r"Clip changes observations but not info\['final_obs'\]"):
            play(envs, 15)
    assert np.abs(held(buffer, n_step=1)["next_obs"]).max() == np.float32(0.1)


def test_a_wrapper_that_forgets_one_envs_final_obs_is_refused(backend):
    class Shift(VectorWrapper):
        def step(self, actions):
            obs, *rest, info = self.env.step(actions)
            for index in np.flatnonzero(info.get("_final_obs", []))[:-1]:
                info["final_obs"][index] = info["final_obs"][index] + 1
            return obs + 1, *rest, info

    with vector(Still, SAME_STEP) as base:
        envs, buffer = recorded(Shift(base), backend)
        with pytest.raises(ValueError, match="Shift changes observations but not"):
            play(envs, 4)
    assert len(buffer) == 3 * N


def test_a_wrapper_that_renames_keys_and_forgets_final_obs_is_refused(backend):
    class Rename(VectorWrapper):
        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return {"parts": obs["parts"], "place": obs["position"]}, *rest

    with vector(tidy, SAME_STEP) as base:
        envs = fastbuf.record(Rename(base), Calls(make_buffer(base, backend)))
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="Rename changes observations but not"):
            play(envs, 4)


def test_a_plain_observation_wrapper_over_same_step_is_refused_at_once(backend):
    with vector(cartpole, SAME_STEP) as base:
        base.metadata = {"autoreset_mode": NEXT_STEP}  # as after ALE's overwrite, so Gymnasium allows it
        envs = TransformObservation(base, lambda obs: 2 * obs)
        with pytest.raises(ValueError, match=r"TransformObservation changes observations.*NEXT_STEP"):
            fastbuf.record(envs, make_buffer(envs, backend))


def test_gymnasiums_own_wrapper_is_refused_when_metadata_misleads_it(backend):
    with vector(tidy, SAME_STEP) as base:
        base.metadata = {"autoreset_mode": NEXT_STEP}
        envs, _ = recorded(FlattenObservation(base), backend)
        with pytest.raises(ValueError, match="FlattenObservation changes observations"):
            play(envs, 4)


class OldAutoreset(gym.Wrapper):
    """Gives the final observation under its older key. Without `resets` it only repeats the returned one."""

    def __init__(self, env, resets):
        super().__init__(env)
        self.resets = resets

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {"final_observation": obs}
            obs = self.env.reset()[0] if self.resets else obs
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("hidden", [False, True])
def test_the_older_key_is_harmless_if_it_repeats_the_observation(backend, hidden):
    with vector(lambda: OldAutoreset(cartpole(), resets=False)) as base:
        envs, buffer = recorded(Opaque(base) if hidden else base, backend, autoreset_mode=NEXT_STEP)
        play(envs, 20)
        assert_holds(buffer, logs_of(envs))


def test_sub_envs_that_reset_themselves_are_refused(backend):
    with vector(lambda: OldAutoreset(cartpole(), resets=True)) as base:
        envs, buffer = recorded(base, backend)
        with pytest.raises(ValueError, match=r"has reset itself.*Remove its autoreset wrapper"):
            play(envs, 20)
    stored = held(buffer, n_step=1)
    assert not (stored["terminated"] | stored["truncated"]).any()


@pytest.mark.parametrize("as_list", [False, True])
def test_another_librarys_final_observations_may_be_a_list(backend, as_list):
    with vector(tidy, SAME_STEP) as base:
        envs = DictInfoToList(Opaque(base)) if as_list else Opaque(base)
        envs, buffer = recorded(envs, backend, autoreset_mode=SAME_STEP)
        play(envs, 20)
        assert_holds(buffer, logs_of(envs))


# Single envs


@pytest.mark.parametrize(("resets", "mode"), [(True, SAME_STEP), (False, None), (True, None)])
def test_a_single_env_with_the_older_key(backend, resets, mode):
    log = Log(gym.make("CartPole-v1", max_episode_steps=2))
    env, buffer = recorded(OldAutoreset(log, resets), backend, autoreset_mode=mode)
    env.step(0)
    if resets and mode is None:
        with pytest.raises(ValueError, match=r"info\['final_observation'\].*'SameStep'"):
            env.step(0)
        del log.log[-1]
    else:
        env.step(0)
    assert_holds(buffer, [log.log])


class SameStep(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {"final_obs": copy.deepcopy(obs)}
            obs, _ = self.env.reset()
        return obs, reward, terminated, truncated, info


class NextStep(gym.Wrapper):
    ended = False

    def reset(self, **kwargs):
        self.ended = False
        return self.env.reset(**kwargs)

    def step(self, action):
        if self.ended:
            return self.reset()[0], 0.0, False, False, {}
        result = self.env.step(action)
        self.ended = result[2] or result[3]
        return result


@pytest.mark.parametrize("make_env", [cartpole, Untidy, Still, lambda: gym.make("Blackjack-v1")])
@pytest.mark.parametrize(
    ("wrapper", "mode"), [(None, None), (Autoreset, None), (NextStep, NEXT_STEP), (SameStep, SAME_STEP)]
)
def test_single_env(backend, make_env, wrapper, mode):
    log = Log(make_env())
    env, buffer = recorded(gym.Wrapper(wrapper(log)) if wrapper else log, backend, autoreset_mode=mode)
    for step in range(60):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if step in (1, 5, 32) or (wrapper is None and (terminated or truncated)):
            env.reset()
    assert_holds(buffer, [log.log])


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TimeLimit(Autoreset(env), 2)])
def test_a_step_after_the_end_is_refused(backend, wrap):
    log = Log(wrap(Still()))
    env, buffer = recorded(log, backend)
    while not any(env.step(0)[2:4]):
        pass
    with pytest.raises(ResetNeeded, match="after its episode ended"):
        env.step(0)
    assert_holds(buffer, [log.log])


def test_a_recording_env_can_be_pickled_mid_episode(backend):
    env, _ = recorded(Log(cartpole()), backend)
    env.step(0)
    env.buffer = calls = Calls(env.buffer)
    twin = pickle.loads(pickle.dumps(env))
    env.step(1)
    twin.step(1)
    np.testing.assert_equal(twin.buffer.calls, calls.calls)
    assert len(calls.calls) == 1


# Extras, and steps that go wrong


EXTRAS = {"log_prob": Field(), "option": Field((), "int8", default=-1)}


def test_extras_and_priorities(backend):
    with vector(cartpole, copy=False) as base:
        extras = {"seen": {"state": Field((4,))}, **EXTRAS}
        buffer = make_buffer(base, backend, extras=extras, priority=fastbuf.Prioritized())
        envs = fastbuf.record(base, buffer)
        obs, _ = envs.reset(seed=0)
        for step in range(1, 31):
            action = np.arange(N) % 2
            obs, *_ = envs.step(action, log_prob=action - step, seen={"state": obs}, priority=step)
    stored = held(buffer, n_step=1)
    assert len(buffer) < 30 * N
    assert listed(stored["seen"]["state"]) == listed(stored["obs"])
    assert listed(stored["action"] - stored["log_prob"]) == listed(buffer.priorities(buffer.ids()))
    assert set(listed(stored["option"])) == {-1}


@pytest.mark.parametrize("single", [True, False], ids=["single", "vector"])
@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({}, "log_prob: this extra is missing.*outermost"),
        ({"logprob": 0}, "logprob: unknown extra.*log_prob"),
        ({"where": True}, "where: unknown extra"),
        ({"log_prob": np.zeros(2)}, r"log_prob: got shape \(2,\), expected"),
    ],
)
def test_mistakes_in_extras_are_refused_before_the_env_moves(backend, single, extras, message):
    base = Log(Still()) if single else SyncVectorEnv([lambda: Log(Still())] * N)
    buffer = make_buffer(base, backend, extras=EXTRAS)
    env = fastbuf.record(base, buffer)
    env.reset()
    action = env.action_space.sample()
    env.step(action, log_prob=action)
    with pytest.raises(ValueError, match=message):
        env.step(action, **extras)
    env.step(action, log_prob=np.reshape(action, (-1, 1)), option=None)
    assert len((base if single else base.envs[0]).log) == 2
    assert listed(held(buffer)["steps"]) == ([2, 1] if single else [2] * N + [1] * N)


@pytest.mark.parametrize("single", [True, False], ids=["single", "vector"])
@pytest.mark.parametrize(("refused", "windows"), [(1, [1, 2, 1, 2, 1]), (3, [3, 2, 1, 2, 1])])
def test_recording_goes_on_after_the_buffer_refuses_a_step(backend, single, refused, windows):
    base = Autoreset(Still()) if single else SyncVectorEnv([Still] * N)
    buffer = make_buffer(base, backend, extras={"time": Field((), "int8")})
    env = fastbuf.record(base, buffer)
    env.reset()
    action = env.action_space.sample()
    for time in range(7):
        if time == refused:
            with pytest.raises(ValueError, match="time") as caught:
                env.step(action, time=np.full(np.shape(action), 0.5))
            caught.match("The env has taken this step")
        else:
            env.step(action, time=np.full(np.shape(action), time))
    stored, stride = held(buffer), 1 if single else N
    assert listed(stored["time"][::stride]) == [time for time in range(7) if time not in (refused, 4)]
    assert listed(stored["steps"][::stride]) == windows


@pytest.mark.parametrize("single", [True, False], ids=["single", "vector"])
def test_a_reset_is_needed_first_and_after_the_env_fails(backend, single):
    base = Still() if single else SyncVectorEnv([Still] * N, autoreset_mode=SAME_STEP)
    good, bad = (0, 7) if single else (np.array([0, 0, 0]), np.array([0, 7, 0]))
    base.reset()
    buffer = make_buffer(base, backend, extras=None)
    env = fastbuf.record(base, buffer)
    for _ in range(2):
        with pytest.raises(ResetNeeded, match=r"call reset\(\)"):
            env.step(good)
        env.reset()
        env.step(good)
        with pytest.raises(LookupError):
            env.step(bad)
    assert listed(held(buffer)["steps"]) == [1] * (2 if single else 2 * N)


def test_the_first_reset_must_be_of_all_envs(backend):
    with vector(Still) as base:
        envs = fastbuf.record(base, make_buffer(base, backend))
        with pytest.raises(ResetNeeded, match="no reset_mask"):
            envs.reset(options={"reset_mask": np.array([True, False, False])})


# What is checked when wrapping


@pytest.mark.parametrize(("single", "num_envs"), [(True, 1), (False, None), (False, N + 1)])
def test_num_envs_must_match(backend, single, num_envs):
    env = Still() if single else SyncVectorEnv([Still] * N)
    buffer = fastbuf.ReplayBuffer(8, Field((2,)), Field(), num_envs=num_envs, backend=backend, output="numpy")
    with pytest.raises(ValueError, match=f"num_envs: the buffer has {num_envs}, expected.*from_env"):
        fastbuf.record(env, buffer)


@pytest.mark.parametrize(
    ("obs", "action", "message"),
    [
        (Untidy.observation_space, Field((3,)), r"action: the buffer has shape \(3,\)"),
        (Field((2,)), Field((2,)), r"obs: the buffer has shape \(2,\), but the env has Dict"),
        ({"position": Field((2,))}, Field((2,)), r"obs: the buffer has a dict of \['position'\]"),
        ({"position": Field((2,)), "parts": (Field(),)}, Field((2,)), r"obs\['parts'\]: .* tuple of 1"),
        ({"position": Field((2, 1)), "parts": (Field(), Field())}, Field((2,)), r"obs\['parts'\]\[1\]: "),
    ],
)
def test_spaces_must_match(backend, obs, action, message):
    buffer = fastbuf.ReplayBuffer(8, obs, action, backend=backend, output="numpy")
    with pytest.raises(ValueError, match=message):
        fastbuf.record(Untidy(), buffer)


def test_other_mistakes_when_wrapping(backend):
    buffer = make_buffer(Still(), backend)
    with pytest.raises(TypeError, match="env: got SimpleNamespace"):
        fastbuf.record(SimpleNamespace(), buffer)
    with pytest.raises(TypeError, match="buffer: got Buffer, expected a ReplayBuffer"):
        fastbuf.record(Still(), fastbuf.Buffer(8, {"x": Field()}, backend=backend, output="numpy"))
    with pytest.raises(ValueError, match="autoreset_mode: got 'sometimes'"):
        fastbuf.record(Still(), buffer, autoreset_mode="sometimes")
    with pytest.raises(ValueError, match="stored twice"):
        fastbuf.record(gym.Wrapper(fastbuf.record(Still(), buffer)), buffer)


class Calls:
    """A writer that is no buffer: it has the four members that `record` may use, and lists its calls."""

    def __init__(self, buffer):
        self.num_envs, self.fields, self.calls = buffer.num_envs, dict(buffer.fields), []

    def add(self, *step, **options):
        self.calls.append(("add", step, options))

    def end_episode(self, env_ids=None):
        self.calls.append(("end_episode", env_ids))


def test_any_writer_with_the_four_members_serves(backend):
    with vector(Still) as base:
        writer = Calls(make_buffer(base, backend))
        envs = fastbuf.record(base, writer)
        envs.reset()
        play(envs, 4)
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        play(envs, 1)
    assert [call[0] for call in writer.calls] == ["end_episode", *["add"] * 4, "end_episode", "add"]
    assert listed(writer.calls[-2][1]) == [1]
    assert listed(host(writer.calls[-1][2])["where"]) == [False, True, False]


def test_an_env_with_the_old_api_is_refused_with_the_add_to_write(backend):
    advice = r"buffer.add\(obs, action, reward, next_obs, terminated, truncated\).*TimeLimit.truncated"
    base = Still()
    env, buffer = recorded(base, backend)
    base.step = lambda action: (np.zeros(2), 0.0, False, {})
    with pytest.raises(ValueError, match=f"five values from the env's step, but got 4.*{advice}"):
        env.step(0)
    base.reset = lambda **options: np.zeros(2)  # which unpacks into two
    with pytest.raises(ValueError, match=rf"\(obs, info\) from the env's reset.*{advice}"):
        env.reset()
    with pytest.raises(TypeError, match=advice):
        fastbuf.record(SimpleNamespace(), buffer)
    assert len(buffer) == 0


def test_an_old_gymnasium_is_refused_with_the_add_to_write(monkeypatch):
    monkeypatch.delattr(gym.vector, "AutoresetMode")
    with pytest.raises(ImportError, match=r"Gymnasium 1.1 or later.*buffer.add\(obs, action, reward,"):
        fastbuf.record(Still(), None)


def test_gymnasium_is_needed_only_once_record_is_called():
    code = "import sys; sys.modules['gymnasium'] = None; import fastbuf; fastbuf.record(None, None)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: fastbuf.record needs gymnasium")
    assert "fastbuf[gymnasium]" in last_line


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_reset_whose_flag_a_vector_wrapper_hides_is_not_stored_as_a_step(vectorization, mode):
    class NoTimeLimit(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, reward, terminated, truncated, info = self.env.step(actions)
            return obs, reward, terminated, truncated & False, info

    stored = []
    for wrap in (NoTimeLimit, lambda envs: envs):
        options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 3}
        envs = wrap(gym.make_vec("CartPole-v1", 2, vectorization_mode=vectorization, **options))
        buffer = fastbuf.ReplayBuffer.from_env(envs, 32, output="numpy")
        envs = fastbuf.record(envs, buffer)
        envs.reset(seed=0)
        for _ in range(8):
            envs.step(np.array([0, 1]))
        envs.close()
        stored.append(buffer.get(buffer.ids(), fields=["obs", "next_obs", "timestep"]))
    assert_same(*stored)
