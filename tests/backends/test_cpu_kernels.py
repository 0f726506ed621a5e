"""What is particular to the Numba backend: raw memory, helper threads and the machine's limits."""

import os
import pickle
import signal
import subprocess
import sys
import threading

import numba
import numpy as np
import pytest
from support import assert_same, held, listed, make_buffer, make_replay, proportional

from fastbuf import EmptyBufferError, Field
from fastbuf._core import core_of
from fastbuf._util import host_memory as memory
from fastbuf.backends.cpu import helpers
from fastbuf.backends.cpu.lowering import intrinsics, jit
from fastbuf.backends.cpu.lowering.intrinsics import as_floats, bytes_at, copy, differing, ints_at, part
from fastbuf.backends.cpu.rows import state_at
from fastbuf.backends.cpu.tree import descend


@numba.njit
def leaf_for(state, target, scratch):
    targets, nodes = as_floats(bytes_at(scratch, 8)), ints_at(scratch + 8, 1)
    targets[0] = target
    descend(state_at(state).tree, targets, nodes)
    return nodes[0]


@pytest.mark.parametrize("capacity", [8, 100])
def test_a_target_at_the_total_finds_the_last_row_with_mass(capacity):
    buffer = make_buffer("numba", capacity, priority=proportional())
    buffer.extend(x=[0, 0, 0], priority=[0.1, 0.2, 0.3])
    total, scratch = buffer.stats()["total_mass"], np.zeros(2)
    targets = [0.0, 0.1, np.nextafter(total, 0), total, np.nextafter(total, 1)]
    found = [leaf_for(buffer._core.store._state, target, scratch.ctypes.data) for target in targets]
    assert found == [0, 1, 2, 2, 2]


@numba.njit
def copy_and_compare(target, source, room, size):
    before = differing(bytes_at(target, room), 0, bytes_at(source, size), 0, size, 1) == 0
    copy(bytes_at(target, room), part(bytes_at(source, room), 0, size))
    return before


def test_moves_of_every_size_cover_each_byte_and_no_other():
    source = np.arange(1, 321).astype(np.uint8) | 1
    for size in range(intrinsics._INLINE_BYTES + 40):
        target = np.zeros(320, np.uint8)
        arguments = (target.ctypes.data + 1, source.ctypes.data, 319, size)
        assert copy_and_compare(*arguments) == (size == 0)
        assert listed(target) == [0, *source[:size], *[0] * (319 - size)]
        assert copy_and_compare(*arguments)
        for byte in range(size):
            target[1 + byte] = 0
            assert not copy_and_compare(*arguments)


@pytest.mark.skipif(not jit.CHECKED, reason="needs NUMBA_BOUNDSCHECK=1")
def test_checked_mode_catches_an_overrun():
    data = np.zeros(64, np.uint8)
    with pytest.raises(IndexError, match="overran"):
        copy_and_compare(data.ctypes.data, data.ctypes.data + 32, 8, 9)
    buffer = make_buffer("numba")
    buffer._core.store._s.rows.count -= 1
    with pytest.raises(IndexError, match="overran"):
        buffer.extend(x=np.zeros(8))


def test_arrays_that_only_look_usual_are_read_correctly():
    values = np.array([1, 2, 258])
    unaligned = np.frombuffer(b"\0" + values.tobytes(), np.int64, offset=1)
    lookalikes = [
        values.astype(">i8"),
        values.astype(np.longlong),
        pickle.loads(pickle.dumps(values)),
        unaligned,
    ]
    buffer = make_buffer("numba", fields={"x": Field((3,), "int64"), "y": Field((3,))})
    for array in lookalikes:
        buffer.add(x=array, y=array)
    assert listed(held(buffer)["x"]) == listed(held(buffer)["y"]) == [[1, 2, 258]] * 4
    with pytest.raises(ValueError, match="masked"):
        buffer.add(x=np.ma.array(values, mask=[0, 1, 0]), y=values)


def test_tensors_that_only_look_usual_are_read_correctly(torch):
    buffer = make_buffer("numba", 99, {"x": Field((2, 2)), "y": Field()})
    square, one = torch.arange(4.0).reshape(2, 2), torch.ones(())
    negated = torch.tensor(3 + 1j).conj().imag  # torch stores 1, and remembers the sign
    lookalikes = [
        (square.T, negated),
        (torch.arange(6.0)[2:].reshape(2, 2), torch.arange(5)[4]),
        (one.expand(2, 2), torch.tensor([[True]])),
        (square.bfloat16(), one.half()),
        (torch.nn.Parameter(square), one.double().requires_grad_()),
    ]
    for x, y in [(square, one), *lookalikes]:
        batch = buffer.get(buffer.add(x=x, y=y))
        assert (listed(batch.x), listed(batch.y)) == (x.tolist(), y.item())
    for x in (square.to_sparse(), square.to("meta"), square.cfloat()):
        with pytest.raises((ValueError, TypeError), match="x"):
            buffer.add(x=x, y=one)
    assert len(buffer) == 6


