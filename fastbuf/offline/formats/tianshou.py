"""Tianshou's `save_hdf5`: a whole ring, or one for each env, under `_meta`, unwritten rows included."""

from typing import Any

import numpy as np

from fastbuf.offline import views
from fastbuf.offline.columns import Column
from fastbuf.offline.containers import hdf5
from fastbuf.offline.formats.source import DatasetTree
from fastbuf.offline.steps import LoadOptions, Table


def table(source: DatasetTree, request: LoadOptions) -> Table | None:
    root: Any = source.tree
    if getattr(root, "name", None) == "/_meta":  # only its parent says which rows are written
        source = DatasetTree(root := root.parent)
    attrs = hdf5.attributes(root)
    if "_meta" not in source.keys or "maxsize" not in attrs or not (newest := source.column("last_index")):
        return None
    size, lasts = int(attrs["maxsize"]), newest.whole()
    if (offsets := source.column("_offset")) and (lengths := source.column("_lengths")):
        rings = list(zip(offsets.whole().tolist(), lengths.whole().tolist(), lasts.tolist(), strict=True))
    else:
        rings = [(0, int(attrs["_size"]), int(lasts[0]))]
    if not any(length for _, length, _ in rings):
        raise ValueError("The Tianshou buffer is empty, and so has no fields. Save it after adding steps.")
    # The oldest row follows the newest, if the ring has wrapped.
    spans = [
        s for first, length, last in rings if length for s in ((last + 1, first + length), (first, last + 1))
    ]

    def written(column: Column) -> Column:
        if column.rows != size:
            raise ValueError(
                f"{column.name!r} holds pickled objects, and unpickling can run any code. Choose other "
                "columns with keys=."
            )
        return views.sliced(column, spans)

    seams = np.cumsum([length for _, length, _ in rings])
    return Table(views.mapped(root["_meta"], written), "Tianshou", seams=seams, home="_meta/")
