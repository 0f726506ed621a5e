"""`ShardedReplayBuffer`: the learner's view of all shards as one buffer."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from fastbuf import checkpoint
from fastbuf._core import BACKENDS, attach, core_of
from fastbuf._read import requests
from fastbuf._storage import inputs
from fastbuf._storage.layout import PRIORITY
from fastbuf._storage.schema import ONLY_FIELDS
from fastbuf._util import options
from fastbuf._util.assigning import HasOptions
from fastbuf.arrays import Array
from fastbuf.base import FIXED, Boundary, Fields, Size
from fastbuf.batch import Batch
from fastbuf.choices import Choices, Sampler
from fastbuf.envs import read_env
from fastbuf.integrations.ray import saves
from fastbuf.integrations.ray.actors import Actor, Remote
from fastbuf.integrations.ray.choices import ShardedChoices
from fastbuf.integrations.ray.links import ShardLinks
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.integrations.ray.source import ShardedCore
from fastbuf.integrations.ray.writer import ShardWriter
from fastbuf.nesting import map_leaves
from fastbuf.priority import Prioritized
from fastbuf.replay import ReplayBuffer


class _Shared:
    """An attribute that the model buffer keeps and checks."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: Any = None) -> Any:
        return self if buffer is None else getattr(buffer._model, self._name)

    def __set__(self, buffer: Any, value: Any) -> None:
        setattr(buffer._model, self._name, value)


