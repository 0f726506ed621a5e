"""The middle of every buffer, and the only door to a backend."""

from typing import Any, TypeVar

from fastbuf._core.core import Core as Core
from fastbuf._core.source import Source
from fastbuf._storage.schema import Schema
from fastbuf.backends import BACKENDS as BACKENDS

T = TypeVar("T")


def core_of(buffer: Any) -> Core[Any]:
    """What is behind a `Buffer` or `ReplayBuffer`, which has no other attribute of its own."""
    return buffer._core  # type: ignore[no-any-return]


def source_of(buffer: object) -> Source[Schema] | None:
    """What is behind any buffer, also one whose rows are in other processes. None if this is no buffer."""
    source = getattr(buffer, "_core", None)
    return source if isinstance(source, Source) else None


def attach(buffer: T, core: Core[Schema]) -> T:
    """Make a buffer of an object whose constructor has not run."""
    buffer._core = core  # type: ignore[attr-defined]
    return buffer
