"""Find a table's column for each role, and check that together they can be steps."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastbuf.arrays import Array, squeezed
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import flags, names, text, views
from fastbuf.offline.columns import (
    Column,
    NestedColumns,
    NestedNames,
    RoleColumns,
    Tree,
    children,
    column_of,
    columns_in,
    find,
    has_rows,
    of_numbers,
    readable,
    with_rows,
)
from fastbuf.offline.names import FLAGS
from fastbuf.offline.questions import NAME, Questions, key
from fastbuf.offline.steps import LoadOptions, Table

EXTRA = f"{names.EXTRAS_GROUP}/"
_IDS = ("episode", "env", "segment")
_ONE_NUMBER = ("reward", *FLAGS, *_IDS, "start", "step", "ends", "lengths", "has_next")


def with_format(request: LoadOptions, table: Table) -> LoadOptions:
    """The request with the format's roles as keys, except where the caller's keys say otherwise."""
    keys = request.keys
    if table.home:
        keys = map_leaves(lambda name: name and name.removeprefix(table.home), keys)
    taken = {*leaves_of({role: given for role, given in keys.items() if not role.startswith(EXTRA)})}
    roles = {role: g for role, g in table.roles.items() if not (isinstance(g, str) and g in taken)}
    return replace(request, keys={**roles, **keys}) if roles or table.home else request


def episode_flags(tree: Tree, request: LoadOptions) -> list[str]:
    """The scalars that say how an episode ends, as `terminated=True` does, if no column says it."""
    given = [name for role in FLAGS if isinstance(name := request.keys.get(role), str)]
    if not given and "terminated" not in request.keys:
        given = [name for name in tree if isinstance(name, str) and names.role_of(name) in FLAGS[:3]]
    nodes = {name: find(tree, name) for name in given}
    if any(map(has_rows, nodes.values())):
        return []
    # `timeout=1000` is a setting, so a number counts only where the name cannot mean one.
    scalars = {name: one.dtype.kind for name, node in nodes.items() if (one := readable(node, name))}
    kinds = {name: "b" if names.plain(name).startswith("timeout") else "biuf" for name in scalars}
    return [name for name, kind in scalars.items() if kind in kinds[name] or name in request.keys.values()]


def resolve_names(table: Table, request: LoadOptions, questions: Questions) -> dict[str, NestedNames]:
    """The names for each role, and for each extra as "extras/name"."""
    tree, found = table.tree, names.assign(table.tree, request, questions, table.known)
    for role in ("obs", "action"):
        if role not in found:
            answers = [key(role, NAME, "with its name, or a list of names for a vector")]
            if role == "obs" and "action" not in found and table.ends is None:
                answers.append(({"episodes": "runs/*"}, "alone, if each episode has a group under 'runs'"))
            questions.ask(f"No column was found for {role}.", *answers)
    if "action" in found:
        _drop_lookalikes(tree, found, request, rows_of(tree, found["action"]))
    if "reward" not in {*found, *request.keys} and not table.format:
        answers = [key("reward", None, "to store zeros"), key("reward", NAME, "with its name")]
        if found.get("terminated") == "terminals":
            answers.append(
                ({"format": "ogbench"}, "alone, if it is OGBench's, whose terminals are time limits")
            )
        questions.ask("No column was found for reward.", *answers)
    if not table.format or found.keys() & {"terminated", "done", "mask"}:
        flags.check_meaning(found, request, questions)
    return found


def columns_of(table: Table, found: Mapping[str, NestedNames], request: LoadOptions) -> RoleColumns:
    specs = {"obs": request.obs, "next_obs": request.obs, "action": request.action}
    specs |= {EXTRA + name: spec for name, spec in (request.extras or {}).items()}
    is_typed = table.format in ("Minari", "RLDS")

    def checked(role: str, column: Column) -> Column:
        if role.startswith(EXTRA):
            column = _for_each_step(column, table.ends, rows_of(table.tree, found["action"]))
        if role in _IDS:
            is_text = column.dtype == object and text.is_text(column)
            return text.as_text(column) if is_text else with_rows(column)
        if role in specs or role.startswith(EXTRA):
            return text.numbers_or_text(specs.get(role), role.startswith(EXTRA), is_typed, column)
        return of_numbers(column)

    def column(role: str, name: str) -> Any:
        return map_leaves(partial(checked, role), columns_in(find(table.tree, name), name))

    def vector(parts: NestedColumns) -> Column:
        leaves = list(leaves_of(parts))
        return views.side_by_side(leaves, " + ".join(leaf.name for leaf in leaves))

    nested = {role: map_leaves(partial(column, role), given) for role, given in found.items()}
    return RoleColumns(
        {role: _at_lists(_as_given(role, request), part, vector) for role, part in nested.items()}
    )


def _for_each_step(extra: Column, ends: Array | None, steps: int) -> Column:
    """One value for the source, or for each of its episodes, is repeated."""
    if not extra.shape:
        return views.gathered(replace(extra, shape=(1,), array=None), np.zeros(steps, int))
    if ends is None or extra.rows != len(ends) or extra.rows == steps:
        return extra
    return views.gathered(extra, np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0)))


def as_keys(found: Mapping[str, NestedNames], request: LoadOptions) -> dict[str, object]:
    """The names in the form that `keys=` takes."""
    return {
        role.removeprefix(EXTRA): _at_lists(_as_given(role, request), n, list) for role, n in found.items()
    }


def _as_given(role: str, request: LoadOptions) -> object:
    return request.vectors.get("obs" if role == "next_obs" and role not in request.keys else role)


def _at_lists(given: object, nested: Any, change: Callable[[Any], object]) -> Any:
    """`nested`, with `change` applied to each tuple that was a list in `keys=`."""
    if isinstance(given, list) and isinstance(nested, tuple):
        return change(nested)
    if isinstance(given, dict) and isinstance(nested, dict):
        return {name: _at_lists(given.get(name), part, change) for name, part in nested.items()}
    if isinstance(given, tuple) and isinstance(nested, tuple):
        return tuple(_at_lists(*pair, change) for pair in zip(given, nested, strict=True))
    return nested


def first_column(tree: Tree, given: NestedNames) -> Column:
    name = next(leaves_of(given))
    first: Column = next(leaves_of(columns_in(find(tree, name), name)))
    return with_rows(first)


def rows_of(tree: Tree, given: NestedNames) -> int:
    return first_column(tree, given).rows


def _drop_lookalikes(tree: Tree, found: dict[str, NestedNames], request: LoadOptions, rows: int) -> None:
    """Forget guesses that only have the name of a role: action masks, or one id for each episode."""
    for role in ("ends", "lengths", "episode", "env", "truncated", "mask"):
        if not isinstance(name := found.get(role), str) or role in request.keys:
            continue
        column, word = readable(find(tree, name), name), names.plain(name)
        if column is None and role != "mask" and children(find(tree, name)) is None:
            continue  # to be refused: a missing value must not take a column's role away
        each_step = column is not None and column.is_one_for_each_of(rows)
        if role in ("ends", "lengths"):  # with a row for each step, these are a flag and a statistic
            fits = not each_step or (rows == 1 and column is not None and column.dtype != bool)
            if role == "ends" and not fits and "done" not in {*found, *request.keys}:
                found["done"] = name
        elif role in _IDS:
            fits = each_step
        elif role == "truncated":
            fits = each_step or "/" not in name
        elif word.startswith("notdone"):  # it says nothing that another flag does not
            others = {"terminated"} if word.endswith("nomax") else {"terminated", "done"}
            fits = not (others & found.keys() or request.keys.keys() & {*FLAGS})
        else:  # beside a flag, discounts may be gamma itself
            fits = "terminated" not in found or (each_step and word == "masks")
        if not fits:
            del found[role]


def check_shapes(columns: RoleColumns, table: Table, request: LoadOptions) -> None:
    """Beside a row for each step there may be one for each observation, or for each episode."""
    obs, actions = columns["obs"], columns["action"]
    delimited = table.ends is not None or "ends" in columns or "lengths" in columns
    for role, part in columns.nested.items():
        column = columns[role]
        is_vector = role == "reward" and request.reward_shape  # whose shape the buffer checks
        if role in _ONE_NUMBER and (column is not part or (squeezed(column.shape[1:]) and not is_vector)):
            got = f"has shape {column.shape}" if column is part else "is one of a group"
            raise ValueError(
                f"{role} is one number for each step, but {column.name!r} {got}. Name another column with "
                f"keys={{{role!r}: ...}}. If an axis counts envs or episodes, name it with axes=."
                + " For a vector of rewards, pass reward_space."
                * (role == "reward")
            )
        if role in ("ends", "lengths", "start") or (role in FLAGS and delimited):
            continue  # checked as they are read
        model = obs if role == "obs" and "next_obs" not in columns else actions
        for column in leaves_of(part):
            if column.rows != model.rows and not (role.startswith(EXTRA) and column.rows == obs.rows):
                advice = " A flag for each episode needs keys={'ends': ...}." if role in FLAGS else ""
                raise ValueError(
                    f"{column.name!r} has {column.rows:,} rows, but {model.name!r} has {model.rows:,}. Cut "
                    f"the columns to the same length, or name others with keys=.{advice}"
                )
    if "next_obs" in columns:
        pair = columns.nested["obs"], columns.nested["next_obs"]
        now, after = map_leaves(lambda column: squeezed(column.shape[1:]), pair)
        if now != after:
            raise ValueError(
                f"An observation has the shape {now}, but a next observation has {after}. Name columns "
                "that match with keys={'obs': ..., 'next_obs': ...}."
            )


def as_one_episode(table: Table, request: LoadOptions) -> Table:
    """A table whose only flags are scalars is one episode, and they belong to its last step."""
    if table.ends is not None or not (scalars := episode_flags(table.tree, request)):
        return table
    actions = names.assign(table.tree, replace(request, extras={}), Questions(), table.known).get("action")
    if actions is None:
        return table
    lifted = {name: column_of(find(table.tree, name), name).whole() for name in scalars}
    return replace(table, tree={**table.tree, **lifted}, ends=np.array([rows_of(table.tree, actions)]))
