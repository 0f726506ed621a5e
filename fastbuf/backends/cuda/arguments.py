"""The structs and numbers that only the CUDA kernels and their launcher share."""

from enum import IntEnum
from typing import Annotated, Any

from fastbuf._storage.derived import FIRST_GOAL
from fastbuf._storage.layout import FIRST_OBS
from fastbuf._storage.structs import (
    Byte,
    Flag,
    Float,
    Grid,
    Int,
    Int32,
    Leaf,
    Span,
    State,
    Struct,
    offset_of,
    struct,
)

# The inputs of this many columns travel as launch arguments, and any others in device memory.
DIRECT_INPUTS = 24
# The most threads in a block that runs all phases of a kernel.
PHASED_BLOCK = 512
# The most blocks of a launch for one phase, and the threads of each.
PHASED_BLOCKS = 256
GRID_BLOCK = 128

# The most threads in a block that copies rows. So many such blocks share a multiprocessor, which leaves each
# thread 64 registers.
TILE_BLOCK = 256
RESIDENT_BLOCKS = 4
# The most rows in the tile of such a block, and the most of their frames that it finds at a time.
TILE_ROWS = 128
TILE_FRAMES = 128
# The most blocks that share the rows of an add. Each reads the tallies of all others.
ADD_BLOCKS = 1024
# The loads that a lane has under way at once. A short piece has fewer, so that its lanes fill a sector.
IN_FLIGHT = 4
WIDE_IN_FLIGHT = 2
LEAST_LANES = 8
# A gather keeps the descriptions of this many columns in shared memory.
CACHED_COPIES = 16
# The bytes of the state that a block works from. The rest are counters, which blocks only add to.
FETCHED_STATE = offset_of(State, "calls")
# Where the further columns of a batch start in `BatchMemory.columns`.
EXTRA = FIRST_OBS


class Kind(IntEnum):
    """The type of an input's elements, under NumPy's and torch's name for it."""

    ABSENT = 0
    BOOL = 1
    UINT8 = 2
    UINT16 = 3
    UINT32 = 4
    UINT64 = 5
    INT8 = 6
    INT16 = 7
    INT32 = 8
    INT64 = 9
    FLOAT16 = 10
    BFLOAT16 = 11
    FLOAT32 = 12
    FLOAT64 = 13
    ROUNDED_FLOAT16 = 14  # only a target: float16 by way of float32


class Origin(IntEnum):
    """Where a column of a batch comes from: a step's own row, or the frames of an observation."""

    ROW = 0
    OBS = 1
    NEXT_OBS = 2
    GOAL = 3


ORIGINS = len(Origin)


class ShufflePhase(IntEnum):
    """The phases of a `Shuffle`."""

    CLEAR_LISTS = 0
    LIST_SWAPS = 1
    TRACE_SWAPS = 2


class UpdatePhase(IntEnum):
    """The phases of `update_priorities`. From REFRESH on, each refreshes a level of the tree."""

    CLAIM = 0
    SET_LEAVES = 1
    REFRESH = 2


class DrawPhase(IntEnum):
    """The phases of `draw`. Weights of 1 need only the first."""

    CHOOSE = 0
    WEIGH = 1


class IndexPhase(IntEnum):
    """The phases of `catch_up`. After these, each refreshes a level of the tree."""

    SURVEY = 0
    FOLLOW = 1


class Fault(IntEnum):
    """What only the device could notice. A bad value in input column c counts as `BAD_VALUE + c`."""

    NOTHING_TO_DRAW = 0
    NOT_HELD = 1
    NO_WINDOW = 2
    POOL_FULL = 3
    NOT_A_START = 4
    NOTHING_TO_PICK = 5
    BAD_VERDICT = 6
    BAD_VALUE = 7


@struct
class Input(Struct):
    """One input of the current call."""

    address: Int
    stride: Int  # bytes from one row's value to the next, or 0 if one value serves all
    items: Int  # in one row's value
    kind: Byte
    target: Byte  # the kind of its column
    lossy: Flag  # whether the cast between the two must be checked
    from_float64: Flag  # as for its column's field


