"""The C structs that Python and the kernels share. Each backend derives its view of them from here."""

import ctypes
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, TypeAlias, TypeVar, get_args, get_origin

T = TypeVar("T")

Byte: TypeAlias = Annotated[int, ctypes.c_uint8]
Flag: TypeAlias = Annotated[bool, ctypes.c_bool]
Int32: TypeAlias = Annotated[int, ctypes.c_int32]
Int: TypeAlias = Annotated[int, ctypes.c_int64]
Float32: TypeAlias = Annotated[float, ctypes.c_float]
Float: TypeAlias = Annotated[float, ctypes.c_double]


class Span(ctypes.Structure, Generic[T]):
    """`count` items at `address`. Kernels index it like an array."""

    _fields_ = (("address", ctypes.c_int64), ("count", ctypes.c_int64))

    if TYPE_CHECKING:
        address: int
        count: int

        def __len__(self) -> int: ...
        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...


Bytes: TypeAlias = Span[Byte]


class Struct(ctypes.Structure):
    """The base of classes that `@struct` lays out."""

    members: ClassVar[dict[str, Any]]


S = TypeVar("S", bound=Struct)


def struct(cls: type[S]) -> type[S]:
    """Lay a class out as the C struct that its annotations describe."""
    cls.members = dict(cls.__annotations__)
    cls._fields_ = [(name, ctype_of(hint)) for name, hint in cls.members.items()]
    return cls


def ctype_of(hint: Any) -> Any:
    """The ctypes type that stores a member with this annotation."""
    return get_args(hint)[1] if get_origin(hint) is Annotated else get_origin(hint) or hint


def offset_of(cls: Any, path: str) -> int:
    """Where a member such as "pool.pages" lies in a struct."""
    name, _, rest = path.partition(".")
    return int(getattr(cls, name).offset) + (offset_of(cls.members[name], rest) if rest else 0)


@struct
class Header(Struct):
    """The start of each row of a `ReplayBuffer`. The rows of a `Buffer` have none."""

    pool: Int  # where this row's pool entries start, whether or not it has any
    step: Int  # its number in its episode
    next: Int32  # the distance to the same env's following row, or 0 if there is none yet
    env: Int32
    reward: Float32
    terminated: Flag
    marks: Byte  # IS_TRUNCATED and IS_PLACEHOLDER
    broke: Flag  # obs differs from the predecessor's next_obs, which is this row's first pool entry
    unshifted: Flag  # next_obs is not obs shifted by a frame, so the whole obs is its last pool entry


@struct
class Head(Struct):
    """The newest step of one env. Its next_obs is in `State.head_obs`. It outlives that step's row."""

    newest: Int  # the step's id
    steps: Int  # the number of steps in its episode so far
    mark: Int  # the last call that named this env, to catch one that names it twice
    started: Flag  # whether the env has ever had a step
    open: Flag  # whether the episode may go on


@struct
class Term(Struct):
    """One part of a flat observation, in bytes. See `fastbuf.Terms`."""

    start: Int  # of its history, within the leaf's value
    offset: Int  # of its reading, within a frame
    width: Int
    steps: Int


@struct
class Leaf(Struct):
    """Where one field lies."""

    column: Int  # its place among a call's inputs and outputs
    size: Int  # the bytes of one whole value
    offset: Int  # within a row
    frame: Int  # the bytes that a row stores: `size`, or the oldest frame of a stack
    next_column: Int  # observations only: the column of next_obs
    obs_offset: Int  # observations only: within a whole observation, in a head or in the pool
    run: Int  # observations only: see `Framing.run`. Heads and the pool hold one frame after the other.
    terms: Span[Term]  # observations only. Heads and the pool hold such a value as it was given.
    frames: Int32
    item_size: Byte
    bfloat16: Flag
    store_as: Byte  # AS_BFLOAT16 or AS_FLOAT16 if it is held so, and always read as float32
    varies: Flag  # in length, so that a row holds a `FrameRef`


@struct
class FrameRef(Struct):
    """Where a frame or a value lies that is not in its row. A frame is compressed if it is smaller."""

    address: Int
    size: Int32
    first: Int32  # the bytes at that address if the rest is in later pages, or else 0


@struct
class Pool(Struct):
    """A queue of whole observations, in pages that are used in a circle."""

    pages: Span[Bytes]
    page_entries: Int
    start: Int  # entries before this position belong to evicted rows
    end: Int
    pages_needed: Int  # set by an add that found too few


