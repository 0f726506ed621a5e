"""Read sums and extremes off the trees that a buffer draws from. It waits for a GPU, but scans nothing."""

import math
from typing import NamedTuple

import numpy as np

from fastbuf._storage.layout import FAN_BITS, FAN_OUT, Layout
from fastbuf._storage.protocol import Store
from fastbuf._storage.structs import Tree


class Totals(NamedTuple):
    """Of all that a read may draw."""

    mass: float  # their number, if draws are uniform
    least: float = math.inf  # the least positive mass, if there is one and weights go by it


def of_tree(store: Store, tree: Tree) -> Totals:
    least = _sum(store, tree.mins.address, 0, 1) if tree.mins.count else 0.0
    return Totals(_sum(store, tree.sums.address, 0, 1), least or math.inf)


def largest_held(store: Store) -> float:
    return _sum(store, store.state().tree.maxes.address, 0, 1)


def count_marked(store: Store, layout: Layout, tree: Tree, ids: range) -> int:
    """How many of these held ids have mass 1 in a tree whose other masses are 0."""
    first, stop = ids.start % layout.capacity, ids.stop % layout.capacity
    wrapped = of_tree(store, tree).mass if ids and stop <= first else 0.0
    return int(wrapped + _mass_before(store, layout, tree, stop) - _mass_before(store, layout, tree, first))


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
