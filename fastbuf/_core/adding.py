"""The adds that take more than one call of the store: blocks, and those that are checked for mistakes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbuf import arrays
from fastbuf._core import aliasing
from fastbuf._storage import blocks
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf._storage.schema import MAX_ENVS, Schema
from fastbuf._util import options
from fastbuf.arrays import Shape

if TYPE_CHECKING:
    from fastbuf._core.core import Core


def add_watched(core: Core[Schema], values: Columns, rows: int | None) -> Any:
    """An early add, one whose obs is its next_obs, or one that is due for a review."""
    core.refuse_tracing()
    shape, env = ((), 0) if rows is None else ((rows,), EACH_ENV)
    with core.lock:
        shared = aliasing.shared_leaves(core.layout, values)
        aliased = checked(core, shared, [values], shape, env) if shared else None
        ids = core.store.add_one(values) if rows is None else core.store.add(values, rows, env)
        core.aliased = aliased
        core.changed()
    if core.layout.has_next:
        core.watches, core.probe = max(core.watches - 1, 0), aliasing.probe(core.layout, values)
    core.review(1 if rows is None else rows)
    return ids


def extend_block(core: Core[Schema], values: Columns) -> Any:
    core.store.refuse_capture("extend with env_id=None")
    cut = functools.partial(blocks.as_adds, core.layout, values, core.schema.first_given, core.num_envs)
    (count, envs), calls = cut(core.place.backend == "cupy")
    with core.lock:
        shared = aliasing.shared_leaves(core.layout, values)
        aliased = checked(core, shared, cut()[1], (envs,), EACH_ENV) if shared else None
        ids = core.store.empty((count * envs,), np.dtype(np.int64))
        for t, call in enumerate(calls):
            core.store.put(ids, t * envs, core.store.add(call, envs, EACH_ENV))
        core.aliased = aliased
        core.changed()
    core.count(count * envs, envs)
    return ids.reshape(count, envs)


def checked(
    core: Core[Schema], shared: list[int], calls: Iterable[Columns], shape: Shape, env: int
) -> aliasing.Aliased | None:
    """Needs the lock. As `aliasing.follow`, for one add, or for a block that makes several `calls`."""
    core.store.refuse_capture("An add whose obs and next_obs are the same array")
    return aliasing.follow(core.layout, core.aliased, shared, calls, shape, env)


def count_envs(core: Core[Schema], env_ids: object) -> int:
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
