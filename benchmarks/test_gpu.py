"""Time the CuPy backend against a hand-written torch ring and TorchRL, all with their rows on the GPU.

    .ci/gpu benchmark                                           # needs about 4 GB on the device
    pytest benchmarks/test_gpu.py --device cpu --scale 0.02     # only checks this code, on the Numba backend

Calls are queued as in a training loop, and the clock stops when the device has finished them all. A captured
work replays a graph of an episode's worth of calls, so the graph's own launch hardly counts, as inside a
captured update.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, repeat
from statistics import median
from typing import NamedTuple

import pytest
import torch

from fastbuf import Field

from .check import check_batch
from .contenders import Unavailable
from .data import ALPHA, BETA, Setup, single_steps
from .on_device import CONTENDERS, NAMES, Fastbuf, Torch, captured
from .timing import CLOCK, Job, take_turns


class Work(NamedTuple):
    title: str
    setup: Setup
    calls: Callable  # (full buffer, set-up, device, size) -> a function, and an episode's worth of its inputs
    size: int = 256
    goal: float | None = None  # times as fast as the torch ring
    captured: bool = False
    limit: float | None = None  # seconds, on an H100

    def scaled(self, scale):
        """With fewer envs, steps and draws, for a smoke run."""
        setup = self.setup
        envs, period = (max(round(count * scale), 4) for count in (setup.num_envs, setup.episode_length))
        length = setup.length // setup.episode_length * period
        setup = setup.but(capacity=envs * length, num_envs=envs, episode_length=period)
        return self._replace(setup=setup, size=max(round(self.size * scale), 8))


def steps_on(device, setup):
    return [step.map(partial(torch.as_tensor, device=device)) for step in single_steps(setup)]


def add(buffer, setup, device, size, from_host=False):
    return buffer.add, single_steps(setup) if from_host else steps_on(device, setup)


def sample(buffer, setup, device, size):
    return buffer.sample, [size] * setup.episode_length


def prioritized(buffer, setup, device, size):
    errors = torch.randn(setup.episode_length, size, generator=torch.Generator().manual_seed(0)).abs()

    def call(error):
        batch, weight, ids = buffer.sample_prioritized(size)
        buffer.update_priorities(ids, error)
        return (*batch, weight)

    return call, errors.to(device).unbind()


SMALL = Setup(Field((17,)), Field((6,)), 2**20, 4096, episode_length=64)  # HalfCheetah
THREE_STEP, PRIORITIZED = SMALL.but(n_step=3), SMALL.but(prioritized=True)
# The peers hold eight frames a step.
IMAGES = Setup(Field((4, 84, 84), "uint8"), Field((6,)), 20_000, 8, episode_length=250, frame_stack=4)

EAGER = {
    "add": Work("add, 4,096 envs", SMALL, add, goal=1),
    "uniform_32768": Work("sample 32,768", SMALL, sample, 32_768, goal=2),
    "three_step_32768": Work("sample 32,768, 3-step", THREE_STEP, sample, 32_768, goal=2),
    "prioritized_256": Work("prioritized sample + update 256", PRIORITIZED, prioritized, goal=3),
}
WORKS = {
    **EAGER,
    **{
        f"captured_{name}": work._replace(captured=True, limit=25e-6 if work.setup.prioritized else None)
        for name, work in EAGER.items()
    },
    "from_host": Work("add, 4,096 envs, from NumPy", SMALL, partial(add, from_host=True)),
    "uniform_256": Work("sample 256", SMALL, sample),
    "prioritized_4096": Work("prioritized sample + update 4,096", PRIORITIZED, prioritized, 4096),
    "images_32": Work("sample 32 Atari stacks", IMAGES, sample, 32),
    "images_256": Work("sample 256 Atari stacks", IMAGES, sample),
}


def check(work, device, result):
    assert all(tensor.device.type == device.type for tensor in result)
    result = [tensor.cpu() for tensor in result]
    # The reference knows nothing of the ring's end, where fastbuf's returns are shorter.
    cut = (work.setup.n_step - 1) / work.setup.length
    check_batch(work.setup, result[:5], work.size, share=max(0, 1 - 6 * cut))
    for weight in result[5:]:
        assert weight.shape == (work.size,)
        assert ((weight > 0) & (weight <= 1.001)).all()


def job_of(work, buffer, device):
    """The calls to time, and a check of what the last of them gives, or else of what they have stored."""
    call, inputs = work.calls(buffer, work.setup, device, work.size)
    if not work.captured:
        return Job(
            call, cycle(inputs), lambda: check(work, device, call(inputs[0]) or buffer.sample(work.size))
        )

    def episode():
        for argument in inputs:
            result = call(argument)
        return result

    buffer.prepare_capture()
    graph, result = captured(episode)
    # The check holds the inputs, which the graph knows only by their addresses.
    return Job(
        type(graph).replay,
        repeat(graph),
        lambda _=inputs: check(work, device, result or buffer.sample(work.size)),
    )


@pytest.fixture(scope="module")
def device(request):
    device = torch.device(request.config.getoption("device"))
    if device.type == "cpu":
        yield device
        return
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU; --device cpu checks this benchmark's code without one")
    with pytest.importorskip("cupy").cuda.Device(device.index or 0):  # torch's too, for streams and graphs
        yield device


@pytest.fixture(scope="module")
def timings(request, device):
    """Time a work once, with its contenders in turns. Each gets its seconds a call, or an `Unavailable`."""
    option = request.config.getoption
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    @cache
    def of(name):
        work = WORKS[name].scaled(option("scale"))
        steps, jobs, absent = steps_on(device, work.setup), {}, {}
        for contender, make in CONTENDERS.items():
            try:
                buffer = make(work.setup, device)
                for time in range(work.setup.length):
                    buffer.add(steps[time % len(steps)])
                jobs[contender] = job_of(work, buffer, device)._replace(wait=wait)
            except Unavailable as reason:
                absent[contender] = Unavailable(str(reason))  # without the traceback, which holds buffers
        seconds = take_turns(jobs, option("rounds"))
        for job in jobs.values():
            job.check()
        calls = len(steps) if work.captured else 1
        return {contender: [each / calls for each in seconds[contender]] for contender in jobs} | absent

    return of


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("n_step", [1, 3])
def test_the_torch_ring_gives_what_fastbuf_gives(device, n_step, in_graph):
    if in_graph and device.type == "cpu":
        pytest.skip("graphs need a GPU")
    setup = SMALL.but(capacity=6 * 12, num_envs=6, episode_length=5, n_step=n_step, prioritized=True)
    ours, ring, steps = Fastbuf(setup, device), Torch(setup, device), steps_on(device, setup)

    def episode():
        for step in steps:
            ours.add(step)
            ring.add(step)

    episode()
    repeated = episode
    if in_graph:
        ours.prepare_capture()
        ring.prepare_capture()
        repeated = captured(episode)[0].replay
    for _ in range(3):  # round the ring
        repeated()

    added = ours.buffer.stats()["added"]
    ids = torch.arange(added - setup.capacity, added - (n_step - 1) * setup.num_envs, device=device)
    rows, batch = ids % setup.capacity, ours.buffer.get(ids)
    for name, values in zip(NAMES, ring.read(rows), strict=True):
        torch.testing.assert_close(values.cpu(), batch[name].cpu())

    errors = torch.zeros(len(ids), device=device)
    errors[3], errors[7] = -1e6, 9e6  # so that other rows are hardly ever drawn
    ring.update_priorities(torch.arange(setup.capacity, device=device), errors[0].expand(setup.capacity))
    ring.update_priorities(rows, errors)
    _, weight, drawn = ring.sample_prioritized(2000)
    large = (drawn == rows[7]).cpu()
    assert large.float().mean().item() == pytest.approx(9**ALPHA / (1 + 9**ALPHA), abs=0.05)
    ratio = weight.cpu()[large][0] / weight.cpu()[(drawn == rows[3]).cpu()][0]
    assert ratio.item() == pytest.approx(9 ** (-ALPHA * BETA), rel=1e-4)


@pytest.mark.benchmark(timer=CLOCK.read)
@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", WORKS)
def test_on_device(benchmark, record_property, device, timings, name, contender):
    work, on_gpu = WORKS[name], device.type == "cuda"
    if work.captured and not on_gpu:
        pytest.skip("graphs need a GPU")
    results = timings(name)
    if isinstance(results[contender], Unavailable):
        pytest.skip(f"{contender}: {results[contender]}")
    cupy = sys.modules["cupy"] if on_gpu else None
    benchmark.group = name
    benchmark.extra_info.update(
        {key: getattr(work, key) for key in ("title", "captured", "goal", "limit")},
        device=torch.cuda.get_device_name(device) if on_gpu else "the CPU",
        cupy=cupy and cupy.__version__,
        driver=cupy and cupy.cuda.runtime.driverGetVersion(),
        real=on_gpu and "emulated" not in cupy.__version__,
    )
    if contender == "fastbuf":
        record_property(f"µs on {benchmark.extra_info['device']}", median(results[contender]) * 1e6)
    else:
        record_property("times fastbuf's time", median(results[contender]) / median(results["fastbuf"]))
    CLOCK.play(benchmark, results[contender])
