"""The throughput of `ShardedReplayBuffer`, and the processor time that each party spends.

    pytest benchmarks/test_ray.py

The test runs this file as a script through tests/ray_launcher.py, which starts Ray with no network.
"""

import json
import runpy
import sys
from itertools import cycle
from pathlib import Path
from time import perf_counter, process_time, sleep, time

import numpy as np
import pytest

import fastbuf
from fastbuf import Field
from fastbuf.integrations.ray import ShardedReplayBuffer

LAUNCHER = Path(__file__).parents[1] / "tests" / "ray_launcher.py"
ENVS = 8  # of a writer
SECONDS = 2.0  # for each measurement
KINDS = {
    "vector": (200_000, Field((17,)), Field((6,)), {}),
    "atari": (40_000, Field((4, 84, 84), "uint8"), Field((), "int64"), {"frame_stack": 4}),
}
RUNS = [("vector", 1, [512]), ("vector", 2, [512]), ("vector", 4, [512]), ("atari", 2, [32, 512])]


def steps_of(kind):
    """Endless steps of ENVS envs, in episodes of 200."""
    rng = np.random.default_rng(0)
    if kind == "atari":
        frames = rng.integers(256, size=(ENVS, 204, 84, 84), dtype=np.uint8)
        obs, action = [frames[:, t : t + 4].copy() for t in range(201)], np.zeros(ENVS, np.int64)
    else:
        obs, action = rng.random((201, ENVS, 17), np.float32), np.zeros((ENVS, 6), np.float32)
    rewards = rng.random((200, ENVS), np.float32)
    return cycle([(obs[t], action, rewards[t], obs[t + 1], t == 199) for t in range(200)])


def write(writer, kind, start=0.0, seconds=SECONDS):
    """Return the steps that were stored, and the seconds and processor seconds that it took."""
    steps, priority, count = steps_of(kind), np.ones(ENVS), 0
    sleep_until(start)
    began, used = perf_counter(), process_time()
    while perf_counter() - began < seconds:
        for _ in range(64):
            writer.add(*next(steps), priority=priority)
        count += 64 * ENVS
    writer.flush()
    return count, perf_counter() - began, process_time() - used


def learn(buffer, size, seconds=SECONDS):
    """Return the batches that were drawn and updated, and the seconds and processor seconds that it took."""
    errors, count = np.random.default_rng(0).random(size, np.float32), 0
    began, used = perf_counter(), process_time()
    while perf_counter() - began < seconds:
        batch = buffer.sample(size)
        buffer.update_priorities(batch.ids, errors)
        count += 1
    return count, perf_counter() - began, process_time() - used


def measure(ray, kind, shards, sizes):
    """Yield names and figures."""
    capacity, obs, action, options = KINDS[kind]
    options = {**options, "n_step": 3, "priority": fastbuf.Prioritized(), "output": "numpy", "seed": 0}
    buffer = ShardedReplayBuffer(capacity, obs, action, num_envs=shards * ENVS, shards=shards, **options)
    writers = [buffer.writer(range(shard * ENVS, (shard + 1) * ENVS)) for shard in range(shards)]
    handles = [remote.handle for remote in buffer._links.remotes]

    def shard_seconds():
        return np.array(ray.get([handle.__ray_call__.remote(lambda _: process_time()) for handle in handles]))

    for writer, stats in zip(writers, buffer.shard_stats(), strict=True):  # warm, and full
        added = 0
        while added < stats["capacity"]:
            added += write(writer, kind, seconds=0.1)[0]
    before, added = shard_seconds(), buffer.stats()["added"]
    count, seconds, used = write(writers[0], kind)
    if shards == 2:
        yield "one writer: steps/s", count / seconds
        yield "one writer: µs of the writer for a step", 1e6 * used / count
        yield "one writer: µs of its shard for a step", 1e6 * (shard_seconds() - before)[0] / count
    assert buffer.stats()["added"] == added + count

    for size in sizes:
        learn(buffer, size, 0.2)
        before = shard_seconds()
        count, seconds, used = learn(buffer, size)
        yield f"batch {size}: batches/s", count / seconds
        yield f"batch {size}: µs of the learner for a batch", 1e6 * used / count
        yield f"batch {size}: µs of each shard for a batch", 1e6 * (shard_seconds() - before).mean() / count

    if shards == 2:
        task = ray.remote(write)
        ray.get([task.remote(writer, kind, seconds=0.2) for writer in writers])  # starts their processes
        start = time() + 1
        jobs = [task.remote(writer, kind, start) for writer in writers]
        sleep_until(start)
        count, seconds, _ = learn(buffer, 512)
        yield "two writers and the learner: steps/s", sum(steps / took for steps, took, _ in ray.get(jobs))
        yield "two writers and the learner: batches/s of 512", count / seconds

        plain = fastbuf.ReplayBuffer(capacity, obs, action, num_envs=ENVS, **options)
        for _, step in zip(range(capacity // ENVS), steps_of(kind), strict=False):
            plain.add(*step)
        learn(plain, 512, 0.2)
        count, seconds, _ = learn(plain, 512, SECONDS / 2)
        yield "(a ReplayBuffer in the learner's process: batches/s of 512)", count / seconds
    buffer.close()


def sleep_until(moment):
    sleep(max(0, moment - time()))


def empty_calls(ray):
    """Yield what Ray itself takes for a round trip."""

    class Idle:
        def call(self):
            pass

    idle = ray.remote(Idle).remote()
    for _ in range(2):  # the first time warms up
        began, used = perf_counter(), process_time()
        for _ in range(500):
            ray.get(idle.call.remote())
    yield "Ray alone: µs for an empty call", 1e6 * (perf_counter() - began) / 500
    yield "Ray alone: µs of the caller for an empty call", 1e6 * (process_time() - used) / 500


def main(path):
    runpy.run_path(str(LAUNCHER))["require_isolation"]()
    import ray

    figures = dict(empty_calls(ray))
    for kind, shards, sizes in RUNS:
        figures |= {f"{kind}, shards={shards}, {name}": x for name, x in measure(ray, kind, shards, sizes)}
    Path(path).write_text(json.dumps(figures))


def test_throughput(tmp_path, record_property):
    launcher = runpy.run_path(str(LAUNCHER))
    if reason := launcher["obstacle"]():
        pytest.skip(reason)
    launcher["run"]([__file__, tmp_path / "figures.json"], check=True, timeout=600)
    for name, figure in json.loads((tmp_path / "figures.json").read_text()).items():
        record_property(name, figure)


if __name__ == "__main__":
    main(sys.argv[1])
