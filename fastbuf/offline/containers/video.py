"""The frames of MP4 files, as a column."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from fastbuf._util.extras import require
from fastbuf.arrays import Array
from fastbuf.offline import views
from fastbuf.offline.columns import Column
from fastbuf.offline.containers import damaged

_SEEK_SECONDS = 5.0  # up to this far, decoding onwards is taken to be quicker than seeking


def frames(name: str, files: Sequence[Path], ends: Array, times: Array, fps: float) -> Column:
    """Row r is the frame at `times[r]` seconds. The rows up to `ends[i]` are in `files[i]`."""
    av = require("av", f"Decoding the video {name!r}", "video", otherwise="Or choose others with keys=.")
    if absent := next((file for file in files if not file.is_file()), None):
        raise ValueError(
            f"The video {absent} is missing. Download it, or choose the other observations, as in "
            "keys={'obs': 'observation.state'}."
        )

    def blocks(start: int) -> Iterator[Array]:
        later = range(int(np.searchsorted(ends, start, "right")), len(files))
        for file, numbers in groupby(later, files.__getitem__):
            stop = int(ends[max(numbers)])
            yield from _decode(av, file, times[start:stop], 0.5 / fps)
            start = stop

    first = next(blocks(0))
    return views.streamed(name, (len(times), *first.shape[1:]), first.dtype, blocks)


def _decode(av: Any, path: Path, times: Array, tolerance: float) -> Iterator[Array]:
    try:
        # From an open file and as MP4, so that FFmpeg follows no URL and no playlist.
        with path.open("rb") as file, av.open(file, format="mp4") as container:
            stream, frame = container.streams.video[0], None
            for time in times.tolist():
                if frame is None or not -tolerance <= time - frame.time <= _SEEK_SECONDS:
                    container.seek(int(max(time - tolerance, 0) / stream.time_base), stream=stream)
                    decoded = container.decode(stream)
                    frame = next(decoded, None)
                while frame is not None and frame.time < time - tolerance:
                    frame = next(decoded, None)
                if frame is None or frame.time > time + tolerance:
                    raise ValueError(f"it has no frame at {time:.3f} s")
                yield frame.to_ndarray(format="rgb24")[None]
    except (av.FFmpegError, ValueError, OSError, IndexError) as error:
        raise ValueError(f"{damaged(str(path), error)} Or choose other columns with keys=.") from None
