"""The adds that take more than one call of the store: blocks, and those that are checked for mistakes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbuf import arrays
from fastbuf._core import aliasing
from fastbuf._storage import blocks
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf._storage.schema import MAX_ENVS
from fastbuf._util import options
from fastbuf.arrays import Shape

if TYPE_CHECKING:
    from fastbuf._core.core import Core


def add_watched(core: Core[Any], values: Columns, rows: int | None, env: int) -> Any:
    """Not part of `Core.add`, where a closure would slow down every call."""
    if rows is None:
        return _watched(core, values, lambda: [values], (), 0, lambda: core.store.add_one(values))
    return _watched(core, values, lambda: [values], (rows,), env, lambda: core.store.add(values, rows, env))


def extend_block(core: Core[Any], values: Columns) -> Any:
    core.store.refuse_capture("extend with env_id=None")
    cut = functools.partial(blocks.as_adds, core.layout, values, core.schema.first_given, core.num_envs)
    (count, envs), calls = cut(core.place.backend == "cupy")

    def add_all() -> Any:
        ids = core.store.empty((count * envs,), np.dtype(np.int64))
        for t, call in enumerate(calls):
            core.store.put(ids, t * envs, core.store.add(call, envs, EACH_ENV))
        return ids.reshape(count, envs)

    core.until_review -= count * envs
    return _watched(core, values, lambda: cut()[1], (envs,), EACH_ENV, add_all)


def _watched(
    core: Core[Any],
    values: Columns,
    calls: Callable[[], Iterable[Columns]],
    shape: Shape,
    env: int,
    add: Callable[[], Any],
) -> Any:
    """An add that is looked at before and after: an early one, or one whose obs is its next_obs."""
    with core.lock:
        aliased = None
        if core.layout.has_next and (shared := aliasing.shared_leaves(core.layout, values)):
            core.store.refuse_capture("An add whose obs and next_obs are the same array")
            aliased = aliasing.follow(core.layout, core.aliased, shared, calls(), shape, env)
        ids, core.aliased = add(), aliased
    if core.until_review <= 0:
        core.review(math.prod(shape) if env == EACH_ENV else 1)
    return ids


def count_envs(core: Core[Any], env_ids: Any) -> int:
    if core.num_envs is None:
        raise ValueError(
            "env_ids needs an env axis. Make the buffer with num_envs=..., or leave env_ids out."
        )
    shape = arrays.shape_of("env_ids", env_ids)
    if sum(length != 1 for length in shape) > 1:
        raise ValueError(
            f"env_ids has shape {tuple(shape)}, but one axis is expected. Pass an id for each row."
        )
    return options.whole("the number of env_ids", math.prod(shape), 0, MAX_ENVS)
