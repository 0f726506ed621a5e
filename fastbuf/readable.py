"""The calls that every buffer has, wherever its rows are."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from fastbuf import _traced, nesting
from fastbuf._core.source import Source
from fastbuf._read import requests, undo
from fastbuf._storage import inputs
from fastbuf._storage.schema import Schema
from fastbuf._util import options
from fastbuf._util.assigning import OF_PRIORITY, HasOptions
from fastbuf._util.untraced import eager, traceable
from fastbuf.batch import Batch
from fastbuf.choices import Choices, Sampler
from fastbuf.priority import Prioritized

Size: TypeAlias = int | tuple[int, ...]
Boundary: TypeAlias = Literal["inside", "pad", "edge", "cross", "absorb"]
Fields: TypeAlias = Iterable[str] | Mapping[str, int | Iterable[int] | None] | None

FIXED = (
    *("capacity", "fields", "num_envs", "priority", "backend", "output", "device", "seed", "storage_dir"),
    *OF_PRIORITY,
)
FIXED_FOR_STEPS = (*FIXED, "extras", "frame_stack", "frame_axis", "compress", "store_as", "reward_space")


@eager
class ReadableBuffer(HasOptions):
    """Rows with ids, priorities and a private random generator. Any thread may call any method."""

    _core: Source[Schema]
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
    def num_envs(self) -> int | None:
        """The length of the env axis, or None if there is none."""
        return self._core.num_envs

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
        return self._core.device

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be assigned."""
        self._priority_for("beta")
        return self._core.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._core.priority_options("beta")
        self._core.beta = options.real("beta", beta, 0.0, 1.0)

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
        return self._core.max_priority

    @max_priority.setter
    def max_priority(self, priority: float) -> None:
        if self._priority_for("max_priority").initial == "held":
            raise AttributeError(
                "With initial='held', new rows get the largest priority held, so max_priority cannot be "
                "assigned. Call add(..., priority=p), or make the buffer with Prioritized(initial='seen')."
            )
        with self._core.lock:
            limit = self._priority_for("max_priority").limit
            self._core.max_priority = options.real("max_priority", priority, 0.0, limit)

    def _priority_for(self, attribute: str) -> Prioritized:
        if (priority := self._core.layout.priority) is None:
            raise AttributeError(str(inputs.not_prioritized(attribute)))
        return priority

    def seed(self, n: int | None = None) -> None:
        """Restart the generator as that of a new buffer with `seed=n`."""
        self._core.seed(options.seed(n))

    @traceable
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
            fields: The names to copy, derived ones too, and leaves or groups such as `"obs/state"`. `ids` and
                `weight` always come.
            n_step: Replaces a `ReplayBuffer`'s `n_step` for this call.
            sampler: Chooses the ids in place of the buffer's own rule. See `fastbuf.samplers`.

        Raises:
            EmptyBufferError: No row is held, or all have mass 0.
        """
        core = self._core
        if core.tracing():
            values = {"beta": beta, "n_step": n_step, "sampler": sampler, "out": out}
            return _traced.read(
                ReadableBuffer.sample, self, core.handle, values, batch_size=batch_size, fields=fields
            )
        usual = fields is None and n_step is None and sampler is None
        if usual and type(batch_size) is int and 0 < batch_size <= options.MAX_CAPACITY:
            return core.sample_plain(batch_size, beta, out)
        shape = requests.read_shape(batch_size)
        return core.sample(self, core.plan(fields), shape, beta, sampler, n_step, None, out)  # type: ignore[no-any-return]

    @traceable
    def get(
        self,
        ids: object,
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
        if core.tracing():
            values = {"ids": ids, "n_step": n_step, "out": out}
            return _traced.read(ReadableBuffer.get, self, core.handle, values, fields=fields, pad=pad)
        return core.get(core.plan(fields, pad=options.flag("pad", pad)), ids, n_step, out)  # type: ignore[no-any-return]

    def column(self, name: str) -> Any:
        """A field or leaf of single steps, stored or derived, in the order of `ids()`, as backend arrays."""
        return self._core.column(name)

    def choices(self) -> Choices:
        """For samplers: uniform draws among the rows, or the starts, that the current read may choose."""
        return Choices(self._core)

    @traceable
    def sample_sequences(
        self,
        batch_size: Size,
        length: int,
        *,
        boundary: Boundary = "inside",
        stride: int = 1,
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
                `"absorb"`: as `"inside"`, and also those whose episode terminates sooner, padded with zeros.
            stride: Of those starts, only the ones whose timestep is a multiple of this count.
            before: Put so many earlier steps in front, padded where they are missing.
            last_obs: Leave `next_obs` out, and give `obs` one more position: after the last valid step comes
                its `next_obs`.
            time_major: Give contiguous `(T, B, ...)`.
            fields: Names, or a dict such as `{"obs": 2, "action": 16}` for only the first positions of each.
                A list or range, such as `range(-9, 1)`, names positions relative to the drawn step.
            n_step: Give each position its own n-step return. The buffer's `n_step` does not apply.

        Raises:
            EmptyBufferError: No start counts.
        """
        core, window = self._core, (length, boundary, before, last_obs, time_major, stride)
        if core.tracing():
            values = {"beta": beta, "n_step": n_step, "sampler": sampler, "out": out}
            return _traced.read(
                ReadableBuffer.sample_sequences,
                self,
                core.handle,
                values,
                window,
                batch_size=batch_size,
                fields=fields,
            )
        shape, plan = requests.read_shape(batch_size), core.plan(fields, core.read_window(*window))
        request = (self, plan, shape, beta, sampler, 1 if n_step is None else n_step, None, out)
        if sampler is None:
            return core.sample(*request)  # type: ignore[no-any-return]
        with core.lock:
            return undo.all_or_nothing(core.sample, *request)  # type: ignore[no-any-return]

    @traceable
    def get_sequences(
        self,
        ids: object,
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
        core, window = self._core, (length, boundary, before, last_obs, time_major)
        if core.tracing():
            values = {"ids": ids, "n_step": n_step, "out": out}
            return _traced.read(
                ReadableBuffer.get_sequences, self, core.handle, values, window, fields=fields
            )
        plan = core.plan(fields, core.read_window(*window))
        return core.get(plan, ids, 1 if n_step is None else n_step, out)  # type: ignore[no-any-return]

    def starts(self, length: int, *, boundary: Boundary = "inside", stride: int = 1) -> Any:
        """The ids that count as starts of such sequences, oldest first, as an int64 array of the backend."""
        core = self._core
        window = core.read_window(length, boundary, 0, False, False, stride)
        core.refuse_tracing()
        return core.starts(window)

    @traceable
    def update(self, ids: object, **fields: object) -> None:
        """Overwrite fields of the rows with these ids. Fields and nested leaves that are left out are kept.

        `ids` may have any shape, and each value has that shape in front of its own. Evicted ids and the
        padding id -1 are skipped, and the last of several equal ids wins. Of a transition, the `action`,
        the single-step `reward` and the extras can change.

        Raises:
            IndexError: An id was never issued.
        """
        core = self._core
        if core.tracing():
            _traced.write(ReadableBuffer.update, self, core.handle, {"ids": ids, **fields})
        else:
            core.update(ids, fields)

    @traceable
    def update_priorities(self, ids: object, priorities: object) -> None:
        """Set the priorities of these ids to `abs(priorities)`. Ids are treated as in `update`.

        Raises:
            IndexError: An id was never issued.
            ValueError: A priority is NaN or infinite.
        """
        core = self._core
        if core.tracing():
            values = {"ids": ids, "priorities": priorities}
            _traced.write(ReadableBuffer.update_priorities, self, core.handle, values)
            return
        if core.layout.priority is None:
            raise inputs.not_prioritized("update_priorities")
        if priorities is None:
            raise inputs.no_priorities()
        core.update_priorities(ids, priorities)

    def priorities(self, ids: object) -> Any:
        """The stored `abs(p)` of these ids, as a float64 array of the backend.

        Raises:
            IndexError: An id is not held.
        """
        self._core.priority_options("priorities")
        self._core.refuse_tracing()
        return self._core.priorities(ids)

    def ids(self) -> Any:
        """The ids held, oldest first, as an int64 array of the backend."""
        self._core.refuse_tracing()
        return self._core.starts(None)

    def clear(self) -> None:
        """Evict every row and end every episode. Ids, beta and the largest priority seen carry on."""
        self._core.clear()


@eager
class HasReturns(ReadableBuffer):
    """The options of a buffer of transitions that can be assigned."""

    _fixed: ClassVar[tuple[str, ...]] = FIXED_FOR_STEPS

    @property
    def n_step(self) -> int:
        """The most steps in a return. It can be assigned at any time."""
        return self._core.n_step

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        with self._core.lock:
            self._core.n_step = options.whole("n_step", n_step, 1)
            self._core.changed()

    @property
    def gamma(self) -> float:
        """The discount factor. It can be assigned at any time."""
        return self._core.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        with self._core.lock:
            self._core.gamma = options.real("gamma", gamma, 0.0, 1.0)
            self._core.changed()
