"""Warn of an assignment that looks as if it set an option, and does not."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from fastbuf.errors import warn


class HasOptions:
    """The value is kept all the same, as any other attribute that a program hangs on the object is."""

    _assignable: ClassVar[tuple[str, ...]] = ()
    _fixed: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        advice = None if name.startswith("_") else _advice(name, self._assignable, self._fixed)
        if advice and not _is_own(self, name):
            warn(f"Assigning {name} has no effect on a {type(self).__name__}. {advice}")
        super().__setattr__(name, value)


@functools.lru_cache(256)
def _advice(name: str, assignable: tuple[str, ...], fixed: tuple[str, ...]) -> str | None:
    if name in assignable or name[-1:].isdigit():  # beta1 is no slip
        return None
    # A slip keeps the first letter, and `step` is no slip for `n_step`.
    known = {
        option.replace("_", ""): option for option in assignable + fixed if option[0] == name[:1].lower()
    }
    near = difflib.get_close_matches(name.lower().replace("_", ""), known, 1, 0.85)
    if not near:
        return None
    if (option := known[near[0]]) in assignable:
        return f"The option is named {option}."
    if option == "seed":
        return "Call seed(n)." if name == option else None  # seeds, speed
    return f"{option} is fixed when it is made: make a new one with that option."


def _is_own(instance: Any, name: str) -> bool:
    """Whether a subclass has the name for its own use, or a property will speak for itself."""
    owner = next((cls for cls in type(instance).__mro__ if name in vars(cls)), None)
    if owner and (isinstance(vars(owner)[name], property) or not owner.__module__.startswith("fastbuf.")):
        return True
    return assigned_by(instance, depth=2)


def assigned_by(instance: Any, depth: int) -> bool:
    """Whether the code so many frames above the caller is one of the instance's own methods."""
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back
    return frame is not None and frame.f_locals.get("self") is instance


class Overridable:
    """A read-only property, but for programs that have an attribute of their own with its name."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.fget, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.fget(instance)
