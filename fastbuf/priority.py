"""The options of prioritized replay."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastbuf._util import options
from fastbuf.arrays import Array

# 2**31 records of this mass still have a finite float64 total.
MAX_MASS = 1e298


@dataclass(frozen=True)
class Prioritized:
    """Draw records in proportion to their priority.

    A record of priority p has mass `(max(abs(p), floor) + eps) ** alpha`, and is drawn with probability
    `P = mass / total`. A base of 0 has mass 0, even at alpha 0. Its weight is `(len * P) ** -beta`, divided
    by the largest weight.

    Args:
        alpha: How strongly priorities count. 0 is uniform.
        beta: How much of the bias the weights undo, from 0 to 1.
        beta_increment: Added to `buffer.beta` after each sampling call, up to 1.
        eps: Keeps records of priority 0 drawable.
        floor: The least priority that counts. `floor=1, beta=0` is loss-adjusted replay (LAP).
        normalize: Whether the largest weight is that of the `"batch"` or of the whole `"buffer"`.
        initial: The priority of a record added without one: the largest `"seen"` so far (at least 1), or
            the largest `"held"` just before the call (1 if that is none or 0).
    """

    alpha: float = 0.6
    beta: float = 0.4
    beta_increment: float = 0.0
    eps: float = 1e-6
    floor: float = 0.0
    normalize: Literal["batch", "buffer"] = "batch"
    initial: Literal["seen", "held"] = "seen"

    def __post_init__(self) -> None:
        for name in ("alpha", "beta_increment", "eps", "floor"):
            object.__setattr__(self, name, options.real(name, getattr(self, name), 0))
        object.__setattr__(self, "beta", options.real("beta", self.beta, 0, 1))
        options.choice("normalize", self.normalize, ("batch", "buffer"))
        options.choice("initial", self.initial, ("seen", "held"))
        if max(self.floor, 1) > self.limit:
            raise ValueError(
                f"alpha={self.alpha:g}, floor={self.floor:g} and eps={self.eps:g} give a new record a mass "
                f"above {MAX_MASS:g}, which could overflow the total. Lower them."
            )

    @property
    def limit(self) -> float:
        """The largest `abs(p)` that is accepted."""
        return float(MAX_MASS ** (1 / max(self.alpha, 1))) - self.eps


def masses_of(priority: Prioritized, priorities: Array) -> Array:
    """The masses of stored priorities on the host, as the backends' kernels work them out."""
    bases = np.maximum(priorities, priority.floor) + priority.eps
    return np.where(bases > 0, bases**priority.alpha, 0.0)


def check_priority(priority: object) -> None:
    """Refuse a `priority` option that is neither None nor `Prioritized`."""
    if priority is not None and not isinstance(priority, Prioritized):
        raise TypeError(
            f"priority must be None or fastbuf.Prioritized(...), but got {options.brief(priority)}"
        )
