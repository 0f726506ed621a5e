"""What `Buffer` and `ReplayBuffer` share: everything but the way that rows come in."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np

from fastbuf import nesting
from fastbuf._core import Core
from fastbuf._read import requests, undo
from fastbuf._storage import inputs
from fastbuf._storage.protocol import OWN_BETA
from fastbuf._storage.schema import Records
from fastbuf._util import options
from fastbuf._util.assigning import OF_PRIORITY, HasOptions
from fastbuf._util.untraced import eager
from fastbuf.arrays import Array
from fastbuf.batch import Batch, describe
from fastbuf.choices import Choices, Sampler
from fastbuf.priority import Prioritized

Size: TypeAlias = int | tuple[int, ...]
Boundary: TypeAlias = Literal["inside", "pad", "edge", "cross"]
Fields: TypeAlias = Iterable[str] | Mapping[str, int | None] | None

FIXED = (
    *("capacity", "fields", "num_envs", "priority", "backend", "output", "device", "seed", "storage_dir"),
    *OF_PRIORITY,
)


@eager
class BaseBuffer(HasOptions):
    """A ring of rows with ids, priorities and a private random generator. Any thread may call any method."""

    _core: Core[Any]
    _fixed: ClassVar[tuple[str, ...]] = FIXED

    @property
    def capacity(self) -> int:
        """The most rows that are held."""
        return self._core.layout.capacity

    @property
    def fields(self) -> dict[str, Any]:
        """What a row holds, as nested dicts and tuples of `Field`."""
        return nesting.map_leaves(lambda field: field, self._core.schema.fields)  # type: ignore[no-any-return]

    @property
    def priority(self) -> Prioritized | None:
        """The options of prioritized replay, or None if draws are uniform."""
        return self._core.layout.priority

    @property
    def backend(self) -> str:
        """Where the data lives."""
        return self._core.place.backend

    @property
    def output(self) -> str:
        """The library whose arrays a batch holds."""
        return self._core.place.output

    @property
    def device(self) -> str:
        """Where batches arrive, such as "cpu" or "cuda:0"."""
        return self._core.store.reader.device

    @property
    def nbytes(self) -> int:
        """The memory allocated for stored data. It grows a little with the number of resets held."""
        with self._core.lock:
            return self._core.store.nbytes

    @property
    def batch_nbytes(self) -> int:
        """The host memory kept to hold batches again: at most 256 MiB. `clear` gives it back."""
        with self._core.lock:
            return self._core.store.batch_nbytes

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be assigned."""
        self._priority_for("beta")
        with self._core.lock:
            return self._core.store.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        with self._core.lock:
            self._core.store.beta = self._core.read_beta(beta)

    @property
    def alpha(self) -> float:
        """How strongly priorities count. Assigning it works out every mass anew."""
        return self._priority_for("alpha").alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        self._priority_for("alpha")
        self._core.set_alpha(alpha)

    @property
    def max_priority(self) -> float:
        """The largest priority seen. With `initial="seen"` new rows get it, and it can be assigned."""
        self._priority_for("max_priority")
        with self._core.lock:
            return self._core.store.counters().max_priority

    @max_priority.setter
    def max_priority(self, priority: float) -> None:
        if self._priority_for("max_priority").initial == "held":
            raise AttributeError(
                "With initial='held', new rows get the largest priority held, so max_priority cannot be "
                "assigned. Call add(..., priority=p), or make the buffer with Prioritized(initial='seen')."
            )
        self._core.set_max_priority(priority)

    def _priority_for(self, attribute: str) -> Prioritized:
        if (priority := self._core.layout.priority) is None:
            raise AttributeError(str(inputs.not_prioritized(attribute)))
        return priority

    def __len__(self) -> int:
        return len(self._core.held())

    def seed(self, n: int | None = None) -> None:
        """Restart the generator as that of a new buffer with `seed=n`."""
        self._core.seed(n)

    def sample(
        self,
        batch_size: Size,
        *,
        beta: float | None = None,
        out: Batch | None = None,
        fields: Iterable[str] | None = None,
        n_step: int | None = None,
        sampler: Sampler | None = None,
    ) -> Batch:
        """Draw `batch_size` rows, independently and with replacement.

        Args:
            batch_size: The number of draws. It may exceed the number of rows held. A shape such as
                `(20, 256)` gives what 20 calls would, and `batch[i]` is one of them.
            beta: Replaces `buffer.beta` for this call.
            out: An earlier batch of this kind and size, to overwrite and return.
            fields: The top-level names to copy, derived ones too. `ids` and `weight` always come.
            n_step: Replaces a `ReplayBuffer`'s `n_step` for this call.
            sampler: Chooses the ids in place of the buffer's own rule. See `fastbuf.samplers`.

        Raises:
            EmptyBufferError: No row is held, or all have mass 0.
        """
        core = self._core
        usual = fields is None and n_step is None and sampler is None and not core.seeding.due
        if usual and type(batch_size) is int and 0 < batch_size <= options.MAX_CAPACITY:  # in fewer steps
            if core.for_jax and "jax" in sys.modules:
                core.refuse_tracing()
            with core.lock:
                beta = OWN_BETA if beta is None else core.read_beta(beta)
                return core.store.reader.sample(batch_size, core.n_step, core.gamma, beta, out)
        shape = requests.read_shape(batch_size)
        return core.sample(self, core.kind(fields), shape, beta, sampler, n_step, out)  # type: ignore[no-any-return]

    def get(
        self,
        ids: Any,
        *,
        n_step: int | None = None,
        fields: Iterable[str] | None = None,
        pad: bool = False,
        out: Batch | None = None,
    ) -> Batch:
        """The rows with these ids, as a batch in the shape of `ids`, with weights of 1.

        `n_step=1` gives a `ReplayBuffer`'s stored steps. With `pad`, the id -1 gives zeros. The other options
        are those of `sample`.

        Raises:
            IndexError: An id is not held.
        """
        core = self._core
        return core.get(core.kind(fields, pad=options.flag("pad", pad)), ids, n_step, out)  # type: ignore[no-any-return]

    def column(self, name: str) -> Any:
        """One stored or derived field of single steps, in the order of `ids()`, as the backend's arrays."""
        return self._core.column(name)

    def choices(self) -> Choices:
        """For samplers: uniform draws among the rows, or the starts, that the current read may choose."""
        return Choices(self._core)

    def epoch(
        self,
        batch_size: Size,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        fields: Iterable[str] | None = None,
        n_step: int | None = None,
    ) -> Iterator[Batch]:
        """Iterate once over the rows held now, without replacement. Rows evicted meanwhile are skipped.

        Every batch but the last has `batch_size` rows. `drop_last` leaves out a shorter last one. With a
        shape, the last has fewer minibatches, and then one of the rows that are left.
        """
        core, shape = self._core, requests.read_shape(batch_size)
        shuffle, drop_last = options.flag("shuffle", shuffle), options.flag("drop_last", drop_last)
        kind, n_step = core.kind(fields), None if n_step is None else core.read_n_step(n_step)
        with core.lock:
            held = core.held()
            seed = core.random_words() if shuffle else None
        order = np.arange(held.start, held.stop, dtype=np.int64)
        if seed is not None:
            np.random.default_rng(seed).shuffle(order)
        return self._batches(order, shape, drop_last, kind, n_step)

    def _batches(
        self, order: Array, shape: tuple[int, ...], drop_last: bool, kind: Any, n_step: int | None
    ) -> Iterator[Batch]:
        core, rows = self._core, math.prod(shape)
        while True:
            core.refuse_tracing()
            with core.lock:
                oldest, window = core.held().start, rows
                while len(held := np.flatnonzero(order[:window] >= oldest)) < rows and window < len(order):
                    window *= 2
                if len(held) < (rows if drop_last else 1):
                    return
                if len(held) < rows:
                    group = min(len(held), shape[-1])
                    shape = (*[1] * (len(shape) - 2), len(held) // group, group)[-len(shape) :]
                held = held[: math.prod(shape)]
                batch = core.get(kind, order[held].reshape(shape), n_step)
            order = order[held[-1] + 1 :]
            yield batch

    def sample_sequences(
        self,
        batch_size: Size,
        length: int,
        *,
        boundary: Boundary = "inside",
        before: int = 0,
        last_obs: bool = False,
        time_major: bool = False,
        fields: Fields = None,
        n_step: int = 1,
        beta: float | None = None,
        sampler: Sampler | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw sequences of `length` consecutive steps of one env, as arrays of shape `(B, T, ...)`.

        The batch also has `ids`, `valid` and `is_first` as `(B, T)`, and `weight` as `(B,)`. A start is
        drawn uniformly or by its own priority, so update the priorities of `ids[:, before]`. Padding has
        `valid` False and the id -1. Options that are not listed are those of `sample`.

        Args:
            boundary: Which starts count. `"inside"`: those whose window lies in one episode. `"pad"`: all,
                and past the episode's end come zeros. `"edge"`: the same, but padding repeats the nearest
                step. `"cross"`: those from which the env has `length` steps stored, across episodes.
            before: Put so many earlier steps in front, padded where they are missing.
            last_obs: Leave `next_obs` out, and give `obs` one more position: after the last valid step comes
                its `next_obs`.
            time_major: Give contiguous `(T, B, ...)`.
            fields: Names, or a dict such as `{"obs": 2, "action": 16}` for only the first positions of each.
            n_step: Give each position its own n-step return. The buffer's `n_step` does not apply.

        Raises:
            EmptyBufferError: No start counts.
        """
        core, shape = self._core, requests.read_shape(batch_size)
        kind = core.kind(fields, core.read_window(length, boundary, before, last_obs, time_major))
        request = (self, kind, shape, beta, sampler, 1 if n_step is None else n_step, out)
        if sampler is None:
            return core.sample(*request)  # type: ignore[no-any-return]
        with core.lock:
            return undo.all_or_nothing(core.sample, *request)  # type: ignore[no-any-return]

    def get_sequences(
        self,
        ids: Any,
        length: int,
        *,
        boundary: Boundary = "pad",
        before: int = 0,
        last_obs: bool = False,
        time_major: bool = False,
        fields: Fields = None,
        n_step: int = 1,
        out: Batch | None = None,
    ) -> Batch:
        """The sequences of `sample_sequences` that start at these ids.

        Raises:
            IndexError: An id is not held.
            ValueError: An id is not a start that counts.
        """
        core = self._core
        kind = core.kind(fields, core.read_window(length, boundary, before, last_obs, time_major))
        return core.get(kind, ids, 1 if n_step is None else n_step, out)  # type: ignore[no-any-return]

    def starts(self, length: int, *, boundary: Boundary = "inside") -> Any:
        """The ids that count as starts of such sequences, oldest first, as an int64 array of the backend."""
        core = self._core
        window = core.read_window(length, boundary)
        core.refuse_tracing()
        with core.lock:
            return core.store.reader.starts(window) if window.whole else core.store.ids()

    def update(self, ids: Any, **fields: Any) -> None:
        """Overwrite fields of the rows with these ids. Fields and nested leaves that are left out are kept.

        `ids` may have any shape, and each value has that shape in front of its own. Evicted ids and the
        padding id -1 are skipped, and the last of several equal ids wins. Of a transition, the `action`,
        the single-step `reward` and the extras can change.

        Raises:
            IndexError: An id was never issued.
        """
        values = self._core.schema.changes(fields)
        with self._core.lock:
            self._core.store.update(ids, values)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of these ids to `abs(priorities)`. Ids are treated as in `update`.

        Raises:
            IndexError: An id was never issued.
            ValueError: A priority is NaN or infinite.
        """
        core = self._core
        if core.layout.priority is None:
            raise inputs.not_prioritized("update_priorities")
        if priorities is None:
            raise inputs.no_priorities()
        with core.lock:
            core.store.update_priorities(ids, priorities)

    def priorities(self, ids: Any) -> Any:
        """The stored `abs(p)` of these ids, as a float64 array of the backend.

        Raises:
            IndexError: An id is not held.
        """
        if self._core.layout.priority is None:
            raise inputs.not_prioritized("priorities")
        self._core.refuse_tracing()
        with self._core.lock:
            return self._core.store.priorities(ids)

    def ids(self) -> Any:
        """The ids held, oldest first, as an int64 array of the backend."""
        self._core.refuse_tracing()
        with self._core.lock:
            return self._core.store.ids()

    def clear(self) -> None:
        """Evict every row and end every episode. Ids, beta and the largest priority seen carry on."""
        with self._core.lock:
            self._core.store.clear()
            self._core.aliased = None

    def check(self) -> None:
        """Raise the error of an earlier call that could not be checked at once. On the CPU there is none."""
        with self._core.lock:
            self._core.store.check()

    def prepare_capture(self, *, pool: int | Literal["worst"] | None = None) -> None:
        """Ready a CuPy buffer for CUDA graphs: replays of captured calls then do what the calls would.

        It waits for the GPU, and ends the warnings about steps. Without `pool`, it takes no memory.

        Args:
            pool: Needed only to capture the adds of a `ReplayBuffer`, since a replay cannot allocate. It
                is the room for observations that steps cannot share. `"worst"` always suffices: one for each
                row, or two with `frame_stack`. With a number, of which one for each reset held is enough, an
                add that needs more is skipped, and a later call raises. None keeps an earlier choice.

        Raises:
            ValueError: The backend is not `"cupy"`, or batches do not stay on the GPU.
            MemoryError: The pool does not fit.
        """
        most = 2 * options.MAX_CAPACITY
        if isinstance(pool, str):
            options.choice("pool, if it is no number,", pool, ("worst",))
            pool = most
        pool = None if pool is None else options.whole("pool", pool, 0, most)
        with self._core.lock:
            self._core.store.prepare_capture(pool)
            self._core.adviser.silent = True  # it would read counters and flags back from the GPU

    def stats(self) -> dict[str, Any]:
        """Sizes and counters, ready for a logger.

        Always: `size`, `capacity`, `nbytes`, and the rows `added`, `sampled` and skipped as `stale_updates`.
        When prioritized: `beta`, the `max_priority` seen and the `total_mass`. For transitions: `episodes`
        started, `breaks` (resets without a flag), steps with `unshifted` stacks, and the observations that
        are now `pooled` outside the ring.
        """
        with self._core.lock:
            counters = self._core.store.counters()
            stats: dict[str, Any] = {"size": counters.added - counters.oldest, "capacity": self.capacity}
            stats["nbytes"] = self._core.store.nbytes
            names = ["added", "sampled", "stale_updates"]
            if not isinstance(self._core.schema, Records):
                names += ["episodes", "breaks", "unshifted", "pooled"]
            if self.priority:
                names += ["max_priority", "total_mass"]
                stats["beta"] = self._core.store.beta
        return stats | {name: getattr(counters, name) for name in names}

    def _described(self) -> list[str]:
        """What `repr` says between the size and the options that every buffer has."""
        return [f"{name}={describe(spec)}" for name, spec in self._core.schema.fields.items()]

    def __repr__(self) -> str:
        parts = [f"{len(self):,} of {self.capacity:,}", *self._described()]
        if self.priority:
            parts.append(f"priority={self.priority}")
        parts += [f"backend={self.backend!r}", f"output={self.output!r}", options.size_text(self.nbytes)]
        return f"{type(self).__name__}({', '.join(parts)})"

    def save(self, path: "str | PathLike[str]", *, compress: bool = False, progress: bool = False) -> None:
        """Write a checkpoint that `fastbuf.load` resumes from. A failed save leaves the previous file whole.

        Args:
            path: The file to write or replace.
            compress: Deflate the arrays. Smaller for images, and much slower.
            progress: Show a progress bar.
        """
        from fastbuf.checkpoint.saving import save  # most processes never need zipfile and its kin

        save(self._core, path, compress=compress, progress=progress)

    def __reduce__(self) -> tuple[Any, ...]:
        from fastbuf.checkpoint.copies import reduce

        return reduce(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        from fastbuf.checkpoint.copies import duplicate

        return duplicate(self, memo)
