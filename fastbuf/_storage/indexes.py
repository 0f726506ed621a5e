"""Allocate the indexes that sequences and hindsight draw from.

An index is derived from the ring, is built on first use, and catches up with new rows when it is next used.
So adding costs the same with or without one, and checkpoints leave them out.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fastbuf._storage.layout import JUMP_LEVELS, JUMPS, Layout
from fastbuf._storage.state import Memory, new_tree, zeros
from fastbuf._storage.structs import Index, Jump, Span, State, offset_of

# Beyond this many, the one that has gone unused for longest is dropped.
MAX_INDEXES = 8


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
        self._kept: dict[tuple[int, int], Kept] = {}  # least recently used first
        self._table_memory = new_memory()
        self._table = 0
        self._in_slots: dict[int, list[Memory]] = {}

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in self._kept.values())

    def has(self, kind: int, length: int = 0) -> bool:
        return (kind, length) in self._kept

    def get(self, kind: int, length: int = 0) -> Kept:
        """The index of JUMPS, or that of windows of this length, INSIDE episodes or ACROSS them."""
        kept = self._kept.pop((kind, length), None) or self._new(kind, length)
        self._kept[kind, length] = kept
        return kept

    def _new(self, kind: int, length: int) -> Kept:
        if sum(kept.pinned for kept in self._kept.values()) == MAX_INDEXES:
            raise ValueError(
                f"A buffer keeps {MAX_INDEXES} indexes, one for each length and boundary of sequences, and "
                "CUDA graphs use them all. Capture fewer kinds, or pass boundary='pad', which needs none."
            )
        layout, memory = self._layout, self._new_memory()
        width = JUMP_LEVELS + 1 if kind == JUMPS else length
        by_row = (
            layout.capacity * ctypes.sizeof(Jump)
            if kind == JUMPS
            else layout.capacity + 8 * layout.tree_nodes
        )
        nbytes = by_row + 8 * layout.envs * (width + 2)
        memory.check_fits("An index of this buffer's episodes", nbytes, "Lower the capacity, or the length.")
        index = Index(kind=kind, width=width)
        index.recent = zeros(memory, layout.envs * width, ctypes.c_int64)
        index.seen = zeros(memory, layout.envs, ctypes.c_int64)
        index.firsts = zeros(memory, layout.envs, ctypes.c_int64)
        if kind == JUMPS:
            index.jumps = zeros(memory, layout.capacity, Jump)
        else:
            index.tree = new_tree(layout, memory)
            index.valid = zeros(memory, layout.capacity, ctypes.c_bool)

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
