"""Find a table's column for each role, and check that together they can be steps."""

from dataclasses import replace
from functools import partial

import numpy as np

from fastbuf.arrays import squeezed
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import boundaries, names
from fastbuf.offline.columns import (
    NestedColumns,
    NestedNames,
    RoleColumns,
    Tree,
    column_of,
    columns_in,
    find,
    has_rows,
    readable,
)
from fastbuf.offline.names import FLAGS
from fastbuf.offline.steps import LoadOptions, Table

EXTRA = f"{names.EXTRAS_GROUP}/"
_ONE_NUMBER = ("reward", *FLAGS, "start", "episode", "step", "ends", "lengths", "has_next")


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
    scalars = {name: readable(node, name) for name, node in nodes.items()}
    return [name for name, one in scalars.items() if one and one.whole()[0] in (0, 1)]


def resolve(table: Table, request: LoadOptions) -> tuple[dict[str, NestedNames], RoleColumns]:
    """The names and the columns for each role, and for each extra as "extras/name"."""
    tree, found = table.tree, resolve_names(table, request)
    _drop_lookalikes(tree, found, request, _rows(tree, found["action"]))

    def column(role: str, name: str) -> NestedColumns:
        node = find(tree, name)
        if role == "episode" and (ids := readable(node, name)) and ids.shape:
            return ids  # they may be text
        return columns_in(node, name)

    columns = RoleColumns({role: map_leaves(partial(column, role), given) for role, given in found.items()})
    _check_shapes(columns, table, request)
    return found, columns


def _rows(tree: Tree, given: NestedNames) -> int:
    """The length of the first column under these names."""
    name = next(leaves_of(given))
    return int(next(leaves_of(columns_in(find(tree, name), name))).rows)


def resolve_names(table: Table, request: LoadOptions) -> dict[str, NestedNames]:
    """The names for each role. Those that every dataset needs must be there."""
    found = names.assign(table.tree, request, table.known)
    for role in ("obs", "action"):
        if role not in found:
            fix = f"Name it with keys={{{role!r}: ...}}."
            if "obs" not in found and "action" not in found and table.ends is None:
                fix += " If each episode has a group, name those, as in episodes='runs/*'."
            raise ValueError(f"No column was found for {role}. {fix} {names.contents(table.tree)}")
    if "reward" not in {*found, *request.keys} and not table.format:
        fix = "Name it with keys={'reward': ...}, or store zeros with keys={'reward': None}."
        if found.get("terminated") == "terminals":
            rows = "" if "next_obs" in found else "alignment='final_row', "
            fix += f" For OGBench data, pass {rows}keys={{'reward': None, 'truncated': 'terminals'}}."
        raise ValueError(f"No column was found for reward. {fix} {names.contents(table.tree)}")
    return found


def _drop_lookalikes(tree: Tree, found: dict[str, NestedNames], request: LoadOptions, rows: int) -> None:
    """Forget guesses that only have the name of a role: action masks, or one id for each episode."""
    for role in ("ends", "lengths", "episode", "truncated", "mask"):
        if not isinstance(name := found.get(role), str) or role in request.keys:
            continue
        column, word = readable(find(tree, name), name), names.plain(name)
        each_step = column is not None and column.is_one_for_each_of(rows)
        if role in ("ends", "lengths"):
            fits = column is not None and boundaries.as_ends(column, role, rows) is not None
            is_free = role == "ends" and not fits and "done" not in {*found, *request.keys}
            if is_free and column and each_step and np.isin(column.whole(), (0, 1)).all():
                found["done"] = name  # a flag of that name
        elif role == "episode":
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


def _check_shapes(columns: RoleColumns, table: Table, request: LoadOptions) -> None:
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
                f"keys={{{role!r}: ...}}. If an axis counts envs or episodes, pass a list with a dict for "
                "each." + " For a vector of rewards, pass reward_space." * (role == "reward")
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
    if table.ends is not None or not (flags := episode_flags(table.tree, request)):
        return table
    actions = names.assign(table.tree, replace(request, extras={}), table.known).get("action")
    if actions is None:
        return table
    lifted = {name: column_of(find(table.tree, name), name).whole() for name in flags}
    return replace(table, tree={**table.tree, **lifted}, ends=np.array([_rows(table.tree, actions)]))
