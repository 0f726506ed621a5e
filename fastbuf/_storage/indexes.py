"""Allocate the indexes that windows, goals and samplers draw from.

An index is derived from the ring, is built on first use, and catches up with new rows when it is next used.
So adding costs the same with or without one, and checkpoints leave them out.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fastbuf._storage.layout import TRACKS, Layout
from fastbuf._storage.state import Memory, new_tree, zeros
from fastbuf._storage.structs import Index, Span, State, Track, offset_of
from fastbuf.arrays import Array

# Beyond this many, the one that has gone unused for longest is dropped.
MAX_INDEXES = 8

# The members of a `StartRule`, and whether its starts are drawn by priority.
Key = tuple[int, int, int, bool]
OF_TRACKS: Key = (TRACKS, 0, 0, False)


class CheckedMemory(Memory, Protocol):
    def check_fits(self, what: str, nbytes: int, fix: str) -> None: ...


@dataclass
class Kept:
    """An index in the backend's memory."""

    slot: int
    address: int
    nbytes: int
    changes: int | None = None  # for a backend to note when it last caught up
    pinned: bool = False  # whether a CUDA graph uses it, so that it must stay


class Indexes:
    """The indexes of one buffer. `write(address, data)` changes the backend's memory."""

    def __init__(
        self,
        layout: Layout,
        state: int,
        new_memory: Callable[[], CheckedMemory],
        write: Callable[[int, bytes], Any],
    ) -> None:
        self._layout, self._state, self._new_memory, self._write = layout, state, new_memory, write
        self._kept: dict[Key, Kept] = {}  # least recently used first
        self._table_memory = new_memory()
        self._table = 0
        self._in_slots: dict[int, list[Memory]] = {}

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in self._kept.values())

    def has(self, key: Key) -> bool:
        return key in self._kept

    def get(self, key: Key) -> Kept:
        kept = self._kept.pop(key, None) or self._new(*key)
        self._kept[key] = kept
        return kept

    def _new(self, kind: int, length: int, stride: int, weighted: bool) -> Kept:
        if sum(kept.pinned for kept in self._kept.values()) == MAX_INDEXES:
            raise ValueError(
                f"A buffer keeps {MAX_INDEXES} indexes, one for each length, boundary and stride, and CUDA "
                "graphs use them all. Capture fewer kinds, or pass boundary='pad' and no stride."
            )
        layout, memory = self._layout, self._new_memory()
        # At most half full, unless slots could then not be numbered in 32 bits.
        slots = min(1 << (2 * layout.capacity - 1).bit_length(), 1 << 31) if layout.envs > 1 else 0
        tallied = layout.envs > 1 and not weighted
        by_row = (
            layout.capacity * ctypes.sizeof(Track) + 4 * slots
            if kind == TRACKS
            else layout.capacity * (1 + 4 * tallied) + 8 * layout.tree_nodes
        )
        nbytes = by_row + 8 * layout.envs * (length + 4)
        memory.check_fits("An index of this buffer's episodes", nbytes, "Lower the capacity, or the length.")
        index = Index(kind=kind, width=length, stride=stride, weighted=weighted)
        index.seen, index.firsts, index.gone = (zeros(memory, layout.envs, ctypes.c_int64) for _ in range(3))
        if kind == TRACKS:
            index.env_bits = (layout.envs - 1).bit_length()
            index.tracks = zeros(memory, layout.capacity, Track)
            index.slots = zeros(memory, slots, ctypes.c_int32)
        else:
            index.recent = zeros(memory, layout.envs * length, ctypes.c_int64)
            index.tree = new_tree(layout, memory)
            index.valid = zeros(memory, layout.capacity, ctypes.c_bool)
            if tallied:
                index.completed = zeros(memory, layout.envs, ctypes.c_int64)
                index.tally = zeros(memory, layout.capacity, ctypes.c_int32)

        self._table = self._table or self._table_memory.zeros(MAX_INDEXES * ctypes.sizeof(Index))
        if len(self._kept) == MAX_INDEXES:
            del self._kept[next(key for key, kept in self._kept.items() if not kept.pinned)]
        slot = min(set(range(MAX_INDEXES)) - {kept.slot for kept in self._kept.values()})
        address = self._table + slot * ctypes.sizeof(Index)
        # Kernels follow whatever the slot holds, so around the write both its old and new memory must live.
        self._in_slots.setdefault(slot, []).append(memory)
        self._write(address, bytes(index))
        self._write(self._state + offset_of(State, "indexes"), bytes(Span(self._table, len(self._in_slots))))
        self._in_slots[slot] = [memory]
        return Kept(slot, address, nbytes)


def ids_where(valid: Array, oldest: int) -> Array:
    """The ids of the rows that a mask over the ring marks, oldest first."""
    return np.flatnonzero(np.roll(valid, -oldest % len(valid))) + oldest
