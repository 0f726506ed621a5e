"""`ReplayBuffer`: transitions from environments."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from typing_extensions import Self

from fastbuf import _traced
from fastbuf._core import attach, episodes, export, subsets
from fastbuf._core.core import Core
from fastbuf._core.episodes import Episodes
from fastbuf._core.source import Place
from fastbuf._read import requests
from fastbuf._read.protocol import ReadPlan, Request
from fastbuf._storage.batches import Window
from fastbuf._storage.schema import MAX_ENVS as MAX_ENVS
from fastbuf._storage.schema import RESERVED_EXTRAS as RESERVED_EXTRAS
from fastbuf._storage.schema import Steps
from fastbuf._util import options
from fastbuf._util.untraced import eager, traceable
from fastbuf.base import BaseBuffer
from fastbuf.batch import Batch, describe
from fastbuf.envs import read_env
from fastbuf.priority import Prioritized
from fastbuf.readable import Fields, HasReturns, Size
from fastbuf.report import DatasetReport


@eager
class ReplayBuffer(BaseBuffer, HasReturns):
    """Holds the newest `capacity` transitions of one or many envs, storing each observation once.

    A step *continues* its env's previous step if that one was neither terminated nor truncated,
    `end_episode` and `clear` were not called in between, and `obs` equals its `next_obs` byte for byte, as
    stored.

    From a drawn step t, a batch takes the k <= `n_step` stored steps that continue each other. It has
    `reward = sum(gamma**i * r[t + i])`, the last step's `next_obs`, `terminated` and `truncated`,
    `discount = gamma**k` (0 if terminated), `steps = k`, and step t's `obs`, `action` and extras.

    Args:
        capacity: The number of transitions over all envs, below 2**31.
        observation_space: A spec for one env's observation. A float64 space is stored as float32.
        action_space: A spec for one env's action.
        reward_space: A float32 spec for a vector of rewards, each of which is summed over n steps.
        extras: A dict of specs for further values of each step, which `add` takes by name.
        num_envs: The length of the env axis of `add`'s arguments, or None if they have no such axis.
        frame_stack: How many frames an observation holds, oldest first, so that each is stored once. For some
            leaves of a dict: `{"pixels": 4}`. For a flat observation with a history for each term: `Terms`.
        frame_axis: The axis that they are stacked on: 0, or -1 for `(H, W, k)` and `(H, W, k * C)`. By
            default an axis of exactly k, the first before the last, and otherwise 0.
        compress: Hold frames of 1 KiB or more losslessly compressed, with `fastbuf[compress]` on the CPU. For
            some leaves of a dict: `{"pixels": True}`.
        store_as: `"float16"` or `"bfloat16"`, to round the observation's float32 leaves to nearest even and
            hold them in two bytes. Batches stay float32. For some leaves of a dict: `{"critic": "float16"}`.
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

    _core: Core[Steps]

    dataset_report: DatasetReport | None = None
    """What `fastbuf.load_dataset` inferred and dropped, if that made this buffer."""

    def __init__(
        self,
        capacity: float,
        observation_space: object,
        action_space: object,
        *,
        reward_space: object = None,
        extras: Mapping[str, object] | None = None,
        num_envs: int | None = None,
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
        storage_dir: "str | PathLike[str] | None" = None,
    ) -> None:
        schema = Steps(
            observation_space, action_space, extras, frame_stack, frame_axis, compress, reward_space, store_as
        )
        n_step, gamma = options.whole("n_step", n_step, 1), options.real("gamma", gamma, 0.0, 1.0)
        self._core = Core(
            schema, capacity, num_envs, priority, Place(backend, output, device, storage_dir), seed
        )
        self.n_step, self.gamma = n_step, gamma

    @classmethod
    def from_env(cls, env: object, capacity: float, **options: Any) -> Self:
        """A buffer with the spaces of an env, and the `num_envs` of a vector env."""
        observation_space, action_space, num_envs = read_env(env)
        return cls(capacity, observation_space, action_space, **{"num_envs": num_envs, **options})

    @traceable
    def add(
        self,
        obs: object,
        action: object,
        reward: object,
        next_obs: object,
        terminated: object,
        truncated: object = None,
        *,
        env_ids: object = None,
        where: object = None,
        priority: object = None,
        has_next: object = None,
        **extras: object,
    ) -> Any:
        """Copy in one step, or with `num_envs` one step of each env, and return the id or ids.

        `next_obs` is the observation that the step led to, also when it ends an episode.

        Args:
            env_ids: The distinct envs that the rows belong to, if they are not all envs in order.
            where: Rows that are False here are skipped unchecked, and get id -1.
            priority: One for each row, or a scalar for all.
            has_next: False where the real `next_obs` is not known. Pass any placeholder for it: the step
                ends its episode and has discount 0, and its `next_obs` is never a goal.
        """
        core = self._core
        if core.tracing_add():
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **extras}
            step |= {"terminated": terminated, "truncated": truncated, "has_next": has_next}
            step |= {"env_ids": env_ids, "where": where, "priority": priority}
            return _traced.write(ReplayBuffer.add, self, core.handle, step)
        if obs is next_obs and type(obs) is not int:
            core.until_review = 0
        try:
            if core.schema.flat and not extras:  # as `values` would, without the call
                values = (None, env_ids, where, priority, reward, terminated, truncated, obs, next_obs,
                          action, has_next)  # fmt: skip
            else:
                values = core.schema.values(obs, action, reward, next_obs, terminated, truncated, extras,
                                            priority, env_ids, where, has_next)  # fmt: skip
                if values[core.probe[0]] is values[core.probe[1]]:
                    core.until_review = 0
            return core.add(values, env_ids)
        except (TypeError, ValueError) as error:
            _refuse_late_reward(obs, reward, next_obs, error)
            raise

    def extend(
        self,
        obs: object,
        action: object,
        reward: object,
        next_obs: object,
        terminated: object,
        truncated: object = None,
        *,
        env_id: int | None = 0,
        priority: object = None,
        has_next: object = None,
        **extras: object,
    ) -> Any:
        """Add consecutive steps of one env, along a leading axis, as if one by one. Returns their ids.

        With `env_id=None` they are a `(T, num_envs, ...)` block, which is added as by T calls of `add`.
        """
        core = self._core
        values = core.schema.values(obs, action, reward, next_obs, terminated, truncated, extras, priority,
                                    None, None, has_next)  # fmt: skip
        return core.extend(values, env_id)

    def end_episode(self, env_ids: object = None, *, where: object = None) -> None:
        """Make the next step of these envs (by default, all) start a new episode. Stored flags stay.

        `where` is a mask over those envs. Unlike ids picked by a mask, it needs no wait for a GPU.
        """
        self._core.end_episodes(env_ids, where)

    def episodes(self) -> Episodes:
        """A row for each episode with a step held, oldest first. Its rewards take a pass over all rows."""
        return episodes.list_episodes(self._core)

    def sample_episodes(
        self,
        n: Size,
        *,
        max_length: int | None = None,
        replace: bool = False,
        last_obs: bool = False,
        time_major: bool = False,
        fields: Fields = None,
        n_step: int = 1,
        out: Batch | None = None,
    ) -> Batch:
        """Draw `n` complete episodes uniformly, as `"pad"` sequences as long as the longest, with `lengths`.

        Options that are not listed are those of `sample_sequences`. It waits for a GPU.

        Args:
            max_length: Cut longer episodes after so many steps.
            replace: Whether an episode may come twice in a minibatch.
            out: An earlier batch, whose sequences keep their length. They must have room for these episodes.

        Raises:
            EmptyBufferError: Too few complete episodes are held.
        """
        core, shape, replace = self._core, requests.read_shape(n, "n"), options.flag("replace", replace)
        most = core.layout.capacity if max_length is None else options.whole("max_length", max_length, 1)
        window = core.read_window(1, "pad", 0, last_obs, time_major)
        core.refuse_tracing()
        n_step = 1 if n_step is None else core.read_n_step(n_step)
        least, lengths = 1, None
        if fields is not None and type(fields) is not list:
            fields = requests.rereadable(fields)
            if isinstance(fields, Mapping):
                least, lengths = requests.reach(fields, most), fields

        def plan_for(length: int) -> ReadPlan:
            wanted = requests.cut_to(lengths, length) if lengths else fields
            return core.plan(wanted, Window(length, *window[1:]), ("lengths",))

        def check_length(longest: int) -> None:
            if out is None:
                core.check_fits(plan_for(min(max(longest, least), most)), shape)

        with core.lock:
            ids, longest = episodes.table_of(core).draw(core, shape, replace, check_length)
            length = min(max(longest, least), most)
            if isinstance(out, Batch) and len(had := out.ids.shape) > len(shape):
                if length > (width := had[-2 if window.time_major else -1]) or width > most:
                    raise ValueError(
                        f"out has {width:,} steps to a window, but this draw needs {length:,}. Pass "
                        f"max_length={width}, or leave out `out`."
                    )
                length = width
            return core.gather(plan_for(length), Request(shape, n_step, core.gamma, ids=ids), out)  # type: ignore[no-any-return]

    def subset(self, first_ids: object, *, capacity: float | None = None) -> "ReplayBuffer":
        """A new buffer with the same options, and the episodes that `episodes()` lists under these ids.

        Steps keep their envs, timesteps and priorities, and episodes their order. By default it is just full.
        """
        return _around(subsets.subset(self._core, first_ids, capacity))

    def split(self, fraction: float, seed: int | None = None) -> "tuple[ReplayBuffer, ReplayBuffer]":
        """`(rest, part)` as two `subset`s. `part` has this fraction of the episodes, and each at least one.

        By default the choice follows from the buffer's seed.
        """
        rest, part = subsets.split(self._core, fraction, seed)
        return _around(rest), _around(part)

    def to_dict(self) -> dict[str, Any]:
        """The held steps as NumPy columns under D4RL's names, which `fastbuf.load_dataset` reads back."""
        return export.to_dict(self._core)

    def _described(self) -> list[str]:
        core, schema = self._core, self._core.schema
        parts = [
            f"{name}={describe(schema.fields[name])}"
            for name in ("obs", "action", *["reward"] * core.layout.vector_reward, *schema.extras)
        ]
        if core.num_envs is not None:
            parts.append(f"num_envs={core.num_envs}")
        parts += [f"{name}={value!r}" for name, value in schema.frame_options.items() if value]
        return [*parts, f"n_step={core.n_step}", f"gamma={core.gamma}"]


def _refuse_late_reward(obs: object, reward: object, next_obs: object, error: Exception) -> None:
    """TD3's and TD7's own buffers take the reward after next_obs."""
    forms = [set(v) if isinstance(v, dict) else getattr(v, "shape", ()) for v in (obs, reward, next_obs)]
    if isinstance(obs, tuple) and isinstance(reward, tuple):
        forms[:2] = len(obs), len(reward)
    if () != forms[0] == forms[1] != forms[2] and not isinstance(next_obs, dict | tuple | list):
        raise ValueError(
            "reward looks like an observation, and next_obs does not. The reward comes third: write "
            "add(obs, action, reward, next_obs, terminated)."
        ) from error


def _around(core: Core[Steps]) -> ReplayBuffer:
    return attach(object.__new__(ReplayBuffer), core)
