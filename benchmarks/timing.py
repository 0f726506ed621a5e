"""Time several jobs in turns, so that a noisy machine slows them all alike."""

import gc
import random
from collections.abc import Callable, Iterator
from itertools import islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

TURN_SECONDS = 0.01
FEWEST_CALLS = 2


class Job(NamedTuple):
    """`call(x)` is timed for each `x` of the endless `inputs`. `check()` runs after the timing."""

    call: Callable
    inputs: Iterator
    check: Callable = lambda: None


def time_in_turns(jobs, rounds):
    """Return the seconds a call of each job took in each round."""
    # Freeing a large block makes glibc keep smaller ones for reuse, as in any long-running program.
    # Without this, whether a peer's batches page-fault would depend on what ran before.
    np.empty(30 << 20, np.uint8)

    calls = {name: _calls_per_turn(job) for name, job in jobs.items()}
    seconds = {name: [] for name in jobs}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            # The previous contender has evicted this one's caches, and its threads may still spin.
            _seconds_per_call(jobs[name], calls[name] // 2)
            seconds[name].append(_seconds_per_call(jobs[name], calls[name]))
    return seconds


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
        start = perf_counter()
        for argument in inputs:
            _held = call(argument)  # as in a training loop, a batch lives until the next one arrives
        return (perf_counter() - start) / calls
    finally:
        gc.enable()
