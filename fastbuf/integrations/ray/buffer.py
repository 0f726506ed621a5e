"""`ShardedReplayBuffer`: the learner's view of all shards as one buffer."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from typing_extensions import Self

from fastbuf import checkpoint
from fastbuf._core import Core, attach, core_of
from fastbuf._core.source import Place
from fastbuf._storage.schema import Steps
from fastbuf._util import options
from fastbuf.envs import read_env
from fastbuf.integrations.ray import saves
from fastbuf.integrations.ray.actors import Actor, Remote
from fastbuf.integrations.ray.links import ShardLinks
from fastbuf.integrations.ray.recipe import Recipe
from fastbuf.integrations.ray.source import ShardedSource
from fastbuf.integrations.ray.writer import ShardWriter
from fastbuf.priority import Prioritized
from fastbuf.readable import FIXED_FOR_STEPS, HasReturns
from fastbuf.replay import ReplayBuffer


class ShardedReplayBuffer(HasReturns):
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
    _fixed = (*FIXED_FOR_STEPS, "shards", "checkpoint_dir", "actor_options", "timeout")
    _core: ShardedSource

    def __init__(
        self,
        capacity: float,
        observation_space: object,
        action_space: object,
        *,
        num_envs: int,
        shards: int,
        reward_space: object = None,
        extras: Mapping[str, object] | None = None,
        frame_stack: object = None,
        frame_axis: object = None,
        compress: object = False,
        store_as: object = None,
        n_step: int = 1,
        gamma: float = 0.99,
        priority: Prioritized | None = None,
        backend: str = "numba",
        output: str = "torch",
        device: object = None,
        seed: int | None = None,
        checkpoint_dir: "str | PathLike[str] | None" = None,
        actor_options: Mapping[str, object] | None = None,
        timeout: float = 300.0,
    ) -> None:
        schema = Steps(
            observation_space, action_space, extras, frame_stack, frame_axis, compress, reward_space, store_as
        )
        recipe = Recipe.of(schema, priority, capacity, num_envs, shards, seed)
        self._core = ShardedSource(recipe, Place(backend, output, device))
        self.n_step, self.gamma = n_step, gamma
        folder = None if checkpoint_dir is None else saves.read_folder(checkpoint_dir)
        if saves.latest(folder):
            raise FileExistsError(
                f"{folder} holds a saved buffer. Resume it with ShardedReplayBuffer.load, or pass another "
                "checkpoint_dir."
            )
        self._start(folder, actor_options, timeout, resumed=False)

    @classmethod
    def from_env(cls, env: object, capacity: float, **options: Any) -> Self:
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
        device: object = None,
        actor_options: Mapping[str, object] | None = None,
        timeout: float = 300.0,
    ) -> Self:
        """Start new shards from the last `save` in this folder, which later saves go to as well.

        Raises:
            CheckpointError: A file is damaged.
        """
        folder = saves.read_folder(checkpoint_dir)
        if not (save := saves.latest(folder)):
            raise FileNotFoundError(f"{folder} holds no saved buffer. Pass the checkpoint_dir of one.")
        saved = core_of(checkpoint.load(save / saves.OPTIONS, output=output, device=device))
        notes = saves.read_notes(folder / saves.LATEST, *Recipe.SAVED, "rounds", "sampled")
        rounds, sampled = notes.pop("rounds"), notes.pop("sampled")
        self = object.__new__(cls)
        recipe = Recipe.of(saved.schema, saved.layout.priority, **notes)
        self._core = ShardedSource(recipe, saved.place._replace(backend=backend))
        self._core.set_state(beta=saved.beta, draws=saved.generator().draws, sampled=sampled)
        self.n_step, self.gamma = saved.n_step, saved.gamma
        self._start(folder, actor_options, timeout, resumed=True)
        self._links.rounds = rounds
        return self

    def _start(
        self, folder: Path | None, actor_options: Mapping[str, object] | None, timeout: float, resumed: bool
    ) -> None:
        self._folder, recipe = folder, self._core.recipe
        timeout = options.real("timeout", timeout, 0.001)
        if not isinstance(actor_options, Mapping | None):
            raise TypeError(f"actor_options must be a dict or None, but got {options.brief(actor_options)}")
        remotes = [
            self._remote(shard, (recipe, shard, self.backend, folder), actor_options or {})
            for shard in range(recipe.shards)
        ]
        self._links = self._core.links = ShardLinks(remotes, timeout, resumed)
        try:
            self._links.alpha = recipe.priority.alpha if recipe.priority else None
            self._links.ask_all("nothing")
        except BaseException:
            self._links.close()
            raise

    @property
    def num_envs(self) -> int:
        """The envs of all writers together."""
        return self._core.recipe.num_envs

    @property
    def shards(self) -> int:
        """The number of actors."""
        return self._core.recipe.shards

    def writer(
        self, env_ids: object = None, *, chunk_size: int | None = None, max_in_flight: int = 4
    ) -> ShardWriter:
        """A writer to pass to the task or actor that runs these envs. No other should feed them meanwhile.

        Args:
            env_ids: A list of envs (by default, all), which gives `add` an env axis, or one env alone.
            chunk_size: The transitions that are collected before they are sent. By default 64 for each env.
            max_in_flight: The chunks that a shard may owe an answer for before `add` waits.
        """
        links = self._links
        links.check_open()
        remotes = dict(enumerate(links.remotes))
        env_ids = range(self.num_envs) if env_ids is None else env_ids
        return ShardWriter(
            self._core.recipe, remotes, env_ids, chunk_size, max_in_flight, links.timeout, self.n_step
        )

    def shard_stats(self) -> list[dict[str, Any]]:
        """Each shard's `ReplayBuffer.stats()`, but for `sampled` and `beta`, which only the whole has."""
        each = self._core.shard_stats()
        return [{name: stats[name] for name in stats if name not in ("sampled", "beta")} for stats in each]

    def stats(self) -> dict[str, Any]:
        """`ReplayBuffer.stats()` over all shards, and their `restarts` since it was made or loaded."""
        each = self.shard_stats()
        total = {name: (max if name == "max_priority" else sum)(s[name] for s in each) for name in each[0]}
        total |= {"sampled": self._core.generator().sampled, "restarts": self._links.restarts}
        return total | ({"beta": self.beta} if self.priority else {})

    def __len__(self) -> int:
        return sum(stats["size"] for stats in self.shard_stats())

    def save(self, *, compress: bool = False) -> None:
        """Have all shards write to `checkpoint_dir` at once. A failed save leaves the previous one whole."""
        if self._folder is None:
            raise ValueError("save needs a folder. Make the buffer with checkpoint_dir=...")
        compress = options.flag("compress", compress)
        with self._core.lock:
            save = saves.begin(self._folder)
            try:
                self._links.ask_all("save", save, compress)
                self._empty_like().save(save / saves.OPTIONS)
                notes = {name: getattr(self._core.recipe, name) for name in Recipe.SAVED}
                saves.commit(
                    save, notes | {"rounds": self._links.rounds, "sampled": self._core.generator().sampled}
                )
            finally:
                saves.tidy(self._folder)

    def _empty_like(self) -> ReplayBuffer:
        """The fields and options are saved as the checkpoint of this."""
        core = self._core
        empty = Core(
            core.schema, 1, None, core.layout.priority, core.place._replace(backend="numba"), core.recipe.seed
        )
        empty.n_step, empty.gamma = core.n_step, core.gamma
        empty.set_state(beta=core.beta, draws=core.generator().draws)
        return attach(object.__new__(ReplayBuffer), empty)

    def close(self) -> None:
        """End the shards, without saving. Writers raise `ShardLostError` from then on."""
        with self._core.lock:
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
