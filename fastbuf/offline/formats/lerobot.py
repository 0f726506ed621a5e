"""LeRobot 2 and 3: Parquet files with `observation.*`, `action` and `episode_index`, and videos."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf.arrays import Array
from fastbuf.offline import boundaries, views
from fastbuf.offline.columns import Column, Deferred, NestedNames, Tree, column_of, readable, refused
from fastbuf.offline.containers import arrow, folders, video
from fastbuf.offline.formats.source import DatasetTree, one_or_dict
from fastbuf.offline.groups import natural
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

_DONE = (
    "'next.done' counts as terminated, as it does in LeRobot's replay buffer. If it marks time limits, pass "
    "keys={'truncated': 'next.done'}."
)


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    """One Parquet file, or a table of its rows."""
    is_ours = {"episode_index", "frame_index"} <= {*source.keys} and any(map(_is_observation, source.keys))
    return _table(source.tree, request, {}) if is_ours else None


def _is_observation(key: str) -> bool:
    return key.startswith("observation.")


def _table(tree: Tree, request: LoadOptions, left_out: Mapping[str, str]) -> Table:
    roles: dict[str, NestedNames] = {"episode": "episode_index", "step": "frame_index"}
    notes = []
    if "obs" not in request.keys:
        reasons = {key: "text" for key in tree if _is_observation(key) and _is_text(tree[key], key)}
        reasons.update(left_out)
        if parts := [key for key in tree if _is_observation(key) and key not in reasons]:
            roles["obs"] = one_or_dict(parts)
        notes += [
            f"{key!r} is {reason}, and is left out of the observation." for key, reason in reasons.items()
        ]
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
    column = None if "image" in name else readable(node, name)  # which would need the decoder
    return column is not None and column.dtype.kind not in "biuf"


def folder_table(folder: Path, request: LoadOptions) -> Table | None:
    path = folder / "meta" / "info.json"
    info = folders.read_json(path) if path.is_file() else {}
    if "codebase_version" not in info or "features" not in info:
        return None
    tree = dict(_parquet(folder / "data"))
    episode = column_of(tree["episode_index"], "episode_index").whole()
    notes = []
    if len(episode) != info.get("total_frames", len(episode)):
        notes.append(
            f"The dataset declares {info['total_frames']:,} frames, and its files hold {len(episode):,}. Its "
            "download or its recording may be incomplete."
        )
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
    table = _table(tree, request, left_out)
    return replace(table, ends=ends, notes=[*notes, *table.notes], split=request.split)


def _parquet(folder: Path) -> arrow.ArrowTree:
    files = sorted((str(path) for path in folder.rglob("[!.]*.parquet")), key=natural)
    if not files:
        raise ValueError(
            f"{folder} has no Parquet files. Download the whole dataset, or finalize its recording."
        )
    return arrow.parquet(files, files[0])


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
    files = [folder / info["video_path"].format(video_key=key, **place) for place in places]
    return video.frames(key, files, ends, times, info["fps"])
