"""Ctrl-C in mid-call leaves a buffer as before the call or as after it. So does `fork`, in the child."""

import contextlib
import copy
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, held, host, listed, make_replay, proportional

import fastbuf
from fastbuf import Field
from fastbuf._core import core_of
from fastbuf.samplers import PerEnv

PACKAGE = str(Path(fastbuf.__file__).parent)


def add(buffer, t, form=np.asarray):
    """Odd envs reset after every step, so the pool has to grow."""
    obs = (t + np.arange(4) % 2 * 10 * t)[:, None] + np.arange(2)
    buffer.add(form(obs), [t] * 4, [1, 2, 3, 4], form(obs + 1), False, priority=t + 1)


def used(backend, steps=3):
    buffer = make_replay(
        backend, 16, Field((2,)), num_envs=4, frame_stack=2, n_step=2, priority=proportional()
    )
    for t in range(steps):
        add(buffer, t)
    buffer.sample_sequences(1, 2)
    return buffer


def future(buffer):
    """All that can be told about a buffer, now and after it has gone on."""
    now = held(buffer), host(buffer.priorities(buffer.ids()))
    for t in range(4, 7):
        add(buffer, t)
    stats = {name: value for name, value in buffer.stats().items() if name != "nbytes"}
    return now, held(buffer), host(buffer.sample(8)), host(buffer.sample_sequences(8, 2)), host(stats)


def interrupted(call, moment):
    """Raise KeyboardInterrupt at this one of the places in fastbuf where Python looks for signals."""
    moments = count()

    def watch(frame, event, _):
        ours = frame.f_code.co_filename.startswith(PACKAGE)
        if ours and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(moments) > moment


CALLS = {
    "add": lambda buffer: add(buffer, 3),
    "add from lists": lambda buffer: add(buffer, 3, np.ndarray.tolist),
    "extend": lambda buffer: buffer.extend(np.eye(20, 2), [0] * 20, [0] * 20, np.eye(20, 2) + 1, False),
    "sample": lambda buffer: buffer.sample(4),
    "sample_sequences": lambda buffer: buffer.sample_sequences(4, 3),
    "update": lambda buffer: buffer.update([3, 5], reward=[7, 8], action=[1, 2]),
    "update_priorities": lambda buffer: buffer.update_priorities([3, 5], [70, 80]),
    "end_episode": lambda buffer: buffer.end_episode([0, 2]),
    "clear": lambda buffer: buffer.clear(),
}


@pytest.mark.filterwarnings(
    "ignore::fastbuf.BufferWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["some", "every"])
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_happened_wholly_or_not_at_all(backend, name, every):
    untouched, done = used(backend), used(backend)
    CALLS[name](done)
    outcomes = [repr(future(buffer)) for buffer in (untouched, done)]
    assert outcomes[0] != outcomes[1]
    moment = 0
    while interrupted(partial(CALLS[name], buffer := used(backend)), moment):
        assert repr(future(buffer)) in outcomes, f"at moment {moment}"
        moment += 1 if every else 1 + moment // (8 if backend == "numba" else 2)
    assert moment > 2


def test_an_interrupted_gpu_call_does_not_pin_its_stream(cupy):
    buffer, moment = used("cupy"), 0
    while interrupted(partial(buffer.sample, 1), moment):
        buffer.check()
        with cupy.cuda.Stream() as stream:
            buffer.sample(1)
        assert buffer._core.store._device.stream.ptr == stream.ptr, f"at moment {moment}"
        moment += 1
    assert moment > 20


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
@pytest.mark.parametrize("signals", [200, pytest.param(20_000, marks=pytest.mark.soak)])
def test_real_signals_never_leave_half_a_step(request, signals):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, previous))
    # Large enough for the kernels to release the GIL, and for batches to be copied by several threads.
    buffer = make_replay("numba", 50, Field((2**14,), "int32"), priority=proportional())
    random, row = np.random.default_rng(0), np.zeros(2**14, np.int32)
    for _ in range(signals):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
            for _ in range(100):  # a finalizer may swallow the exception
                ids = buffer.stats()["added"] + np.arange(10, dtype=np.int32)
                buffer.extend(row + 2 * ids[:, None], ids, ids, row + 2 * ids[:, None] + 1, False)
                buffer.update_priorities(buffer.sample(8).ids, 3)
            signal.setitimer(signal.ITIMER_REAL, 0)
        rows, stats = held(buffer), buffer.stats()
        assert stats["added"] % 10 == 0
        assert (rows["obs"] == 2 * rows["ids"][:, None]).all()
        assert (rows["next_obs"] == rows["obs"] + 1).all()
        assert stats["total_mass"] == buffer.priorities(rows["ids"]).sum()
    assert buffer.stats()["added"] > signals


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::fastbuf.BufferWarning", "ignore:.*fork")
def test_a_forked_child_goes_on_with_a_copy_of_its_own():
    buffer, expected = used("numba"), future(used("numba"))
    batch = buffer.get(buffer.ids())
    obs = listed(batch.obs)
    if (child := os.fork()) == 0:
        try:
            assert_same(future(buffer), expected)
            batch.obs[:] = -1
            buffer.clear()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert listed(batch.obs) == obs
    assert_same(future(buffer), expected)


