"""Pandas DataFrames, whose cells may hold arrays or dicts."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from fastbuf.offline import records
from fastbuf.offline.columns import Tree


def is_frame(source: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame)


def tree(frame: Any, stack: ExitStack) -> Tree:
    """Named levels of the index count as columns, since they often are the episode and the step."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"The DataFrame has more than one column {twice!r}. Rename or drop the others.")
    found: dict[str, object] = {}
    for name, cells in frame.items():
        if len(cells) and isinstance(cells.iloc[0], Mapping):
            found |= records.as_columns(({name: cell} for cell in cells), stack)
        else:
            found[name] = cells
    return found
