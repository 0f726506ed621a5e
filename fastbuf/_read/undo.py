"""Take back what samplers with a state of their own have noted, if the read that called them fails."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class _Journal(threading.local):
    steps: list[Callable[[], None]] | None = None  # of the innermost read that this thread is in


_journal = _Journal()


def on_failure(step: Callable[[], None]) -> None:
    """Call `step` if the current read raises. Outside a read, it is dropped."""
    if _journal.steps is not None:
        _journal.steps.append(step)


def all_or_nothing(read: Callable[..., T], *args: Any) -> T:
    """`read(*args)`. It needs the locks of the buffers that are read."""
    outer, steps = _journal.steps, list[Callable[[], None]]()
    try:
        _journal.steps = steps
        result = read(*args)
    except BaseException:
        for step in reversed(steps):
            step()
        raise
    finally:
        _journal.steps = outer
    if outer is not None:  # a sampler made this read, and its own may yet fail
        outer += steps
    return result
