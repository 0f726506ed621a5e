"""Open pickles that name a class or function by a path that it no longer has.

`pickle` imports the old module and looks the old name up in it. Importing this file adds an import hook which
makes both steps work for the rows of `MOVED`. A move therefore needs a row here and nothing else, whether or
not the old module still exists. The new place is imported only when a pickle asks for it.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.abc import Loader
else:
    Loader = object  # importlib.abc takes 10 ms to import

# From "module:name" in a stored pickle to "module:name" today. Rows are never removed.
MOVED = {
    "fastbuf._storage.protocol:GoalRule": "fastbuf._read.plan:GoalRule",
    "fastbuf.backends.to_jax:_unpickle": "fastbuf.batch:Batch",
    # Recorders no longer read what these three held.
    "fastbuf.integrations.gymnasium.finals:_KeepFinal": "types:SimpleNamespace",
    "fastbuf.integrations.gymnasium.finals:_WrapperWatch": "types:SimpleNamespace",
    "fastbuf.integrations.gymnasium.simulators:_Held": "types:SimpleNamespace",
    "fastbuf.offline.report:DatasetReport": "fastbuf.report:DatasetReport",
    "fastbuf.offline.report:DatasetWarning": "fastbuf.report:DatasetWarning",
}


def _find_moved(module: str, name: str) -> object:
    path = MOVED.get(f"{module}:{name}")
    if path is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    new_module, _, new_name = path.partition(":")
    return getattr(import_module(new_module), new_name)


class OldPathFinder:
    """Steps in for the modules that `MOVED` names, and for their packages if those are gone too."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("fastbuf."):
            return None
        has_rows = any(old.startswith(f"{name}:") for old in MOVED)
        if not has_rows and not any(old.startswith(f"{name}.") for old in MOVED):
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        if has_rows:
            spec.loader = OldPathLoader(spec)
        return spec


class OldPathLoader(Loader):
    """Gives a module a `__getattr__` for its rows, and then runs its file if it still has one."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.spec = spec
        self.file_loader = spec.loader

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an ordinary module

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_moved, module.__name__)
        if self.file_loader is not None:
            module.__loader__ = self.spec.loader = self.file_loader  # tracebacks ask it for the source
            self.file_loader.exec_module(module)


sys.meta_path.insert(0, OldPathFinder())
