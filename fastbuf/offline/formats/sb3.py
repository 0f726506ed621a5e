"""Read a Stable-Baselines3 replay buffer: rings of shape (steps, envs, ...), whose oldest row is at `pos`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape, as_array
from fastbuf.fields import Field, read_spec
from fastbuf.nesting import leaves_of
from fastbuf.offline.columns import Column, NestedColumns, Tree, ranges
from fastbuf.offline.report import count_dropped
from fastbuf.offline.steps import DatasetSteps, LoadOptions, Table, merged
from fastbuf.offline.table import read_table
from fastbuf.replay import ReplayBuffer
from fastbuf.report import NO_STEP, OVER_CAPACITY

_NAME = "a Stable-Baselines3 buffer"


def is_buffer(source: object) -> bool:
    return all(hasattr(source, name) for name in ("buffer_size", "n_envs", "pos", "full"))


def read_sb3(buffer: Any, request: LoadOptions) -> DatasetSteps:
    """One env's steps follow another's, so that every episode is contiguous."""
    is_ours = isinstance(getattr(buffer, "storage", None), ReplayBuffer)
    rings = (vars(buffer).get(name) for name in ("actions", "dones", "timeouts"))
    if not is_ours and not all(isinstance(ring, np.ndarray) for ring in rings):
        raise TypeError(
            f"A {type(buffer).__name__} does not keep transitions as SB3's ReplayBuffer does. Pass an "
            "off-policy model's replay_buffer, or a dict of arrays."
        )
    if request.alignment or request.has_time_limit or request.episodes:
        raise ValueError(
            "An SB3 buffer knows its episodes. Leave out alignment=, max_episode_steps= and episodes=."
        )
    held = int(buffer.buffer_size if buffer.full else buffer.pos)
    # With one ring for both, the newest next_obs has overwritten the oldest obs.
    intact = held - bool(buffer.optimize_memory_usage and buffer.full)
    steps = intact if request.capacity is None else min(intact, -(-request.capacity // buffer.n_envs))

    inferred, keys = [], dict(request.keys)
    if not buffer.handle_timeout_termination and not {"terminated", "truncated"} & set(keys):
        keys["terminated"] = "dones"
        inferred.append(
            "The buffer did not record time limits, so every ending counts as terminated, as it did in SB3. "
            "If they are time limits, pass keys={'truncated': 'dones'}."
        )
    space = buffer.action_space
    if hasattr(space, "low") and not (np.all(space.low == -1) and np.all(space.high == 1)):
        inferred.append(
            "Actions are loaded as stored. SB3's algorithms store them scaled to [-1, 1], and not to the "
            "bounds of this action space."
        )
    request = replace(
        request,
        keys=keys,
        obs=request.obs or (None if "obs" in keys else read_spec(buffer.observation_space, "obs")),
        action=request.action or read_spec(space, "action"),
        alignment="next_row" if buffer.optimize_memory_usage else None,
    )
    table = _storage_table if is_ours else _table
    parts = (Table(table(buffer, env, steps), "Stable-Baselines3") for env in range(buffer.n_envs))
    loaded = merged(_NAME, (read_table(part, _NAME, request) for part in parts))
    report = loaded.report
    report.rows = held * buffer.n_envs
    count_dropped(report, NO_STEP, (held - intact) * buffer.n_envs)
    count_dropped(report, OVER_CAPACITY, (intact - steps) * buffer.n_envs)
    report.inferred += inferred
    return loaded


def _table(buffer: Any, env: int, steps: int) -> Tree:
    """The newest `steps` steps of one env."""
    oldest = buffer.pos - steps

    def column(name: str, ring: Array, shape: Shape = (), rows: int = steps) -> Column:
        def read(start: int, stop: int) -> Array:
            order = np.arange(oldest + start, oldest + stop) % buffer.buffer_size
            return np.reshape(ring[order, env], (stop - start, *shape))  # SB3 flattens actions

        return Column(name, (rows, *shape), ring.dtype, read)

    def observations(name: str, rows: int) -> NestedColumns:
        rings, space = getattr(buffer, name), buffer.observation_space
        if isinstance(rings, Mapping):
            return {key: column(f"{name}/{key}", ring, space[key].shape, rows) for key, ring in rings.items()}
        return column(name, rings, space.shape, rows)

    table = {
        "observations": observations("observations", steps + bool(buffer.optimize_memory_usage)),
        "actions": column("actions", buffer.actions, buffer.action_space.shape),
        "rewards": column("rewards", buffer.rewards),
    }
    if not buffer.optimize_memory_usage:
        table["next_observations"] = observations("next_observations", steps)
    dones, timeouts = column("dones", buffer.dones), column("timeouts", buffer.timeouts)
    if not buffer.handle_timeout_termination:
        return table | {"dones": dones}
    timed_out = timeouts.read(0, steps) != 0
    return table | {"terminals": (dones.read(0, steps) != 0) & ~timed_out, "timeouts": timed_out}


def _storage_table(buffer: Any, env: int, steps: int) -> Tree:
    """As `_table`, for `fastbuf.integrations.sb3.ReplayBuffer`, which has a `storage` and no rings."""
    storage, space = buffer.storage, buffer.observation_space
    ids = storage.stats()["added"] + buffer.n_envs * np.arange(-steps, 0) + env
    fields = storage.fields | {"steps": Field((), "int64")}
    row_bytes = sum(field.nbytes for field in leaves_of(fields))

    def column(name: str, shape: Shape = (), key: str | None = None, n_step: int = 1) -> Column:
        dtype = (fields[name] if key is None else fields[name][key]).dtype

        def read(start: int, stop: int) -> Array:
            values = np.empty((stop - start, *shape), dtype)
            for first, last in ranges(stop - start, row_bytes):  # `get` copies whole steps
                value = storage.get(ids[start + first : start + last], n_step=n_step)[name]
                values[first:last] = as_array(name, value if key is None else value[key]).reshape(-1, *shape)
            return values

        return Column(name if key is None else f"{name}/{key}", (steps, *shape), dtype, read)

    def observations(name: str) -> NestedColumns:
        if isinstance(fields[name], Mapping):
            return {key: column(name, space[key].shape, key) for key in fields[name]}
        return column(name, space.shape)

    is_last = column("steps", n_step=2).read(0, steps) == 1  # also where a reset had no flag
    table = {
        "observations": observations("obs"),
        "actions": column("action", buffer.action_space.shape),
        "rewards": column("reward"),
        "next_observations": observations("next_obs"),
        "episode_starts": np.roll(is_last, 1),
    }
    if not buffer.handle_timeout_termination:
        return table | {"dones": column("terminated")}
    return table | {"terminals": column("terminated"), "timeouts": column("truncated")}
