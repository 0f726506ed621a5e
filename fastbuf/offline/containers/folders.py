"""Folders: those that are one tree of arrays, and those that hold several files of data."""

import json
import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf.fields import MAX_DEPTH
from fastbuf.offline.columns import Column, Deferred, Tree, column_of
from fastbuf.offline.containers import damaged, reading, zarr
from fastbuf.offline.groups import natural
from fastbuf.report import listing

_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf", ".parquet", ".pq", ".arrow", ".feather", ".zarr", ".zarr.zip")
_LOGS = (".csv", ".tsv", ".jsonl", ".ndjson")
_PACKED = re.compile(r"(.+?)(?=\.)(\.\d+)?(\.(gz|bz2|xz|zst|zip))?", re.IGNORECASE)
_HIDDEN = (".", "__MACOSX")
_TENSORDICT = "meta.json"


def read_json(path: Path) -> dict[str, Any]:
    with reading(str(path)):
        return dict(json.loads(path.read_bytes()))


def _entries(folder: Path) -> list[Path]:
    """A folder's entries in numeric order, without what macOS, git and download caches leave behind."""
    names = (name for name in os.listdir(folder) if not name.startswith(_HIDDEN))
    return [folder / name for name in sorted(names, key=natural)]


def as_tree(folder: Path) -> Tree | None:
    """A zarr store, a memory-mapped TensorDict, or an .npy file for each column."""
    if any((folder / marker).is_file() for marker in zarr.MARKERS):
        return zarr.open_folder(folder)
    if is_tensordict(folder):
        return tensordict(folder)
    entries = _entries(folder)
    if any(map(_is_data, entries)):
        return None
    arrays = [path for path in entries if path.suffix.lower() == ".npy"]
    return {path.stem: Deferred(partial(_npy, path)) for path in arrays} or None


def _npy(path: Path) -> Column:
    try:
        return column_of(np.load(path, mmap_mode="r"), path.stem)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{damaged(str(path), error)} Pickled objects in it are never loaded.") from None


def is_tensordict(folder: Path) -> bool:
    return (folder / _TENSORDICT).is_file() and "_type" in read_json(folder / _TENSORDICT)


class _TensorDict(dict[str, object]):
    names: list[str | None] | None = None  # of the batch axes


def tensordict(folder: Path, depth: int = 0) -> Tree:
    """What `TensorDict.memmap` writes. Its own reader would unpickle the entries that are no tensors."""
    found, entries = _TensorDict(), read_json(folder / _TENSORDICT)
    found.names = entries.get("_names")
    for key, entry in entries.items():
        if isinstance(entry, dict) and "dtype" in entry:
            found[key] = Deferred(partial(_memmap, folder / f"{key}.memmap", entry))
        elif isinstance(entry, dict) and (folder / key / _TENSORDICT).is_file() and depth < MAX_DEPTH:
            found[key] = tensordict(folder / key, depth + 1) or None
    return found


def _memmap(path: Path, entry: dict[str, Any]) -> Column:
    dtype, shape = entry["dtype"].removeprefix("torch."), tuple(entry["shape"])
    if entry.get("is_nested") or dtype not in np.sctypeDict:
        raise ValueError(f"NumPy cannot map {path}. Pass tensordict.TensorDict.load_memmap(folder).")
    if not math.prod(shape):
        return column_of(np.empty(shape, dtype), path.stem)
    with reading(str(path)):
        return column_of(np.memmap(path, dtype, "r", shape=shape), path.stem)


def _is_data(path: Path, suffixes: tuple[str, ...] = _SUFFIXES) -> bool:
    return path.name.lower().endswith(suffixes)


def data_files(folder: Path) -> tuple[list[Path], list[str], list[str]]:
    """The sources in a folder, in numeric order, the names that are none, and notes for the report.

    Subfolders count only if the folder has no data of its own. Text logs count only if there is nothing else,
    since a run's metrics often lie beside its data.
    """
    entries = _entries(folder)
    for suffixes, also in ((_SUFFIXES, (".npy", ".memmap", "dataset_info.json", *zarr.MARKERS)), (_LOGS, ())):
        found = [path for path in entries if _is_data(path, suffixes)]
        notes = _note_held_out(found)
        _check_packed(found, entries)
        if not found:
            found = [path for path in entries if path.is_dir() and files_in(path, (*suffixes, *also))]
            together = f"The subfolders {listing([path.name for path in found], 5)} are loaded together."
            notes = [together] * (len(found) > 1)
        if found:
            return found, [path.name for path in sorted({*entries} - {*found})], notes
    holds = f"It has {listing([path.name for path in entries], 5)}" if entries else "It is empty"
    raise ValueError(
        f"{folder} is a folder without {', '.join(_SUFFIXES + _LOGS)} or .npy files. {holds}. Pass a list of "
        "files that have other names. Pickles and .pt files are never opened: pass a generator that "
        "loads them."
    )


def _check_packed(found: list[Path], entries: list[Path]) -> None:
    """Logs that were compressed or rotated are data too, unless they lie unpacked beside it."""
    kinds, names = tuple({path.suffix.lower() for path in found}), {path.name for path in found}
    for path in entries:
        packed = _PACKED.fullmatch(path.name)
        if packed and packed[1].lower().endswith(kinds) and (packed[2] or not {path.name, packed[1]} & names):
            raise ValueError(
                f"{path} is compressed or rotated, and would be left out. Unpack it, and pass a list of the "
                "files that you want, oldest first."
            )


def _note_held_out(paths: list[Path]) -> list[str]:
    held_out = {"val", "valid", "validation", "test", "eval"}
    names = [path.name for path in paths if held_out & {*re.split("[^a-z]", path.name.lower())}]
    note = f"The name {listing(names, 3)} suggests held-out data, but it is loaded with the rest."
    return [note] if 0 < len(names) < len(paths) else []


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """At any depth and in numeric order, except in hidden folders such as `.ipynb_checkpoints`."""
    found = []
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith(_HIDDEN)]
        visible = (name for name in names if name in zarr.MARKERS or not name.startswith(_HIDDEN))
        found += [Path(parent, name) for name in visible if name.lower().endswith(suffixes)]
    return sorted(found, key=lambda path: natural(str(path)))
