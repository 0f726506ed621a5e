"""`paused` on each kind of recording env, against logs that the envs keep of themselves."""

import copy
import pickle
from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import Autoreset
from ray_support import LocalBuffer
from support import held, listed

import fastbuf
from fastbuf import BufferWarning, Field
from fastbuf.parallel import Inbox

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
LIMITS = (2, 3, 5)
N_STEP = 3
EVALUATION, FAULT = 0, 9  # actions. Any other is the number of a stretch of training.
COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Counter(gym.Env):
    """Shows 10000 limit + 10 episode + time in one array, and logs each step with its episode."""

    observation_space, action_space = spaces.Box(0, 1e5, (1,)), spaces.Discrete(10)

    def __init__(self, limit=3):
        self.limit, self.episode, self.log, self.shown = limit, 0, [], np.zeros(1, np.float32)

    def state(self):
        return 10_000 * self.limit + 10 * self.episode + self.time

    def observe(self):
        self.shown[:] = self.state()
        return self.shown

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        before = self.state()
        self.time += 1
        if action == FAULT:
            raise LookupError
        flags = [self.time == self.limit and self.episode % 2 == parity for parity in (0, 1)]
        self.log.append(((before, int(action), self.time, self.state(), *flags), self.episode))
        return self.observe(), self.time, *flags, {}


class Still(Counter):
    """Only `end_episode` can part its steps."""

    def state(self):
        return 10_000 * self.limit


class SelfResetting(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {"final_obs": obs.copy()}
            obs, _ = self.env.reset()
        return obs, reward, terminated, truncated, info


class Foreign(VectorEnv):
    """Another library's vector env."""

    def __init__(self, inner):
        self.inner, self.num_envs, self.get_attr = inner, inner.num_envs, inner.get_attr
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(inner, name))

    def reset(self, **options):
        return self.inner.reset(**options)

    def step(self, actions):
        return self.inner.step(actions)


class Batched(gym.Env):
    """A simulator that is a `gymnasium.Env`."""

    __init__, reset, step = Foreign.__init__, Foreign.reset, Foreign.step


def copying(make):
    """A foreign env must protect its final observations itself."""
    return gym.wrappers.TransformObservation(make(), np.copy, None)


def make_env(kind, mode, cls=Counter):
    if kind == "single":
        return {NEXT_STEP: Autoreset, SAME_STEP: SelfResetting, DISABLED: gym.Wrapper}[mode](cls())
    makers = [partial(cls, limit) for limit in LIMITS]
    if kind in ("async", "piped"):
        return AsyncVectorEnv(makers, autoreset_mode=mode, shared_memory=kind == "async")
    if kind == "sync":
        return SyncVectorEnv(makers, autoreset_mode=mode, copy=False)
    makers = [partial(copying, make) for make in makers]
    return {"foreign": Foreign, "batched": Batched}[kind](SyncVectorEnv(makers, autoreset_mode=mode))


def make_buffer(env, backend="numba", cls=fastbuf.ReplayBuffer, **options):
    options.setdefault("num_envs", getattr(env, "num_envs", None))
    options |= {"n_step": N_STEP, "backend": backend, "output": "numpy"}
    return cls(3000, Field((1,)), Field((), "int64"), **options)


def recorded(kind, mode, backend="numba", cls=Counter, **options):
    env = make_env(kind, mode, cls)
    env = fastbuf.record(env, make_buffer(env, backend, **options), autoreset_mode=mode)
    env.reset()
    return env


def play(env, steps, action, mode=NEXT_STEP, **extras):
    count = getattr(env, "num_envs", None)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(np.full(count or (), action)[()], **extras)
        if mode is DISABLED and np.any(terminated | truncated):
            env.reset(options=count and {"reset_mask": terminated | truncated})


