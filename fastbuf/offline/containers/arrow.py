"""Arrow tables, and Parquet and Arrow files. Lists become axes, and structs become groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import IO, Any

import numpy as np

from fastbuf._util.extras import require
from fastbuf.arrays import Array
from fastbuf.offline import columns, names, views
from fastbuf.offline.columns import Column, Deferred
from fastbuf.offline.containers import images, reading

PARQUET = b"PAR1"
IPC = (b"ARROW1", b"\xff\xff\xff\xff")  # a file, or a stream as Hugging Face's datasets write

# From the name of a column and a row: its Arrow arrays from that row on, in pieces of a bounded size.
_Pieces = Callable[[str, int], Iterator[Any]]
_FILL = "Fill them, drop their rows, or name another column with keys=."
_FIRST_ROWS = 16  # read to learn the size of a row


class ArrowTree(dict[str, object]):
    """Keeps its table, for formats whose rows are whole episodes."""

    table: Any = None
    images: Sequence[str] = ()  # the columns that hold encoded images


def _pyarrow(user: str = "An Arrow table", module: str = "pyarrow") -> Any:
    return require(module, user, "parquet")


def _reading(name: str) -> AbstractContextManager[None]:
    return reading(name, (_pyarrow(name).ArrowException, OSError))


def is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") and not hasattr(source, "dtype")


def tree(source: object, first_row: int = 0) -> ArrowTree:
    """`first_row` is the number that messages give the table's first row."""
    table = _pyarrow().table(source)

    def pieces(key: str, start: int) -> Iterator[Any]:
        column = table[key]
        step = max(1, columns.CHUNK_BYTES // 8 * len(column) // max(column.get_total_buffer_size(), 1))
        for first in range(start, len(column), step):
            yield from column.slice(first, step).chunks

    found = _tree(table.schema, table.num_rows, pieces, first_row)
    found.table = table
    return found


def ipc(source: str | IO[bytes], name: str, start: bytes) -> ArrowTree:
    """A path is mapped into memory, not read, unless it is compressed."""
    pa = _pyarrow(f"The Arrow file {name}")
    with _reading(name):
        file = pa.memory_map(source) if isinstance(source, str) else source
        file.seek(0)
        table = (pa.ipc.open_file if start.startswith(IPC[0]) else pa.ipc.open_stream)(file).read_all()
        table.validate(full=True)  # offsets in a damaged file would be followed blindly
    return tree(table)


def parquet(sources: Sequence[str | IO[bytes]], name: str) -> ArrowTree:
    """Files with the same columns, as one table."""
    pq = _pyarrow(f"The Parquet file {name}", "pyarrow.parquet")
    labels = [str(source) if len(sources) > 1 else name for source in sources]
    groups = []  # for each file, the rows in each of its row groups
    for source, label in zip(sources, labels, strict=True):
        with _reading(label), pq.ParquetFile(source) as file:
            groups.append([file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
            if len(groups) == 1:
                schema = file.schema_arrow

    # A log may have a thousand columns, so they share a block's bytes and one open file.
    share = max(columns.CHUNK_BYTES // max(8, len(schema)), 1)
    options = {"buffer_size": max(share, 1 << 12), "pre_buffer": False}
    scalars = {field.name for field in schema if _pyarrow().types.is_primitive(field.type)}

    @lru_cache(maxsize=1)
    def opened(source: str | IO[bytes]) -> tuple[Any, Any, set[str]]:
        handle = _pyarrow().OSFile(source) if isinstance(source, str) else source
        file = pq.ParquetFile(handle, **options)
        return handle, file, {*file.schema_arrow.names}

    def pieces(key: str, start: int) -> Iterator[Any]:
        size = max(1, share // 8) if key in scalars else None
        for source, label, rows in zip(sources, labels, groups, strict=True):
            if start >= sum(rows):
                start -= sum(rows)
                continue
            first = int(np.searchsorted(np.cumsum(rows), start, "right"))
            start -= sum(rows[:first])
            with _reading(label):
                handle, file, keys = opened(source)
                if key not in scalars:  # a reader has one batch size
                    file = pq.ParquetFile(handle, metadata=file.metadata, **options)
                if key not in keys:
                    raise ValueError(f"{label} has no column {key!r}, unlike the first file. Write it again.")
                batches = partial(
                    file.iter_batches, row_groups=range(first, len(rows)), columns=[key], use_threads=False
                )
                if size is None:
                    sample = next(batches(_FIRST_ROWS))
                    size = max(1, share * len(sample) // max(sample.nbytes, 1))
                for batch in batches(size):
                    if start < len(batch):
                        yield batch[key].slice(start)
                    start = max(start - len(batch), 0)

    return _tree(schema, sum(map(sum, groups)), pieces)


def _tree(schema: Any, rows: int, pieces: _Pieces, first_row: int = 0) -> ArrowTree:
    pa = _pyarrow()

    def is_image(datatype: Any) -> bool:  # as Hugging Face stores one
        return bool(pa.types.is_struct(datatype)) and {field.name for field in datatype} == {"bytes", "path"}

    def node(datatype: Any, path: tuple[str, ...]) -> object:
        if is_image(datatype):
            return Deferred(cache(lambda: images.decoded(column(path, "bytes"))))
        if pa.types.is_struct(datatype):
            return {field.name: node(field.type, (*path, field.name)) for field in datatype}
        return Deferred(cache(partial(column, path)))

    def column(path: tuple[str, ...], *inner: str) -> Column:
        name = "/".join(path)

        def blocks(start: int) -> Iterator[Array]:
            for piece in pieces(path[0], start):
                for key in (*path[1:], *inner):
                    piece = piece.flatten()[piece.type.get_field_index(key)]
                if piece.null_count and names.is_sparse(name):
                    piece = piece.cast("bool").fill_null(False)
                if piece.null_count:
                    row = first_row + start + piece.is_null().index(True).as_py()
                    raise ValueError(f"{name!r} has missing values, first in row {row:,}. {_FILL}")
                if len(piece):
                    yield _to_numpy(piece, name)
                start += len(piece)

        first = next(blocks(0), np.empty(0, np.float32))[:0].copy()

        def checked(start: int) -> Iterator[Array]:
            for block in blocks(start):
                if block.shape[1:] != first.shape[1:]:
                    raise _ragged(name)
                yield block

        return views.streamed(name, (rows, *first.shape[1:]), first.dtype, checked)

    found = ArrowTree({field.name: node(field.type, (field.name,)) for field in schema})
    found.images = [field.name for field in schema if is_image(field.type)]
    return found


def _to_numpy(piece: Any, name: str) -> Array:
    pa, shape = _pyarrow(), [len(piece)]
    while True:
        if piece.null_count:
            raise ValueError(f"{name!r} has missing values. {_FILL}")
        if isinstance(piece, pa.FixedShapeTensorArray):
            return np.asarray(piece.to_numpy_ndarray()).reshape(*shape, *piece.type.shape)
        if isinstance(piece, pa.ExtensionArray):
            piece = piece.storage
        elif isinstance(piece, pa.DictionaryArray):
            piece = piece.dictionary_decode()
        elif hasattr(piece, "value_lengths"):  # any of Arrow's list types
            lengths = piece.value_lengths().to_numpy()
            if len(lengths) and lengths.min() != lengths.max():
                raise _ragged(name)
            shape.append(int(lengths[0]) if len(lengths) else 0)
            piece = piece.flatten()
        else:
            return np.asarray(piece.to_numpy(zero_copy_only=False)).reshape(shape)


def _ragged(name: str) -> ValueError:
    return ValueError(
        f"The rows of {name!r} differ in length. If each row is an episode, pass table.to_pylist(), or "
        "for JSON Lines map(json.loads, open(path)). "
        "Otherwise pad them, or choose other columns with keys=."
    )


def unnested(table: Any, key: str) -> tuple[object, Array]:
    """The items of a column of lists as one column, and the length of each list."""
    pa, compute = _pyarrow(), _pyarrow(module="pyarrow.compute")
    items = tree(pa.table({key: compute.list_flatten(table[key])}))
    return items[key], compute.list_value_length(table[key]).to_numpy()
