"""Batches of values of varying length: `Ragged` and `Graphs`."""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from typing_extensions import Self

from fastbuf._delivery.moves import mover, pinned
from fastbuf._util import options
from fastbuf._util.extras import require
from fastbuf.arrays import Array, Shape, as_array, cast, is_tensor


class GraphInstance(NamedTuple):
    """One graph, with the attributes of Gymnasium's class of that name."""

    nodes: Any
    edges: Any
    edge_links: Any


class Packed:
    """A value for each draw, held back to back in a few arrays. `shape` is that of the draws."""

    shape: Shape
    _arrays: ClassVar[tuple[str, ...]]
    _offsets: ClassVar[str]

    @classmethod
    def of(cls, shape: Shape, arrays: dict[str, Any]) -> Self:
        """The reverse of `items`."""
        self = object.__new__(cls)
        self.shape = shape
        for name in cls._arrays:
            setattr(self, name, arrays.get(name))
        # JAX also builds pytrees of things that are no arrays, or that a reduction has left.
        offsets, count = arrays[cls._offsets], math.prod(shape) + 1
        if getattr(offsets, "ndim", 0) and (offsets.shape != (count,) or "int" not in str(offsets.dtype)):
            raise ValueError(
                f"The {cls._offsets} of a {cls.__name__} must stay {count:,} integers, but became "
                f"{offsets.dtype} of shape {tuple(offsets.shape)}. Cast only floats. To join batches, read "
                "all their ids in one get, or use a Mix."
            )
        return self

    def items(self) -> list[tuple[str, Any]]:
        """Each array with its name."""
        return [(name, getattr(self, name)) for name in self._arrays if getattr(self, name) is not None]

    def map(self, function: Callable[[Any], Any]) -> Self:
        """The same with `function(array)` for each array, offsets included. It must keep their lengths."""
        mapped = {name: function(array) for name, array in self.items()}
        for name, array in self.items():
            if getattr(mapped[name], "shape", array.shape)[:1] != array.shape[:1]:
                raise ValueError(
                    f"The function changed the length of {name}, whose rows are not draws. To choose draws, "
                    "index the batch or this value, as in batch[a:b]."
                )
        return self.of(self.shape, mapped)

    def to(self, device: object, non_blocking: bool = False) -> Self:
        """As `Batch.to`."""
        return self.map(mover(dict(self.items()), device, non_blocking))

    def pin_memory(self) -> Self:
        """As `Batch.pin_memory`."""
        return self.map(pinned)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This has no axis of draws. Its one value is value[()].")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """Index the draws as an array's: one gives its value, and several another of this class."""
        key = as_array("the index", key)[()] if is_tensor(key) else key
        if (type(key) is int or isinstance(key, np.integer)) and len(self.shape) == 1:  # in constant time
            if not -len(self) <= key < len(self):
                raise IndexError(f"This has {len(self):,} draws, so it has no number {key}.")
            return self._one(int(key) % len(self))
        draws = np.arange(math.prod(self.shape)).reshape(self.shape)[key]
        return self._some(draws) if draws.ndim else self._one(int(draws))

    def _one(self, draw: int) -> Any:
        raise NotImplementedError

    def _some(self, draws: Array) -> Self:
        raise NotImplementedError

    def __repr__(self) -> str:
        arrays = [
            f"{name}={str(getattr(x, 'dtype', '')).removeprefix('torch.')}{list(getattr(x, 'shape', ()))}"
            for name, x in self.items()
        ]
        return f"{type(self).__name__}({', '.join(arrays)}, shape={self.shape})"


class Ragged(Packed):
    """Arrays that differ in their number of rows, or texts as UTF-8. `ragged[i]` is one of them.

    Args:
        values: The rows of all, back to back.
        offsets: Where each starts among those, in C order, and then where the last ends.
        shape: That of the draws, if they have several axes.
    """

    _arrays, _offsets = ("values", "offsets"), "offsets"

    def __init__(self, values: Any, offsets: Any, shape: Shape | None = None) -> None:
        self.values = values if hasattr(values, "shape") else as_array("values", values)
        self.offsets = offsets if hasattr(offsets, "shape") else _beside(self.values, np.asarray(offsets))
        self.shape = (len(self.offsets) - 1,) if shape is None else tuple(shape)

    @property
    def lengths(self) -> Any:
        """Each draw's number of rows."""
        return (self.offsets[1:] - self.offsets[:-1]).reshape(self.shape)

    def padded(self, length: int | None = None, fill: float = 0) -> tuple[Any, Any]:
        """`(array, mask)`: the draws side by side, and which of their rows are real.

        Args:
            length: The rows of each, which must hold the longest. By default just so many.
            fill: The value of the other rows.
        """
        bounds = read_offsets("offsets", self.offsets, len(self.values), self.shape)
        lengths = bounds[1:] - bounds[:-1]
        longest = int(lengths.max(initial=0))
        if length is not None:
            longest = options.whole("length, which must hold the longest value,", length, longest)
        mask = np.arange(longest) < lengths.reshape(*self.shape, 1)
        inner, values = tuple(self.values.shape[1:]), self.values
        places = _beside(values, np.flatnonzero(mask))
        name = str(values.dtype).removeprefix("torch.")
        if "float" not in name:
            fill = cast("fill", as_array("fill", fill), np.dtype(name)).item()
        if is_tensor(values):
            array = values.new_full((mask.size, *inner), fill)
            if name.startswith("uint"):  # most of which torch cannot copy by index
                signed = getattr(sys.modules["torch"], name[1:])
                array.view(signed).index_copy_(0, places, values.view(signed))
            else:
                array.index_copy_(0, places, values)
        else:
            array = _library(values).full((mask.size, *inner), fill, values.dtype)
            if hasattr(array, "at"):  # JAX's cannot be written to
                array = array.at[places].set(values)
            else:
                array[places] = values
        return array.reshape((*mask.shape, *inner)), _beside(values, mask)

    def nested(self) -> Any:
        """torch's jagged tensor over the same memory, with the draws along one axis."""
        own = self if is_tensor(self.values) else self.map(require("torch", "nested()").from_dlpack)
        lengths = as_array("lengths", self.lengths)  # without them, torch would pad to the sum of all
        most = int(lengths.max(initial=0))
        return sys.modules["torch"].nested.nested_tensor_from_jagged(
            own.values, own.offsets, min_seqlen=int(lengths.min(initial=most)), max_seqlen=most
        )

    def strings(self) -> Any:
        """The texts of a text field, in a list, or in nested lists if the draws have several axes."""
        values = as_array("values", self.values)
        if values.dtype != np.uint8 or values.ndim != 1:
            raise TypeError(f"strings() is for text fields, but this is {self!r}. Use ragged[i] or padded().")
        data, bounds = values.tobytes(), read_offsets("offsets", self.offsets, len(values), self.shape)
        texts = [data[start:stop].decode() for start, stop in pairwise(bounds.tolist())]
        return np.array(texts, object).reshape(self.shape).tolist()

    def _one(self, draw: int) -> Any:
        start, stop = self.offsets[draw : draw + 2].tolist()
        return self.values[start:stop]

    def _some(self, draws: Array) -> Self:
        rows, offsets = _rows_of(self.offsets, draws)
        return type(self)(self.values[rows], _beside(self.offsets, offsets), draws.shape)


