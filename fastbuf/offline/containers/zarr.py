"""Zarr stores, as a folder or zipped, with zarr 2 or 3."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastbuf._util.extras import require
from fastbuf._util.host_memory import check_fits
from fastbuf.arrays import Array
from fastbuf.offline import columns, views
from fastbuf.offline.columns import Column, Deferred, Tree
from fastbuf.offline.containers import DAMAGE, damaged

MARKERS = (".zgroup", "zarr.json")
_PICKLED = "{!r} holds pickled objects, and unpickling can run any code. Choose other arrays with keys=."


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, KeyError) as error:
        raise ValueError(
            f"{what} cannot be read ({error}). It is damaged or cut short, or its codec has to be registered "
            "with numcodecs first."
        ) from None


def is_group(source: object) -> bool:
    return type(source).__module__.startswith("zarr.") and hasattr(source, "group_keys")


def is_in(members: Sequence[str]) -> bool:
    """Whether a zip archive with these members is a store."""
    return any(name.rpartition("/")[2] in MARKERS for name in members)


def open_folder(path: Path) -> Tree:
    zarr = require("zarr", f"The zarr store {path}", "zarr")
    # As a store, so that nothing in the path is taken for a URL.
    store = (getattr(zarr.storage, "LocalStore", None) or zarr.storage.DirectoryStore)(str(path))
    return _tree(zarr, store, [file.relative_to(path).as_posix() for file in path.rglob("*")], path)


def open_zip(path: str, members: Sequence[str], stack: ExitStack) -> Tree:
    zarr = require("zarr", f"The zarr store {path}", "zarr")
    store = zarr.storage.ZipStore(path, mode="r")
    found = _tree(zarr, store, members, None)
    stack.enter_context(closing(store))
    return found


def _tree(zarr: Any, store: object, members: Sequence[str], folder: Path | None) -> Tree:
    """Each array is opened by itself, since zarr lists no group that holds one which it cannot read."""
    nodes = {node for node, _, file in (m.rpartition("/") for m in members) if file in (*MARKERS, ".zarray")}
    root = min(nodes, key=len)  # an archive may hold the store's own folder
    found: dict[str, object] = {}
    for node in sorted(nodes - {root}):
        name = node.removeprefix(root).lstrip("/")
        # Opened again when it is used, since thousands of open arrays take much memory.
        reopen = partial(zarr.open, store=store, path=node, mode="r")
        try:
            with _reading(repr(name)):
                array = reopen()
        except ValueError as error:
            found[name] = columns.refused(_PICKLED.format(name) if "pickle" in str(error) else str(error))
            continue
        if not is_group(array):
            found[name] = _node(array, name, reopen, folder and folder / node)
    return found


def tree(group: Any) -> Tree:
    """The arrays of a group that the caller has opened."""
    with _reading(f"The zarr group {group.name!r}"):
        groups, arrays = dict(group.groups()), dict(group.arrays())
    found: dict[str, object] = {key: tree(inner) for key, inner in groups.items()}
    for key, array in arrays.items():
        found[key] = _node(array, array.path, partial(group.__getitem__, key), None)
    return {key: found[key] for key in sorted(found)}


def _node(array: Any, name: str, reopen: Callable[[], object], folder: Path | None) -> object:
    if "pickle" in _codecs(array):
        return columns.refused(_PICKLED.format(name))
    return Deferred(lambda: _column(reopen(), name, folder)) if array.shape else array


def _codecs(array: Any) -> str:
    if not hasattr(array, "metadata"):  # zarr 2
        return repr([array.filters, array.compressor]).lower()
    described = array.metadata.to_dict()
    return repr([described.get(key) for key in ("filters", "compressor", "codecs")]).lower()


def _check_blosc(folder: Path) -> None:
    """Blosc reads past the end of a chunk that is cut short, and reports nothing. Its header has the size."""
    for chunk in folder.rglob("[0-9c]*"):
        if chunk.is_file():
            with chunk.open("rb") as file:
                if max(int.from_bytes(file.read(16)[12:], "little"), 16) > chunk.stat().st_size:
                    raise ValueError(damaged(str(chunk), "its header says more"))


def _column(array: Any, name: str, folder: Path | None) -> Column:
    if folder and "blosc" in _codecs(array) and "sharding" not in _codecs(array):
        _check_blosc(folder)
    rows, per_chunk = array.shape[0], max(array.chunks[0], 1)
    row_bytes = array.nbytes // max(rows, 1)
    check_fits(f"A chunk of {name!r}", min(per_chunk, rows) * row_bytes, "Write it in smaller chunks.")
    step = per_chunk * max(1, columns.CHUNK_BYTES // 8 // max(per_chunk * row_bytes, 1))

    def blocks(start: int) -> Iterator[Array]:  # of whole chunks, so that each is inflated once
        while start < rows:
            stop = (start // step + 1) * step
            with _reading(repr(name)):
                block = array[start:stop]
            yield block
            start = stop

    column = views.streamed(name, tuple(array.shape), array.dtype, blocks)
    if array.size and array.nchunks_initialized < array.nchunks:
        doubt = (
            f"Some chunks of {name!r} are not in the store, and read as {array.fill_value}. Zarr may leave "
            "out chunks that hold nothing else; otherwise the copy is incomplete."
        )
        return replace(column, doubt=doubt)
    return column
