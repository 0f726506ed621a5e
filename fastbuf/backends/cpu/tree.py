"""The segment tree of masses. Parents are recomputed from their children, so totals cannot drift."""

from fastbuf._storage.layout import FAN_BITS, FAN_OUT
from fastbuf._storage.structs import Span, State, Tree
from fastbuf.backends.cpu.lowering.intrinsics import part, prefetch, reduced
from fastbuf.backends.cpu.lowering.jit import kernel


@kernel
def masses(tree: Tree) -> Span[float]:
    """The leaves."""
    start = tree.starts[len(tree.starts) - 1]
    return part(tree.sums, start, len(tree.sums) - start)


@kernel
def mass_of(s: State, priority: float) -> float:
    base = max(priority, s.floor) + s.eps
    return base if base == 0.0 or s.alpha == 1.0 else base**s.alpha


@kernel
def initial_priority(s: State) -> float:
    """The priority of a row that is added without one."""
    if len(s.tree.maxes) == 0:
        return s.max_priority
    return s.tree.maxes[0] if s.tree.maxes[0] > 0.0 else 1.0


@kernel
def _sum(node: Span[float]) -> float:
    return ((node[0] + node[1]) + (node[2] + node[3])) + ((node[4] + node[5]) + (node[6] + node[7]))


@kernel
def _refresh_extremes(tree: Tree, level: int, index: int) -> None:
    above_leaves = level == len(tree.starts) - 2
    first = tree.starts[level + 1] + index * FAN_OUT
    if len(tree.mins):
        children = part(tree.sums if above_leaves else tree.mins, first, FAN_OUT)
        least = 0.0
        for child in range(FAN_OUT):
            if children[child] > 0.0 and (least == 0.0 or children[child] < least):
                least = children[child]
        tree.mins[tree.starts[level] + index] = least
    if len(tree.maxes):
        if above_leaves:
            children = part(tree.priorities, index * FAN_OUT, FAN_OUT)
        else:
            children = part(tree.maxes, first, FAN_OUT)
        largest = 0.0
        for child in range(FAN_OUT):
            largest = max(largest, children[child])
        tree.maxes[tree.starts[level] + index] = largest


@kernel
def _refresh_level(tree: Tree, level: int, first: int, last: int) -> None:
    sums, parents, children = tree.sums, tree.starts[level], tree.starts[level + 1]
    for index in range(first, last + 1):
        sums[parents + index] = _sum(part(sums, children + index * FAN_OUT, FAN_OUT))
    if len(tree.mins) or len(tree.maxes):
        for index in range(first, last + 1):
            _refresh_extremes(tree, level, index)


@kernel
def refresh_range(tree: Tree, first: int, last: int) -> None:
    """Recompute the ancestors of the leaves from `first` to `last`, inclusive."""
    for level in range(len(tree.starts) - 2, -1, -1):
        first >>= FAN_BITS
        last >>= FAN_BITS
        _refresh_level(tree, level, first, last)


@kernel
def refresh_leaves(tree: Tree, nodes: Span[int]) -> None:
    """Recompute the ancestors of these leaves, a level at a time. `nodes` is used up."""
    sums = tree.sums
    for level in range(len(tree.starts) - 2, -1, -1):
        parents, children = tree.starts[level], tree.starts[level + 1]
        end = tree.starts[level + 2] if level + 2 < len(tree.starts) else len(sums)
        width = (end - children) // FAN_OUT
        if width <= len(nodes):  # near the root, each node would be done many times
            _refresh_level(tree, level, 0, width - 1)
            continue
        for i in range(len(nodes)):
            nodes[i] >>= FAN_BITS
            sums[parents + nodes[i]] = _sum(part(sums, children + nodes[i] * FAN_OUT, FAN_OUT))
        if len(tree.mins) or len(tree.maxes):
            for i in range(len(nodes)):
                _refresh_extremes(tree, level, nodes[i])


@kernel
def _pass(child: int, target: float, children: int, mass: float) -> tuple[int, float]:
    """Step over some children of this total mass if the target lies beyond them."""
    return child + children * (target >= mass), reduced(target, mass)


@kernel
def descend(tree: Tree, targets: Span[float], nodes: Span[int]) -> None:
    """For each target in [0, total], find the leaf of positive mass that covers it. `targets` is used up.

    All targets go down one level at a time, so that their cache misses overlap.
    """
    sums, depth = tree.sums, len(tree.starts)
    for i in range(len(nodes)):
        nodes[i] = 0
    for level in range(1, depth):
        start = tree.starts[level]
        below = tree.starts[level + 1] if level + 1 < depth else 0
        for i in range(len(nodes)):
            index, target = nodes[i], targets[i]
            node = part(sums, start + index * FAN_OUT, FAN_OUT)
            # Halve the node three times, by arithmetic: a branch would be mispredicted half the time.
            child, target = _pass(0, target, 4, (node[0] + node[1]) + (node[2] + node[3]))
            child, target = _pass(child, target, 2, node[child] + node[child + 1])
            child, target = _pass(child, target, 1, node[child])
            while node[child] == 0.0 and child > 0:  # rounding carried the target past the last mass
                child -= 1
                target = node[child]
            targets[i] = target
            nodes[i] = index = index * FAN_OUT + child
            if below:
                prefetch(sums, below + index * FAN_OUT)
