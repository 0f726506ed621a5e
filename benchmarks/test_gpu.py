"""Time the CuPy backend against a hand-written torch buffer and TorchRL, all with their rows on the GPU.

    pytest benchmarks/test_gpu.py                               # needs about 4 GB on the device
    pytest benchmarks/test_gpu.py --device cpu --scale 0.02     # only checks this code, on the Numba backend

Calls are queued as in a training loop, and the clock stops when the device has finished them all.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, repeat
from statistics import median
from typing import NamedTuple

import pytest
import torch

from .check import check_batch
from .contenders import Unavailable
from .data import Setup, single_steps
from .on_device import CONTENDERS
from .timing import CLOCK, Job, time_in_turns
from .works import ATARI, SMALL


class Work(NamedTuple):
    setup: Setup
    job: Callable  # (full buffer, set-up, device) -> Job
    goal: float = 1  # times as fast as each peer


def steps_on(device, setup):
    return [step.map(partial(torch.as_tensor, device=device)) for step in single_steps(setup)]


def check(setup, device, batch, size):
    assert all(tensor.device.type == device.type for tensor in batch)
    check_batch(setup, [tensor.cpu() for tensor in batch], size)


def add(buffer, setup, device, from_host=False):
    steps = single_steps(setup) if from_host else steps_on(device, setup)
    return Job(buffer.add, cycle(steps), lambda: check(setup, device, buffer.sample(256), 256))


def sample(buffer, setup, device, size):
    return Job(buffer.sample, repeat(size), lambda: check(setup, device, buffer.sample(size), size))


def prioritized(buffer, setup, device, size):
    errors = torch.randn(64, size, generator=torch.Generator().manual_seed(0)).abs().to(device)

    def call(error):
        batch, weight, ids = buffer.sample_prioritized(size)
        buffer.update_priorities(ids, error)
        return batch, weight

    def check_call():
        batch, weight = call(errors[0])
        check(setup, device, batch, size)
        assert weight.shape == (size,)
        assert ((weight > 0) & (weight <= 1.001)).all()

    return Job(call, cycle(errors.unbind()), check_call)


MANY_ENVS = SMALL.but(capacity=2**20, num_envs=4096, episode_length=64)
PRIORITIZED = MANY_ENVS.but(prioritized=True)
IMAGES = ATARI.but(capacity=20_000, episode_length=250)  # the peers hold eight frames a step

WORKS = {
    "gpu_add_from_device": Work(MANY_ENVS, add),
    "gpu_add_from_host": Work(MANY_ENVS, partial(add, from_host=True)),
    "gpu_uniform_256": Work(MANY_ENVS, partial(sample, size=256)),
    "gpu_uniform_4096": Work(MANY_ENVS, partial(sample, size=4096)),
    "gpu_per_256": Work(PRIORITIZED, partial(prioritized, size=256), goal=3),
    "gpu_per_4096": Work(PRIORITIZED, partial(prioritized, size=4096), goal=3),
    "gpu_images_32": Work(IMAGES, partial(sample, size=32)),
    "gpu_images_256": Work(IMAGES, partial(sample, size=256)),
}


@pytest.fixture(scope="module")
def device(request):
    device = torch.device(request.config.getoption("device"))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("torch finds no GPU; --device cpu checks this benchmark's code without one")
        pytest.importorskip("cupy")
    return device


@pytest.fixture(scope="module")
def timings(request, device):
    """Time a work once, with its contenders in turns. Each gets its seconds, or an `Unavailable`."""
    option = request.config.getoption
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None

    @cache
    def of(name):
        setup = WORKS[name].setup.scaled(option("scale"))
        steps, jobs, absent = steps_on(device, setup), {}, {}
        for contender, make in CONTENDERS.items():
            try:
                buffer = make(setup, device)
            except Unavailable as reason:
                absent[contender] = Unavailable(str(reason))  # without the traceback, which holds buffers
                continue
            for time in range(-setup.length, 0):
                buffer.add(steps[time % len(steps)])
            jobs[contender] = WORKS[name].job(buffer, setup, device)._replace(wait=wait)
        seconds = time_in_turns(jobs, option("rounds"))
        for job in jobs.values():
            job.check()
        return seconds | absent

    return of


@pytest.mark.benchmark(timer=CLOCK.read)
@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", WORKS)
def test_on_device(benchmark, record_property, device, timings, name, contender):
    results = timings(name)
    if isinstance(results[contender], Unavailable):
        pytest.skip(f"{contender}: {results[contender]}")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, with Numba"
    if contender != "fastbuf":
        ratio = median(results[contender]) / median(results["fastbuf"])
        record_property(f"times fastbuf's time on {where} (GPU goal: {WORKS[name].goal} or more)", ratio)
    benchmark.group = name
    benchmark.extra_info["device"] = where
    CLOCK.play(benchmark, results[contender])
