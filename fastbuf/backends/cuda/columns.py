"""Describe a kind of batch to the kernels: where each column lies, and what it is copied from."""

import math

from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.derived import FIRST_GOAL
from fastbuf._storage.layout import FIRST_OBS, IDS, WEIGHT, Layout
from fastbuf._storage.state import list_starts, new_grid, table
from fastbuf._storage.structs import Leaf
from fastbuf.arrays import Shape
from fastbuf.backends.cuda.allocation import DeviceMemory
from fastbuf.backends.cuda.arguments import EXTRA, TILE_FRAMES, BatchColumn, BatchMemory, Copy, Origin
from fastbuf.backends.cuda.session import Session
from fastbuf.backends.cuda.tiling import lane_bits, tiling
from fastbuf.nesting import paired_leaves

_CHOSEN_BYTES = 12  # an id and a weight


class BatchColumns:
    """The columns of a `batch` from one buffer. For a part of a mix, they lie `within` the mix's batch.

    Attributes:
        memory: Holds the tables, and so must outlive a graph that uses them.
        lanes: About how many threads one step keeps busy.
    """

    def __init__(self, session: Session, batch: BatchLayout, within: BatchLayout | None = None) -> None:
        self.batch, self.within, self.memory = batch, within or batch, DeviceMemory(session.device)
        self.kernels = session.kernels
        columns = _placed(batch, within)
        copies = _copies(session.layout, batch, columns)
        self.lanes = sum(copy.frames << lane_bits(copy.leaf.frame) for copy in copies) or 1
        frames = max((copy.frames for copy in copies), default=0)
        self.common = BatchMemory(
            copies=table(self.memory, copies),
            origins=sum({1 << copy.origin for copy in copies}),
            frames=frames,
            depth=min(max(frames, 1), TILE_FRAMES),
            grid=new_grid(batch, self.memory),
        )
        first = columns[:FIRST_OBS]
        self.common.columns[: len(first)] = first
        if session.layout.has_next:
            self.common.has_next = columns[session.layout.has_next]
        if batch.extra:
            self.common.columns[EXTRA:] = columns[batch.extra : batch.extra + FIRST_GOAL]


class Geometry:
    """How batches of one shape lie in a block of device memory. A part of a mix makes only some `draws`.

    Attributes:
        argument: Tells a kernel of the block whose address has been put into `memory`.
        views: For torch, what makes each column's tensor.
    """

    def __init__(self, columns: BatchColumns, shape: Shape, draws: int | None = None) -> None:
        self.columns, self.shape, layout = columns, shape, columns.within
        self.memory = memory = BatchMemory.from_buffer_copy(columns.common)
        memory.padded, memory.chosen_offset = layout.padded(shape), layout.offset(shape, -1)
        memory.draws = math.prod(shape) if draws is None else draws
        memory.inner = shape[-1] if memory.grid.time_major and shape else 1
        self.argument = columns.kernels.argument(memory)
        self.nbytes = memory.chosen_offset + _CHOSEN_BYTES * math.prod(shape)
        self.tiling = tiling(memory.draws * layout.width, columns.lanes, TILE_FRAMES // memory.depth)
        self.views: list[tuple[object, int, Shape]] = []


def _placed(batch: BatchLayout, within: BatchLayout | None) -> list[BatchColumn]:
    lists = list_starts(batch)[0]
    if within is None:
        return list(map(BatchColumn, batch.offsets, batch.positions, lists))
    # Parts may have their fields in different orders, so columns are matched by name.
    theirs = {IDS: IDS, WEIGHT: WEIGHT} | {batch.extra + k: within.extra + k for k in range(FIRST_GOAL)}
    for name, own in batch.names.items():
        theirs |= dict(paired_leaves(own, within.names[name]))
    return [
        BatchColumn(within.offsets[theirs[c]], within.positions[theirs[c]], lists[c])
        if c in theirs
        else BatchColumn()
        for c in range(len(batch.fields))
    ]


def _copies(layout: Layout, batch: BatchLayout, columns: list[BatchColumn]) -> list[Copy]:
    copies = []

    def want(leaf: Leaf, column: int, origin: Origin, last: bool = False) -> None:
        if leaf.size and column < len(columns) and columns[column].positions:
            copies.append(Copy(leaf, columns[column], origin, leaf.frames, last))

    for number, leaf in enumerate(layout.obs):
        want(leaf, leaf.column, Origin.OBS)
        if batch.width in batch.places(leaf.column):  # with `last_obs`
            want(leaf, leaf.column, Origin.NEXT_OBS, last=True)
        want(leaf, leaf.next_column, Origin.NEXT_OBS)
        if batch.extra:
            want(leaf, batch.extra + FIRST_GOAL + number, Origin.GOAL)
    for leaf in layout.plain[: len(layout.plain) - layout.vector_reward]:  # which is summed, not copied
        want(leaf, leaf.column, Origin.ROW)
    return copies