@struct
class Inputs(Struct):
    direct: Annotated[Any, Input * DIRECT_INPUTS]
    further: Span[Input]
    columns: Int
    parts: Int  # of the mix whose ids these are, or 0
    source: Int  # which of those this buffer is


@struct
class Plan(Struct):
    """What to do with one input row of an add."""

    id: Int  # -1 if the row is skipped
    previous: Int  # the id of its env's step before, or -1
    pool: Int  # the pool entries of the earlier rows in its block
    step: Int  # the steps in its env's episode before the add
    env: Int32
    rank: Int32  # from `count_rows`: how many earlier rows of its block are added, or -1 if it is skipped
    last_start: Int32  # the last row of its block up to this one that starts an episode, or -1
    starts: Flag
    was_open: Flag
    broke: Flag
    unshifted: Flag


@struct
class Tally(Struct):
    """What a scan carries: a sum and a maximum."""

    sum: Int
    max: Int


@struct
class AddCall(Struct):
    """An add, and how blocks share its rows. See `Tiling`."""

    rows: Int
    env: Int
    ids: Span[Int]  # for the caller
    plans: Span[Plan]
    kept: Span[Tally]  # from each block of `count_rows`
    pooled: Span[Tally]  # from each block of `plan_rows`
    tile: Int
    share: Int  # the rows of a block, which are whole tiles
    slice_bits: Int
    linked: Flag  # whether rows are steps of an env
    counted: Flag  # whether rows may be skipped


@struct
class BatchColumn(Struct):
    offset: Int  # the bytes that one draw takes in all earlier columns
    positions: Int  # 0 if it is left out
    list: Int  # its entry of `Grid.lists`


@struct
class Copy(Struct):
    """A column of a batch that is copied from a leaf."""

    leaf: Leaf
    column: BatchColumn
    origin: Int32
    frames: Int32
    last: Flag  # whether this is only the position after a window's last


@struct
class PartSlots(Struct):
    """Where the draws of a part go in the batch of a mix. See `Share`. All 0 for any other batch."""

    order: Span[Int32]
    group: Int
    source: Int
    first: Int
    count: Int
    parts: Int


@struct
class BatchMemory(Struct):
    """The memory of a batch: one column after another, each with room for `padded` draws."""

    address: Int
    padded: Int
    chosen_offset: Int  # after the columns: each draw's id, and then each one's weight
    draws: Int
    inner: Int  # how many windows lie side by side at each position: 1, unless time comes first
    copies: Span[Copy]
    origins: Int  # a bit for each that a copy has
    frames: Int  # the most that a copy has
    depth: Int  # how many of those a block finds at a time
    grid: Grid
    share: PartSlots
    has_next: BatchColumn
    columns: Annotated[Any, BatchColumn * (EXTRA + FIRST_GOAL)]  # those that are worked out, not copied


@struct
class Piece(Struct):
    """The ranges of ids that an index is catching up with."""

    evicted: Int
    evicted_stop: Int
    first: Int
    stop: Int


@struct
class Shared(Struct):
    """The state of a buffer on the device, and what its kernels tell each other and the host."""

    s: State  # first, so that both have the same address
    owners: Span[Int]  # for each row, the stamp of the latest update that claimed it
    lightest: Span[Float]  # the least mass that each block of `draw` has drawn
    faults: Span[Int]
    # Each row of an add or update gets a stamp that is larger than any before. They are counted here, where
    # the replays of a graph count too.
    next_stamp: Int
    stamp: Int  # the first of the update in progress
    pool_fixed: Flag  # whether an add that does not fit is skipped, not tried again with more pages
    arrived: Int32  # the blocks of a launch that have read the state
    finished: Int32  # those that have set their priorities
    # The add in progress.
    pool_start: Int  # once it is done
    largest: Float  # of its priorities
    piece: Piece
    # Until the next gather.
    refused: Int  # whether an id was given that cannot be read, so that no draw is counted
    unpicked: Int  # whether a sampler got ids of -1, which have been reported
