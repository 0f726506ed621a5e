"""The structs and numbers that only the CUDA kernels and their launcher share."""

from enum import IntEnum
from typing import Annotated, Any

from fastbuf._storage.structs import Byte, Flag, Grid, Int, Int32, Span, State, Struct, struct

# The inputs of this many columns travel as launch arguments, and any others in device memory.
DIRECT_INPUTS = 24
# The most threads in a block that runs all phases of a kernel.
PHASED_BLOCK = 512
# The most blocks and threads of a launch for one phase. A scan keeps a tally for each.
SCAN_BLOCKS = 256
GRID_BLOCK = 128
SCAN_THREADS = SCAN_BLOCKS * GRID_BLOCK
SCAN_TALLIES = SCAN_THREADS + SCAN_BLOCKS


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


class AddPhase(IntEnum):
    """The phases of `plan_add`. Only an add that may skip rows needs the first.

    After these, each refreshes a level of the tree.
    """

    COUNT = 0
    NUMBER = 1
    PLACE = 2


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
    """What only the device could notice. A bad value in input column c counts as `BAD_VALUE + c`.

    In a float field, that is a finite value which became infinite. It is stored all the same.
    """

    NOTHING_TO_DRAW = 0
    NOT_HELD = 1
    NO_WINDOW = 2
    POOL_FULL = 3
    NOT_A_START = 4
    NOTHING_TO_PICK = 5
    BAD_VALUE = 6


@struct
class Input(Struct):
    """One input of the current call."""

    address: Int
    stride: Int  # bytes from one row's value to the next, or 0 if one value serves all
    items: Int  # in one row's value
    kind: Byte
    target: Byte  # the kind of its column
    lossy: Flag  # whether the cast between the two must be checked


@struct
class Inputs(Struct):
    direct: Annotated[Any, Input * DIRECT_INPUTS]
    further: Span[Input]
    columns: Int


@struct
class Plan(Struct):
    """What to do with one input row of an add."""

    id: Int  # -1 if the row is skipped
    previous: Int  # the id of a row from an earlier call to link to this one, or -1
    pool: Int
    step: Int
    env: Int32
    found: Int32  # what `inspect_rows` found. Zero between calls.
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
class BatchMemory(Struct):
    """The memory of a batch: one column after another, each with room for `padded` draws."""

    address: Int
    padded: Int
    offsets: Span[Int]
    chosen_offset: Int  # after the columns: each draw's id, and then each one's weight
    draws: Int
    inner: Int  # how many windows lie side by side at each position: 1, unless time comes first
    grid: Grid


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
    tallies: Span[Tally]
    faults: Span[Int]
    # Each row of an add or update gets a stamp that is larger than any before. They are counted here, where
    # the replays of a graph count too.
    next_stamp: Int
    stamp: Int  # the first of the update in progress
    pool_fixed: Flag  # whether an add that does not fit is skipped, not tried again with more pages
    # The add in progress.
    first: Int
    added: Int
    oldest: Int  # once it is done, like the next
    pool_start: Int
    pool_end: Int  # before it
    fits: Flag
    piece: Piece
    # Until the next gather.
    refused: Int  # whether an id was given that cannot be read, so that no draw is counted
    unpicked: Int  # whether a sampler got ids of -1, which have been reported
