"""ALOHA and ACT: an HDF5 file for each episode, with `observations/{qpos, qvel, images}` and `action`."""

from functools import cache, partial
from typing import Any

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline.columns import Column, Deferred, NestedNames, column_of
from fastbuf.offline.containers import hdf5, images
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.names import role_of
from fastbuf.offline.steps import LoadOptions, Table

_BOUNDARIES = {"terminated", "truncated", "done", "start", "episode", "ends", "lengths", "next_obs"}


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    observed, action = source.group("observations"), source.column("action")
    if not (observed and action and action.shape):
        return None
    cameras = observed.group("images")
    has_attribute = {"sim", "compress"} & hdf5.attributes(source.tree).keys()
    has_names = cameras and observed.has("qvel") and not _BOUNDARIES & {*map(role_of, source.keys)}
    if not (request.format or (observed.has("qpos") and (has_attribute or has_names))):
        return None
    parts = dict(observed.tree)
    if cameras:
        home = f"{source.name('observations')}/{observed.name('images')}"
        parts[observed.name("images")] = {
            key: Deferred(cache(partial(_camera, node, f"{home}/{key}")))
            for key, node in cameras.tree.items()
        }
    roles: dict[str, NestedNames] = {}
    if base := source.name("base_action"):  # Mobile ALOHA's wheels
        roles["action"] = {action.name: action.name, base: base}
    return Table(
        {**source.tree, source.name("observations"): parts}, "ALOHA", roles, ends=np.array([action.rows])
    )


def _camera(node: object, name: str) -> Column:
    """An image has several axes, so a row of bytes is a JPEG, with zeros after it."""
    column = column_of(node, name)
    is_encoded = (column.dtype.kind, len(column.shape)) in (("u", 2), ("O", 1), ("S", 1))
    return images.decoded(column, _as_recorded) if is_encoded and column.rows else column


def _as_recorded(image: Any) -> Array:
    """OpenCV encoded the array as if it were BGR, so only its order gives that array back."""
    return np.asarray(image.convert("RGB"))[..., ::-1]
