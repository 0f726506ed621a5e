"""The middle of every buffer, and the only door to a backend."""

from typing import Any

from fastbuf._core.core import Core as Core
from fastbuf.backends import BACKENDS as BACKENDS


def core_of(buffer: Any) -> Core[Any]:
    """What is behind a `Buffer` or `ReplayBuffer`, which has no other attribute of its own."""
    return buffer._core  # type: ignore[no-any-return]


def has_core(buffer: Any) -> bool:
    """Whether this is a buffer, also one whose rows are in other processes."""
    return isinstance(getattr(buffer, "_core", None), Core)


def attach(buffer: Any, core: Core[Any]) -> Any:
    """Make a buffer of an object whose constructor has not run."""
    buffer._core = core
    return buffer