class Graphs(Packed):
    """Graphs joined into one, as PyTorch Geometric joins them. `graphs[i]` is one, as a `GraphInstance`.

    Attributes:
        nodes: The features of all nodes.
        edges: Those of all edges, or None if the space has none.
        edge_index: Of shape `(2, E)`: each edge's two nodes, counted among all.
        batch: Each node's graph, counted in C order.
        ptr: Where each graph's nodes start, and then where the last ends.
        edge_ptr: Likewise for the edges.
    """

    _arrays, _offsets = ("nodes", "edges", "edge_index", "batch", "ptr", "edge_ptr"), "ptr"
    nodes: Any
    edges: Any
    edge_index: Any
    batch: Any
    ptr: Any
    edge_ptr: Any

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Graphs come from a buffer. To add several graphs, pass a list of GraphInstance.")

    def _one(self, draw: int) -> GraphInstance:
        nodes, edges = (slice(*ptr[draw : draw + 2].tolist()) for ptr in (self.ptr, self.edge_ptr))
        features = None if self.edges is None else self.edges[edges]
        return GraphInstance(self.nodes[nodes], features, self.edge_index[:, edges].T - nodes.start)

    def _some(self, draws: Array) -> Self:
        (nodes, ptr), (edges, edge_ptr) = _rows_of(self.ptr, draws), _rows_of(self.edge_ptr, draws)
        shifts = ptr[:-1] - as_array("ptr", self.ptr)[draws.reshape(-1)]
        arrays = {
            "nodes": self.nodes[nodes],
            "edges": None if self.edges is None else self.edges[edges],
            "edge_index": self.edge_index[:, edges] + _beside(self.ptr, shifts.repeat(np.diff(edge_ptr))),
            "batch": _beside(self.ptr, np.arange(draws.size, dtype=np.int64).repeat(np.diff(ptr))),
            "ptr": _beside(self.ptr, ptr),
            "edge_ptr": _beside(self.ptr, edge_ptr),
        }
        return self.of(draws.shape, arrays)


def read_offsets(name: str, offsets: object, rows: int, shape: Shape) -> Array:
    """The offsets into so many rows for draws of this shape, checked and on the host."""
    bounds, count = as_array(name, offsets), math.prod(shape) + 1
    if bounds.dtype.kind not in "iu" or bounds.shape != (count,) or not count:
        problem = f"must be {count or 1:,} integers, but are {bounds.dtype} of shape {bounds.shape}"
    elif (bounds[1:] < bounds[:-1]).any():
        problem = "decrease"
    elif bounds[0] != 0 or bounds[-1] != rows:
        problem = f"run from {bounds[0]} to {bounds[-1]}, but there are {rows:,} rows"
    else:
        return bounds.astype(np.int64, copy=False)
    raise ValueError(f"The {name} {problem}. Pass 0 and then the running sum of the lengths.")


def _rows_of(offsets: object, draws: Array) -> tuple[slice | Array, Array]:
    """An index for the rows of these draws, and their new offsets. Neighbours give a slice, and so a view."""
    bounds, draws = as_array("offsets", offsets).astype(np.int64), draws.reshape(-1)
    starts, lengths = bounds[draws], bounds[draws + 1] - bounds[draws]
    new = np.append(np.int64(0), lengths.cumsum())
    if len(draws) and (np.diff(draws) == 1).all():
        return slice(int(starts[0]), int(starts[0] + new[-1])), new
    return (starts - new[:-1]).repeat(lengths) + np.arange(new[-1]), new


def _library(array: object) -> Any:
    """NumPy, CuPy or `jax.numpy`."""
    if isinstance(array, np.ndarray):
        return np
    return sys.modules["jax.numpy" if type(array).__module__.startswith("jax") else "cupy"]


def _beside(other: Any, array: Array) -> Any:
    """A NumPy array in the library and on the device of another."""
    if is_tensor(other):
        return sys.modules["torch"].from_numpy(array).to(other.device)
    return _library(other).asarray(array)
