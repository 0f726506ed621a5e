"""The few operations that a backend provides."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import Layout
from fastbuf._storage.structs import State
from fastbuf.arrays import Array, Shape

if TYPE_CHECKING:
    from fastbuf._read.protocol import Reader

# One value or array for each column of the layout. An input is None where the caller gave none.
Columns: TypeAlias = tuple[Any, ...]

# As the `env` of `Store.add`: each row comes from an env of its own.
EACH_ENV = -1
# As the `beta` of a draw: the store's own. That one grows after every draw, whichever was used.
OWN_BETA = -1
# As the `seed` of a `Pick`: the store's next random number.
OWN_SEED = -1
# So many rows that start no window are drawn again, before a start is looked up by its rank.
PICK_ATTEMPTS = 8
# After so many half-lives, even 2**31 rows weigh less than float64 can add to the newest.
DECAY_BANDS = 84


class Counters(NamedTuple):
    """A buffer's counters at one moment."""

    added: int
    oldest: int
    sampled: int
    stale_updates: int
    episodes: int
    breaks: int
    unshifted: int
    pooled: int
    max_priority: float
    total_mass: float
    truncations: int = 0
    double_endings: int = 0


class Pick(NamedTuple):
    """A choice of ids that is uniform but for one option. Built-in samplers are such descriptions."""

    seed: int = OWN_SEED
    newest: int = 0
    env_ids: Any = None  # one for each draw
    distinct: bool = False
    per_env: bool = False  # whether each call is equal blocks, one for each env
    half_life: float = 0.0


class Generator(NamedTuple):
    """Where a buffer's random generator stands."""

    key: int
    draws: int  # how many random numbers have been used
    sampled: int  # how many rows have been sampled


class Pages(Protocol):
    """Raw access to the values of paged leaves, as `store.pages`. References are arrays of `FrameRef`."""

    def read(self, refs: Array) -> Array:
        """The bytes of these values as they are held, one after the other."""

    def append(self, pooled: bool, owners: Array, refs: Array) -> None:
        """Fill a new store: copy in values of the rows or the pool, and make the references lead there.

        `owners` are their ids or positions, in order.
        """

    def put_heads(self, leaf: int, env: int, data: Array) -> Array:
        """Replace the plain frames or the objects of some heads. Returns the references that those need."""


class Store(Protocol):
    """The data of one buffer. The buffer holds a lock around every call, and has checked the scalar options.

    Arrays and ids arrive as the caller passed them. A store reads directly what it can, and leaves the rest
    to `fastbuf._storage.inputs`, which converts it or raises. A call that raises has changed nothing.
    """

    def __init__(
        self, layout: Layout, key: int, batch: BatchLayout, output: str, device: object, storage_dir: Any
    ) -> None:
        """Allocate an empty store whose draws depend only on `key`, or raise `MemoryError`."""

    @property
    def reader(self) -> "Reader": ...

    @property
    def changes(self) -> object:
        """Something that differs after an add or a clear."""

    @property
    def nbytes(self) -> int:
        """The bytes allocated for stored data."""

    @property
    def batch_nbytes(self) -> int:
        """The bytes kept for batches."""

    beta: float

    def add_one(self, values: Columns) -> int:
        """Add one row, of env 0, and return its id."""

    def add(self, values: Columns, rows: int, env: int) -> Any:
        """Add consecutive steps of `env`, or a step of `EACH_ENV`, and return their ids."""

    def end_episodes(self, env_ids: object, where: object = None) -> None:
        """Make the next step of these envs (None for all) start an episode, of those that `where` marks."""

    def open_envs(self) -> Array:
        """On the host, and valid until the next call: whether each env's episode may go on."""

    def update(self, ids: object, fields: Sequence[object]) -> None:
        """Overwrite those fields that are not None."""

    def update_priorities(self, ids: object, priorities: object, part: int = 0, parts: int = 0) -> None:
        """With `parts`, the ids are those of a mix, of which this is a `part`. They are on its GPU."""

    def clear(self) -> None:
        """Evict every row and end every episode."""

    def held(self) -> range:
        """The ids held."""

    def ids(self) -> Any:
        """The ids held, as an array."""

    def empty(self, shape: Shape, dtype: np.dtype[np.generic]) -> Any:
        """A new array of the backend, or `MemoryError`."""

    def put(self, target: Any, row: int, source: Any) -> None:
        """Copy one contiguous array of the backend into another, from this row on."""

    def priorities(self, ids: object) -> Any: ...

    def generator(self) -> Generator: ...

    def set_alpha(self, alpha: float, limit: float) -> None:
        """Work out all masses anew. No priority may be above the new `limit`."""

    def counters(self, wait: bool = True) -> Counters:
        """The counters after all earlier calls or, without `wait`, the latest that are known."""

    def check(self) -> None:
        """Raise the error of an earlier call that could not be checked at once."""

    def is_on_device(self, value: object) -> bool:
        """Whether it is an array on the store's GPU. `update_priorities` can split such ids of a mix."""

    def prepare_capture(self, pool: int | None) -> None:
        """Let CUDA graphs capture later calls, adds too if it is given a `pool` of so many observations."""

    def refuse_capture(self, what: str) -> None:
        """Raise if a CUDA graph is being captured, which `what` cannot be part of."""

    # Raw access, for checkpoints and exports. Addresses are those in the state, wherever that memory is.

    def state(self) -> State:
        """A copy of the state after all earlier calls."""

    def read(self, address: int, target: Array) -> None:
        """Fill a contiguous array from this address."""

    def write(self, address: int, source: Array) -> None:
        """Copy a contiguous array to this address. Kernels trust what is written."""

    def reserve_pages(self, count: int) -> None:
        """Give the pool at least this many pages."""

    def restore(self, s: State) -> None:
        """Replace the state with a changed copy of it."""


def pages_of(store: Store) -> Pages:
    """Only a store whose layout has paged leaves has them."""
    return store.pages  # type: ignore[attr-defined, no-any-return]
