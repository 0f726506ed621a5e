"""The Gymnasium wrappers behind `fastbuf.record`."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, SupportsFloat

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers import Autoreset
from numpy.typing import NDArray

from fastbuf.errors import BufferWarning
from fastbuf.integrations.record import ActT, ArrayT, ObsT, Writer

Mask = NDArray[np.bool_]

_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_RESET_NEEDED = (
    "record does not know the env's current observation: call reset(), with no reset_mask, on the wrapped "
    "env before the first step and after an error inside the env"
)
_ENDED = (
    "step() on {} after its episode ended: call {} first. If the env resets itself, say how with "
    "record(env, buffer, autoreset_mode='NextStep' or 'SameStep')"
)
_UNCHANGED_FINAL = (
    "{} changes observations but not info['final_obs'], so a SAME_STEP episode would end on an observation "
    "of another kind. Use AutoresetMode.NEXT_STEP, or wrap each sub-env instead of the vector env"
)


def wrap(env: Any, buffer: Writer, autoreset_mode: AutoresetMode | str | None) -> Any:
    """Return the recording wrapper that fits `env`."""
    if isinstance(env, VectorEnv):
        return RecordVectorEnv(env, buffer, autoreset_mode=autoreset_mode)
    if isinstance(env, Env):
        return RecordEnv(env, buffer, autoreset_mode=autoreset_mode)
    raise TypeError(
        f"env: got {type(env).__name__}, expected a gymnasium.Env or gymnasium.vector.VectorEnv. "
        "For any other kind of env, call buffer.add(...) yourself"
    )


class RecordEnv(Wrapper[ObsT, ActT, ObsT, ActT]):
    """Adds every real step of one env to `buffer`. Made by `fastbuf.record`."""

    def __init__(
        self, env: Env[ObsT, ActT], buffer: Writer, *, autoreset_mode: AutoresetMode | str | None = None
    ) -> None:
        super().__init__(env)
        _check_buffer(buffer, env, None, env.observation_space, env.action_space)
        self.buffer = buffer
        self._extras = _Extras(buffer)
        self._autoreset = next((layer for layer in _layers(env) if isinstance(layer, Autoreset)), None)
        default = AutoresetMode.DISABLED if self._autoreset is None else AutoresetMode.NEXT_STEP
        self._mode = default if autoreset_mode is None else _parse_mode(autoreset_mode)
        self._obs: Any = None  # our own copy; None while it is unknown
        self._ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsT, dict[str, Any]]:
        self._obs = None
        self.buffer.end_episode()
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._ended = _copy(obs), False
        return obs, info

    def step(self, action: ActT, **extras: Any) -> tuple[ObsT, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env and store the step, with `extras` (and `priority`) as `buffer.add` takes them."""
        obs, dummy = self._obs, self._ended
        if obs is None:
            raise ResetNeeded(_RESET_NEEDED)
        # Autoreset does not see an ending that comes from a wrapper around it, such as a TimeLimit.
        resets = (
            self._mode is AutoresetMode.NEXT_STEP if self._autoreset is None else self._autoreset.autoreset
        )
        if dummy and not resets:
            raise ResetNeeded(_ENDED.format("an env", "reset()"))
        extras = self._extras.snapshot(extras)
        taken = _copy(action)

        self._obs = None
        result = self.env.step(action)
        returned, reward, terminated, truncated, info = result
        next_obs = current = _copy(returned)
        ended = bool(terminated or truncated)
        if ended:
            _check_mode(self._mode, "final_obs" in info)
            if self._mode is AutoresetMode.SAME_STEP:
                next_obs, ended = info["final_obs"], False
        self._obs, self._ended = current, ended

        if not dummy:
            try:
                self.buffer.add(obs, taken, reward, next_obs, terminated, truncated, **extras)
            except BaseException as error:
                _lose_step(self.buffer, error)
                raise
        return result


