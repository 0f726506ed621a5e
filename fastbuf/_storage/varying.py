"""Values of varying length as the bytes that a buffer holds.

An array is its rows, and a text its UTF-8. A graph is its number of nodes as an int64, the nodes' features,
the edges' features, and two int32 for each edge. Whatever is empty has no bytes.

Inside the package, a column of such values is an array of `Encoded` objects, which can be sliced, reshaped
and pickled as any other column can.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastbuf import arrays
from fastbuf._util.options import size_text
from fastbuf.arrays import Array, Shape, squeezed
from fastbuf.fields import Field, GraphField, cast_for, row_of
from fastbuf.ragged import Graphs, Packed, Ragged, read_offsets

MAX_VALUE_BYTES = 2**30
COUNT_BYTES, LINK_BYTES = 8, 8

_LINKS = Field((None, 2), "int32")


class Encoded(bytes):
    """A value that has been checked, so that kernels may trust it."""

    __slots__ = ()


EMPTY = Encoded()


def encode(field: Field, name: str, given: object, shape: Shape, active: Array | None = None) -> Array:
    """A new column of the values for rows of `shape`. `active` is a mask of the rows whose values count."""
    if type(given) is np.ndarray and given.dtype == object and set(map(type, given.flat)) == {Encoded}:
        return given.flatten()  # it was converted before
    column = np.empty(math.prod(shape), object)
    for row, value in enumerate(_each(field, name, given, shape)):
        where = f"{name}[{row}]" if shape else name
        column[row] = EMPTY if active is not None and not active[row] else _encoded(field, where, value)
    return column


def leading_shape(given: Any, axes: int) -> Shape:
    """The lengths of up to so many axes of rows."""
    if isinstance(given, Packed):
        return given.shape[:axes]
    if not axes or not _has_rows(given):
        return ()
    return (len(given), *(leading_shape(given[0], axes - 1) if len(given) else ()))


def _has_rows(given: object) -> bool:
    if isinstance(given, str | bytes | Mapping) or hasattr(given, "edge_links"):
        return False
    return hasattr(given, "__len__") and hasattr(given, "__getitem__") and getattr(given, "ndim", 1) > 0


def _each(field: Field, name: str, given: Any, shape: Shape) -> Iterator[object]:
    if isinstance(given, Packed):
        yield from _unpacked(field, name, given, shape)
    elif not shape:
        yield given
    elif _has_rows(given) and len(given) == shape[0]:
        for part in given:
            yield from _each(field, name, part, shape[1:])
    else:
        got = f"a {type(given).__name__}" + (f" of {len(given):,}" if _has_rows(given) else "")
        raise ValueError(
            f"{name} varies in length, so it takes a list or tuple with an item for each of {shape[0]:,} "
            f"rows, or a Ragged, but got {got}."
        )


def _unpacked(field: Field, name: str, given: Packed, shape: Shape) -> Iterator[object]:
    if squeezed(given.shape) != squeezed(shape):
        raise ValueError(f"{name} has values for rows of shape {given.shape}, but {shape} is expected.")
    own = {key: arrays.as_array(f"{name}.{key}", array) for key, array in given.items()}
    if isinstance(given, Ragged):
        read_offsets(f"offsets of {name}", own["offsets"], len(np.atleast_1d(own["values"])), shape)
    flat = given.of((math.prod(shape),), own)
    if isinstance(flat, Ragged):
        try:
            return iter(flat.strings() if field.is_text else flat)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{name} holds bytes that are not UTF-8 ({error}). Pass a list of str."
            ) from None
    assert isinstance(flat, Graphs)
    read_offsets(f"offsets in {name}.ptr", flat.ptr, len(flat.nodes), shape)
    read_offsets(f"offsets in {name}.edge_ptr", flat.edge_ptr, flat.edge_index.shape[-1], shape)
    return iter(flat)


def _encoded(field: Field, name: str, value: Any) -> Encoded:
    if type(value) is Encoded:
        return value
    if value is None:
        raise ValueError(f"{name} is None. Pass a value, which may be empty.")
    if isinstance(field, GraphField):
        return _graph(field, name, value)
    if not field.is_text:
        return Encoded(_rows(field, name, value).tobytes())
    if not isinstance(value, str):
        raise TypeError(
            f"{name} must be a str, but got a {type(value).__name__}. Decode or convert it first."
        )
    _check_size(name, len(value))
    try:
        data = value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} cannot be encoded as UTF-8 ({error}). Replace such characters, as "
            "text.encode(errors='replace').decode() does."
        ) from None
    _check_size(name, len(data))
    return Encoded(data)


def _rows(field: Field, name: str, value: object) -> Array:
    shape, inner = arrays.shape_of(name, value), field.shape[1:]
    if shape[1:] != inner or not shape:
        if shape == (0,):  # an empty list cannot show the shape of its rows
            return np.empty((0, *inner), field.dtype)
        if not shape or squeezed(shape[1:]) != squeezed(inner):
            raise ValueError(
                f"{name} has shape {shape}, but {field.shape} is expected, where None is any number of rows. "
                "Pass that shape, also for a single row."
            )
    _check_size(name, shape[0] * math.prod(inner) * field.dtype.itemsize)
    return cast_for(field, name, arrays.as_array(name, value))


def _graph(field: GraphField, name: str, graph: Any) -> Encoded:
    if not all(hasattr(graph, part) for part in ("nodes", "edges", "edge_links")):
        raise TypeError(
            f"{name} must be a graph, but got a {type(graph).__name__}. Pass a GraphInstance, or another "
            "object with its nodes, edges and edge_links."
        )
    nodes, edges, links = (
        _rows(own, f"{name}.{part}", () if (value := getattr(graph, part)) is None else value)
        if own
        else None
        for part, own in (("nodes", field.nodes), ("edges", field.edges), ("edge_links", _LINKS))
    )
    assert nodes is not None
    assert links is not None
    if edges is None and graph.edges is not None and 0 not in arrays.shape_of(f"{name}.edges", graph.edges):
        raise ValueError(
            f"{name} has edge features, but its space has none. Declare them, or pass edges=None."
        )
    if edges is not None and len(edges) != len(links):
        raise ValueError(
            f"{name} has features for {len(edges):,} edges, but {len(links):,} edge_links. Pass one row of "
            "each for every edge."
        )
    _check_links(name, links, len(nodes))
    if not len(nodes):
        return EMPTY
    parts = [np.int64(len(nodes)), nodes, *([] if edges is None else [edges]), links]
    _check_size(name, sum(part.nbytes for part in parts))
    return Encoded(b"".join([part.tobytes() for part in parts]))


def _check_links(name: str, links: Array, nodes: int) -> None:
    if links.size and links.view(np.uint32).max() >= nodes:  # which finds negative ones too
        raise ValueError(
            f"{name}.edge_links names the node {links[(links < 0) | (links >= nodes)][0]}, but the graph has "
            f"{nodes:,} nodes. Count each graph's nodes from 0."
        )


def _check_size(name: str, nbytes: int) -> None:
    if nbytes > MAX_VALUE_BYTES:
        raise ValueError(
            f"{name} takes {size_text(nbytes)}, but one value may take {size_text(MAX_VALUE_BYTES)}. Split "
            "it over several fields or rows."
        )


def row_bytes(field: Field) -> tuple[int, int]:
    """The bytes of a row or of a node, and those of an edge's features."""
    if isinstance(field, GraphField):
        return row_of(field.nodes).nbytes, row_of(field.edges).nbytes if field.edges else 0
    return row_of(field).nbytes, 0


def split(data: Array, sizes: Array) -> Array:
    """A column of the values that lie back to back in some bytes."""
    column, whole, start = np.empty(len(sizes), object), data.tobytes(), 0
    for row, size in enumerate(sizes.tolist()):
        column[row], start = Encoded(whole[start : start + size]), start + size
    return column


def check(field: Field, value: bytes) -> None:
    """Raise `ValueError` unless `encode` could have given these bytes."""
    row, edge = row_bytes(field)
    if field.is_text:
        value.decode()
    elif not isinstance(field, GraphField):
        if len(value) % row:
            raise ValueError("it is no whole number of rows")
    elif value:
        nodes = int.from_bytes(value[:COUNT_BYTES], "little")
        edges, rest = divmod(len(value) - COUNT_BYTES - nodes * row, edge + LINK_BYTES)
        if not nodes or edges < 0 or rest:
            raise ValueError("it is no whole number of nodes and edges")
        _check_links("graph", np.frombuffer(value[len(value) - edges * LINK_BYTES :], np.int32), nodes)
