"""Turn gathered references to values of varying length into a `Ragged` or `Graphs`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastbuf._delivery.host import Lent
from fastbuf._delivery.upload import HostHandoff
from fastbuf._storage import varying
from fastbuf._storage.batches import BatchLayout
from fastbuf._storage.layout import CACHE_LINE, REF_BYTES
from fastbuf._storage.structs import FrameRef, Span
from fastbuf._storage.varying import COUNT_BYTES, LINK_BYTES
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array, Shape
from fastbuf.backends.cpu.intake import array_address, array_bytes, tuple_items
from fastbuf.backends.cpu.lowering.intrinsics import (
    as_int32s,
    as_ints,
    bytes_at,
    copy,
    ints_at,
    part,
    release_gil,
    restore_gil,
)
from fastbuf.backends.cpu.lowering.jit import Object, compiled, kernel
from fastbuf.backends.cpu.paged import queues
from fastbuf.backends.cpu.paged.queues import as_refs
from fastbuf.backends.cpu.ring import LONG_CALL_BYTES
from fastbuf.backends.cpu.rows import PREFETCHED_BYTES, prefetch_bytes
from fastbuf.batch import Batch, put_leaves
from fastbuf.fields import Field, GraphField, row_of
from fastbuf.ragged import Graphs, Packed, Ragged

_AHEAD = 4
_BYTES = Field((None,), "uint8")
_FEWER = "Ask for fewer rows at a time."


class Collating:
    """A `Destination` for batches with such columns. The host and a mix get them as `Encoded` objects."""

    def __init__(self, handoff: HostHandoff, batch: BatchLayout) -> None:
        self._handoff, self._batch, self.take = handoff, batch, handoff.take

    def deliver(self, memory: Any, shape: Shape, out: Batch | None) -> Any:
        handoff, arrays = self._handoff, memory[0]
        if (target := self._batch.target) != "caller":
            columns = list(arrays)
            for c, field in self._batch.varying.items():
                columns[c] = (
                    _collate(field, arrays[c], np.asarray) if target == "backend" else _objects(arrays[c])
                )
            return Lent(tuple(columns), memory)
        values = {c: _collate(field, arrays[c], handoff.send) for c, field in self._batch.varying.items()}
        return put_leaves(handoff.deliver(memory, shape, out), values)


def delivering(handoff: HostHandoff, batch: BatchLayout) -> HostHandoff | Collating:
    """What takes a batch that was put together on the host to where it is wanted."""
    return Collating(handoff, batch) if batch.varying else handoff


def references(column: Array) -> Array:
    """What a batch holds for a column of `Encoded` objects, for as long as they live."""
    refs = np.empty((*column.shape, REF_BYTES), np.uint8)
    compiled(queues.refer)(np.ascontiguousarray(column), refs)
    return refs


def packed(field: Field, column: Array) -> Packed:
    """A column of `Encoded` objects as the caller gets it, in NumPy arrays."""
    return _collate(field, references(column), np.asarray)


def joined(refs: Array) -> Array | None:
    """Make each reference lead to its value in one piece, for as long as the result lives."""
    if not (nbytes := compiled(queues.join)(refs, None)):
        return None
    check_fits("This batch", nbytes, _FEWER)
    compiled(queues.join)(refs, spare := np.empty(nbytes, np.uint8))
    return spare


def concatenated(refs: Array) -> Ragged:
    """The bytes behind some references, each of which is a last axis of bytes."""
    result = _collate(_BYTES, refs, np.asarray)
    assert isinstance(result, Ragged)
    return result


def _objects(refs: Array) -> Array:
    data = concatenated(refs)
    return varying.split(data.values, np.diff(data.offsets)).reshape(data.shape)


def _collate(field: Field, refs: Array, send: Callable[[Array], object]) -> Packed:
    shape, _spare, sizes = refs.shape[:-1], joined(refs), varying.row_bytes(field)
    ptr = np.empty(refs.size // REF_BYTES + 1, np.int64)
    edge_ptr = np.empty_like(ptr) if isinstance(field, GraphField) else None
    nbytes = compiled(count)(refs, ptr, edge_ptr, *sizes)
    check_fits("This batch", nbytes, _FEWER)
    if not isinstance(field, GraphField) or edge_ptr is None:
        values = _empty(field, ptr[-1])
        compiled(copy_values)(refs, values, nbytes)
        return Ragged.of(shape, {"values": send(values), "offsets": send(ptr)})
    arrays = {
        "nodes": _empty(field.nodes, ptr[-1]),
        "edge_index": np.empty((2, edge_ptr[-1]), np.int64),
        "batch": np.empty(ptr[-1], np.int64),
        "ptr": ptr,
        "edge_ptr": edge_ptr,
    }
    edges = _empty(field.edges, edge_ptr[-1]) if field.edges else None
    compiled(copy_graphs)(refs, (*arrays.values(), edges), *sizes)
    arrays |= {} if edges is None else {"edges": edges}
    return Graphs.of(shape, {name: send(array) for name, array in arrays.items()})


def _empty(field: Field, rows: int) -> Array:
    row = row_of(field)
    return np.empty((rows, *row.shape), row.dtype)


def count(refs_array: Object, ptr_array: Object, edge_ptr_array: Object, row: int, edge: int) -> int:
    """Fill in the offsets of rows, or those of nodes and edges. Returns the bytes of all values."""
    refs, ptr, total = as_refs(array_bytes(refs_array, 1)), as_ints(array_bytes(ptr_array, 8)), 0
    edge_ptr = as_ints(array_bytes(edge_ptr_array, 8)) if edge_ptr_array else ptr
    ptr[0] = edge_ptr[0] = 0
    for i in range(len(refs)):
        size = refs[i].size
        total += size
        if not edge_ptr_array:
            ptr[i + 1] = ptr[i] + size // row
            continue
        nodes = ints_at(refs[i].address, 1)[0] if size else 0
        ptr[i + 1] = ptr[i] + nodes
        edge_ptr[i + 1] = edge_ptr[i] + max(size - COUNT_BYTES - nodes * row, 0) // (edge + LINK_BYTES)
    return total


def copy_values(refs_array: Object, values: Object, nbytes: int) -> bool:
    refs, done = as_refs(array_bytes(refs_array, 1)), 0
    target = bytes_at(array_address(values), nbytes)
    token = release_gil(nbytes > LONG_CALL_BYTES)
    for i in range(len(refs)):
        _prefetch(refs, i + _AHEAD)
        copy(part(target, done, refs[i].size), bytes_at(refs[i].address, refs[i].size))
        done += refs[i].size
    restore_gil(token)
    return True


def copy_graphs(refs_array: Object, arrays: Object, row: int, edge: int) -> bool:
    """`arrays` are nodes, edge_index, batch, ptr, edge_ptr, and edges or None."""
    refs, items = as_refs(array_bytes(refs_array, 1)), tuple_items(arrays)
    index, batch = as_ints(array_bytes(items[1], 8)), as_ints(array_bytes(items[2], 8))
    ptr, edge_ptr = as_ints(array_bytes(items[3], 8)), as_ints(array_bytes(items[4], 8))
    all_edges = len(index) // 2
    nodes = bytes_at(array_address(items[0]), len(batch) * row)
    edges = bytes_at(array_address(items[5]) if edge else 0, all_edges * edge)
    token = release_gil(len(nodes) + 8 * len(index) > LONG_CALL_BYTES)
    for i in range(len(refs)):
        _prefetch(refs, i + _AHEAD)
        if refs[i].size == 0:
            continue
        graph, first, first_edge = bytes_at(refs[i].address, refs[i].size), ptr[i], edge_ptr[i]
        n, m = ptr[i + 1] - first, edge_ptr[i + 1] - first_edge
        copy(part(nodes, first * row, n * row), part(graph, COUNT_BYTES, n * row))
        copy(part(edges, first_edge * edge, m * edge), part(graph, COUNT_BYTES + n * row, m * edge))
        links = as_int32s(part(graph, len(graph) - m * LINK_BYTES, m * LINK_BYTES))
        for k in range(m):
            index[first_edge + k] = first + links[2 * k]
            index[all_edges + first_edge + k] = first + links[2 * k + 1]
        for k in range(first, first + n):
            batch[k] = i
    restore_gil(token)
    return True


@kernel
def _prefetch(refs: Span[FrameRef], i: int) -> None:
    if i < len(refs):
        start = refs[i].address & -CACHE_LINE
        size = min(refs[i].address - start + refs[i].size, PREFETCHED_BYTES)
        prefetch_bytes(bytes_at(start, size), 0, size)
