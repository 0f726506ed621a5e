"""The few operations that a backend provides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from fastbuf._delivery.batches import BatchLayout
from fastbuf._storage.layout import Layout
from fastbuf._storage.structs import State
from fastbuf.arrays import Array
from fastbuf.batch import Batch

# One value or array for each column of the layout. An input is None where the caller gave none.
Columns: TypeAlias = tuple[Any, ...]

# As the `env` of `Store.add`: each row comes from an env of its own.
EACH_ENV = -1
# As the `beta` of a draw: the store's own. That one grows after every draw, whichever was used.
OWN_BETA = -1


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


class Window(NamedTuple):
    """The steps of one sequence."""

    length: int
    kind: int  # INSIDE one episode, or ACROSS episodes
    whole: bool  # whether only starts with all those steps count. Otherwise the rest is padding.


class Relabeling(NamedTuple):
    """The options of hindsight."""

    achieved: int  # which leaves of obs are the two goals
    desired: int
    ratio: float
    final: bool
    judge: Callable[[Any, Any], tuple[Any, Any]]  # from both goals to rewards, and to endings or None


class Reader(Protocol):
    """The ways of getting a batch out of a store."""

    @property
    def device(self) -> str:
        """Where batches arrive."""

    def handoff(self, batch: BatchLayout) -> Any:
        """What the last two methods need in order to deliver another kind of batch."""

    def sample(self, rows: int, n_step: int, gamma: float, beta: float, out: Batch | None) -> Batch: ...

    def get(self, ids: Any, n_step: int, gamma: float) -> Batch: ...

    def sample_sequences(
        self, handoff: Any, rows: int, window: Window, gamma: float, beta: float
    ) -> Batch: ...

    def sample_relabeled(
        self, handoff: Any, rows: int, how: Relabeling, n_step: int, gamma: float, beta: float
    ) -> Batch: ...


class Store(Protocol):
    """The data of one buffer. The buffer holds a lock around every call, and has checked the scalar options.

    Arrays and ids arrive as the caller passed them. A store reads directly what it can, and leaves the rest
    to `fastbuf._storage.inputs`, which converts it or raises. A call that raises has changed nothing.
    """

    def __init__(
        self, layout: Layout, key: int, batch: BatchLayout, output: str, device: Any, storage_dir: Any
    ) -> None:
        """Allocate an empty store whose draws depend only on `key`, or raise `MemoryError`."""

    @property
    def reader(self) -> Reader: ...

    @property
    def changes(self) -> Any:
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

    def end_episodes(self, env_ids: Any, where: Any = None) -> None:
        """Make the next step of these envs (None for all) start an episode, of those that `where` marks."""

    def update(self, ids: Any, fields: Sequence[Any]) -> None:
        """Overwrite those fields that are not None."""

    def update_priorities(self, ids: Any, priorities: Any) -> None: ...

    def clear(self) -> None:
        """Evict every row and end every episode."""

    def held(self) -> range:
        """The ids held."""

    def ids(self) -> Any:
        """The ids held, as an array."""

    def priorities(self, ids: Any) -> Any: ...

    def random_words(self) -> Sequence[int]:
        """Use up one draw, and return words that identify it, to seed a generator on the host."""

    def counters(self, wait: bool = True) -> Counters:
        """The counters after all earlier calls or, without `wait`, the latest that are known."""

    def check(self) -> None:
        """Raise the error of an earlier call that could not be checked at once."""

    def prepare_capture(self, pool: int | None) -> None:
        """Let CUDA graphs capture later calls, with room for `pool` whole observations or for any number."""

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
