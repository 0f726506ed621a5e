"""LeRobot 2 and 3: Parquet files with `observation.*`, `action` and `episode_index`, and videos."""

import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf.arrays import Array
from fastbuf.nesting import leaves_of
from fastbuf.offline import boundaries, text, views
from fastbuf.offline.columns import Column, Deferred, NestedNames, Tree, column_of, readable, refused
from fastbuf.offline.containers import arrow, files, folders, video
from fastbuf.offline.formats import spaces
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.names import role_of
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

_DONE = (
    "'next.done' counts as terminated, as it does in LeRobot's replay buffer. If it marks time limits, pass "
    "keys={'truncated': 'next.done'}."
)


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    """One Parquet file, or a table of its rows."""
    is_ours = {"episode_index", "frame_index"} <= {*source.keys}
    cameras = source.given.images if isinstance(source.given, arrow.ArrowTree) else ()
    if not is_ours or not (request.format or cameras or any(map(_is_observation, source.keys))):
        return None
    return _table(source.tree, request, cameras, {})


def _is_observation(key: str) -> bool:
    return key.startswith("observation.")


def _observations(tree: Tree, cameras: Collection[str]) -> list[str]:
    """Datasets for openpi and others have plain names, such as `state` and `image`."""
    has_prefix = any(_is_observation(key) and key not in cameras for key in tree)
    return [
        key
        for key in tree
        if _is_observation(key)
        or (key in cameras and not key.startswith("next"))
        or (not has_prefix and role_of(key) == "obs")
    ]


def _table(tree: Tree, request: LoadOptions, cameras: Collection[str], left_out: Mapping[str, str]) -> Table:
    roles: dict[str, NestedNames] = {"episode": "episode_index"}
    if "frame_index" in tree:
        roles["step"] = "frame_index"
    notes, parts = [], _observations(tree, cameras)
    if "obs" not in request.keys and request.obs is not None:
        roles["obs"] = spaces.names_for(request.obs, tree, parts, cameras)
    elif "obs" not in request.keys:
        reasons = {key: "text" for key in parts if key not in cameras and _is_text(tree[key], key)}
        reasons.update(left_out)
        if parts := [key for key in parts if key not in reasons]:
            roles["obs"] = one_or_dict(parts)
        notes += [
            f"{key!r} is {reason}, and is left out of the observation." for key, reason in reasons.items()
        ]
    if request.obs is not None:
        given = request.keys.get("obs", roles.get("obs"))
        tree = spaces.as_declared(tree, request.obs, given, cameras, "obs" in request.keys)
    if "action" not in tree and (parts := [key for key in tree if key.startswith(("action.", "actions."))]):
        roles["action"] = one_or_dict(parts)
    if "next.truncated" in tree:
        roles["truncated"] = "next.truncated"
    elif "next.success" in tree and not request.keys.get("truncated"):
        roles["terminated"] = "next.success"
    elif "next.done" in tree and not request.keys.keys() & {"terminated", "truncated", "done"}:
        roles["terminated"] = "next.done"
        notes.append(_DONE)
    return Table(tree, "LeRobot", roles, ["timestamp", "index"], notes=notes)


def _is_text(node: object, name: str) -> bool:
    column = readable(node, name)
    return column is not None and text.is_text(column)


def folder_table(folder: Path, request: LoadOptions) -> Table | None:
    path = folder / "meta" / "info.json"
    info = folders.read_json(path) if path.is_file() else {}
    if "codebase_version" not in info or "features" not in info:
        return None
    data = _parquet(folder / "data")
    tree = dict(data)
    if "episode_index" not in tree:
        raise ValueError(f"The files in {folder / 'data'} have no column 'episode_index'. Write them again.")
    episode = column_of(tree["episode_index"], "episode_index").whole()
    if "frame_index" in tree:
        frame = column_of(tree["frame_index"], "frame_index").whole()
    else:
        firsts = np.roll(boundaries.changes(episode), 1)
        frame = np.arange(len(episode)) - np.flatnonzero(firsts)[np.cumsum(firsts) - 1]
    _check_once(folder, episode, frame)
    notes = []
    if len(episode) != info.get("total_frames", len(episode)):
        notes.append(
            f"The dataset declares {info['total_frames']:,} frames, and its files hold {len(episode):,}. Its "
            "download or its recording may be incomplete."
        )
    times = frame / info.get("fps", 1)
    if "timestamp" in tree:
        times = column_of(tree["timestamp"], "timestamp").whole().astype(np.float64)
    if request.split is not None:
        chosen = _of_split(info.get("splits") or {}, request.split, episode)
        spans = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist()
        tree = dict(views.mapped(tree, partial(views.sliced, spans=spans)))
        episode, times = episode[chosen], times[chosen]
    ends = np.flatnonzero(boundaries.changes(episode)) + 1
    left_out = {}
    for key, feature in info["features"].items():
        if feature["dtype"] != "video":
            continue
        tree[key] = Deferred(cache(partial(_video, folder, info, key, episode[ends - 1], ends, times)))
        details = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        if details.get("is_depth_map") or details.get("video.is_depth_map"):
            left_out[key] = "a quantized depth video"
            tree[key] = refused(f"{key!r} is {left_out[key]}, which only LeRobot decodes. Leave it out.")
    if "task_index" in tree and "task" in {*(request.extras or ()), *leaves_of(request.keys)} - tree.keys():
        tree["task"] = Deferred(cache(partial(_tasks, folder / "meta", tree["task_index"])))
    cameras = [
        key for key, one in info["features"].items() if one["dtype"] in ("image", "video") and key in tree
    ]
    table = _table(tree, request, [*cameras, *data.images], left_out)
    return replace(table, ends=ends, notes=[*notes, *table.notes], split=request.split)


