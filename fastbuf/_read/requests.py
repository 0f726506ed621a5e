"""Check the options of a read."""

import math
from collections.abc import Collection, Iterator, Mapping, Set
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from fastbuf import arrays
from fastbuf._storage.batches import Positions, Wanted, Window
from fastbuf._util import options
from fastbuf.arrays import Array, Shape
from fastbuf.fields import MAX_LEAVES, read_spec
from fastbuf.nesting import find, leaf_names

BOUNDARIES = ("inside", "pad", "cross", "edge", "absorb")
MAX_NAMES = 4 * MAX_LEAVES  # more than any batch has
_LISTED_LEAVES = 64


def read_shape(batch_size: Any, name: str = "batch_size") -> Shape:
    if type(batch_size) is int and 0 < batch_size <= options.MAX_CAPACITY:
        return (batch_size,)
    if type(batch_size) is tuple and len(batch_size) == 1:
        batch_size = batch_size[0] if type(batch_size[0]) is int else batch_size
    if not isinstance(batch_size, (tuple, list)):
        return (options.whole(name, batch_size, 1),)
    if not 0 < len(batch_size) <= arrays.MAX_AXES:
        raise ValueError(
            f"{name} must be a number, or a shape of 1 to {arrays.MAX_AXES} axes such as (20, 256)"
        )
    shape = tuple([options.whole(f"each length in {name}", length, 1) for length in batch_size])
    options.whole(f"the product of {name}", math.prod(shape), 1)
    return shape


def read_window(
    capacity: int,
    length: Any,
    boundary: Any,
    before: Any = 0,
    last_obs: Any = False,
    time_major: Any = False,
    stride: Any = 1,
) -> Window:
    window = Window(
        options.whole("length", length, 1),
        options.choice("boundary", boundary, BOUNDARIES),
        options.whole("before", before, 0),
        options.flag("last_obs", last_obs),
        options.flag("time_major", time_major),
        options.whole("stride", stride, 1),
    )
    for name, steps in (("length", window.length), ("before", window.before)):
        if steps > capacity:
            raise ValueError(
                f"{name} is {steps:,}, but the buffer holds at most {capacity:,} steps. Ask for shorter "
                "sequences, or raise the capacity."
            )
    if window.last_obs and boundary == "cross":
        raise ValueError(
            "last_obs cannot go with boundary='cross', since it would lose the final observation of an "
            "episode that ends within a window. Pass another boundary, or read next_obs."
        )
    return window


def read_fields(
    fields: Any, known: Mapping[str, Any], always: Collection[str], window: Window | None
) -> Wanted:
    """`known` has the nesting below each name. `always` are the names that come unasked."""
    usage = "fields must be a list of names, such as ['obs', 'action']"
    if isinstance(fields, str) or not options.is_iterable(fields):
        raise TypeError(f"{usage}, but got {options.brief(fields)}")
    names = list(islice(fields, MAX_NAMES + 1))
    if len(names) > MAX_NAMES:
        raise ValueError(f"{usage}, but got more than {MAX_NAMES:,} items")
    tops = {}
    for name in names:
        if path := isinstance(name, str) and find(known, name):
            tops[name] = str(path[0])
        elif not isinstance(name, str) or name not in always:
            raise ValueError(
                f"fields names {options.brief(name)}, but a batch has only {listing(known, name)}."
            )
    if window and window.last_obs and "next_obs" in tops.values():
        raise ValueError("last_obs=True puts next_obs into obs. Leave 'next_obs' out of fields.")
    given = {n: v for n, v in fields.items() if _is_length(v)} if isinstance(fields, Mapping) else {}
    if given and not window:
        raise ValueError(f"Only sequences have a length for each field. Here {usage}.")
    positions = {n: _read_positions(n, v, window, tops.get(n) == "obs") for n, v in given.items() if window}
    order = {name: place for place, name in enumerate(known)}
    return tuple([(name, positions.get(name)) for name in sorted(tops, key=lambda n: (order[tops[n]], n))])


def listing(known: Mapping[str, Any], name: object) -> str:
    """What could have been named in its place."""
    top = name.partition("/")[0] if isinstance(name, str) else ""
    if top in known and isinstance(known[top], dict | tuple):
        return f"{leaf_names({top: known[top]})[:_LISTED_LEAVES]} in {top}. Name one of those, or a group"
    return f"{list(known)}. Name one of those, or a leaf with a slash, as in 'obs/state'"


