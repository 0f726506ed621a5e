"""Fill in the `State` of a new buffer, wherever its memory is."""

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fastbuf._storage.batches import BatchLayout, Window
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Counters
from fastbuf._storage.structs import Grid, Head, Span, State, Tree


class Memory(Protocol):
    """Allocates blocks that start on a cache line and live as long as it does."""

    def empty(self, nbytes: int) -> int:
        """The address of a new block."""

    def zeros(self, nbytes: int) -> int:
        """The address of a new block of zeros."""

    def copy_of(self, data: bytes) -> int:
        """The address of a new block that holds `data`."""


def new_state(layout: Layout, key: int, memory: Memory, rows: int) -> State:
    """The state of an empty buffer whose ring is at the address `rows`."""

    s = State(capacity=layout.capacity, row_size=layout.row_size, key=key)
    s.rows = Span(rows, layout.ring_size)
    s.plain = table(memory, layout.plain)
    for leaf, terms in zip(layout.obs, layout.terms, strict=True):
        if terms:
            leaf.terms, s.history = table(memory, terms), max(s.history, leaf.frames)
    s.obs = table(memory, layout.obs)
    s.obs_size = layout.obs_size
    s.rewards = layout.rewards
    s.stacked = layout.stacked
    s.has_next = layout.has_next
    s.heads = zeros(memory, layout.envs, Head)
    s.head_obs = zeros(memory, layout.envs * layout.obs_size, ctypes.c_uint8)
    s.pool.page_entries = layout.page_entries
    if priority := layout.priority:
        s.prioritized = True
        s.alpha, s.eps, s.floor = priority.alpha, priority.eps, priority.floor
        s.priority_limit = priority.limit
        s.max_priority = 1.0
        s.beta, s.beta_increment = priority.beta, priority.beta_increment
        s.tree = new_tree(layout, memory)
        s.tree.maxes = zeros(memory, layout.max_nodes, ctypes.c_double)
        s.tree.priorities = zeros(memory, layout.priority_nodes, ctypes.c_double)
    return s


def new_tree(layout: Layout, memory: Memory) -> Tree:
    """A tree in which every mass is 0."""
    return Tree(
        starts=table(memory, [ctypes.c_int64(start) for start in layout.tree_starts]),
        sums=zeros(memory, layout.tree_nodes, ctypes.c_double),
        mins=zeros(memory, layout.min_nodes, ctypes.c_double),
    )


def new_grid(batch: BatchLayout, memory: Memory) -> Grid:
    window = batch.window or Window(1, "inside")
    grid = Grid(
        positions=table(memory, [ctypes.c_int64(positions) for positions in batch.positions]),
        width=batch.width,
        before=window.before,
        extra=batch.extra,
        numbers=batch.numbers,
        steps=window.rule.steps if window.rule else 1,
        stride=window.stride,
        windows=batch.window is not None,
        absorbs=window.boundary == "absorb",
        across=window.boundary == "cross",
        edge=window.boundary == "edge",
        last_obs=window.last_obs,
        time_major=window.time_major,
        padded=batch.may_pad,
        uneven=batch.uneven,
        widens=not batch.narrow,
    )
    if batch.listed:
        starts, lists = list_starts(batch)
        slots = np.full(1 + len(lists) * (batch.width + 1), -1, np.int32)
        for places, start in lists.items():
            slots[start:][list(places)] = range(len(places))
        grid.lists = table(memory, list(map(ctypes.c_int64, starts)))
        grid.slots = Span(memory.copy_of(slots.tobytes()), len(slots))
    return grid


def list_starts(batch: BatchLayout) -> tuple[list[int], dict[tuple[int, ...], int]]:
    """`Grid.lists`, and the start for each list of places. Columns with equal lists share their slots."""
    lists = {
        places: 1 + k * (batch.width + 1) for k, places in enumerate(dict.fromkeys(batch.listed.values()))
    }
    return [lists.get(batch.listed.get(column, ()), 0) for column in range(len(batch.fields))], lists


def zeros(memory: Memory, count: int, item: Any) -> Span[Any]:
    """`count` zeroed objects of a ctypes type."""
    return Span(memory.zeros(count * ctypes.sizeof(item)), count)


def table(memory: Memory, items: Sequence[Any]) -> Span[Any]:
    """A copy of these ctypes objects, one after the other."""
    return Span(memory.copy_of(b"".join(map(bytes, items))), len(items))


def counters_of(s: State, total_mass: float) -> Counters:
    return Counters(
        s.count,
        s.oldest,
        s.sampled,
        s.stale_updates,
        s.episodes,
        s.breaks,
        s.unshifted,
        s.pool.end - s.pool.start,
        s.max_priority,
        total_mass,
        s.truncations,
        s.double_endings,
    )
