"""Minari: its HDF5 file, `episode_i/{observations, actions, ...}`, or a `MinariDataset` through its API."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf.fields import Spec, read_spec
from fastbuf.nesting import leaves_of, map_leaves
from fastbuf.offline import groups
from fastbuf.offline.columns import TUPLE_PART, Column, children, find, is_hdf5
from fastbuf.offline.containers import folders, images
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_NAME = "Minari"
_JPEG = [0xFF, 0xD8, 0xFF, 0xE0, 0, 16, *b"JFIF"]


def tables(source: DatasetTree, request: LoadOptions) -> list[Table] | None:
    paths = source.episodes("episode")
    first = children(find(source.tree, paths[0])) if paths else None
    names = ("observations", "terminations", "truncations")
    if not paths or not (request.format or DatasetTree(first or {}).has(*names)):
        return None
    episodes, declared = groups.in_groups(source.tree, paths, request), _declared_images(source.tree)

    def column(label: str, name: str) -> Column | None:
        found = episodes.column(label, name)
        return images.decoded(found) if found and _holds_jpegs(found, declared) else found

    return groups.tables(
        replace(episodes, column=column), Table({}, _NAME, known=["infos"]), request, final_obs=True
    )


def _declared_images(root: Any) -> set[str] | None:
    """The columns with several axes in the spaces of `metadata.json`, if that lies beside the file."""
    path = Path(root.file.filename).with_name("metadata.json") if is_hdf5(root) else None
    if path is None or not os.path.isfile(path):
        return None

    def inside(space: dict[str, Any], name: str) -> Iterator[str]:
        parts = space.get("subspaces", {})
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from inside(part, f"{name}/{TUPLE_PART.format(key) if isinstance(key, int) else key}")
        if len(space.get("shape", ())) > 1:
            yield name

    metadata = folders.read_json(path)
    spaces = {
        f"{role}s": json.loads(metadata.get(f"{role}_space", "{}")) for role in ("observation", "action")
    }
    return {found for name, space in spaces.items() for found in inside(space, name)}


def _holds_jpegs(column: Column, declared: set[str] | None) -> bool:
    """Minari stores each JPEG as a row of bytes. Unless their lengths differ, that looks like a vector."""
    if column.dtype == object:
        return bool(column.shape and column.rows) and isinstance(column.read(0, 1)[0], np.ndarray)
    if column.dtype != np.uint8 or len(column.shape) != 2 or not column.rows:
        return False
    if declared is None and column.read(0, 1)[0, : len(_JPEG)].tolist() == _JPEG:
        raise ValueError(
            f"{column.name!r} may hold JPEG images. Pass the file's path, with the dataset's metadata.json "
            "beside it."
        )
    return column.name in (declared or ())


def check_folder(folder: Path) -> None:
    """Minari's Arrow files hold flattened values, which only its spaces give a shape."""
    path = folder / "metadata.json"
    metadata = folders.read_json(path) if path.is_file() and (folder / "0").is_dir() else {}
    if "observation_space" in metadata and metadata.get("data_format", "hdf5") != "hdf5":
        raise ValueError(
            f"{folder} is a Minari dataset in the format {metadata['data_format']!r}. Pass "
            f"minari.MinariDataset({str(folder)!r})."
        )


def is_dataset(source: object) -> bool:
    return hasattr(source, "iterate_episodes") and hasattr(source, "total_steps")


def with_spaces(dataset: Any, request: LoadOptions) -> LoadOptions:
    if request.alignment not in (None, "next_row") or request.has_time_limit or request.episodes:
        raise ValueError(
            "A Minari dataset knows its episodes. Leave out alignment=, max_episode_steps= and episodes=."
        )
    if not len(dataset):
        raise ValueError(f"There are no episodes in the Minari dataset {dataset.id}. Check its filter.")
    return replace(
        request,
        obs=request.obs or _declared(dataset.observation_space, "obs", request),
        action=request.action or _declared(dataset.action_space, "action", request),
    )


def _declared(space: object, role: str, request: LoadOptions) -> "Spec | None":
    if role in request.keys:
        return None
    try:
        return read_spec(space, role)
    except ValueError as error:
        group = "observations" if role == "obs" else "actions"
        raise ValueError(
            f"{error} Or load only some parts, as in keys={{{role!r}: {{'image': '{group}/image'}}}}."
        ) from None


def episode_table(episode: Any, request: LoadOptions) -> Table:
    """One of `iterate_episodes()`, which decodes images and honours filters."""
    steps = len(episode.rewards)

    def of_steps(info: Any) -> Any:  # the first of T + 1 came from the reset
        return info[1:] if getattr(info, "shape", ())[:1] == (steps + 1,) else info

    tree = {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": episode.truncations,
    }
    if len(next(leaves_of(episode.observations))) != steps:
        tree["observations"] = map_leaves(lambda obs: obs[:-1], episode.observations)
        tree["next_observations"] = map_leaves(lambda obs: obs[1:], episode.observations)
    elif not request.alignment:
        raise ValueError(groups.lacks_final_obs(f"episode_{episode.id}", steps))
    if episode.infos:
        tree["infos"] = map_leaves(of_steps, episode.infos)
    return Table(tree, _NAME, known=["infos"], ends=np.array([steps]))
