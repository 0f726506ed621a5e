"""Time the CuPy backend against a hand-written torch ring and TorchRL, all with their rows on the GPU.

    .ci/gpu benchmark                                           # needs about 20 GB on the device
    pytest benchmarks/test_gpu.py --device cpu --scale 0.02     # only checks this code, on the Numba backend

Calls are queued as in a training loop, and the clock stops when the device has finished them all. A captured
contender replays a graph of an episode's worth of calls, so the graph's own launch hardly counts, as inside a
captured update. The compiled ring is captured too. So is the copy, which moves as many bytes as the batch has
from one place after another in as much memory as fastbuf holds.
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
from .data import ALPHA, BETA, Setup, humanoid_terms, leaves, map_leaves, single_steps
from .on_device import CONTENDERS, NAMES, Fastbuf, Torch, TorchRL, captured
from .timing import CLOCK, Job, take_turns


class Work(NamedTuple):
    title: str
    setup: Setup
    calls: Callable  # (full buffer, set-up, device, size) -> a function, and an episode's worth of its inputs
    size: int = 256
    goals: tuple = (None, None)  # times as fast as the torch ring: eager, and captured
    copies: float | None = None  # the most time, captured, in copies of the batch's bytes
    limit: float | None = None  # the most seconds, captured, on an H100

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
ROBOT = SMALL.but(obs_space={"actor": Field((103,)), "critic": Field((216,))}, action_space=Field((29,)))
# The peers hold eight frames a step.
ATARI = Setup(Field((4, 84, 84), "uint8"), Field((6,)), 2**16, 64, episode_length=128, frame_stack=4)
CAMERA = Setup(Field((128, 128, 3), "uint8"), Field((6,)), 2**15, 64, episode_length=64)
HUMANOID = Setup(
    {"actor": Field((480,)), "critic": Field((495,))}, Field((29,)), 2**18, 4096, 32, humanoid_terms()
)
HALVED = HUMANOID.but(store_as="float16")

WORKS = {
    "add": Work("add, 4,096 envs", SMALL, add, goals=(1, 1.5)),
    "uniform_256": Work("sample 256", SMALL, sample, goals=(2, 1.5)),
    "uniform_32768": Work("sample 32,768", SMALL, sample, 32_768, goals=(2, 1.5)),
    "three_step_256": Work("sample 256, 3-step", THREE_STEP, sample, goals=(2, 1.5)),
    "three_step_32768": Work("sample 32,768, 3-step", THREE_STEP, sample, 32_768, goals=(2, 1.5)),
    "prioritized_256": Work(
        "prioritized sample + update 256", PRIORITIZED, prioritized, goals=(3, 3), limit=25e-6
    ),
    "robot": Work("sample 32,768 of 103 + 216 + 29 floats", ROBOT, sample, 32_768, copies=1.3),
    "atari": Work("sample 256 Atari stacks", ATARI, sample, copies=1.3),
    "camera": Work(
        "sample 512 images of 128 \N{MULTIPLICATION SIGN} 128 \N{MULTIPLICATION SIGN} 3",
        CAMERA,
        sample,
        512,
        copies=1.3,
    ),
    "terms_add": Work("add, 4,096 envs, 480 + 495 floats in terms", HUMANOID, add, goals=(1, 1)),
    "terms": Work("sample 32,768 of those", HUMANOID, sample, 32_768, goals=(1.5, 1.5)),
    "halved_add": Work("add, 4,096 envs, those terms as float16", HALVED, add, goals=(1, 1)),
    "halved": Work("sample 32,768 of those as float16", HALVED, sample, 32_768, goals=(1.5, 1.5)),
    "from_host": Work("add, 4,096 envs, from NumPy", SMALL, partial(add, from_host=True)),
}


def check(work, device, result):
    assert all(tensor.device.type == device.type for value in result for tensor in leaves(value))
    result = [map_leaves(lambda tensor: tensor.cpu(), value) for value in result]
    # The reference knows nothing of the ring's end, where fastbuf's returns are shorter.
    cut = (work.setup.n_step - 1) / work.setup.length
    check_batch(work.setup, result[:5], work.size, share=max(0, 1 - 6 * cut))
    for weight in result[5:]:
        assert weight.shape == (work.size,)
        assert ((weight > 0) & (weight <= 1.001)).all()


def job_of(work, contender, buffer, device):
    """The calls to time, and a check of what the last of them gives, or else of what they have stored."""
    call, inputs = work.calls(buffer, work.setup, device, work.size)
    if not contender.captured:
        return Job(
            call, cycle(inputs), lambda: check(work, device, call(inputs[0]) or buffer.sample(work.size))
        )
    buffer.prepare_capture(adds=work.calls is add)
    if contender.compiled:
        torch.compiler.reset()  # or it would take each work's shapes for dynamic ones
        call = torch.compile(call, fullgraph=True, dynamic=False)

    def episode():
        for argument in inputs:
            result = call(argument)
        return result

    graph, result = captured(episode)
    # The check holds the inputs, which the graph knows only by their addresses.
    return Job(
        type(graph).replay,
        repeat(graph),
        lambda _=inputs: check(work, device, result or buffer.sample(work.size)),
    )


def copy_job(work, buffer, device):
    """One plain copy of a batch's bytes for each call. Its sources are as cold as the rows."""
    call, inputs = work.calls(buffer, work.setup, device, work.size)
    size = sum(leaf.nbytes for value in call(inputs[0]) or inputs[0] for leaf in leaves(value))
    count = max(min(buffer.nbytes // size, len(inputs)), 1)
    sources = torch.randint(256, (count, size), dtype=torch.uint8, device=device).unbind()

    def episode():
        for source, _ in zip(cycle(sources), inputs):
            result = source.clone()
        return result

    return Job(torch.cuda.CUDAGraph.replay, repeat(captured(episode)[0]), lambda: sources)


def is_real(device):
    return device.type == "cuda" and "emulated" not in sys.modules["cupy"].__version__


def refuse_if_unable(work, contender, device):
    if contender.captured and device.type != "cuda":
        raise Unavailable("graphs need a GPU")
    if contender.captured and work is WORKS["from_host"]:
        raise Unavailable("a graph takes nothing from the host")
    if (contender.compiled or contender.make is TorchRL) and device.type == "cuda" and not is_real(device):
        raise Unavailable("the emulator cannot run it")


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
    """Time a work once, with its contenders in turns. Each gets its seconds a call and bytes, or why not."""
    option = request.config.getoption
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    chosen = (option("contenders") or ",".join([*CONTENDERS, "copy"])).split(",")

    @cache
    def of(name):
        work = WORKS[name].scaled(option("scale"))
        steps, jobs, buffers, absent = steps_on(device, work.setup), {}, {}, {}
        for key, contender in (CONTENDERS | {"copy": CONTENDERS["fastbuf captured"]}).items():
            try:
                if key not in chosen:
                    raise Unavailable("it is not among --contenders")
                refuse_if_unable(WORKS[name], contender, device)
                buffer = contender.make(work.setup, device)
                for time in range(work.setup.length):
                    buffer.add(steps[time % len(steps)])
                if key == "copy":
                    jobs[key] = copy_job(work, buffer, device)
                else:
                    jobs[key], buffers[key] = job_of(work, contender, buffer, device), buffer
            except Unavailable as reason:
                absent[key] = Unavailable(str(reason))  # without the traceback, which holds buffers
        seconds = take_turns({key: job._replace(wait=wait) for key, job in jobs.items()}, option("rounds"))
        for key, job in jobs.items():
            job.check()
            if key == "copy" or CONTENDERS[key].captured:
                seconds[key] = [each / len(steps) for each in seconds[key]]
        return {key: (seconds[key], buffers[key].nbytes if key in buffers else None) for key in jobs} | absent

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
@pytest.mark.parametrize("contender", [*CONTENDERS, "copy"])
@pytest.mark.parametrize("name", WORKS)
def test_on_device(benchmark, record_property, device, timings, name, contender):
    work, on_gpu, result = WORKS[name], device.type == "cuda", timings(name)[contender]
    if isinstance(result, Unavailable):
        pytest.skip(f"{contender}: {result}")
    (seconds, nbytes), cupy = result, sys.modules["cupy"] if on_gpu else None
    benchmark.group = name
    benchmark.extra_info.update(
        {key: getattr(work, key) for key in ("title", "goals", "copies", "limit")},
        nbytes=nbytes,
        device=torch.cuda.get_device_name(device) if on_gpu else "the CPU",
        cupy=cupy and cupy.__version__,
        driver=cupy and cupy.cuda.runtime.driverGetVersion(),
        real=is_real(device),
    )
    record_property(f"µs on {benchmark.extra_info['device']}", median(seconds) * 1e6)
    CLOCK.play(benchmark, seconds)
