"""Save and load a 5 GB buffer, next to `numpy.save` with fsync and `numpy.load` of as many bytes.

Run it alone: pytest benchmarks/test_checkpoint.py. It needs 16 GB of memory, and 5 GB of disk in pytest's
temporary folder, which --basetemp chooses. --scale shrinks it.
"""

import os
import tracemalloc

import numpy as np
import pytest

import fastbuf
from fastbuf import Field

FILE_BYTES = 5e9
EPISODE = 1000
ENVS = 8

# The observation, the action, frame_stack, and about how many bytes of the file each step takes.
KINDS = {
    "small": (Field((17,)), Field((6,)), None, 116),
    "atari": (Field((4, 84, 84), "uint8"), Field((), "int64"), 4, 7116),
}


@pytest.fixture(scope="module", params=KINDS)
def buffer(request):
    obs, action, frames, step_bytes = KINDS[request.param]
    capacity = int(FILE_BYTES * request.config.getoption("scale") / step_bytes)
    buffer = fastbuf.ReplayBuffer(capacity, obs, action, num_envs=ENVS, frame_stack=frames, output="numpy")
    rng = np.random.default_rng(0)
    if frames:
        film = rng.integers(0, 256, (EPISODE + frames, *obs.shape[1:]), np.uint8)
        seen = film[np.arange(EPISODE + 1)[:, None] + np.arange(frames)]
    else:
        seen = rng.random((EPISODE + 1, *obs.shape), np.float32)
    actions, rewards = np.ones((EPISODE, *action.shape), action.dtype), rng.random(EPISODE, np.float32)
    ends = np.arange(EPISODE) == EPISODE - 1
    for episode in range(capacity // EPISODE + 1):
        buffer.extend(seen[:-1], actions, rewards, seen[1:], ends, env_id=episode % ENVS)
    return buffer


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "file"
    (tmp_path / "file").unlink(missing_ok=True)  # pytest keeps its folders


@pytest.fixture
def array(request):
    return np.ones(int(FILE_BYTES * request.config.getoption("scale")), np.uint8)


def numpy_save(path, array):
    with open(path, "wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


@pytest.fixture
def checkpoint(buffer, path):
    buffer.save(path)
    return path


@pytest.fixture
def npy(array, path):
    numpy_save(path, array)
    return path


@pytest.fixture
def once(benchmark, record_property):
    """Time a call, and note the most that it allocated beyond what it returns."""

    def run(call):
        os.sync()
        tracemalloc.start()
        try:
            result = benchmark.pedantic(call)
            extra = tracemalloc.get_traced_memory()[1] - (0 if result is None else result.nbytes)
        finally:
            tracemalloc.stop()
        record_property("bytes of extra memory", extra)
        assert extra < 256e6
        return result

    return run


@pytest.mark.benchmark(group="save")
def test_save(once, buffer, path, record_property):
    once(lambda: buffer.save(path))
    record_property("bytes in the file", path.stat().st_size)


@pytest.mark.benchmark(group="load")
def test_load(once, buffer, checkpoint):
    assert len(once(lambda: fastbuf.load(checkpoint))) == len(buffer)


@pytest.mark.benchmark(group="save")
def test_numpy_save(once, array, path):
    once(lambda: numpy_save(path, array))


@pytest.mark.benchmark(group="load")
def test_numpy_load(once, array, npy):
    assert len(once(lambda: np.load(npy))) == len(array)