@struct
class Tree(Struct):
    """A segment tree with eight children to a node, stored root first. Leaves are the rows' masses."""

    starts: Span[Int]  # where each level begins
    sums: Span[Float]
    mins: Span[Float]  # the least positive mass below each inner node, or 0; empty unless needed
    maxes: Span[Float]  # the largest priority below each inner node; empty unless needed
    priorities: Span[Float]  # abs(p) of each row


@struct
class Track(Struct):
    """Where a row stands among the steps of its env."""

    key: Int  # its place there, counted from 1, above the `Index.env_bits` of its env
    slot: Int32  # in `Index.slots`
    later: Int32  # on the CPU: the steps after it in its episode, or -1 while that is its env's latest


@struct
class Index(Struct):
    """What windows and goals need to know about the rows, as of `oldest` and `count`."""

    kind: Int
    count: Int
    oldest: Int
    seen: Span[Int]  # how many steps of each env were taken in
    firsts: Span[Int]  # on a GPU, where each env's new rows begin

    width: Int  # this and `stride` are those of its `StartRule`
    stride: Int
    recent: Span[Int]  # for each env, `width` of its latest ids, plus 1 so that 0 is none
    valid: Span[Flag]  # whether a row starts a window
    weighted: Flag
    # These two are empty if `weighted`, or for a single env.
    completed: Span[Int]  # how many of each env's starts have `width` steps stored, in any episode
    tally: Span[Int32]  # for each row, that count just after its step, modulo 2**32
    tree: Tree  # its leaves are the masses of the rows that start a window, or 1 unless `weighted`

    tracks: Span[Track]
    env_bits: Int
    gone: Span[Int]  # how many of each env's steps that were taken in are evicted
    slots: Span[Int32]  # a hash table from keys to rows, plus 1 so that 0 is free. Empty for a single env.
    stray: Int  # on a CPU, the newest id that is not as many after its env's previous step as there are envs


@struct
class EpisodeRow(Struct):
    """One episode in the host's table of them."""

    first: Int  # the id of the first step that was taken in
    skipped: Int  # that step's timestep
    env: Int
    last: Int
    steps: Int


@struct
class Grid(Struct):
    """How the draws of one kind of batch spread over its columns. See `BatchLayout`."""

    positions: Span[Int]
    # These two are empty unless some positions were listed.
    lists: Span[Int]  # for each column, where its `width + 1` slots start, or 0
    slots: Span[Int32]  # the position that a column has for each place in the window, or -1
    width: Int  # the positions of `ids`
    before: Int
    extra: Int
    numbers: Int
    steps: Int  # this and `stride` are those of the windows' `StartRule`, or 1
    stride: Int
    windows: Flag
    absorbs: Flag
    across: Flag
    edge: Flag
    last_obs: Flag
    time_major: Flag
    padded: Flag
    uneven: Flag
    widens: Flag  # whether bfloat16 comes as float32


@struct
class State(Struct):
    """A whole buffer. Ids from `oldest` up to `count` are held, each in row `id % capacity`."""

    capacity: Int
    count: Int
    oldest: Int
    origin: Int  # `oldest` rounded down to a multiple of `capacity`, which saves a division for each draw
    rows: Bytes
    row_size: Int
    plain: Span[Leaf]  # the fields that a row stores whole and for itself

    obs: Span[Leaf]  # empty in a `Buffer`, like the rest of this group
    obs_size: Int
    rewards: Leaf  # in the header, unless they are a vector
    stacked: Flag
    history: Int32  # the longest of any term, or 0
    has_next: Int  # that column of a call, or 0 if it has none
    flags_go_on: Flag  # whether an episode goes on after a flag, while a source's own episodes are copied in
    heads: Span[Head]
    head_obs: Bytes
    pool: Pool

    prioritized: Flag
    tree: Tree
    alpha: Float
    eps: Float
    floor: Float
    priority_limit: Float
    max_priority: Float
    beta: Float
    beta_increment: Float
    indexes: Span[Index]

    key: Int
    draws: Int  # how many random numbers have been used

    calls: Int
    sampled: Int
    stale_updates: Int
    episodes: Int
    breaks: Int
    unshifted: Int
    placeholders: Int  # above 0 if a held step may have one, which spares goals a look at the others
    truncations: Int  # this and the next only feed a warning, so checkpoints leave them out
    double_endings: Int  # truncations that are terminations too
