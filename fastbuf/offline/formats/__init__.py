"""Each module here recognises one layout, and says what its columns mean. `table.py` does the rest."""

from pathlib import Path

from fastbuf.nesting import leaves_of
from fastbuf.offline.columns import Tree, find
from fastbuf.offline.formats import (
    d3rlpy,
    diffusion_policy,
    dreamer,
    imitation,
    lerobot,
    maniskill,
    minari,
    numbered,
    ogbench,
    robomimic,
    tdmpc2,
    tianshou,
    torchrl,
)
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_OF_GROUPS = (robomimic, maniskill, minari, d3rlpy, numbered)
_OF_COLUMNS = (tianshou, diffusion_policy, imitation, torchrl, lerobot, ogbench, dreamer, tdmpc2)


def tables(mapping: Tree, request: LoadOptions) -> list[Table]:
    """The tables of the first format that fits, or else the tree as it is."""
    source = DatasetTree(mapping, request.episodes)
    # Keys that lead from the root into one group ask for just that group.
    given = [name for name in leaves_of(request.keys) if name]
    from_root = request.episodes is None and any(find(source.tree, name) is not None for name in given)
    for grouped in () if from_root else _OF_GROUPS:
        if runs := grouped.tables(source, request):
            return list(runs)
    for flat in _OF_COLUMNS:
        if table := flat.table(source, request):
            return [table]
    return [Table(source.tree)]


def folder_table(folder: Path, request: LoadOptions) -> Table | None:
    """The same for the formats that spread over a folder."""
    minari.check_folder(folder)
    return lerobot.folder_table(folder, request) or torchrl.folder_table(folder, request)
