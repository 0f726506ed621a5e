"""Move paged leaves between a checkpoint's arrays and a store, either of which may hold them compressed."""

from typing import NamedTuple

import numpy as np

from fastbuf._storage import varying
from fastbuf._storage.layout import Layout
from fastbuf._storage.protocol import Store, pages_of
from fastbuf._storage.structs import FrameRef
from fastbuf._util import lz4
from fastbuf.arrays import Array
from fastbuf.checkpoint.manifest import Chunk, Manifest, damaged, require, stream_of
from fastbuf.checkpoint.specs import StoredField

_UNSHIFTED = "rows/_unshifted"


class _LeafFrames(NamedTuple):
    """The frames or values of one leaf in one chunk, as the store is to hold them."""

    name: str
    sizes: Array  # by row and frame
    data: Array


def to_file(table: str, m: Manifest, layout: Layout, store: Store, arrays: dict[str, Array]) -> None:
    """Replace the references among the bytes that were read from a store with what they lead to."""
    for k, leaf in enumerate(m.leaves_in(table)):
        if k not in layout.paged:
            continue
        name = f"{table}/{leaf.name}"
        refs = arrays.pop(name).view(FrameRef)
        data = pages_of(store).read(refs)
        if leaf.has_stream(table):
            stream = stream_of(table, leaf)
            arrays[stream.sizes], arrays[stream.name] = refs["size"].copy(), data
        else:
            arrays[name] = _spread(data, refs["size"] > 0, leaf.frame.nbytes)


def to_store(
    table: str, m: Manifest, layout: Layout, store: Store, chunk: Chunk, first: int, skip: int
) -> None:
    """Give a chunk, under each leaf's name, what the store holds there: frames, or references.

    `first` is the id or the position of its first row. What the first `skip` rows have is not kept.
    """
    count, arrays, paged = len(chunk.rows), chunk.arrays, []
    for k, leaf in enumerate(m.leaves_in(table)):
        if not (leaf.has_stream(table) or k in layout.paged):
            continue
        name = f"{table}/{leaf.name}"
        if leaf.has_stream(table):
            stream = stream_of(table, leaf)
            sizes, data = arrays[stream.sizes], arrays[stream.name]
        if leaf.field.varies:
            plain = _checked(stream.name, leaf, sizes, data)
        elif table == "heads":
            plain = arrays[name].view(np.uint8)
        else:
            frame, held = leaf.frame.nbytes, np.ones(count * (1 if table == "rows" else leaf.frames), bool)
            if table == "rows" and k < len(m.obs):  # an unshifted row has all its frames in the pool
                held = ~arrays[_UNSHIFTED]
            if leaf.framing.compressed:
                require((sizes > 0) == held, f"{stream.sizes} lacks a frame, or has one too many")
                plain = _decoded(stream.name, sizes, data, frame)  # kernels trust that every frame decodes
            else:
                plain = arrays[name].view(np.uint8).reshape(-1, frame)[held].reshape(-1)
            if k not in layout.paged:
                arrays[name] = _spread(plain, held, frame)
                continue
            if k not in layout.compressed:
                sizes, data = held * frame, plain
            elif not leaf.framing.compressed:
                sizes, data = _encoded(plain, held, frame)
        if table == "heads":
            arrays[name] = pages_of(store).put_heads(k, first, plain)
        else:
            paged.append(_LeafFrames(name, sizes.reshape(count, -1), data))
    if paged:
        arrays |= _append(store, table == "pool", paged, first, min(skip, count))


def _checked(name: str, leaf: StoredField, sizes: Array, data: Array) -> Array:
    """A column of values of varying length, which kernels trust."""
    values = varying.split(data, sizes)
    try:
        for value in values:
            varying.check(leaf.field, value)
    except ValueError as error:
        raise damaged(f"{name} has a value that its field cannot have") from error
    return values


def _append(store: Store, pooled: bool, leaves: list[_LeafFrames], first: int, skip: int) -> dict[str, Array]:
    """Store the frames, and return each leaf's references to them."""
    by_leaf = [np.zeros(leaf.sizes.shape, FrameRef) for leaf in leaves]
    for refs, (_, sizes, data) in zip(by_leaf, leaves, strict=True):
        ends = sizes.cumsum(dtype=np.int64).reshape(sizes.shape)
        refs["address"], refs["size"] = data.ctypes.data + ends - sizes, sizes
    joined: Array = np.concatenate(by_leaf, axis=1)  # pages must get frames in the order of their rows
    owners = np.repeat(first + np.arange(skip, len(joined), dtype=np.int64), joined.shape[1])
    pages_of(store).append(pooled, owners, joined[skip:].reshape(-1))
    by_leaf = np.split(joined, np.cumsum([leaf.sizes.shape[1] for leaf in leaves])[:-1], axis=1)
    return {leaf.name: np.ascontiguousarray(own) for leaf, own in zip(leaves, by_leaf, strict=True)}


def _spread(frames: Array, held: Array, size: int) -> Array:
    """The frames, with zeros in place of those that are not held."""
    if held.all():
        return frames
    spread = np.zeros((len(held), size), np.uint8)
    spread[held] = frames.reshape(-1, size)
    return spread.reshape(-1)


def _decoded(name: str, sizes: Array, data: Array, frame: int) -> Array:
    """The frames that have a size, one after the other."""
    codec, source, start, frames = lz4.library(), data.data, 0, []
    require((sizes == 0) | (sizes >= frame // lz4.MAX_RATIO), f"{name} has a frame that is too short")
    for size in sizes[sizes > 0].tolist():
        piece, start = source[start : start + size], start + size
        try:
            frames.append(piece if size == frame else codec.decompress(piece, frame))
        except codec.LZ4BlockError as error:
            raise damaged(f"{name} has a frame that cannot be decoded") from error
        if len(frames[-1]) != frame:
            raise damaged(f"{name} has a frame that is too short")
    return np.frombuffer(b"".join(frames), np.uint8)


def _encoded(plain: Array, held: Array, frame: int) -> tuple[Array, Array]:
    codec, sizes = lz4.library(), np.zeros(len(held), np.int64)
    frames = [
        min(row.data, codec.compress(row, store_size=False), key=len) for row in plain.reshape(-1, frame)
    ]
    sizes[held] = [len(piece) for piece in frames]
    return sizes, np.frombuffer(b"".join(frames), np.uint8)
