"""Keep `torch.compile` out of a function, without importing torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """A module-level function as one that runs eagerly, even below a compiled frame. Ask at each call."""
    # Until that module is imported, which takes seconds, nothing can be compiling.
    return cast(F, _disabled(function)) if "torch._dynamo.decorators" in sys.modules else function


@functools.cache
def _disabled(function: Callable[..., Any]) -> Any:
    return sys.modules["torch"].compiler.disable(function)
