"""Columns that hold an encoded image, such as a JPEG, in each row."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastbuf._util.extras import require
from fastbuf.arrays import Array
from fastbuf.offline.columns import Column

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP")


def decoded(column: Column, pixels: Callable[[Any], Array] = np.asarray, like: Array | None = None) -> Column:
    """Each row of `column` is bytes, or an array of them. Images come as (height, width, channels).

    `pixels` turns Pillow's image into an array. Unless one `like` those is given, the first is decoded now.
    """
    pil = require("PIL.Image", f"Decoding {column.name!r}", "video", otherwise="Or choose others with keys=.")

    def read(start: int, stop: int) -> Array:
        rows = column.read(start, stop)
        try:
            images = np.stack([pixels(pil.open(io.BytesIO(row), formats=_FORMATS)) for row in rows])
            if like is not None and images.shape[1:] != like.shape:
                raise ValueError(f"one has the shape {images.shape[1:]}, and not {like.shape}")
        except (OSError, ValueError, SyntaxError, pil.DecompressionBombError) as error:
            raise ValueError(
                f"The images in {column.name!r} cannot be decoded into one array ({error}). They are damaged "
                "or differ in size. Choose other columns with keys=."
            ) from None
        return images

    like = read(0, 1)[0] if like is None else like
    return replace(column, shape=(column.rows, *like.shape), dtype=like.dtype, read=read, array=None)
