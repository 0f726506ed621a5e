"""The checkpoint folder. Each save has a subfolder, and counts only once `latest.json` names it."""

import json
import re
import secrets
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

from fastbuf._util.options import brief
from fastbuf.checkpoint.atomic import replacing
from fastbuf.errors import CheckpointError

FORMAT = 1
LATEST = "latest.json"
OPTIONS = "options.npz"  # an empty buffer with the fields and options
_SAVE = re.compile(r"save-[0-9a-f]{16}")


def read_folder(checkpoint_dir: "str | PathLike[str]") -> Path:
    """The absolute path. A file is refused now, since the first save may be hours away."""
    if not isinstance(checkpoint_dir, str | PathLike):
        raise TypeError(f"checkpoint_dir must be the path of a folder, but got {brief(checkpoint_dir)}")
    folder = Path(checkpoint_dir).resolve()
    if folder.is_file():
        raise NotADirectoryError(f"checkpoint_dir must be a folder, but {folder} is a file.")
    return folder


def write_notes(path: Path, notes: dict[str, Any]) -> None:
    with replacing(str(path)) as file:
        file.write(json.dumps({"format": FORMAT, **notes}).encode())


def read_notes(path: Path, *names: str, **defaults: Any) -> dict[str, Any]:
    """Raises `CheckpointError` unless the file is JSON of this format, with all the `names`."""
    try:
        notes = json.loads(path.read_bytes())
        version = notes["format"]
        if version == FORMAT:
            return {name: notes[name] for name in names} | {n: notes.get(n, d) for n, d in defaults.items()}
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged ({error!r}). Load a copy of the folder.") from None
    raise CheckpointError(f"{path} has format {version!r}, but this fastbuf reads {FORMAT}. Upgrade it.")


def latest(folder: Path | None) -> Path | None:
    """The subfolder of the last complete save, if there is one."""
    if folder is None or not (folder / LATEST).exists():
        return None
    name = read_notes(folder / LATEST, "save")["save"]
    if not _SAVE.fullmatch(str(name)):
        raise CheckpointError(
            f"{folder / LATEST} is damaged: {name!r} names no save. Load a copy of the folder."
        )
    return folder / str(name)


def begin(folder: Path) -> Path:
    save = folder / f"save-{secrets.token_hex(8)}"
    save.mkdir(parents=True)
    return save


def commit(save: Path, notes: dict[str, Any]) -> None:
    write_notes(save.parent / LATEST, {"save": save.name, **notes})


def tidy(folder: Path) -> None:
    """Remove the saves that were replaced or never finished."""
    kept = latest(folder)
    for path in folder.iterdir():
        if _SAVE.fullmatch(path.name) and path != kept:
            shutil.rmtree(path, ignore_errors=True)
