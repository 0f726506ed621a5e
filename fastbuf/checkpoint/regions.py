"""Where the arrays of a checkpoint lie in a store's memory. Nothing else here knows the row layout."""

import ctypes
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastbuf._storage.layout import IS_PLACEHOLDER, IS_TRUNCATED, Layout
from fastbuf._storage.protocol import Store
from fastbuf._storage.structs import Head, Header, offset_of
from fastbuf.arrays import Array
from fastbuf.checkpoint.manifest import HAS_NEXT_ARRAY, HEAD_ARRAYS, HEADER_ARRAYS, PRIORITY_ARRAY, Manifest
from fastbuf.nesting import leaves_of

# Derived when a checkpoint is loaded, and so not part of the file.
POOL_POSITIONS = "rows/_pool"
_MAX_ITEM_BYTES = 2**31 - 1  # NumPy's limit


@dataclass(frozen=True)
class Region:
    """Items of one size in a circle of pages. The ring is a circle of one page, and its positions are ids."""

    store: Store
    pages: Sequence[int]
    page_items: int
    item_size: int
    places: dict[str, tuple[int, int]]  # each array's offset and size within an item

    def read(self, first: int, count: int, names: Collection[str]) -> dict[str, Array]:
        """The bytes of those arrays that are among `names`, for `count` items from position `first`."""
        block = np.empty((count, self.item_size), np.uint8)
        for address, piece in self._pieces(first, block):
            self.store.read(address, piece)
        return {
            name: _column(block, *place).copy().reshape(-1).view(np.uint8)
            for name, place in self.places.items()
            if name in names
        }

    def pack(self, count: int, arrays: dict[str, Array], skip: int) -> Array:
        """A block for `write`, of these `count` items but for the first `skip`. Other bytes are zero."""
        block = np.zeros((max(count - skip, 0), self.item_size), np.uint8)
        for name, (offset, size) in self.places.items() if len(block) else ():
            source = arrays[name].view(np.uint8).reshape(count, size)[skip:]
            _column(block, offset, size)[...] = _column(source, 0, size)
        return block

    def write(self, first: int, block: Array) -> None:
        for address, piece in self._pieces(first, block):
            self.store.write(address, piece)

    def _pieces(self, position: int, block: Array) -> Iterator[tuple[int, Array]]:
        """Split a block where it crosses from one page to the next."""
        while block.size:
            page, index = divmod(position, self.page_items)
            piece, block = block[: self.page_items - index], block[self.page_items - index :]
            yield self.pages[page % len(self.pages)] + index * self.item_size, piece
            position += len(piece)


def _column(block: Array, offset: int, size: int) -> Array:
    """These bytes of each row, as one opaque item, which NumPy copies much faster than a short axis."""
    column = block[:, offset : offset + size]
    return column.view(f"V{size}") if 0 < size <= _MAX_ITEM_BYTES else column


def split_marks(arrays: dict[str, Array]) -> None:
    """Turn the header's byte of flags, which was read as `rows/truncated`, into the two arrays of a file."""
    marks = arrays["rows/truncated"]
    arrays["rows/truncated"] = marks & IS_TRUNCATED
    arrays[HAS_NEXT_ARRAY] = (marks & IS_PLACEHOLDER == 0).view(np.uint8)


def join_marks(arrays: dict[str, Array]) -> int:
    """The reverse. Returns the number of placeholders."""
    placeholders = ~arrays[HAS_NEXT_ARRAY]
    marks = placeholders * np.uint8(IS_PLACEHOLDER)
    arrays["rows/truncated"] = arrays["rows/truncated"].view(np.uint8) + marks
    return int(np.count_nonzero(placeholders))


def regions(table: str, m: Manifest, layout: Layout, store: Store) -> list[Region]:
    """The memory behind one table, as the store has it now."""
    s = store.state()
    if table == "priorities":
        return [Region(store, [s.tree.priorities.address], s.capacity, 8, {PRIORITY_ARRAY: (0, 8)})]
    if table == "rows":
        in_rows = {name: part for name, part in m.fields.items() if name != "has_next" or not m.has_steps}
        leaves = zip(leaves_of(in_rows), layout.obs + layout.plain, strict=True)
        places = {f"rows/{stored.name}": (leaf.offset, leaf.frame) for stored, leaf in leaves}
        if m.transitions:
            places |= _members(Header, [*HEADER_ARRAYS, POOL_POSITIONS])
        return [Region(store, [s.rows.address], s.capacity, s.row_size, places)]

    obs = {
        f"{table}/{o.name}": (leaf.obs_offset, leaf.size) for o, leaf in zip(m.obs, layout.obs, strict=True)
    }
    if table == "heads":
        return [
            Region(store, [s.head_obs.address], m.envs, s.obs_size, obs),
            Region(store, [s.heads.address], m.envs, ctypes.sizeof(Head), _members(Head, list(HEAD_ARRAYS))),
        ]
    pages = np.empty((s.pool.pages.count, 2), np.int64)  # spans: an address and a size
    if pages.size:
        store.read(s.pool.pages.address, pages)
    return [Region(store, pages[:, 0].tolist(), s.pool.page_entries, s.obs_size, obs)]


def _members(struct: type[Head | Header], arrays: list[str]) -> dict[str, tuple[int, int]]:
    members = {array: array.partition("/")[2].lstrip("_") for array in arrays}
    members = {array: "marks" if name == "truncated" else name for array, name in members.items()}
    return {array: (offset_of(struct, name), getattr(struct, name).size) for array, name in members.items()}