class RecordVectorEnv(VectorWrapper, Generic[ObsT, ActT, ArrayT]):
    """Adds every real step of a vector env to `buffer`. Made by `fastbuf.record`."""

    def __init__(
        self,
        env: VectorEnv[ObsT, ActT, ArrayT],
        buffer: Writer,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        super().__init__(env)
        _check_buffer(buffer, env, env.num_envs, env.single_observation_space, env.single_action_space)
        self.buffer = buffer
        self._extras = _Extras(buffer)
        self._mode = _declared_mode(env) if autoreset_mode is None else _parse_mode(autoreset_mode)
        base = env.unwrapped
        self._atari = _AtariResets(base) if _is_atari(base) else None
        self._final = _FinalObservations(env) if self._mode is AutoresetMode.SAME_STEP else None
        self._obeys_mask = self._atari is not None or isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Without shared memory, AsyncVectorEnv's workers still take their dummy step after a reset().
        self._reset_keeps_dummy = (
            self._mode is AutoresetMode.NEXT_STEP
            and isinstance(base, AsyncVectorEnv)
            and not base.shared_memory
        )
        self._obs: Any = None  # our own copy; None while it is unknown
        self._ended: Mask | None = None  # the envs that have ended and not yet been reset, if any

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsT, dict[str, Any]]:
        mask = self._reset_mask(options)  # read first: the env pops it
        before, self._obs = self._obs, None
        if mask is None:
            self.buffer.end_episode()
        elif mask.any():
            self.buffer.end_episode(np.flatnonzero(mask))
        obs, info = self.env.reset(seed=seed, options=options)

        if mask is not None and not self._obeys_mask:
            for index in np.flatnonzero(~mask):
                if not _equal(_row(obs, index), _row(before, index)):
                    raise ValueError(
                        f"reset_mask: {self.env} changed env {index}, which the mask leaves out, so record "
                        "cannot tell which envs were reset. Call reset() with no reset_mask"
                    )
        if self._atari is not None:
            self._atari.since_last(info)
        if self._ended is not None and not self._reset_keeps_dummy:
            self._ended = None if mask is None else _unless_empty(self._ended & ~mask)
        self._obs = _copy(obs)
        return obs, info

    def step(self, actions: ActT, **extras: Any) -> tuple[ObsT, ArrayT, ArrayT, ArrayT, dict[str, Any]]:
        """Step the envs and store the steps, with `extras` (and `priority`) as `buffer.add` takes them."""
        obs, dummy = self._obs, self._ended
        if obs is None:
            raise ResetNeeded(_RESET_NEEDED)
        if dummy is not None and self._mode is AutoresetMode.DISABLED:
            fix = "reset(options={'reset_mask': terminated | truncated})"
            raise ResetNeeded(_ENDED.format(f"env {np.argmax(dummy)}", fix))
        extras = self._extras.snapshot(extras)
        taken = _copy(actions)

        self._obs = None
        result = self.env.step(actions) if self._final is None else self._final.step(actions)
        returned, reward, terminated, truncated, info = result
        next_obs = current = _copy(returned)
        ended = _unless_empty(np.logical_or(_numpy(terminated), _numpy(truncated)))
        if self._atari is not None and (dummy is not None or ended is not None):
            # ALE's life_loss_info sets terminated without a reset, so its flags do not tell.
            was_reset = _unless_empty(self._atari.since_last(info))
            dummy, ended = (was_reset, ended) if self._final is None else (None, was_reset)
        if ended is not None:
            finals = _info_column(info, "final_obs")
            _check_mode(self._mode, finals is not None)
            if self._final is not None:
                next_obs, ended = self._final.merge(obs, current, finals, ended), None
        self._obs, self._ended = current, ended

        if dummy is not None:
            extras["where"] = ~dummy
        try:
            self.buffer.add(obs, taken, reward, next_obs, terminated, truncated, **extras)
        except BaseException as error:
            _lose_step(self.buffer, error)
            raise
        return result

    def _reset_mask(self, options: dict[str, Any] | None) -> Mask | None:
        """Return which envs a reset with these options applies to, or None for all of them."""
        if not options or "reset_mask" not in options:
            return None
        mask = _numpy(options["reset_mask"]).copy()
        if mask.dtype != np.bool_ or mask.shape != (self.num_envs,):
            raise ValueError(
                f"reset_mask: got {mask.dtype} of shape {mask.shape}, expected one bool for each of "
                f"{self.num_envs} envs, such as terminated | truncated"
            )
        if mask.all():
            return None
        if self._obs is None:
            raise ResetNeeded(_RESET_NEEDED)
        return mask


def _lose_step(buffer: Writer, error: BaseException) -> None:
    """Keep n-step windows from bridging a step that the env took and the buffer refused."""
    buffer.end_episode()
    error.add_note("The env has taken this step. Recording goes on from the next one, as a new episode.")


# What the buffer must look like


