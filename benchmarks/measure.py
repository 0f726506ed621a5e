"""What a work is, and how its contenders are built and timed."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .contenders import CONTENDERS, Unavailable, full_buffer
from .data import Setup
from .timing import time_in_turns

LIBRARY = "the best library"


class Target(NamedTuple):
    """A goal for fastbuf, which the report judges. No test fails for missing one.

    `kind` is "faster" (at least `value` times as fast as `against`), "within" (at most `value` times the
    cost of `against`) or "limit" (at most `value` seconds or bytes). `against=None` is the fastest peer, and
    `LIBRARY` the fastest that is not written by hand.
    """

    kind: str
    value: float
    against: str | None = None


class Result(NamedTuple):
    seconds: list[float]  # one for each round
    bytes_per_step: float | None = None


_buffers = {}  # full buffers of one set-up, kept because the next work often wants the same


def release_buffers():
    _buffers.clear()
    gc.collect()


def job_of(work, name, setup):
    if any(buffer.setup != setup for buffer in _buffers.values()):
        release_buffers()
    if name in work.references:
        return work.references[name](setup)
    if name not in _buffers:
        _buffers[name] = full_buffer(name, setup)
    return work.job(_buffers[name])


def in_turns(work, names, setup, rounds):
    """Give each name a `Result`, or the `Unavailable` that keeps it out."""
    jobs, results = {}, {}
    for name in names:
        try:
            jobs[name] = job_of(work, name, setup)
        except Unavailable as reason:
            results[name] = Unavailable(str(reason))  # without the traceback, which holds the buffers
    for name, seconds in time_in_turns(jobs, rounds).items():
        try:
            jobs[name].check()
        except AssertionError as error:
            raise AssertionError(f"in a batch from {name}: {error}") from error
        results[name] = Result(seconds)
    return results


@dataclass(frozen=True, eq=False)
class Work:
    """One row of the report."""

    name: str  # for `-k`, so no name may be part of another
    title: str
    setup: Setup
    job: Callable | None = None  # full buffer -> Job
    targets: tuple[Target, ...] = (Target("faster", 1),)
    contenders: tuple[str, ...] = CONTENDERS
    references: dict[str, Callable] = field(default_factory=dict)  # name -> (set-up -> Job); not buffers
    measure: Callable = in_turns
    headline: bool = False  # also shown in the README and the chart
    curve: str | None = None  # the panel of the chart that plots this work against its capacity
