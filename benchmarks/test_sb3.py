"""Time and weigh `fastbuf.integrations.sb3.ReplayBuffer` against SB3's own buffers, through the same calls.

pytest benchmarks/test_sb3.py

Steps come from real envs, in the form in which an algorithm passes them. Each case first checks that both
buffers return the same samples.
"""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import cycle, islice, repeat
from statistics import median
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from fastbuf.integrations.sb3 import ReplayBuffer

from .fresh import _resident_bytes
from .timing import CLOCK, Job, time_in_turns

pytestmark = pytest.mark.benchmark(group="sb3", timer=CLOCK.read)


class Case(NamedTuple):
    env: str
    n_envs: int
    capacity: int
    batch_size: int
    n_steps: int = 1


CASES = {
    "pong": Case("pong", 1, 15_000, 32),
    "pong_4_envs_3_steps": Case("pong", 4, 15_000, 32, 3),
    "pendulum": Case("pendulum", 1, 100_000, 256),
    "pendulum_16_envs_3_steps": Case("pendulum", 16, 500_000, 256, 3),
}
RECORDED = 1_000  # steps of each env, which are then repeated. An episode of Pong is about as long.


def pong():
    """Frames of (84, 84, 1), as SB3's AtariWrapper gives them. That needs OpenCV to choose the pixels."""
    gym.register_envs(pytest.importorskip("ale_py"))
    rows, columns = np.ix_(np.arange(84) * 210 // 84, np.arange(84) * 160 // 84)
    space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8)
    env = gym.make("ALE/Pong-v5", obs_type="grayscale")
    return gym.wrappers.TransformObservation(env, lambda frame: frame[rows, columns, None], space)


@cache
def recording(name, n_envs):
    """The spaces, and the arguments of `add` for each step."""
    if name == "pong":
        env = VecTransposeImage(VecFrameStack(DummyVecEnv([pong] * n_envs), 4))
    else:
        env = DummyVecEnv([partial(gym.make, "Pendulum-v1")] * n_envs)
    env.seed(0), env.action_space.seed(0)
    obs, steps = env.reset(), []
    for _ in range(RECORDED):
        action = np.array([env.action_space.sample() for _ in range(n_envs)])
        new_obs, reward, done, infos = env.step(action)
        next_obs = copy.deepcopy(new_obs)  # which keeps the strides of a transposed image
        for index in np.flatnonzero(done):
            next_obs[index] = infos[index].pop("terminal_observation")
        steps.append((obs, next_obs, action, reward, done, infos))
        obs = new_obs
    steps[-1][4][:] = True  # so that starting again is a flagged reset
    return env.observation_space, env.action_space, steps


def contenders(case):
    """Constructors, with fastbuf's first."""
    ours = partial(ReplayBuffer, n_steps=case.n_steps, frame_stack=4 if case.env == "pong" else None)
    if case.n_steps > 1:
        return {"fastbuf": ours, "SB3": partial(buffers.NStepReplayBuffer, n_steps=case.n_steps)}
    lean = partial(buffers.ReplayBuffer, optimize_memory_usage=True, handle_timeout_termination=False)
    return {"fastbuf": ours, "SB3": buffers.ReplayBuffer, "SB3 with optimize_memory_usage": lean}


def full_buffer(make, case, recorded):
    """A buffer, and the steps that continue it."""
    *spaces, steps = recorded
    buffer, steps = make(case.capacity, *spaces, "cpu", n_envs=case.n_envs), cycle(steps)
    for step in islice(steps, buffer.buffer_size):
        buffer.add(*step)
    assert buffer.full
    return buffer, steps


def check_same_samples(ours, theirs):
    positions, both = np.random.default_rng(0).integers(ours.size(), size=256), []
    for buffer in (ours, theirs):
        np.random.seed(0)  # noqa: NPY002 (picks the envs)
        both.append(buffer._get_samples(positions))
    torch.testing.assert_close(*both)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    case = CASES[request.param]
    return case._replace(capacity=max(round(case.capacity * request.config.getoption("scale")), 1_000))


@pytest.fixture(scope="module")
def filled(case):
    recorded = recording(case.env, case.n_envs)
    full = {name: full_buffer(make, case, recorded) for name, make in contenders(case).items()}
    check_same_samples(full["fastbuf"][0], full["SB3"][0])
    return full


@pytest.mark.parametrize("call", ["sample", "add"])
def test_time(benchmark, request, record_property, case, filled, call):
    jobs = {
        name: Job(buffer.sample, repeat(case.batch_size))
        if call == "sample"
        else Job(lambda step, add=buffer.add: add(*step), steps)
        for name, (buffer, steps) in filled.items()
    }
    seconds = time_in_turns(jobs, request.config.getoption("rounds"))
    CLOCK.play(benchmark, seconds["fastbuf"])
    report(record_property, "µs", {name: 1e6 * median(each) for name, each in seconds.items()})


def test_memory(record_property, case):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # saves seconds for each process
    recorded, sizes = pickle.dumps(recording(case.env, case.n_envs)), {}
    for name, make in contenders(case).items():
        with ProcessPoolExecutor(1, context) as process:
            sizes[name] = process.submit(weigh, make, case, recorded).result()
    report(record_property, "resident bytes a step", sizes)


def weigh(make, case, recorded):
    recorded = pickle.loads(recorded)
    full_buffer(make, case._replace(capacity=100), recorded)  # imports and compiled code are not counted
    before = _resident_bytes()
    buffer, _ = full_buffer(make, case, recorded)
    return (_resident_bytes() - before) / (buffer.size() * case.n_envs)


def report(record_property, unit, figures):
    for name, value in figures.items():
        ratio = "" if name == "fastbuf" else f" ({value / figures['fastbuf']:.2f} times fastbuf's)"
        record_property(f"{unit}, {name}{ratio}", value)
