"""imitation: `obs`, `acts`, `rews` and a `terminal` for each episode, as .npz or as Arrow files."""

import numpy as np

from fastbuf.offline.containers import arrow
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table

_TIME_LIMITS = (
    "imitation also sets 'terminal' at a time limit. These steps count as terminated, as they do there. If "
    "the episodes were cut short, pass keys={'truncated': 'terminal'}."
)


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    if not {"obs", "acts", "terminal"} <= {*source.keys}:
        return None
    tree, table = dict(source.tree), source.given.table if isinstance(source.given, arrow.ArrowTree) else None
    if table is not None and "infos" in tree and arrow.holds_lists(table, "infos"):  # a row for each episode
        for key in {"obs", "acts", "rews"} & tree.keys():
            tree[key], lengths = arrow.unnested(table, key)
            if key == "acts":
                ends = np.cumsum(lengths)
    elif (indices := source.column("indices")) and (acts := source.column("acts")):
        ends = np.append(indices.whole(), acts.rows).astype(np.int64)  # it leaves out the last
        if (np.diff(ends, prepend=0) < 0).any() or indices.rows == acts.rows:
            return None
        del tree["indices"]
    else:
        return None
    named = {"terminated", "truncated"} & request.keys.keys()
    return Table(tree, "imitation", ends=ends, notes=[] if named else [_TIME_LIMITS])
