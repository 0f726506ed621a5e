"""Draw from all shards as from one buffer, in one round trip, although writers keep changing their masses.

Dealing out a batch by mass would take a round trip to learn the masses first. Instead, each shard's draws
arrive on a clock of its own, as a Poisson process whose rate is its mass right then. Merged by time, each
arrival is from a shard with probability mass / total, independently of the others and of the times. So the
earliest arrivals are a batch, already shuffled. The last known total only sets the deadline up to which
shards send theirs: a poor guess costs spare rows or another round, but no exactness.

Times are kept as logarithms, since masses range from 1e-308 to 1e307.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastbuf._core.totals import Totals
from fastbuf._storage.batches import Positions, Window
from fastbuf.arrays import Array

# Standard deviations of spare arrivals. With 2, at most one batch in fifty needs a second round.
_SPARE = 2.0


class ReadRequest(NamedTuple):
    """What the learner wants of each row or window that it reads."""

    fields: dict[str, Positions] | None
    window: Window | None
    n_step: int
    gamma: float


class Drawn(NamedTuple):
    """One shard's arrivals, and what they were drawn from."""

    totals: Totals
    times: Array
    columns: dict[int, Array]  # only those that were asked for, by their numbers
    masses: Array | None


def deadline(rows: int, total: float) -> float:
    """A time by which `rows` draws have very likely arrived, if the total mass is still this."""
    if not total:
        return -math.inf
    return math.log(rows + _SPARE * (math.sqrt(rows) + 1)) - math.log(min(total, sys.float_info.max))


def arrivals(random: np.random.Generator, mass: float, rows: int, deadline: float) -> Array:
    """The times of a shard's draws up to the deadline. No more than `rows` of them can be wanted."""
    if not mass:
        return np.empty(0)
    times: Array = np.log(random.standard_exponential(rows).cumsum()) - math.log(mass)
    return times[: times.searchsorted(deadline)]


def places(times: Sequence[Array], rows: int) -> list[Array]:
    """For each shard, where its first arrivals stand among the `rows` earliest of all."""
    order = np.concatenate(times).argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    parts = np.split(ranks, np.cumsum([len(part) for part in times[:-1]], dtype=np.int64))
    return [part[part < rows] for part in parts]


def weights(masses: Array, least: float, betas: list[float]) -> Array:
    """`(len * P) ** -beta` over its largest value, in which the global length and total cancel out.

    `masses` are those of one call for each of `betas`. `least` is the least mass in any shard, or infinity
    to normalize each call by its batch.
    """
    calls = masses.reshape(len(betas), -1)
    result: Array = (np.minimum(least, calls.min(1, keepdims=True)) / calls) ** np.array(betas)[:, None]
    return result
