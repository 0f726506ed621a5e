"""Refuse the steps of an env that overwrites its observation, so that `obs` and `next_obs` are one array.

Sharing alone is no mistake: a grid world may return one cached array when the agent stays where it is. But
then the episode's next `obs` is that step's `next_obs`, whereas an array that was overwritten has moved on.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import may_share_memory, ndarray

from fastbuf import arrays
from fastbuf._storage import inputs
from fastbuf._storage.layout import ENV_IDS, TERMINATED, TRUNCATED, WHERE, Layout
from fastbuf._storage.protocol import EACH_ENV, Columns
from fastbuf.arrays import Array, Shape

# An env that overwrites its observation does so from the start, so the first calls of `add` are checked.
WATCHED_CALLS = 8
NO_PROBE = (ENV_IDS, TERMINATED)  # two columns that never hold the same object

_OVERWRITTEN = (
    "obs and next_obs are the same array, and it has changed since this episode's previous step. So env.step "
    "has overwritten obs, and that step was stored with its next_obs as its obs. Write `obs = obs.copy()` "
    "before env.step, or use fastbuf.record. If the env was reset, call end_episode() first. If you have no "
    "next observations, use fastbuf.load_dataset(..., keep_last=True), or a fastbuf.Buffer."
)


class Aliased(NamedTuple):
    """Each env's latest observation, for the envs whose latest step shared it and left its episode `open`."""

    obs: Array
    open: Array

    def ended(self, envs: Any) -> "Aliased":
        still_open = self.open.copy()
        still_open[envs] = False
        return Aliased(self.obs, still_open)


def shared_leaves(layout: Layout, values: Columns) -> list[int]:
    """The columns of obs that are arrays, if `next_obs` has every one of them in the same memory."""
    columns = []
    for column, next_column in layout.obs_columns:  # every `extend` asks, and nearly always the first answers
        obs, next_obs = values[column], values[next_column]
        if type(obs) is type(next_obs) is ndarray and obs.ndim and not may_share_memory(obs, next_obs):
            return []
        if is_mutable(obs):
            if not _same_memory(obs, next_obs):
                return []
            columns.append(column)
    return columns


def probe(layout: Layout, values: Columns) -> tuple[int, int]:
    """A leaf's columns in obs and next_obs, for later adds to compare. A goal may always be shared."""
    pairs = [pair for pair in layout.obs_columns if is_mutable(values[pair[0]])]
    return min(pairs, key=lambda pair: values[pair[0]] is values[pair[1]], default=NO_PROBE)


def is_mutable(value: Any) -> bool:
    """A scalar cannot be overwritten."""
    return bool(getattr(value, "ndim", 0)) or type(value) is list or hasattr(value, "edge_links")


def _same_memory(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, ndarray) and isinstance(b, ndarray):
        # Neighbouring rows of one array overlap too. Looking at the first spares them the slow `ctypes`.
        overlap = may_share_memory(a[:1], b[:1]) if a.ndim and b.ndim else may_share_memory(a, b)
        return overlap and (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides)
    if hasattr(a, "edge_links") and hasattr(b, "edge_links"):
        return all(map(_same_memory, (a.nodes, a.edges, a.edge_links), (b.nodes, b.edges, b.edge_links)))
    if type(a) is type(b) is list:  # of one array for each env
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) > 0 and all(is_mutable(x) and _same_memory(x, y) for x, y in pairs)
    return 0 != _address(a) == _address(b)


def _address(value: Any) -> int:
    """0 for what has none."""
    if isinstance(value, ndarray):
        return value.ctypes.data
    if arrays.is_tensor(value):
        return int(value.data_ptr()) if "strided" in str(value.layout) and not value.is_nested else 0
    return int(getattr(value, "__cuda_array_interface__", {"data": [0]})["data"][0])


def follow(
    layout: Layout,
    before: Aliased | None,
    shared: list[int],
    calls: Iterable[Columns],
    shape: Shape,
    env: int,
) -> Aliased | None:
    """Raise if one of these adds shows an overwritten array. Otherwise, return what is known after them."""
    for values in calls:
        values = inputs.convert(layout, values, shape)
        rows = np.concatenate([_as_bytes(values[column]) for column in shared], axis=1)
        if before is None or before.obs.shape[1] != rows.shape[1]:
            before = Aliased(np.empty((layout.envs, rows.shape[1]), np.uint8), np.zeros(layout.envs, bool))
        goes_on = ~values[TERMINATED]
        if values[TRUNCATED] is not None:
            goes_on &= ~values[TRUNCATED]
        if values[layout.has_next] is not None:
            goes_on &= values[layout.has_next]
        envs = np.arange(len(rows)) if env == EACH_ENV else np.full(len(rows), env)
        envs = envs if values[ENV_IDS] is None else values[ENV_IDS]
        if (where := values[WHERE]) is not None:
            rows, goes_on, envs = rows[where], goes_on[where], envs[where]
        previous, was_open = before.obs[envs], before.open[envs]
        if env != EACH_ENV:
            previous[1:], was_open[1:] = rows[:-1], goes_on[:-1]
        if (was_open & (rows != previous).any(axis=1)).any():
            raise ValueError(_OVERWRITTEN)
        before = Aliased(before.obs.copy(), before.open.copy())
        before.obs[envs], before.open[envs] = rows, goes_on
    return before


def _as_bytes(rows: Array) -> Array:
    if rows.dtype == object:  # values of varying length are compared by their hashes
        rows = np.array([hash(value) for value in rows], np.int64)
    return rows.reshape(len(rows), rows[:1].size).view(np.uint8)
