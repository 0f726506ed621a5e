"""Where the kernels put a batch."""

import ctypes

from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.derived import COPIED
from fastbuf._storage.layout import IDS, Layout
from fastbuf._storage.state import Memory, new_grid, table
from fastbuf._storage.structs import Bytes, Flag, Grid, Int, Span, Struct, struct
from fastbuf.backends.cpu.intake import array_bytes, tuple_items
from fastbuf.backends.cpu.lowering.intrinsics import as_ints
from fastbuf.backends.cpu.lowering.jit import inlined, kernel
from fastbuf.backends.cpu.lowering.pointers import struct_at
from fastbuf.backends.cpu.rows import HEADER_SIZE


@struct
class Move(Struct):
    """A wanted column whose values lie whole in a row."""

    column: Int
    offset: Int
    size: Int
    after: Flag  # whether that is the row after the return's last step, and not the drawn one


@struct
class Outputs(Struct):
    """One kind of batch, and the arrays of the current call."""

    grid: Grid
    item_sizes: Span[Int]
    columns: Span[Bytes]
    moves: Span[Move]
    own_bytes: Int  # how much is wanted of a drawn row, from its start
    next_bytes: Int  # likewise of the row that has its next_obs
    inner: Int  # how many windows lie side by side at each position: 1, unless time comes first
    # For a part of a mix: the ids that it has drawn, and their entries in the mix's batch. Otherwise empty.
    drawn: Span[Int]
    places: Span[Int]


def new_outputs(layout: Layout, batch: BatchLayout, memory: Memory) -> Outputs:
    own = [leaf for leaf in layout.obs + layout.plain if batch.positions[leaf.column]]
    later = [leaf for leaf in layout.obs if batch.positions[leaf.next_column]]
    # Beside a stack, any leaf of an observation may lie only in the pool.
    moves = [Move(x.column, x.offset, x.size, False) for x in own if not (layout.stacked and x.next_column)]
    moves += [Move(x.next_column, x.offset, x.size, True) for x in later if not layout.stacked]
    header = HEADER_SIZE if layout.obs else 0
    return Outputs(
        grid=new_grid(batch, memory),
        item_sizes=table(memory, [ctypes.c_int64(field.dtype.itemsize) for field in batch.fields]),
        columns=table(memory, [Span()] * len(batch.fields)),
        moves=table(memory, moves),
        own_bytes=max([header or 1, *(leaf.offset + leaf.frame for leaf in own)]),
        next_bytes=max([header, *(leaf.offset + leaf.frame for leaf in later)]),
        inner=1,
    )


outputs_at = struct_at(Outputs)


@inlined
def point_columns(out: Outputs, address: int) -> None:
    """Point the columns at the arrays in a tuple."""
    arrays = tuple_items(address)
    for column in range(len(out.columns)):
        out.columns[column] = array_bytes(arrays[column], out.item_sizes[column])


@kernel
def extra(out: Outputs, column: int) -> Bytes:
    """One of the further columns."""
    return out.columns[out.grid.extra + column]


@kernel
def copied_ids(out: Outputs) -> Span[int]:
    """For each entry of `ids`, the id whose values it gets. Padding has that of the nearest step."""
    if len(out.places):
        return out.drawn
    ids: Span[int] = as_ints(extra(out, COPIED) if out.grid.windows or out.grid.padded else out.columns[IDS])
    return ids


@kernel
def first_entry(out: Outputs, window: int, positions: int) -> int:
    """Where a window starts in a column with so many positions. Each next one is `inner` further on."""
    if out.inner == 1:
        return window * positions
    return window // out.inner * positions * out.inner + window % out.inner


@kernel
def entry_in(out: Outputs, column: int, entry: int) -> int:
    """Where an entry of `ids` lies in a column that may have other positions, or -1 if it has not that."""
    positions = out.grid.positions[column]
    if positions == out.grid.width and not len(out.grid.lists):
        return entry
    outer, rest = entry // (out.grid.width * out.inner), entry % (out.grid.width * out.inner)
    t = slot_of(out, column, rest // out.inner)
    return (outer * positions + t) * out.inner + rest % out.inner if t >= 0 else -1


@kernel
def slot_of(out: Outputs, column: int, t: int) -> int:
    """The position that a column has for place t of a window, or -1."""
    if len(out.grid.lists) and out.grid.lists[column]:
        return out.grid.slots[out.grid.lists[column] + t]
    return t if t < out.grid.positions[column] else -1