def _check_buffer(
    buffer: Writer,
    env: Any,
    num_envs: int | None,
    observations: spaces.Space[Any],
    actions: spaces.Space[Any],
) -> None:
    fix = "Build the buffer with ReplayBuffer.from_env(env, capacity), after applying every other wrapper"
    members = all(hasattr(buffer, name) for name in ("add", "end_episode", "num_envs", "fields"))
    if not members:
        raise TypeError(f"buffer: got {type(buffer).__name__}, expected a ReplayBuffer. {fix}")
    if buffer.num_envs != num_envs:
        kind = "a single env" if num_envs is None else "this vector env"
        raise ValueError(f"num_envs: the buffer has {buffer.num_envs}, expected {num_envs} for {kind}. {fix}")
    for name, space in (("obs", observations), ("action", actions)):
        for mismatch in _mismatches(name, buffer.fields[name], space):
            raise ValueError(f"{mismatch}. {fix}")
    for layer in _layers(env):
        if isinstance(layer, RecordEnv | RecordVectorEnv) and layer.buffer is buffer:
            raise ValueError(
                "env already records into this buffer, so each step would be stored twice. Call record once"
            )


def _mismatches(path: str, field: Any, space: spaces.Space[Any]) -> Iterator[str]:
    """Describe where `space` does not fit `field`. Dtypes may differ: the buffer checks each cast."""
    if isinstance(field, Mapping):
        if isinstance(space, spaces.Dict) and set(field) == set(space.spaces):
            for key, part in field.items():
                yield from _mismatches(f"{path}[{key!r}]", part, space[key])
        else:
            yield f"{path}: the buffer has a dict of {list(field)}, but the env has {space}"
    elif isinstance(field, tuple):
        if isinstance(space, spaces.Tuple) and len(field) == len(space):
            for index, part in enumerate(field):
                yield from _mismatches(f"{path}[{index}]", part, space[index])
        else:
            yield f"{path}: the buffer has a tuple of {len(field)}, but the env has {space}"
    elif space.shape is None or _squeezed(space.shape) != _squeezed(field.shape):
        yield f"{path}: the buffer has shape {field.shape}, but the env has {space}"


class _Extras:
    """Catches the usual mistakes in extras before the env moves, while the call can still be repeated."""

    def __init__(self, buffer: Writer) -> None:
        specs = {name: spec for name, spec in buffer.fields.items() if name not in _STEP_FIELDS}
        rows = () if buffer.num_envs is None else (buffer.num_envs,)
        self._names = list(specs)
        self._required = [
            name for name, spec in specs.items() if any(leaf.default is None for leaf in _leaves(spec))
        ]
        self._shapes = {
            name: (*rows, *spec.shape)
            for name, spec in specs.items()
            if not isinstance(spec, Mapping | tuple)
        }

    def snapshot(self, extras: dict[str, Any]) -> dict[str, Any]:
        """Return a checked copy, since an extra may be a view of memory that the step overwrites."""
        for name, value in extras.items():
            if name not in self._names and name != "priority":
                raise ValueError(
                    f"{name}: unknown extra, expected one of {self._names}. "
                    f"Declare it with extras={{{name!r}: Field(...)}} when you build the buffer"
                )
            expected = self._shapes.get(name)
            if expected is not None and value is not None:  # None asks for the default
                shape = tuple(np.shape(value))
                if shape != expected and _squeezed(shape) != _squeezed(expected):
                    raise ValueError(
                        f"{name}: got shape {shape}, expected {expected}: one value for each env"
                    )
        for name in self._required:
            if extras.get(name) is None:
                raise ValueError(
                    f"{name}: this extra is missing. Call step(action, {name}=...) with record as the "
                    "outermost wrapper, or give its Field a default"
                )
        return {name: _copy(value) for name, value in extras.items()} if extras else extras


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


# When the env resets


def _parse_mode(mode: object) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or (isinstance(mode, str) and mode.replace("_", "").lower() == known.value.lower()):
            return known
    raise ValueError(
        f"autoreset_mode: got {mode!r}, expected an AutoresetMode, 'NextStep', 'SameStep' or 'Disabled'"
    )


def _declared_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    # ALE writes its own mode into the dict that every env without metadata inherits.
    if mode is None and env.metadata is not VectorEnv.metadata:
        mode = env.metadata.get("autoreset_mode")
    return AutoresetMode.NEXT_STEP if mode is None else _parse_mode(mode)


