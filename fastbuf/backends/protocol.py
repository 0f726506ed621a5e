"""The few operations that a backend provides."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from fastbuf.arrays import Array, Shape
from fastbuf.backends.layout import Layout

# One value or array for each column of the layout. An input is None where the caller gave none.
Columns: TypeAlias = tuple[Any, ...]

# As the `env` of `Store.add`: each row comes from an env of its own.
EACH_ENV = -1


class Counters(NamedTuple):
    """A buffer's counters at one moment. The ids from `oldest` up to `added` are held."""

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


class Store(Protocol):
    """The data of one buffer. The buffer holds a lock around every call.

    Inputs arrive as the caller passed them. A store takes them if it can read them all directly and finds
    them valid. Otherwise it *declines*: it changes nothing and returns None or False. The buffer then either
    raises the error that explains the fault, or calls again with contiguous arrays of the columns' own
    dtypes, which a store must take. So messages are written once, and cost a good call nothing.
    """

    def __init__(self, layout: Layout, key: int) -> None:
        """Allocate an empty store whose draws depend only on `key`, or raise `MemoryError`."""

    @property
    def nbytes(self) -> int:
        """The bytes allocated for stored data."""

    def add_one(self, inputs: Columns) -> int | None:
        """Add one row, of env 0, and return its id."""

    def add(self, inputs: Columns, rows: int, env: int) -> Any | None:
        """Add consecutive steps of `env`, or a step of `EACH_ENV`, and return their ids."""

    def end_episodes(self, envs: Array) -> None:
        """Make the next step of each of these envs start an episode."""

    def update(self, inputs: Columns, rows: int) -> bool:
        """Overwrite the given fields and priorities of the given ids. `inputs` may stop early."""

    def clear(self) -> None:
        """Evict every row and end every episode."""

    def outputs(self, shape: Shape) -> Columns:
        """Arrays that nobody else holds, to receive a batch of this shape."""

    def sample(self, outputs: Columns, rows: int, n_step: int, gamma: float, beta: float) -> bool:
        """Draw a batch into `outputs`. False if there is nothing to draw."""

    def get(self, outputs: Columns, ids: Array, n_step: int, gamma: float) -> bool:
        """Read the rows with these int64 ids into `outputs`. False if one is not held."""

    def ids(self) -> Any:
        """The ids held, oldest first."""

    def priorities(self, ids: Array) -> Any:
        """The priorities of these ids, all of which are held."""

    def random_words(self) -> Sequence[int]:
        """Use up one draw, and return words that identify it, to seed a generator on the host."""

    def counters(self) -> Counters:
        """The counters as they stand after all earlier calls."""
