"""Time several jobs in turns, so that a noisy machine slows them all alike."""

import gc
import random
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np

TURN_SECONDS = 0.01
FEWEST_CALLS = 2


class Job(NamedTuple):
    """`call(x)` is timed for each `x` of the endless `inputs`. `check()` runs after the timing.

    `wait()` returns when a device has done all that the calls gave it. That counts as part of a turn.
    """

    call: Callable
    inputs: Iterator
    check: Callable = lambda: None
    wait: Callable = lambda: None


class Clock:
    """Plays rounds that were timed in turns back to pytest-benchmark, which reads it as its timer."""

    def __init__(self):
        self.now = 0.0

    def read(self):
        return self.now

    def play(self, benchmark, seconds):
        rounds = iter(seconds)

        def one_round():
            self.now += next(rounds)

        benchmark.pedantic(one_round, rounds=len(seconds))


CLOCK = Clock()


def time_in_turns(jobs, rounds):
    """Return the seconds a call of each job took in each round, and warn if the machine was busy."""
    start, others = perf_counter(), _seconds_of_others()
    seconds = take_turns(jobs, rounds)
    _warn_if_busy(_seconds_of_others() - others, perf_counter() - start)
    return seconds


def take_turns(jobs, rounds):
    """Return the seconds a call of each job took in each round."""
    turns = {name: turns_of(job) for name, job in jobs.items()}
    seconds = {name: [] for name in jobs}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            seconds[name].append(turns[name]())
    return seconds


def turns_of(job):
    """A function that gives the job one turn, and returns the seconds that a call took."""
    # Freeing a large block makes glibc keep smaller ones for reuse, as in any long-running program.
    # Without this, whether a peer's batches page-fault would depend on what ran before.
    np.empty(30 << 20, np.uint8)
    calls = _calls_per_turn(job)

    def turn():
        # The previous contender has evicted this one's caches, and its threads may still spin.
        _seconds_per_call(job, calls // 2)
        return _seconds_per_call(job, calls)

    return turn


def _seconds_of_others():
    """The processor time that has gone to other programs, including those of other virtual machines."""
    import psutil  # here, since the GPU benchmark runs without it

    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "steal", 0) - process_time()


def _warn_if_busy(others, elapsed):
    # Losing a core hurts contenders unequally, those with threads the most, and so inflates ratios.
    if others > 0.05 + 0.25 * elapsed:  # the system counts in ticks, too coarse for short runs
        message = f"other programs used {others / elapsed:.1f} cores meanwhile; do not publish this work"
        warnings.warn(message, stacklevel=1)


def _calls_per_turn(job):
    _seconds_per_call(job, FEWEST_CALLS)  # compiles
    calls = FEWEST_CALLS
    while (seconds := _seconds_per_call(job, calls)) * calls < TURN_SECONDS / 2:
        calls *= 2
    return max(FEWEST_CALLS, round(TURN_SECONDS / seconds))


def _seconds_per_call(job, calls):
    call, inputs = job.call, list(islice(job.inputs, calls))
    gc.disable()  # a collection would charge one contender for everyone's objects
    try:
        job.wait()
        start = perf_counter()
        for argument in inputs:
            _held = call(argument)  # as in a training loop, a batch lives until the next one arrives
        job.wait()
        return (perf_counter() - start) / calls
    finally:
        gc.enable()
