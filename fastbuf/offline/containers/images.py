"""Columns that hold an encoded image, such as a JPEG, in each row."""

import io
from dataclasses import replace

import numpy as np

from fastbuf._util.extras import require
from fastbuf.arrays import Array
from fastbuf.offline.columns import Column

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP")


def decoded(column: Column) -> Column:
    """Each row of `column` is bytes, or an array of them. Images come as (height, width, channels)."""
    pil = require("PIL.Image", f"Decoding {column.name!r}", "video", otherwise="Or choose others with keys=.")

    def read(start: int, stop: int) -> Array:
        try:
            rows = column.read(start, stop)
            return np.stack([np.asarray(pil.open(io.BytesIO(row), formats=_FORMATS)) for row in rows])
        except (OSError, ValueError) as error:
            raise ValueError(
                f"The images in {column.name!r} cannot be decoded into one array ({error}). They are damaged "
                "or differ in size. Choose other columns with keys=."
            ) from None

    first = read(0, 1)
    return replace(column, shape=(column.rows, *first.shape[1:]), dtype=first.dtype, read=read, array=None)
