"""Time `fastbuf.classic` against hand-written buffers, at 1M rows of 17 + 6 floats and batches of 256."""

from itertools import cycle, repeat

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from fastbuf import classic

from . import handwritten
from .timing import CLOCK, Job, time_in_turns

OBS, ACTION, BATCH, EPISODE = 17, 6, 256, 1000
SPACES = Box(-1, 1, (OBS,)), Box(-1, 1, (ACTION,))
LIBRARIES = {"NumPy": np, "torch": torch}
WIDTHS = {"state": OBS, "action": ACTION, "reward": 1, "next_state": OBS, "done": 1}


def episode(order, library=np):
    """The arguments of one episode's adds. The torch buffers get tensors, which is their quickest."""
    random = np.random.default_rng(0)
    states, actions = (library.asarray(random.random((EPISODE + 1, n), np.float32)) for n in (OBS, ACTION))
    columns = {"state": states[:-1], "action": actions[:-1], "next_state": states[1:]}
    columns |= {"reward": [0.5] * EPISODE, "done": [False] * (EPISODE - 1) + [True]}
    return list(zip(*(columns[name] for name in order.split()), strict=True))


def filled(buffer, add, order, rows):
    """Fill a buffer, and return the job of adding to it."""
    add = getattr(buffer, add)
    steps = episode(order, getattr(buffer, "library", np))
    if isinstance(buffer, handwritten.Ring):
        for number, column in enumerate(buffer.columns):
            values = np.array([np.asarray(step[number]) for step in steps], np.float32)
            column[:] = buffer.library.asarray(np.resize(values, column.shape))
        buffer.size = rows
    else:
        for _ in range(rows // EPISODE):
            for step in steps:
                add(*step)
    return Job(lambda step: add(*step), cycle(steps))


def plain(kind, order, rows, *options, libraries=LIBRARIES):
    widths = [WIDTHS[name] for name in order.split()]
    return {name: kind(LIBRARIES[name], rows, widths, *options) for name in libraries}


def replay_memory(rows):
    order = "state action reward next_state done"
    ours = classic.ReplayMemory(OBS, ACTION, rows, "cpu"), "append", lambda b: b.sample(BATCH)
    return order, ours, (plain(handwritten.Transitions, order, rows), "add", ours[2])


def diffusion_memory(rows):
    def improve(buffer):
        _, actions, indices = buffer.sample(BATCH)
        buffer.replace(indices, actions)

    ours = classic.DiffusionMemory(OBS, ACTION, rows, "cpu"), "append", improve
    return "state action", ours, (plain(handwritten.Pairs, "state action", rows), "append", improve)


def replay_buffer(rows):
    order = "state action reward done next_state"
    ours = classic.ReplayBuffer(*SPACES, rows), "add", lambda b: b.sample(BATCH)
    others = plain(handwritten.Transitions, order, rows)
    return order, ours, (others, "add", lambda b: b.sample_with_weights(BATCH))


def prioritized_replay_buffer(rows):
    order, errors = "state action reward done next_state", torch.rand(BATCH) + 0.1

    def learn(buffer):
        buffer.update_priorities(buffer.sample(BATCH)[5], errors)

    ours = classic.PrioritizedReplayBuffer(*SPACES, rows, 0.6, 0.4, 0.0), "add", learn
    others = plain(handwritten.Prioritized, order, rows, 0.6, 0.4)
    others["NumPy's choice"] = handwritten.UsualPrioritized(np, rows, [OBS, ACTION, 1, 1, OBS], 0.6, 0.4)
    return order, ours, (others, "add", learn)


def replay_mem(rows):
    ours = classic.ReplayMem(OBS, ACTION, rows), "add_sample", lambda b: b.get_batch(BATCH)
    return "state action reward done", ours, ({"NumPy": handwritten.Steps(rows, (OBS, ACTION))}, *ours[1:])


TRANSITION = "state action next_state reward done"


def transition_memory(rows):
    ours = classic.TransitionMemory(OBS, ACTION, rows), "add_transition", lambda b: b.sample(BATCH)
    return TRANSITION, ours, (plain(handwritten.Transitions, TRANSITION, rows), "add", ours[2])


def jax_replay_memory(rows):
    jax = pytest.importorskip("jax")
    keys = cycle(list(jax.random.split(jax.random.key(0), 1000)))

    def ready(arrays):
        return [array.block_until_ready() for array in arrays]

    ours = (
        classic.JaxReplayMemory(OBS, ACTION, rows),
        "add_transition",
        lambda b: ready(b.sample(BATCH, next(keys))),
    )
    others = plain(handwritten.Transitions, TRANSITION, rows, libraries=["NumPy"])
    return TRANSITION, ours, (others, "add", lambda b: ready(b.sample_by_key(BATCH, next(keys))))


def sequential_memory(rows):
    ours = classic.SequentialMemory(OBS, ACTION, rows), "add_transition", lambda b: b.sample(32, 16)
    others = plain(handwritten.Transitions, TRANSITION, rows)
    return TRANSITION, ours, (others, "add", lambda b: b.sample_windows(32, 16))


CLASSES = [
    replay_memory,
    diffusion_memory,
    replay_buffer,
    prioritized_replay_buffer,
    replay_mem,
    transition_memory,
    jax_replay_memory,
    sequential_memory,
]


@pytest.mark.parametrize("make", CLASSES)
@pytest.mark.benchmark(group="classic", timer=CLOCK.read)
def test_classic(benchmark, request, record_property, make):
    rows = max(1, round(1000 * request.config.getoption("scale"))) * EPISODE
    order, ours, (others, *calls) = make(rows)
    contenders = {"fastbuf": ours} | {name: (buffer, *calls) for name, buffer in others.items()}
    adds = {name: filled(buffer, add, order, rows) for name, (buffer, add, _) in contenders.items()}
    samples = {name: Job(sample, repeat(buffer)) for name, (buffer, _, sample) in contenders.items()}
    for call, jobs in (("sample", samples), ("add", adds)):
        seconds = time_in_turns(jobs, request.config.getoption("rounds"))
        medians = {name: float(np.median(rounds)) for name, rounds in seconds.items()}
        benchmark.extra_info[call] = medians
        for name in others:
            ratio = medians[name] / medians["fastbuf"]
            record_property(f"times as fast as {name} at {call} ({medians['fastbuf'] * 1e6:.2f} µs)", ratio)
        if call == "sample":
            CLOCK.play(benchmark, seconds["fastbuf"])
    assert len(ours[0]) == rows