READS = {
    "episodes": lambda buffer: buffer.sample_episodes(2),
    "goals": lambda buffer: fastbuf.Goals(buffer).sample(4),
    "a sampler": lambda buffer: buffer.sample_sequences(
        4, 2, sampler=PerEnv(ignore_priorities=True), boundary="cross"
    ),
    "alpha": lambda buffer: setattr(buffer, "alpha", 0.5),
    "seed": lambda buffer: buffer.seed(1),
}
SOME_OR_EVERY = pytest.mark.parametrize(
    "every", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["some", "every"]
)


@pytest.mark.filterwarnings(
    "ignore::fastbuf.BufferWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@SOME_OR_EVERY
@pytest.mark.parametrize("name", READS)
def test_an_interrupted_call_leaves_no_table_or_index_half_done(backend, name, every):
    def behind():
        buffer = used(backend)
        buffer.episodes(), fastbuf.Goals(buffer).sample(1), add(buffer, 3)
        return buffer

    def outcome(buffer):
        batches = [host(READS[name](buffer)) for name in ("episodes", "goals", "a sampler")]
        return repr([batches, buffer.alpha, future(buffer)])

    READS[name](done := behind())
    outcomes, moment = [outcome(behind()), outcome(done)], 0
    assert outcomes[0] != outcomes[1]
    while interrupted(partial(READS[name], buffer := behind()), moment):
        assert outcome(buffer) in outcomes, f"at moment {moment}"
        moment += 1 if every else 1 + moment // (3 if backend == "numba" else 1)
    assert moment > 2


@pytest.mark.filterwarnings(
    "ignore::fastbuf.BufferWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_an_interrupted_mix_holds_no_lock_and_goes_on_as_its_parts_say(backend):
    def is_free(lock):
        return lock.acquire(blocking=False) and not lock.release()

    parts = [used(backend), used("numba")]
    mix, moment = fastbuf.Mix([(buffer, 1) for buffer in parts]), 0
    mix.sample(8)
    with ThreadPoolExecutor(1) as other_thread:
        while interrupted(partial(mix.sample, 8), moment):
            assert all(other_thread.map(is_free, [core_of(buffer).lock for buffer in parts])), moment
            twin = fastbuf.Mix([(copy.deepcopy(buffer), 1) for buffer in parts])
            assert listed(mix.sample(8).ids) == listed(twin.sample(8).ids), f"at moment {moment}"
            moment += 1 if backend == "numba" else 1 + moment // 4
    assert moment > 50
