"""Graphs and entity lists, against a Python list that is collated on every draw, and TorchRL's list storage.

Each buffer is full, with 100,000 transitions in episodes of 100 steps. Lists too hold each observation once.
"""

import multiprocessing
from functools import partial
from itertools import cycle, repeat
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.data import Batch, Data
from torchrl.data import ListStorage, ReplayBuffer

import fastbuf
from fastbuf.ragged import GraphInstance

from .timing import CLOCK, Job, time_in_turns

ROWS, EPISODE, SIZE, FEATURES = 100_000, 100, 256, 16
SPECS = {
    "graphs": SimpleNamespace(node_space=fastbuf.Field((FEATURES,)), edge_space=fastbuf.Field((4,))),
    "entities": fastbuf.Field((None, FEATURES)),
}


def observation(kind, random, longest=100):
    """10 to 100 entities, or so many nodes with four edges each."""
    nodes = random.random((n := random.integers(longest // 10, longest + 1), FEATURES), np.float32)
    if kind == "entities":
        return nodes
    return GraphInstance(nodes, random.random((4 * n, 4), np.float32), random.integers(n, size=(4 * n, 2)))


def episode(kind, random, longest=100):
    seen = [observation(kind, random, longest) for _ in range(EPISODE + 1)]
    action, reward = random.integers(9, size=EPISODE), random.random(EPISODE, np.float32)
    return seen, (seen[:-1], action, reward, seen[1:], np.arange(EPISODE) == EPISODE - 1)


def for_torch(value):
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return Data(*map(torch.from_numpy, (value.nodes, value.edge_links.T.copy(), value.edges)))


def collated(steps):
    """A padded batch comes with its lengths, without which it is of no use."""

    def joined(values):
        if isinstance(values[0], Data):
            return Batch.from_data_list(values)
        return pad_sequence(values, batch_first=True), torch.tensor([len(value) for value in values])

    obs, action, reward, next_obs, ended = zip(*steps, strict=True)
    return joined(obs), torch.tensor(action), torch.tensor(reward), joined(next_obs), torch.tensor(ended)


@pytest.fixture(scope="module", params=list(SPECS))
def full(request):
    kind, random, steps = request.param, np.random.default_rng(0), []
    rows = max(round(ROWS * request.config.getoption("scale")) // EPISODE, 1) * EPISODE
    buffer = fastbuf.ReplayBuffer(rows, SPECS[kind], fastbuf.Field((), "int64"))
    while len(steps) < rows:
        seen, (_, action, reward, _, ended) = _, columns = episode(kind, random)
        buffer.extend(*columns)
        seen = list(map(for_torch, seen))
        steps += zip(seen, action.tolist(), reward.tolist(), seen[1:], ended.tolist(), strict=False)
    return kind, buffer, steps


def timed(benchmark, request, record_property, jobs):
    seconds = time_in_turns(jobs, request.config.getoption("rounds"))
    for name, rounds in seconds.items():
        record_property(f"µs, {name}", np.median(rounds) * 1e6)
        record_property(f"times fastbuf's time, {name}", np.median(rounds) / np.median(seconds["fastbuf"]))
    CLOCK.play(benchmark, seconds["fastbuf"])


@pytest.mark.benchmark(group="varying", timer=CLOCK.read)
def test_sample(benchmark, request, record_property, full):
    (kind, buffer, steps), random = full, np.random.default_rng(0)
    torchrl = ReplayBuffer(storage=ListStorage(len(steps)), collate_fn=collated)
    for step in steps:
        torchrl.add(step)

    def ours(size, finish=lambda value: value):
        batch = buffer.sample(size)
        return finish(batch.obs), batch.action, batch.reward, finish(batch.next_obs), batch.terminated

    calls = {"fastbuf": ours, "TorchRL": torchrl.sample}
    calls["a list"] = lambda size: collated(
        [steps[i] for i in random.integers(len(steps), size=size).tolist()]
    )
    if kind == "entities":
        calls["fastbuf, padded"] = partial(ours, finish=fastbuf.Ragged.padded)
    timed(
        benchmark, request, record_property, {name: Job(call, repeat(SIZE)) for name, call in calls.items()}
    )

    batch = buffer.sample(SIZE)
    theirs = collated([steps[i] for i in batch.ids.tolist()])
    for own, other in ((batch.obs, theirs[0]), (batch.next_obs, theirs[3])):
        if kind == "entities":
            pairs = zip((own.padded()[0], own.lengths), other, strict=True)
        else:
            arrays = (other.x, other.edge_attr, other.edge_index, other.batch, other.ptr)
            pairs = zip((own.nodes, own.edges, own.edge_index, own.batch, own.ptr), arrays, strict=True)
        assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("kind", list(SPECS))
@pytest.mark.benchmark(group="varying", timer=CLOCK.read)
def test_add(benchmark, request, record_property, kind):
    buffer = fastbuf.ReplayBuffer(10_000, SPECS[kind], fastbuf.Field((), "int64"))
    steps = list(zip(*episode(kind, np.random.default_rng(0))[1], strict=True))
    for step in steps * (buffer.capacity // EPISODE):
        buffer.add(*step)
    timed(benchmark, request, record_property, {"fastbuf": Job(lambda step: buffer.add(*step), cycle(steps))})


@pytest.mark.parametrize("kind", list(SPECS))
@pytest.mark.parametrize(
    "longest", [[100] * 11, [100, 140, 200, 280, 400, 280, 200, 140, 100, 70, 50]], ids=["steady", "drifting"]
)
def test_memory(request, record_property, kind, longest):
    episodes = max(round(200 * request.config.getoption("scale")), 1)
    with multiprocessing.get_context("spawn").Pool(1) as fresh:  # whose allocator has nothing to reuse
        ratios = fresh.apply(memory_ratios, (kind, longest, episodes))
    for name, values in zip(("nbytes", "resident"), zip(*ratios, strict=True), strict=True):
        record_property(f"{name} over the values' bytes, least", min(values))
        record_property(f"{name} over the values' bytes, most", max(values))
    assert min(ratios)[0] > 1


def memory_ratios(kind, longest, episodes):
    """After each turn of the ring, against the bytes of the observations held, with two int32 for an edge."""
    random, action = np.random.default_rng(0), fastbuf.Field((), "int64")
    fastbuf.ReplayBuffer(EPISODE, SPECS[kind], action).extend(*episode(kind, random)[1])
    before, ratios = psutil.Process().memory_info().rss, []
    buffer = fastbuf.ReplayBuffer(episodes * EPISODE, SPECS[kind], action)
    for most in longest:
        own = 0
        for _ in range(episodes):
            seen, columns = episode(kind, random, most)
            buffer.extend(*columns)
            for value in seen:
                own += value.nbytes if kind == "entities" else sum(4 * part.size for part in value)
        ratios.append((buffer.nbytes / own, (psutil.Process().memory_info().rss - before) / own))
    return ratios
