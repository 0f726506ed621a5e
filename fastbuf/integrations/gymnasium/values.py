"""Wrapper chains, infos and nested values, as Gymnasium passes them around."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.vector import VectorEnv, VectorWrapper
from numpy.typing import NDArray

from fastbuf.arrays import Array, is_tensor
from fastbuf.fields import Field, Spec, parts
from fastbuf.integrations.recording import ADD_YOURSELF

Mask: TypeAlias = NDArray[np.bool_]
SomeEnv: TypeAlias = Env | VectorEnv
Info: TypeAlias = Mapping[str, object] | list[Mapping[str, object]]  # `DictInfoToList` makes it a list
ResetResult: TypeAlias = tuple[Any, dict[str, Any]]
StepResult: TypeAlias = tuple[Any, Any, Any, Any, dict[str, Any]]

_PASSIVE = {"OrderEnforcing", "PassiveEnvChecker", "RecordVideo", "RecordEpisodeStatistics", "DictInfoToList"}


def layers_of(env: SomeEnv) -> Iterator[Any]:
    """Yield `env` and everything that it wraps, outermost first."""
    while isinstance(env, Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


def is_passive(wrapper: object) -> bool:
    """Whether this is one of Gymnasium's wrappers that leave observations, rewards and flags as they are."""
    return type(wrapper).__module__.startswith("gymnasium.") and type(wrapper).__name__ in _PASSIVE


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another attribute for the length of a block."""
    attributes = vars(owner)
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(saved)


def checked_step(result: StepResult) -> StepResult:
    if len(result) != 5:
        raise ValueError(
            f"record needs five values from the env's step, but got {len(result)}. {ADD_YOURSELF}"
        )
    return result


def checked_reset(result: ResetResult) -> ResetResult:
    """Older envs return the observation alone, which may itself have two parts."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | list)):
        raise ValueError(f"record needs (obs, info) from the env's reset. {ADD_YOURSELF}")
    return result


def info_column(info: Info, key: str) -> Any:
    """Return `key` for all envs, or None if none has it."""
    if type(info) is dict or isinstance(info, Mapping):
        return info.get(key)
    return [entry.get(key) for entry in info] if any(key in entry for entry in info) else None


def unless_empty(mask: Mask) -> Mask | None:
    return mask if 1 in mask.tobytes() else None  # several times quicker than any() on a few envs


def endings(terminated: object, truncated: object) -> Mask | None:
    """The mask of the envs that have a flag, or None if none has."""
    if type(terminated) is np.ndarray and type(truncated) is np.ndarray:
        flags = terminated.tobytes() + truncated.tobytes()
        if flags.count(0) == len(flags):  # spares most steps a ufunc
            return None
    return unless_empty(np.logical_or(to_numpy(terminated), to_numpy(truncated)))


def to_numpy(value: object) -> Array:
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "detach"):  # torch
        value = value.detach().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        value = value.get()
    return np.asarray(value)


def copy_of(value: object) -> Any:
    """Copy a nested value, leaving arrays in their library and on their device."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, (int, float, np.generic)):
        return value
    if isinstance(value, Mapping):
        return {key: copy_of(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(copy_of(part) for part in value)  # a graph is a named tuple
    if isinstance(value, list):
        return [copy_of(part) for part in value]
    if hasattr(value, "detach"):  # torch cannot deepcopy a tensor that has a gradient
        return value.detach().clone()
    return copy.deepcopy(value)


def with_lists(spec: Spec, batch: Any) -> Any:
    """A vector env's tuples of values of varying length as lists, which no `Tuple` space is taken for."""
    if isinstance(spec, Field):
        return list(batch) if spec.varies else batch
    listed = {key: with_lists(part, batch[key]) for key, part in parts(spec)}
    return {**batch, **listed} if isinstance(spec, dict) else tuple(listed.values())


def is_list(value: object) -> bool:
    """Whether `value` has an object for each env, as Gymnasium's `final_obs` has."""
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O")


def arrays_in(value: Any) -> list[Any]:
    """The leaves of a nested value, or of each such value in a list. None has none."""
    if type(value) is np.ndarray and not is_list(value):  # spares the usual case a slow check for Mapping
        return [value]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple) or is_list(value):
        return [array for part in value for array in arrays_in(part)]
    return [] if value is None else [value]


def same_memory(a: Any, b: Any) -> bool:
    """Whether two arrays start at the same address."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b) and a.ctypes.data == b.ctypes.data
    if is_tensor(a) and is_tensor(b):
        return bool(a.numel() and a.data_ptr() == b.data_ptr())
    return a is b and hasattr(a, "__cuda_array_interface__") and hasattr(a, "get")  # JAX's cannot change


def row_of(batch: Any, index: int) -> Any:
    if type(batch) is np.ndarray:  # spares the usual case a slow check for Mapping
        return batch[index]
    if isinstance(batch, Mapping):
        return {key: row_of(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(part, index) for part in batch)
    return batch[index]


def set_row(batch: Any, index: int | list[int], value: Any) -> None:
    if type(batch) is np.ndarray:
        batch[index] = value
    elif isinstance(batch, Mapping):
        for key, part in batch.items():
            set_row(part, index, value[key])
    elif isinstance(batch, tuple):
        for part, item in zip(batch, value, strict=True):
            set_row(part, index, item)
    else:
        batch[index] = value  # casts as the vector env does when it batches observations