@pytest.mark.parametrize("frames", [None, 2])
@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
def test_long_episodes_that_go_past_the_cache_are_stored_as_single_adds_are(frames):
    random, width, capacity = np.random.default_rng(0), 118, 2**15 + 77  # rows of 512 bytes
    field, options = Field((frames or 1, width)), {"frame_stack": frames, "num_envs": 2, "n_step": 2}
    ours, twin = (make_replay("numba", capacity, field, **options) for _ in range(2))
    assert core_of(ours).layout.row_size == 512
    for env, length in [(0, 900), (1, 31_000), (1, 17), (0, 2000), (1, 16), (1, 333)]:
        chain = random.random((length + 2, width), np.float32)
        stacks = np.stack([chain[:-1], chain[1:]], axis=1)[:, : frames or 1]
        obs, next_obs, flags = stacks[:-1].copy(), stacks[1:], random.random((3, length)) < 0.004
        obs[flags[2], 0, -1] += 1  # a reset without a flag
        steps = (obs, np.arange(length), random.random(length, np.float32), next_obs, *flags[:2])
        ours.extend(*steps, env_id=env)
        for t in range(length):
            twin.add(*[column[t : t + 1] for column in steps], env_ids=[env])
    assert_same(ours.get(ours.ids()), twin.get(twin.ids()))
    assert_same(ours.column("timestep"), twin.column("timestep"))
    sizes = {"nbytes": 0, "pooled": 0}  # an extend pools no next_obs for a step that it evicts
    assert ours.stats() | sizes == twin.stats() | sizes


@pytest.mark.parametrize("seconds", [{True: 1.0, False: 1.2}, {True: 1.2, False: 1.0}])
def test_trials_settle_on_the_quicker_way_and_follow_a_change(seconds):
    trials = helpers.Trials()
    for costs in (seconds, {way: 1 / cost for way, cost in seconds.items()}):
        ways = []
        for _ in range(600):
            ways.append(trials.shares())
            trials.note(costs[ways[-1]])
        assert 0.9 < ways[200:].count(min(costs, key=costs.get)) / 400 < 1


def test_this_interpreters_reference_counts_tell_when_a_batchs_memory_is_free():
    buffer = make_buffer("numba", 99)
    buffer.extend(x=np.arange(99))
    addresses = [buffer.sample(8).x.ctypes.data for _ in range(9)]
    kept = buffer.batch_nbytes
    assert len(set(addresses[1:])) == 1
    for hold in (lambda batch: batch, lambda batch: batch.weight[2:], lambda batch: memoryview(batch.ids)):
        holder = hold(buffer.sample(8))
        assert buffer.sample(8).x.ctypes.data != addresses[1]
        del holder
        assert buffer.sample(8).x.ctypes.data == addresses[1]
    assert buffer.batch_nbytes == 2 * kept


def many_envs(monkeypatch, threads, frames):
    monkeypatch.setenv("FASTBUF_THREADS", str(threads))
    monkeypatch.setattr(helpers.Trials, "shares", lambda _: True)
    options = {"num_envs": 700, "frame_stack": frames, "n_step": 2, "priority": proportional()}
    return make_replay("numba", 2500, Field((2, 100)), **options)


def steps_of_many_envs(count):
    random = np.random.default_rng(0)
    obs = random.random((700, 2, 100), np.float32)
    for t in range(count):
        next_obs = np.stack([obs[:, 1], random.random((700, 100), np.float32)], axis=1)
        terminated, truncated, reset, unshifted, unknown = random.random((5, 700)) < [0.02, 0.5][t == 5]
        next_obs[unshifted, 0] += 1
        options = {"priority": random.random(700), "has_next": ~unknown if t % 3 == 0 else None}
        yield (obs, np.arange(700) + t, random.random(700), next_obs, terminated, truncated), options
        obs = next_obs + reset[:, None, None].astype(np.float32)


@pytest.mark.parametrize("frames", [None, 2])
@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
def test_threads_that_share_an_add_store_the_same(monkeypatch, frames):
    alone, together = many_envs(monkeypatch, 1, frames), many_envs(monkeypatch, 4, frames)
    offers, offer = [], helpers.offer
    for step, options in steps_of_many_envs(25):
        with monkeypatch.context() as patch:
            patch.setattr(helpers, "offer", lambda *task: (offers.append(1), offer(*task)))
            assert_same(together.add(*step, **options), alone.add(*step, **options))
        with pytest.raises(ValueError, match="priority"):
            together.add(*step, priority=np.nan)
        assert_same(together.get(together.ids()), alone.get(alone.ids()))
        assert_same(together.sample(64), alone.sample(64))
        assert together.stats() == alone.stats()
    assert len(offers) >= 25


