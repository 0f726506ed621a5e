"""The sharded buffer's draws, updates and batches, on shards in this process. Ray is not needed."""

import math
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread
from types import SimpleNamespace

import numpy as np
import pytest
from ray_support import (
    NUMBER,
    LocalBuffer,
    assert_draws_as,
    assert_land_on,
    assert_same_rows,
    filled,
    fits,
    ids_by_action,
    numbered_buffer,
    walk,
)
from support import assert_same, host, proportional

import fastbuf
from fastbuf import Prioritized
from fastbuf.integrations.ray import ShardedReplayBuffer, draws


@pytest.mark.parametrize("chunk_size", [1, 7, None])
def test_shards_hold_what_one_buffer_would(backend, chunk_size):
    buffer, big = filled(Prioritized(), backend, chunk_size=chunk_size)
    assert_same_rows(buffer, big)
    assert {buffer.process(shard).host._shard._buffer.backend for shard in range(3)} == {backend}
    ours, theirs = buffer.stats(), big.stats()
    for name in ("size", "capacity", "added", "episodes", "breaks", "unshifted", "pooled", "max_priority"):
        assert ours[name] == theirs[name], name
    assert ours["total_mass"] == pytest.approx(theirs["total_mass"])
    batch = buffer.get(buffer.ids())
    assert set(zip(batch.action // 100_000, batch.ids % 3, strict=True)) == {
        (0, 0),
        (1, 0),
        (2, 1),
        (3, 1),
        (4, 2),
    }


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_frequencies_and_weights_are_those_of_one_buffer(backend, normalize):
    buffer, big = filled(Prioritized(beta=0.3, beta_increment=0.2, floor=0.1, normalize=normalize), backend)
    assert_draws_as(buffer, big, batches=5, size=8000)
    assert buffer.beta == 1
    priorities = np.random.default_rng(0).exponential(size=len(big)) * np.linspace(30, 1, len(big))
    for each in (buffer, big):
        each.update_priorities(ids_by_action(each), priorities)
    assert_draws_as(buffer, big, batches=5)


@pytest.mark.parametrize(("normalize", "least"), [("batch", 4), ("buffer", 4e-12)])
def test_weights_go_by_the_least_mass_of_any_shard_only_if_asked(backend, normalize, least):
    priority = proportional(beta=0.5, normalize=normalize)
    buffer = numbered_buffer(LocalBuffer, num_envs=3, shards=3, priority=priority, backend=backend)
    masses = np.array([4, 16, 4e-12, 0])
    for row, env in enumerate([0, 1, 2, 2]):
        walk(buffer.writer(env), [row], priority=masses[row])
    for beta in (None, 1.0):
        batch = buffer.sample(100, beta=beta)
        assert set(batch.action) == {0, 1}
        np.testing.assert_allclose(batch.weight, (least / masses[batch.action]) ** (beta or 0.5), rtol=1e-6)


def test_uniform_shards_are_drawn_by_size():
    buffer = numbered_buffer(LocalBuffer, priority=None)
    big = fastbuf.ReplayBuffer(100, NUMBER, NUMBER, gamma=0.5, output="numpy")
    for env, steps in enumerate([range(3), range(10, 40)]):
        walk(buffer.writer(env), steps)
        for i in steps:
            big.add(i, i, 1, i + 1, False)
    assert_draws_as(buffer, big)
    for call in (lambda: buffer.update_priorities([0], 1), lambda: buffer.sample(1, beta=1)):
        with pytest.raises(ValueError, match="needs a prioritized buffer"):
            call()


def test_draws_follow_masses_that_changed_since_the_last_call():
    buffer = numbered_buffer(LocalBuffer)
    for env in range(2):
        walk(buffer.writer(env), [env])
    ids, settings = buffer.ids(), [(1, 3), (800, 200), (1e-300, 1e-300), (1e290, 3e290), (0, 5)]
    counts = {masses: [] for masses in settings}
    for masses in settings * 150:  # so the last known total is always far off
        buffer.update_priorities(ids, masses)
        counts[masses].append(buffer.sample(4).action.sum())
    for masses in settings[:-1]:
        p = masses[1] / sum(masses)
        binomial = np.array([math.comb(4, k) * p**k * (1 - p) ** (4 - k) for k in range(5)])
        assert fits(np.array(counts[masses]), binomial), masses
    assert set(counts[0, 5]) == {4}


def test_rounds_that_fall_short_are_topped_up_fairly(monkeypatch):
    monkeypatch.setattr(draws, "deadline", lambda rows, total: math.log((rows + 1) / 3 / (total or 1)))
    assert_draws_as(*filled(Prioritized(normalize="buffer")), batches=5)


def test_a_learner_step_is_one_call_to_each_shard():
    buffer, _ = filled(Prioritized())
    log = buffer.process(0).log
    len(buffer)
    before = len(log)
    for _ in range(100):
        batch = buffer.sample(64)
        buffer.update_priorities(batch.ids, 1 + batch.reward)
    assert 100 <= len(log) - before <= 106
    before = len(log)
    for _ in range(100):  # but updates do not pile up for ever
        buffer.update_priorities(batch.ids, 1)
    assert len(log) - before >= 5


def test_updates_are_routed_as_in_one_buffer(backend):
    buffer, big = filled(Prioritized(), backend)
    places = np.random.default_rng(0).integers(len(big), size=(20, 4))  # with duplicates
    for each in (buffer, big):
        ids, values = ids_by_action(each)[places], np.arange(80.0).reshape(20, 4)
        ids[3] = -1
        each.update_priorities(ids, -values)
        each.update(ids, reward=values, log_prob=values + 1)
        ids[:], values[:] = 0, 0  # they were copied
        each.n_step, each.gamma = 2, 0.25
    assert_same_rows(buffer, big)
    assert_draws_as(buffer, big, batches=2)
    ids = ids_by_action(buffer)
    for shaped in (places, places[0, 0], places[:0]):
        assert_same(buffer.get(ids[shaped]), host(big.get(ids_by_action(big)[shaped])) | {"ids": ids[shaped]})


def test_an_update_may_leave_out_leaves():
    buffer = numbered_buffer(LocalBuffer, extras={"more": {"a": NUMBER, "b": (NUMBER, fastbuf.Field((0,)))}})
    for env in range(2):
        walk(buffer.writer(env), [env], more={"a": 1, "b": (2, [])})
    buffer.update(buffer.ids(), more={"a": [5, 6]})
    more = buffer.get(buffer.ids()).more
    assert (more["a"].tolist(), more["b"][0].tolist()) == ([5, 6], [2, 2])


def test_each_shard_keeps_its_newest_rows_and_skips_evicted_ids():
    buffer = numbered_buffer(LocalBuffer, 10, num_envs=3)
    assert [stats["capacity"] for stats in buffer.shard_stats()] == [6, 4]
    walk(buffer.writer(2), range(4))
    old = buffer.ids()
    walk(buffer.writer(2), range(4, 7))
    assert_land_on(buffer, old, [3])
    buffer.clear()
    walk(buffer.writer(2), range(2))
    assert_land_on(buffer, old, [])


@pytest.mark.parametrize(("initial", "expected"), [("seen", 50), ("held", 3)])
def test_a_step_without_a_priority_gets_the_largest_of_any_shard(backend, initial, expected):
    buffer = numbered_buffer(LocalBuffer, priority=proportional(initial=initial), backend=backend)
    walk(buffer.writer(0), [0], priority=50)
    buffer.update_priorities(buffer.ids(), 3)
    buffer.sample(1), buffer.sample(1)  # one call to hear of it, and one to pass it on
    writer = buffer.writer(1)
    writer.add(1, 1, 1, 2, False, priority=0.5)
    walk(writer, [2])
    assert buffer.priorities(buffer.ids()).tolist() == [3, 0.5, expected]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b: b.update_priorities([0, 1], [1, np.nan]), ValueError, "priority must be finite"),
        (lambda b: b.update_priorities([0, 1], [1, 2, 3]), ValueError, "priority has shape"),
        (lambda b: b.update_priorities([0, 1], None), TypeError, "priorities must be"),
        (lambda b: b.update_priorities([0, 3], 5), IndexError, "id 3 was never issued"),
        (lambda b: b.update_priorities([0, -2], 5), IndexError, "id -2 was never issued"),
        (lambda b: b.update_priorities([0.0], 5), TypeError, "ids must be integers"),
        (lambda b: b.update([0, 1], action=[7, 0.5]), ValueError, "cannot hold 0.5"),
        (lambda b: b.update([0, 1], obs=[7, 7]), ValueError, "obs cannot be updated"),
        (lambda b: b.update([0, 1], other=[7, 7]), ValueError, "other is not a field"),
        (lambda b: b.get([0, -1]), IndexError, "id -1 is not held"),
        (lambda b: b.priorities([2]), IndexError, "id 2 was never issued"),
        (lambda b: b.sample(0), ValueError, "batch_size"),
        (lambda b: b.sample(2, beta=2), ValueError, "beta"),
        (lambda b: b.sample(2, out=b.get([0, 1, 1])), ValueError, "out has shape"),
        (lambda b: b.save(), ValueError, "checkpoint_dir"),
        (pickle.dumps, TypeError, r"Pass buffer\.writer"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, words):
    buffer = numbered_buffer(LocalBuffer, priority=Prioritized(beta_increment=0.1))
    for env in range(2):
        walk(buffer.writer(env), [env], priority=2)
    before, stats = buffer.get(buffer.ids()), buffer.stats()
    with pytest.raises(error, match=words):
        call(buffer)
    assert_same(buffer.get(buffer.ids()), before)
    assert buffer.stats() == stats


