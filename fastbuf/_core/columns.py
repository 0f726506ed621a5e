"""Read whole columns of single steps, a chunk at a time. Every function needs the core's lock."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbuf._delivery.derived import address_of
from fastbuf._read.protocol import ReadPlan
from fastbuf._storage.derived import DERIVED
from fastbuf._storage.protocol import Columns
from fastbuf._storage.schema import Schema
from fastbuf.arrays import Array
from fastbuf.fields import Field
from fastbuf.nesting import find, leaves_of, map_leaves, part_at

if TYPE_CHECKING:
    from fastbuf._core.core import Core

_CHUNK_BYTES = 1 << 21


def chunks(core: Core[Schema], plan: ReadPlan, ids: range | Array) -> Iterator[tuple[slice, Columns]]:
    """The columns of some rows at a time, with their place among `ids`."""
    rows = max(_CHUNK_BYTES // plan.batch.draw_size, 1)
    for first in range(0, len(ids), rows):
        some = ids[first : first + rows]
        some = np.arange(some.start, some.stop) if isinstance(some, range) else some
        yield slice(first, first + len(some)), core.get(plan, some, n_step=1)


def on_host(core: Core[Schema], ids: range | Array, *names: str) -> list[Array]:
    """Each leaf of these fields. A derived field's name means that, even if a stored field has taken it."""
    derived = tuple([name for name in names if name in DERIVED])
    plan = core.plan([name for name in names if name not in DERIVED], adds=derived, target="host")
    batch = plan.batch
    columns = [batch.extra + DERIVED[name].column if name in DERIVED else batch.names[name] for name in names]
    return _collected(core, plan, ids, list(leaves_of(tuple(columns))))


def stored_on_host(core: Core[Schema], ids: Array, names: list[str]) -> dict[str, Any]:
    """Stored fields, nested as they were declared."""
    plan = core.plan(names, target="host")
    columns = {name: part_at(plan.batch.names, find(plan.batch.names, name) or ()) for name in names}
    leaves = iter(_collected(core, plan, ids, list(leaves_of(columns))))
    return dict(map_leaves(lambda _: next(leaves), columns))


def _collected(core: Core[Schema], plan: ReadPlan, ids: range | Array, columns: list[int]) -> list[Array]:
    fields = [plan.batch.fields[column] for column in columns]
    results = [
        np.empty(len(ids), object) if field.stands_for else np.empty((len(ids), *field.shape), field.dtype)
        for field in fields
    ]
    for place, batch in chunks(core, plan, ids):
        for column, result in zip(columns, results, strict=True):
            result[place] = batch[column]
    return results


def read_column(core: Core[Schema], name: str) -> Any:
    """One field of all rows, as the backend's arrays."""
    plan, store, held = core.plan([name], target="backend"), core.store, core.held()
    nested = part_at(plan.batch.names, find(plan.batch.names, name) or ())
    if plan.batch.varying:  # all at once, since chunks of such values would have to be joined
        whole = core.get(plan, store.ids(), n_step=1)
        return map_leaves(lambda c: whole[c] if c in plan.batch.varying else whole[c].copy(), nested)
    fields = {column: plan.batch.fields[column] for column in leaves_of(nested)}
    results = {
        column: store.empty((len(held), *field.shape), field.dtype) for column, field in fields.items()
    }
    if name == "return_to_go" and name not in core.schema.names:
        (result,) = results.values()
        store.write(address_of(result), _returns_to_go(core, held))
        return result
    for place, batch in chunks(core, plan, held):
        for column, result in results.items():
            store.put(result, place.start, batch[column])
    return map_leaves(results.__getitem__, nested)


def for_caller(field: Field, column: Array) -> Any:
    """A column on the host, with any values of varying length as a `Ragged` or `Graphs`."""
    if not field.stands_for:
        return column
    from fastbuf.backends.cpu.paged.collating import packed  # which needs Numba

    return packed(field.stands_for, column)


def by_episode(core: Core[Schema], held: range) -> tuple[Array, Array]:
    """The held ids one env after another, so that each episode is contiguous, and which of them begin one."""
    envs, timesteps = on_host(core, held, "env_id", "timestep")
    order = envs.argsort(kind="stable")
    return held.start + order, (timesteps[order] == 0) | (np.diff(envs[order], prepend=-1) != 0)


def _returns_to_go(core: Core[Schema], held: range) -> Array:
    """Of all rows at once. To walk each row's episode, as a read does, would be quadratic."""
    ids, starts = by_episode(core, held)
    sums, episodes = on_host(core, ids, "reward")[0].astype(np.float64), starts.cumsum()
    # After each pass, a row has the sum of twice as many steps. Differences of one long sum would lose
    # digits, and carry a NaN into other episodes.
    reach = 1
    with np.errstate(all="ignore"):
        while (same := episodes[reach:] == episodes[:-reach]).any():
            same = same.reshape(-1, *[1] * (sums.ndim - 1))
            np.add(sums[:-reach], sums[reach:], out=sums[:-reach], where=same)
            reach *= 2
        result = np.empty(sums.shape, np.float32)
        result[ids - held.start] = sums
    return result
