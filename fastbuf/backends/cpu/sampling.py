"""Choose the ids of a batch. Every held row is a whole transition, so no draw is ever rejected."""

from typing import Any

import numpy as np

from fastbuf._storage.protocol import OWN_BETA
from fastbuf._storage.structs import Span, State, Tree
from fastbuf.backends.cpu.intake import Intake
from fastbuf.backends.cpu.lowering.intrinsics import multiply_high, part
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.rows import id_of
from fastbuf.backends.cpu.tree import descend, masses

_FLOAT_STEPS = 2**53
# Rounding beta to float32 costs a weight up to 3e-8 * -log(ratio) of its value.
_SMALL_RATIO = 1e-4


@kernel
def random_bits(s: State, i: int) -> Any:
    """Draw `s.draws + i` of SplitMix64. It depends on no other draw, so any backend can repeat it."""
    bits = np.uint64(s.key) + np.uint64(s.draws + i) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def random_fraction(s: State, i: int) -> float:
    return multiply_high(random_bits(s, i), _FLOAT_STEPS) / _FLOAT_STEPS


@kernel
def count_draws(s: State, draws: int, numbers: int) -> None:
    """Finish a batch of `draws` that used this many random numbers."""
    s.sampled += draws
    s.draws += numbers
    s.beta = min(s.beta + s.beta_increment, 1.0)


@kernel
def draw(s: State, intake: Intake, tree: Tree, ids: Span[int], weights: Span[float], beta: float) -> bool:
    """Fill in `ids` and `weights`, by the tree's masses if it has any. False if there is nothing to draw."""
    if len(tree.sums):
        if not tree.sums[0] > 0.0:
            return False
        _draw_by_mass(s, intake, tree, ids, weights, s.beta if beta == OWN_BETA else beta)
        return True
    if s.count == s.oldest:
        return False
    for i in range(len(ids)):
        ids[i] = s.oldest + multiply_high(random_bits(s, i), s.count - s.oldest)
        weights[i] = 1.0
    return True


@inlined
def _draw_by_mass(
    s: State, intake: Intake, tree: Tree, ids: Span[int], weights: Span[float], beta: float
) -> None:
    leaves = masses(tree)
    least = total = tree.sums[0]
    for first in range(0, len(ids), len(intake.numbers)):
        rows = part(ids, first, min(len(intake.numbers), len(ids) - first))
        for i in range(len(rows)):
            intake.numbers[i] = random_fraction(s, first + i) * total
        descend(tree, intake.numbers, rows)
        for i in range(len(rows)):
            least = min(least, leaves[rows[i]])
    if len(tree.mins):
        least = tree.mins[0]
    for i in range(len(ids)):
        # (len * P) ** -beta over its largest value: len and the total cancel out.
        ratio = least / leaves[ids[i]]
        # The result is float32, and single precision is twice as quick and exact enough.
        weights[i] = float(np.float32(ratio) ** np.float32(beta)) if ratio > _SMALL_RATIO else ratio**beta
        ids[i] = id_of(s, ids[i])
