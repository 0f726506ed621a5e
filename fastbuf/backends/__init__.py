"""Where the data lives. A backend is imported when it is first chosen."""

from importlib import import_module

from fastbuf import options
from fastbuf.backends.protocol import Store

_MODULES = {"numba": "fastbuf.backends.cpu.store"}


def store_class(backend: str) -> type[Store]:
    """The `Store` of the backend with this name."""
    module = import_module(_MODULES[options.choice("backend", backend, _MODULES)])
    return module.Store  # type: ignore[no-any-return]
