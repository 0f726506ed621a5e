"""Compressed frames: what the random programs cannot see. That is memory, large batches and refusals."""

import pickle
import sys
from functools import partial

import numpy as np
import pytest
from support import assert_same, held, make_replay
from test_interrupts import interrupted
from videos import filled, frames_of, steps_of

import fastbuf
from fastbuf import Field, Goals, Hindsight, Mix
from fastbuf._util import host_memory
from fastbuf.parallel import Inbox

pytest.importorskip("lz4")


def part_of(steps, rows):
    return {name: column[rows] for name, column in steps.items()}


@pytest.mark.parametrize("axis", [0, -1])
def test_large_reads_of_every_kind_equal_those_of_a_plain_buffer(axis, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTBUF_THREADS", "3")
    steps = steps_of(frames_of(700, (32, 40, 3), noisy=0.1), axis=axis)
    plain = filled(steps, 500, depth=None, n_step=3)
    packed = filled(
        steps, 500, n_step=3, frame_axis=axis, compress=True, storage_dir=tmp_path if axis else None
    )
    reads = [
        lambda b: b.sample((2, 64)),
        lambda b: b.sample(100, out=b.sample(100)),
        lambda b: b.sample_sequences(8, 20, boundary="pad", before=3, time_major=True),
        lambda b: b.sample_sequences(8, 20, boundary="edge", last_obs=True),
        lambda b: b.sample_sequences(30, 9, fields={"obs": 2, "next_obs": 5}),
        lambda b: b.sample_episodes(3),
        lambda b: b.get([-1, 300], pad=True),
        lambda b: b.column("next_obs"),
        lambda b: Goals(b).sample(50),
        lambda b: Mix([(b, 1), (b, 2)]).sample(50),
        lambda b: held(b.split(0.5, seed=0)[0]) | {"ids": 0},
        lambda b: held(
            fastbuf.load_dataset(b.to_dict(), frame_stack=4, frame_axis=axis, compress=True, output="numpy")
        ),
    ]
    for read in reads:
        assert_same(read(packed), read(plain))


def test_goals_that_are_pictures_are_relabeled():
    frames, picture = frames_of(41), Field((32, 40), "uint8")
    space, batches = {"achieved_goal": picture, "desired_goal": picture, "state": Field()}, []
    obs = {"achieved_goal": frames, "desired_goal": frames[::-1], "state": np.arange(41)}

    def reward_fn(achieved, desired):
        return (achieved == desired).mean(axis=(1, 2))

    for compress in (False, True):
        buffer, zeros = make_replay("numba", 40, space, n_step=2, compress=compress), np.zeros(40)
        buffer.extend(part_of(obs, slice(40)), zeros, zeros, part_of(obs, slice(1, 41)), False)
        batches.append(Hindsight(buffer, reward_fn).sample(64))
    assert_same(*batches)
    with pytest.raises(ValueError, match="stored alike"):
        Hindsight(make_replay("numba", 4, space, compress={"desired_goal": True}), reward_fn)


@pytest.mark.parametrize("rows", [1, 100])
def test_memory_is_taken_as_needed_and_then_stays_flat(rows):
    steps = steps_of(frames_of(3300), episode=100)
    buffer, sizes = filled(part_of(steps, slice(0)), 3000, compress=True), []
    for _ in range(4):
        sizes.append(buffer.nbytes)
        for first in range(0, 3000, rows):
            buffer.extend(**part_of(steps, slice(first, first + rows)))
    assert sizes[0] < 0.5 * sizes[1] < 0.1 * filled(steps, 3000).nbytes
    assert sizes[2] == sizes[3] == buffer.stats()["nbytes"]
    buffer.clear()
    buffer.extend(**part_of(steps, slice(2500)))
    assert buffer.nbytes == sizes[3]
    assert_same(held(buffer)["obs"], steps["obs"][:2500])


def test_noise_costs_hardly_more_than_without_compression():
    steps = steps_of(frames_of(2100, (84, 84), noisy=1.0), episode=1000)
    plain, packed = (filled(part_of(steps, slice(0)), 2000, compress=compress) for compress in (False, True))
    for first in range(0, 2 * 2000, 8):
        for buffer in (plain, packed):
            buffer.extend(**part_of(steps, slice(first % 2000, first % 2000 + 8)))
    assert plain.nbytes * 0.97 < packed.nbytes < plain.nbytes * 1.03


def test_memory_that_runs_out_changes_nothing(monkeypatch):
    buffer = filled(steps_of(frames_of(300)), 200, compress=True)
    noise, before, stats = steps_of(frames_of(300, noisy=1.0)), held(buffer), buffer.stats()
    with monkeypatch.context() as patch:
        patch.setattr(host_memory, "memory_limit", lambda: stats["nbytes"] + 50_000)
        with pytest.raises(MemoryError, match="do not compress enough"):
            buffer.extend(**noise)
    assert_same(held(buffer), before)
    assert buffer.stats() == stats
    buffer.extend(**noise)
    assert_same(held(buffer)["next_obs"], noise["next_obs"][-200:])


def test_a_capacity_that_fits_only_compressed_is_granted(monkeypatch):
    monkeypatch.setattr(host_memory, "memory_limit", lambda: 10**8)
    with pytest.raises(MemoryError):
        make_replay("numba", 10**5, Field((84, 84), "uint8"))
    assert make_replay("numba", 10**5, Field((84, 84), "uint8"), compress=True).nbytes < 10**7


def test_only_the_named_leaves_with_large_frames_are_compressed():
    space = {"a": Field((1024,), "uint8"), "b": Field((1024,), "uint8"), "small": Field((1023,), "uint8")}
    sizes = [
        make_replay("numba", 10**4, space, compress=c).nbytes // 10**7 for c in (False, {"a": True}, True)
    ]
    assert sizes == [3, 2, 1]
    assert "compress={'a': True}" in repr(
        pickle.loads(pickle.dumps(make_replay("numba", 4, space, compress={"a": True})))
    )


def test_bad_options_say_the_fix(monkeypatch):
    space = {"pixels": Field((64, 64), "uint8")}
    with pytest.raises(ValueError, match=r"compress names 'image', but obs has only \['pixels'\]"):
        make_replay("numba", 4, space, compress={"image": True})
    with pytest.raises(TypeError, match="compress for obs"):
        make_replay("numba", 4, space, compress="zstd")
    with pytest.raises(ValueError, match=r"backend='numba'.*device='cuda'"):
        make_replay("cupy", 4, space, compress=True)
    monkeypatch.setitem(sys.modules, "lz4.block", None)
    with pytest.raises(ImportError, match=r"fastbuf\[compress\]"):
        make_replay("numba", 4, space, compress=True)


def test_an_inbox_fills_it():
    steps = steps_of(frames_of(30))
    buffer = filled(part_of(steps, slice(0)), 30, compress=True)
    with Inbox(buffer) as inbox:
        with inbox.writer(0) as writer:
            writer.extend(**steps)
        inbox.drain()
    assert_same(held(buffer), held(filled(steps)))


@pytest.mark.with_torch
def test_sb3_passes_the_options_on():
    pytest.importorskip("stable_baselines3")
    from gymnasium import spaces

    from fastbuf.integrations.sb3 import ReplayBuffer

    steps = steps_of(frames_of(9, (32, 40, 1)), axis=-1)
    options = {"frame_stack": 4, "frame_axis": -1, "compress": True}
    buffer = ReplayBuffer(
        10**4, spaces.Box(0, 255, (32, 40, 4), np.uint8), spaces.Discrete(2), "cpu", **options
    )
    buffer.add(steps["obs"][:1], steps["next_obs"][:1], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert_same(buffer.sample(1).next_observations, steps["next_obs"][:1])
    assert buffer.storage.nbytes < 10**6


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_add_that_is_interrupted_while_memory_grows_happened_wholly_or_not_at_all():
    first, second = steps_of(frames_of(12), episode=3), steps_of(frames_of(20, noisy=1.0), episode=3)
    outcomes, moment = [], 0
    for times in (1, 2):
        buffer = filled(first, 20)
        for _ in range(times):
            buffer.extend(**second)
        outcomes.append(held(buffer)["next_obs"].tobytes())
    while interrupted(partial((buffer := filled(first, 20, compress=True)).extend, **second), moment):
        buffer.extend(**second)
        assert held(buffer)["next_obs"].tobytes() in outcomes, f"at moment {moment}"
        moment += 3
    assert moment > 30


def test_windows_have_the_unstacked_leaves_of_a_step_that_does_not_shift(tmp_path):
    space = {"pixels": Field((2, 32, 32), "uint8"), "map": Field((32, 32), "uint8")}
    buffer = make_replay("numba", 8, space, frame_stack={"pixels": 2}, compress=True)
    stacks = [[1, 2], [2, 3], [9, 9]]
    seen = [
        {"pixels": np.kron(stack, np.ones((32, 32, 1), np.uint8)).T, "map": np.full((32, 32), 7 + t)}
        for t, stack in enumerate(stacks)
    ]
    for t in range(2):
        buffer.add(seen[t], 0, 0, seen[t + 1], t == 1)
    buffer.save(tmp_path / "file")
    for each in (buffer, fastbuf.load(tmp_path / "file", compress=False, output="numpy")):
        assert each.get_sequences(0, 2).obs["map"][:, 0, 0].tolist() == [7, 8]
        assert each.sample_episodes(1, last_obs=True).obs["map"][0, :, 0, 0].tolist() == [7, 8, 9]


LIMIT = 2**26
CONTAINERS = {
    "0::/job\n": ("job", "memory.max", "memory.current", ""),
    "4:memory:/job\n": ("memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@pytest.mark.parametrize("membership", CONTAINERS)
def test_growth_stops_before_the_container_is_full_whoever_fills_it(tmp_path, monkeypatch, membership):
    folder, limit, usage, prefix = CONTAINERS[membership]
    (group := tmp_path / folder).mkdir(parents=True)
    (tmp_path / "own").write_text(membership)
    (group / limit).write_text(str(LIMIT))
    (group / "memory.stat").write_text(f"{prefix}inactive_file {LIMIT // 8}\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "memory_limit", host_memory.memory_limit.__wrapped__)
    buffer = make_replay("numba", 2000, Field((2**16,), "uint8"), compress=True)
    frame, others = np.random.default_rng(0).integers(256, size=2**16, dtype=np.uint8), LIMIT * 3 // 4

    def fill():
        while True:
            (group / usage).write_text(str(others + LIMIT // 8 + buffer.nbytes))
            buffer.add(frame, 0, 0, frame.copy(), False)

    with pytest.raises(MemoryError, match="do not compress enough"):
        fill()
    assert LIMIT // 8 < buffer.nbytes < LIMIT - others  # cached files do not count


def test_growth_stops_before_the_machine_is_full(tmp_path, monkeypatch):
    (tmp_path / "info").write_text("MemTotal: 9000 kB\nSwapFree: 0 kB\nAnonPages: 8000 kB\nShmem: 990 kB\n")
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "info")
    with pytest.raises(MemoryError, match=r"only 10\.0 KiB free"):
        filled(steps_of(frames_of(300, noisy=1.0)), 200, compress=True)