@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning")
def test_a_helper_that_wakes_after_an_add_touches_nothing(monkeypatch):
    late = []
    monkeypatch.setattr(helpers, "offer", lambda task, count: late.append(task))
    alone, together = many_envs(monkeypatch, 1, None), many_envs(monkeypatch, 2, None)
    for step, options in steps_of_many_envs(7):
        together.add(*step, **options), alone.add(*step, **options)
    assert len(late) > 7  # some found the pool too small
    for task in late[:]:
        task()
    assert_same(together.get(together.ids()), alone.get(alone.ids()))


def large_frames(monkeypatch, threads):
    monkeypatch.setenv("FASTBUF_THREADS", str(threads))
    buffer = make_replay("numba", 50, Field((2, 10_000), "uint8"), frame_stack=2, n_step=2)
    frames = np.random.default_rng(0).integers(0, 256, (62, 10_000), np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], axis=1)
    buffer.extend(stacks[:-1], np.arange(60), np.arange(60), stacks[1:], np.arange(60) % 9 == 0)
    return buffer


def test_threads_that_share_a_copy_give_the_same_batch(monkeypatch):
    alone, together = large_frames(monkeypatch, 1), large_frames(monkeypatch, 4)
    for size in [20, 27, 100, 300] * 12:
        assert_same(together.sample(size), alone.sample(size))
    assert_same(held(together), held(alone))
    assert sum(thread.is_alive() for thread in helpers._threads) >= 3


def test_a_helper_that_wakes_late_touches_nothing(monkeypatch):
    late = []
    monkeypatch.setattr(helpers, "offer", lambda task, count: late.append(task))
    buffer = large_frames(monkeypatch, 2)
    batch = buffer.sample(100)
    batch.obs[...] = 7
    buffer.clear()
    with pytest.raises(EmptyBufferError):
        buffer.sample(100)
    assert len(late) == 2
    for task in late:
        task()
    assert (batch.obs == 7).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_a_buffer_that_other_threads_were_using(monkeypatch):
    buffer, stop = large_frames(monkeypatch, 2), threading.Event()

    def keep_sampling():
        while not stop.wait(0.0002):
            buffer.sample(200)

    thread = threading.Thread(target=keep_sampling)
    thread.start()
    try:
        for _ in range(5):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(20)
                    batch = buffer.sample(100)
                    os._exit(int(listed(batch.action) != listed(batch.ids)))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "1048576\n", "job/step/memory.max": "max\n"}),
        ("5:cpu:/other\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "1048576\n"}),
    ],
)
def test_a_container_limit_counts_as_the_memory_there_is(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr(memory, "memory_limit", memory.memory_limit.__wrapped__)
    assert make_buffer("numba", 2**17).nbytes == 2**19
    with pytest.raises(MemoryError, match=r"needs 2\.0 MiB.* has 1\.0 MiB"):
        make_buffer("numba", 2**19)


def test_a_pool_that_cannot_grow_refuses_the_add_whole(monkeypatch):
    buffer = make_replay("numba", 64, Field((100,)), priority=proportional())
    obs = np.arange(2000.0).reshape(20, 100)
    buffer.extend(obs[:3], [0] * 3, [0] * 3, obs[1:4], False)
    before, stats = held(buffer), buffer.stats()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "memory_limit", lambda: buffer.nbytes + 1000)
        with pytest.raises(MemoryError, match="cannot share"):
            buffer.extend(obs, [0] * 20, [0] * 20, -obs, False, priority=9.0)
    assert_same(held(buffer), before)
    assert buffer.stats() == stats
    buffer.add(obs[3], 0, 0, obs[4], False)
    assert buffer.stats()["episodes"] == 1


def test_calls_raise_no_audit_events():
    """A library's audit hook would otherwise run several times in each."""
    script = """
import sys, fastbuf
from fastbuf import Field
buffer = fastbuf.ReplayBuffer(10_000, Field(), Field(), priority=fastbuf.Prioritized(), output="numpy")
def step(t):
    buffer.add(t, 0, 0, t + 1, False)
    buffer.update_priorities(buffer.sample(8).ids, 1.0)
for t in range(1000):
    step(t)
events = []
sys.addaudithook(lambda event, _: events.append(event))
for t in range(1000, 1100):
    step(t)
print(events.count("builtins.id"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "0"