class ShardedReplayBuffer(HasOptions):
    """A `ReplayBuffer` in several Ray actors, drawn from as if it were one. Steps come in through `writer`.

    Call `ray.init` first. The process that makes the buffer is its learner: any of its threads may call any
    method, and the shards end with it. Options that are not listed here are those of `ReplayBuffer`.

    Args:
        capacity: The transitions over all shards. Each shard gets a share in proportion to its envs.
        num_envs: The envs of all writers together. Each shard has a block of neighbouring envs.
        shards: The number of actors, at most `num_envs`.
        backend: Where each shard keeps its data. For `"cupy"`, pass `actor_options={"num_gpus": 1}`.
        device: Where batches arrive. By default, on the learner's host.
        checkpoint_dir: Where `save` writes, and where lost shards restart from. All machines must see it.
        actor_options: Ray's options for each shard, such as `resources`.
        timeout: The seconds that the learner and writers wait for a shard before raising `TimeoutError`.
    """

    _remote: ClassVar[type[Remote]] = Actor
    _fixed = (
        *FIXED,
        *("extras", "frame_stack", "frame_axis", "compress", "reward_space"),
        *("shards", "checkpoint_dir", "actor_options", "timeout"),
    )

    alpha, beta, n_step, gamma = _Shared(), _Shared(), _Shared(), _Shared()
    fields, priority, output, device = _Shared(), _Shared(), _Shared(), _Shared()
    capacity: int
    num_envs: int
    shards: int
    backend: str

    def __init__(
        self,
        capacity: float,
        observation_space: Any,
        action_space: Any,
        *,
        num_envs: int,
        shards: int,
        reward_space: Any = None,
        extras: Mapping[str, Any] | None = None,
        frame_stack: Any = None,
        frame_axis: Any = None,
        compress: Any = False,
        n_step: int = 1,
        gamma: float = 0.99,
        priority: Prioritized | None = None,
        backend: str = "numba",
        output: str = "torch",
        device: Any = None,
        seed: int | None = None,
        checkpoint_dir: "str | PathLike[str] | None" = None,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float = 300.0,
    ) -> None:
        form: dict[str, Any] = {"extras": extras, "frame_stack": frame_stack, "priority": priority}
        form |= {"frame_axis": frame_axis, "compress": compress, "reward_space": reward_space}
        form |= {"n_step": n_step, "gamma": gamma, "output": output, "device": device}
        model = ReplayBuffer(1, observation_space, action_space, **form)
        folder = None if checkpoint_dir is None else saves.read_folder(checkpoint_dir)
        if saves.latest(folder):
            raise FileExistsError(
                f"{folder} holds a saved buffer. Resume it with ShardedReplayBuffer.load, or pass another "
                "checkpoint_dir."
            )
        recipe = Recipe.like(model, capacity, num_envs, shards, seed)
        self._start(model, recipe, backend, folder, actor_options, timeout, resumed=False)

    @classmethod
    def from_env(cls, env: Any, capacity: float, **options: Any) -> Self:
        """A buffer with the spaces of an env. Pass `num_envs` unless this env is all that writers run."""
        observation_space, action_space, num_envs = read_env(env)
        return cls(capacity, observation_space, action_space, **{"num_envs": num_envs or 1, **options})

    @classmethod
    def load(
        cls,
        checkpoint_dir: "str | PathLike[str]",
        *,
        backend: str = "numba",
        output: str | None = None,
        device: Any = None,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float = 300.0,
    ) -> Self:
        """Start new shards from the last `save` in this folder, which later saves go to as well.

        Raises:
            CheckpointError: A file is damaged.
        """
        folder = saves.read_folder(checkpoint_dir)
        if not (save := saves.latest(folder)):
            raise FileNotFoundError(f"{folder} holds no saved buffer. Pass the checkpoint_dir of one.")
        model = checkpoint.load(save / saves.MODEL, output=output, device=device)
        notes = saves.read_notes(folder / saves.LATEST, *Recipe.SAVED, "rounds", "sampled")
        self = object.__new__(cls)
        rounds, sampled = notes.pop("rounds"), notes.pop("sampled")
        self._start(model, Recipe.like(model, **notes), backend, folder, actor_options, timeout, resumed=True)
        self._links.rounds = rounds
        self._core.set_state(sampled=sampled)
        return self

    def _start(
        self,
        model: ReplayBuffer,
        recipe: Recipe,
        backend: str,
        folder: Path | None,
        actor_options: Mapping[str, Any] | None,
        timeout: float,
        resumed: bool,
    ) -> None:
        self._folder = folder
        backend = options.choice("backend", backend, BACKENDS)
        vars(self).update(
            capacity=recipe.capacity, num_envs=recipe.num_envs, shards=recipe.shards, backend=backend
        )
        timeout = options.real("timeout", timeout, 0.001)
        if not isinstance(actor_options, Mapping | None):
            raise TypeError(f"actor_options must be a dict or None, but got {options.brief(actor_options)}")
        remotes = [
            self._remote(shard, (recipe, shard, backend, folder), actor_options or {})
            for shard in range(recipe.shards)
        ]
        self._links = ShardLinks(remotes, timeout, resumed)
        try:
            self._core = ShardedCore(core_of(model), recipe, self._links)
            # It has the options as attributes, and saves them as an empty buffer.
            self._model: ReplayBuffer = attach(object.__new__(ReplayBuffer), self._core)
            self._lock = self._core.lock
            self._links.alpha = recipe.priority.alpha if recipe.priority else None
            self._links.ask_all("nothing")
        except BaseException:
            self._links.close()
            raise

    @property
    def max_priority(self) -> float:
        """As `ReplayBuffer.max_priority`, over all shards."""
        if not self.priority:
            raise AttributeError(str(inputs.not_prioritized("max_priority")))
        return self.stats()["max_priority"]  # type: ignore[no-any-return]

    @max_priority.setter
    def max_priority(self, priority: float) -> None:
        self._model.max_priority = priority

    def writer(
        self, env_ids: Any = None, *, chunk_size: int | None = None, max_in_flight: int = 4
    ) -> ShardWriter:
        """A writer to pass to the task or actor that runs these envs. No other should feed them meanwhile.

        Args:
            env_ids: A list of envs (by default, all), which gives `add` an env axis, or one env alone.
            chunk_size: The transitions that are collected before they are sent. By default 64 for each env.
            max_in_flight: The chunks that a shard may owe an answer for before `add` waits.
        """
        links = self._links
        links.check_open()
        remotes, env_ids = (
            dict(enumerate(links.remotes)),
            range(self.num_envs) if env_ids is None else env_ids,
        )
        return ShardWriter(
            self._core.recipe, remotes, env_ids, chunk_size, max_in_flight, links.timeout, self.n_step
        )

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
        """As `ReplayBuffer.sample`, with the probabilities and weights of one buffer that held all rows."""
        core, shape = self._core, requests.read_shape(batch_size)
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
        """As `ReplayBuffer.get`."""
        return self._model.get(ids, n_step=n_step, fields=fields, pad=pad, out=out)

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
        """As `ReplayBuffer.sample_sequences`, with the probabilities and weights of one buffer."""
        core, shape = self._core, requests.read_shape(batch_size)
        kind = core.kind(fields, core.read_window(length, boundary, before, last_obs, time_major))
        return core.sample(self, kind, shape, beta, sampler, 1 if n_step is None else n_step, out)  # type: ignore[no-any-return]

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
        """As `ReplayBuffer.get_sequences`."""
        core = self._core
        kind = core.kind(fields, core.read_window(length, boundary, before, last_obs, time_major))
        return core.get(kind, ids, 1 if n_step is None else n_step, out)  # type: ignore[no-any-return]

    def starts(self, length: int, *, boundary: Boundary = "inside") -> Array:
        """The ids that count as starts of such windows, in the order of `ids()`."""
        window = self._core.read_window(length, boundary)
        with self._lock:
            return np.concatenate(self._links.ask_all("starts", window))

    def column(self, name: str) -> Any:
        """One stored or derived field of single steps, in the order of `ids()`, as NumPy arrays."""
        return self._core.column(name)

    def choices(self) -> Choices:
        """As `ReplayBuffer.choices`. The `newest` rows are each shard's, in proportion to its envs."""
        return ShardedChoices(self._core)

    def seed(self, n: int | None = None) -> None:
        """Restart the generators as those of a new buffer with `seed=n`."""
        self._core.seed(n)

    def update(self, ids: Any, **fields: Any) -> None:
        """As `ReplayBuffer.update`. Ids of rows that were lost are skipped like those of evicted rows."""
        ids = inputs.read_integers("ids", ids)
        core = self._core
        values = (*ONLY_FIELDS, *core.schema.changes(fields))
        columns = inputs.convert(core.layout, values, ids.shape, partial=True)
        self._update(ids, {name: map_leaves(columns.__getitem__, core.batch.names[name]) for name in fields})

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`. Ids are treated as in `update`."""
        if not self.priority:
            raise inputs.not_prioritized("update_priorities")
        if priorities is None:
            raise TypeError("priorities must be a number, or an array in the shape of ids, but got None")
        ids, values = inputs.read_integers("ids", ids), (*ONLY_FIELDS[:PRIORITY], priorities)
        self._update(ids, inputs.convert(self._core.layout, values, ids.shape)[PRIORITY])

    def _update(self, ids: Array, values: Any) -> None:
        if self._links.update(ids.reshape(-1), values):
            self.shard_stats()

    def priorities(self, ids: Any) -> Array:
        """The stored `abs(p)` of these ids, as a float64 NumPy array."""
        if not self.priority:
            raise inputs.not_prioritized("priorities")
        ids = inputs.read_integers("ids", ids)
        priorities = np.empty(ids.size)
        with self._lock:
            for places, part in self._links.fetch("priorities", ids.reshape(-1)):
                priorities[places] = part
        return priorities.reshape(ids.shape)

    def ids(self) -> Array:
        """The ids held, shard by shard, and within a shard oldest first. `id % shards` is a row's shard."""
        with self._lock:
            return np.concatenate(self._links.ask_all("ids"))

    def clear(self) -> None:
        """Evict every row that has arrived, and end every episode."""
        with self._lock:
            self._links.ask_all("clear")

    def shard_stats(self) -> list[dict[str, Any]]:
        """Each shard's `ReplayBuffer.stats()`, but for `sampled` and `beta`, which only the whole has."""
        with self._lock:
            self._links.ask_all("nothing")
            each = [self._links.statuses[shard].stats for shard in range(self.shards)]
        return [{name: stats[name] for name in stats if name not in ("sampled", "beta")} for stats in each]

    def stats(self) -> dict[str, Any]:
        """`ReplayBuffer.stats()` over all shards, and their `restarts` since it was made or loaded."""
        each = self.shard_stats()
        total = {name: (max if name == "max_priority" else sum)(s[name] for s in each) for name in each[0]}
        total |= {"sampled": self._sampled(), "restarts": self._links.restarts}
        return total | ({"beta": self.beta} if self.priority else {})

    def _sampled(self) -> int:
        with self._lock:
            return self._core.store.generator()[2]

    def __len__(self) -> int:
        return sum(stats["size"] for stats in self.shard_stats())

    def save(self, *, compress: bool = False) -> None:
        """Have all shards write to `checkpoint_dir` at once. A failed save leaves the previous one whole."""
        if self._folder is None:
            raise ValueError("save needs a folder. Make the buffer with checkpoint_dir=...")
        compress = options.flag("compress", compress)
        with self._lock:
            save = saves.begin(self._folder)
            try:
                self._links.ask_all("save", save, compress)
                self._model.save(save / saves.MODEL)
                notes = {name: getattr(self._core.recipe, name) for name in Recipe.SAVED}
                saves.commit(save, notes | {"rounds": self._links.rounds, "sampled": self._sampled()})
            finally:
                saves.tidy(self._folder)

    def close(self) -> None:
        """End the shards, without saving. Writers raise `ShardLostError` from then on."""
        with self._lock:
            self._links.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A ShardedReplayBuffer stays in the process that made it. Pass buffer.writer(...) to actors, and "
            "use save() for checkpoints."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.capacity:,}, num_envs={self.num_envs}, shards={self.shards})"
