"""Find a table's column for each role, and check that together they can be steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbuf.arrays import squeezed
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import boundaries, names
from fastbuf.offline.columns import Column, column_of, columns_in, find, has_rows, readable
from fastbuf.offline.names import FLAGS
from fastbuf.offline.steps import LoadOptions, Table

EXTRA = f"{names.EXTRAS_GROUP}/"
_ONE_NUMBER = ("reward", *FLAGS, "start", "episode", "step", "ends", "lengths", "has_next")


class Roles(NamedTuple):
    """Both dicts are by role, or by "extras/name"."""

    names: dict[str, Any]
    columns: dict[str, Any]
    rows: int


def with_format(request: LoadOptions, table: Table) -> LoadOptions:
    """The request with the format's roles as keys, except where the caller's keys say otherwise."""
    if table.home:
        local = {
            r: g and map_leaves(lambda name: name.removeprefix(table.home), g)
            for r, g in request.keys.items()
        }
        request = replace(request, keys=local)
    taken = {
        name
        for role, given in request.keys.items()
        if not role.startswith(EXTRA)
        for name in leaves_of(given)
    }
    roles = {role: g for role, g in table.roles.items() if not (isinstance(g, str) and g in taken)}
    return replace(request, keys=roles | dict(request.keys)) if roles else request


def episode_flags(tree: Mapping[Any, Any], request: LoadOptions) -> list[str]:
    """The scalars that say how an episode ends, as `terminated=True` does, if no column says it."""
    given = [name for role in FLAGS if isinstance(name := request.keys.get(role), str)]
    if not given and "terminated" not in request.keys:
        given = [name for name in tree if isinstance(name, str) and names.role_of(name) in FLAGS[:3]]
    nodes = {name: find(tree, name) for name in given}
    if any(map(has_rows, nodes.values())):
        return []
    scalars = {name: readable(node, name) for name, node in nodes.items()}
    return [name for name, one in scalars.items() if one and one.whole()[0] in (0, 1)]


def resolve_names(table: Table, request: LoadOptions) -> dict[str, Any]:
    found = names.assign(table.tree, request, table.known)
    _check_present(table, found, request)
    return found


def resolve(table: Table, request: LoadOptions) -> Roles:
    tree, found = table.tree, resolve_names(table, request)
    actions: Column = next(_columns(tree, found["action"]))
    _drop_lookalikes(tree, found, request, actions.rows)

    def column(role: str, name: str) -> Any:
        node = find(tree, name)
        if role == "episode" and (ids := readable(node, name)) and ids.shape:
            return ids  # they may be text
        return columns_in(node, name)

    columns = {role: map_leaves(partial(column, role), given) for role, given in found.items()}
    _check_shapes(columns, actions, table, request)
    return Roles(found, columns, actions.rows)


def _columns(tree: Mapping[Any, Any], given: Any) -> Iterator[Column]:
    return (column for name in leaves_of(given) for column in leaves_of(columns_in(find(tree, name), name)))


def _check_present(table: Table, found: Mapping[str, Any], request: LoadOptions) -> None:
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


def _drop_lookalikes(tree: Mapping[Any, Any], found: dict[str, Any], request: LoadOptions, rows: int) -> None:
    """Forget guesses that only have the name of a role: action masks, or one id for each episode."""
    for role in ("ends", "lengths", "episode", "truncated", "mask"):
        if role not in found or role in request.keys:
            continue
        name = found[role]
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


def _check_shapes(columns: Mapping[str, Any], actions: Column, table: Table, request: LoadOptions) -> None:
    """Beside a row for each step there may be one for each observation, or for each episode."""
    obs: Column = next(leaves_of(columns["obs"]))
    delimited = table.ends is not None or "ends" in columns or "lengths" in columns
    for role, part in columns.items():
        is_vector = role == "reward" and request.reward_shape  # whose shape the buffer checks
        if role in _ONE_NUMBER and (
            not isinstance(part, Column) or (squeezed(part.shape[1:]) and not is_vector)
        ):
            column = next(leaves_of(part))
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
                raise ValueError(
                    f"{column.name!r} has {column.rows:,} rows, but {model.name!r} has {model.rows:,}. Cut "
                    "the columns to the same length, or name others with keys=."
                    + " A flag for each episode needs keys={'ends': ...}."
                    * (role in FLAGS)
                )
    if "next_obs" in columns:
        now, after = (map_leaves(lambda c: squeezed(c.shape[1:]), columns[r]) for r in ("obs", "next_obs"))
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
    rows = next(_columns(table.tree, actions)).rows
    return replace(table, tree={**table.tree, **lifted}, ends=np.array([rows]))
