"""Isaac Lab's recorder: robomimic's layout, with the state after each step and the first one apart."""

from dataclasses import replace

import numpy as np

from fastbuf.nesting import leaves_of
from fastbuf.offline import groups, views
from fastbuf.offline.columns import Column, Tree, column_of, find
from fastbuf.offline.containers import hdf5
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table


def is_demo(demo: DatasetTree) -> bool:
    states = demo.group("states")
    return demo.has("initial_state") or bool(states and states.name("articulation", "rigid_object"))


def tables(
    root: Tree, episodes: groups.EpisodeGroups, demo: DatasetTree, like: Table, request: LoadOptions
) -> list[Table]:
    """`demo` is one of the episodes."""
    states, initial = demo.name("states"), demo.name("initial_state") or "initial_state"
    if states and not demo.name("obs", "observations") and "obs" not in request.keys:
        like = replace(like, roles={**like.roles, "obs": states})

    def in_states(role: str) -> list[bool]:
        given = request.keys.get(role, like.roles.get(role)) or ()
        return [name.strip("/").partition("/")[0] == states for name in leaves_of(given)]

    # With these arguments the caller has placed the states after the steps.
    as_recorded = request.alignment == "dummy_row" or any(in_states("next_obs"))
    # Beside `obs`, which has no final observation, the final state is left out.
    has_final = all(in_states("obs") or [False])

    def column(label: str, name: str) -> Column | None:
        if name == "success" and not demo.has("success"):
            return _success(root, episodes, label)
        found, (top, slash, rest) = episodes.column(label, name), name.partition("/")
        if found is None or top != states or as_recorded or not found.shape:
            return found
        first = episodes.column(label, initial + slash + rest)
        if first is None or first.shape[1:] != found.shape[1:] or not first.rows:
            raise ValueError(
                f"{name!r} holds the state after each step, and {label!r} has no such state in {initial!r}. "
                "Pass alignment='dummy_row' to start from the first of them."
            )
        parts = [views.sliced(first, [(first.rows - 1, first.rows)]), found]
        return views.joined(found, [1, found.rows - (not has_final)], parts.__getitem__)

    def tree(label: str) -> Tree:
        success = None if demo.has("success") else _success(root, episodes, label)
        return {**episodes.tree(label), **({"success": success} if success else {})}

    return groups.tables(replace(episodes, column=column, tree=tree), like, request)


def _success(root: Tree, episodes: groups.EpisodeGroups, label: str) -> Column | None:
    """The attribute of that name, as a flag on the episode's last step."""
    success, actions = hdf5.attributes(find(root, label)).get("success"), episodes.column(label, "actions")
    if success is None or actions is None:
        return None
    return column_of((np.arange(actions.rows) == actions.rows - 1) & bool(success), "success")
