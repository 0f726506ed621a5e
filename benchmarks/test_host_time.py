"""The time that the CuPy backend spends in Python, with CuPy's calls stubbed. It needs no GPU.

    pytest benchmarks/test_host_time.py --rounds 100

The unit is one slice assignment of a torch CPU tensor, timed in turns with the calls. A hand-written ring
pays about that for each field. Launches, events and CuPy's allocator come on top, and are not measured here.
"""

from itertools import cycle

import pytest
import torch

import fastbuf
from fastbuf import Field
from fastbuf._core import core_of

from .stubs import stubbed
from .timing import CLOCK, Job, take_turns

ENVS, BATCH_SIZE = 4096, 256
GOALS = {"add": 8, "sample": 8, "update_priorities": 4}


def new_step():
    flags = [torch.zeros(ENVS, dtype=torch.bool) for _ in range(2)]
    return torch.zeros(ENVS, 17), torch.zeros(ENVS, 6), torch.zeros(ENVS), torch.zeros(ENVS, 17), *flags


def jobs():
    options = {"num_envs": ENVS, "n_step": 3, "priority": fastbuf.Prioritized(), "backend": "cupy"}
    buffer = fastbuf.ReplayBuffer(64 * ENVS, Field((17,)), Field((6,)), **options)
    core_of(buffer).set_state(count=buffer.capacity)  # as no kernel fills it
    ring, row = torch.zeros(1000, 17), torch.zeros(1, 17)  # so small that the copy itself is free

    def assign(position):
        ring[position : position + 1] = row

    def sample(size):
        batch = buffer.sample(size)
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount

    updates = [(torch.zeros(BATCH_SIZE, dtype=torch.int64), torch.zeros(BATCH_SIZE)) for _ in range(4)]
    return {
        "unit": Job(assign, cycle(range(1000))),
        "add": Job(lambda step: buffer.add(*step), cycle([new_step() for _ in range(4)])),
        "sample": Job(sample, cycle([BATCH_SIZE])),
        "update_priorities": Job(lambda update: buffer.update_priorities(*update), cycle(updates)),
    }


@pytest.fixture(scope="module", params=[0, 0x1000], ids=["default stream", "side stream"])
def seconds(request):
    with stubbed(request.param):
        return take_turns(jobs(), request.config.getoption("rounds"))


@pytest.mark.benchmark(timer=CLOCK.read)
@pytest.mark.parametrize("call", GOALS)
def test_host_time(benchmark, request, record_property, seconds, call):
    least, unit = min(seconds[call]), min(seconds["unit"])  # other programs only ever add time
    record_property(f"units of {unit * 1e6:.2f} µs, with a goal of {GOALS[call]}", least / unit)
    CLOCK.play(benchmark, seconds[call])
    if request.config.getoption("scale") == 1:  # a smoke run has too few rounds to tell
        assert least / unit <= GOALS[call]
