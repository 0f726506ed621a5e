"""Calls from several threads behave as if they were made one at a time."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import held, host, listed, make_buffer, make_replay, proportional

import fastbuf
from fastbuf import EmptyBufferError, Field

CALLS = 150


def together(*jobs):
    """Run jobs at once, switching threads as often as Python can, and return their results."""
    barrier = threading.Barrier(len(jobs))

    def run(job):
        barrier.wait()
        return job()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(run, jobs))
    finally:
        sys.setswitchinterval(interval)


def test_writers_get_distinct_ids_for_their_own_records(backend):
    buffer = make_buffer(backend, 4 * CALLS, {"x": Field((256,), "int32")})

    def write(first):
        return {listed(buffer.add(x=np.full(256, value))): value for value in range(first, first + CALLS)}

    results = together(*(partial(write, 1000 * writer) for writer in range(4)))
    written = {index: value for result in results for index, value in result.items()}
    assert sorted(written) == list(range(4 * CALLS))
    expected = np.array([written[index] for index in sorted(written)])
    assert (held(buffer)["x"] == expected[:, None]).all()


def test_samplers_share_one_stream_of_draws(backend):
    shared, alone = (make_buffer(backend, 1000, priority=proportional(beta_increment=1e-3)) for _ in range(2))
    for buffer in [shared, alone]:
        buffer.extend(x=np.zeros(1000))

    def draw(buffer, calls):
        return [listed(buffer.sample(16).ids) for _ in range(calls)]

    first, second = together(partial(draw, shared, CALLS), partial(draw, shared, CALLS))
    assert sorted(first + second) == sorted(draw(alone, 2 * CALLS))
    assert shared.stats() == alone.stats()


def test_an_update_is_never_seen_half_done(backend):
    buffer = make_buffer(backend, 8, {"x": Field((4096,), "int32")})
    ids = buffer.extend(x=np.zeros((8, 4096)))

    def write():
        for value in range(CALLS):
            buffer.update(ids, x=np.full((8, 4096), value, np.int32))

    def read():
        return {int(np.ptp(held(buffer)["x"])) for _ in range(CALLS)}

    assert together(write, read)[1] == {0}


@pytest.mark.parametrize(
    ("clearing", "calls"), [(False, CALLS), (True, CALLS), pytest.param(True, 20_000, marks=pytest.mark.soak)]
)
def test_learners_and_savers_see_whole_transitions_while_actors_overwrite(backend, tmp_path, clearing, calls):
    calls = calls if backend == "numba" else min(calls, 2000)  # the emulator is slow
    obs = Field((3, 512), "int32")
    buffer = make_replay(backend, 16, obs, num_envs=2, frame_stack=3, n_step=2, priority=proportional())
    frames = np.arange(3)[:, None] + np.zeros(512, np.int32)
    finished = []

    def act(env):
        # Every frame is filled with its own number, and the action repeats the first.
        try:
            for t in range(calls):
                first = 100_000 * env + t + 10 * (t // 5)
                buffer.add(frames + first, first, env + 1, frames + first + 1, t % 5 == 4, env_ids=[env])
                if clearing and t % 20 == 10:
                    buffer.clear()
        finally:
            finished.append(env)

    def check(batch):
        first = batch["action"][:, None, None]
        assert (batch["obs"] == frames + first).all()
        assert (batch["next_obs"] == frames + first + batch["steps"][:, None, None]).all()
        assert (batch["reward"] == (batch["action"] // 100_000 + 1) * (2 - 0.5 ** (batch["steps"] - 1))).all()

    def learn():
        while len(finished) < 2:
            try:
                batch = host(buffer.sample(8))
            except EmptyBufferError:
                continue
            check(batch)
            buffer.update_priorities(batch["ids"], 1 + batch["ids"] % 7)

    def sweep():
        while len(finished) < 2:
            for batch in buffer.epoch(4):
                check(host(batch))

    def save():
        while len(finished) < 2:
            buffer.save(tmp_path / "file")
            loaded = fastbuf.load(tmp_path / "file")
            check(held(loaded))
            assert loaded.stats()["total_mass"] == loaded.priorities(loaded.ids()).sum()

    together(partial(act, 0), partial(act, 1), learn, sweep, save)
    check(held(buffer))
    assert buffer.stats()["added"] == 2 * calls
    assert buffer.stats()["total_mass"] == host(buffer.priorities(buffer.ids())).sum()


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_a_free_threaded_python_keeps_its_gil_off():
    """Importing an extension module that is not ready for that would turn it on."""
    buffer = make_buffer("numba")
    buffer.add(x=1)
    buffer.sample(1)
    assert not sys._is_gil_enabled()
