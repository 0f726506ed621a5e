"""Recognise each library's layout, and say what its columns mean. `table.py` does the rest."""

from collections.abc import Callable
from pathlib import Path

from fastbuf._util.options import brief
from fastbuf.nesting import leaves_of
from fastbuf.offline import axes, names
from fastbuf.offline.columns import Tree, contents, find
from fastbuf.offline.formats import aloha, dreamer, flat, grouped, lerobot, minari, ogbench, torchrl
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table
from fastbuf.report import listing

# By the names that `format=` takes, in the order in which they are tried. Each gives None for another layout.
_OF_GROUPS: dict[str, Callable[[DatasetTree, LoadOptions], list[Table] | None]] = {
    "robomimic libero isaaclab": grouped.robomimic,
    "maniskill": grouped.maniskill,
    "minari": minari.tables,
    "d3rlpy": grouped.d3rlpy,
    "d4rl": grouped.numbered,
}
_OF_COLUMNS: dict[str, Callable[[DatasetTree, LoadOptions], Table | None]] = {
    "tianshou": flat.tianshou,
    "diffusionpolicy": flat.diffusion_policy,
    "imitation": flat.imitation,
    "aloha": aloha.table,
    "torchrl": torchrl.table,
    "lerobot": lerobot.table,
    "ogbench": ogbench.table,
    "dreamer drq dreamerv3": dreamer.table,
    "tdmpc2": flat.tdmpc2,
}
_NAMES = sorted(" ".join([*_OF_GROUPS, *_OF_COLUMNS, "rlds stablebaselines3"]).split())


def read_name(name: object) -> str:
    name = "stablebaselines3" if isinstance(name, str) and name.lower() == "sb3" else name
    if not isinstance(name, str) or names.plain(name) not in _NAMES:
        raise ValueError(
            f"format must be one of {listing(_NAMES, len(_NAMES))}, but got {brief(name)}. The type of a "
            "file needs no option."
        )
    return names.plain(name)


def _may_be(formats: str, request: LoadOptions) -> bool:
    return request.format is None or request.format in formats.split()


def tables(mapping: Tree, request: LoadOptions) -> list[Table]:
    """The tables of the first format that fits, or else the tree as it is."""
    source = DatasetTree(mapping, request.episodes)
    if len(request.axes) > 1 and _may_be("d4rl", request):
        return axes.tables(source.tree, request)
    # Keys that lead from the root into one group ask for just that group.
    given = [name for name in leaves_of(request.keys) if name]
    from_root = request.episodes is None and any(find(source.tree, name) is not None for name in given)
    for formats, recognise in () if from_root else _OF_GROUPS.items():
        if _may_be(formats, request) and (runs := recognise(source, request)):
            return runs
    for formats, recognise_flat in _OF_COLUMNS.items():
        if _may_be(formats, request) and (table := recognise_flat(source, request)):
            return [table]
    if not _may_be("d4rl", request):
        raise ValueError(
            f"The data is not laid out as format={request.format!r} has it. Leave that out, and name the "
            f"columns with keys=. {contents(source.tree)}"
        )
    return [Table(source.tree)]


def folder_table(folder: Path, request: LoadOptions) -> Table | None:
    """The table of a format that spreads over a folder, or None if none fits."""
    minari.check_folder(folder)
    return lerobot.folder_table(folder, request) or torchrl.folder_table(folder, request)
