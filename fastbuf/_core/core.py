"""`Core`: a buffer whose rows are in this process. It has the lock, and a store that is its own."""

from collections.abc import Mapping
from typing import Any

from fastbuf import arrays, backends
from fastbuf._core import adding, aliasing, columns, seeds, tracing, workers
from fastbuf._core.advice import Adviser
from fastbuf._core.source import Place, S, Source
from fastbuf._read.protocol import ReadPlan, Request
from fastbuf._storage import inputs
from fastbuf._storage.batches import Window
from fastbuf._storage.protocol import EACH_ENV, OWN_BETA, Columns, Counters, Generator, Pick
from fastbuf._storage.schema import MAX_ENVS, Records
from fastbuf._util import options
from fastbuf._util.locks import new_lock
from fastbuf._util.untraced import tell_torch
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch
from fastbuf.priority import Prioritized

_NEVER = 2**62


class Core(Source[S]):
    """A method that does not take the lock itself says so, here or in `Source`.

    Attributes:
        store: The backend. Outside this package, only checkpoints use it.
        with_jax: Whether batches are JAX's, and so ids may come back as 32 bits.
        max_assigned: Whether `max_priority` may be below 1, or below a priority that is held.
        watchers: The DataLoader workers whose copies of this buffer are up to date.
        copy_flag: In such a worker, what tells that the original has changed.
        episodes: The table of `fastbuf._core.episodes`, once it is needed.
    """

    def __init__(
        self,
        schema: S,
        capacity: object,
        num_envs: object,
        priority: Prioritized | None,
        place: Place,
        seed: object = None,
    ) -> None:
        envs = None if num_envs is None else options.whole("num_envs", num_envs, 1, MAX_ENVS)
        super().__init__(schema, options.whole("capacity", capacity, 1), envs, priority, place)
        key, self.seeding.given = seeds.key_for(options.seed(seed)), seed is not None
        store_class = backends.store_class(place.backend, bool(self.layout.paged))
        self.store = store_class(self.layout, key, self.batch, place.output, place.device, place.storage_dir)
        tell_torch()
        self.with_jax = place.output == "jax"
        self.lock = new_lock(tracing.JaxLock) if self.with_jax else new_lock()
        self._start_planning(self.store.reader.prepare, self.store.reader.plain)
        description = (type(schema), schema.fields, envs, place.backend, place.output, self.device)
        self.handle = tracing.Handle(self, place.output, description, bool(self.layout.varying))
        self.max_assigned = False
        self.episodes: Any = None
        self.aliased: aliasing.Aliased | None = None
        self.adviser = Adviser()
        self.adviser.silent = isinstance(schema, Records)
        self.watches, self.probe = 0 if self.adviser.silent else aliasing.WATCHED_CALLS, aliasing.NO_PROBE
        # `add` counts by itself, so that rows from elsewhere cannot put off a look at its first calls.
        self.until_review = self._until_bulk_review = _NEVER if self.adviser.silent else 0
        self.watchers: workers.Watchers | None = None
        self.copy_flag: workers.Flag | None = None
        workers.register(self)

    # Writing

    def add(self, values: Columns, env_ids: object = None) -> Any:
        """Add one row, or with `num_envs` one of each env, and return the id or ids."""
        rows = self.num_envs if env_ids is None else adding.count_envs(self, env_ids)
        self.until_review -= rows or 1
        if self.until_review <= 0:
            return adding.add_watched(self, values, rows)
        with self.lock:
            ids = self.store.add_one(values) if rows is None else self.store.add(values, rows, EACH_ENV)
            if self.watchers:
                self.changed()
        return ids

    def extend(self, values: Columns, env_id: object = 0) -> Any:
        """Add consecutive rows of one env, or for None a block of all envs, and return their ids."""
        if self.tracing():
            tracing.refuse()
        if env_id is None:
            return adding.extend_block(self, values)
        layout = self.layout
        env = options.whole("env_id", env_id, 0, (layout.envs or 1) - 1)
        rows = inputs.leading_length(layout, values, self.schema.first_given)
        shared = aliasing.shared_leaves(layout, values)
        with self.lock:
            aliased = adding.checked(self, shared, [values], (rows,), env) if shared else None
            ids, self.aliased = self.store.add(values, rows, env), aliased
            if self.watchers:
                self.changed()
        self.count(rows, 1)
        return ids

    def add_unwatched(self, values: Columns, rows: int, env: int) -> Any:
        """`Store.add`, for a caller that looks for overwritten arrays itself, and will `count` the rows."""
        with self.lock:
            ids = self.store.add(values, rows, env)
            self.changed()
        return ids

    def add_one_unwatched(self, values: Columns) -> int:
        """Needs the lock. Likewise for one record."""
        id_ = self.store.add_one(values)
        if self.watchers:
            self.changed()
        return id_

    def end_episodes(self, env_ids: object, where: object = None) -> None:
        self.refuse_tracing()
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
            wait = self.adviser.review(self, envs)
        self.until_review, self._until_bulk_review = 0 if self.aliased or self.watches else wait, wait

    def update(self, ids: object, fields: Mapping[str, object]) -> None:
        values = self.schema.changes(fields)
        with self.lock:
            self.store.update(self._full(ids), values)
            self.changed()

    def update_priorities(self, ids: object, priorities: object) -> None:
        with self.lock:
            self.store.update_priorities(self._full(ids) if self.with_jax else ids, priorities)
            if self.watchers:
                self.changed()

    def clear(self) -> None:
        self.refuse_tracing()
        with self.lock:
            self.store.clear()
            self.aliased = None
            self.changed()

    # Reading

    def sample_plain(self, rows: int, beta: object, out: Batch | None) -> Batch:
        tracing.refuse_redrawing()
        if self.seeding.due or self.copy_flag:
            self.refuse_stale()
            self.settle_seed()
        with self.lock:
            used = OWN_BETA if beta is None else self.read_beta(beta)
            return self.store.reader.sample(rows, self.n_step, self.gamma, used, out)

    def gather(self, plan: ReadPlan, request: Request, out: Batch | None = None) -> Any:
        if self.copy_flag:
            self.refuse_stale()
        if self.with_jax and request.ids is not None:
            request = request._replace(ids=self._full(request.ids))
        return self.store.reader.read(plan, request, out)

    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Any:
        self.refuse_stale()
        return self.store.reader.pick(window, shape, how)

    def check_fits(self, plan: ReadPlan, shape: Shape) -> None:
        self.store.reader.check_fits(plan, shape)

    def _column(self, name: str) -> Any:
        return columns.read_column(self, name)

    def starts(self, window: Window | None) -> Any:
        self.refuse_stale()
        with self.lock:
            return self.store.reader.starts(window.rule) if window and window.rule else self.store.ids()

    def priorities(self, ids: object) -> Any:
        with self.lock:
            return self.store.priorities(self._full(ids))

    def _full(self, ids: object) -> object:
        return tracing.full_ids(ids, [self]) if self.with_jax else ids

    # The generator

    def seed(self, seed: int | None) -> None:
        self.refuse_tracing()
        with self.lock:
            self._set_key(seeds.key_for(seed), draws=0)
            self.seeding.given = seed is not None

    def settle_seed(self) -> None:
        if self.seeding.due:
            with self.lock:
                key = self.seeding.new_key(self.store.state().key) if self.seeding.may_change() else None
                if key is None:
                    self.seeding.due = False
                else:
                    self._set_key(key)

    def _set_key(self, key: int, **more: int) -> None:
        self.set_state(key=key, **more)
        self.seeding.chosen(key)

    def generator(self) -> Generator:
        if self.seeding.due:
            self.settle_seed()
        return self.store.generator()

    def random_words(self) -> tuple[int, int]:
        """Use up one number, and return words that identify it, to seed a generator on the host."""
        with self.lock:
            key, draws, _ = self.generator()
            self.set_state(draws=draws + 1)
        return key % 2**64, draws + 1

    # The state

    def set_state(self, **members: float) -> None:
        """Needs the lock. Change any members of the backend's `State`, all at once."""
        s = self.store.state()
        for name, value in members.items():
            setattr(s, name, value)
        self.store.restore(s)

    def held(self) -> range:
        with self.lock:
            return self.store.held()

    def has_rows(self) -> bool:
        return bool(self.store.held())

    def unissued(self, ids: Array) -> int | None:
        return int(last) if (last := ids.max(initial=-1)) >= self.held().stop else None

    def id_bound(self) -> int:
        return 2**52

    def counters(self, wait: bool = True) -> Counters:
        with self.lock:
            return self.store.counters(wait)

    def changes(self) -> object:
        """Needs the lock. Something that differs after an add or a clear."""
        return self.store.changes

    @property
    def nbytes(self) -> int:
        with self.lock:
            return self.store.nbytes

    @property
    def batch_nbytes(self) -> int:
        with self.lock:
            return self.store.batch_nbytes

    def check(self) -> None:
        with self.lock:
            self.store.check()

    def prepare_capture(self, pool: int | None) -> None:
        with self.lock:
            self.store.prepare_capture(pool)
            self.adviser.silent = True  # it would read counters and flags back from the GPU

    def refuse_capture(self, what: str) -> None:
        self.store.refuse_capture(what)

    def refuse_stale(self) -> None:
        if self.copy_flag:
            workers.refuse_stale(self.copy_flag)

    def changed(self) -> None:
        with self.lock:
            if self.watchers:
                self.watchers.tell()
                self.watchers = None

    # Priorities

    @property
    def beta(self) -> float:
        with self.lock:
            return self.store.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        with self.lock:
            self.store.beta = beta
            self.changed()

    @property
    def max_priority(self) -> float:
        return self.counters().max_priority

    @max_priority.setter
    def max_priority(self, priority: float) -> None:
        with self.lock:
            self.max_assigned = True
            self.set_state(max_priority=priority)

    def set_alpha(self, alpha: float) -> None:
        with self.lock:
            old, new = self.layout.priority, self.with_alpha(alpha)
            try:
                self.layout.priority = new
                self.store.set_alpha(new.alpha, new.limit)
            except BaseException:  # Ctrl-C may have come before or after
                self.layout.priority = new if self.store.state().alpha == new.alpha else old
                raise
            self.changed()

    def largest_priority(self) -> float:
        held = arrays.as_array("priorities", self.store.priorities(self.store.ids()))
        return max(float(held.max(initial=0.0)), self.store.state().max_priority)
