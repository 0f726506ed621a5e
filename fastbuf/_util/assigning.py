"""Refuse to assign an option that is fixed once an object is made."""

from typing import Any, ClassVar

from fastbuf._util.options import brief

OF_PRIORITY = ("beta_increment", "eps", "floor", "normalize", "initial")


class HasOptions:
    """Any other attribute that a program hangs on the object is kept, as on any Python object."""

    _fixed: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed and not _has_setter(getattr(type(self), name, None)):
            kind = type(self).__name__
            option = f"priority=fastbuf.Prioritized({name}=...)" if name in OF_PRIORITY else f"{name}=..."
            fix = "Call buffer.seed(n)." if name == "seed" else f"Make a new one: {kind}(..., {option})."
            raise AttributeError(f"{name} is fixed when a {kind} is made. {fix}")
        # Stable-Baselines3 spells the option this way.
        if name == "n_steps" and hasattr(type(self), "n_step") and not hasattr(type(self), name):
            raise AttributeError(f"There is no n_steps. Write buffer.n_step = {brief(value)}.")
        super().__setattr__(name, value)


def _has_setter(member: Any) -> bool:
    """Whether a subclass has declared a slot or a writable property."""
    return hasattr(member, "__set__") and getattr(member, "fset", True) is not None
