"""SB3's `ReplayBuffer` interface over a `fastbuf.ReplayBuffer`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import check_for_nested_spaces, get_action_dim, get_obs_shape
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from fastbuf import replay
from fastbuf._core import BACKENDS, core_of
from fastbuf._storage import inputs
from fastbuf._util import options
from fastbuf.arrays import Array, check_shape
from fastbuf.batch import Batch
from fastbuf.errors import add_note
from fastbuf.fields import Field, Spec, for_space
from fastbuf.frames import read_framings
from fastbuf.integrations.sb3 import algorithm
from fastbuf.integrations.sb3.images import Images
from fastbuf.integrations.sb3.samples import Samples, to_column, to_samples
from fastbuf.priority import Prioritized, check_priority


class WeightedSamples(NamedTuple):
    """What `sample_weighted` returns."""

    samples: Samples  # as `sample` returns them
    weights: torch.Tensor  # a float32 tensor of shape (B, 1)
    ids: Array | torch.Tensor  # for `update_priorities`


def _no_ring(name: str) -> property:
    def refuse(*_: object) -> NoReturn:
        raise AttributeError(
            f"fastbuf's ReplayBuffer has no array of {name}, since it packs steps and shares observations. "
            "Read them with storage.to_dict() or storage.get(ids), and change them with storage.update."
        )

    return property(refuse, refuse)


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """A `replay_buffer_class` for DQN, SAC, TD3 and DDPG, in place of SB3's plain, Dict and n-step buffers.

    The algorithm passes the first six arguments, and `replay_buffer_kwargs` the rest. Samples have the
    shapes and dtypes that SB3's own have. No memory is allocated before the first step is added.

    Args:
        optimize_memory_usage: Must be False. Observations are always stored once.
        handle_timeout_termination: Whether `info["TimeLimit.truncated"]` keeps an ending out of `dones`.
        n_steps: The most steps in a return.
        gamma: The discount factor of returns. It is the algorithm's, or by default 0.99 without one.
        frame_stack: The `n_stack` of a `VecFrameStack`, so that each frame is stored once. For some keys of
            a Dict: `{"pixels": 4}`.
        frame_axis: As in `fastbuf.ReplayBuffer`. Frames are last only without a `VecTransposeImage`.
        compress: Hold frames losslessly compressed. See `fastbuf.ReplayBuffer`.
        priority: `Prioritized(...)`, for a `train()` that calls `sample_weighted` and `update_priorities`.
        backend: Where the data lives: `"numba"` for host memory, or `"cupy"` for a GPU.
        seed: Fixes the draws. By default it comes from NumPy's global generator, which SB3 seeds.
        storage_dir: A folder for scratch files that hold the rows, for a buffer larger than memory.
    """

    observations, next_observations = _no_ring("observations"), _no_ring("next_observations")
    actions, rewards = _no_ring("actions"), _no_ring("rewards")
    dones, timeouts = _no_ring("dones"), _no_ring("timeouts")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[object],
        action_space: spaces.Space[object],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: object = None,
        frame_axis: object = None,
        compress: object = False,
        priority: Prioritized | None = None,
        backend: str = "numba",
        seed: int | None = None,
        storage_dir: str | PathLike[str] | None = None,
    ) -> None:
        # SB3's own constructor is not called: it would allocate its arrays.
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage=True makes SB3 write into arrays that this buffer does not have. "
                "Leave it out: observations are stored once anyway, and time-outs are still handled."
            )
        check_priority(priority)
        check_for_nested_spaces(observation_space)
        self.n_envs = options.whole("n_envs", n_envs, 1, replay.MAX_ENVS)
        self.buffer_size = max(options.whole("buffer_size", buffer_size, 0) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), get_action_dim(action_space)
        self.device = get_device(device)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = options.flag(
            "handle_timeout_termination", handle_timeout_termination
        )
        # It refuses now, not at the first step.
        read_framings(_obs_spec(observation_space), frame_stack, frame_axis, compress)
        self._options: dict[str, Any] = {
            "frame_stack": frame_stack,
            "frame_axis": frame_axis,
            "compress": compress,
            "priority": priority,
            "backend": options.choice("backend", backend, BACKENDS),
            "seed": options.seed(seed),
            "storage_dir": storage_dir,
        }
        self._storage: replay.ReplayBuffer | None = None
        self._steps, self._first_id = 0, 0  # the steps of each env since `reset`, and the id of the first
        self._latest_reset: object = None  # the algorithm's `_last_episode_starts` at the latest add
        self._flattens_actions = len(action_space.shape or ()) > 1
        shapes = self.obs_shape.values() if isinstance(self.obs_shape, dict) else [self.obs_shape]
        self._images = Images() if any(len(shape) == 3 for shape in shapes) else None

        self.n_steps = n_steps
        self._gamma, self._has_own_gamma = algorithm.DEFAULT_GAMMA, False
        if gamma is not None:
            self.gamma = gamma
        if (owner := algorithm.calling_algorithm(self)) is not None:
            algorithm.check_n_steps(owner, self._n_steps)
            self._gamma = algorithm.shared_gamma(owner, None if gamma is None else self._gamma)
            if priority:
                algorithm.check_uses_priorities(owner)

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _loaded=True, _latest_reset=None)
        if "_first_id" not in state:  # from version 0.2 or before
            self._first_id = self._held().stop - self._steps * self.n_envs

    @property
    def storage(self) -> replay.ReplayBuffer:
        """The buffer that holds the steps, for reading and for `update`. It is allocated on first use."""
        if self._storage is None:
            chosen = dict(self._options)
            if chosen["seed"] is None:
                chosen["seed"] = int(np.random.randint(2**63, dtype=np.uint64))  # noqa: NPY002
            # Batches stay where the data is, since SB3 assigns `device` after it has loaded a buffer.
            if chosen["backend"] == "numba":
                chosen["output"] = "numpy"
            elif str(self.device).startswith("cuda"):
                chosen["device"] = self.device
            self._storage = replay.ReplayBuffer(
                self.buffer_size * self.n_envs,
                _obs_spec(self.observation_space),
                for_space((self.action_dim,), self.action_space.dtype),
                num_envs=self.n_envs,
                n_step=self._n_steps,
                gamma=self._gamma,
                **chosen,
            )
        return self._storage

    @property
    def n_steps(self) -> int:
        """The most steps in a return. It can be assigned at any time."""
        return self._n_steps if self._storage is None else self._storage.n_step

    @n_steps.setter
    def n_steps(self, n_steps: int) -> None:
        self._n_steps = options.whole("n_steps", n_steps, 1)
        self._loaded = False  # an unpickled buffer takes the algorithm's n_steps, unless given its own
        if self._storage is not None:
            self._storage.n_step = self._n_steps

    @property
    def gamma(self) -> float:
        """The discount factor of returns. It can be assigned at any time."""
        return self._gamma if self._storage is None else self._storage.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma, self._has_own_gamma = options.real("gamma", gamma, 0.0, 1.0), True
        if self._storage is not None:
            self._storage.gamma = self._gamma

    @property
    def priority(self) -> Prioritized | None:
        """The options of prioritized replay, or None if draws are uniform."""
        priority: Prioritized | None = self._options["priority"]
        return priority

    @property
    def pos(self) -> int:
        """Where SB3's ring would put the next step. It cannot be assigned: `reset()` empties the buffer."""
        return self._counted_steps() % self.buffer_size

    @property
    def full(self) -> bool:
        """Whether the next step evicts the oldest."""
        return self._counted_steps() >= self.buffer_size

    def _held(self) -> range:
        return range(0) if self._storage is None else core_of(self._storage).held()

    def _counted_steps(self) -> int:
        """The steps of each env since `reset`. Positions hold only if all rows came through `add`."""
        held, stop = self._held(), self._first_id + self._steps * self.n_envs
        if (held.stop, len(held)) != (stop, min(self._steps, self.buffer_size) * self.n_envs):
            raise RuntimeError(
                "The storage's rows are not those that add was given, so steps have no positions in SB3's "
                "ring. Call replay_buffer.reset(), and then add with replay_buffer.add or extend, not "
                "through replay_buffer.storage."
            )
        return self._steps

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[Mapping[str, Any]]
    ) -> None:
        """Copy in one step of each env. `done` includes the time-outs that `infos` marks."""
        truncated = None
        if self.handle_timeout_termination:
            try:
                timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
            except (AttributeError, TypeError):
                raise TypeError(
                    f"infos must be a list with a dict for each env, but got {options.brief(infos)}. If "
                    "done has no time-outs, make the buffer with handle_timeout_termination=False."
                ) from None
            if any(timeouts):
                truncated = np.array(timeouts, bool)
                check_shape("infos", truncated.shape, (self.n_envs,))
                check_shape("done", np.shape(done), (self.n_envs,))
                done = np.reshape(done, -1) * ~truncated
        if self._flattens_actions:
            action = np.reshape(action, (self.n_envs, -1))
        if self._images:
            obs, next_obs = self._images.contiguous(obs, next_obs)
        caller = algorithm.algorithm_in("_store_transition", "add")
        # An off-policy algorithm replaces this array only when `learn` resets its envs.
        if caller is not None and caller._last_episode_starts is not self._latest_reset:
            self.end_episodes()
            self._latest_reset = caller._last_episode_starts
        storage = self.storage if self._storage is None else self._storage  # spares a call
        try:
            storage.add(obs, action, reward, next_obs, done, truncated)
            self._steps += 1
        except BaseException as error:
            if self._held().stop == self._first_id + (self._steps + 1) * self.n_envs:
                self._steps += 1  # Ctrl-C came once the step was stored
            if str(error).startswith("action has a float64 space"):
                add_note(error, "SB3's samples have float32 actions. Scale them to [-1, 1], as SB3 does.")
            raise

    def extend(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Call `add` for each step along a leading axis. Dict observations may be one dict, or a list."""
        columns = [_each_step(obs), _each_step(next_obs), action, reward, done, infos]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise ValueError(f"extend got {sorted(lengths)} steps. Pass the same number in every argument.")
        for step in zip(*columns, strict=True):
            self.add(*step)

    def reset(self) -> None:
        """Empty the buffer."""
        if self._storage is not None:
            self._storage.clear()
        self._steps, self._first_id = 0, self._held().stop

    def end_episodes(self) -> None:
        """Tell of a reset that has no flag, in a loop of your own. Those of `learn` need no call."""
        if self._storage is not None:
            self._storage.end_episode()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:
        """Draw `ReplayBufferSamples` or `DictReplayBufferSamples`, normalized by `env` if that is given.

        Raises:
            EmptyBufferError: No step is held.
        """
        if self._options["priority"] and (caller := algorithm.calling_algorithm(self)) is not None:
            raise ValueError(algorithm.UNWEIGHTED.format(type(caller).__name__))
        if (caller := algorithm.algorithm_in("train", "sample")) is not None:
            self._follow(caller)
        return self._samples(self._filled(env).sample(batch_size), env)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float | None = None
    ) -> WeightedSamples:
        """`sample`, along with importance weights and ids. `beta` replaces `storage.beta` for this call."""
        if (caller := algorithm.algorithm_in("train", "sample_weighted")) is not None:
            self._follow(caller)
        batch = self._filled(env).sample(batch_size, beta=beta)
        return WeightedSamples(self._samples(batch, env), to_column(batch.weight, self.device), batch.ids)

    def update_priorities(self, ids: object, priorities: object) -> None:
        """Set the priorities of these ids to `abs(priorities)`, which may be a (B, 1) tensor."""
        self.storage.update_priorities(ids, priorities)

    def _get_samples(self, batch_inds: object, env: VecNormalize | None = None) -> Samples:
        """The steps at these positions of SB3's ring, each from a random env, for subclasses that choose."""
        storage, positions = self._filled(), inputs.read_integers("batch_inds", batch_inds)
        ages = (self.pos - 1 - positions) % self.buffer_size
        if (positions >= self.buffer_size).any() or (ages >= self.size()).any():
            raise IndexError(f"batch_inds names a position with no step. Pass ones below {self.size():,}.")
        envs = np.random.randint(self.n_envs, size=len(ages))  # noqa: NPY002 (as SB3 does)
        return self._samples(storage.get(storage.stats()["added"] - (ages + 1) * self.n_envs + envs), env)

    def _follow(self, caller: OffPolicyAlgorithm) -> None:
        """Draw as the algorithm says, which may have changed its gamma, or have loaded this buffer."""
        if self._has_own_gamma:
            algorithm.check_gamma(caller, self.gamma)
        elif caller.gamma != self.gamma:
            self.storage.gamma = caller.gamma
        if self._loaded:
            default = caller.n_steps if caller.n_steps > 1 else self.n_steps
            self.n_steps = caller.replay_buffer_kwargs.get("n_steps", default)

    def _filled(self, env: VecNormalize | None = None) -> replay.ReplayBuffer:
        if self._storage is None:
            raise inputs.nothing_to_draw(range(0))
        if env is not None and self._storage.n_step > 1 and getattr(env, "norm_reward", True):
            self._counted_steps()  # the rewards of a return are found by their positions
        return self._storage

    def _samples(self, batch: Batch, env: VecNormalize | None) -> Samples:
        storage = self.storage
        return to_samples(storage, batch, env, self.device, self._has_own_gamma or storage.n_step > 1)


def _obs_spec(space: spaces.Space[object]) -> Spec:
    """As SB3 stores them: float64 is kept, and a Discrete value has one axis."""
    if isinstance(space, spaces.Dict):
        return {key: Field(get_obs_shape(part), part.dtype) for key, part in space.items()}
    return Field(get_obs_shape(space), space.dtype)


def _each_step(obs: Any) -> Any:
    if not isinstance(obs, Mapping):
        return obs
    return [dict(zip(obs, values, strict=True)) for values in zip(*obs.values(), strict=True)]
