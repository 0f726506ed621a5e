"""RLDS, as TFDS writes it for Open X-Embodiment and DROID: TFRecord files with an episode in each record."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf.nesting import map_leaves
from fastbuf.offline.columns import Deferred, NestedNames, refused, tree_of
from fastbuf.offline.containers import damaged, folders, tfds, tfrecord
from fastbuf.offline.roles import EXTRA
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

_FEATURES, _INFO = "features.json", "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")
# How the builder of most Open X datasets, and DROID's, describe their reward.
_LAST_IS_A_STEP = "1 on final step"


def is_shard(path: Path) -> bool:
    return ".tfrecord" in path.name.lower() and path.is_file()


def folder_in(folder: Path) -> Path | None:
    """The folder with the dataset's files: this one, or the one for its version."""
    if (folder / _FEATURES).is_file() and (folder / _INFO).is_file():
        return folder
    if any(folder.glob("*.tfrecord-*-of-*")):  # which is then refused for what it lacks
        return folder
    versions = sorted(path.parent.name for path in folder.glob(f"[0-9]*.*.*/{_FEATURES}"))
    if len(versions) > 1:
        raise ValueError(f"{folder} holds the versions {listing(versions)}. Pass the folder of one.")
    return folder / versions[0] if versions else None


class RldsEpisodes:
    """A table for each episode, as often as it is iterated. `only` is one shard to read alone."""

    def __init__(self, folder: Path, request: LoadOptions, only: Path | None = None) -> None:
        if request.episodes is not None:
            raise ValueError(f"{folder} has no group for each episode. Leave out episodes=.")
        if not all((folder / name).is_file() for name in (_FEATURES, _INFO)):
            raise ValueError(
                f"{folder} lacks {_FEATURES} or {_INFO}, which describe its records. Download both."
            )
        features = dict(tfds.leaves(folders.read_json(folder / _FEATURES)))
        self._steps = dict(tfds.leaves(features.pop("steps", {}).get("sequence", {}).get("feature", {})))
        if "is_last" not in self._steps:
            raise ValueError(
                f"{folder} is not RLDS, whose 'steps' have 'is_last'. Read it with tensorflow_datasets."
            )
        self._features, self._request = features, request
        self._shards, self.notes = _shards(folder, request.split, only)
        self._roles: dict[str, NestedNames] = {"done": "is_last"}
        if "is_terminal" not in self._steps and "terminated" not in request.keys:
            self._roles = {"truncated": "is_last"}
        for role, group in (("obs", "observation"), ("action", "action")):
            if role not in request.keys:
                self._choose_parts(role, group)
        for extra in request.extras or ():
            spellings = (extra, *_INSTRUCTIONS) if extra == "task" else (extra,)
            places = (
                group + name for name in spellings for group in ("", "observation/", "episode_metadata/")
            )
            if place := next((place for place in places if place in self._steps or place in features), None):
                self._roles[EXTRA + extra] = place
        is_step = _LAST_IS_A_STEP in self._steps.get("reward", {}).get("description", "")
        self._alignment = request.alignment or ("next_row" if is_step else "final_row")

    def _choose_parts(self, role: str, group: str) -> None:
        parts = {name: feature for name, feature in self._steps.items() if name.startswith(f"{group}/")}
        kept = [name for name, one in parts.items() if tfds.is_readable(one) and not tfds.is_text(one)]
        if kept and len(kept) < len(parts):
            self._roles[role] = map_leaves(str, tree_of({name: name for name in kept})[group])
            others = listing([name for name in parts if name not in kept])
            self.notes.append(f"{others} is text or of varying size, and is left out of the {group}.")

    def __len__(self) -> int:
        return sum(self._shards.values())

    def __iter__(self) -> Iterator[Table]:
        for path, declared in self._shards.items():
            count = 0
            for example in tfrecord.examples(path):
                count += 1
                if any(example.get("invalid", ())):
                    self.notes.append("Episodes that are marked 'invalid' are left out.")
                elif example.get("steps/is_last"):
                    yield self._table(example)
            if count != declared:
                raise ValueError(damaged(str(path), f"it has {count:,} of {declared:,} episodes"))

    def _table(self, example: Mapping[str, Sequence[Any]]) -> Table:
        rows = len(example["steps/is_last"])

        def node(name: str, feature: tfds.Feature, is_step: bool) -> Deferred:
            if not tfds.is_readable(feature):
                return refused(f"{name!r} is of a kind that only tensorflow_datasets reads. Leave it out.")
            values = example.get(f"steps/{name}" if is_step else name, ())
            return Deferred(cache(partial(tfds.column, name, feature, values, rows if is_step else 1)))

        named = {name: node(name, feature, False) for name, feature in self._features.items()}
        known = [*named, "is_first", "discount"]  # which is 1 on a terminal step in most datasets
        named |= {name: node(name, feature, True) for name, feature in self._steps.items()}
        ends, split = np.array([rows]), self._request.split
        return Table(tree_of(named), "RLDS", self._roles, known, ends, alignment=self._alignment, split=split)


def _shards(folder: Path, split: str | None, only: Path | None) -> tuple[dict[Path, int], list[str]]:
    """The files that are there, with the episodes that each should have, and notes for the report."""
    info = folders.read_json(folder / _INFO)
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise ValueError(f"{folder} is stored as {info['fileFormat']}. Write it with file_format='tfrecord'.")
    splits = {one["name"]: one for one in info.get("splits", ())}
    if split is not None and split not in splits:
        raise ValueError(f"The data has no split {split!r}. Pass one of {listing(list(splits))}.")
    declared = {}
    for name, one in splits.items() if split is None else [(split, splits[split])]:
        lengths = one.get("shardLengths", ())
        parts = {"DATASET": info.get("name"), "SPLIT": name, "FILEFORMAT": "tfrecord"}
        count = f"{len(lengths):05}"
        for number, length in enumerate(lengths):
            index = str(number).zfill(len(count))
            parts |= {"SHARD_INDEX": index, "NUM_SHARDS": count, "SHARD_X_OF_Y": f"{index}-of-{count}"}
            file = one.get("filepathTemplate", _TEMPLATE).format_map(defaultdict(str, parts))
            declared[folder / file] = int(length)
    found = {path: n for path, n in declared.items() if path.is_file() and only in (None, path)}
    if not found:
        raise ValueError(
            f"{only or folder} holds none of the files that {_INFO} lists, such as "
            f"{listing([path.name for path in declared], 1)}. Download them under those names."
        )
    notes = []
    if only is None and len(found) < len(declared):
        notes.append(f"Only {len(found):,} of the dataset's {len(declared):,} files are there.")
    if only is None and split is None and len(splits) > 1:
        notes.append(f"The splits {listing(list(splits))} are loaded together. split= chooses one.")
    return found, notes
