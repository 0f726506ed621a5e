"""`ReplayBuffer`: transitions from environments."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self

from fastbuf import arrays, nesting
from fastbuf._core import sequences
from fastbuf._core.advice import Adviser
from fastbuf._storage import inputs
from fastbuf._storage.layout import DISCOUNT, FIRST_OBS, STEPS
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf._util import options
from fastbuf.base import BaseBuffer, columns_of
from fastbuf.batch import Batch, describe
from fastbuf.fields import RESERVED, Field, Spec, read_env, read_named_specs, read_spec
from fastbuf.frames import stack_depths
from fastbuf.priority import Prioritized

if TYPE_CHECKING:
    from fastbuf.offline import DatasetReport

MAX_ENVS = 2**24
_KEPT_HANDOFFS = 8

_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
# Links and shared observations were built on these, so they cannot change afterwards.
_FIXED_FIELDS = ("obs", "next_obs", "terminated", "truncated")
RESERVED_EXTRAS = RESERVED | {*_STEP_FIELDS, "discount", "env_id", "env_ids", "where"}


class ReplayBuffer(BaseBuffer):
    """Holds the newest `capacity` transitions of one or many envs, storing each observation once.

    A step *continues* its env's previous step if that one was neither terminated nor truncated,
    `end_episode` and `clear` were not called in between, and `obs` equals its `next_obs` byte for byte.

    From a drawn step t, a batch takes the k <= `n_step` stored steps that continue each other. It has
    `reward = sum(gamma**i * r[t + i])`, the last step's `next_obs`, `terminated` and `truncated`,
    `discount = gamma**k` (0 if terminated), `steps = k`, and step t's `obs`, `action` and extras.

    Args:
        capacity: The number of transitions over all envs, below 2**31.
        observation_space: A spec for one env's observation. A float64 space is stored as float32.
        action_space: A spec for one env's action.
        extras: A dict of specs for further values of each step, which `add` takes by name.
        num_envs: The length of the env axis of `add`'s arguments, or None if they have no such axis.
        frame_stack: How many frames the leading axis of an observation holds, oldest first, so that each
            is stored once. For some leaves of a dict: `{"pixels": 4}`.
        n_step: The most steps in a return.
        gamma: The discount factor.
        priority: `Prioritized(...)` to draw by priority, or None to draw uniformly.
        backend: Where the data lives: `"numba"` for host memory, or `"cupy"` for a GPU.
        output: What batches hold: `"torch"` tensors, or `"numpy"`, `"jax"` or `"cupy"` arrays.
        device: Where batches arrive. By default, where the data lives. It also picks the GPU of `"cupy"`.
        seed: Fixes the buffer's own random generator. No global generator is used.
        storage_dir: A folder for scratch files that hold the rows, for a buffer larger than memory.

    Raises:
        MemoryError: The buffer cannot fit this machine or container.
    """

    dataset_report: "DatasetReport | None" = None
    """What `fastbuf.load_dataset` inferred and dropped, if that made this buffer."""

    def __init__(
        self,
        capacity: float,
        observation_space: Any,
        action_space: Any,
        *,
        extras: Mapping[str, Any] | None = None,
        num_envs: int | None = None,
        frame_stack: Any = None,
        n_step: int = 1,
        gamma: float = 0.99,
        priority: Prioritized | None = None,
        backend: str = "numba",
        output: str = "torch",
        device: Any = None,
        seed: int | None = None,
        storage_dir: "str | PathLike[str] | None" = None,
    ) -> None:
        obs, action = read_spec(observation_space, "obs"), read_spec(action_space, "action")
        self._extras = read_named_specs("extras", {} if extras is None else extras, RESERVED_EXTRAS)
        self._num_envs = None if num_envs is None else options.whole("num_envs", num_envs, 1, MAX_ENVS)
        self._frame_stack = frame_stack
        self.n_step, self.gamma = n_step, gamma
        fields: dict[str, Spec] = {
            "reward": Field(),
            "terminated": Field((), "bool"),
            "truncated": Field((), "bool", default=False),
            "obs": obs,
            "next_obs": obs,
            "action": action,
            **self._extras,
        }
        columns = [replace(c, broadcast=c.name in ("terminated", "truncated")) for c in columns_of(fields)]
        stacks = stack_depths(obs, frame_stack)
        super().__init__(
            capacity,
            fields,
            columns,
            priority,
            backend,
            output,
            device,
            seed,
            storage_dir,
            stacks,
            self._num_envs or 1,
        )
        self._flat = isinstance(obs, Field) and isinstance(action, Field) and not self._extras
        self._leaves = nesting.step_flattener(obs, action, self._extras)
        self._adviser = Adviser(self._layout)
        self._until_review = 0
        self._sequence_handoffs: dict[tuple[int, frozenset[str]], Any] = {}

    @classmethod
    def from_env(cls, env: Any, capacity: float, **options: Any) -> Self:
        """A buffer with the spaces of an env, and the `num_envs` of a vector env."""
        observation_space, action_space, num_envs = read_env(env)
        return cls(capacity, observation_space, action_space, **{"num_envs": num_envs, **options})

    def _batch_names(self, columns: dict[str, Any]) -> dict[str, Any]:
        return (
            {name: columns[name] for name in _STEP_FIELDS} | {"discount": DISCOUNT, "steps": STEPS} | columns
        )

    @property
    def num_envs(self) -> int | None:
        """The length of the env axis, or None if there is none."""
        return self._num_envs

    @property
    def n_step(self) -> int:
        """The most steps in a return. It can be assigned at any time."""
        return self._n_step

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        self._n_step = options.whole("n_step", n_step, 1)

    @property
    def gamma(self) -> float:
        """The discount factor. It can be assigned at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = options.real("gamma", gamma, 0.0, 1.0)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        env_ids: Any = None,
        where: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> Any:
        """Copy in one step, or with `num_envs` one step of each env, and return the id or ids.

        `next_obs` is the observation that the step led to, also when it ends an episode.

        Args:
            env_ids: The distinct envs that the rows belong to, if they are not all envs in order.
            where: Rows that are False here are skipped unchecked, and get id -1.
            priority: One for each row, or a scalar for all.
        """
        values: Columns
        if self._flat and not extras:
            values = (None, env_ids, where, priority, reward, terminated, truncated, obs, next_obs, action)
        else:
            leaves = self._leaves(obs, next_obs, action, extras)
            values = (None, env_ids, where, priority, reward, terminated, truncated, *leaves)
        rows = self._num_envs if env_ids is None else self._count_envs(env_ids)
        with self._lock:
            ids = self._store.add_one(values) if rows is None else self._store.add(values, rows, EACH_ENV)
        self._until_review -= rows or 1
        if self._until_review <= 0 or (obs is next_obs and type(obs) is not int):
            self._review(values, rows or 1)
        return ids

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        env_id: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> Any:
        """Add consecutive steps of one env, along a leading axis, as if one by one. Returns their ids."""
        env = options.whole("env_id", env_id, 0, self._layout.envs - 1)
        leaves = self._leaves(obs, next_obs, action, extras)
        values = (None, None, None, priority, reward, terminated, truncated, *leaves)
        rows = inputs.leading_length(self._layout, values, FIRST_OBS)
        with self._lock:
            ids = self._store.add(values, rows, env)
        self._until_review -= rows
        if self._until_review <= 0 or obs is next_obs:
            self._review(values, 1)
        return ids

    def _count_envs(self, env_ids: Any) -> int:
        if self._num_envs is None:
            raise ValueError(
                "env_ids needs an env axis. Make the buffer with num_envs=..., or leave env_ids out."
            )
        shape = arrays.shape_of("env_ids", env_ids)
        if sum(length != 1 for length in shape) > 1:
            raise ValueError(
                f"env_ids has shape {tuple(shape)}, but one axis is expected. Pass an id for each row."
            )
        return options.whole("the number of env_ids", math.prod(shape), 0, MAX_ENVS)

    def _review(self, values: Columns, envs: int) -> None:
        if self._adviser.silent:
            return
        with self._lock:
            counters = self._store.counters(wait=self._adviser.early)
        self._until_review = self._adviser.review(values, counters, self._n_step, envs)

    def end_episode(self, env_ids: Any = None, *, where: Any = None) -> None:
        """Make the next step of these envs (by default, all) start a new episode. Stored flags stay.

        `where` is a mask over those envs. Unlike ids picked by a mask, it needs no wait for a GPU.
        """
        with self._lock:
            self._store.end_episodes(env_ids, where)

    def prepare_capture(self, *, pool: int | None = None) -> None:
        super().prepare_capture(pool=pool)
        self._adviser.silent = True  # it would read counters and flags back from the GPU

    def get(self, ids: Any, *, n_step: int | None = None) -> Batch:
        """The transitions that start at these ids, in the shape of `ids`. `n_step=1` gives the stored steps.

        Raises:
            IndexError: An id is not held.
        """
        n_step = self._n_step if n_step is None else options.whole("n_step", n_step, 1)
        with self._lock:
            return self._store.reader.get(ids, n_step, self._gamma)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        boundary: Literal["inside", "pad", "cross"] = "inside",
        fields: Iterable[str] | None = None,
        beta: float | None = None,
    ) -> Batch:
        """Draw runs of `length` consecutive single steps of one env, as arrays of shape `(B, T, ...)`.

        The batch also has `ids`, `valid` and `is_first` as `(B, T)`, and `weight` as `(B,)`. A start is
        drawn uniformly or by its own priority, so update the priorities of `ids[:, 0]`.

        Args:
            boundary: Which starts count. `"inside"`: those whose window lies in one episode. `"pad"`: all,
                and past the episode's end come zeros with `valid` False and id -1. `"cross"`: those from
                which the env has `length` steps stored, across episodes.
            fields: The top-level names to copy. By default, all.
            beta: Replaces `buffer.beta` for this call.

        Raises:
            EmptyBufferError: No start counts.
        """
        batch_size = options.whole("batch_size", batch_size, 1)
        window = sequences.read_window(length, boundary, self.capacity)
        kind = (window.length, sequences.read_fields(fields, self._batch.names))
        with self._lock:
            reader, handoffs = self._store.reader, self._sequence_handoffs
            if kind not in handoffs:
                if len(handoffs) == _KEPT_HANDOFFS:
                    del handoffs[next(iter(handoffs))]
                handoffs[kind] = reader.handoff(self._batch.of_sequences(*kind))
            return reader.sample_sequences(
                handoffs[kind], batch_size, window, self._gamma, self._beta_for(beta)
            )

    def update(self, ids: Any, **fields: Any) -> None:
        """Overwrite the `action`, single-step `reward` or extras of these ids, as `Buffer.update` does."""
        for name in _FIXED_FIELDS:
            if name in fields:
                raise ValueError(
                    f"{name} cannot be updated, because neighbouring steps depend on it. Update action, "
                    "reward or an extra, or add the changed transition as a new one."
                )
        super().update(ids, **fields)

    def to_dict(self) -> dict[str, Any]:
        """The held steps as NumPy columns under D4RL's names, which `fastbuf.load_dataset` reads back."""
        from fastbuf.offline.export import to_dict  # which builds buffers, and so cannot be imported first

        return to_dict(self)

    def _described(self) -> list[str]:
        parts = [f"{name}={describe(self._fields[name])}" for name in ("obs", "action", *self._extras)]
        if self._num_envs is not None:
            parts.append(f"num_envs={self._num_envs}")
        if self._frame_stack is not None:
            parts.append(f"frame_stack={self._frame_stack}")
        return [*parts, f"n_step={self._n_step}", f"gamma={self._gamma}"]
