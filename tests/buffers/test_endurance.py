"""Long runs and large sizes. The quick versions jump to where the long ones arrive."""

import gc
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, host, listed, make_buffer, make_replay, proportional

import fastbuf
from fastbuf import Field

ENVS = 50


def resident_bytes():
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * 4096 if status.exists() else 0


def tree_total(masses):
    """The sum in the tree's own order, which the total must equal to the bit."""
    while len(masses) > 1:
        masses = np.pad(masses, (0, -len(masses) % 8))
        for _ in range(3):
            masses = masses[::2] + masses[1::2]
    return masses[0]


@pytest.mark.parametrize(
    ("backend", "adds", "capacity"),
    [
        ("numba", 400_000, 10_007),
        pytest.param("cupy", 20_000, 1009, marks=pytest.mark.cuda),
        pytest.param("numba", 100_000_000, 1_000_003, marks=pytest.mark.soak),
    ],
    indirect=["backend"],
)
def test_memory_stays_flat_and_totals_exact(backend, adds, capacity):
    """Step t of env e has id t * ENVS + e, which is also its observation, plus 2**40 for each reset."""
    buffer = make_replay(
        backend, capacity, Field((), "int64"), num_envs=ENVS, n_step=3, priority=proportional()
    )
    random, envs = np.random.default_rng(0), np.arange(ENVS)
    lengths, ones, marks = envs + 3, np.ones(ENVS), []

    def obs_of(ids):
        return ids + (ids // ENVS // lengths[ids % ENVS] << 40)

    for t in range(calls := adds // ENVS):
        obs = obs_of(ids := t * ENVS + envs)
        buffer.add(obs, ids, ones, obs + ENVS, (t + 1) % lengths == 0)
        if t % 10 == 9:
            batch = buffer.sample(256) if t % 20 == 9 else buffer.sample_sequences(32, 4)
            ids = host(batch.ids)
            assert (batch.obs == obs_of(ids)).all()
            assert (batch.next_obs == batch.obs + ENVS * batch.steps).all()
            # Over 24 orders of magnitude, where a tree that adds differences soon drifts.
            buffer.update_priorities(ids, 10 ** random.uniform(-12, 12, ids.shape))
        if (t + 1) % (calls // 4) == 0:
            masses = np.roll(host(buffer.priorities(buffer.ids())), (t + 1) * ENVS % capacity)
            assert buffer.stats()["total_mass"] == tree_total(masses) == pytest.approx(math.fsum(masses))
            gc.collect()
            marks.append((buffer.nbytes, sys.getallocatedblocks(), resident_bytes()))
    nbytes, objects, resident = np.subtract(marks[-1], marks[1])
    assert nbytes == 0
    assert objects < 100
    assert resident < 16 << 20


def skip_to(buffer, first):
    """Make an empty buffer go on from this id, as if it had evicted all before."""
    s = buffer._core.store.state()
    s.count = s.oldest = first
    s.origin = first - first % s.capacity
    s.draws, s.pool.start, s.pool.end = first, first, first
    buffer._core.store.restore(s)


@pytest.mark.parametrize("limit", [2**31, 2**32, 2**53])
def test_ids_pass_every_narrower_type(backend, tmp_path, limit):
    goals = {"achieved_goal": Field(), "desired_goal": Field()}
    small, large = (make_replay(backend, 8, goals, n_step=2, priority=proportional()) for _ in range(2))
    shift = limit - 16  # a multiple of the capacity, so that both use the same rows
    skip_to(large, shift)
    s = small._core.store.state()
    s.draws = shift
    small._core.store.restore(s)

    def exercise(buffer, shift):
        for t in range(21):
            obs, next_obs = ({"achieved_goal": i + t // 6, "desired_goal": 0} for i in (t, t + 1))
            assert buffer.add(obs, t, t, next_obs, t % 6 == 5) == shift + t
        buffer.update_priorities(shift + np.arange(21), np.arange(21))
        buffer.update([shift + 2, shift + 18], reward=[5, 6])
        buffer.save(tmp_path / "file")
        hindsight = fastbuf.Hindsight(
            buffer, lambda achieved, desired: host(achieved) - host(desired), terminated_fn="stored"
        )
        batches = [
            buffer.sample(20),
            buffer.sample_sequences(5, 3),
            hindsight.sample(20),
            fastbuf.load(tmp_path / "file", backend=backend).sample(20),
            *buffer.epoch(8),
        ]
        return tuple(host(batch) | {"ids": host(batch.ids) - shift} for batch in batches)

    assert_same(exercise(large, shift), exercise(small, 0))
    assert large.stats()["stale_updates"] == 14


@pytest.mark.soak
def test_ids_really_reach_past_32_bits():
    buffer, values = make_buffer("numba", 1000, {"x": Field((), "uint8")}), np.arange(2**20).astype(np.uint8)
    for _ in range(2**12 + 1):
        last = buffer.extend(x=values)[-1]
    batch = buffer.sample(100)
    assert (last, batch.ids.min() > 2**32) == (2**32 + 2**20 - 1, True)
    assert listed(batch.x) == listed(batch.ids % 256)


@pytest.mark.may_skip(reason="needs 5 GiB of memory")
@pytest.mark.parametrize("steps", [40, pytest.param(5000, marks=pytest.mark.soak)])
def test_storage_past_4_gib(tmp_path, steps):
    """Memory that is never written costs nothing, so the quick version fills only the rows near the end."""
    capacity, frame = 4100, np.arange(2**18, dtype=np.int32)
    try:
        buffer = make_replay("numba", capacity, Field((2, 2**18), "int32"), frame_stack=2, n_step=2)
    except MemoryError:
        pytest.skip("needs 5 GiB of memory")
    assert buffer.nbytes > 2**32
    skip_to(buffer, first := capacity - 30)
    for t in range(steps):
        frames = frame + np.arange(t, t + 3, dtype=np.int32)[:, None] + t // 7
        buffer.add(frames[:2], t, 1, frames[1:], t % 7 == 6)
    buffer.save(tmp_path / "file")
    for source in (buffer, fastbuf.load(tmp_path / "file")):
        for batch in source.epoch(16):
            t = batch.ids - first
            starts = (t + t // 7)[:, None] + [0, 1]
            assert listed(batch.action) == listed(t)
            assert (batch.obs == frame + starts[..., None]).all()
            assert (batch.next_obs == frame + (starts + batch.steps[:, None])[..., None]).all()
    assert len(buffer) == min(steps, capacity)
    (tmp_path / "file").unlink()