def _check_mode(mode: AutoresetMode, has_final_obs: bool) -> None:
    """Refuse an ending that contradicts `mode`: only SAME_STEP envs report a final observation."""
    if has_final_obs and mode is not AutoresetMode.SAME_STEP:
        raise ValueError(
            f"autoreset_mode is {mode.name}, but an episode ended with info['final_obs'], as in SAME_STEP. "
            "Pass record(env, buffer, autoreset_mode='SameStep')"
        )
    if not has_final_obs and mode is AutoresetMode.SAME_STEP:
        raise ValueError(
            "autoreset_mode is SAME_STEP, but an episode ended without info['final_obs']. Keep that key in "
            "every wrapper, or pass the env's real mode as record(env, buffer, autoreset_mode=...)"
        )


def _is_atari(base: object) -> bool:
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(base, module.AtariVectorEnv)


class _AtariResets:
    """Reads from its frame counters which games ALE's vector env has really reset."""

    def __init__(self, base: Any) -> None:
        if base.batch_size != base.num_envs:
            raise ValueError(
                f"ALE's async mode (batch_size={base.batch_size} of {base.num_envs} envs) answers for other "
                "envs than it was given actions for. Leave batch_size out, or call "
                "buffer.add(..., env_ids=info['env_id']) yourself"
            )
        self._first_frames: Any = None

    def since_last(self, info: Any) -> Mask:
        """Return which envs have started an episode since the last call."""
        total, in_episode = _info_column(info, "frame_number"), _info_column(info, "episode_frame_number")
        if total is None or in_episode is None:
            raise ValueError(
                "record needs ALE's info['frame_number'] and info['episode_frame_number'] to tell a lost "
                "life from a reset. Keep those keys in every wrapper"
            )
        before, self._first_frames = self._first_frames, _numpy(total) - _numpy(in_episode)
        return np.asarray(self._first_frames != before)


# SAME_STEP's final observations


class _FinalObservations:
    """Steps a SAME_STEP vector env and makes sure that its `info["final_obs"]` can be trusted."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        *wrappers, base = _layers(env)
        for wrapper in wrappers:
            if type(wrapper).step is VectorObservationWrapper.step:
                raise ValueError(_UNCHANGED_FINAL.format(type(wrapper).__name__))
        # Whether any other wrapper that might change observations minds final_obs only shows at work.
        others = [type(wrapper).__name__ for wrapper in wrappers if not _is_trusted(wrapper)]
        self._env, self._base = env, base
        self._watch = _WrapperWatch(" or ".join(others)) if others else None
        self._reuse = _ReuseWatch() if isinstance(base, AsyncVectorEnv) else None
        self._sub_envs: list[Env[Any, Any]] = []
        self._guards: list[_CopyFinal] = []

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        base, watch = self._base, self._watch
        # The stand-ins last for one call, so that the caller's env stays as they built it.
        with ExitStack() as stand_ins:
            if isinstance(base, SyncVectorEnv):
                if base.envs != self._sub_envs:
                    self._sub_envs, self._guards = list(base.envs), [_CopyFinal(env) for env in base.envs]
                stand_ins.enter_context(_replaced(base, "envs", self._guards))
            if watch is not None:
                inner_step = base.step
                stand_ins.enter_context(_replaced(base, "step", lambda a: watch.inner(inner_step(a))))
            result = self._env.step(actions)
        if watch is not None:
            watch.outer(result[0])
        return result

    def merge(self, obs: Any, returned: Any, finals: Any, ended: Mask) -> Any:
        """Return a copy of `returned` in which the envs that ended have their final observation."""
        merged = _copy(returned)
        for index in np.flatnonzero(ended).tolist():
            final = _row(finals, index)
            _check_mode(AutoresetMode.SAME_STEP, final is not None)
            if self._watch is not None:
                self._watch.check(index, final)
            _set_row(merged, index, final)
            if self._reuse is not None:
                self._reuse.check(_row(obs, index), _row(merged, index), _row(returned, index))
        return merged


def _is_trusted(wrapper: object) -> bool:
    known = type(wrapper).__module__.partition(".")[0] in ("gymnasium", "fastbuf")
    return known and not isinstance(wrapper, VectorObservationWrapper)


class _CopyFinal:
    """Stands in for a sub-env of SyncVectorEnv, whose reset may overwrite the final observation's memory."""

    def __init__(self, env: Env[Any, Any]) -> None:
        self._env = env

    def step(self, action: Any) -> tuple[Any, ...]:
        result = self._env.step(action)
        return (_copy(result[0]), *result[1:]) if result[2] or result[3] else result

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)


