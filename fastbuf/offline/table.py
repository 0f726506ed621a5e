"""Read steps from named columns. Every format ends up here."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from fastbuf._util import options
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, squeezed
from fastbuf.fields import Spec
from fastbuf.nesting import map_leaves
from fastbuf.offline import alignment, endings, names
from fastbuf.offline.columns import Column, columns_in, each, find, ranges, tree_of
from fastbuf.offline.report import DatasetReport
from fastbuf.offline.steps import Chunk, Request, Specs, Steps

_EXTRA = f"{names.EXTRAS_GROUP}/"
_INDEX_BYTES = 32  # what choosing a row's observations takes, beside the row itself
_FLAG_BYTES = 16  # what is held for every row at once


def read_table(source: Mapping[Any, Any], description: str, request: Request) -> Steps:
    """Check the columns and read their flags. The rest is left for the chunks."""
    tree = tree_of(source)
    found = names.assign(tree, request)
    _check_present(tree, found, request)
    _drop_metadata(tree, found, request)
    columns = {
        role: map_leaves(lambda name: columns_in(find(tree, name), name), given)
        for role, given in found.items()
    }
    rows = options.whole("the number of rows in a source", _check_shapes(columns), 0)
    check_fits(
        f"Finding the episodes in {rows:,} rows", rows * _FLAG_BYTES, "Pass a list of smaller sources."
    )
    used = {name.strip("/").partition("/")[0] for given in found.values() for name in each(given)}
    report = DatasetReport(
        description,
        rows,
        keys={role.removeprefix(_EXTRA): given for role, given in found.items()},
        ignored=[str(name) for name in tree if name not in used],
    )
    flags = {role: columns[role] for role in endings.ROLES if role in columns}
    ends = endings.read_endings(flags, rows, request, report.inferred)
    chosen = alignment.choose(tree, columns, ends, request, report.inferred)
    plan = alignment.plan(chosen, ends, next(each(columns["obs"])).rows, report)

    extras = {role.removeprefix(_EXTRA): part for role, part in columns.items() if role.startswith(_EXTRA)}
    declared = {name: spec for name, spec in (request.extras or {}).items() if spec is not None}
    specs = Specs(
        request.obs or _spec(columns["obs"]),
        request.action or _spec(columns["action"]),
        {name: _spec(part) for name, part in extras.items()} | declared,
    )
    per_row = {role: columns[role] for role in ("obs", "next_obs", "action", "reward") if role in columns}
    return Steps(specs, report, _chunks(per_row | extras, plan))


def _spec(columns: Any) -> Spec:
    spec: Spec = map_leaves(Column.field, columns)
    return spec


def _check_present(tree: Mapping[Any, Any], found: Mapping[str, Any], request: Request) -> None:
    for role in ("obs", "action"):
        if role not in found:
            fix = f"Name it with keys={{{role!r}: ...}}."
            if "episode_0" in tree:
                fix = "If this is Minari's own file, pass minari.load_dataset(its id)."
            raise ValueError(f"No column was found for {role}. {fix} {names.contents(tree)}")
    if "reward" not in found and "reward" not in request.keys:
        fix = "Name it with keys={'reward': ...}, or store zeros with keys={'reward': None}."
        if found.get("terminated") == "terminals" and "next_obs" not in found:
            fix += (
                " For an OGBench file, pass alignment='final_row', "
                "keys={'reward': None, 'truncated': 'terminals'}."
            )
        raise ValueError(f"No column was found for reward. {fix} {names.contents(tree)}")


def _drop_metadata(tree: Mapping[Any, Any], found: dict[str, Any], request: Request) -> None:
    """Forget optional columns that only have the name of a role: action masks, or one id for each episode."""
    for role in ("episode", "mask") if "terminated" in found else ("episode",):
        if role not in found or role in request.keys:
            continue
        actions, node = next(each(found["action"])), tree[found[role]]
        rows = next(each(columns_in(find(tree, actions), actions))).rows
        shape = (len(node),) if isinstance(node, list) else tuple(getattr(node, "shape", ()))
        # Beside a flag, discounts may be gamma itself.
        if squeezed(shape) != squeezed((rows,)) or names.plain(found[role]).startswith("discount"):
            del found[role]


def _check_shapes(columns: Mapping[str, Any]) -> int:
    """The number of rows. Only observations without next observations may have another."""
    first: Column = next(each(columns["action"]))
    for role, part in columns.items():
        model = next(each(part)) if role == "obs" and "next_obs" not in columns else first
        for column in each(part):
            if column.rows != model.rows:
                raise ValueError(
                    f"{column.name!r} has {column.rows:,} rows, but {model.name!r} has {model.rows:,}. Cut "
                    "the columns to the same length, or name others with keys=."
                )
        if role in ("reward", *endings.ROLES) and (not isinstance(part, Column) or squeezed(part.shape[1:])):
            column = next(each(part))
            got = f"has shape {column.shape}" if column is part else "is one of a group"
            raise ValueError(
                f"{role} is one number for each step, but {column.name!r} {got}. Name another column with "
                f"keys={{{role!r}: ...}}. If an axis counts envs or episodes, pass a list with a dict for "
                "each."
            )
    if "next_obs" in columns:
        obs, next_obs = (map_leaves(lambda c: squeezed(c.shape[1:]), columns[r]) for r in ("obs", "next_obs"))
        if obs != next_obs:
            raise ValueError(
                f"An observation has the shape {obs}, but a next observation has {next_obs}. Name columns "
                "that match with keys={'obs': ..., 'next_obs': ...}."
            )
    return first.rows


def _chunks(columns: dict[str, Any], plan: alignment.Plan) -> Iterator[Chunk]:
    """Dropped rows are read too, so that a stream only moves forward and reaches its checksum."""
    row_bytes = _INDEX_BYTES + sum(column.row_bytes for column in each(columns))
    obs = None if plan.alignment is None else columns.pop("obs")
    if obs is not None:
        row_bytes += sum(column.row_bytes for column in each(obs))
    episodes = 0
    for start, stop in ranges(len(plan.keep), row_bytes):
        keep = plan.keep[start:stop]
        kept = None if keep.all() else np.flatnonzero(keep)
        values = map_leaves(partial(_read, start, stop, kept), columns)
        if obs is not None:
            index = np.arange(start, stop) - (plan.alignment == "dummy_row")
            if plan.alignment == "extra_obs":
                begun = episodes + np.cumsum(plan.starts[start:stop])
                index, episodes = index + begun - 1, int(begun[-1])
            first = max(int(index[0]), 0)
            block = map_leaves(partial(_read, first, int(index[-1]) + 2, None), obs)
            here = index[keep] - first
            values["obs"] = map_leaves(partial(np.take, indices=here, axis=0), block)
            after = here + plan.has_next[start:stop][keep]
            values["next_obs"] = map_leaves(partial(np.take, indices=after, axis=0), block)
        starts = plan.starts[start:stop][keep]
        values.setdefault("reward", np.zeros(len(starts), np.float32))
        values["terminated"] = plan.terminated[start:stop][keep]
        values["truncated"] = plan.truncated[start:stop][keep]
        yield Chunk(values, starts)


def _read(start: int, stop: int, kept: Array | None, column: Column) -> Array:
    block = column.read(start, min(stop, column.rows))
    return block if kept is None else block.take(kept, axis=0)