def _read_positions(name: str, given: Any, window: Window, is_obs: bool) -> Positions:
    if isinstance(given, Iterator | Set | Mapping):  # an iterator would be used up by the first read
        raise TypeError(
            f"fields[{name!r}] must be a count, or a list or range of positions, but got "
            f"{options.brief(given)}. For a leaf, write its name with a slash, as in 'obs/state'."
        )
    given = _untensored(given, window.before + window.length + 2)
    if isinstance(given, str | bytes) or not options.is_iterable(given):
        return options.whole(f"fields[{name!r}]", given, 1, window.before + window.length)
    first, last = -window.before, window.length - 1 + (window.last_obs and is_obs)
    label = f"each position in fields[{name!r}]"
    positions = [options.whole(label, p, -(2**63), 2**63) for p in islice(given, last - first + 2)]
    for position in positions:
        if not first <= position <= last:
            fix = f"before={-position}" if position < 0 else f"a length of at least {position + 1}"
            raise ValueError(
                f"fields[{name!r}] names position {position}, but the window has {first} to {last}. "
                f"Positions count from the drawn step. Leave it out, or read sequences with {fix}."
            )
    if not 0 < len(positions) == len(set(positions)):
        raise ValueError(
            f"fields[{name!r}] must list some positions, each once, but got {options.brief(given)}. To "
            "repeat one, index the batch."
        )
    return tuple(positions)


def _untensored(given: Any, most: int) -> Any:
    """A tensor's value, or at `most` so many of its first items. A broadcast one may be too long to list."""
    if not arrays.is_tensor(given):
        return given
    if (array := arrays.as_array("the positions in fields", given)).ndim > 1:
        raise TypeError(f"The positions in fields must have one axis, but got {array.ndim}. Flatten them.")
    return (array[:most] if array.ndim else array).tolist()


def lacks_has_next(lengths: Mapping[str, Positions]) -> bool:
    """Whether a loss would go by `terminated` alone, and so bootstrap from placeholders."""
    if "terminated" not in lengths or "has_next" in lengths:
        return False
    return lengths.get("discount", 0) != lengths["terminated"]


def _is_length(value: Any) -> bool:
    """Whether it is meant as one. A dict of specs, such as `buffer.fields`, is only a list of names."""
    if value is None or type(value) is int:
        return value is not None
    try:
        read_spec(value, "")
    except (TypeError, ValueError):
        return True
    return False


def rereadable(fields: Any) -> Any:
    """`fields` in a form that can be checked more than once, which an iterator cannot."""
    return list(islice(fields, MAX_NAMES + 1)) if isinstance(fields, Iterator) else fields


def reach(fields: Mapping[Any, Any], most: int) -> int:
    """The length that windows need for the positions that `fields` lists, but at `most` so many."""
    lists = [_untensored(v, most) for v in fields.values() if not isinstance(v, Iterator)]
    listed = [p for v in lists if options.is_iterable(v) for p in islice(v, most) if isinstance(p, Integral)]
    return min(max(map(int, listed), default=0) + 1, most)


def cut_to(fields: Mapping[Any, Any], length: int) -> Any:
    """`fields` with no more positions than windows turn out to have."""
    return {name: min(n, length) if isinstance(n, Integral) else n for name, n in fields.items()}


def read_sampled(result: Any, shape: Shape) -> tuple[Any, Array | None]:
    """The ids and weights that a sampler has returned. The backend checks the ids' values."""
    if type(result) is np.ndarray and result.shape == shape:
        return result, None
    ids, weights = result if _is_pair(result, shape) else (result, None)
    usage = "A sampler returns ids in the shape that it is given, or a pair of such ids and weights."
    if ids is None:
        raise TypeError(f"The sampler returned None. {usage}")
    for name, value in (("ids", ids), ("weights", weights)):
        if value is not None and (got := arrays.shape_of(f"the sampler's {name}", value)) != shape:
            raise ValueError(f"The sampler's {name} have shape {got}, but {shape} is expected. {usage}")
    if weights is None:
        return ids, None
    weights = arrays.cast("weights", arrays.as_array("the sampler's weights", weights), np.dtype(np.float32))
    if not (weights.min() >= 0 and weights.max() < np.inf):
        raise ValueError(
            "The sampler's weights must be finite in float32 and not negative, but range from "
            f"{weights.min()} to {weights.max()}. Clip or normalise them."
        )
    return ids, weights


def _is_pair(result: Any, shape: Shape) -> bool:
    if type(result) is not tuple or len(result) != 2:
        return False
    return len(arrays.shape_of("the sampler's ids", result[0])) >= len(shape)  # or it is two rows of ids
