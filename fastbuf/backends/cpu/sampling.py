"""Draw ids, uniformly or by priority. Every held row is a whole transition, so no draw is ever rejected."""

from typing import Any

import numpy as np

from fastbuf._storage.protocol import OWN_BETA
from fastbuf._storage.structs import Span, State, Tree
from fastbuf.backends.cpu.indexes import index_at
from fastbuf.backends.cpu.intake import Intake, array_bytes, intake_at
from fastbuf.backends.cpu.lowering.intrinsics import as_float32s, as_ints, multiply_high, part
from fastbuf.backends.cpu.lowering.jit import Object, inlined, kernel
from fastbuf.backends.cpu.rows import id_of, state_at
from fastbuf.backends.cpu.tree import descend, masses

_FLOAT_STEPS = 2**53
# Rounding beta to float32 costs a weight up to 3e-8 * -log(ratio) of its value.
_SMALL_RATIO = 1e-4


@kernel
def split_mix(key: Any, number: int) -> Any:
    """That number of SplitMix64's stream. It depends on no other, so any backend can repeat it."""
    bits = np.uint64(key) + np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def random_bits(s: State, i: int) -> Any:
    return split_mix(s.key, s.draws + i)


@kernel
def random_fraction(s: State, i: int) -> float:
    return fraction_of(random_bits(s, i))


@kernel
def fraction_of(bits: Any) -> float:
    return multiply_high(bits, _FLOAT_STEPS) / _FLOAT_STEPS


@kernel
def count_draws(s: State, draws: int, group: int, numbers: int) -> None:
    """Finish `draws`, in calls of `group`, that each used this many random numbers."""
    s.sampled += draws
    s.draws += draws * numbers
    for _ in range(0, draws, group):
        s.beta = min(s.beta + s.beta_increment, 1.0)


def choose(
    state: int, intake: int, ids: Object, weights: Object, index: int, group: int, numbers: int, beta: float
) -> bool:
    """`draw` into two arrays, from the starts in an index or, if that is 0, from all rows."""
    s = state_at(state)
    tree = index_at(index).tree if index else s.tree
    id_items, weight_items = as_ints(array_bytes(ids, 8)), as_float32s(array_bytes(weights, 4))
    return draw(s, intake_at(intake), tree, id_items, weight_items, group, numbers, beta)


@kernel
def draw(
    s: State,
    intake: Intake,
    tree: Tree,
    ids: Span[int],
    weights: Span[float],
    group: int,
    numbers: int,
    beta: float,
) -> bool:
    """Draw as calls of `group` would, by the tree's masses if it has any. False if there is nothing."""
    if not (tree.sums[0] > 0.0 if len(tree.sums) else s.count > s.oldest):
        return False
    own, key, oldest, size = s.beta, s.key, s.oldest, s.count - s.oldest
    for first in range(0, len(ids), group):
        some_ids, some_weights = part(ids, first, group), part(weights, first, group)
        if len(tree.sums):
            used = own if beta == OWN_BETA else beta
            _draw_by_mass(s, intake, tree, some_ids, some_weights, first * numbers, used)
            own = min(own + s.beta_increment, 1.0)
        else:
            number = s.draws + first * numbers
            for i in range(group):
                some_ids[i] = oldest + multiply_high(split_mix(key, number + i), size)
                some_weights[i] = 1.0
    return True


@inlined
def _draw_by_mass(
    s: State, intake: Intake, tree: Tree, ids: Span[int], weights: Span[float], number: int, beta: float
) -> None:
    leaves = masses(tree)
    least = total = tree.sums[0]
    for first in range(0, len(ids), len(intake.numbers)):
        rows = part(ids, first, min(len(intake.numbers), len(ids) - first))
        for i in range(len(rows)):
            intake.numbers[i] = random_fraction(s, number + first + i) * total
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
