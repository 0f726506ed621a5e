"""`Core`: all the state of one buffer, and the three things that are done with it: write, choose, gather."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastbuf import arrays, backends, nesting
from fastbuf._core import adding, aliasing, seeds, to_go, totals, workers
from fastbuf._core.advice import Adviser
from fastbuf._delivery import to_jax
from fastbuf._delivery.derived import address_of
from fastbuf._delivery.handoff import OUTPUTS, is_host
from fastbuf._read import picks, requests
from fastbuf._read.spec import KEPT_KINDS, Kinds
from fastbuf._storage import inputs
from fastbuf._storage.batches import DERIVED, BatchLayout, Window
from fastbuf._storage.layout import ENV_ID, Layout
from fastbuf._storage.protocol import EACH_ENV, MANY_DRAWS, OWN_BETA, Choice, Columns, GoalRule, Relabeling
from fastbuf._storage.schema import MAX_ENVS, Records, Steps
from fastbuf._util import options
from fastbuf._util.locks import new_lock
from fastbuf._util.untraced import tell_torch
from fastbuf.arrays import Array, Shape
from fastbuf.errors import EmptyBufferError
from fastbuf.fields import Field
from fastbuf.priority import Prioritized, check_priority

S = TypeVar("S", Records, Steps)

# As `raw`: arrays that go into a batch, and so have its dtypes, even where NumPy has none like them.
AS_DELIVERED = "as delivered"

_CHUNK_BYTES = 1 << 21
_NEVER = 2**62
_PLAIN = {int, str, bool}
_known_window = functools.lru_cache(KEPT_KINDS, typed=True)(requests.read_window)


class Place(NamedTuple):
    """Where a buffer's data lives and its batches arrive, as the caller put it."""

    backend: str = "numba"
    output: str = "torch"
    device: Any = None
    storage_dir: Any = None


