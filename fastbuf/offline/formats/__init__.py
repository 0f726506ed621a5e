"""Each module here recognises one layout, and says what its columns mean. `table.py` does the rest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastbuf.nesting import leaves_of
from fastbuf.offline.columns import find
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


def tables(mapping: Mapping[Any, Any], request: LoadOptions) -> list[Table]:
    """The tables of the first format that fits, or else the tree as it is."""
    source = DatasetTree(mapping, request.episodes)
    # Keys that lead from the root into one group ask for just that group.
    given = [name for names in request.keys.values() for name in leaves_of(names or ())]
    from_root = request.episodes is None and any(find(source.tree, name) is not None for name in given)
    for module in (*(() if from_root else _OF_GROUPS), *_OF_COLUMNS):
        if found := module.tables(source, request):
            return list(found)
    return [Table(source.tree)]


def folder_tables(folder: Path, request: LoadOptions) -> list[Table] | None:
    """The same for the formats that spread over a folder."""
    minari.check_folder(folder)
    return lerobot.folder_tables(folder, request) or torchrl.folder_tables(folder, request)
