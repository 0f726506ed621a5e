"""`Source`: what reads need of a buffer, whether its rows are in this process or in shards."""

import dataclasses
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from fastbuf import backends
from fastbuf._core import seeds, tracing
from fastbuf._delivery.handoff import OUTPUTS, is_host
from fastbuf._read import picks, requests, undo
from fastbuf._read.planner import Planner
from fastbuf._read.protocol import MANY_DRAWS, GoalStep, ReadPlan, Request
from fastbuf._storage import inputs
from fastbuf._storage.batches import BatchLayout, Target, Window
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import OWN_BETA, Generator, Pick
from fastbuf._storage.schema import Records, Schema
from fastbuf._util import options
from fastbuf.arrays import Array, Shape
from fastbuf.batch import Batch
from fastbuf.errors import EmptyBufferError
from fastbuf.nesting import find
from fastbuf.priority import Prioritized, check_priority

S = TypeVar("S", bound=Schema, covariant=True)

_PLAIN = {int, str, bool}
_known_window = functools.lru_cache(64, typed=True)(requests.read_window)


class Place(NamedTuple):
    """Where a buffer's data lives and its batches arrive, as the caller put it."""

    backend: str = "numba"
    output: str = "torch"
    device: object = None
    storage_dir: Any = None


class Source(ABC, Generic[S]):
    """It checks a read's options and calls its sampler. A subclass has the rows.

    A method that does not take the lock itself says so.

    Attributes:
        batch: What `sample` gives by default.
        plain: The plan for that.
        window: While a sampler is being called, the options of the sequences that it draws for, or None.
        tracing: Tells whether the current call is being traced. `tracing_add` is quicker, for `add`.
        handle: What traced calls go by, if they can be made.
        consecutive: Whether ids count rows in the order they were added.
    """

    lock: "threading.RLock"
    plain: ReadPlan
    handle: tracing.Handle | None = None
    consecutive = True

    def __init__(
        self, schema: S, capacity: int, num_envs: int | None, priority: Prioritized | None, place: Place
    ) -> None:
        check_priority(priority)
        options.check_device(place.device)
        if options.choice("output", place.output, OUTPUTS) == "cupy" and is_host(place.device):
            raise ValueError("CuPy arrays cannot arrive on device='cpu'. Pass output='numpy', or a GPU.")
        on_host = options.choice("backend", place.backend, backends.BACKENDS) == "numba"
        self.schema, self.num_envs, self.place = schema, num_envs, place
        envs = (num_envs or 1) if schema.framings else 0
        self.layout = Layout(capacity, schema.columns, priority, schema.framings, envs, on_host)
        self.batch = BatchLayout(self.layout, schema.names, narrow=place.output in ("torch", "jax"))
        self.seeding = seeds.Seeding()
        self.n_step, self.gamma = 1, 1.0
        self.window: Window | None = None

    def _start_planning(self, prepare: Callable[[BatchLayout], ReadPlan], plain: ReadPlan) -> None:
        """`prepare` must not refer to this source, or only the garbage collector could free its memory."""
        self._planner = Planner(self.layout, self.schema, self.batch.narrow, prepare, self.lock)
        self.plain, self.device = plain, plain.handoff.device
        plain_cpu = self.place.backend == "numba" and not self.layout.varying
        self.tracing, self.tracing_add = (
            tracing.detector(),
            tracing.add_detector(self.place.output, plain_cpu),
        )

    # Reading

    def refuse_tracing(self) -> None:
        """Before a call that a trace would make only once."""
        if self.tracing():
            tracing.refuse()

    def plan(
        self,
        fields: object = None,
        window: Window | None = None,
        adds: tuple[str, ...] = (),
        pad: bool = False,
        target: Target = "caller",
    ) -> ReadPlan:
        """For reads of this `ReadSpec`, but with `fields` as the caller gave them."""
        if self.tracing():
            tracing.refuse()
        if fields is None and target == "caller" and not (window or adds or pad):
            return self.plain
        return self._planner.get(fields, window, adds, pad, target)

    def sample_plain(self, rows: int, beta: object, out: Batch | None) -> Batch:
        """`sample` without options."""
        batch: Batch = self.sample(None, self.plan(), (rows,), beta, out=out)
        return batch

    def sample(
        self,
        buffer: object,
        plan: ReadPlan,
        shape: Shape,
        beta: object = None,
        sampler: object = None,
        n_step: object = None,
        step: GoalStep | None = None,
        out: Batch | None = None,
    ) -> Any:
        """Choose, and gather. `buffer` is what a sampler is given."""
        with self.lock:
            if sampler is not None:  # before a sampler with a state of its own moves on
                if out is not None:
                    plan.handoff.data_of(out, shape)
                elif math.prod(shape) >= MANY_DRAWS:
                    self.check_fits(plan, shape)
            request = self.request(buffer, plan.batch.window, shape, beta, sampler, n_step, step)
            return self.gather(plan, request, out)

    def request(
        self,
        buffer: object,
        window: Window | None,
        shape: Shape,
        beta: object,
        sampler: object,
        n_step: object,
        step: GoalStep | None,
    ) -> Request:
        """Needs the lock. The user's own sampler runs here. Any other choice is left to the backend."""
        tracing.refuse_redrawing()
        steps = self.read_n_step(n_step)
        if self.seeding.due:
            self.settle_seed()
        if sampler is None:
            return Request(
                shape,
                steps,
                self.gamma,
                OWN_BETA if beta is None else self.read_beta(beta),
                None,
                None,
                None,
                step,
            )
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
        if pick := picks.pick_of(sampler, self.layout, shape):
            return Request(shape, steps, self.gamma, OWN_BETA, None, None, pick, step)
        key, draws, _ = self.generator()
        outer, self.window = self.window, window
        try:
            sampled = sampler(buffer, shape, self.seeding.generator(key, draws))
            ids, weights = requests.read_sampled(sampled, shape)
        except (ValueError, IndexError) as error:
            if not isinstance(error, EmptyBufferError) and not self.has_rows():
                raise inputs.nothing_to_draw(range(0)) from error
            raise
        finally:
            self.window = outer
        return Request(shape, steps, self.gamma, OWN_BETA, ids, weights, None, step)

    def get(self, plan: ReadPlan, ids: object, n_step: object = None, out: Batch | None = None) -> Any:
        """Gather the caller's ids. That counts as no draw."""
        with self.lock:
            return self.gather(plan, Request(None, self.read_n_step(n_step), self.gamma, OWN_BETA, ids), out)

    def column(self, name: object) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"column takes the name of a field, but got {options.brief(name)}")
        if not find(known := self._planner.known, name):
            raise ValueError(
                f"This buffer has no field {options.brief(name)}, only {requests.listing(known, name)}."
            )
        with self.lock:
            return self._column(name)

    def take_back_on_failure(self) -> None:
        """Needs the lock. If the current read fails, undo the draws that follow. See `undo`."""
        before, beta = self.generator(), self.beta

        def take_back() -> None:
            if self.generator() != before:
                self.set_state(draws=before.draws, sampled=before.sampled, beta=beta)

        undo.on_failure(take_back)

    # Options

    def read_window(self, *given: object, most: int | None = None) -> Window:
        """From the options of a `Window`. `most` is by default the capacity."""
        read = _known_window if _PLAIN.issuperset(map(type, given)) else requests.read_window
        window = read(most or self.layout.capacity, *given)
        if not self.layout.envs:
            raise ValueError("Sequences need to know each row's env. Make the Buffer with num_envs=...")
        if window.last_obs and isinstance(self.schema, Records):
            raise ValueError("last_obs needs the next_obs of a ReplayBuffer. Ask for one more step instead.")
        if window.boundary == "absorb" and isinstance(self.schema, Records):
            raise ValueError("boundary='absorb' needs the terminations of a ReplayBuffer. Pass 'inside'.")
        return window

    def read_n_step(self, n_step: object) -> int:
        """None stands for the buffer's own."""
        steps = self.n_step if n_step is None else options.whole("n_step", n_step, 1)
        if steps == 1:
            return 1
        if isinstance(self.schema, Records):
            raise ValueError("n_step needs the rewards and episodes of a ReplayBuffer. Leave it out here.")
        return min(steps, self.layout.capacity)

    def read_beta(self, beta: object) -> float:
        self.priority_options("beta")
        return options.real("beta", beta, 0.0, 1.0)

    def priority_options(self, what: str) -> Prioritized:
        if self.layout.priority is None:
            raise inputs.not_prioritized(what)
        return self.layout.priority

    def with_alpha(self, alpha: float) -> Prioritized:
        """Needs the lock. The options that a new alpha would give, if every priority allows it."""
        old = self.priority_options("alpha")
        new = dataclasses.replace(old, alpha=alpha)
        if new.limit < old.limit and (largest := self.largest_priority()) > new.limit:
            raise ValueError(
                f"With alpha={new.alpha:g}, the priority {largest:.3g} would overflow the total mass. "
                f"Lower alpha, or first the priorities and max_priority."
            )
        return new

    # Only a store in this process has more to do for these.

    def check_fits(self, plan: ReadPlan, shape: Shape) -> None:
        """Needs the lock. Raise `MemoryError` if such a batch cannot fit."""
        plan.batch.check_fits(shape)

    def settle_seed(self) -> None:
        """Before a draw, give this process a key of its own if it needs one."""
        self.seeding.due = False

    def refuse_capture(self, what: str) -> None:
        """Raise if a CUDA graph is being captured, which `what` cannot be part of."""

    def changed(self) -> None:
        """After a change that would put a DataLoader worker's copy out of date."""

    # What a subclass provides. Those that `ReadableBuffer` does not describe need the lock.

    beta: float
    max_priority: float

    @abstractmethod
    def gather(self, plan: ReadPlan, request: Request, out: Batch | None = None) -> Any:
        """The batch that a request asks for."""

    @abstractmethod
    def pick(self, window: Window | None, shape: Shape, how: Pick) -> Any:
        """As `Reader.pick`."""

    @abstractmethod
    def generator(self) -> Generator:
        """With the key that this process draws with."""

    @abstractmethod
    def set_state(self, **members: float) -> None:
        """Change `beta` or members of the generator, all at once."""

    @abstractmethod
    def has_rows(self) -> bool: ...

    @abstractmethod
    def unissued(self, ids: Array) -> int | None:
        """One of these ids, none of which is below -1, that no row has ever had."""

    @abstractmethod
    def id_bound(self) -> int:
        """More than any id that a run will reach."""

    @abstractmethod
    def largest_priority(self) -> float:
        """Seen or held. It scans all rows."""

    @abstractmethod
    def _column(self, name: str) -> Any: ...

    @abstractmethod
    def starts(self, window: Window | None) -> Any:
        """For None, all ids."""

    @abstractmethod
    def priorities(self, ids: object) -> Any: ...

    @abstractmethod
    def update(self, ids: object, fields: Mapping[str, object]) -> None: ...

    @abstractmethod
    def update_priorities(self, ids: object, priorities: object) -> None: ...

    @abstractmethod
    def set_alpha(self, alpha: float) -> None: ...

    @abstractmethod
    def seed(self, seed: int | None) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...
