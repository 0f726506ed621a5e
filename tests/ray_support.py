"""Shards without Ray, and the checks that run both on them and on real Ray."""

import pickle
from collections import deque
from itertools import count
from typing import ClassVar

import numpy as np
import pytest
from support import assert_same, host

import fastbuf
from fastbuf import Field
from fastbuf.integrations.ray import ShardedReplayBuffer, ShardLostError, ShardLostWarning, wire
from fastbuf.integrations.ray.actors import ShardHost

NUMBER = Field((), "int64")
OBS = {"pixels": Field((6, 5), "uint8"), "state": (Field((2,)), Field((), "bool"))}
# Every action names its step, so that rows can be matched without ids.
NESTED = {"extras": {"log_prob": Field(default=7)}, "frame_stack": {"pixels": 3}, "n_step": 3, "gamma": 0.5}
WRITERS = [([0], 9), ([4, 1, 2], 30), ([3], 4)]  # envs and steps. The second has envs on all three shards.


def sent(value):
    """Return what would arrive through Ray: a copy whose arrays are read-only."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


class Process:
    """A shard that works off its calls only when somebody waits for one."""

    def __init__(self, arguments):
        self.arguments, self.calls, self.results, self.log = arguments, deque(), {}, []
        self.stalled = False
        self.restart()

    def restart(self):
        self.host = ShardHost(*self.arguments)

    def work(self):
        ticket, call = self.calls.popleft()
        self.results[ticket] = sent(self.host.call(call))


class LocalRemote:
    """See `fastbuf.integrations.ray.actors.Remote`."""

    processes: ClassVar = {}
    numbers = count()

    def __init__(self, index, arguments, options):
        self.key = next(self.numbers)
        self.processes[self.key] = Process(sent(arguments))

    def send(self, method, *arguments):
        ticket = next(self.numbers)
        if process := self.processes.get(self.key):
            process.calls.append((ticket, sent(wire.encode((method, arguments)))))
            process.log.append(process.calls[-1])
        return ticket

    def receive(self, ticket, timeout):
        if not (process := self.processes.get(self.key)):
            raise ShardLostError("gone")
        if process.stalled:
            raise TimeoutError
        while ticket not in process.results:
            process.work()
        if isinstance(result := process.results.pop(ticket), Exception):
            raise result
        return wire.decode(result)

    def stop(self):
        del self.processes[self.key]


class LocalBuffer(ShardedReplayBuffer):
    _remote = LocalRemote

    def process(self, shard):
        return LocalRemote.processes[self._links.remotes[shard].key]


def nested_steps(envs, steps, seed):
    """Yield (method, keywords) for some envs: adds of every kind, endings, and resets without a flag."""
    rng, n = np.random.default_rng(seed), len(envs)

    def fresh():
        state = rng.choice(np.float32([0.0, -0.0, np.nan, 1.5]), (n, 2))
        return {
            "pixels": rng.integers(256, size=(n, 6, 5), dtype=np.uint8),
            "state": (state, rng.random(n) < 0.5),
        }

    def rows(obs, index):
        return {"pixels": obs["pixels"][index], "state": tuple(leaf[index] for leaf in obs["state"])}

    def replace(obs, index, new):
        for leaf, source in zip((obs["pixels"], *obs["state"]), (new["pixels"], *new["state"]), strict=True):
            leaf[index] = source[index]

    obs = fresh()
    for step in range(steps):
        following, shifts = fresh(), rng.random(n) < 0.9
        following["pixels"][shifts, :4] = obs["pixels"][shifts, 2:]
        some = rng.permutation(n)[: rng.integers(n + 1)] if rng.random() < 0.3 else None
        index = np.arange(n) if some is None else some
        where = rng.random(len(index)) < 0.7 if rng.random() < 0.3 else None
        values = {
            "obs": rows(obs, index),
            "next_obs": rows(following, index),
            "env_ids": some,
            "where": where,
        }
        values |= {"action": np.asarray(envs)[index] * 100_000 + step, "reward": rng.random(len(index))}
        values |= {name: rng.random(len(index)) < 0.05 for name in ("terminated", "truncated")}
        values |= {"priority": rng.normal(size=len(index)) * (1 + np.asarray(envs)[index]) ** 2}
        yield "add", values | ({"log_prob": rng.random(len(index))} if step % 2 else {})
        replace(obs, index if where is None else index[where], following)
        replace(obs, rng.random(n) < 0.05, fresh())
        if rng.random() < 0.15:
            yield "end_episode", {"env_ids": rng.integers(n, size=1) if step % 3 else None}


def feed(writer, steps, seed, prioritized=True):
    with writer:
        for method, values in nested_steps(writer.env_ids, steps, seed):
            getattr(writer, method)(**_for(values, prioritized))


def _for(values, prioritized):
    return {name: value for name, value in values.items() if prioritized or name != "priority"}


def feed_big(big, envs, steps, seed):
    """Give one buffer what `feed` gives a writer of these envs."""
    for method, values in nested_steps(envs, steps, seed):
        own = np.asarray(envs) if values["env_ids"] is None else np.asarray(envs)[values["env_ids"]]
        getattr(big, method)(**_for(values, big.priority) | {"env_ids": own})


def filled(priority, backend="numba", output="numpy", **writer_options):
    """Return three shards and one big buffer with the same steps."""
    options = {**NESTED, "num_envs": 5, "priority": priority, "seed": 0}
    buffer = LocalBuffer(1000, OBS, NUMBER, shards=3, backend=backend, output=output, **options)
    big = fastbuf.ReplayBuffer(1000, OBS, NUMBER, output="numpy", **options)
    for seed, (envs, steps) in enumerate(WRITERS):
        feed(pickle.loads(pickle.dumps(buffer.writer(envs, **writer_options))), steps, seed, priority)
        feed_big(big, envs, steps, seed)
    return buffer, big


def in_big(buffer, big, ids):
    """Return the ids that the same rows have in `big`. Padding stays -1."""
    pairs = dict(zip(ids_by_action(buffer).tolist(), ids_by_action(big).tolist(), strict=True)) | {-1: -1}
    return np.vectorize(pairs.__getitem__, [np.int64])(host(ids))


def assert_same_batch(buffer, big, batch, expected):
    batch = host(batch)
    assert_same(batch | {"ids": in_big(buffer, big, batch["ids"])}, host(expected))


def assert_windows_as(buffer, big, length, size=6000, stride=1, **options):
    """Assert that the windows, their frequencies and their weights are those of `big`."""
    options.setdefault("boundary", "inside")
    before, priority = options.get("before", 0), big.priority
    starts, own = (each.starts(length, boundary=options["boundary"], stride=stride) for each in (big, buffer))
    assert sorted(in_big(buffer, big, own)) == list(starts)
    batch = host(buffer.sample_sequences(size, length, stride=stride, beta=priority and 0.7, **options))
    drawn = in_big(buffer, big, batch["ids"][:, before])
    assert_same_batch(
        buffer,
        big,
        batch | {"weight": np.ones(size, np.float32)},
        big.get_sequences(drawn, length, **options),
    )
    masses, places = np.ones(len(starts)), starts.searchsorted(drawn)
    if priority:
        masses = (np.maximum(big.priorities(starts), priority.floor) + priority.eps) ** priority.alpha
    least = masses.min() if priority and priority.normalize == "buffer" else masses[places].min()
    np.testing.assert_allclose(batch["weight"], (least / masses[places]) ** 0.7, rtol=1e-5)
    assert fits(places, masses)
    assert fits(places[: size // 4], masses)


def ids_by_action(buffer):
    ids = host(buffer.ids())
    return ids[host(buffer.get(ids).action).argsort()]


def assert_same_rows(buffer, big):
    ours, theirs = ids_by_action(buffer), ids_by_action(big)
    for n_step in (None, 1):
        expected = host(big.get(theirs, n_step=n_step))
        assert_same(buffer.get(ours, n_step=n_step), expected | {"ids": ours})
    if big.priority:
        assert_same(buffer.priorities(ours), big.priorities(theirs))


def fits(outcomes, masses):
    """Return whether outcomes 0, 1, ... pass a chi-square test that a fair sampler fails once in 30,000."""
    counts, drawable = np.bincount(outcomes, minlength=len(masses)), masses > 0
    expected = len(outcomes) * masses[drawable] / masses.sum()
    freedom = len(expected) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 4 * np.sqrt(2 / (9 * freedom))) ** 3
    return not counts[~drawable].any() and np.sum((counts[drawable] - expected) ** 2 / expected) < limit


def assert_draws_as(buffer, big, batches=20, size=2000):
    """Assert that the rows, their frequencies and their weights are those of `big`, which holds the same."""
    ids, options = ids_by_action(big), big.priority
    rows = host(big.get(ids))
    masses, weights = np.ones(len(ids)), np.ones(len(ids), np.float32)
    if options:
        masses = (np.maximum(big.priorities(ids), options.floor) + options.eps) ** options.alpha
    drawn = []
    for _ in range(batches):
        if options:  # a batch so large that it shows the weight of nearly every row
            assert buffer.beta == big.beta
            large = big.sample(20_000)
            weights = np.full(len(ids), np.nan, np.float32)
            weights[rows["action"].searchsorted(large.action)] = large.weight
        batch = host(buffer.sample(size))
        drawn.append(places := rows["action"].searchsorted(batch["action"]))
        known = ~np.isnan(weights[places])
        ratios = batch["weight"][known] / weights[places][known]
        assert known.mean() > 0.9
        if options and options.normalize == "batch":
            assert batch["weight"].max() == 1
            ratios /= ratios[0]
        np.testing.assert_allclose(ratios, 1, rtol=1e-5)
        assert_same(batch, host(big.get(ids[places])) | {"ids": batch["ids"], "weight": batch["weight"]})
    assert fits(np.concatenate(drawn), masses)
    shards = ids_by_action(buffer) % buffer.shards  # their shares, which a test of single rows would blur
    assert fits(shards[np.concatenate(drawn)], np.bincount(shards, masses))
    for part in (slice(size // 4), slice(-size // 4, None)):
        assert fits(np.concatenate([places[part] for places in drawn]), masses)


def numbered_buffer(cls, capacity=100, **options):
    """Return two shards with an env each, whose rows have their priority as their mass."""
    defaults = {"num_envs": 2, "shards": 2, "output": "numpy", "seed": 0, "gamma": 0.5}
    defaults["priority"] = fastbuf.Prioritized(alpha=1, eps=0)
    return cls(capacity, NUMBER, NUMBER, **defaults | options)


def walk(writer, steps, **options):
    """Add the steps i -> i + 1, with action i and reward 1, and flush."""
    for i in steps:
        writer.add(i, i, 1, i + 1, False, **options)
    writer.flush()


def assert_land_on(buffer, ids, actions):
    """Assert that an update of these ids reaches the rows with these actions and no others."""
    held = buffer.ids()
    buffer.update_priorities(held, 1)
    stale = buffer.stats()["stale_updates"]
    buffer.update_priorities(ids, 9)
    assert sorted(buffer.get(held[buffer.priorities(held) == 9]).action) == list(actions)
    assert buffer.stats()["stale_updates"] == stale + len(ids) - len(actions)


def check_two_losses(buffer, lose):
    """Lose shard 0 of an empty `numbered_buffer` twice, and return every id that it gave out."""
    writer = buffer.writer(0)
    walk(buffer.writer(1), range(900, 903), priority=1)
    walk(writer, range(4), priority=1)
    buffer.save()
    walk(writer, range(4, 8), priority=1)
    old, saved = buffer.ids(), [0, 1, 2, 3, 900, 901, 902]

    for restarts in (1, 2):
        lose(0)
        # Before the learner has noticed. These rows get the local ids of those that were lost, and the first
        # has the obs that the last saved row led to.
        walk(writer, [4, *range(restarts * 100, restarts * 100 + 5)], priority=1)
        with pytest.warns(ShardLostWarning, match="Shard 0 was lost .* with the 4 rows of its last save"):
            assert buffer.stats()["restarts"] == restarts
        assert len(buffer) == 13
        assert_land_on(buffer, old, saved)
        assert buffer.get(old[2:4], n_step=3).steps.tolist() == [2, 1]
        with pytest.raises(IndexError, match=f"id {old[4]} is not held"):
            buffer.get(old)
        old = np.concatenate([old, np.setdiff1d(buffer.ids(), old)])
    assert len(old) == 11 + 2 * 6
    return old


def check_resumed(buffer, old, saved):
    """Assert that of the `old` ids, only those of the `saved` rows reach a buffer that was just loaded."""
    for env in range(2):
        walk(buffer.writer(env), range(500, 520), priority=1)
    assert_land_on(buffer, old, saved)
    return np.union1d(old, buffer.ids())
