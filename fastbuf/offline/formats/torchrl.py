"""TorchRL: the observation and action at the root, and all that the step led to under `next`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import views
from fastbuf.offline.columns import NestedNames, Tree, children, find, readable
from fastbuf.offline.containers import folders, hdf5
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

_OUTCOME = ("reward", "terminated", "truncated", "done")
# Also on both sides of a step, but no observations.
_BOOKKEEPING = (*_OUTCOME, "is_init", "step_count", "episode_reward", "info", "traj_count")


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    found = _table(source, request)
    if found is None or len(batch := _batch_shape(found)) < 2:
        return found
    return folded(found, lanes(batch, _time_axis(source.given, len(batch))), len(batch))


def _table(source: DatasetTree, request: LoadOptions) -> Table | None:
    nested = children(source.tree["next"]) if "next" in source.keys else None
    # `flatten_keys()` writes "next.reward".
    after = {key: f"next/{key}" for key in nested or ()}
    after |= {key[len("next.") :]: key for key in source.keys if key.startswith("next.")}
    shared = [key for key in after if key in source.keys and key.partition(".")[0] not in _BOOKKEEPING]
    if not after.keys() & {*_OUTCOME} or not (shared or (nested and "action" in source.keys)):
        return None
    roles: dict[str, NestedNames] = {role: after[role] for role in _OUTCOME if role in after}
    for name in ("collector/traj_ids", "collector.traj_ids"):
        if find(source.tree, name) is not None:
            roles["episode"] = name
    notes = []
    if shared and "obs" not in request.keys:
        parts = ["observation"] if "observation" in shared else shared
        roles["obs"] = one_or_dict(parts)
        if others := [key for key in shared if key not in parts]:
            notes.append(
                f"Only 'observation' is observed. To add {listing(others)}, pass keys={{'obs': {{...}}}}."
            )
    # The flags at the root are those of the state before the step.
    known = [*(key for key in _OUTCOME if key in after), "is_init", "step_count"]
    known += [after[key] for key in _BOOKKEEPING if key in after]
    return Table(source.tree, "TorchRL", roles, known, notes=notes)


def _batch_shape(table: Table) -> tuple[int, ...]:
    """A flag has a last axis of length 1, unless it was squeezed."""
    name = next(str(table.roles[role]) for role in reversed(_OUTCOME) if role in table.roles)
    column = readable(find(table.tree, name), name)
    shape = column.shape if column else ()
    return shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape


def _time_axis(given: Tree, axes: int) -> int:
    """The batch axis that is named "time", or else the last."""
    described = json.loads(hdf5.attributes(given).get("__tensordict__", "{}"))
    names = list(getattr(given, "names", None) or described.get("names") or ())
    return names.index("time") if "time" in names[:axes] else axes - 1


def lanes(batch: tuple[int, ...], time: int) -> Array:
    """For each env, the flat positions of its steps."""
    return np.moveaxis(np.arange(math.prod(batch)).reshape(batch), time, -1).reshape(-1, batch[time])


def folded(table: Table, order: Array, axes: int) -> Table:
    """One env's steps after another's. `order` is from `lanes`."""
    tree = views.mapped(table.tree, lambda column: views.gathered(column, order.reshape(-1), axes))
    return replace(table, tree=tree, seams=order.shape[1] * np.arange(1, len(order) + 1))


def folder_table(folder: Path, request: LoadOptions) -> Table | None:
    """What a replay buffer's `dumps` writes: a whole ring, with time as its first axis."""
    storage = folder / "storage" if (folder / "storage").is_dir() else folder
    if not (storage / "storage_metadata.json").is_file() or not folders.is_tensordict(storage):
        return None
    source = DatasetTree(folders.tensordict(storage))
    table = _table(source, request) or Table(source.tree)
    batch = tuple(folders.read_json(storage / "meta.json")["shape"])
    length = folders.read_json(storage / "storage_metadata.json")["len"] // math.prod(batch[1:])
    writer, oldest = storage.parent / "writer" / "metadata.json", 0
    if length == batch[0] and writer.is_file():
        oldest = folders.read_json(writer).get("cursor", 0)
    return folded(table, np.roll(lanes(batch, 0)[:, :length], -oldest, axis=1), len(batch))
