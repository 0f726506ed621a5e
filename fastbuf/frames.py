"""Read the options for an observation's frames: `frame_stack`, `frame_axis` and `compress`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fastbuf._util import options
from fastbuf.arrays import Array, Shape
from fastbuf.fields import Field, Spec, as_held, parts

# Smaller frames gain little, and finding one takes 16 bytes.
LEAST_COMPRESSED_BYTES = 1024


class Framing(NamedTuple):
    """How one leaf of an observation is cut into frames, and how those are held."""

    frames: int = 1
    last: bool = False  # whether they are stacked on the last of several axes
    compressed: bool = False

    def frame_shape(self, shape: Shape) -> Shape:
        if self.last:
            return (*shape[:-1], shape[-1] // self.frames)
        return (shape[0] // self.frames, *shape[1:]) if shape else ()

    def run(self, field: Field) -> int:
        """The bytes that a frame has side by side, if it is woven in with the others. Otherwise 0."""
        woven = self.last and math.prod(field.shape[:-1]) > 1
        return field.shape[-1] // self.frames * as_held(field).dtype.itemsize if woven else 0

    def unwoven(self, obs: Array) -> Array:
        """A view of one value, in which one frame comes after the other."""
        if not self.last:
            return obs
        return obs.reshape(math.prod(obs.shape[:-1]), self.frames, -1 if obs.size else 0).swapaxes(0, 1)


def read_framings(
    obs: Spec, frame_stack: object, frame_axis: object = None, compress: object = False
) -> list[Framing]:
    """One for each leaf of an observation."""
    return [
        read_framing(field, path, frames, axis, compressed)
        for (field, path, frames), (_, _, axis), (_, _, compressed) in zip(
            _by_leaf(obs, "frame_stack", frame_stack),
            _by_leaf(obs, "frame_axis", frame_axis),
            _by_leaf(obs, "compress", compress),
            strict=True,
        )
    ]


def read_framing(field: Field, path: str, frames: object, axis: object, compress: object = None) -> Framing:
    frames = 1 if frames is None else options.whole(f"frame_stack for {path}", frames, 1)
    axis = default_axis(field.shape, frames) if axis is None else axis
    axis = options.whole(f"frame_axis (0 for first, -1 for last) of {path}", axis, -1, 0)
    compress = compress is not None and options.flag(f"compress for {path}", compress)
    if frames > 1 and (not field.shape or field.shape[axis] % frames):
        other_fits = field.shape and field.shape[-1 - axis] % frames == 0
        fix = (
            f"Pass frame_axis={-1 - axis}" if other_fits else f"Put the frames {'last' if axis else 'first'}"
        )
        raise ValueError(
            f"frame_stack={frames} needs a {'last' if axis else 'leading'} axis of {frames} frames, or a "
            f"multiple of that, but {path} has shape {field.shape}. {fix}, or name the stacked leaves, as in "
            f"frame_stack={{'pixels': {frames}}}."
        )
    last = axis == -1 and frames > 1 and len(field.shape) > 1
    return Framing(frames, last, compress and as_held(field).nbytes // frames >= LEAST_COMPRESSED_BYTES)


def default_axis(shape: Shape, frames: int) -> int:
    """An axis of exactly so many frames wins, the first before the last. Failing both, it is the first."""
    return -1 if shape and shape[0] != frames == shape[-1] else 0


def _by_leaf(
    spec: Spec, option: str, value: object, path: str = "obs"
) -> Iterator[tuple[Field, str, object]]:
    """Each leaf with its path and its value of an option. A plain value applies to every leaf below it."""
    if isinstance(spec, Field):
        yield spec, path, value
        return
    specs = dict(parts(spec))
    if isinstance(value, tuple | list) and isinstance(spec, tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        value = dict.fromkeys(specs, value)
    for key in value:
        if key not in specs:
            raise ValueError(f"{option} names {options.brief(key)}, but {path} has only {list(specs)}")
    for key, part in specs.items():
        yield from _by_leaf(part, option, value.get(key), f"{path}[{key!r}]")