def assert_holds_training(env, buffer=None):
    """The buffer has the training steps and no others, and no window leaves its episode or its stretch."""
    buffer, base = env.buffer if buffer is None else buffer, env.unwrapped
    logs = [base.log] if isinstance(base, Counter) else base.get_attr("log")
    rows, windows = buffer.get(buffer.ids(), n_step=1), listed(buffer.get(buffer.ids()).steps)
    steps = list(zip(*(np.ravel(listed(getattr(rows, name))).tolist() for name in COLUMNS), strict=True))
    logs = [[(step, (episode, step[1])) for step, episode in log if step[1] != EVALUATION] for log in logs]
    assert len(steps) == sum(map(len, logs))
    for log in logs:
        own = [i for i, step in enumerate(steps) if step[0] // 10_000 == log[0][0][0] // 10_000]
        assert [steps[i] for i in own] == [step for step, _ in log]
        runs = [run for _, run in log]
        assert [windows[i] for i in own] == [runs[t : t + N_STEP].count(run) for t, run in enumerate(runs)]


def alternate(env, mode, rounds=40):
    """Train and evaluate in turn, with pauses that start and end at every point of an episode."""
    rng = np.random.default_rng(0)
    for index in range(rounds):
        play(env, rng.integers(1, 5), 1 + index % 2, mode)
        with env.paused():
            for _ in range(rng.integers(3)):
                if rng.random() < 0.3:
                    env.reset()
                play(env, rng.integers(4), EVALUATION, mode)
        if rng.random() < 0.2:
            env.reset()
    play(env, 4, 3, mode)


every_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
every_wrapper = pytest.mark.parametrize("kind", ["single", "sync", "foreign", "batched"])


@every_mode
@every_wrapper
@pytest.mark.parametrize("cls", [Counter, Still])
def test_only_training_steps_are_stored(backend, kind, mode, cls):
    env = recorded(kind, mode, backend, cls)
    alternate(env, mode)
    assert_holds_training(env)


@every_mode
@pytest.mark.parametrize("kind", ["async", "piped"])
def test_envs_in_workers(kind, mode):
    with closing(recorded(kind, mode)) as env:
        alternate(env, mode)
        assert_holds_training(env)


@every_wrapper
def test_a_paused_env_returns_what_a_bare_one_does(kind):
    env, bare = recorded(kind, SAME_STEP), make_env(kind, SAME_STEP)
    bare.reset()
    action = np.full(getattr(env, "num_envs", ()), EVALUATION)
    with env.paused():
        for _ in range(7):
            np.testing.assert_equal(env.step(action)[:4], bare.step(action)[:4])
    assert len(env.buffer) == 0


@every_wrapper
def test_extras_are_needed_only_outside(kind):
    env = recorded(kind, NEXT_STEP, extras={"log_prob": Field()})
    log_prob = np.ones(getattr(env, "num_envs", ()))
    with env.paused():
        play(env, 2, EVALUATION)
        play(env, 2, EVALUATION, log_prob=-log_prob)
    with pytest.raises(ValueError, match="log_prob: this extra is missing"):
        play(env, 1, 1)
    play(env, 4, 1, log_prob=log_prob)
    assert_holds_training(env)
    assert set(listed(held(env.buffer)["log_prob"])) == {1}


@every_wrapper
def test_an_exception_ends_the_pause(kind):
    env = recorded(kind, NEXT_STEP, cls=Still)
    play(env, 1, 1)

    def evaluate():
        with env.paused():
            play(env, 1, EVALUATION)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate()
    play(env, 5, 2)
    assert_holds_training(env)


@every_wrapper
def test_an_error_inside_a_paused_env_calls_for_a_reset(kind):
    env = recorded(kind, NEXT_STEP)
    play(env, 1, 1)
    with pytest.raises(LookupError), env.paused():
        play(env, 1, FAULT)
    with pytest.raises(ResetNeeded):
        play(env, 1, 2)
    env.reset()
    play(env, 5, 2)
    assert_holds_training(env)


@every_wrapper
def test_an_ending_inside_still_calls_for_a_reset(kind):
    env = recorded(kind, DISABLED)
    with env.paused(), pytest.raises(ResetNeeded, match="after its episode ended"):
        play(env, 4, EVALUATION)
    with pytest.raises(ResetNeeded, match="after its episode ended"):
        play(env, 1, 1)
    assert len(env.buffer) == 0


@every_wrapper
def test_only_the_outermost_block_resumes(kind):
    env = recorded(kind, NEXT_STEP)
    play(env, 1, 1)
    with env.paused():
        with env.paused():
            play(env, 2, EVALUATION)
        play(env, 2, EVALUATION)
    play(env, 5, 2)
    assert_holds_training(env)


@pytest.mark.parametrize("kind", ["single", "sync"])
def test_a_recorder_further_in_pauses_too(kind):
    inner = recorded(kind, NEXT_STEP, cls=Still)
    env = fastbuf.record(inner, make_buffer(inner))
    env.reset()
    alternate(env, NEXT_STEP, rounds=10)
    assert_holds_training(env)
    assert_holds_training(inner)


@every_wrapper
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_made_inside_records(kind, clone):
    env = recorded(kind, NEXT_STEP, cls=Still)
    play(env, 1, 1)
    with env.paused():
        play(env, 1, EVALUATION)
        twin = clone(env)
        play(env, 2, EVALUATION)
    for each in (env, twin):
        play(each, 5, 2)
        assert_holds_training(each)


@contextmanager
def inbox_writer(env, envs):
    buffer = make_buffer(env)
    with Inbox(buffer) as inbox:
        yield buffer, inbox.writer(envs)
        inbox.drain()


@contextmanager
def ray_writer(env, envs):
    buffer = make_buffer(env, cls=LocalBuffer, num_envs=len(LIMITS), shards=2)
    with buffer.writer(envs, chunk_size=7) as writer:
        yield buffer, writer


@every_wrapper
@pytest.mark.parametrize("sink", [inbox_writer, ray_writer])
def test_writers(kind, sink):
    base = make_env(kind, NEXT_STEP, Still)
    with sink(base, 0 if kind == "single" else range(len(LIMITS))) as (buffer, writer):
        env = fastbuf.record(base, writer, autoreset_mode=NEXT_STEP)
        env.reset()
        alternate(env, NEXT_STEP, rounds=10)
    assert_holds_training(env, buffer)


def test_a_pause_ends_only_the_episodes_of_its_own_writer():
    buffer = make_buffer(make_env("sync", NEXT_STEP))
    with Inbox(buffer) as inbox:
        envs = [fastbuf.record(Still(5 + i), inbox.writer(i)) for i in range(2)]
        for env in envs:
            env.reset()
            play(env, 1, 1)
        with envs[0].paused():
            play(envs[1], 1, 1)
        play(envs[0], 1, 1)
        inbox.drain()
    rows = held(buffer)
    assert listed(rows["steps"][rows["obs"][:, 0] == 50_000]) == [1, 1]
    assert listed(rows["steps"][rows["obs"][:, 0] == 60_000]) == [2, 1]


# Simulators with tensors


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.cuda)])
def tensors(request, torch):
    """A backend, and a function that makes its tensors from NumPy's arrays."""
    move = request.getfixturevalue("to_cuda") if request.param == "cuda" else lambda tensor: tensor
    return "cupy" if request.param == "cuda" else "numba", lambda a: move(torch.from_numpy(np.array(a)))


