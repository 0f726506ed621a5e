"""A progress bar over the bytes of a checkpoint."""

import contextlib
from collections.abc import Callable, Iterator

from fastbuf._util.extras import require
from fastbuf.checkpoint.manifest import CheckpointSource, Chunk


class _Counted:
    def __init__(self, source: CheckpointSource, count: Callable[[int], object]) -> None:
        self.manifest, self._source, self._count = source.manifest, source, count

    def chunks(self, table: str) -> Iterator[Chunk]:
        for chunk in self._source.chunks(table):
            if table != "defaults":
                self._count(chunk.nbytes)
            yield chunk


@contextlib.contextmanager
def with_progress(source: CheckpointSource, label: str, progress: bool) -> Iterator[CheckpointSource]:
    """`source`, with a bar that moves as it is read if `progress` is set."""
    if not progress:
        yield source
        return
    tqdm = require("tqdm.auto", "progress=True", "progress", otherwise="Or leave progress out.").tqdm
    # The defaults are left out, because a file's are read as soon as it is opened.
    total = sum(source.manifest.array_bytes.values()) - source.manifest.tables["defaults"].row_size
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        yield _Counted(source, bar.update)
