"""How fast fastbuf's layout can be: `ideal.c`, compiled for one set-up and called without a lock or a check.

Each function turns a set-up into a `Job`.
"""

import ctypes
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, repeat
from pathlib import Path

import numpy as np
import torch

import fastbuf

from .contenders import Unavailable, full_buffer
from .data import single_steps, trajectory
from .jobs import touch
from .timing import Job

COLUMNS = ("obs", "action", "next_obs", "reward", "discount", "weight", "ids", "goal")
HEADER = 32
SHARED_BYTES = 1 << 20  # from here on, fastbuf always uses a second thread


class Ideal:
    """The compiled loops as `c`, with a full `ring` of random rows and the arrays of two `batches`."""

    def __init__(self, setup, size):
        if not shutil.which("cc"):
            raise Unavailable("there is no C compiler")
        step, frames, envs = trajectory(setup).at((0, 0)), setup.frame_stack or 1, setup.num_envs
        self.frame, row = step.obs.nbytes // frames, _row_size(setup)
        sizes = {"FRAME": self.frame, "FRAMES": frames, "ACTION": step.action.nbytes, "ROW": row}
        sizes |= {"ROWS": setup.capacity, "ENVS": envs, "STEPS": setup.n_step, "SIZE": size}
        sizes |= {"DRAWN": setup.capacity - (setup.n_step + frames) * envs, "EPISODE": setup.episode_length}
        self.c = _compiled(sizes | {"LEAVES": 8 ** -(-setup.capacity.bit_length() // 3)})

        self.ring = _aligned(setup.capacity, row)
        self.ring[:, HEADER] = np.random.default_rng(0).integers(256, size=setup.capacity)
        ctypes.c_void_p.in_dll(self.c, "ring").value = self.ring.ctypes.data
        widths = (step.obs.nbytes, step.action.nbytes, step.obs.nbytes, 4, 4, 4, 8, step.obs.nbytes)
        # A batch lives until the next one arrives, so two take turns.
        self.batches = [[_aligned(size, width) for width in widths] for _ in range(2)]
        self.point("batches", self.batches)
        if setup.prioritized:
            self.c.fill_tree()
            (ctypes.c_float * size).in_dll(self.c, "errors")[:] = abs(
                np.random.default_rng(0).normal(size=size)
            )

    def point(self, name, tables):
        addresses = np.array([[array.ctypes.data for array in arrays] for arrays in tables])
        target = ctypes.addressof(ctypes.c_char.in_dll(self.c, name))
        ctypes.memmove(target, addresses.ctypes.data, addresses.nbytes)

    def reading(self, fill, names=COLUMNS[:5], then=None):
        """A job that calls `fill`, and makes a tensor of each of these columns in the quickest known way."""
        turns = cycle([[batch[COLUMNS.index(name)] for name in names] for batch in self.batches[::-1]])
        to_tensor = torch._C._from_dlpack

        def call(arrays):
            fill()
            batch = touch([to_tensor(array.__dlpack__()) for array in arrays])
            return then() if then else batch

        def check():
            for batch in (dict(zip(COLUMNS, arrays, strict=True)) for arrays in self.batches):
                rows = self.ring[batch["ids"].view(np.int64)[:, 0], HEADER:]
                assert np.array_equal(batch["obs"][:, : self.frame], rows[:, : self.frame])
                assert batch["obs"].any()

        return Job(call, turns, check)


def _row_size(setup):
    spaces, options = (setup.obs_space, setup.action_space), {"frame_stack": setup.frame_stack}
    one, two = (fastbuf.ReplayBuffer(rows, *spaces, **options).nbytes for rows in (1, 2))
    return two - one


def _aligned(count, width):
    block = np.empty(count * width + 64, np.uint8)
    block.fill(0)  # so that every page is its own
    return block[-block.ctypes.data % 64 :][: count * width].reshape(count, width)


def _compiled(sizes):
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "ideal.so"), Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
        flags += [f"-D{name}={value}" for name, value in sizes.items()]
        subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


def sample(setup, size):
    ideal, helper = Ideal(setup, size), ThreadPoolExecutor(1)

    def shared():
        ideal.c.draw()
        other = helper.submit(ideal.c.second_half)
        ideal.c.first_half()
        other.result()

    return ideal.reading(shared if 2 * ideal.batches[0][0].nbytes >= SHARED_BYTES else ideal.c.sample)


def called(setup, size, loops, single):
    """The `loops` for `size` rows, and fastbuf's own job for a `single` one, as if with ideal kernels."""
    ideal = Ideal(setup, size)
    job = single(full_buffer("fastbuf", setup.but(capacity=2 * setup.episode_length * setup.num_envs)))
    loops = [getattr(ideal.c, name) for name in loops.split()]

    def call(argument):
        for loop in loops:
            loop()
        return job.call(argument)

    return Job(call, job.inputs, ideal.reading(None).check)


def with_goals(setup, size):
    ideal = Ideal(setup, size)
    return ideal.reading(ideal.c.with_goals, ("obs", "action", "next_obs", "goal"))


def episodes(setup, count):
    ideal = Ideal(setup, count * setup.episode_length)
    return ideal.reading(ideal.c.episodes)


def prioritized(setup, size):
    ideal = Ideal(setup, size)
    return ideal.reading(ideal.c.by_priority, COLUMNS[:6], ideal.c.update_priorities)


def add(setup):
    """A step of each env, or a whole episode of one. The inputs' addresses are known in advance."""
    steps = single_steps(setup) if setup.num_envs > 1 else [trajectory(setup).merge_axes()]
    ideal = Ideal(setup, len(steps[0].obs))
    inputs = [(x.obs, x.action, x.next_obs, x.reward, *[np.float32(~x.terminated)] * 4) for x in steps]
    ideal.point("inputs", inputs)
    ctypes.c_int64.in_dll(ideal.c, "input_count").value = len(inputs)

    def check():
        count, calls = (ctypes.c_int64.in_dll(ideal.c, name).value for name in ("count", "calls"))
        newest = inputs[(calls - 1) % len(inputs)][0][-1]
        assert ideal.ring[count - 1, HEADER:][: ideal.frame].tobytes() == newest.tobytes()

    return Job(lambda _: ideal.c.add(), repeat(None), check)
