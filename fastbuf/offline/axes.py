"""Arrays whose first two axes count steps, and episodes or envs."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from fastbuf.arrays import Array
from fastbuf.nesting import leaves_of
from fastbuf.offline import names, rings, roles, views
from fastbuf.offline.columns import Column, RoleColumns, Tree
from fastbuf.offline.questions import Questions, asking
from fastbuf.offline.steps import LoadOptions, Table

AXES = (("step",), ("episode", "step"), ("env", "step"), ("step", "env"))


def check(columns: RoleColumns, request: LoadOptions, questions: Questions) -> None:
    """Ask what a second axis is, if observations and actions share it, and no other column rules it out."""
    action = columns["action"].shape
    if request.axes or len(action) < 2 or action[1] < 2:
        return
    observations = list(leaves_of(columns.nested["obs"]))
    scalars = [columns[role].shape for role in ("reward", "terminated", "done") if role in columns]
    if not all(shape[1:2] in ((action[1],), (action[1] + 1,)) for shape in (c.shape for c in observations)):
        return
    if scalars and (request.reward_shape or scalars[0][:2] != action[:2]):
        return
    if scalars or len(action) > 2 or all(len(column.shape) > 2 for column in observations):
        first, second = (f"{length:,}" for length in action[:2])
        one_row = {"axes": ("step",)}, f"if each of {first} rows is one step"
        questions.ask(
            f"Observations and actions share a second axis, of length {second}.",
            ({"axes": ("episode", "step")}, f"for {first} episodes of {second} steps"),
            ({"axes": ("env", "step")}, f"for {first} envs of {second} steps, with resets after flags"),
            ({"axes": ("step", "env")}, f"for {first} steps of {second} envs"),
            *[one_row] * (not scalars),
        )


def tables(tree: Tree, request: LoadOptions) -> list[Table]:
    """One table of all episodes, or one for each env."""
    tree, axes = rings.with_attributes(tree), request.axes
    found = names.assign(tree, request, Questions())
    if not {"obs", "action"} <= found.keys():
        return [Table(tree)]  # which asks for them
    action = roles.first_column(tree, found["action"])
    if len(action.shape) < 2 or not action.shape[0] * action.shape[1]:
        raise ValueError(f"{action.name!r} has the shape {action.shape}, which does not fit axes={axes}.")
    if axes[0] == "episode":
        with asking("The data", tree) as questions:
            table = rings.written(Table(tree), found, request, questions)
        episodes, steps = roles.rows_of(table.tree, found["action"]), action.shape[1]
        flat = views.mapped(table.tree, partial(_flattened, steps=steps))
        return [replace(table, tree=flat, ends=steps * np.arange(1, episodes + 1))]
    axis = axes.index("env")
    whole = views.mapped(tree, lambda column: replace(column, read=cache(lambda *_: views.unpacked(column))))

    def of_env(env: int, column: Column) -> Column:
        if column.shape == (1,):  # a ring's counter
            return replace(column, read=lambda *_: column.read(0, 0))
        if len(column.shape) < 2 or column.shape[axis] != action.shape[axis]:
            raise ValueError(f"{column.name!r} has the shape {column.shape}, which does not fit axes={axes}.")

        def read(start: int, stop: int) -> Array:
            return np.asarray(np.moveaxis(column.read(0, 0), axis, 0)[env, start:stop])

        return Column(column.name, (column.shape[1 - axis], *column.shape[2:]), column.dtype, read)

    return [Table(views.mapped(whole, partial(of_env, env))) for env in range(action.shape[axis])]


def _flattened(column: Column, steps: int) -> Column:
    """A column with one value for each episode stays as it is."""
    if column.shape[1:2] not in ((steps,), (steps + 1,)):
        return column
    episodes, length, *rest = column.shape

    def read(start: int, stop: int) -> Array:
        first = start // length
        rows = column.read(first, -(-stop // length)).reshape(-1, *rest)
        return rows[start % length : stop - first * length]

    return Column(column.name, (episodes * length, *rest), column.dtype, read)
