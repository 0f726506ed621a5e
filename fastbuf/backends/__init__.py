"""Where the data lives. A backend is imported when it is first chosen."""

from importlib import import_module

from fastbuf._storage.protocol import Store
from fastbuf._util import options

BACKENDS = {"numba": "fastbuf.backends.cpu.store", "cupy": "fastbuf.backends.cuda.store"}


def store_class(backend: str, paged: bool = False) -> type[Store]:
    """The `Store` of the backend with this name. For `paged`, see `Layout`."""
    module = import_module(BACKENDS[options.choice("backend", backend, BACKENDS)])
    if paged and backend == "numba":
        module = import_module("fastbuf.backends.cpu.paged.store")
    return module.Store  # type: ignore[no-any-return]
