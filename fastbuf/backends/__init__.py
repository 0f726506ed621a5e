"""Where the data lives. A backend is imported when it is first chosen."""

from importlib import import_module

from fastbuf._storage.protocol import Store
from fastbuf._util import options

BACKENDS = {"numba": ("cpu.store", "CpuStore"), "cupy": ("cuda.store", "CudaStore")}


def store_class(backend: str, paged: bool = False) -> type[Store]:
    """The `Store` of the backend with this name. For `paged`, see `Layout`."""
    module, name = BACKENDS[options.choice("backend", backend, BACKENDS)]
    if paged and backend == "numba":
        module, name = "cpu.paged.store", "PagedStore"
    return getattr(import_module(f"fastbuf.backends.{module}"), name)  # type: ignore[no-any-return]
