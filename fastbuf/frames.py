"""Read the options for an observation's frames: `frame_stack`, `frame_axis`, `compress` and `store_as`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fastbuf._util import options
from fastbuf.arrays import Array, Shape, squeezed
from fastbuf.fields import Field, Spec, as_held, cast_for, dtype_name, parts, stored_as
from fastbuf.terms import Terms, sizes_of

# Smaller frames gain little, and finding one takes 16 bytes.
LEAST_COMPRESSED_BYTES = 1024


class Framing(NamedTuple):
    """How one leaf of an observation is cut into frames, and how those are held."""

    frames: int = 1
    last: bool = False  # whether they are stacked on the last of several axes
    compressed: bool = False
    terms: Terms | None = None  # a frame is then a reading of each term, and `frames` the longest history
    store_as: str | None = None

    def column(self, field: Field) -> Field:
        """The leaf's field as a buffer's column."""
        return stored_as(field, self.store_as) if self.store_as else field

    def frame_shape(self, shape: Shape) -> Shape:
        if self.terms:
            return (sum(self.terms.widths),)
        if self.last:
            return (*shape[:-1], shape[-1] // self.frames)
        return (shape[0] // self.frames, *shape[1:]) if shape else ()

    def run(self, field: Field) -> int:
        """The bytes that a frame has side by side, if it is woven in with the others. Otherwise 0."""
        woven = self.last and math.prod(field.shape[:-1]) > 1
        return field.shape[-1] // self.frames * as_held(self.column(field)).dtype.itemsize if woven else 0

    def unwoven(self, obs: Array) -> Array:
        """A view of one value, in which one frame comes after the other."""
        if not self.last:
            return obs
        return obs.reshape(math.prod(obs.shape[:-1]), self.frames, -1 if obs.size else 0).swapaxes(0, 1)


def read_framings(
    obs: Spec,
    frame_stack: object,
    frame_axis: object = None,
    compress: object = False,
    store_as: object = None,
) -> list[Framing]:
    """One for each leaf of an observation."""
    given = list(
        zip(
            _by_leaf(obs, "frame_stack", frame_stack),
            _by_leaf(obs, "frame_axis", frame_axis),
            _by_leaf(obs, "compress", compress),
            _by_leaf(obs, "store_as", store_as),
            strict=True,
        )
    )
    framings = [read_framing(*first, *(value for _, _, value in more)) for first, *more in given]
    named = [(field, path) for *_, (field, path, dtype) in given if _read_half(path, dtype)]
    if named and not any(framing.store_as for framing in framings):
        raise ValueError(
            f"store_as rounds float32 leaves, but {named[0][1]} is {dtype_name(named[0][0])}. Leave it out, "
            "or declare that leaf as float32."
        )
    return framings


def read_framing(
    field: Field, path: str, frames: object, axis: object, compress: object = None, store_as: object = None
) -> Framing:
    half = _read_half(path, store_as)
    if field.varies:
        return _read_varying(field, path, frames, half)
    framing = (
        _read_terms(field, path, frames)
        if isinstance(frames, Terms)
        else _read_stack(field, path, frames, axis)
    )
    framing = framing._replace(store_as=half if dtype_name(field) == "float32" else None)
    column = framing.column(field)
    if framing.store_as and field.default is not None:
        cast_for(column, f"the default of {path}", field.default)
    frame = math.prod(framing.frame_shape(field.shape)) * as_held(column).dtype.itemsize
    if (
        compress is None
        or not options.flag(f"compress for {path}", compress)
        or frame < LEAST_COMPRESSED_BYTES
    ):
        return framing
    if framing.terms:
        raise ValueError(
            f"{path} has Terms, whose readings are too short to compress. Name the leaves to compress, as in "
            "compress={'pixels': True}."
        )
    return framing._replace(compressed=True)


def _read_varying(field: Field, path: str, frames: object, half: str | None) -> Framing:
    """Such a value is held as it is, so `compress` passes over it as over a small leaf."""
    if isinstance(frames, Terms) or (frames is not None and options.whole("frame_stack", frames, 1) > 1):
        raise ValueError(
            f"{path} varies in length, so it has no frames of one size. Name the stacked leaves, as in "
            "frame_stack={'pixels': 4}."
        )
    if half and field.dtype == np.float32:
        raise ValueError(
            f"store_as rounds leaves of fixed shape, but {path} varies in length. Declare it as float16, or "
            "name the other leaves, as in store_as={'state': 'float16'}."
        )
    return Framing()


def read_compressed(fields: Spec, compress: object) -> list[bool]:
    """For each leaf of a record, whether it is compressed."""
    leaves = _by_leaf(fields, "compress", compress, "fields")
    return [read_framing(field, path, None, None, value).compressed for field, path, value in leaves]


def _read_half(path: str, dtype: object) -> str | None:
    """None for float32."""
    if dtype is None:
        return None
    name = dtype.__name__ if isinstance(dtype, type) else dtype
    if isinstance(dtype, np.dtype) or type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    name = options.choice(f"store_as for {path}", name, ("float16", "bfloat16", "float32"))
    return None if name == "float32" else name


def _read_terms(field: Field, path: str, terms: Terms) -> Framing:
    size, items = sum(sizes_of(terms)), math.prod(field.shape)
    if len(squeezed(field.shape)) > 1 or size != items:
        fix = "List every term, and check widths and steps against the env's configuration"
        if len(squeezed(field.shape)) > 1:
            fix = "Flatten it"
        elif sum(terms.widths) == items:
            fix = "These widths include the history, so divide each by its steps"
        raise ValueError(
            f"{options.brief(terms)} describes {size:,} values in a row, but {path} has shape {field.shape}. "
            f"{fix}, or name the leaves that have terms, as in frame_stack={{'policy': Terms(...)}}."
        )
    return Framing(max(terms.steps), terms=terms) if max(terms.steps) > 1 else Framing()


def _read_stack(field: Field, path: str, frames: object, axis: object) -> Framing:
    frames = 1 if frames is None else options.whole(f"frame_stack for {path}", frames, 1)
    axis = default_axis(field.shape, frames) if axis is None else axis
    axis = options.whole(f"frame_axis (0 for first, -1 for last) of {path}", axis, -1, 0)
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
    return Framing(frames, axis == -1 and frames > 1 and len(field.shape) > 1)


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
