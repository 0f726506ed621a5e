"""`Distinct`: draw without replacement."""

from typing import Any

import numpy as np


class Distinct:
    """Draws uniformly, with no id twice in a minibatch, as `random.sample` does."""

    def __call__(self, buffer: Any, shape: tuple[int, ...], random: np.random.Generator) -> Any:
        return buffer.choices().draw(shape, random, distinct=True)

    def __repr__(self) -> str:
        return "Distinct()"