@pytest.mark.parametrize(
    "options",
    [{"shards": 0}, {"shards": 3}, {"capacity": 1}, {"backend": "ray"}, {"timeout": 0}, {"seed": -1}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        numbered_buffer(LocalBuffer, **options)


def test_options_that_would_fail_only_later_are_refused_by_name():
    with pytest.raises(NotADirectoryError, match="checkpoint_dir"):
        numbered_buffer(LocalBuffer, checkpoint_dir=__file__)
    for name in ("checkpoint_dir", "actor_options"):
        with pytest.raises(TypeError, match=name):
            numbered_buffer(LocalBuffer, **{name: 5})
    with pytest.raises(TypeError, match="checkpoint_dir"):
        LocalBuffer.load(None)


def test_nothing_to_draw_and_a_closed_buffer():
    with numbered_buffer(LocalBuffer) as buffer:
        with pytest.raises(fastbuf.EmptyBufferError, match="is empty"):
            buffer.sample(1)
        walk(buffer.writer(1), [0], priority=0)
        with pytest.raises(fastbuf.EmptyBufferError, match="priority 0"):
            buffer.sample(1)
    for call in (
        lambda: buffer.sample(1),
        lambda: buffer.writer(0),
        lambda: buffer.update_priorities([1], 1),
    ):
        with pytest.raises(ValueError, match="closed"):
            call()
    buffer.close()


def test_batches_are_the_callers_own():
    buffer, _ = filled(Prioritized())
    batch = buffer.sample(16)
    kept = pickle.loads(pickle.dumps(batch))
    other = buffer.sample(16)
    other.obs["pixels"][:] = other.weight[:] = 0
    assert buffer.sample(16, out=other) is other
    assert_same(other.obs, buffer.get(other.ids).obs)
    assert_same(batch, kept)


def test_torch_output(torch):
    buffer, big = filled(Prioritized(), output="torch")
    assert_same_rows(buffer, big)
    batch = buffer.sample(8)
    assert isinstance(batch.obs["state"][0], torch.Tensor)
    buffer.update_priorities(batch.ids, torch.full((8,), 2.0, requires_grad=True))
    assert buffer.priorities(batch.ids).tolist() == [2] * 8
    meta = numbered_buffer(LocalBuffer, output="torch", device="meta")
    walk(meta.writer(0), [0])
    assert meta.sample(2).obs.device.type == meta.device == "meta"


def test_cupy_output(cupy):
    buffer, big = filled(Prioritized(), output="cupy")
    assert isinstance(buffer.sample(8).obs["pixels"], cupy.ndarray)
    assert_same_rows(buffer, big)


def test_jax_output():
    jax = pytest.importorskip("jax")
    buffer = numbered_buffer(LocalBuffer, output="jax")
    walk(buffer.writer(1), [3])
    batch = buffer.sample(2)
    assert isinstance(batch.reward, jax.Array)
    buffer.update_priorities(batch.ids, batch.reward * 5)
    assert (batch.next_obs.tolist(), buffer.priorities(batch.ids).tolist()) == ([4, 4], [5, 5])


def test_an_update_does_not_wait_for_another_threads_draw():
    buffer = numbered_buffer(LocalBuffer)
    walk(buffer.writer(0), [0])
    ids = buffer.ids()
    with ThreadPoolExecutor(1) as pool, buffer._core.lock:
        pool.submit(buffer.update_priorities, ids, 4).result(timeout=20)
    assert buffer.priorities(ids).tolist() == [4]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
@pytest.mark.parametrize("side", ["learner", "writer"])
def test_a_fork_does_not_wait_for_a_thread_that_waits_for_a_shard(side):
    buffer, waiting, forked, in_time = numbered_buffer(LocalBuffer), Event(), Event(), []
    writer, process = buffer.writer(0), buffer.process(0)
    writer.add(0, 0, 1, 1, False)

    def work():
        waiting.set()
        assert forked.wait(5)  # going on without it could deadlock
        in_time.append(True)
        type(process).work(process)

    process.work = work
    thread = Thread(target=buffer.stats if side == "learner" else writer.flush, daemon=True)
    thread.start()
    assert waiting.wait(20)
    if not (child := os.fork()):
        os._exit(0)
    forked.set()
    os.waitpid(child, 0)
    thread.join()
    assert in_time == [True]


def test_threads_share_the_learner():
    buffer, _ = filled(Prioritized(beta=0, beta_increment=1 / 256))

    def learn(_):
        batch = buffer.sample(8)
        buffer.update_priorities(batch.ids, batch.reward)
        assert_same(batch.obs, buffer.get(batch.ids).obs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(learn, range(64)))
    assert (buffer.beta, buffer.stats()["sampled"]) == (0.25, 512)


def test_ray_is_never_started(monkeypatch):
    # A stand-in with nothing else in it, so that even a broken guard could start nothing.
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))
    with pytest.raises(RuntimeError, match=r"Call ray\.init"):
        numbered_buffer(ShardedReplayBuffer)
    actor = object.__new__(ShardedReplayBuffer._remote)  # as one that outlived ray.shutdown()
    for call in (lambda: actor.send("write"), lambda: actor.receive(None, 1)):
        with pytest.raises(RuntimeError, match=r"Call ray\.init"):
            call()
    actor.stop()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"fastbuf\[ray\]"):
        numbered_buffer(ShardedReplayBuffer)
