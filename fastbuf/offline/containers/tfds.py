"""The columns of one TFDS example, as its dataset's `features.json` describes them."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbuf.arrays import Array, Shape
from fastbuf.offline.columns import Column, column_of
from fastbuf.offline.containers import damaged, images, reading

Feature = Mapping[str, Any]
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def leaves(feature: Feature, name: str = "") -> Iterator[tuple[str, Feature]]:
    """The features in a dict of them, under names such as "observation/state"."""
    if "featuresDict" not in feature:
        yield name, feature
    for key, part in sorted(feature.get("featuresDict", {}).get("features", {}).items()):
        yield from leaves(part, f"{name}/{key}" if name else key)


def is_text(feature: Feature) -> bool:
    return "text" in feature or feature.get("tensor", {}).get("dtype") in ("string", "object", "str")


def is_readable(feature: Feature) -> bool:
    """Videos, audio and values whose size may vary from step to step are not."""
    if "tensor" in feature:
        return -1 not in _shape(feature["tensor"]) and not (is_text(feature) and _shape(feature["tensor"]))
    if "image" in feature:  # Pillow would reduce 16 bits of colour to 8
        return feature["image"]["dtype"] != "uint16" or _shape(feature["image"])[-1] == 1
    return "text" in feature or "classLabel" in feature


def _shape(described: Feature) -> Shape:
    return tuple(map(int, described.get("shape", {}).get("dimensions", ())))


def column(name: str, feature: Feature, values: Sequence[Any], rows: int) -> Column:
    """`values` are those of all rows, one after another."""
    tensor = feature.get("tensor", {"dtype": "int64"})
    is_encoded = tensor.get("encoding", "none") != "none"
    size = 1 if is_encoded or "tensor" not in feature else math.prod(_shape(tensor))
    if len(values) != rows * size:
        raise ValueError(damaged(repr(name), f"it has {len(values):,} values for {rows:,} rows of {size:,}"))
    if "image" in feature:
        return _images(name, feature["image"], values)
    if is_text(feature):
        return column_of(np.array(list(values), object), name)
    shape, dtype = _shape(tensor), np.dtype(tensor["dtype"])

    def read(start: int, stop: int) -> Array:
        block = values[start * size : stop * size]
        with reading(repr(name)):
            if not is_encoded:  # the file has only float32 and int64
                array = np.array(block, np.float32 if dtype.kind == "f" else np.int64).astype(dtype)
            else:
                array = np.frombuffer(
                    b"".join(map(zlib.decompress, block) if tensor["encoding"] == "zlib" else block), dtype
                )
            return array.reshape(stop - start, *shape)

    return Column(name, (rows, *shape), dtype, read)


def _images(name: str, image: Feature, values: Sequence[bytes]) -> Column:
    shape, dtype = _shape(image), np.dtype(image["dtype"])
    encoded = Column(name, (len(values),), np.dtype(object), lambda a, b: np.array(values[a:b], object))
    like = None if -1 in shape else np.broadcast_to(dtype.type(0), shape)
    return images.decoded(encoded, partial(_pixels, channels=shape[-1], dtype=dtype), like)


def _pixels(image: Any, channels: int, dtype: np.dtype[Any]) -> Array:
    if dtype == np.float32:  # its four bytes are the four channels of a PNG
        return np.asarray(image).view(dtype)
    return np.atleast_3d(np.asarray(image.convert(_MODES[channels]) if dtype == np.uint8 else image, dtype))
