"""A humanoid's actor and critic observations, 5 x 96 and 5 x 99 floats, against a hand-written buffer.

Buffers are full, with about 1M rows from 4,096 envs whose episodes have 500 steps. That takes 10 GB.
"""

from functools import partial
from itertools import cycle, islice, repeat

import numpy as np
import psutil
import pytest
import torch

import fastbuf

from .data import histories, humanoid_terms
from .timing import CLOCK, Job, time_in_turns

ENVS, ACTIONS, EPISODE, PERIOD = 4096, 29, 500, 8
STORED = {"fastbuf": None, "float16": "float16", "bfloat16": "bfloat16"}


def steps():
    """The arguments of `add` for a few steps, the first of which continues the last."""
    random, states = np.random.default_rng(0), {}
    for name, terms in humanoid_terms().items():
        readings = random.standard_normal((PERIOD, ENVS, sum(terms.widths)), np.float32)
        states[name] = histories(terms, readings, np.arange(PERIOD)[:, None] + np.arange(-5, 0))
    for t in range(PERIOD):
        obs, next_obs = ({name: x[at % PERIOD].copy() for name, x in states.items()} for at in (t, t + 1))
        ended = (t * ENVS + np.arange(ENVS)) % EPISODE == 0
        for leaf in next_obs.values():
            leaf[ended, -1] += 1  # so that the step after it starts from another observation
        action = random.random((ENVS, ACTIONS), np.float32)
        yield obs, action, action[:, 0].copy(), next_obs, ended


class ByHand:
    """An array for each field, and no checks. NumPy allocates them, for huge pages."""

    def __init__(self, rows, step):
        self.arrays = [np.empty((rows, *x.shape[1:]), x.dtype) for x in self.columns(*step)]
        self.tensors = list(map(torch.from_numpy, self.arrays))
        self.rows, self.position, self.random = rows, 0, np.random.default_rng(0)

    @staticmethod
    def columns(obs, action, reward, next_obs, ended):
        return *obs.values(), action, reward, *next_obs.values(), ended

    def add(self, *step, library=np):
        rows = slice(self.position, self.position + ENVS)
        for target, value in zip(
            self.arrays if library is np else self.tensors, self.columns(*step), strict=True
        ):
            target[rows] = value if library is np else torch.from_numpy(value)
        self.position = rows.stop % self.rows

    def sample(self, size, library=np):
        rows = self.random.integers(self.rows, size=size)
        if library is np:
            return [torch.from_numpy(array.take(rows, 0)) for array in self.arrays]
        return [tensor.index_select(0, torch.from_numpy(rows)) for tensor in self.tensors]


def sample(buffer, size):
    batch = buffer.sample(size)
    return ByHand.columns(batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated)


@pytest.fixture(scope="module")
def full(request):
    """The steps, each full buffer, and the resident bytes that a row of each has taken."""
    length = max(round(31 * request.config.getoption("scale")), 1) * PERIOD
    period, buffers, sizes = list(steps()), {}, {}
    obs = {name: fastbuf.Field(leaf.shape[1:]) for name, leaf in period[0][0].items()}
    make = partial(
        fastbuf.ReplayBuffer,
        observation_space=obs,
        action_space=fastbuf.Field((ACTIONS,)),
        num_envs=ENVS,
        frame_stack=humanoid_terms(),
    )
    make(ENVS).add(*period[0])  # which loads the kernels
    for name in [*STORED, "by hand"]:
        before = psutil.Process().memory_info().rss
        buffer = (
            make(length * ENVS, store_as=STORED[name]) if name in STORED else ByHand(length * ENVS, period[0])
        )
        for step in islice(cycle(period), 2 * length):
            buffer.add(*step)
        buffers[name], sizes[name] = buffer, (psutil.Process().memory_info().rss - before) / (length * ENVS)
    return period, buffers, sizes


def report(benchmark, request, record_property, jobs):
    seconds = time_in_turns(jobs, request.config.getoption("rounds"))
    medians = {name: float(np.median(rounds)) for name, rounds in seconds.items()}
    for name, median in medians.items():
        benchmark.extra_info[name] = median
        record_property(f"µs, {name}", median * 1e6)
    for name in STORED:
        record_property(
            f"times as fast as by hand, {name}", min(medians["NumPy"], medians["torch"]) / medians[name]
        )
    CLOCK.play(benchmark, seconds["fastbuf"])


def test_memory(record_property, full):
    _, buffers, sizes = full
    for name, size in sizes.items():
        record_property(f"resident bytes a row, {name}", size)
    for name in STORED:
        record_property(f"nbytes a row, {name}", buffers[name].nbytes / len(buffers[name]))
    ids = buffers["fastbuf"].ids()[::997]
    rows, batch = ids % buffers["by hand"].rows, buffers["fastbuf"].get(ids)
    for leaf, array in zip(batch.next_obs.values(), buffers["by hand"].arrays[4:6], strict=True):
        assert np.array_equal(leaf, array[rows])


@pytest.mark.parametrize("size", [256, 2048, 32_768])
@pytest.mark.benchmark(group="histories", timer=CLOCK.read)
def test_sample(benchmark, request, record_property, full, size):
    buffers = full[1]
    calls = {name: partial(sample, buffers[name]) for name in STORED}
    calls |= {"NumPy": buffers["by hand"].sample, "torch": partial(buffers["by hand"].sample, library=torch)}
    report(benchmark, request, record_property, {n: Job(call, repeat(size)) for n, call in calls.items()})


@pytest.mark.benchmark(group="histories", timer=CLOCK.read)
def test_add(benchmark, request, record_property, full):
    period, buffers, _ = full
    calls = {name: buffers[name].add for name in STORED}
    calls |= {"NumPy": buffers["by hand"].add, "torch": partial(buffers["by hand"].add, library=torch)}
    jobs = {name: Job(lambda step, add=add: add(*step), cycle(period)) for name, add in calls.items()}
    report(benchmark, request, record_property, jobs)
    assert all(buffers[name].stats()["breaks"] == 0 for name in STORED)
