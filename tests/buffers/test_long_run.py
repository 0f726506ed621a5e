"""An hour of compression, priorities, sequences and checkpoints. `--minutes` shortens it."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_same

import fastbuf
from fastbuf import Field

ENVS, CAPACITY, SIDE, STACK = 16, 20_011, 48, 4
MARKS = 20


class Game:
    """A frame follows from its number. Frames range from blank to pure noise, so their packed sizes vary."""

    def __init__(self, random):
        self._random, self._newest = random, np.arange(ENVS) << 40
        self._pictures = random.integers(256, size=(101, SIDE * SIDE), dtype=np.uint8)
        self._pictures *= np.arange(SIDE * SIDE) < np.linspace(0, SIDE * SIDE, 101)[:, None]

    def stacks(self, newest):
        numbers = newest[..., None] + np.arange(1 - STACK, 1)
        frames = self._pictures[numbers * 37 % 101]
        frames[..., :8] = numbers[..., None].view(np.uint8)
        return frames.reshape(*numbers.shape, SIDE, SIDE)

    def step(self):
        """The action is the number of the newest frame of `obs`."""
        newest, (terminated, truncated) = self._newest, self._random.random((2, ENVS)) < 0.01
        self._newest = newest + np.where(terminated | truncated, 1000, 1)
        return self.stacks(newest), newest, newest % 5, self.stacks(newest + 1), terminated, truncated


def allocated_blocks():
    """Without the attribute names that Python's type cache holds, up to some thousands."""
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return sys.getallocatedblocks()


def usage(buffer):
    blocks = allocated_blocks()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    handles = len(os.listdir("/proc/self/fd")) + threading.active_count()
    return buffer.nbytes + buffer.batch_nbytes, resident, blocks, handles


def test_loading_frames_of_new_sizes_leaves_nothing_behind(tmp_path):
    random, blocks = np.random.default_rng(0), []
    for first in (0, 300, 600):
        frames = random.integers(256, size=(301, 2048), dtype=np.uint8)
        frames *= np.arange(2048) < first + np.arange(301)[:, None]
        buffer = fastbuf.ReplayBuffer(300, Field((2048,), "uint8"), Field(), compress=True, output="numpy")
        buffer.extend(frames[:-1], np.zeros(300), np.zeros(300), frames[1:], np.zeros(300, bool))
        buffer.save(tmp_path / "buffer.npz")
        fastbuf.load(tmp_path / "buffer.npz")
        blocks.append(allocated_blocks())
    assert blocks[2] - blocks[1] < 200


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat(request, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "buffer.npz"
    game, spaces = Game(random), (Field((STACK, SIDE, SIDE), "uint8"), Field((), "int64"))
    options = {"num_envs": ENVS, "frame_stack": STACK, "n_step": 3, "output": "numpy", "seed": 0}
    buffer = fastbuf.ReplayBuffer(CAPACITY, *spaces, compress=True, priority=fastbuf.Prioritized(), **options)

    def train():
        for _ in range(8):
            buffer.add(*game.step())
        batch = buffer.sample(32)
        assert np.array_equal(batch.obs, game.stacks(batch.action))
        assert np.array_equal(batch.next_obs, game.stacks(batch.action + batch.steps))
        buffer.update_priorities(batch.ids, 10 ** random.uniform(-3, 3, 32))
        batch = buffer.sample_sequences(4, 8, boundary=str(random.choice(["inside", "pad", "cross"])))
        assert np.array_equal(batch.obs[batch.valid], game.stacks(batch.action[batch.valid]))
        buffer.update_priorities(batch.ids[:, 0], 10 ** random.uniform(-3, 3, 4))

    def lap():
        """The run goes on with the first buffer, because a loaded one would start without its leaks."""
        for _ in range(CAPACITY // (8 * ENVS) + 1):
            train()
        buffer.save(path)
        assert_same(fastbuf.load(path).sample(32), buffer.sample(32))

    for _ in range(2):
        lap()
    marks, seconds = np.zeros((MARKS, 4), np.int64), 60 * request.config.getoption("--minutes")
    start = time.monotonic()
    for mark in range(MARKS):
        lap()
        while time.monotonic() < start + seconds * (mark + 1) / MARKS:
            lap()
        marks[mark] = usage(buffer)
    print(f"{buffer.stats()['added']:,} steps. Buffer's bytes, resident bytes, objects, handles:\n{marks}")

    early, late = marks[: MARKS // 4].max(0), marks[-MARKS // 4 :].max(0)
    assert early[0] < CAPACITY * SIDE * SIDE, "nothing is compressed"
    assert (late - early <= [early[0] // 20, 16 << 20, 200, 0]).all()
    assert list(tmp_path.iterdir()) == [path]