class _ReuseWatch:
    """Warns of sub-envs in other processes, out of `_CopyFinal`'s reach, that reuse their memory."""

    # A final observation may equal the next first one by chance, but not every time.
    _ENOUGH = 5

    def __init__(self) -> None:
        self._repeats: dict[int, int] = {}
        self._settled: set[int] = set()

    def check(self, obs: Any, final: Any, first: Any) -> None:
        leaves = zip(_leaves(obs), _leaves(final), _leaves(first), strict=True)
        for leaf, (before, last, after) in enumerate(leaves):
            if leaf in self._settled or np.ndim(last) == 0:  # scalars have no memory to reuse
                continue
            if not _equal(last, after):
                self._settled.add(leaf)
            elif not _equal(last, before):
                self._repeats[leaf] = self._repeats.get(leaf, 0) + 1
                if self._repeats[leaf] == self._ENOUGH:
                    self._settled.add(leaf)
                    warnings.warn(
                        "info['final_obs'] keeps repeating the next episode's first observation: the "
                        "sub-envs seem to reuse their observation memory, so that reset overwrites it. "
                        "Return a copy from their step(), or use AutoresetMode.NEXT_STEP",
                        BufferWarning,
                        stacklevel=4,
                    )


class _WrapperWatch:
    """Compares what a vector env returns with what comes out of the wrappers around it."""

    def __init__(self, names: str) -> None:
        self._names = names
        self._changes_obs = False
        self._obs: Any = None
        self._finals: dict[int, tuple[Any, Any]] = {}  # by env: the object, and a copy of its value

    def inner(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        obs, _, terminated, truncated, info = result
        self._obs = None if self._changes_obs else _copy(obs)
        self._finals = {}
        finals = _info_column(info, "final_obs")
        if finals is not None:
            for index in np.flatnonzero(np.logical_or(_numpy(terminated), _numpy(truncated))).tolist():
                final = _row(finals, index)
                self._finals[index] = (final, _copy(final))
        return result

    def outer(self, obs: Any) -> None:
        if self._obs is not None and not _equal(obs, self._obs):
            self._changes_obs = True

    def check(self, index: int, final: Any) -> None:
        if not self._changes_obs or index not in self._finals:
            return
        original, value = self._finals[index]
        # Equal values alone prove nothing: a wrapper that clips leaves most of them as they are.
        arrays = isinstance(final, np.ndarray) and isinstance(original, np.ndarray)
        if (final is original or (arrays and np.may_share_memory(final, original))) and _equal(final, value):
            raise ValueError(_UNCHANGED_FINAL.format(self._names))


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(saved)


# Wrapper chains, infos and nested values


def _layers(env: Any) -> Iterator[Any]:
    """Yield `env` and everything that it wraps, outermost first."""
    while isinstance(env, Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


def _info_column(info: Any, key: str) -> Any:
    """Return `key` for all envs, or None if none has it. `DictInfoToList` makes `info` a list."""
    if isinstance(info, Mapping):
        return info.get(key)
    return [entry.get(key) for entry in info] if any(key in entry for entry in info) else None


def _unless_empty(mask: Mask) -> Mask | None:
    return mask if np.count_nonzero(mask) else None


def _numpy(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "detach"):  # torch
        value = value.detach().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        value = value.get()
    return np.asarray(value)


def _copy(value: Any) -> Any:
    """Copy a nested value, leaving arrays in their library and on their device."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, (int, float, np.generic)):
        return value
    if isinstance(value, Mapping):
        return {key: _copy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_copy(part) for part in value)
    if isinstance(value, list):
        return [_copy(part) for part in value]
    if hasattr(value, "detach"):  # torch cannot deepcopy a tensor that has a gradient
        return value.detach().clone()
    return copy.deepcopy(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield value


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Mapping) or isinstance(b, Mapping):
        both = isinstance(a, Mapping) and isinstance(b, Mapping)
        return both and set(a) == set(b) and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, tuple) or isinstance(b, tuple):
        both = isinstance(a, tuple) and isinstance(b, tuple)
        return both and len(a) == len(b) and all(map(_equal, a, b))
    a, b = _numpy(a), _numpy(b)
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def _row(batch: Any, index: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_row(part, index) for part in batch)
    return batch[index]


def _set_row(batch: Any, index: int, value: Any) -> None:
    if isinstance(batch, Mapping):
        for key, part in batch.items():
            _set_row(part, index, value[key])
    elif isinstance(batch, tuple):
        for part, item in zip(batch, value, strict=True):
            _set_row(part, index, item)
    else:
        batch[index] = value  # casts as the vector env does when it batches observations
