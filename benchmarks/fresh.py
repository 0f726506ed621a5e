"""Measurements that need a process of their own: resident memory and start-up."""

import ctypes
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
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
    script = START_UP.format(
        obs=setup.obs_space.shape, action=setup.action_space.shape, capacity=setup.capacity
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        seconds = [
            float(subprocess.check_output([sys.executable, "-c", script], env=environment))
            for _ in range(1 + min(rounds, 5) if warm else 1)
        ]
    return {"fastbuf": Result(seconds[1:] if warm else seconds)}


def memory(work, names, setup, rounds):
    release_buffers()
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results[name] = process.submit(_fill_and_weigh, name, setup).result()
            except Unavailable as reason:
                results[name] = reason
    return results


def _fill_and_weigh(name, setup):
    full_buffer(name, setup.scaled(0))  # imports and compiled code are no cost of a step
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
