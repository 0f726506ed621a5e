"""Import an optional library, or say which extra brings it."""

from importlib import import_module
from types import ModuleType


def require(module: str, user: str, *extras: str, otherwise: str = "") -> ModuleType:
    """`user` is what needs the module. `otherwise` is a sentence on how to do without."""
    try:
        return import_module(module)
    except ImportError as error:
        commands = " or ".join(f"`pip install 'fastbuf[{extra}]'`" for extra in extras)
        fix = f"Run {commands}." if extras else "Install it."
        problem = f"{user} needs {module.partition('.')[0]}, which does not load ({error})."
        raise ImportError(f"{problem} {fix} {otherwise}".strip()) from error
