"""Find LeRobot's columns for the parts of an env's observation space."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fastbuf.arrays import squeezed
from fastbuf.fields import Field, Spec
from fastbuf.nesting import leaves_of
from fastbuf.offline.columns import Column, Deferred, Tree, column_of
from fastbuf.offline.questions import NAME
from fastbuf.report import listing

# What LeRobot's own envs call the parts that it records under other names.
_ALIASES = {"pixels": "image", "agent_pos": "state"}


def names_for(spec: Spec, tree: Tree, parts: Sequence[str], cameras: Collection[str]) -> Any:
    """As `keys=` would give them. `parts` are the dataset's observations."""

    def named(part: Spec, path: tuple[str, ...]) -> Any:
        if isinstance(part, dict):
            found = {key: named(inner, (*path, str(key))) for key, inner in part.items()}
            return {
                k: n for k, n in found.items() if n is not NAME or getattr(part[k], "default", None) is None
            }
        if isinstance(part, tuple):
            return (NAME,) * len(part)
        if not path:  # one array, which only its shape identifies
            is_image = len(part.shape) == 3 and bool(cameras)
            fitting = [name for name in parts if (name in cameras) == is_image]
            if not is_image:
                shape = squeezed(part.shape)
                fitting = [n for n in fitting if squeezed(column_of(tree[n], n).shape[1:]) == shape]
            return fitting[0] if len(fitting) == 1 else NAME
        dotted, inside = ".".join(path), ".".join(path[path[0] == "pixels" :])
        spellings = (
            dotted,
            f"observation.{dotted}",
            f"observation.{_ALIASES.get(dotted)}",
            f"observation.images.{inside}",
        )
        return next((name for name in spellings if name in parts), NAME)

    found = named(spec, ())
    if any(name is NAME for name in leaves_of(found)):
        raise ValueError(
            f"Not every part of observation_space has a column. Pass keys={{'obs': {found}}}, with each NAME "
            f"one of {listing(list(parts))}, or a list of them to join."
        )
    return found


def as_declared(tree: Tree, spec: Spec, names: object, cameras: Collection[str], is_told: bool) -> Tree:
    """The tree with channels first in those cameras whose space has them so."""
    if isinstance(spec, dict) and isinstance(names, dict):
        for key in spec.keys() & names.keys():
            tree = as_declared(tree, spec[key], names[key], cameras, is_told)
    elif isinstance(spec, Field) and isinstance(names, str) and names in cameras:
        return {**tree, names: Deferred(cache(partial(_camera, tree[names], names, spec, is_told)))}
    return tree


def _camera(node: object, name: str, field: Field, is_told: bool) -> Column:
    column = column_of(node, name)
    if column.dtype == np.uint8 and field.dtype.kind == "f" and not is_told:
        raise ValueError(
            f"{name!r} holds bytes from 0 to 255, and its space holds floats, whose scale is not known. "
            "Declare it as uint8 and scale each batch. To store them as floats, name it with keys=."
        )
    shape = column.shape[1:]
    if len(shape) != 3 or field.shape == shape or field.shape != (shape[2], *shape[:2]):
        return column
    return replace(
        column, shape=(column.rows, *field.shape), read=lambda a, b: np.moveaxis(column.read(a, b), 3, 1)
    )
