"""Recognise each library's layout, and say what its columns mean. `table.py` does the rest."""

from pathlib import Path

from fastbuf.nesting import leaves_of
from fastbuf.offline.columns import Tree, find
from fastbuf.offline.formats import dreamer, flat, grouped, lerobot, minari, ogbench, torchrl
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

# In the order in which they are tried. Each returns None for another layout.
_OF_GROUPS = (grouped.robomimic, grouped.maniskill, minari.tables, grouped.d3rlpy, grouped.numbered)
_OF_COLUMNS = (
    flat.tianshou,
    flat.diffusion_policy,
    flat.imitation,
    torchrl.table,
    lerobot.table,
    ogbench.table,
    dreamer.table,
    flat.tdmpc2,
)


def tables(mapping: Tree, request: LoadOptions) -> list[Table]:
    """The tables of the first format that fits, or else the tree as it is."""
    source = DatasetTree(mapping, request.episodes)
    # Keys that lead from the root into one group ask for just that group.
    given = [name for name in leaves_of(request.keys) if name]
    from_root = request.episodes is None and any(find(source.tree, name) is not None for name in given)
    for recognise in () if from_root else _OF_GROUPS:
        if runs := recognise(source, request):
            return runs
    for recognise_flat in _OF_COLUMNS:
        if table := recognise_flat(source, request):
            return [table]
    return [Table(source.tree)]


def folder_table(folder: Path, request: LoadOptions) -> Table | None:
    """The table of a format that spreads over a folder, or None if none fits."""
    minari.check_folder(folder)
    return lerobot.folder_table(folder, request) or torchrl.folder_table(folder, request)
