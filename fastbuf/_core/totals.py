"""Read sums and extremes off the trees that a buffer draws from.

Every function needs the lock. They wait for a GPU, but scan nothing unless they say so.
"""

import math
from typing import NamedTuple

import numpy as np

from fastbuf._core.core import Core
from fastbuf._storage.batches import Window
from fastbuf._storage.layout import FAN_BITS, FAN_OUT, Layout
from fastbuf._storage.protocol import Store
from fastbuf._storage.schema import Schema
from fastbuf._storage.structs import Tree
from fastbuf.arrays import as_array


class Totals(NamedTuple):
    """Of all that a read may draw."""

    mass: float  # their number, if draws are uniform
    least: float = math.inf  # the least positive mass, if there is one and weights go by it


def masses(core: Core[Schema], window: Window | None) -> Totals:
    """Of the rows, or of the starts of this window."""
    store, weighted = core.store, core.layout.priority is not None
    if window and window.rule:
        return _of_tree(store, store.reader.start_tree(window.rule, weighted))
    return _of_tree(store, store.state().tree) if weighted else Totals(len(store.held()))


def leading_priority(core: Core[Schema]) -> float:
    """The largest seen, or with `initial="held"` the largest held."""
    if core.priority_options("max_priority").initial == "held":
        return _sum(core.store, core.store.state().tree.maxes.address, 0, 1)
    return core.max_priority


def _of_tree(store: Store, tree: Tree) -> Totals:
    least = _sum(store, tree.mins.address, 0, 1) if tree.mins.count else 0.0
    return Totals(_sum(store, tree.sums.address, 0, 1), least or math.inf)


def count_choices(core: Core[Schema], window: Window | None, newest: int) -> int:
    """How many of the `newest` rows a sampler may choose."""
    store, layout, held = core.store, core.layout, core.held()
    ids = held[max(len(held) - newest, 0) :]
    if not (window and window.rule):
        return len(ids)
    tree = store.reader.start_tree(window.rule, False)  # in which a start has mass 1
    first, stop = ids.start % layout.capacity, ids.stop % layout.capacity
    wrapped = _of_tree(store, tree).mass if ids and stop <= first else 0.0
    return int(wrapped + _mass_before(store, layout, tree, stop) - _mass_before(store, layout, tree, first))


def log_decayed_mass(core: Core[Schema], window: Window | None, half_life: float) -> float:
    """The logarithm of the sum of `0.5 ** (age / half_life)` over all choices. It scans a window's starts."""
    held, rate = core.held(), math.log(2) / half_life
    if not (window and window.rule):
        return math.log(math.expm1(-rate * len(held)) / math.expm1(-rate)) if held else -math.inf
    ages = held.stop - 1 - as_array("starts", core.starts(window))
    if not len(ages):
        return -math.inf
    with np.errstate(under="ignore"):
        return math.log(np.exp(-rate * (ages - ages.min())).sum()) - rate * int(ages.min())


def _mass_before(store: Store, layout: Layout, tree: Tree, node: int) -> float:
    mass = 0.0
    for start in reversed(layout.tree_starts[1:]):
        if elder := node % FAN_OUT:
            mass += _sum(store, tree.sums.address, start + node - elder, elder)
        node >>= FAN_BITS
    return mass


def _sum(store: Store, address: int, first: int, count: int) -> float:
    nodes = np.empty(count, np.float64)
    store.read(address + first * nodes.itemsize, nodes)
    return float(nodes.sum())