def _check_once(folder: Path, episode: Array, frame: Array) -> None:
    order = np.lexsort((frame, episode))
    if (twice := order[1:][(np.diff(episode[order]) == 0) & (np.diff(frame[order]) == 0)]).size:
        raise ValueError(
            f"Frame {frame[twice[0]]} of episode {episode[twice[0]]} is in {folder / 'data'} more than once. "
            "Remove the copy of its file."
        )


def _tasks(meta: Path, indices: object) -> Column:
    """Version 2 lists the tasks as JSON Lines. Version 3 has them as the index of a DataFrame."""
    paths = [path for path in (meta / "tasks.parquet", meta / "tasks.jsonl") if path.is_file()]
    if not paths:
        raise ValueError(f"{meta} has no list of tasks. Download it, or load the extra 'task_index'.")
    with ExitStack() as stack:
        listed = files.open_file(str(paths[0]), str(paths[0]), stack)
        names = ("task_index", "task" if "task" in listed else "__index_level_0__")
        texts = dict(
            zip(*(column_of(listed.get(name), name).whole().tolist() for name in names), strict=True)
        )
    column = column_of(indices, "task_index")

    def read(start: int, stop: int) -> Array:
        try:
            return np.array([texts[index] for index in column.read(start, stop).reshape(-1).tolist()], object)
        except KeyError as error:
            raise ValueError(f"{paths[0]} lacks the task {error}. Download it again.") from None

    return Column("task", (column.rows,), np.dtype(object), read)


def _parquet(folder: Path) -> arrow.ArrowTree:
    paths = [str(path) for path in folders.files_in(folder, (".parquet",))]
    if not paths:
        raise ValueError(
            f"{folder} has no Parquet files. Download the whole dataset, or finalize its recording."
        )
    return arrow.parquet(paths, paths[0])


def _of_split(splits: Mapping[str, str], split: str, episode: Array) -> Array:
    """A bool for each row. A split is a range of episodes, as "0:50"."""
    if not (bounds := re.fullmatch(r"(\d+):(\d+)", splits.get(split, ""))):
        raise ValueError(f"The data has no split {split!r}. Pass one of {listing(list(splits))}.")
    chosen = (episode >= int(bounds[1])) & (episode < int(bounds[2]))
    if not chosen.any():
        raise ValueError(
            f"The files hold none of the episodes {bounds[0]} of the split {split!r}. Download them."
        )
    return np.asarray(chosen)


def _video(
    folder: Path, info: Mapping[str, Any], key: str, episodes: Array, ends: Array, times: Array
) -> Column:
    """Version 2 has a file for each episode. Version 3 says where in which file each starts."""
    if "episode_chunk" in info["video_path"]:
        places = [{"episode_chunk": n // info["chunks_size"], "episode_index": n} for n in episodes.tolist()]
    else:
        meta = _parquet(folder / "meta" / "episodes")
        listed = column_of(meta["episode_index"], "episode_index").whole()
        names = [f"videos/{key}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
        chunk, file, start = (column_of(meta[name], name).whole() for name in names)
        row_of = {number: row for row, number in enumerate(listed.tolist())}
        if absent := {*episodes.tolist()} - row_of.keys():
            raise ValueError(f"{folder}/meta/episodes lacks episode {min(absent)}. Download it again.")
        rows = [row_of[number] for number in episodes.tolist()]
        places = [{"chunk_index": int(chunk[row]), "file_index": int(file[row])} for row in rows]
        times = times + np.repeat(start[rows], np.diff(ends, prepend=0))
    paths = [folder / info["video_path"].format(video_key=key, **place) for place in places]
    return video.frames(key, paths, ends, times, info["fps"])