class Core(Generic[S]):
    """A method that does not take the lock itself says so.

    Attributes:
        store: The backend. Outside this package, it is only for checkpoints' and inboxes' raw access.
        batch: What `sample` gives by default.
        window: While a sampler is being called, the options of the sequences that it draws for, or None.
        max_assigned: Whether `max_priority` may be below 1, or below a priority that is held.
        episodes: The table of `fastbuf._core.episodes`, once it is needed.
        reads_picks: Whether `gather` takes a choice that is a `Pick`.
    """

    reads_picks = True

    def __init__(
        self,
        schema: S,
        capacity: Any,
        num_envs: Any,
        priority: Prioritized | None,
        place: Place,
        seed: Any = None,
    ) -> None:
        self.num_envs = None if num_envs is None else options.whole("num_envs", num_envs, 1, MAX_ENVS)
        check_priority(priority)
        seed = options.seed(seed)
        options.check_device(place.device)
        if options.choice("output", place.output, OUTPUTS) == "cupy" and is_host(place.device):
            raise ValueError("CuPy arrays cannot arrive on device='cpu'. Pass output='numpy', or a GPU.")
        on_host = options.choice("backend", place.backend, backends.BACKENDS) == "numba"
        self.schema: S = schema
        self.place, self.for_jax = place, place.output != "torch"  # whether a batch may go into JAX
        envs = (self.num_envs or 1) if schema.framings else 0
        capacity = options.whole("capacity", capacity, 1)
        self.layout = Layout(capacity, schema.columns, priority, schema.framings, envs, on_host)
        narrow = place.output in ("torch", "jax")
        self.batch = BatchLayout(self.layout, schema.names, narrow=narrow)
        key = seeds.key_of() if seed is None else seeds.key_of(seed)
        store_class = backends.store_class(place.backend, bool(self.layout.paged))
        self.store = store_class(self.layout, key, self.batch, *place[1:])
        tell_torch()
        self.lock = new_lock()
        self.seeding = seeds.Seeding(seed is not None)
        self.n_step, self.gamma = 1, 1.0
        self.window: Window | None = None
        self.max_assigned = False
        self.episodes: Any = None
        self.aliased: aliasing.Aliased | None = None
        self.adviser = Adviser()
        self.adviser.silent = isinstance(schema, Records)
        self.watches, self.probe = 0 if self.adviser.silent else aliasing.WATCHED_CALLS, aliasing.NO_PROBE
        # `add` counts by itself, so that rows from elsewhere cannot put off a look at its first calls.
        self.until_review = self._until_bulk_review = _NEVER if self.adviser.silent else 0
        derived = (*DERIVED, "has_next") if isinstance(schema, Steps) else DERIVED[:2] if envs else ()
        self._known = [
            name for name in {**schema.names, **dict.fromkeys(derived)} if name not in ("ids", "weight")
        ]
        self._kinds = Kinds(self.store, self.layout, schema.names, self._known, narrow)
        workers.register(self)

    # Writing

    def add(self, values: Columns, env_ids: Any = None) -> Any:
        """Add one row, or with `num_envs` one of each env, and return the id or ids."""
        rows = self.num_envs if env_ids is None else adding.count_envs(self, env_ids)
        self.until_review -= rows or 1
        if self.until_review <= 0:
            return adding.add_watched(self, values, rows)
        with self.lock:
            return self.store.add_one(values) if rows is None else self.store.add(values, rows, EACH_ENV)

    def extend(self, values: Columns, env_id: Any = 0) -> Any:
        """Add consecutive rows of one env, or for None a block of all envs, and return their ids."""
        if env_id is None:
            return adding.extend_block(self, values)
        env = options.whole("env_id", env_id, 0, max(self.layout.envs - 1, 0))
        rows = inputs.leading_length(self.layout, values, self.schema.first_given)
        return adding.extend(self, values, rows, env)

    def end_episodes(self, env_ids: Any, where: Any) -> None:
        with self.lock:
            self.store.end_episodes(env_ids, where)
            if self.aliased:
                self.aliased = self.aliased.ended(inputs.read_envs(self.layout, env_ids, where))

    def count(self, rows: int, envs: int) -> None:
        """After rows have come by another way than `add`."""
        self._until_bulk_review -= rows
        if self._until_bulk_review <= 0 or self.aliased:
            self.review(envs)

    def review(self, envs: int) -> None:
        """Let the adviser see the counters after a call that has succeeded."""
        wait = _NEVER
        if not self.adviser.silent:
            with self.lock:
                counters = self.store.counters(wait=self.adviser.early)
            wait = self.adviser.review(counters, self.n_step, envs)
        self.until_review, self._until_bulk_review = 0 if self.aliased or self.watches else wait, wait

    # Choosing and gathering

    def refuse_tracing(self) -> None:
        """Before a read, whose result `jax.jit` would keep as a constant."""
        if self.for_jax:
            to_jax.refuse_tracing()

    def kind(
        self,
        fields: Any = None,
        window: Window | None = None,
        adds: tuple[str, ...] = (),
        pad: bool = False,
        raw: bool | str = False,
    ) -> Any:
        """What `gather` needs for a kind of batch. See `BatchLayout`, and `Reader.kind` for `raw`."""
        if self.for_jax:
            to_jax.refuse_tracing()
        if fields is None and not (window or adds or pad or raw):
            return self.store.reader.plain
        return self._kinds.get(self.lock, fields, window, adds, pad, raw)

    def sample(
        self,
        buffer: Any,
        kind: Any,
        shape: Shape,
        beta: Any = None,
        sampler: Any = None,
        n_step: Any = None,
        out: Any = None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        """Choose, and gather. `buffer` is what a sampler is given."""
        n_step = self.n_step if n_step is None else self.read_n_step(n_step)
        with self.lock:
            if out is not None and sampler is not None:  # before a sampler with a state of its own moves on
                kind.handoff.data_of(out, shape)
            elif sampler is not None and math.prod(shape) >= MANY_DRAWS:
                self.store.reader.check_room(kind, shape)
            return self.gather(kind, self.choose(buffer, kind, shape, beta, sampler), n_step, out, goal_rule)

    def choose(self, buffer: Any, kind: Any, shape: Shape, beta: Any, sampler: Any) -> Choice:
        """Needs the lock. Unless the sampler is the user's own, the backend draws when it gathers."""
        if self.seeding.due:
            self.settle_seed()
        if sampler is None:
            return Choice(shape, OWN_BETA if beta is None else self.read_beta(beta))
        if not callable(sampler) or isinstance(sampler, type):
            raise TypeError(
                f"sampler must be a function of (buffer, shape, random), but got {options.brief(sampler)}. "
                "Pass one of fastbuf.samplers, such as Distinct() or Recent(1000), or your own."
            )
        if beta is not None:
            raise ValueError(
                "beta weighs draws by priority, and a sampler draws in their place. Leave beta out, and let "
                "the sampler return (ids, weights)."
            )
        if self.reads_picks and picks.is_described(sampler):
            return Choice(shape, pick=picks.pick_of(sampler, self.layout, shape))
        random = self.seeding.generator(*self.store.generator()[:2])
        outer, self.window = self.window, kind.batch.window
        try:
            return Choice(shape, OWN_BETA, *requests.read_sampled(sampler(buffer, shape, random), shape))
        except (ValueError, IndexError) as error:
            if not isinstance(error, EmptyBufferError) and not self.has_rows():
                raise inputs.nothing_to_draw(range(0)) from error
            raise
        finally:
            self.window = outer

    def gather(
        self,
        kind: Any,
        choice: Choice,
        n_step: int,
        out: Any = None,
        goal_rule: Relabeling | GoalRule | None = None,
    ) -> Any:
        """Needs the lock."""
        n_step = min(n_step, self.layout.capacity)
        return self.store.reader.read(kind, choice, n_step, self.gamma, out, goal_rule)

    def get(self, kind: Any, ids: Any, n_step: Any = None, out: Any = None) -> Any:
        """Gather the caller's ids. That counts as no draw."""
        n_step = self.n_step if n_step is None else self.read_n_step(n_step)
        with self.lock:
            return self.gather(kind, Choice(None, ids=ids), n_step, out)

    def read_window(self, *given: Any) -> Window:
        """From a length, a boundary, and the other options of `Window`."""
        if _PLAIN.issuperset(map(type, given)):
            window = _known_window(self.layout.capacity, *given)
        else:
            window = requests.read_window(self.layout.capacity, *given)
        if not self.layout.envs:
            raise ValueError("Sequences need to know each row's env. Make the Buffer with num_envs=...")
        if window.last_obs and isinstance(self.schema, Records):
            raise ValueError("last_obs needs the next_obs of a ReplayBuffer. Ask for one more step instead.")
        return window

    def read_n_step(self, n_step: Any) -> int:
        n_step = options.whole("n_step", n_step, 1)
        if n_step > 1 and isinstance(self.schema, Records):
            raise ValueError("n_step needs the rewards and episodes of a ReplayBuffer. Leave it out here.")
        return int(n_step)

    def chunks(self, kind: Any, ids: range | Array) -> Iterator[tuple[slice, Any]]:
        """Needs the lock. Raw batches of single steps, each with its place among `ids`."""
        rows = max(_CHUNK_BYTES // kind.batch.draw_size, 1)
        for first in range(0, len(ids), rows):
            some = ids[first : first + rows]
            some = np.arange(some.start, some.stop) if isinstance(some, range) else some
            yield slice(first, first + len(some)), self.gather(kind, Choice(None, ids=some), 1)

    def column(self, name: Any) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"column takes the name of a field, but got {options.brief(name)}")
        if name not in self._known:
            raise ValueError(f"This buffer has no field {options.brief(name)}. Name one of {self._known}.")
        kind = self.kind([name], raw=True)
        with self.lock:
            held = self.store.held()
            results: dict[int, Any] = {}
            for number in nesting.leaves_of(kind.batch.names[name]):
                field: Field = kind.batch.fields[number]
                results[number] = self.store.empty((len(held), *field.shape), field.dtype)
            if name == "return_to_go" and name not in self.schema.names:
                (result,) = results.values()
                self.store.write(address_of(result), to_go.returns_to_go(self, held))
                return result
            for place, batch in self.chunks(kind, held):
                for number, result in results.items():
                    self.store.put(result, place.start, batch[number])
        return nesting.map_leaves(results.__getitem__, kind.batch.names[name])

    def on_host(self, ids: range | Array, *columns: int) -> list[Array]:
        """Needs the lock. Some of the further columns, such as `TIMESTEP`, whatever the fields are named."""
        kind = self.kind([], adds=tuple([DERIVED[column - ENV_ID] for column in columns]), raw=True)
        numbers = [kind.batch.extra + column for column in columns]
        results = [_empty_column(kind.batch.fields[number], len(ids)) for number in numbers]
        for place, batch in self.chunks(kind, ids):
            for number, result in zip(numbers, results, strict=True):
                result[place] = arrays.as_array("a column", batch[number])
        return results

    # The generator and the counters

    def seed(self, seed: Any) -> None:
        seed = options.seed(seed)
        with self.lock:
            self._set_key(seeds.key_of() if seed is None else seeds.key_of(seed), draws=0)
            self.seeding.given = seed is not None

    def settle_seed(self) -> None:
        """Needs the lock. Before the first draw in a process."""
        key = self.seeding.new_key(self.store.state().key) if self.seeding.may_change() else None
        if key is None:
            self.seeding.due = False
        else:
            self._set_key(key)

    def _set_key(self, key: int, **more: int) -> None:
        self.set_state(key=key, **more)
        self.seeding.chosen(key)

    def generator(self) -> tuple[int, int, int]:
        """Needs the lock. As `Store.generator`, with the key that this process draws with."""
        if self.seeding.due:
            self.settle_seed()
        return self.store.generator()

    def random_words(self) -> tuple[int, int]:
        """Use up one number, and return words that identify it, to seed a generator on the host."""
        with self.lock:
            key, draws, _ = self.generator()
            self.set_state(draws=draws + 1)
        return key % 2**64, draws + 1

    def take_back(self, draws: int, numbers: int, beta: float) -> None:
        """Needs the lock. Undo `draws` that each used so many random numbers, and began at this `beta`."""
        s = self.store.state()
        self.set_state(sampled=s.sampled - draws, draws=s.draws - draws * numbers, beta=beta)

    def set_state(self, **members: Any) -> None:
        """Needs the lock. Change members of the backend's `State`, all at once."""
        s = self.store.state()
        for name, value in members.items():
            setattr(s, name, value)
        self.store.restore(s)

    def held(self) -> range:
        with self.lock:
            return self.store.held()

    # For mixes and shards. A core whose rows are elsewhere has its own answers to the first three.

    def has_rows(self) -> bool:
        """Needs the lock."""
        return bool(self.store.held())

    def unissued(self, ids: Array) -> int | None:
        """One of these ids, none of which is below -1, that no row has ever had."""
        return int(last) if (last := ids.max(initial=-1)) >= self.held().stop else None

    def id_bound(self) -> int:
        """More than any id that a run will reach."""
        return 2**52

    def masses(self, window: Window | None = None) -> totals.Totals:
        """Needs the lock. Of the rows, or of the starts of this window."""
        weighted = self.layout.priority is not None
        if window and window.whole:
            return totals.of_tree(self.store, self.store.reader.start_tree(window, weighted))
        if weighted:
            return totals.of_tree(self.store, self.store.state().tree)
        return totals.Totals(len(self.store.held()))

    def count_choices(self, window: Window | None, newest: int) -> int:
        """Needs the lock. How many of the `newest` rows a sampler may choose."""
        held = self.store.held()
        ids = held[max(len(held) - newest, 0) :]
        if not (window and window.whole):
            return len(ids)
        return totals.count_marked(self.store, self.layout, self.store.reader.start_tree(window, False), ids)

    def leading_priority(self) -> float:
        """Needs the lock. The largest seen, or with `initial="held"` the largest held."""
        if self.priority_options("max_priority").initial == "held":
            return totals.largest_held(self.store)
        return self.store.counters().max_priority

    # Priorities

    def priority_options(self, what: str) -> Prioritized:
        if self.layout.priority is None:
            raise inputs.not_prioritized(what)
        return self.layout.priority

    def read_beta(self, beta: Any) -> float:
        self.priority_options("beta")
        return options.real("beta", beta, 0.0, 1.0)

    def set_alpha(self, alpha: Any) -> None:
        with self.lock:
            old = self.priority_options("alpha")
            new = dataclasses.replace(old, alpha=alpha)
            if new.limit < old.limit and (largest := self.largest_priority()) > new.limit:
                raise ValueError(
                    f"With alpha={new.alpha:g}, the priority {largest:.3g} would overflow the total mass. "
                    f"Lower alpha, or first the priorities and max_priority."
                )
            try:
                self.layout.priority = new
                self.store.set_alpha(new.alpha, new.limit)
            except BaseException:  # Ctrl-C may have come before or after
                self.layout.priority = new if self.store.state().alpha == new.alpha else old
                raise

    def largest_priority(self) -> float:
        """Needs the lock. Seen or held. It scans all rows."""
        held = arrays.as_array("priorities", self.store.priorities(self.store.ids()))
        return max(float(held.max(initial=0.0)), self.store.state().max_priority)

    def set_max_priority(self, priority: Any) -> None:
        with self.lock:
            priority = options.real(
                "max_priority", priority, 0.0, self.priority_options("max_priority").limit
            )
            self.max_assigned = True
            self.set_state(max_priority=priority)


def _empty_column(field: Field, rows: int) -> Array:
    return np.empty((rows, *field.shape), field.dtype)
