"""A progress bar over the bytes of a checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastbuf._util.extras import require
from fastbuf.checkpoint.manifest import CheckpointSource, Chunk


class _Counted:
    def __init__(self, source: CheckpointSource, bar: Any) -> None:
        self.manifest, self._source, self._bar = source.manifest, source, bar

    def chunks(self, table: str) -> Iterator[Chunk]:
        for chunk in self._source.chunks(table):
            if table != "defaults":
                self._bar.update(chunk.nbytes)
            yield chunk


@contextlib.contextmanager
def shown(source: CheckpointSource, label: str, progress: bool) -> Iterator[CheckpointSource]:
    """`source`, with a bar that moves as it is read if `progress` is set."""
    if not progress:
        yield source
        return
    tqdm = require("tqdm.auto", "progress=True", "progress", otherwise="Or leave progress out.").tqdm
    # A reader has taken in the defaults by now.
    total = source.manifest.nbytes - source.manifest.tables()["defaults"].row_size
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        yield _Counted(source, bar)
