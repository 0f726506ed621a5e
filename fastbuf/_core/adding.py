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


def add_watched(core: Core[Any], values: Columns, rows: int | None) -> Any:
    """An early add, one whose obs is its next_obs, or one that is due for a review."""
    if rows is None:
        ids = _watched(core, values, lambda: [values], (), 0, lambda: core.store.add_one(values))
    else:
        ids = _watched(
            core, values, lambda: [values], (rows,), EACH_ENV, lambda: core.store.add(values, rows, EACH_ENV)
        )
    if core.layout.has_next:
        core.watches, core.probe = max(core.watches - 1, 0), aliasing.probe(core.layout, values)
    core.review(1 if rows is None else rows)
    return ids


def extend(core: Core[Any], values: Columns, rows: int, env: int) -> Any:
    ids = _watched(core, values, lambda: [values], (rows,), env, lambda: core.store.add(values, rows, env))
    core.count(rows, 1)
    return ids


def extend_block(core: Core[Any], values: Columns) -> Any:
    core.store.refuse_capture("extend with env_id=None")
    cut = functools.partial(blocks.as_adds, core.layout, values, core.schema.first_given, core.num_envs)
    (count, envs), calls = cut(core.place.backend == "cupy")

    def add_all() -> Any:
        ids = core.store.empty((count * envs,), np.dtype(np.int64))
        for t, call in enumerate(calls):
            core.store.put(ids, t * envs, core.store.add(call, envs, EACH_ENV))
        return ids.reshape(count, envs)

    ids = _watched(core, values, lambda: cut()[1], (envs,), EACH_ENV, add_all)
    core.count(count * envs, envs)
    return ids


def _watched(
    core: Core[Any],
    values: Columns,
    calls: Callable[[], Iterable[Columns]],
    shape: Shape,
    env: int,
    add: Callable[[], Any],
) -> Any:
    """Call `add`, unless the values show an overwritten observation."""
    with core.lock:
        aliased = None
        if core.layout.has_next and (shared := aliasing.shared_leaves(core.layout, values)):
            core.store.refuse_capture("An add whose obs and next_obs are the same array")
            aliased = aliasing.follow(core.layout, core.aliased, shared, calls(), shape, env)
        ids, core.aliased = add(), aliased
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