def run_simulator(base, backend, mode=None):
    """Return the stored steps and the logged ones outside the pauses, both sorted."""
    buffer = fastbuf.ReplayBuffer.from_env(base, 200, backend=backend, output="numpy")
    env, expected = fastbuf.record(base, buffer, autoreset_mode=mode), []
    env.reset()

    def steps(count):
        for log in base.log:
            log.clear()
        for _ in range(count):
            env.step(base.send(np.zeros((base.num_envs, 1), np.float32)))
        return [step for log in base.log for step in log]

    for length in (2, 1, 4, 3):
        with env.paused():
            steps(length)
        expected += steps(3)
    rows = held(buffer)
    columns = rows["obs"]["critic"], rows["next_obs"]["critic"], rows["terminated"], rows["truncated"]
    return sorted(zip(*map(listed, columns), strict=True)), sorted(expected)


@pytest.mark.parametrize("name", ["isaac", "maniskill", "late"])
def test_simulators(tensors, name):
    from simulators import Isaac, Late, ManiSkillVector, Task

    backend, send = tensors
    base = {"isaac": Isaac(send), "maniskill": ManiSkillVector(Task(send)), "late": Late(send)}[name]
    stored, expected = run_simulator(base, backend, NEXT_STEP if name == "late" else None)
    assert stored == expected


def test_a_mask_of_final_observations_from_inside_is_not_believed_afterwards(tensors):
    from simulators import Isaac

    class Masked(Isaac):
        def restart(self, envs):
            if isinstance(envs, np.ndarray) and envs.any():
                self.extras["_final_obs"] = self.send(envs)
            super().restart(envs)

    backend, send = tensors
    stored, expected = run_simulator(Masked(send, limits=(2, 7, 7)), backend)
    assert stored == expected


def test_a_simulator_without_final_observations(tensors):
    from simulators import Isaac

    backend, send = tensors
    with pytest.warns(BufferWarning, match="no final observation"):
        stored, expected = run_simulator(Isaac(send, None, falls=(0, 0, 0)), backend)
    assert stored == [step for step in expected if not step[3]]
