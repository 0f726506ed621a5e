"""Measurements that need a process of their own: resident memory and start-up."""

import ctypes
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from time import perf_counter

import psutil

from .contenders import Unavailable, full_buffer
from .data import trajectory
from .jobs import check_sample
from .measure import Result, release_buffers

START_UP = """
from time import perf_counter
start = perf_counter()

import fastbuf
import numpy as np

obs, action = np.zeros({obs}, np.float32), np.zeros({action}, np.float32)
buffer = fastbuf.ReplayBuffer({capacity}, fastbuf.Field({obs}), fastbuf.Field({action}), output="numpy")
buffer.add(obs, action, 0.0, obs + 1, False, False)
assert buffer.sample(256).next_obs.all()
print(perf_counter() - start)
"""


def start_up(work, names, setup, rounds, *, warm):
    first, *later = _start_up_seconds(setup, 1 + min(rounds, 5))
    return {"fastbuf": Result(later if warm else [first])}


@cache
def _start_up_seconds(setup, runs):
    """Run the script several times with one new Numba cache, which the first run fills."""
    shapes = {"obs": setup.obs_space.shape, "action": setup.action_space.shape}
    command = [sys.executable, "-c", START_UP.format(capacity=setup.capacity, **shapes)]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(runs)]


def memory(work, names, setup, rounds):
    release_buffers()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # saves seconds for each process
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, context) as process:
            try:
                results[name] = process.submit(_fill_and_weigh, name, setup).result()
            except Unavailable as reason:
                results[name] = reason
    return results


def _fill_and_weigh(name, setup):
    full_buffer(name, setup.but(episode_length=10).scaled(0))  # imports and compiled code are not counted
    trajectory(setup)
    before, start = _resident_bytes(), perf_counter()
    buffer = full_buffer(name, setup)
    result = Result([perf_counter() - start], (_resident_bytes() - before) / setup.capacity)
    check_sample(buffer)
    return result


def _resident_bytes():
    gc.collect()
    # Freed memory that glibc keeps would hide growth before, and count as growth after.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return psutil.Process().memory_info().rss
